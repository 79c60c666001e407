"""How far the engine drafts, on make-believe machines with a noisy clock."""

import random

import pytest

from tokenmill.engine.speculation.pacing import Pacer
from tokenmill.engine.speculation.step_costs import StepCosts, Timing

CEILING = 8


class Stream:
    pass


def step_seconds(rows):
    """The first few rows hide behind the reading of the weights."""
    return max(1 + 0.03 * rows, 0.4 + 0.13 * rows)


def simulate(streams, chance, share, pacer, steps=600):
    """The speed, against that without drafts. A pass of the draft takes `share` of the time of a step."""
    rng, choices = random.Random(0), [Stream() for _ in range(streams)]
    drafting = StepCosts(Timing(1, 40, share * step_seconds(40))) if share else None
    tokens = seconds = 0
    for _ in range(steps):
        lengths = pacer.lengths(choices, CEILING, drafting)
        gained, drafted = streams, sum(lengths)
        for choice, length in zip(choices, lengths, strict=True):
            accepted = next((place for place in range(length) if rng.random() >= chance), length)
            gained += accepted
            if length:
                pacer.record_draft(choice, length, accepted)
        spent = 0
        for rows in (sum(length > depth for length in lengths) for depth in range(max(lengths) if share else 0)):
            drafting.record(Timing(1, rows, share * step_seconds(rows)))
            spent += share * step_seconds(rows)
        noise = rng.gauss(1, 0.03) * (3 if rng.random() < 0.02 else 1)
        timing = Timing(streams, streams + drafted, step_seconds(streams + drafted) * noise)
        pacer.record_step(timing, spent)
        tokens, seconds = tokens + gained, seconds + step_seconds(timing.rows) + spent
    return tokens / seconds / (streams / step_seconds(streams))


def best_fixed_speed(streams, chance, share):
    def rate(length):
        seconds = step_seconds(streams * (1 + length)) + length * share * step_seconds(streams)
        return sum(chance**depth for depth in range(length + 1)) / seconds

    return max(map(rate, range(CEILING + 1))) / rate(0)


@pytest.mark.parametrize("streams", [1, 4, 16])
@pytest.mark.parametrize("chance", [0, 0.2, 0.5, 0.8, 0.97])
@pytest.mark.parametrize("share", [0, 0.1, 0.9])
def test_it_comes_near_the_best_length_and_is_never_much_slower(streams, chance, share):
    speed = simulate(streams, chance, share, Pacer())
    assert speed > max(0.95, 0.88 * best_fixed_speed(streams, chance, share))


def test_it_starts_again_when_drafts_get_better():
    pacer = Pacer()
    simulate(1, 0, 0.1, pacer)
    assert simulate(1, 0.9, 0.1, pacer, steps=400) > 2


def test_it_does_not_catch_up_with_a_long_text_for_its_last_tokens():
    pacer, drafting = Pacer(), StepCosts(Timing(1, 40, 0.1 * step_seconds(40)))
    simulate(1, 0.9, 0.1, pacer)
    [level], [behind] = (pacer.lengths([Stream()], CEILING, drafting, [rows]) for rows in (0, 1000))
    assert level > 2 > behind
