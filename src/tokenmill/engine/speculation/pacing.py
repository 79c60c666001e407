"""Decides how far to draft: as far as gives the most tokens a second, by the acceptance rates and costs so far."""

from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from tokenmill.engine.generating_sequence import GeneratingSequence
from tokenmill.engine.speculation.step_costs import StepCosts, Timing

_TRIAL_SHARE = 0.015  # of the time goes to drafting more or less than seems best, or the figures could never improve
_MIN_TRIAL_STEPS = 8
# A batch must be expected to gain this much. Less may be a wrong guess, or be lost as its streams end unevenly.
_MIN_BATCH_GAIN = 1.1
_CATCHING_UP_ROWS = 64
_PRIOR_TOKENS = 6  # the weight of all sequences' record in that of one
_SEQUENCE_DECAY, _OVERALL_DECAY = 0.9, 0.98


@dataclass
class _AcceptanceRate:
    """Counts the drafted tokens that were verified and those that were accepted. Old counts decay."""

    accepted: float = 0
    compared: float = 0

    def add(self, accepted: int, compared: int, decay: float) -> None:
        self.accepted, self.compared = self.accepted * decay + accepted, self.compared * decay + compared


class Pacer:
    """Chooses draft lengths.

    Now and then it runs a trial, a little longer or shorter than seems best, to keep learning.
    """

    def __init__(self) -> None:
        self._overall = _AcceptanceRate(3, 4)
        self._by_sequence: WeakKeyDictionary[GeneratingSequence, _AcceptanceRate] = WeakKeyDictionary()
        self._costs: StepCosts | None = None
        self._trial_seconds = 0.0  # the time that trials may still spend
        self._trial = 0  # the tokens that this step's trial adds, or takes away
        self._last_trial = -1

    def lengths(
        self,
        sequences: Sequence[GeneratingSequence],
        max_tokens: int,
        draft_costs: StepCosts | None,
        backlogs: Sequence[float] = (),
    ) -> list[int]:
        """Returns a draft length for each sequence.

        `backlogs` are the rows per step that a draft model would spend on catching up with each.
        """
        lengths = [0] * len(sequences)
        if self._costs is None:  # the first step is timed as it is
            return lengths
        # The k-th drafted token gains a token only if it and all before it are accepted. Take the best gains first.
        acceptance_rates = [self._acceptance_rate(sequence) for sequence in sequences]
        gains = np.power.outer(acceptance_rates, np.arange(1, max_tokens + 1)).reshape(-1)
        best_first, counts = np.argsort(-gains, kind="stable"), np.arange(len(gains) + 1)
        seconds = self._costs.predict(len(sequences) + counts)
        if draft_costs:
            passes = np.maximum.accumulate(best_first % max_tokens + 1)
            # However seldom a model drafts, it must then catch up with every token so far.
            rows = len(sequences) + (
                np.cumsum((best_first % max_tokens == 0) * np.take(backlogs, best_first // max_tokens))
                if backlogs
                else 0
            )
            catching_up = rows * draft_costs.predict(_CATCHING_UP_ROWS) / _CATCHING_UP_ROWS
            seconds[1:] += passes * draft_costs.predict(counts[1:] / passes) + catching_up
        rates = (len(sequences) + np.r_[0, np.cumsum(gains[best_first])]) / seconds
        count = int(np.argmax(rates))
        if len(sequences) > 1 and rates[count] < _MIN_BATCH_GAIN * rates[0]:
            count = 0
        self._trial = 0
        if self._trial_seconds > 0:
            is_shorter = count == len(gains) or (count and self._last_trial > 0)
            self._trial = self._last_trial = (1 + len(sequences) // 8) * (-1 if is_shorter else 1)
        # Trials alone keep to the oldest sequence, so that the others need no catching up.
        for token in (best_first if count else counts)[: max(count + self._trial, 0)]:
            lengths[token // max_tokens] += 1
        return lengths

    def postpone_trial(self) -> None:
        """Says that the last lengths were not used, so a trial among them is still owed."""
        self._trial = 0

    def record_draft(self, sequence: GeneratingSequence, drafted: int, accepted: int) -> None:
        compared = min(accepted + 1, drafted)
        self._overall.add(accepted, compared, _OVERALL_DECAY)
        self._by_sequence.setdefault(sequence, _AcceptanceRate()).add(accepted, compared, 1)

    def record_step(self, timing: Timing, drafting_seconds: float) -> None:
        """Records the time of a decode-only step, and pays for a trial out of the time that is set aside for them."""
        self._costs = self._costs or StepCosts(timing)
        self._costs.record(timing)
        self._trial_seconds += _TRIAL_SHARE * timing.seconds
        if self._trial:
            is_all_trial = timing.rows - timing.sequences <= self._trial
            self._trial_seconds -= _MIN_TRIAL_STEPS * _TRIAL_SHARE * timing.seconds
            if is_all_trial:
                self._trial_seconds -= drafting_seconds
            self._trial = 0

    def _acceptance_rate(self, sequence: GeneratingSequence) -> float:
        """Estimates the chance that a drafted token is accepted, given that those before it are."""
        rate = self._by_sequence.setdefault(sequence, _AcceptanceRate())
        rate.add(0, 0, _SEQUENCE_DECAY)
        prior_accepted = _PRIOR_TOKENS * self._overall.accepted / self._overall.compared
        return (rate.accepted + prior_accepted) / (rate.compared + _PRIOR_TOKENS)
