"""Learns the chance that a text goes on as it did where it matched before, for each kind of match."""

import math
from bisect import bisect_right

# Each trait of a match falls in one of a few classes, which adds its term to the log odds. The first terms were fitted
# to SmolLM2-1.7B's answers at temperature 0.7.
_LENGTHS, _LENGTH_TERMS = (2, 3, 4, 6, 9, 14, 24), (-3.8, -2.9, -2.3, -2.0, -1.4, -1.3, -0.6, 0.8)
_SHARES, _SHARE_TERMS = (0.35, 0.55, 0.75, 0.95), (0.0, 0.9, 1.1, 1.7, 2.2)
_COUNTS, _COUNT_TERMS = (2, 3, 6), (0.0, 0.7, 1.3, 1.5)
_SOURCE_TERMS = (0.0, 1.3, 0.8)  # the history, the prompt and the answer
_LEARNING_RATE = 0.03

Kind = tuple[int, int, int, int]


def kind_of(continuation: tuple[int, int, int, int, float], prompt_length: int) -> Kind:
    """Classifies what `NgramIndex.continuation` has found."""
    _, length, position, count, share = continuation
    source = (position >= 0) + (position >= prompt_length)
    return bisect_right(_LENGTHS, length), bisect_right(_SHARES, share), bisect_right(_COUNTS, count), source


class MatchOdds:
    """Holds a logistic model of whether a match's continuation is right."""

    def __init__(self) -> None:
        self._terms = [list(terms) for terms in (_LENGTH_TERMS, _SHARE_TERMS, _COUNT_TERMS, _SOURCE_TERMS)]

    def chance(self, kind: Kind, bias: float) -> float:
        """Returns the chance for a sequence whose guesses have done better than others by `bias` in log odds."""
        log_odds = bias + sum(map(list.__getitem__, self._terms, kind))
        return 0.5 + 0.5 * math.tanh(log_odds / 2)

    def learn(self, kind: Kind, error: float) -> None:
        for terms, index in zip(self._terms, kind, strict=True):
            terms[index] += _LEARNING_RATE * error
