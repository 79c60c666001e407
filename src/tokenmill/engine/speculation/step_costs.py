"""Learns how long a step takes with a given number of rows, from the steps that run."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

# A first few rows hide behind the reading of the weights and later ones do not, so each range has its own cost.
_KNOTS = np.unique(np.round(2 ** np.arange(0, 17.5, 0.5)))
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
        self._row_seconds = np.full(len(_KNOTS) - 1, first.seconds / (first.rows + 8))  # high, until it is measured
        self._variances = self._row_seconds**2
        self._fixed_seconds = first.seconds - self._seconds_for_rows(first.rows)

    def predict(self, rows: ArrayLike) -> NDArray[np.float64]:
        return np.maximum(self._fixed_seconds + self._seconds_for_rows(rows), 1e-9)

    def record(self, timing: Timing) -> None:
        last, self._last = self._last, timing
        if last.sequences != timing.sequences:
            self._fixed_seconds = timing.seconds - self._seconds_for_rows(timing.rows)
            return
        if last.rows != timing.rows:
            self._fit_difference(last, timing)
        expected = self.predict(timing.rows)
        self._fixed_seconds += _SMOOTHING * (min(timing.seconds, 1.5 * float(expected)) - expected)

    def _seconds_for_rows(self, rows: ArrayLike) -> NDArray[np.float64]:
        seconds_at_knots = np.r_[0, np.cumsum(self._row_seconds * np.diff(_KNOTS))]
        return np.asarray(np.interp(np.asarray(rows, float), _KNOTS, seconds_at_knots))

    def _fit_difference(self, before: Timing, after: Timing) -> None:
        """Updates the cost of rows with a Kalman filter. Between neighbouring steps, all but the rows cancels out."""
        added = np.clip(after.rows, _KNOTS[:-1], _KNOTS[1:]) - np.clip(before.rows, _KNOTS[:-1], _KNOTS[1:])
        seconds = min(before.seconds, after.seconds)
        self._variances += (added != 0) * (_DRIFT * seconds / (_KNOTS[:-1] + 8)) ** 2
        variance = (added**2 * self._variances).sum() + (_NOISE * seconds) ** 2
        limit = 2 * variance**0.5  # a larger surprise is more likely other work on the machine
        surprise = np.clip(after.seconds - before.seconds - (added * self._row_seconds).sum(), -limit, limit)
        gains = added * self._variances / variance
        self._row_seconds = np.maximum(self._row_seconds + gains * surprise, 0)
        self._variances *= 1 - gains * added
