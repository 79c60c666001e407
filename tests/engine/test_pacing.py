"""How far the engine drafts, on make-believe machines with a noisy clock."""

import random

import pytest

from tokenmill.engine.speculation.acceptance_rates import RatedProposer
from tokenmill.engine.speculation.pacing import Offer, Pacer
from tokenmill.engine.speculation.step_costs import StepCosts, Timing

CEILING = 8


class Stream:
    pass


def step_seconds(rows):
    """The first few rows hide behind the reading of the weights."""
    return max(1 + 0.03 * rows, 0.4 + 0.13 * rows)


def simulate(streams, chance, share, pacer, steps=600):
    """The speed, against that without drafts. A pass of the draft takes `share` of the time of a step."""
    rng, choices, proposer = random.Random(0), [Stream() for _ in range(streams)], RatedProposer(CEILING)
    drafting = StepCosts(Timing(1, 40, share * step_seconds(40))) if share else None
    tokens = seconds = 0
    for number in range(steps):
        lengths = pacer.choose([Offer([proposer.chances(choice, CEILING, 0) for choice in choices], drafting)]).lengths
        gained, drafted = streams, sum(lengths)
        for choice, length in zip(choices, lengths, strict=True):
            now = chance(number) if callable(chance) else chance
            accepted = next((place for place in range(length) if rng.random() >= now), length)
            gained += accepted
            if length:
                proposer.record(choice, length, accepted)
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
    assert simulate(1, lambda number: 0.9 * (number >= 600), 0.1, Pacer(), steps=1000) > 1.5


def test_it_does_not_catch_up_with_a_long_text_for_its_last_tokens():
    pacer, drafting = Pacer(), StepCosts(Timing(1, 40, 0.1 * step_seconds(40)))
    simulate(1, 0.9, 0.1, pacer)
    chances = [[0.9**count for count in range(1, CEILING + 1)]]
    [level], [behind] = (pacer.choose([Offer(chances, drafting, [rows])]).lengths for rows in (0, 1000))
    assert level > 2 > behind


@pytest.mark.parametrize(("from_text", "best"), [([], 1), ([0.2], 1), ([0.95, 0.9, 0.85], 0)])
def test_it_takes_the_offer_that_promises_more(from_text, best):
    pacer = Pacer()
    simulate(1, 0.9, 0, pacer)
    from_head = Offer([[0.7, 0.5, 0.35]], StepCosts(Timing(1, 1, 0.05)))
    assert pacer.choose([Offer([from_text]), from_head]).offer == best
