"""Manages all that is cached for sequences: KV blocks and, for a hybrid model, recurrent states."""

from tokenmill.engine.cache.block_tables import BlockTables
from tokenmill.engine.cache.state_slots import StateSlots
from tokenmill.engine.sequence import Sequence

_SPARE_SLOTS = 3  # what one sequence goes through


class KVCacheManager:
    """Gives the scheduler one interface to the block tables, the state slots and the prefix cache."""

    def __init__(self, blocks: BlockTables, states: StateSlots | None, *, prefix_caching: bool) -> None:
        self.blocks = blocks
        self.states = states
        self._parts: list[BlockTables | StateSlots] = [blocks, states] if states else [blocks]
        self._prefix_caching = prefix_caching

    def register(self, sequence: Sequence) -> None:
        """Makes a request's choices share their prompt with each other alone, if prefix caching is off."""
        if not self._prefix_caching and sequence.sibling_salt:
            sequence.salt = sequence.sibling_salt

    def cached_length(self, sequence: Sequence) -> int:
        return self._longest(sequence, self._cached_lengths(sequence))

    def try_start(self, sequence: Sequence) -> bool:
        """Gives a sequence its cached prefix if there is room for the rest, and returns whether there was."""
        lengths = self._cached_lengths(sequence)
        cached = self._longest(sequence, lengths)
        if not self.blocks.can_start(sequence, cached):
            return False
        if self.states:
            if not self.states.can_start(sequence, cached, lengths):
                return False
            self.states.start(sequence, cached, lengths[-1] if self._shares(sequence) else None)
        self.blocks.start(sequence, cached)
        sequence.num_computed = cached
        return True

    def can_advance(self, sequence: Sequence, end: int) -> bool:
        return all(part.can_advance(sequence, end) for part in self._parts)

    def advance(self, sequence: Sequence, end: int) -> list[tuple[int, int]]:
        """Makes room for the tokens up to `end`, and returns where the step reads and writes recurrent states."""
        marks = self.states.advance(sequence, end) if self.states else []
        self.blocks.advance(sequence, end)
        sequence.num_computed = end
        self._publish(sequence)
        return marks

    def settle(self, sequence: Sequence) -> None:
        """Frees what no later token needs. It runs between steps."""
        self.blocks.trim(sequence)
        if self.states:
            self.states.settle(sequence)

    def roll_back(self, sequence: Sequence, length: int) -> None:
        """Forgets the work on the drafted tokens from `length` on, as if they had never run."""
        sequence.num_computed = min(sequence.num_computed, length)
        for part in self._parts:
            part.roll_back(sequence)
        self._publish(sequence)

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """Makes the child share all that has been computed for the parent. It runs between steps."""
        self.settle(parent)
        child.num_computed = parent.num_computed
        for part in self._parts:
            part.fork(parent, child)

    def release(self, sequence: Sequence) -> None:
        self.settle(sequence)
        for part in self._parts:
            part.release(sequence)
        sequence.num_computed = 0

    def forget_contents(self) -> None:
        for part in self._parts:
            part.pool.forget_contents()

    def evict_idle(self, spare_blocks: int) -> tuple[list[int], list[int]]:
        """Returns the free blocks and slots, beyond a few spares, whose memory the caller must give back."""
        return self.blocks.pool.evict_idle(spare_blocks), self.states.pool.evict_idle(
            _SPARE_SLOTS
        ) if self.states else []

    def _shares(self, sequence: Sequence) -> bool:
        return self._prefix_caching or sequence.sibling_salt is not None

    def _publish(self, sequence: Sequence) -> None:
        if self._shares(sequence):
            self.blocks.publish(sequence)

    def _cached_lengths(self, sequence: Sequence) -> list[int]:
        return self.blocks.cached_lengths(sequence) if self._shares(sequence) else [0]

    def _longest(self, sequence: Sequence, lengths: list[int]) -> int:
        return self.states.longest_cached(sequence, lengths) if self.states else lengths[-1]
