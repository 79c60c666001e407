"""Decides who drafts and how far: whatever gives the most tokens a second, by the chances and the costs so far."""

from collections.abc import Sequence
from typing import NamedTuple

from tokenmill.engine.speculation.step_costs import StepCosts, Timing

_TRIAL_SHARE = 0.015  # of the time goes to drafting more or less than seems best, or the figures could never improve
_MIN_TRIAL_STEPS = 8
# A batch must be expected to gain this much. Less may be a wrong guess, or be lost as its streams end unevenly.
_MIN_BATCH_GAIN = 1.1
_LEAST_CHANCE = 0.03
_CATCHING_UP_ROWS = 64


class Offer(NamedTuple):
    """Says what one proposer could draft for a step's sequences."""

    chances: Sequence[Sequence[float]]  # for each sequence, that its draft is right as far as each token
    costs: StepCosts | None = None  # of a draft model's passes
    backlogs: Sequence[float] = ()  # the rows per step that such a model would spend on catching up with each


class Decision(NamedTuple):
    offer: int
    lengths: list[int]  # for each sequence
    worthwhile: Sequence[bool]  # whether each offer promised more than no drafts at all


class _Plan(NamedTuple):
    rate: float  # tokens a second
    num_tokens: int
    owners: list[int]  # the sequence of each offered token, the likeliest first


class Pacer:
    """Chooses among offers, and how much to take of the best.

    Now and then it runs a trial, a little longer or shorter than seems best, to keep learning.
    """

    def __init__(self) -> None:
        self._costs: StepCosts | None = None
        self._trial_seconds = 0.0  # the time that trials may still spend
        self._trial = 0  # the tokens that this step's trial adds, or takes away
        self._last_trial = -1

    def least_chance(self, num_sequences: int) -> float:
        """Returns a chance below which no token would repay its row, even if rows were half as costly."""
        if not self._costs:
            return 1
        return max((self._costs.predict(2 * num_sequences) / self._costs.predict(num_sequences) - 1) / 2, _LEAST_CHANCE)

    def choose(self, offers: Sequence[Offer]) -> Decision:
        lengths = [0] * len(offers[0].chances)
        if not self._costs:  # the first step is timed as it is
            return Decision(0, lengths, [True] * len(offers))
        plans = [_best_plan(offer, self._costs) for offer in offers]
        best = max(range(len(plans)), key=lambda index: (plans[index].rate, bool(plans[index].owners)))
        _, count, owners = plans[best]
        self._trial = 0
        if self._trial_seconds > 0 and owners:
            is_shorter = count == len(owners) or (count and self._last_trial > 0)
            self._trial = self._last_trial = (1 + len(lengths) // 8) * (-1 if is_shorter else 1)
        if not count and offers[best].costs:  # trials alone keep to the oldest, so that the others need no catching up
            owners = sorted(owners)
        for owner in owners[: max(count + self._trial, 0)]:
            lengths[owner] += 1
        return Decision(best, lengths, [plan.num_tokens > 0 for plan in plans])

    def postpone_trial(self) -> None:
        """Says that the last lengths were not used, so a trial among them is still owed."""
        self._trial = 0

    def record_step(self, timing: Timing, drafting_seconds: float) -> None:
        """Records the time of a decode-only step, and pays for a trial out of the time that is set aside for them."""
        self._costs = self._costs or StepCosts(timing)
        self._costs.record(timing)
        self._trial_seconds = min(self._trial_seconds, 0) + _TRIAL_SHARE * timing.seconds
        if self._trial:
            is_all_trial = timing.rows - timing.sequences <= self._trial
            self._trial_seconds -= _MIN_TRIAL_STEPS * _TRIAL_SHARE * timing.seconds
            if is_all_trial:
                self._trial_seconds -= drafting_seconds
            self._trial = 0


def _best_plan(offer: Offer, costs: StepCosts) -> _Plan:
    """Takes an offer's likeliest tokens, as many as give the highest rate."""
    num_sequences = len(offer.chances)
    tokens = sorted(
        (-chance, depth, owner)
        for owner, chances in enumerate(offer.chances)
        for depth, chance in enumerate(chances, 1)
    )
    plain_rate = num_sequences / costs.predict(num_sequences)
    best_rate, best_count = plain_rate * (_MIN_BATCH_GAIN if num_sequences > 1 else 1), 0
    gained = catching_up = float(num_sequences)  # however seldom a model drafts, it must catch up with every token
    passes = 0
    for count, (negated_chance, depth, owner) in enumerate(tokens, 1):
        gained -= negated_chance
        seconds = costs.predict(num_sequences + count)
        if offer.costs:
            passes = max(passes, depth)
            catching_up += offer.backlogs[owner] if offer.backlogs and depth == 1 else 0
            seconds += passes * offer.costs.predict(count / passes)
            seconds += catching_up * offer.costs.predict(_CATCHING_UP_ROWS) / _CATCHING_UP_ROWS
        if gained / seconds > best_rate:
            best_rate, best_count = gained / seconds, count
    return _Plan(best_rate if best_count else plain_rate, best_count, [owner for _, _, owner in tokens])
