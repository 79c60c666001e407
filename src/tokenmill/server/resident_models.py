"""Holds the models that are in memory, and unloads each only once the requests that use it have ended."""

import asyncio
import logging
import math
import time
import weakref
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenmill.resources import reclaim_memory
from tokenmill.server.served_model import ServedModel

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.02
_RECLAIM_RETRY_SECONDS = (0.1, 1, 10, 100)


@dataclass(eq=False)
class Resident:
    """Holds a model that is in memory, and how it is being used."""

    name: str
    model: ServedModel
    keep_alive: float = math.inf  # seconds for which it stays once it is idle
    num_requests: int = 0
    last_used: float = field(default_factory=time.monotonic)
    is_making_way: bool = False  # it takes no new requests, so that it is idle in time
    timer: asyncio.TimerHandle | None = None

    @property
    def seconds_left(self) -> float:
        return self.keep_alive - (0 if self.num_requests else time.monotonic() - self.last_used)

    def stop_timer(self) -> None:
        if self.timer:
            self.timer.cancel()


class ResidentModels(dict[str, Resident]):
    """Maps names to the models that take requests. Those that are being unloaded are no longer in it."""

    def __init__(self, on_unloaded: Callable[[str], None]) -> None:
        super().__init__()
        self._on_unloaded = on_unloaded
        self._unloading: dict[Resident, asyncio.Task[None]] = {}
        self._reclaiming: set[asyncio.Task[None]] = set()

    @property
    def count_in_memory(self) -> int:
        return len(self) + len(self._unloading)

    def hold(self, resident: Resident) -> Resident:
        resident.num_requests += 1
        resident.stop_timer()
        return resident

    def release(self, resident: Resident) -> None:
        resident.num_requests -= 1
        resident.last_used = time.monotonic()
        if not resident.num_requests and resident.keep_alive < math.inf and self.get(resident.name) is resident:
            resident.timer = asyncio.get_running_loop().call_later(resident.keep_alive, self.unload, resident.name)

    def unload(self, name: str) -> None:
        """Starts to unload the model, if it is in memory."""
        if resident := self.pop(name, None):
            resident.stop_timer()
            self._unloading[resident] = asyncio.create_task(self._unload(resident))

    async def await_unloading(self, *names: str) -> None:
        if tasks := [task for resident, task in self._unloading.items() if resident.name in names]:
            await asyncio.wait(tasks)

    async def unload_all(self, names: Sequence[str]) -> None:
        for name in names:
            self.unload(name)
        await self.await_unloading(*names)

    async def unload_another(self, check: Callable[[], None]) -> bool:
        """Unloads the idle model that was used least recently, and waits for one if all are busy.

        Returns whether there was any model to unload. `check` may raise to end the wait.
        """
        if not (count := self.count_in_memory):
            return False
        oldest = min(self.values(), key=lambda resident: resident.last_used, default=None)
        try:
            while self.count_in_memory == count:
                check()
                idle = [resident for resident in self.values() if not resident.num_requests]
                if any(not resident.num_requests for resident in self._unloading):
                    await asyncio.wait(self._unloading.values(), return_when=asyncio.FIRST_COMPLETED)
                elif idle:
                    self.unload(min(idle, key=lambda resident: resident.last_used).name)
                else:
                    if oldest:
                        oldest.is_making_way = True
                    await asyncio.sleep(_POLL_SECONDS)
        finally:
            if oldest:
                oldest.is_making_way = False
        return True

    def close(self) -> None:
        for resident in (*self.values(), *self._unloading):
            resident.model.loaded.engine.close()

    async def _unload(self, resident: Resident) -> None:
        while resident.num_requests:
            await asyncio.sleep(_POLL_SECONDS)
        try:
            await asyncio.to_thread(resident.model.loaded.engine.close)
        except Exception:
            logger.exception("%s did not close cleanly", resident.name)
        del self._unloading[resident]
        # Whatever is left of a model refers to its tokenizer.
        self._start(self._reclaim(resident.name, weakref.ref(resident.model.loaded.tokenizer)))
        del resident.model

    async def _reclaim(self, name: str, tokenizer: Callable[[], object]) -> None:
        await asyncio.to_thread(reclaim_memory)
        self._on_unloaded(name)
        for seconds in _RECLAIM_RETRY_SECONDS:  # the work of a client that has left may still be ending
            if tokenizer():
                await asyncio.sleep(seconds)
                await asyncio.to_thread(reclaim_memory)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._reclaiming.add(task := asyncio.create_task(work))
        task.add_done_callback(self._reclaiming.discard)
