"""Decides which tokens each step computes. It knows only token ids and the cache."""

from collections import abc
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

from tokenmill.engine.cache.manager import KVCacheManager
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.waiting import WaitingQueue

_OVERTAKING_REACH = 8  # how far down the queue a long prompt looks for shorter work

S = TypeVar("S", bound=Sequence)


class Work(NamedTuple, Generic[S]):
    """Positions `start` to `end` of a sequence are in this step."""

    sequence: S
    start: int
    end: int
    states: list[tuple[int, int]]  # as a chunk has them


class Scheduler(Generic[S]):
    """There is no prefill or decode phase: each step spends one budget on uncomputed tokens, oldest first."""

    def __init__(
        self,
        cache: KVCacheManager,
        *,
        max_step_tokens: int,
        max_step_outputs: int,
        max_num_seqs: int,
        chunked_prefill: bool = True,
        longest_span: int = 0,
        steps_in_flight: int = 1,
    ) -> None:
        """Of the tokens and outputs, `longest_span` are kept for going on to the end of a span that must be whole.

        A pipeline has `steps_in_flight` at once, and each takes its share of the sequences.
        """
        self.steps_in_flight = steps_in_flight
        self.cache = cache
        self.running: list[S] = []
        self.waiting: WaitingQueue[S] = WaitingQueue()
        self.num_preemptions = 0
        self._max_step_tokens = max_step_tokens - longest_span
        self._max_step_outputs = max_step_outputs - longest_span
        self._max_num_seqs = max_num_seqs
        self._chunked_prefill = chunked_prefill

    def add(self, sequence: S) -> None:
        self.cache.register(sequence)
        self.waiting.add(sequence, sequence.priority)

    def remove(self, sequence: S) -> None:
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        elif sequence.tables:
            self.running.remove(sequence)
            self.cache.release(sequence)

    def branch(self, children: abc.Mapping[S, abc.Sequence[S]]) -> None:
        """Each parent gives way to its children, which go on from its work in its place, as far as there is room."""
        for parent, own in sorted(children.items(), key=lambda item: len(item[1])):
            spare = self._max_num_seqs - len(self.running) + 1 if parent.tables else 0
            if spare:
                after = self.running.index(parent) + 1
                self.running[after:after] = own[:spare]
            for child in own[:spare]:
                self.cache.fork(parent, child)
            for child in own[spare:]:
                self.waiting.add(child, child.priority, first=True)
            self.remove(parent)

    def schedule(self) -> list[Work[S]]:
        """Plan a step. From here on its tokens count as computed."""
        for sequence in self.running:
            self.cache.settle(sequence)
        plan: list[Work[S]] = []
        budget = self._max_step_tokens
        outputs_left = self._max_step_outputs  # a row of logits is large, and scoring a prompt wants many
        share = -(-min(len(self.running) + len(self.waiting), self._max_num_seqs) // self.steps_in_flight)
        place, has_overrun = 0, False
        while budget and outputs_left and share and (place < len(self.running) or self._admit(budget)):
            sequence = self.running[place]
            if sequence.num_computed == sequence.num_tokens:  # its next token is still in flight
                place += 1
                continue
            start = sequence.num_computed
            first_output = max(start, sequence.first_output)
            room = min(budget, first_output + outputs_left - start)
            end = min(sequence.num_tokens, start + room - self._yielded(place, room))
            charged = end
            if span := next((span for span in sequence.unsplittable_spans if span.start < end < span.stop), None):
                if has_overrun and span.start <= start:
                    break
                charged, end = (span.start, span.start) if has_overrun else (end, span.stop)
            if not self.cache.can_advance(sequence, end):
                self._preempt_youngest()  # possibly `sequence` itself, which is not yet in the plan
                if place == len(self.running) and place:
                    break
                continue
            plan.append(Work(sequence, start, end, self.cache.advance(sequence, end)))
            place += 1
            if end == sequence.num_tokens and not sequence.moves_in_lockstep:
                share -= 1
            if end > charged:
                has_overrun = True
            budget -= charged - start
            outputs_left -= max(charged - first_output, 0)
        return plan

    def _yielded(self, place: int, room: int) -> int:
        """A prompt that would fill the step leaves up to half of it to shorter work behind it."""
        sequence = self.running[place]
        gap = sequence.num_tokens - sequence.num_computed
        if gap <= room or not self._chunked_prefill:
            return 0
        gaps = [later.num_tokens - later.num_computed for later in self.running[place + 1 :]]
        return min(sum(other for other in gaps if other <= gap // 2) + self._bring_forward(gap // 2), room // 2)

    def _bring_forward(self, most: int) -> int:
        """Put a waiting sequence with at most so many tokens to compute first in line, and return their number."""
        following = list(islice(self.waiting, _OVERTAKING_REACH)) if len(self.running) < self._max_num_seqs else []
        for sequence in following:
            gap = len(sequence.tokens) - self.cache.cached_length(sequence)
            if gap <= most and sequence.priority == following[0].priority:
                self.waiting.add(sequence, sequence.priority, first=True)
                return gap
        return 0

    def _admit(self, budget: int) -> bool:
        if not self.waiting or len(self.running) >= self._max_num_seqs:
            return False
        sequence = next(iter(self.waiting))
        if not self._chunked_prefill and sequence.prompt_length - self.cache.cached_length(sequence) > budget:
            return False
        if not self.cache.try_start(sequence):
            return False
        self.waiting.remove(sequence)
        self.running.append(sequence)
        if sequence.num_cached is None:
            sequence.num_cached = sequence.num_computed
        return True

    def _preempt_youngest(self) -> None:
        sequence = self.running.pop()
        self.cache.release(sequence)
        sequence.lookahead = []
        self.waiting.add(sequence, sequence.priority, first=True)
        self.num_preemptions += 1
