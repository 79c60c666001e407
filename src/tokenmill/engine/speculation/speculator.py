"""Gives sequences their drafts after each step, and keeps the figures on how those fare."""

import time
from collections.abc import Sequence

from tokenmill.engine.generating_sequence import GeneratingSequence
from tokenmill.engine.protocol import Acceptance
from tokenmill.engine.speculation.pacing import Pacer
from tokenmill.engine.speculation.proposer import Proposer
from tokenmill.engine.speculation.step_costs import Timing
from tokenmill.engine.step_plan import ScheduledChunk

_MIN_EXPECTED_TOKENS = 128


class Speculator:
    """Asks the pacer how far to draft, and the proposer for the drafts."""

    def __init__(self, proposer: Proposer, max_tokens: int, max_step_outputs: int) -> None:
        self.proposer = proposer
        self.pacer = Pacer()
        self.acceptance = Acceptance()
        self._max_tokens = max_tokens
        self._max_step_outputs = max_step_outputs
        self._is_drafting = True  # whether there was anything to draft after the last step
        self._drafted_at = self._drafting_seconds = 0.0

    def needs_results(self, plan: Sequence[ScheduledChunk[GeneratingSequence]]) -> bool:
        """Returns whether a device that runs ahead should wait for this step's tokens, for drafts to follow them."""
        chunks = [chunk for chunk in plan if chunk.sequence.may_draft]
        if self.proposer.follows_every_step:
            return bool(chunks)
        return self._is_drafting and any(chunk.end >= len(chunk.sequence.tokens) for chunk in chunks)

    def record(self, sequence: GeneratingSequence, num_drafted: int, num_accepted: int) -> None:
        drafts, drafted_tokens, accepted_tokens = self.acceptance
        self.acceptance = Acceptance(drafts + 1, drafted_tokens + num_drafted, accepted_tokens + num_accepted)
        self.pacer.record_draft(sequence, num_drafted, num_accepted)

    def after_step(
        self,
        plan: Sequence[ScheduledChunk[GeneratingSequence]],
        grown: Sequence[GeneratingSequence],
        started_at: float,
        *,
        is_overtaken: bool,
    ) -> None:
        """Drafts for the sequences that grew in a step.

        If the next step has overtaken it, that is too late. Then this only finds out whether that one should wait.
        """
        now = time.perf_counter()
        if len(grown) == len(plan) and all(chunk.start >= chunk.sequence.prompt_length for chunk in plan):
            num_rows = sum(chunk.end - chunk.start for chunk in plan)
            timing = Timing(len(plan), num_rows, now - max(started_at, self._drafted_at))
            self.pacer.record_step(timing, self._drafting_seconds)
        sequences = [sequence for sequence in grown if sequence.tables and sequence.may_draft and not sequence.held]
        spare_rows = self._max_step_outputs - len(plan)
        if is_overtaken:
            has_drafts = bool(self._draft_lengths(list(filter(self.proposer.can_draft, sequences)), spare_rows))
            self.pacer.postpone_trial()
        else:
            drafts = self.proposer.propose(plan, self._draft_lengths(sequences, spare_rows))
            for sequence, draft in drafts.items():
                sequence.lookahead = list(draft)
            has_drafts = any(drafts.values())
        if sequences:
            self._is_drafting = has_drafts
        self._drafted_at = time.perf_counter()
        self._drafting_seconds = self._drafted_at - now

    def release_idle_memory(self) -> None:
        self._is_drafting = True
        self.proposer.release_idle_memory()

    def _draft_lengths(self, sequences: Sequence[GeneratingSequence], spare_rows: int) -> dict[GeneratingSequence, int]:
        if not sequences:
            return {}
        backlogs = [self.proposer.backlog(sequence) / _steps_left(sequence) for sequence in sequences]
        paced = self.pacer.lengths(sequences, self._max_tokens, self.proposer.costs, backlogs)
        lengths = {}
        for sequence, wanted in zip(sequences, paced, strict=True):
            if (length := min(wanted, sequence.max_draft_length, spare_rows)) > 0:
                lengths[sequence] = length
                spare_rows -= length
        return lengths


def _steps_left(sequence: GeneratingSequence) -> int:
    """Guesses that an answer will go on for about as long as it has so far."""
    expected = max(len(sequence.tokens) - sequence.prompt_length, _MIN_EXPECTED_TOKENS)
    return max(min(expected, sequence.tokens_left), 1)
