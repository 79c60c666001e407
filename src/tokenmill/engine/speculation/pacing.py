"""Decides how far to draft: as far as gives the most tokens a second, by the acceptance and the costs so far."""

from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from tokenmill.engine.generating_sequence import GeneratingSequence
from tokenmill.engine.speculation.step_costs import StepCosts, Timing

_TRIAL_SHARE = 0.015  # of the time goes to drafting more or less than seems best, or the figures could never improve
_LEAST_TRIAL_STEPS = 8
# A batch must be expected to gain this much. Less may be a wrong guess, or be lost as its streams end unevenly.
_LEAST_BATCH_GAIN = 1.1
_CATCHING_UP_ROWS = 64
_PRIOR_TOKENS = 6  # the weight of all sequences' record in that of one
_OWN_MEMORY, _COMMON_MEMORY = 0.9, 0.98


@dataclass
class _Record:
    """Of drafted tokens that were compared with the model's own. It fades."""

    right: float = 0
    compared: float = 0

    def add(self, right: int, compared: int, memory: float) -> None:
        self.right, self.compared = self.right * memory + right, self.compared * memory + compared


class Pacer:
    def __init__(self) -> None:
        self._common = _Record(3, 4)
        self._own: WeakKeyDictionary[GeneratingSequence, _Record] = WeakKeyDictionary()
        self._costs: StepCosts | None = None
        self._trial_seconds = 0.0  # what may be spent
        self._trial = 0  # the tokens that this step's adds, or takes away
        self._last_trial = -1

    def lengths(
        self,
        sequences: Sequence[GeneratingSequence],
        ceiling: int,
        drafting: StepCosts | None,
        arrears: Sequence[float] = (),
    ) -> list[int]:
        """`arrears` are the rows for each step that a drafting model would spend on catching up with each sequence."""
        lengths = [0] * len(sequences)
        if self._costs is None:  # the first step is timed as it is
            return lengths
        gains = np.power.outer([self._chance(sequence) for sequence in sequences], np.arange(1, ceiling + 1)).reshape(
            -1
        )
        best_first, counts = np.argsort(-gains, kind="stable"), np.arange(len(gains) + 1)
        seconds = self._costs.predict(len(sequences) + counts)
        if drafting:
            passes = np.maximum.accumulate(best_first % ceiling + 1)
            # However seldom a model drafts, it must then catch up with every token so far.
            rows = len(sequences) + (
                np.cumsum((best_first % ceiling == 0) * np.take(arrears, best_first // ceiling)) if arrears else 0
            )
            following = rows * drafting.predict(_CATCHING_UP_ROWS) / _CATCHING_UP_ROWS
            seconds[1:] += passes * drafting.predict(counts[1:] / passes) + following
        rates = (len(sequences) + np.r_[0, np.cumsum(gains[best_first])]) / seconds
        count = int(np.argmax(rates))
        if len(sequences) > 1 and rates[count] < _LEAST_BATCH_GAIN * rates[0]:
            count = 0
        self._trial = 0
        if self._trial_seconds > 0:
            is_shorter = count == len(gains) or (count and self._last_trial > 0)
            self._trial = self._last_trial = (1 + len(sequences) // 8) * (-1 if is_shorter else 1)
        # Trials alone keep to the oldest sequence, so that the others need no catching up.
        for token in (best_first if count else counts)[: max(count + self._trial, 0)]:
            lengths[token // ceiling] += 1
        return lengths

    def postpone_trial(self) -> None:
        """Says that the last lengths were not used, so a trial among them is still owed."""
        self._trial = 0

    def record_draft(self, sequence: GeneratingSequence, drafted: int, accepted: int) -> None:
        compared = min(accepted + 1, drafted)
        self._common.add(accepted, compared, _COMMON_MEMORY)
        self._own.setdefault(sequence, _Record()).add(accepted, compared, 1)

    def record_step(self, timing: Timing, drafting_seconds: float) -> None:
        """Of one in which every sequence was decoding."""
        self._costs = self._costs or StepCosts(timing)
        self._costs.record(timing)
        self._trial_seconds += _TRIAL_SHARE * timing.seconds
        if self._trial:
            is_all_trial = timing.rows - timing.sequences <= self._trial
            self._trial_seconds -= _LEAST_TRIAL_STEPS * _TRIAL_SHARE * timing.seconds + is_all_trial * drafting_seconds
            self._trial = 0

    def _chance(self, sequence: GeneratingSequence) -> float:
        """That a drafted token is right, if those before it are."""
        own = self._own.setdefault(sequence, _Record())
        own.add(0, 0, _OWN_MEMORY)
        return (own.right + _PRIOR_TOKENS * self._common.right / self._common.compared) / (own.compared + _PRIOR_TOKENS)
