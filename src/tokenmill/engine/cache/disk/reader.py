"""Reads pieces from the archive on other threads, and judges whether that is faster than computing them."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any, TypeVar

from tokenmill.engine.cache.disk.archive import Archive
from tokenmill.engine.cache.disk.store import Location

_STUCK_SECONDS = 10  # after which nothing waits for the disk until it has answered
_THREADS = 4
_USUAL_SECONDS_PER_BYTE = 1 / 500e6
_MEASURED_BYTES = 256 * 2**20  # the reads that the disk's speed is averaged over
_MEASURED_TOKENS = 64  # a shorter step does not show the speed of a prefill
_SMOOTHING = 0.1

K = TypeVar("K")
V = TypeVar("V")


class Reader:
    """Starts lookups and reads, and returns their futures. Only the engine's thread calls it."""

    def __init__(self, archive: Archive) -> None:
        self.num_bytes = 0  # that have been read
        self.removals: list[Future[None]] = []  # a lookup must not overtake the latest
        self._archive = archive
        self._threads = ThreadPoolExecutor(_THREADS, "tokenmill-disk-reader")
        self._stuck: Future[Any] | None = None
        self._seconds_per_byte = _USUAL_SECONDS_PER_BYTE
        self._seconds_per_token: float | None = None

    def find(self, secrets: Mapping[K, bytes]) -> Future[dict[K, Location]]:
        return self._look_up(partial(self._find, secrets, self.removals))

    def read(self, secret: bytes, location: Location) -> Future[bytes | None]:
        return self._threads.submit(self._read, secret, location)

    def fetch(self, secrets: Mapping[K, bytes]) -> Future[dict[K, bytes]]:
        """Finds and reads the pieces in one go."""

        def fetch(removals: list[Future[None]]) -> dict[K, bytes]:
            found = self._find(secrets, removals)
            return {key: data for key, location in found.items() if (data := self._read(secrets[key], location))}

        return self._look_up(partial(fetch, self.removals))

    def gives_up(self, future: Future[Any], waiting_since: float) -> bool:
        """Returns whether to go on without a future that is not done."""
        if not self._is_stuck and time.monotonic() - waiting_since > _STUCK_SECONDS:
            self._stuck = future
        return self._is_stuck

    def note_step(self, num_tokens: int, seconds: float) -> None:
        if num_tokens >= _MEASURED_TOKENS:
            before = self._seconds_per_token or seconds / num_tokens
            self._seconds_per_token = before + (seconds / num_tokens - before) * _SMOOTHING

    def is_faster(self, num_bytes: int, num_tokens: int) -> bool:
        """Returns whether to read these bytes in place of computing these tokens."""
        if not self._seconds_per_token or num_bytes * self._seconds_per_byte < num_tokens * self._seconds_per_token:
            return True
        # A disk that is never read again could never show that it has recovered.
        self._seconds_per_byte -= max(self._seconds_per_byte - _USUAL_SECONDS_PER_BYTE, 0) * _SMOOTHING
        return False

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    @property
    def _is_stuck(self) -> bool:
        return self._stuck is not None and not self._stuck.done()

    def _look_up(self, work: Callable[[], dict[K, V]]) -> Future[dict[K, V]]:
        if not self._is_stuck:
            return self._threads.submit(work)
        miss: Future[dict[K, V]] = Future()
        miss.set_result({})
        return miss

    def _find(self, secrets: Mapping[K, bytes], removals: list[Future[None]]) -> dict[K, Location]:
        return {} if wait(removals, _STUCK_SECONDS).not_done else self._archive.find(secrets)

    def _read(self, secret: bytes, location: Location) -> bytes | None:
        started_at = time.perf_counter()
        data = self._archive.read(secret, location)
        seconds_per_byte = (time.perf_counter() - started_at) / location.length / _THREADS
        self._seconds_per_byte += (seconds_per_byte - self._seconds_per_byte) * min(
            location.length / _MEASURED_BYTES, 1
        )
        self.num_bytes += len(data or b"")
        return data
