"""Keeps each sequence's blocks of keys and values. A table with a sliding window frees the blocks behind it."""

from collections.abc import Container

from tokenmill.arithmetic import ceil_div
from tokenmill.backends.backend import Footprint
from tokenmill.engine.cache.block_pool import BlockPool
from tokenmill.engine.sequence import CacheKey, Sequence

GONE = -1  # stands in a table for a block that is behind the window


class BlockTables:
    """Allocates, shares and frees blocks. A sequence has one table for each group of layers with the same window."""

    def __init__(self, pool: BlockPool, footprint: Footprint, max_step_tokens: int) -> None:
        self.pool = pool
        self.footprint = footprint
        self._windows = footprint.windows
        self._block_size = footprint.block_size
        self.max_step_tokens = max_step_tokens
        self._copies: list[tuple[int, int]] = []

    def cached_lengths(self, sequence: Sequence, on_disk: Container[object] = ()) -> list[int]:
        """Returns the cached prefix lengths, shortest first, at which every table has what the next token reads."""
        lengths = [0]
        found_since = [0] * len(self._windows)
        for length in range(self._block_size, sequence.first_output + 1, self._block_size):
            key = sequence.prefix_hash(length, self._block_size)
            for table, window in enumerate(self._windows):
                if self.pool.find((key, table)) is None and (key, table) not in on_disk:
                    if window is None:
                        return lengths
                    found_since[table] = length // self._block_size
            if all(since <= self._first_read(table, length) for table, since in enumerate(found_since)):
                lengths.append(length)
        return lengths

    def needed_to_start(self, sequence: Sequence, cached: int) -> int:
        """Counts the blocks for all its tokens. With room for only one step, it would soon be preempted."""
        shared = sum(self.pool.is_held(block) for table in self._hits(sequence, cached) for block in table)
        return self.blocks_for(len(sequence.tokens)) - shared

    def blocks_for(self, num_tokens: int) -> int:
        return self.footprint.blocks_for(num_tokens, self.max_step_tokens)

    def start(self, sequence: Sequence, cached: int) -> None:
        """Gives the sequence a cached prefix, in place of any that it has."""
        earlier, sequence.tables = self._held(sequence), self._hits(sequence, cached)
        sequence.num_published = cached // self._block_size
        for block in self._held(sequence):
            self.pool.share(block)
        self.pool.release(earlier)

    def keys_of(self, sequence: Sequence, length: int) -> list[CacheKey]:
        """Returns the keys of the blocks that the token after a prefix reads, in order of position."""
        firsts = [self._first_read(table, length) for table in range(len(self._windows))]
        return [
            sequence.cache_key((index + 1) * self._block_size, self._block_size, table)
            for index in range(min(firsts), length // self._block_size)
            for table, first in enumerate(firsts)
            if index >= first
        ]

    def needed_to_advance(self, sequence: Sequence, end: int) -> int:
        added = ceil_div(end, self._block_size) - len(sequence.tables[0])
        if self._ends_in_shared_block(sequence):
            added += 1
        return added * len(self._windows)

    def advance(self, sequence: Sequence, end: int) -> None:
        if self._ends_in_shared_block(sequence):
            for blocks in sequence.tables:
                shared, blocks[-1] = blocks[-1], self.pool.allocate()
                self._copies.append((shared, blocks[-1]))
                self.pool.release([shared])
        while len(sequence.tables[0]) * self._block_size < end:
            for blocks in sequence.tables:
                blocks.append(self.pool.allocate())

    def take_copies(self) -> list[tuple[int, int]]:
        """Returns the blocks that must be copied before the planned step, each with its destination."""
        copies, self._copies = self._copies, []
        return copies

    def publish(self, sequence: Sequence) -> None:
        """Offers full blocks to the prefix cache, even before they are computed.

        A layer stores the whole step's keys before it reads any, so sequences in one step, such as a request's choices,
        already share a prefix.
        """
        for index in range(sequence.num_published, sequence.num_settled // self._block_size):
            key = sequence.prefix_hash((index + 1) * self._block_size, self._block_size)
            for table, blocks in enumerate(sequence.tables):
                self.pool.publish(blocks[index], (key, table))
            sequence.num_published = index + 1

    def withdraw(self, sequence: Sequence, length: int) -> None:
        sequence.num_published = min(sequence.num_published, length // self._block_size)
        for blocks in sequence.tables:
            for block in blocks[length // self._block_size :]:
                self.pool.withdraw(block)

    def trim(self, sequence: Sequence) -> None:
        """Frees the blocks that have fallen behind a sliding window."""
        for table, blocks in enumerate(sequence.tables):
            first = end = self._first_read(table, sequence.num_settled)
            while first and blocks[first - 1] != GONE:
                first -= 1
            if first < end:
                self.pool.release(blocks[first:end])
                blocks[first:end] = [GONE] * (end - first)

    def roll_back(self, sequence: Sequence) -> None:
        kept = ceil_div(sequence.num_computed, self._block_size)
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
        """Returns whether its last block is partly filled and shared since a fork, so that it needs a copy."""
        return bool(sequence.num_computed % self._block_size) and self.pool.is_shared(sequence.tables[0][-1])

    def _first_read(self, table: int, position: int) -> int:
        """Returns the index of the first block that a query at this position reads."""
        window = self._windows[table]
        return 0 if window is None else max(position - window + 1, 0) // self._block_size

    def _hits(self, sequence: Sequence, length: int) -> list[list[int]]:
        """Returns the block tables of a cached prefix."""

        def hits(table: int) -> list[int]:
            first = self._first_read(table, length)
            ends = range((first + 1) * self._block_size, length + 1, self._block_size)
            return [GONE] * first + [
                self.pool.block_of((sequence.prefix_hash(end, self._block_size), table)) for end in ends
            ]

        return [hits(table) for table in range(len(self._windows))]

    def _held(self, sequence: Sequence) -> list[int]:
        """Returns all the blocks that the sequence holds, in order of position."""
        return [block for blocks in zip(*sequence.tables, strict=True) for block in blocks if block != GONE]
