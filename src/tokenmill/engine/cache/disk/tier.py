"""Decides what the prefix cache offers to the disk, and what it asks of it."""

from functools import partial

from tokenmill.backends.backend import DeviceBackend
from tokenmill.engine.cache.disk.archive import Archive
from tokenmill.engine.cache.disk.reader import Reader
from tokenmill.engine.cache.disk.restoring import Restorer
from tokenmill.engine.cache.disk.writer import Writer
from tokenmill.engine.cache.manager import KVCacheManager
from tokenmill.engine.protocol import DiskStats
from tokenmill.engine.sequence import CacheKey, Sequence

MIN_TOKENS = 256  # a shorter prefix is neither written nor looked for

_MIN_GAIN_TOKENS = 32  # beyond what memory has
_CAP_SHARE = 0.75  # that one sequence may fill, or its end would evict its start
# Between steps, reading may take a quarter of a step's time. With no step to run, it takes slices of this length.
_STEP_SHARE, _IDLE_SECONDS = 0.25, 0.005


class DiskTier:
    """Follows the running sequences. Only the engine's thread calls it, and that never waits long for the disk."""

    def __init__(self, cache: KVCacheManager, backend: DeviceBackend, archive: Archive) -> None:
        self.reader, self.writer = Reader(archive), Writer(archive)
        self.has_just_read = False  # so the engine has waited already, or has a sequence to go on with
        self._cache, self._backend = cache, backend
        self.restorer = Restorer(cache, backend, self.reader)
        footprint = backend.footprint
        self._block_size, self._tables = footprint.block_size, range(len(footprint.windows))
        self._token_bytes = footprint.block_bytes * len(footprint.windows) // footprint.block_size
        self._max_tokens = int(archive.store.limit * _CAP_SHARE) // self._token_bytes
        self._saving: set[Sequence] = set()
        self._prefilling: dict[Sequence, int] = {}  # those of them within a prompt, with the tokens offered so far
        self._step_seconds = 0.0

    def stats(self) -> DiskStats:
        return DiskStats(self.restorer.num_hit_tokens, self.reader.num_bytes, self.writer.num_bytes)

    def start(self, sequence: Sequence) -> None:
        """Takes a sequence that has just been given what memory has of its prefix."""
        start, end = sequence.num_computed, sequence.first_output // self._block_size * self._block_size
        if end >= max(MIN_TOKENS, start + _MIN_GAIN_TOKENS):
            snapshots = range(start + self._block_size, end + 1, self._block_size) if self._cache.states else ()
            keys = [sequence.cache_key(length, self._block_size) for length in snapshots]
            self.restorer.look_up(sequence, self._block_keys(sequence, start, end) + keys)
        if sequence.saves_to_disk and self.reader.is_faster(self._token_bytes, 1):
            self._saving.add(sequence)
            if sequence.prompt_length >= MIN_TOKENS:
                self._prefilling[sequence] = 0

    def release(self, sequence: Sequence) -> None:
        """Takes a sequence that stops running. All of it is offered now, with its answer."""
        self.restorer.cancel(sequence)
        self._prefilling.pop(sequence, None)
        if sequence in self._saving:
            self._saving.remove(sequence)
            self._offer(sequence, 0, with_snapshots=True)

    def note_step(self, num_tokens: int, seconds: float) -> None:
        self._step_seconds = seconds
        self.reader.note_step(num_tokens, seconds)

    def exchange(self, *, is_idle: bool) -> None:
        """Moves pieces in both directions. It runs between steps, when all that was scheduled has been computed."""
        self.writer.copy_batch()
        for sequence, start in list(self._prefilling.items()):
            if not sequence.awaits_disk:
                is_done = sequence.num_computed >= sequence.prompt_length
                self._prefilling[sequence] = self._offer(sequence, start, with_snapshots=is_done)
                if is_done:
                    del self._prefilling[sequence]
        self.has_just_read = bool(self.restorer.restores)
        if self.has_just_read:
            self.restorer.advance(_IDLE_SECONDS if is_idle else self._step_seconds * _STEP_SHARE)

    def remove(self, sequence: Sequence) -> None:
        """Deletes the pieces of a sequence whose values were not finite."""
        end = sequence.num_published * self._block_size
        keys = self._block_keys(sequence, 0, end) + self._snapshot_keys(sequence, end)
        self.reader.removals = [self.writer.remove([sequence.disk_secret(key) for key in keys])]

    def clear(self, owner: bytes) -> None:
        """Deletes an owner's pieces. Its running sequences add none."""
        for sequence in [restoring for restoring in self.restorer.restores if restoring.owner == owner]:
            self.restorer.finish(sequence)
        self._saving = {sequence for sequence in self._saving if sequence.owner != owner}
        self._prefilling = {sequence: start for sequence, start in self._prefilling.items() if sequence in self._saving}
        self.reader.removals = [self.writer.clear(owner)]

    def close(self) -> None:
        for sequence in [*self._saving, *self.restorer.restores]:
            self._cache.settle(sequence)
            self.release(sequence)
        self.reader.close()
        self.writer.close()

    def _offer(self, sequence: Sequence, start: int, *, with_snapshots: bool) -> int:
        """Offers the full blocks from `start` on, and returns how far that went."""
        end = min(sequence.num_published, self._max_tokens // self._block_size) * self._block_size
        if end < MIN_TOKENS:
            return start
        keys = self._block_keys(sequence, start, end)
        if with_snapshots:
            keys += self._snapshot_keys(sequence, end)
        self.writer.offer(sequence.owner, {sequence.disk_secret(key): partial(self._copy, key) for key in keys})
        return end

    def _block_keys(self, sequence: Sequence, start: int, end: int) -> list[CacheKey]:
        lengths = range(start + self._block_size, end + 1, self._block_size)
        return [sequence.cache_key(length, self._block_size, table) for length in lengths for table in self._tables]

    def _snapshot_keys(self, sequence: Sequence, end: int) -> list[CacheKey]:
        points = (point for point in sequence.snapshot_points if MIN_TOKENS <= point <= end)
        keys = [sequence.cache_key(point, self._block_size) for point in points]
        if sequence.answer_snapshot and end == sequence.num_published * self._block_size:
            keys.append(sequence.answer_snapshot)
        return keys

    def _copy(self, key: CacheKey) -> bytes | None:
        index = self._cache.pool_of(key).find(key)
        return None if index is None else self._backend.read_cache(key.table, index)
