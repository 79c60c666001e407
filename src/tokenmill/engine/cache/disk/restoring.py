"""Brings a sequence's prefix from the disk into the prefix cache, while other sequences go on."""

import time
from collections import deque
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tokenmill.backends.backend import DeviceBackend
from tokenmill.engine.cache.disk.reader import Reader
from tokenmill.engine.cache.disk.store import Location
from tokenmill.engine.cache.manager import KVCacheManager, Needs
from tokenmill.engine.sequence import CacheKey, Sequence

_LOOKUP_SECONDS = 0.003  # most lookups end sooner, and a miss then costs its sequence no step
_SHARED_TOKENS = 256  # a sequence that shares this many with a restoring one waits for it
_READ_AHEAD_BYTES = 16 * 2**20  # for all sequences together


class _Read(NamedTuple):
    key: CacheKey
    data: Future[bytes | None]


@dataclass(eq=False)
class _Restore:
    """Tracks one sequence from its lookup until it starts again."""

    sequence: Sequence
    lookup: Future[dict[CacheKey, Location]]
    is_first_start: bool
    progressed_at: float = field(default_factory=time.monotonic)
    branch: int = 0  # how far memory and disk together have its keys and values
    held: dict[CacheKey, int] = field(default_factory=dict)  # the blocks and the slot of its prefix
    unread: deque[CacheKey] = field(default_factory=deque)
    reading: deque[_Read] = field(default_factory=deque)
    has_read: bool = False


class Restorer:
    """Fills blocks for sequences that have been admitted, and then starts each again from its longer prefix.

    A sequence holds those blocks as its own, so a preemption frees them. It takes no step until it is done.
    """

    def __init__(self, cache: KVCacheManager, backend: DeviceBackend, reader: Reader) -> None:
        self.restores: dict[Sequence, _Restore] = {}
        self.num_hit_tokens = 0
        self._cache, self._backend, self._reader = cache, backend, reader

    def look_up(self, sequence: Sequence, keys: list[CacheKey]) -> None:
        """Asks the disk for the keys that a sequence which has just started lacks."""
        lookup = self._reader.find({key: sequence.disk_secret(key) for key in keys})
        if wait([lookup], _LOOKUP_SECONDS).not_done or lookup.result():
            self.restores[sequence] = _Restore(sequence, lookup, is_first_start=sequence.num_cached is None)
            sequence.awaits_disk = True

    def is_fetching_for(self, sequence: Sequence) -> bool:
        """Returns whether much of a waiting sequence's prefix is being read, or will be computed, for another."""
        block_size = self._backend.footprint.block_size
        for other in self.restores:
            length = min(other.num_computed + _SHARED_TOKENS, other.first_output) // block_size * block_size
            wanted = other.prefix_hash(length, block_size)
            if length <= sequence.first_output and sequence.prefix_hash(length, block_size) == wanted:
                return True
        return False

    def advance(self, seconds: float) -> None:
        """Takes in what has been read, and waits this long for more. It returns as soon as a sequence can go on."""
        deadline, count = time.monotonic() + seconds, len(self.restores)
        while True:
            awaited = [future for restore in list(self.restores.values()) if (future := self._advance(restore))]
            if len(self.restores) < count or (left := deadline - time.monotonic()) <= 0:
                return
            wait(awaited, left, FIRST_COMPLETED)

    def cancel(self, sequence: Sequence) -> None:
        """Ends a sequence's restore. What has arrived stays in the prefix cache."""
        if restore := self.restores.pop(sequence, None):
            self._let_go(restore)
            sequence.awaits_disk = False
            if restore.is_first_start:
                sequence.num_cached = None

    def finish(self, sequence: Sequence) -> None:
        """Starts the sequence from all that the prefix cache now has."""
        restore, before = self.restores.pop(sequence), sequence.num_computed
        self._cache.restart(sequence, restore.branch)
        self._let_go(restore)
        sequence.awaits_disk = False
        if restore.is_first_start:
            sequence.num_cached = sequence.num_computed
            self.num_hit_tokens += max(sequence.num_computed - before, 0) if restore.has_read else 0

    def _advance(self, restore: _Restore) -> Future[Any] | None:
        """Does what needs no waiting, and returns what the restore then waits for."""
        awaited: Future[Any] | None = restore.lookup
        if restore.lookup.done():
            self._take_reads(restore)
            if not restore.held:
                self._plan(restore)
            self._start_reads(restore)
            awaited = restore.reading[0].data if restore.reading else None
        if awaited and not self._reader.gives_up(awaited, restore.progressed_at):
            return awaited
        self.finish(restore.sequence)
        return None

    def _plan(self, restore: _Restore) -> None:
        """Takes the memory for the longest prefix that memory and disk have together, if that is worth reading."""
        cache, sequence, found = self._cache, restore.sequence, restore.lookup.result()
        restore.progressed_at = time.monotonic()
        length, restore.branch = cache.longest_prefix(sequence, found)
        in_memory = {key: cache.pool_of(key).find(key) for key in cache.keys_of(sequence, length)}
        unread = [key for key, index in in_memory.items() if index is None]
        if not unread or length <= sequence.num_computed:
            return
        unheld = [key for key, index in in_memory.items() if index is None or not cache.pool_of(key).is_held(index)]
        num_slots = sum(key.table is None for key in unheld)
        is_faster = self._reader.is_faster(sum(found[key].length for key in unread), length - sequence.num_computed)
        if not (is_faster and cache.has_room(Needs(len(unheld) - num_slots, num_slots))):
            return
        restore.held = {key: index for key, index in in_memory.items() if index is not None}
        for key, index in restore.held.items():  # before an allocation can evict it
            cache.pool_of(key).share(index)
        restore.held |= {key: cache.pool_of(key).allocate() for key in unread}
        restore.unread = deque(unread)

    def _start_reads(self, restore: _Restore) -> None:
        found, num_started = restore.lookup.result(), len(restore.reading)
        room = _READ_AHEAD_BYTES / len(self.restores) - sum(found[read.key].length for read in restore.reading)
        while room > 0 and num_started < len(restore.unread):
            key = restore.unread[num_started]
            restore.reading.append(_Read(key, self._reader.read(restore.sequence.disk_secret(key), found[key])))
            room, num_started = room - found[key].length, num_started + 1

    def _take_reads(self, restore: _Restore) -> None:
        """Copies the pieces that have arrived into their blocks. After a bad one, the restore is planned anew."""
        while restore.reading and restore.reading[0].data.done():
            key, future = restore.reading.popleft()
            restore.progressed_at = time.monotonic()
            if (data := future.result()) is None:
                found = restore.lookup.result()
                segment = found[key].segment
                for lost in [other for other, location in found.items() if location.segment == segment]:
                    del found[lost]
                self._let_go(restore)
                return
            self._backend.write_cache(key.table, restore.held[key], data)
            self._cache.pool_of(key).publish(restore.held[key], key)
            restore.unread.popleft()
            restore.has_read = True

    def _let_go(self, restore: _Restore) -> None:
        for key, index in reversed(restore.held.items()):
            self._cache.pool_of(key).release([index])
        restore.held, restore.unread, restore.reading = {}, deque(), deque()
