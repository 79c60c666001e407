"""Writes pieces to the archive on a thread of its own. The engine's thread only copies them out, between steps."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import groupby, islice
from queue import Empty, SimpleQueue
from typing import NamedTuple

from tokenmill.engine.cache.disk.archive import Archive

logger = logging.getLogger(__name__)

# Returns a piece's bytes, or None if memory no longer holds it. Only the engine's thread may call it.
Source = Callable[[], bytes | None]

_BATCH_BYTES = 32 * 2**20
_BATCH_PIECES = 1024
# Beyond these the disk has fallen so far behind that offers are dropped.
_MAX_OFFERS, _MAX_MISSING = 1024, 2**16
_CLOSING_SECONDS = 5
_POLL_SECONDS = 0.005


class _Missing(NamedTuple):
    owner: bytes
    source: Source


class Writer:
    """Takes offers of pieces, finds out which the disk lacks, and asks the engine for one batch of those at a time."""

    def __init__(self, archive: Archive) -> None:
        self.num_bytes = 0  # that have been written
        self.wake: Callable[[], None] = lambda: None  # makes an idle engine call `copy_batch`
        self._archive = archive
        self._tasks: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._missing: dict[bytes, _Missing] = {}  # by their secrets, on the writer's thread
        self._requests: SimpleQueue[list[Source]] = SimpleQueue()
        self._copies: SimpleQueue[list[bytes | None]] = SimpleQueue()
        self._is_closing = False
        self._tasks.put(archive.tidy)
        self._thread = threading.Thread(target=self._run, name="tokenmill-disk-writer", daemon=True)
        self._thread.start()

    def offer(self, owner: bytes, sources: Mapping[bytes, Source]) -> None:
        """Offers pieces by their secrets, in the order of their prompt. Those that are stored count as used."""
        if sources and self._tasks.qsize() < _MAX_OFFERS:
            self._tasks.put(partial(self._note_missing, owner, sources))

    def remove(self, secrets: list[bytes]) -> Future[None]:
        return self._after_earlier_tasks(partial(self._archive.remove, secrets))

    def clear(self, owner: bytes) -> Future[None]:
        def clear() -> None:
            self._missing = {secret: piece for secret, piece in self._missing.items() if piece.owner != owner}
            self._archive.clear(owner)

        return self._after_earlier_tasks(clear)

    def copy_batch(self, timeout: float = 0) -> None:
        """Serves the writer's request for pieces, if it has one. All that was scheduled must have been computed."""
        if not timeout and self._requests.empty():
            return
        with suppress(Empty):
            sources, size = self._requests.get(timeout=timeout), 0
            copies: list[bytes | None] = []
            try:
                while size < _BATCH_BYTES and len(copies) < len(sources):
                    copies.append(sources[len(copies)]())
                    size += len(copies[-1] or b"")
            finally:
                self._copies.put(copies or [None])

    def close(self) -> None:
        """Writes what is left, for a few seconds at most."""
        self._tasks.put(partial(setattr, self, "_is_closing", True))
        deadline = time.monotonic() + _CLOSING_SECONDS
        try:
            while self._thread.is_alive() and time.monotonic() < deadline:
                self.copy_batch(_POLL_SECONDS)
        finally:
            self.wake = lambda: None  # which would keep the engine in memory
            self._copies.put([])

    def _after_earlier_tasks(self, task: Callable[[], None]) -> Future[None]:
        done: Future[None] = Future()
        self._tasks.put(task)
        self._tasks.put(partial(done.set_result, None))
        return done

    def _run(self) -> None:
        while self._missing or not self._is_closing:
            for _ in range(max(self._tasks.qsize(), not self._missing)):
                self._attempt(self._tasks.get())
            if self._missing:
                self._attempt(self._write_batch)

    def _attempt(self, task: Callable[[], object]) -> None:
        try:
            task()
        except Exception:  # later resets and lookups depend on this thread
            logger.exception("writing the prefix cache failed")
            self._missing = {}

    def _note_missing(self, owner: bytes, sources: Mapping[bytes, Source]) -> None:
        stored = self._archive.find({secret: secret for secret in sources})
        if len(self._missing) < _MAX_MISSING:
            self._missing |= {
                secret: _Missing(owner, source) for secret, source in sources.items() if secret not in stored
            }

    def _write_batch(self) -> None:
        wanted = dict(islice(self._missing.items(), _BATCH_PIECES))
        self._requests.put([piece.source for piece in wanted.values()])
        self.wake()
        if not (copies := self._copies.get()):  # the engine has gone
            self._missing, self._is_closing = {}, True
            return
        pieces = [(self._missing.pop(secret).owner, secret, data) for secret, data in zip(wanted, copies, strict=False)]
        for owner, owned in groupby(pieces, key=lambda piece: piece[0]):
            if present := {secret: data for _, secret, data in owned if data}:
                self.num_bytes += self._archive.write(owner, present)
