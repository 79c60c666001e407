"""Implements beam search, by the rules that transformers follows."""

from collections import Counter
from collections.abc import Sequence
from copy import copy
from functools import cached_property
from typing import NamedTuple, Self, cast

from tokenmill.backends.backend import SampleRequest, SampleResult
from tokenmill.engine.events import ChoiceUpdate
from tokenmill.engine.generating_sequence import GeneratingSequence
from tokenmill.engine.output import OutputProcessor
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.sequence_group import SequenceGroup


class Beam(GeneratingSequence):
    """Samples no token. It learns the likeliest ones, and the search goes on with a copy of it for each."""

    moves_in_lockstep = True
    cumulative_logprob = 0.0
    top_tokens: Sequence[tuple[int, float]] = ()  # for the next position, with their logprobs

    @property
    def score(self) -> float:
        """Returns the cumulative logprob under the length penalty, by which finished beams are ranked."""
        length = max(len(self.tokens) - self.prompt_length, 1)
        return float(self.cumulative_logprob / length**self._params.length_penalty)

    def next_token_request(self, row: int, draft: list[int], mask: bytes | None) -> SampleRequest:
        # Tokens that end a beam, are banned or are penalized may all drop out of the running.
        num_droppable = len(self._ending_ids) + len(self._banned_tokens([]))
        num_droppable += len(set(self.tokens)) if self._has_penalties else 0
        top_logprobs = max(2 * self._params.best_of + num_droppable, self._params.logprobs or 0)
        return SampleRequest(row, None, 0, len(self.tokens), top_logprobs)

    def commit(self, result: SampleResult) -> Sequence[SampleResult]:
        if self.num_reported < self.prompt_length or result[0] < 0:
            return super().commit(result)
        self.top_tokens = result[3]
        return []

    def candidates(self) -> list[tuple[float, int]]:
        """Returns the cumulative logprob that each top token would lead to, with its index among them."""
        params, banned = self._params, set(self._banned_tokens([]))
        history, num_from_prompt = self._penalized_tokens([])
        seen, generated = set(history), Counter(history[num_from_prompt:])

        def penalized(token: int, logprob: float) -> float:
            logprob *= (params.repetition_penalty or 1) if token in seen else 1
            return (
                logprob - params.presence_penalty * (token in generated) - params.frequency_penalty * generated[token]
            )

        return [
            (self.cumulative_logprob + penalized(token, logprob), top_index)
            for top_index, (token, logprob) in enumerate(self.top_tokens)
            if token not in banned
        ]

    def extend(self, cumulative_logprob: float, top_index: int) -> tuple[Self, Sequence[SampleResult]]:
        """Returns a copy that goes on with the top token at `top_index`, and that token for its output."""
        child = copy(self)
        child.cumulative_logprob, child.top_tokens = cumulative_logprob, ()
        token, logprob = self.top_tokens[top_index]
        alternatives = list(self.top_tokens[: self._params.logprobs or 0])
        return child, GeneratingSequence.commit(child, (token, logprob, top_index + 1, alternatives))


class _Hypothesis(NamedTuple):
    parent: Beam
    beam: Beam
    output: OutputProcessor


class BeamSearch(SequenceGroup):
    """Keeps the `best_of` best beams after each token, and delivers the best `n` when none is left."""

    @cached_property
    def _finished(self) -> list[_Hypothesis]:
        return []

    def update(
        self, sequence: GeneratingSequence, samples: Sequence[SampleResult], scheduler: Scheduler[GeneratingSequence]
    ) -> list[ChoiceUpdate]:
        if sequence not in self.sequences:  # a sibling's update has already replaced this step's beams
            return []
        self.sequences[sequence].add_prompt_logprobs(samples)
        beams = cast(list[Beam], list(self.sequences))
        if not all(beam.top_tokens for beam in beams):
            # Those that wait for the others must not hold the blocks that the others need.
            for beam in beams:
                if beam.top_tokens:
                    scheduler.remove(beam)
            return []
        running = self._select(beams)
        self.sequences = {hypothesis.beam: hypothesis.output for hypothesis in running}
        scheduler.branch({beam: [child for parent, child, _ in running if parent is beam] for beam in beams})
        if running:
            return []
        updates = [output.take_update(beam.num_cached or 0) for _, beam, output in self._finished]
        for index, update in enumerate(updates[1:], 1):
            update.index, update.prompt_logprobs = index, None
        return updates[: self.request.params.n]

    def _first_sequences(self) -> tuple[type[GeneratingSequence], int]:
        return Beam, 1

    def _select(self, beams: Sequence[Beam]) -> list[_Hypothesis]:
        """Returns the hypotheses that go on, and keeps the best of those that have finished."""
        width, finished = self.request.params.best_of, self._finished
        candidates = [(logprob, top_index, beam) for beam in beams for logprob, top_index in beam.candidates()]
        candidates.sort(key=lambda candidate: -candidate[0])
        running: list[_Hypothesis] = []
        for rank, (logprob, top_index, parent) in enumerate(candidates):
            if len(running) == width or (rank == width and parent.tokens_left <= 1):
                break
            beam, samples = parent.extend(logprob, top_index)
            output = copy(self.sequences[parent])
            output.add(samples)
            if not output.is_finished:
                running.append(_Hypothesis(parent, beam, output))
            elif rank < width:
                finished.append(_Hypothesis(parent, beam, output))
        finished.sort(key=lambda hypothesis: -hypothesis.beam.score)
        del finished[width:]
        if running and len(finished) == width and running[0].beam.score <= finished[-1].beam.score:
            return []
        return running
