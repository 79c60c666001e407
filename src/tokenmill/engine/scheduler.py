"""Decides which tokens each step computes. It knows only token ids and blocks."""

from array import array
from hashlib import blake2b
from typing import Generic, NamedTuple, TypeVar

from tokenmill.engine.block_pool import BlockPool
from tokenmill.engine.waiting import WaitingQueue


class Sequence:
    """Tokens that are known, of which the first `num_computed` have their keys and values in `blocks`."""

    def __init__(self, prompt: list[int], priority: int = 0) -> None:
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.priority = priority
        self.num_computed = 0
        self.num_cached: int | None = None  # what the prefix cache supplied when it first ran
        self.blocks: list[int] = []
        self.block_keys: list[bytes] = []

    @property
    def first_output(self) -> int:
        """The first position whose logits are needed. No cache can stand in for it."""
        return len(self.tokens) - 1


S = TypeVar("S", bound=Sequence)


class Slot(NamedTuple, Generic[S]):
    """Positions `start` to `end` of a sequence are in this step."""

    sequence: S
    start: int
    end: int


class Scheduler(Generic[S]):
    """There is no prefill or decode phase: each step spends one budget on uncomputed tokens, oldest first."""

    def __init__(
        self,
        pool: BlockPool,
        *,
        block_size: int,
        max_step_tokens: int,
        max_step_outputs: int,
        max_num_seqs: int,
        prefix_caching: bool = True,
        chunked_prefill: bool = True,
    ) -> None:
        self.pool = pool
        self.running: list[S] = []
        self.waiting: WaitingQueue[S] = WaitingQueue()
        self.num_preemptions = 0
        self.block_size = block_size
        self._max_step_tokens = max_step_tokens
        self._max_step_outputs = max_step_outputs
        self._max_num_seqs = max_num_seqs
        self._prefix_caching = prefix_caching
        self._chunked_prefill = chunked_prefill

    def add(self, sequence: S) -> None:
        self.waiting.add(sequence, sequence.priority)

    def remove(self, sequence: S) -> None:
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        elif sequence.blocks:
            self.running.remove(sequence)
            self._release(sequence)

    def schedule(self) -> list[Slot[S]]:
        """Plan a step. From here on its tokens count as computed."""
        slots: list[Slot[S]] = []
        budget = self._max_step_tokens
        outputs_left = self._max_step_outputs  # a row of logits is large, and scoring a prompt wants many
        while budget and outputs_left and (len(slots) < len(self.running) or self._admit(budget)):
            sequence = self.running[len(slots)]
            start = sequence.num_computed
            first_output = max(start, sequence.first_output)
            share = budget - self._yielded(len(slots), budget)
            end = min(len(sequence.tokens), start + share, first_output + outputs_left)
            if self._blocks_for(end) - len(sequence.blocks) > self.pool.num_available:
                self._preempt_youngest()  # possibly `sequence` itself, which is not yet in the plan
                continue
            self._advance(sequence, end)
            slots.append(Slot(sequence, start, end))
            budget -= end - start
            outputs_left -= max(end - first_output, 0)
        return slots

    def _yielded(self, place: int, budget: int) -> int:
        """A prompt that would fill the step leaves up to half of it to shorter work behind it."""
        sequence = self.running[place]
        gap = len(sequence.tokens) - sequence.num_computed
        if gap <= budget or not self._chunked_prefill:
            return 0
        gaps = [len(later.tokens) - later.num_computed for later in self.running[place + 1 :]]
        if self.waiting and len(self.running) < self._max_num_seqs:
            following = next(iter(self.waiting))
            gaps.append(len(following.tokens) - len(self._cached_prefix(following)) * self.block_size)
        return min(sum(other for other in gaps if other <= gap // 2), budget // 2)

    def _admit(self, budget: int) -> bool:
        if not self.waiting or len(self.running) >= self._max_num_seqs:
            return False
        sequence = next(iter(self.waiting))
        hits = self._cached_prefix(sequence)
        num_cached = len(hits) * self.block_size
        # Room for all its tokens and not just this step's, or it would start only to be preempted.
        needed = self._blocks_for(len(sequence.tokens)) - sum(map(self.pool.is_held, hits))
        if needed > self.pool.num_available:
            return False
        if not self._chunked_prefill and sequence.prompt_length - num_cached > budget:
            return False
        self.waiting.remove(sequence)
        self.running.append(sequence)
        for block in hits:
            self.pool.share(block)
        sequence.blocks, sequence.num_computed = hits, num_cached
        if sequence.num_cached is None:
            sequence.num_cached = num_cached
        return True

    def _advance(self, sequence: S, end: int) -> None:
        while len(sequence.blocks) * self.block_size < end:
            sequence.blocks.append(self.pool.allocate())
        # Blocks are offered before they are computed. A layer stores the whole step's keys before it
        # reads any, so sequences in one step, such as a request's choices, already share a prefix.
        if self._prefix_caching:
            for index in range(sequence.num_computed // self.block_size, end // self.block_size):
                self.pool.publish(sequence.blocks[index], self._key(sequence, index))
        sequence.num_computed = end

    def _preempt_youngest(self) -> None:
        sequence = self.running.pop()
        self._release(sequence)
        self.waiting.add(sequence, sequence.priority, first=True)
        self.num_preemptions += 1

    def _release(self, sequence: S) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.num_computed = [], 0

    def _cached_prefix(self, sequence: S) -> list[int]:
        hits: list[int] = []
        while self._prefix_caching and len(hits) < sequence.first_output // self.block_size:
            block = self.pool.find(self._key(sequence, len(hits)))
            if block is None:
                break
            hits.append(block)
        return hits

    def _key(self, sequence: S, index: int) -> bytes:
        """A digest of the block's tokens and of all those before it."""
        keys = sequence.block_keys
        while len(keys) <= index:
            start = len(keys) * self.block_size
            tokens = array("i", sequence.tokens[start : start + self.block_size]).tobytes()
            keys.append(blake2b((keys[-1] if keys else b"") + tokens, digest_size=32).digest())
        return keys[index]

    def _blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)
