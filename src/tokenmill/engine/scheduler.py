"""Decides which tokens each step computes. It knows only token ids and the cache."""

from collections import abc
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

from tokenmill.arithmetic import ceil_div
from tokenmill.engine.cache.manager import KVCacheManager
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.waiting import WaitingQueue

_OVERTAKING_WINDOW = 8  # how far down the queue a long prompt looks for shorter work

S = TypeVar("S", bound=Sequence)


class ScheduledChunk(NamedTuple, Generic[S]):
    """Says that positions `start` to `end` of a sequence are computed in this step."""

    sequence: S
    start: int
    end: int
    states: list[tuple[int, int]]  # the positions and slots of recurrent states, as in `Chunk.states`


class Scheduler(Generic[S]):
    """Spends one token budget a step on uncomputed tokens, oldest first. There is no prefill or decode phase."""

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
        """Takes the limits of a step.

        `longest_span` of its tokens and outputs are held in reserve, so that a step can run on to the end of a span
        that must not be split. A pipeline has `steps_in_flight` steps at once, and each gets an equal share of the
        sequences.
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
        """Replaces each parent with its children.

        They share its cache while there are seats, and the rest must wait.
        """
        for parent, offspring in sorted(children.items(), key=lambda item: len(item[1])):
            spare = self._max_num_seqs - len(self.running) + 1 if parent.tables else 0
            if spare:
                after = self.running.index(parent) + 1
                self.running[after:after] = offspring[:spare]
            for child in offspring[:spare]:
                self.cache.fork(parent, child)
            for child in offspring[spare:]:
                self.waiting.add(child, child.priority, first=True)
            self.remove(parent)

    def schedule(self) -> list[ScheduledChunk[S]]:
        """Plans a step. From here on its tokens count as computed."""
        for sequence in self.running:
            self.cache.settle(sequence)
        plan: list[ScheduledChunk[S]] = []
        budget = self._max_step_tokens
        outputs_left = self._max_step_outputs  # a row of logits is large, and scoring a prompt wants many
        seats = ceil_div(min(len(self.running) + len(self.waiting), self._max_num_seqs), self.steps_in_flight)
        index, has_overrun = 0, False
        while budget and outputs_left and seats and (index < len(self.running) or self._admit(budget)):
            sequence = self.running[index]
            if sequence.num_computed == sequence.num_tokens:  # its next token is still in flight
                index += 1
                continue
            start = sequence.num_computed
            first_output = max(start, sequence.first_output)
            room = min(budget, first_output + outputs_left - start)
            end = min(sequence.num_tokens, start + room - self._tokens_left_to_others(index, room))
            charged = end  # the tokens beyond this come out of the reserve, which one span a step may use
            if span := next((span for span in sequence.unsplittable_spans if span.start < end < span.stop), None):
                if has_overrun and span.start <= start:
                    break
                charged, end = (span.start, span.start) if has_overrun else (end, span.stop)
            if not self.cache.can_advance(sequence, end):
                self._preempt_youngest()  # possibly `sequence` itself, which is not yet in the plan
                if index == len(self.running) and index:
                    break
                continue
            plan.append(ScheduledChunk(sequence, start, end, self.cache.advance(sequence, end)))
            index += 1
            if end == sequence.num_tokens and not sequence.moves_in_lockstep:
                seats -= 1
            if end > charged:
                has_overrun = True
            budget -= charged - start
            outputs_left -= max(charged - first_output, 0)
        return plan

    def _tokens_left_to_others(self, index: int, room: int) -> int:
        """Returns how much of `room` a prompt that would fill the step leaves to shorter work: at most half."""
        sequence = self.running[index]
        uncomputed = sequence.num_tokens - sequence.num_computed
        if uncomputed <= room or not self._chunked_prefill:
            return 0
        others = [later.num_tokens - later.num_computed for later in self.running[index + 1 :]]
        return min(
            sum(other for other in others if other <= uncomputed // 2) + self._bring_forward(uncomputed // 2), room // 2
        )

    def _bring_forward(self, max_tokens: int) -> int:
        """Moves a waiting sequence with at most `max_tokens` to compute to the front, and returns their number."""
        following = list(islice(self.waiting, _OVERTAKING_WINDOW)) if len(self.running) < self._max_num_seqs else []
        for sequence in following:
            uncomputed = len(sequence.tokens) - self.cache.cached_length(sequence)
            if uncomputed <= max_tokens and sequence.priority == following[0].priority:
                self.waiting.add(sequence, sequence.priority, first=True)
                return uncomputed
        return 0

    def _admit(self, budget: int) -> bool:
        """Starts the first waiting sequence if it has room, and returns whether it did."""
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
