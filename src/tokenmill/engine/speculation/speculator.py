"""Gives sequences their drafts after each step, and keeps the figures on how those fare."""

import time
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from tokenmill.engine.generating_sequence import GeneratingSequence
from tokenmill.engine.protocol import Acceptance
from tokenmill.engine.speculation.pacing import Offer, Pacer
from tokenmill.engine.speculation.proposer import Lengths, Proposer, Step
from tokenmill.engine.speculation.step_costs import Timing

MAX_DEFAULT_BATCH = 32  # sequences in a step; more leave no arithmetic to spare
_MAX_DEFAULT_ROWS = 48  # of logits in a step, each of which takes as many floats as the vocabulary has tokens
_PATIENCE_STEPS = 32
_MIN_EXPECTED_TOKENS = 128


class Speculator:
    """Asks the proposers what they could draft, the pacer what to take of that, and one proposer for the drafts.

    Without a speculative config it `is_default`. Then it leaves a step with a large batch or an unfinished prompt
    alone, and a proposer that costs time in every step rests once it has long promised nothing.
    """

    def __init__(self, proposers: Sequence[Proposer], max_step_outputs: int, *, is_default: bool) -> None:
        self.proposers = proposers
        self.pacer = Pacer()
        self.acceptance = Acceptance()
        self.is_default = is_default
        self._max_step_outputs = min(max_step_outputs, _MAX_DEFAULT_ROWS) if is_default else max_step_outputs
        self._authors: WeakKeyDictionary[GeneratingSequence, Proposer] = WeakKeyDictionary()  # of the latest drafts
        self._useless_steps = [0] * len(proposers)
        self._is_drafting = True  # whether there was anything to draft after the last step
        self._drafted_at = self._drafting_seconds = 0.0

    def needs_results(self, plan: Step) -> bool:
        """Returns whether a device that runs ahead should wait for this step's tokens, for drafts to follow them."""
        chunks = [chunk for chunk in plan if chunk.sequence.may_draft]
        if self._is_too_large(plan):
            return False
        if any(self._follows(index) for index in range(len(self.proposers))):
            return bool(chunks)
        return self._is_drafting and any(chunk.end >= len(chunk.sequence.tokens) for chunk in chunks)

    def record(self, sequence: GeneratingSequence, num_drafted: int, num_accepted: int) -> None:
        drafts, drafted_tokens, accepted_tokens = self.acceptance
        self.acceptance = Acceptance(drafts + 1, drafted_tokens + num_drafted, accepted_tokens + num_accepted)
        self._authors[sequence].record(sequence, num_drafted, num_accepted)

    def after_step(
        self, plan: Step, grown: Sequence[GeneratingSequence], started_at: float, *, is_overtaken: bool
    ) -> None:
        """Drafts for the sequences that grew in a step.

        If the next step has overtaken it, that is too late. Then this only finds out whether that one should wait.
        """
        now = time.perf_counter()
        for sequence in grown:
            if sequence.is_finished and sequence.may_draft:
                for proposer in self.proposers:
                    proposer.finish(sequence)
        if self._is_too_large(plan):
            return
        if len(grown) == len(plan) and all(chunk.start >= chunk.sequence.prompt_length for chunk in plan):
            num_rows = sum(chunk.end - chunk.start for chunk in plan)
            timing = Timing(len(plan), num_rows, now - max(started_at, self._drafted_at))
            self.pacer.record_step(timing, self._drafting_seconds)
        sequences = [sequence for sequence in grown if sequence.tables and sequence.may_draft and not sequence.held]
        if self.is_default and any(chunk.end < chunk.sequence.prompt_length for chunk in plan):
            sequences = []
        chosen, lengths = self._choose(sequences, self._max_step_outputs - len(plan))
        if is_overtaken:
            self.pacer.postpone_trial()
        has_drafts = bool(lengths) if is_overtaken else self._draft(plan, chosen, lengths)
        if sequences:
            self._is_drafting = has_drafts
        self._drafted_at = time.perf_counter()
        self._drafting_seconds = self._drafted_at - now

    def forget_contents(self) -> None:
        for proposer in self.proposers:
            proposer.forget_contents()

    def release_idle_memory(self) -> None:
        self._is_drafting, self._useless_steps = True, [0] * len(self.proposers)
        for proposer in self.proposers:
            proposer.release_idle_memory()

    def close(self) -> None:
        for proposer in self.proposers:
            proposer.close()

    def _is_too_large(self, plan: Step) -> bool:
        return self.is_default and len(plan) > MAX_DEFAULT_BATCH

    def _follows(self, index: int) -> bool:
        """Returns whether a proposer is to be shown each step, even one after which it drafts nothing."""
        is_resting = self.is_default and self._useless_steps[index] >= _PATIENCE_STEPS
        return self.proposers[index].follows_every_step and not is_resting

    def _choose(self, sequences: Sequence[GeneratingSequence], spare_rows: int) -> tuple[int, Lengths]:
        """Returns which proposer is to draft, and how far for each sequence."""
        if not sequences:
            return 0, {}
        least = self.pacer.least_chance(len(sequences))
        chosen, paced, worthwhile = self.pacer.choose(
            [_offer(proposer, sequences, least) for proposer in self.proposers]
        )
        steps = zip(self._useless_steps, worthwhile, strict=True)
        self._useless_steps = [0 if is_worthwhile else count + 1 for count, is_worthwhile in steps]
        lengths = {}
        for sequence, wanted in zip(sequences, paced, strict=True):
            if (length := min(wanted, spare_rows)) > 0:
                lengths[sequence] = length
                spare_rows -= length
        return chosen, lengths

    def _draft(self, plan: Step, chosen: int, lengths: Lengths) -> bool:
        """Gives the sequences their drafts, and returns whether there were any."""
        has_drafts = False
        for index, proposer in enumerate(self.proposers):
            if proposer.follows_every_step and not self._follows(index):
                continue
            for sequence, draft in proposer.propose(plan, lengths if index == chosen else {}).items():
                sequence.lookahead, self._authors[sequence] = list(draft), proposer
                has_drafts |= bool(draft)
        return has_drafts


def _offer(proposer: Proposer, sequences: Sequence[GeneratingSequence], least: float) -> Offer:
    chances = [
        proposer.chances(sequence, min(sequence.max_draft_length, proposer.max_tokens), least) for sequence in sequences
    ]
    if not proposer.costs:
        return Offer(chances)
    return Offer(
        chances, proposer.costs, [proposer.backlog(sequence) / _steps_left(sequence) for sequence in sequences]
    )


def _steps_left(sequence: GeneratingSequence) -> int:
    """Guesses that an answer will go on for about as long as it has so far."""
    expected = max(len(sequence.tokens) - sequence.prompt_length, _MIN_EXPECTED_TOKENS)
    return max(min(expected, sequence.tokens_left), 1)
