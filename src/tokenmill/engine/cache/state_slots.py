"""Each sequence's recurrent state, and the snapshots that let a later one start from it.

A state cannot be cut back to a shorter prefix, as keys can. So it is saved where a later prompt is likely to go
another way: near the prompt's end, near the answer's end, and where this prompt left an earlier one.
"""

from tokenmill.engine.cache.block_pool import BlockPool
from tokenmill.engine.sequence import Sequence

# The next turn's template often rewrites a prompt's last few tokens, such as an opening <think>.
_REWRITTEN_TOKENS = 8
_LEAST_BRANCH_BLOCKS = 4  # that a snapshot at a branch must save


class StateSlots:
    """A step reads a state from one slot and leaves it in others, so neither a snapshot nor a rollback copies."""

    def __init__(self, pool: BlockPool, block_size: int) -> None:
        self.pool = pool
        self._size = block_size
        self._coming: set[bytes] = set()  # the snapshots that the step being planned will make

    def longest_cached(self, sequence: Sequence, lengths: list[int]) -> int:
        return next((n for n in lengths[:0:-1] if self.pool.find(sequence.prefix_hash(n, self._size)) is not None), 0)

    def can_start(self, sequence: Sequence, cached: int, lengths: list[int]) -> bool:
        """It is worth waiting a step for a snapshot, as a request's later choices do."""
        if any(sequence.prefix_hash(length, self._size) in self._coming for length in lengths if length > cached):
            return False
        return self.pool.num_available > bool(cached)

    def start(self, sequence: Sequence, cached: int, branch: int | None) -> None:
        """`branch` is how much of it earlier prompts had, or None where nothing is cached."""
        if cached:
            sequence.states[cached] = self.pool.block_of(sequence.prefix_hash(cached, self._size))
            self.pool.share(sequence.states[cached])
        if branch is not None:
            points = {(sequence.prompt_length - _REWRITTEN_TOKENS) // self._size * self._size}
            if branch - cached >= _LEAST_BRANCH_BLOCKS * self._size:
                points.add(branch)
            sequence.snapshot_points = sorted(points)

    def can_advance(self, sequence: Sequence, end: int) -> bool:
        return (
            len(self._rollback_points(sequence, end)) + (not self._may_overwrite(sequence)) <= self.pool.num_available
        )

    def advance(self, sequence: Sequence, end: int) -> list[tuple[int, int]]:
        start, states, pool = sequence.num_computed, sequence.states, self.pool
        marks = {start: states[start]} if start else {}
        marks |= {position: pool.allocate() for position in self._rollback_points(sequence, end)}
        if self._may_overwrite(sequence) and not (pool.is_published(states[start]) and pool.num_available):
            pool.withdraw(states[start])
            marks[end] = states.pop(start)
        else:
            marks[end] = pool.allocate()
        for position in sequence.snapshot_points:
            if start < position <= end and (position in marks or pool.num_available):
                marks[position] = marks[position] if position in marks else pool.allocate()
                self._coming.add(sequence.prefix_hash(position, self._size))
        states |= {position: slot for position, slot in marks.items() if position > start}
        return sorted(marks.items())

    def settle(self, sequence: Sequence) -> None:
        """After a step: offer the states that are snapshots, and let go of those that it has passed."""
        self._coming.clear()
        for position, slot in sorted(sequence.states.items()):
            if position in sequence.snapshot_points:
                self.pool.publish(slot, sequence.prefix_hash(position, self._size))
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
        """Only the latest is kept, or one long answer would push every other snapshot out."""
        if (
            position % self._size == 0
            and (key := sequence.prefix_hash(position, self._size)) != sequence.answer_snapshot
        ):
            if (earlier := self.pool.find(sequence.answer_snapshot)) is not None:
                self.pool.withdraw(earlier)
            self.pool.publish(slot, key)
            sequence.answer_snapshot = key

    def _rollback_points(self, sequence: Sequence, end: int) -> range:
        return range(max(len(sequence.tokens), sequence.num_computed + 1), end)

    def _may_overwrite(self, sequence: Sequence) -> bool:
        start = sequence.num_computed
        is_drafted = start >= len(sequence.tokens) and bool(sequence.draft)  # so the state may be rolled back to
        return start > 0 and not is_drafted and not self.pool.is_shared(sequence.states[start])
