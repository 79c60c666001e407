"""The engine that runs in this process, on a thread of its own."""

import logging
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from tokenmill.backends.backend import Backend
from tokenmill.checkpoint.adapter import StoredAdapter
from tokenmill.engine.protocol import Adapter, Deliver, Limits, Request, Stats
from tokenmill.engine.runner import Runner
from tokenmill.errors import GenerationError
from tokenmill.models.adapters import fit_adapter

logger = logging.getLogger(__name__)

_CLOSED = "the engine is closed"


class LocalEngine:
    """One thread owns all the state. Other threads reach it through a queue of commands."""

    def __init__(self, runner: Runner, limits: Limits, spare_blocks: int, has_failed: threading.Event | None) -> None:
        """`spare_blocks` is how many free blocks keep their memory while the engine is idle.

        `has_failed` is for a backend that can fail between steps.
        """
        self._has_failed = has_failed or threading.Event()
        self.limits = limits
        self.scheduler = runner.scheduler
        self._runner = runner
        self._tokens_per_block = self.backend.footprint.block_size / len(self.backend.footprint.windows)
        self._spare_blocks = spare_blocks
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._busy_since: float | None = None
        self._process = os.getpid()
        self._closed = False
        self._closing = threading.RLock()  # nothing is submitted after the last command is read
        self._thread = threading.Thread(target=self._serve, name="tokenmill-engine", daemon=True)
        self._thread.start()

    @property
    def backend(self) -> Backend:
        return self._runner.backend

    def load_adapter(self, stored: StoredAdapter) -> Adapter:
        if self._closed:
            raise GenerationError(_CLOSED)
        backend = self.backend
        updates = fit_adapter(stored, backend.adaptable, has_encoder=bool(self._runner.images))
        return Adapter(backend.make_adapter(updates), secrets.token_bytes(16))

    def submit(self, requests: Sequence[Request], deliver: Deliver) -> None:
        if os.getpid() != self._process:
            raise GenerationError("an engine does not survive a fork; load the model in the child process")
        with self._closing:
            if self._closed:
                raise GenerationError(_CLOSED)
            self._commands.put(partial(self._runner.start, requests, deliver))

    def abort(self, request_ids: Iterable[str]) -> None:
        self._commands.put(partial(self._runner.end, list(request_ids)))

    def stats(self) -> Stats:
        scheduler, pool, busy_since = self.scheduler, self.scheduler.cache.blocks.pool, self._busy_since
        return Stats(
            num_running=len(scheduler.running),
            num_waiting=len(scheduler.waiting) + (images.num_waiting if (images := self._runner.images) else 0),
            num_preemptions=scheduler.num_preemptions,
            kv_tokens=round(pool.capacity * self._tokens_per_block),
            kv_tokens_held=int(pool.num_held * self._tokens_per_block),
            kv_tokens_cached=int(pool.num_cached * self._tokens_per_block),
            step_seconds=0 if busy_since is None else time.monotonic() - busy_since,
            last_step_failed=self._runner.last_step_failed or self._has_failed.is_set(),
            acceptance=speculator.acceptance if (speculator := self._runner.speculator) else None,
        )

    def reset_prefix_cache(self) -> None:
        self._commands.put(self._runner.forget_contents)

    def close(self) -> None:
        with self._closing:
            if not self._closed:
                self._closed = True
                self._runner.reason_for_faults = _CLOSED
                self.backend.interrupt()
                self._commands.put(lambda: None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self) -> None:
        try:
            while not (self._closed and self._commands.empty()):
                self._take_turn()
        except Exception as error:  # its state can no longer be trusted, and nobody must be left waiting
            logger.error("the engine stopped: %r", error)
            self._runner.last_step_failed = True
        with self._closing:
            self._closed = True
            with suppress(Exception):
                self._runner.close()
        while not self._commands.empty():
            with suppress(Exception):
                self._commands.get()()
        for live in self._runner.requests.values():
            with suppress(Exception):
                live.deliver(GenerationError(_CLOSED))

    def _take_turn(self) -> None:
        self._busy_since = time.monotonic()
        if not self._commands.empty():
            self._commands.get()()
        elif self._runner.has_work:
            self._runner.step()
        else:
            self._runner.rest(self._spare_blocks)
            self._busy_since = None
            self._commands.get()()
