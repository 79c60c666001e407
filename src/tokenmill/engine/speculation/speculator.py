"""Keeps the drafts between steps, and the figures on how they fare."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from tokenmill.engine.choice import Choice
from tokenmill.engine.protocol import Acceptance
from tokenmill.engine.scheduler import Work
from tokenmill.engine.speculation.pacing import Pacer
from tokenmill.engine.speculation.proposer import Drafts, Proposer
from tokenmill.engine.speculation.step_costs import Timing

_LEAST_EXPECTED_TOKENS = 128


class Speculator:
    def __init__(self, proposer: Proposer, max_tokens: int, max_step_outputs: int) -> None:
        self.proposer = proposer
        self.pacer = Pacer()
        self.acceptance = Acceptance()
        self.drafts: Drafts = {}
        self._max_tokens = max_tokens
        self._max_step_outputs = max_step_outputs
        self._began = self._drafting_seconds = 0.0

    @contextmanager
    def appending(self) -> Iterator[None]:
        """Drafts are part of their choices only while a step is planned."""
        self._began = time.perf_counter()
        drafts = {choice: draft for choice, draft in self.drafts.items() if choice.tables}
        for choice, draft in drafts.items():
            choice.tokens += draft
            choice.num_tentative = len(draft)
        try:
            yield
        finally:
            for choice in drafts:
                del choice.tokens[choice.num_firm :]
                choice.num_tentative = 0

    def record(self, choice: Choice, drafted: int, accepted: int) -> None:
        drafts, drafted_so_far, accepted_so_far = self.acceptance
        self.acceptance = Acceptance(drafts + 1, drafted_so_far + drafted, accepted_so_far + accepted)
        self.pacer.record_draft(choice, drafted, accepted)

    def draft(self, step: Sequence[Work[Choice]], lengths_before: Mapping[Choice, int]) -> None:
        """After a step, for the choices that grew in it."""
        began = time.perf_counter()
        if all(work.start == lengths_before[work.sequence] - 1 for work in step):
            timing = Timing(len(step), sum(work.end - work.start for work in step), began - self._began)
            self.pacer.record_step(timing, self._drafting_seconds)
        grown = (choice for choice, length in lengths_before.items() if len(choice.tokens) > length)
        choices = [choice for choice in grown if choice.tables and choice.may_draft]
        lengths, spare = {}, self._max_step_outputs - len(step)
        arrears = [self.proposer.backlog(choice) / _steps_left(choice) for choice in choices]
        paced = self.pacer.lengths(choices, self._max_tokens, self.proposer.costs, arrears) if choices else []
        for choice, length in zip(choices, paced, strict=True):
            if (length := min(length, choice.longest_draft, spare)) > 0:
                lengths[choice] = length
                spare -= length
        self.drafts = self.proposer.propose(step, lengths)
        self._drafting_seconds = time.perf_counter() - began

    def rest(self) -> None:
        self.drafts = {}
        self.proposer.rest()


def _steps_left(choice: Choice) -> int:
    """A guess: an answer goes on for about as long as it has so far."""
    return max(min(max(len(choice.tokens) - choice.prompt_length, _LEAST_EXPECTED_TOKENS), choice.tokens_left), 1)
