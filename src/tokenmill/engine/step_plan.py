"""Spends one step's budget of tokens, rows of logits and sequences."""

from typing import Generic, NamedTuple, TypeVar

from tokenmill.engine.cache.manager import NOTHING, KVCacheManager, Needs
from tokenmill.engine.sequence import Sequence

S = TypeVar("S", bound=Sequence)


class ScheduledChunk(NamedTuple, Generic[S]):
    """Says that positions `start` to `end` of a sequence are computed in this step."""

    sequence: S
    start: int
    end: int
    states: list[tuple[int, int]]  # the positions and slots of recurrent states, as in `Chunk.states`


class Budget(NamedTuple):
    tokens: int = 0
    outputs: int = 0  # a row of logits is large, and scoring a prompt wants many
    seqs: int = 0


class StepPlan(Generic[S]):
    """Collects a step's chunks. A sequence gets at most one, and from then on its tokens count as computed."""

    def __init__(
        self, cache: KVCacheManager, budget: Budget, needs: dict[S, Needs], *, chunked_prefill: bool, step: int
    ) -> None:
        """`needs` has the memory that each running sequence may take in this step, which no newcomer may use."""
        self.chunks: dict[S, ScheduledChunk[S]] = {}
        self.left = budget
        self.promised = Needs.total(needs.values())
        self._cache = cache
        self._needs = needs
        self._chunked_prefill = chunked_prefill
        self._has_overrun = False
        self._saves_overrun = step % 2 == 0  # for the oldest prompts, whose long spans could otherwise never start

    def has_room(self, kept: Budget) -> bool:
        """Returns whether a chunk could be added that leaves `kept` unspent."""
        left = self.left
        return left.tokens > kept.tokens and left.outputs > kept.outputs and left.seqs > kept.seqs

    def add(self, sequence: S, kept: Budget) -> bool:
        """Adds as many of a sequence's tokens as leave `kept` unspent, and returns whether that was all of them."""
        start, tokens, outputs = sequence.num_computed, self.left.tokens - kept.tokens, self.left.outputs - kept.outputs
        if outputs <= 0 or (not self._chunked_prefill and start + tokens < sequence.prompt_length):
            return False
        first_output = max(start, sequence.first_output)
        end = min(sequence.num_tokens, start + tokens, first_output + outputs)
        charged = end  # the tokens beyond this come out of the reserve, which one span a step may use
        for span in sequence.unsplittable_spans:
            if span.start < end < span.stop:
                may_overrun = not (self._has_overrun or (self._saves_overrun and kept.tokens))
                charged, end = (end, span.stop) if may_overrun else (span.start, span.start)
                break
        if charged <= start or not self._cache.can_advance(sequence, end):
            return False
        if (needs := self._needs.pop(sequence, NOTHING)) != NOTHING:
            self.promised = self.promised.minus(needs)
        self.chunks[sequence] = ScheduledChunk(sequence, start, end, self._cache.advance(sequence, end, self.promised))
        self._has_overrun |= end > charged
        left = self.left
        self.left = Budget(
            left.tokens - (charged - start), left.outputs - max(charged - first_output, 0), left.seqs - 1
        )
        return end == sequence.num_tokens
