"""Implements the `Engine` that runs in this process, as an `EngineCore` on an `EngineThread`."""

import threading
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from tokenmill.backends.backend import ForwardBackend
from tokenmill.checkpoint.adapter import StoredAdapter
from tokenmill.engine.core import EngineCore
from tokenmill.engine.protocol import Deliver, Limits, Stats
from tokenmill.engine.request import Adapter, Request
from tokenmill.engine.thread import EngineThread


class LocalEngine:
    """Passes other threads' calls to the core."""

    def __init__(
        self, core: EngineCore[Any, Any], limits: Limits, backend_failed: threading.Event | None = None
    ) -> None:
        """Starts the engine's thread. A backend that can fail between steps says so by setting `backend_failed`."""
        self.limits = limits
        self.core = core
        self._backend_failed = backend_failed or threading.Event()
        self._tokens_per_block = self.backend.footprint.block_size / len(self.backend.footprint.windows)
        self._thread = EngineThread(self.core)
        wake = partial(self._thread.post, lambda: None)
        if claim := core.scheduler.cache.claim:
            claim.wake = wake
        if disk := core.scheduler.cache.disk:
            disk.writer.wake = wake

    @property
    def backend(self) -> ForwardBackend:
        return self.core.runner.backend

    def load_adapter(self, stored: StoredAdapter) -> Adapter:
        self._thread.check_open()
        return self.core.runner.load_adapter(stored)

    def submit(self, requests: Sequence[Request], deliver: Deliver) -> None:
        self._thread.submit(partial(self.core.add, requests, deliver))

    def abort(self, request_ids: Iterable[str]) -> None:
        self._thread.post(partial(self.core.abort, list(request_ids)))

    def stats(self) -> Stats:
        scheduler, runner = self.core.scheduler, self.core.runner
        admission, pool, disk = scheduler.admission, scheduler.cache.blocks.pool, scheduler.cache.disk
        num_started = len(admission.running)
        num_running = min(num_started, scheduler.max_num_seqs)  # any others wait for their turns
        return Stats(
            num_running=num_running,
            num_waiting=num_started - num_running + admission.num_waiting + runner.num_loading,
            num_preemptions=admission.num_preemptions,
            kv_tokens=round(pool.capacity * self._tokens_per_block),
            kv_tokens_held=int(pool.num_held * self._tokens_per_block),
            kv_tokens_cached=int(pool.num_cached * self._tokens_per_block),
            step_seconds=self._thread.busy_seconds,
            last_step_failed=self.core.last_step_failed or self._thread.has_crashed or self._backend_failed.is_set(),
            acceptance=runner.acceptance,
            disk=disk.stats() if disk else None,
        )

    def reset_prefix_cache(self, owner: bytes = b"", keeps_memory: bool = False) -> None:
        self._thread.post(partial(self.core.runner.reset_prefix_cache, owner, keeps_memory))

    def close(self) -> None:
        self._thread.close(self.core.interrupt)
