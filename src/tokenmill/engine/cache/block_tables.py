"""Each sequence's blocks of keys and values. A table with a window lets go of the blocks behind it."""

from tokenmill.backends.backend import Footprint
from tokenmill.engine.cache.block_pool import BlockPool
from tokenmill.engine.sequence import Sequence

GONE = -1


class BlockTables:
    def __init__(self, pool: BlockPool, footprint: Footprint, max_step_tokens: int) -> None:
        self.pool = pool
        self._footprint = footprint
        self._windows = footprint.windows
        self._size = footprint.block_size
        self._max_step_tokens = max_step_tokens
        self._copies: list[tuple[int, int]] = []

    def cached_lengths(self, sequence: Sequence) -> list[int]:
        """The prefixes, shortest first, for which every table has the blocks that the next token reads."""
        lengths = [0]
        found_since = [0] * len(self._windows)
        for length in range(self._size, sequence.first_output + 1, self._size):
            key = sequence.prefix_hash(length, self._size)
            for table, window in enumerate(self._windows):
                if self.pool.find((key, table)) is None:
                    if window is None:
                        return lengths
                    found_since[table] = length // self._size
            if all(since <= self._first_read(table, length) for table, since in enumerate(found_since)):
                lengths.append(length)
        return lengths

    def can_start(self, sequence: Sequence, cached: int) -> bool:
        """There must be room for all its tokens and not just a step's, or it would start only to be preempted."""
        shared = sum(self.pool.is_held(block) for table in self._hits(sequence, cached) for block in table)
        needed = self._footprint.blocks_for(len(sequence.tokens), self._max_step_tokens)
        return needed - shared <= self.pool.num_available

    def start(self, sequence: Sequence, cached: int) -> None:
        sequence.tables = self._hits(sequence, cached)
        sequence.num_published = cached // self._size
        for block in self._held(sequence):
            self.pool.share(block)

    def can_advance(self, sequence: Sequence, end: int) -> bool:
        added = -(-end // self._size) - len(sequence.tables[0]) + self._ends_in_shared_block(sequence)
        return added * len(self._windows) <= self.pool.num_available

    def advance(self, sequence: Sequence, end: int) -> None:
        if self._ends_in_shared_block(sequence):
            for blocks in sequence.tables:
                shared, blocks[-1] = blocks[-1], self.pool.allocate()
                self._copies.append((shared, blocks[-1]))
                self.pool.release([shared])
        while len(sequence.tables[0]) * self._size < end:
            for blocks in sequence.tables:
                blocks.append(self.pool.allocate())

    def take_copies(self) -> list[tuple[int, int]]:
        """The blocks to copy before the step that has been planned, each with its destination."""
        copies, self._copies = self._copies, []
        return copies

    def publish(self, sequence: Sequence) -> None:
        """Blocks are offered before they are computed.

        A layer stores the whole step's keys before it reads any, so sequences in one step, such as a request's
        choices, already share a prefix.
        """
        for index in range(sequence.num_published, sequence.num_settled // self._size):
            key = sequence.prefix_hash((index + 1) * self._size, self._size)
            for table, blocks in enumerate(sequence.tables):
                self.pool.publish(blocks[index], (key, table))
            sequence.num_published = index + 1

    def trim(self, sequence: Sequence) -> None:
        for table, blocks in enumerate(sequence.tables):
            first = end = self._first_read(table, sequence.num_settled)
            while first and blocks[first - 1] != GONE:
                first -= 1
            if first < end:
                self.pool.release(blocks[first:end])
                blocks[first:end] = [GONE] * (end - first)

    def roll_back(self, sequence: Sequence) -> None:
        kept = -(-sequence.num_computed // self._size)
        for blocks in sequence.tables:
            self.pool.release(blocks[kept:])
            del blocks[kept:]

    def fork(self, parent: Sequence, child: Sequence) -> None:
        child.tables = [list(blocks) for blocks in parent.tables]
        for block in self._held(child):
            self.pool.share(block)

    def release(self, sequence: Sequence) -> None:
        self.pool.release(self._held(sequence))
        sequence.tables = []

    def _ends_in_shared_block(self, sequence: Sequence) -> bool:
        """After a fork, a block that is not full is copied before it is written to."""
        return bool(sequence.num_computed % self._size) and self.pool.is_shared(sequence.tables[0][-1])

    def _first_read(self, table: int, position: int) -> int:
        """The first block that a query at this position reads."""
        window = self._windows[table]
        return 0 if window is None else max(position - window + 1, 0) // self._size

    def _hits(self, sequence: Sequence, length: int) -> list[list[int]]:
        def hits(table: int) -> list[int]:
            first = self._first_read(table, length)
            ends = range((first + 1) * self._size, length + 1, self._size)
            return [GONE] * first + [self.pool.block_of((sequence.prefix_hash(end, self._size), table)) for end in ends]

        return [hits(table) for table in range(len(self._windows))]

    def _held(self, sequence: Sequence) -> list[int]:
        """In order of position."""
        return [block for blocks in zip(*sequence.tables, strict=True) for block in blocks if block != GONE]
