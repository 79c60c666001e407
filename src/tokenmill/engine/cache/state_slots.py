"""Keeps each sequence's recurrent state, and the snapshots that let a later sequence start from it.

A state cannot be cut back to a shorter prefix, as keys can. So it is saved where a later prompt is likely to go
another way: near the prompt's end, near the answer's end, and where this prompt left an earlier one.
"""

from collections.abc import Container

from tokenmill.engine.cache.block_pool import BlockPool
from tokenmill.engine.sequence import CacheKey, Sequence

# The next turn's template often rewrites a prompt's last few tokens, such as an opening <think>.
_REWRITTEN_TOKENS = 8
_MIN_BRANCH_BLOCKS = 4  # that a snapshot at a branch must save


class StateSlots:
    """Allocates slots. A step reads a state from one and writes others, so no snapshot or rollback needs a copy."""

    def __init__(self, pool: BlockPool, block_size: int) -> None:
        self.pool = pool
        self._block_size = block_size
        self._pending_snapshots: set[CacheKey] = set()  # the snapshots that the step being planned will make

    def longest_cached(self, sequence: Sequence, lengths: list[int], on_disk: Container[object] = ()) -> int:
        """Returns the longest of the cached prefix lengths that also has a snapshot."""
        keys = ((length, sequence.cache_key(length, self._block_size)) for length in lengths[:0:-1])
        return next((length for length, key in keys if self.pool.find(key) is not None or key in on_disk), 0)

    def awaits_snapshot(self, sequence: Sequence, cached: int, lengths: list[int]) -> bool:
        """Returns whether this step will make a later snapshot for the sequence, as it may of a sibling's prompt."""
        later = (sequence.cache_key(length, self._block_size) for length in lengths if length > cached)
        return not self._pending_snapshots.isdisjoint(later)

    def start(self, sequence: Sequence, cached: int, branch: int | None) -> None:
        """Starts a sequence at `cached`, in place of any state that it has.

        `branch` is how much of it earlier prompts had, or None without a prefix cache.
        """
        earlier, sequence.states = list(sequence.states.values()), {}
        if cached:
            sequence.states[cached] = self.pool.block_of(sequence.cache_key(cached, self._block_size))
            self.pool.share(sequence.states[cached])
        self.pool.release(earlier)
        if branch is not None:
            points = {(sequence.prompt_length - _REWRITTEN_TOKENS) // self._block_size * self._block_size}
            if branch - cached >= _MIN_BRANCH_BLOCKS * self._block_size:
                points.add(branch)
            sequence.snapshot_points = sorted(points)

    def needed_to_advance(self, sequence: Sequence, end: int) -> int:
        return len(self._rollback_points(sequence, end)) + (0 if self._may_overwrite(sequence) else 1)

    def advance(self, sequence: Sequence, end: int, promised: int) -> list[tuple[int, int]]:
        """Allocates slots for a step, and returns the positions whose state it reads or writes, with their slots.

        A snapshot is given up if it would take one of the slots that are `promised` to other sequences.
        """
        start, states, pool = sequence.num_computed, sequence.states, self.pool
        slots = {start: states[start]} if start else {}
        slots |= {position: pool.allocate() for position in self._rollback_points(sequence, end)}
        if self._may_overwrite(sequence) and not (pool.is_published(states[start]) and pool.num_available > promised):
            pool.withdraw(states[start])
            slots[end] = states.pop(start)
        else:
            slots[end] = pool.allocate()
        for position in sequence.snapshot_points:
            if start < position <= end and (position in slots or pool.num_available > promised):
                slots[position] = slots[position] if position in slots else pool.allocate()
                self._pending_snapshots.add(sequence.cache_key(position, self._block_size))
        states |= {position: slot for position, slot in slots.items() if position > start}
        return sorted(slots.items())

    def settle(self, sequence: Sequence) -> None:
        """Publishes the states that are snapshots, and frees those that the sequence has passed.

        It runs between steps.
        """
        self._pending_snapshots.clear()
        for position, slot in sorted(sequence.states.items()):
            if position in sequence.snapshot_points:
                self.pool.publish(slot, sequence.cache_key(position, self._block_size))
            elif sequence.snapshot_points and sequence.prompt_length <= position <= len(sequence.tokens):
                self._offer_from_answer(sequence, position, slot)
            if position < sequence.num_settled:
                self.pool.release([sequence.states.pop(position)])

    def roll_back(self, sequence: Sequence) -> None:
        self.pool.release([sequence.states.pop(p) for p in list(sequence.states) if p > sequence.num_computed])

    def fork(self, parent: Sequence, child: Sequence) -> None:
        child.states = dict(parent.states)
        for slot in child.states.values():
            self.pool.share(slot)

    def release(self, sequence: Sequence) -> None:
        self.pool.release(list(sequence.states.values()))
        sequence.states.clear()

    def _offer_from_answer(self, sequence: Sequence, position: int, slot: int) -> None:
        """Publishes a snapshot from the answer in place of the last, or a long answer would evict all others."""
        if (
            position % self._block_size == 0
            and (key := sequence.cache_key(position, self._block_size)) != sequence.answer_snapshot
        ):
            if (earlier := self.pool.find(sequence.answer_snapshot)) is not None:
                self.pool.withdraw(earlier)
            self.pool.publish(slot, key)
            sequence.answer_snapshot = key

    def _rollback_points(self, sequence: Sequence, end: int) -> range:
        """Returns the positions within a draft, whose states are kept in case the rest is rejected."""
        return range(max(len(sequence.tokens), sequence.num_computed + 1), end)

    def _may_overwrite(self, sequence: Sequence) -> bool:
        start = sequence.num_computed
        is_drafted = start >= len(sequence.tokens) and bool(sequence.draft)  # so the state may be rolled back to
        return start > 0 and not is_drafted and not self.pool.is_shared(sequence.states[start])
