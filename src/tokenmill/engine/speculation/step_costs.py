"""Learns how long a step takes with a given number of rows, from the steps that run."""

from bisect import bisect_right
from itertools import accumulate, pairwise
from operator import mul
from typing import NamedTuple

# A first few rows hide behind the reading of the weights and later ones do not, so each range has its own cost.
_KNOTS = sorted({round(2 ** (half / 2)) for half in range(35)})
_WIDTHS = [end - start for start, end in pairwise(_KNOTS)]
_NOISE = 0.04  # of a step's time
_DRIFT = 0.02  # of a cost, each time that it is measured
_SMOOTHING = 0.2


class Timing(NamedTuple):
    sequences: int  # only steps with as many are compared
    rows: int
    seconds: float


class StepCosts:
    """Models a step's time as a fixed part plus a piecewise linear function of its rows."""

    def __init__(self, first: Timing) -> None:
        self._last = first
        self._row_seconds = [first.seconds / (first.rows + 8)] * len(_WIDTHS)  # high, until it is measured
        self._variances = [seconds**2 for seconds in self._row_seconds]
        self._sum_ranges()
        self._fixed_seconds = first.seconds - self._seconds_for_rows(first.rows)

    def predict(self, rows: float) -> float:
        return max(self._fixed_seconds + self._seconds_for_rows(rows), 1e-9)

    def record(self, timing: Timing) -> None:
        last, self._last = self._last, timing
        if last.sequences != timing.sequences:
            self._fixed_seconds = timing.seconds - self._seconds_for_rows(timing.rows)
            return
        if last.rows != timing.rows:
            self._fit_difference(last, timing)
        expected = self.predict(timing.rows)
        self._fixed_seconds += _SMOOTHING * (min(timing.seconds, 1.5 * expected) - expected)

    def _sum_ranges(self) -> None:
        self._seconds_at_knots = [0.0, *accumulate(map(mul, self._row_seconds, _WIDTHS))]

    def _seconds_for_rows(self, rows: float) -> float:
        index = _range_of(rows)
        return self._seconds_at_knots[index] + (rows - _KNOTS[index]) * self._row_seconds[index]

    def _fit_difference(self, before: Timing, after: Timing) -> None:
        """Updates the cost of rows with a Kalman filter. Between neighbouring steps, all but the rows cancels out."""
        fewer, more = sorted((before, after), key=lambda timing: timing.rows)
        ranges = range(_range_of(fewer.rows), _range_of(more.rows - 1) + 1)
        added = {index: min(more.rows, _KNOTS[index + 1]) - max(fewer.rows, _KNOTS[index]) for index in ranges}
        seconds, variances = min(before.seconds, after.seconds), self._variances
        variance, surprise = (_NOISE * seconds) ** 2, more.seconds - fewer.seconds
        for index, rows in added.items():
            variances[index] += (_DRIFT * seconds / (_KNOTS[index] + 8)) ** 2
            variance += rows**2 * variances[index]
            surprise -= rows * self._row_seconds[index]
        limit = 2 * variance**0.5  # a larger surprise is more likely other work on the machine
        surprise = min(max(surprise, -limit), limit)
        for index, rows in added.items():
            gain = rows * variances[index] / variance
            self._row_seconds[index] = max(self._row_seconds[index] + gain * surprise, 0)
            variances[index] *= 1 - gain * rows
        self._sum_ranges()


def _range_of(rows: float) -> int:
    return bisect_right(_KNOTS, rows, 1, len(_WIDTHS)) - 1
