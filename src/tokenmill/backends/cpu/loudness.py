"""Guesses, from the weights alone, how large each channel of a tensor tends to be.

A weight's rounding error is multiplied by its input, so the quantizer takes most care of the weights
whose inputs are loud. A guess is the channels' mean squares, up to a factor, and is worked out on demand.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import NDArray

from tokenmill.checkpoint import dtypes
from tokenmill.checkpoint.tensors import StoredTensor

Loudness = Callable[[], NDArray[np.float32]]


def even(width: int) -> Loudness:
    return lambda: np.ones(width, np.float32)


def after_norm(weight: StoredTensor, width: int) -> Loudness:
    return lambda: np.resize(np.square(weight.to_float32()), width)


def after_linear(weight: StoredTensor, of_input: Loudness) -> Loudness:
    @cache
    def guess() -> NDArray[np.float32]:
        inputs = of_input()
        # Not with @, which would set BLAS's threads spinning beside ours.
        slices = (dtypes.to_float32(data, weight.dtype).reshape(rows, -1) for rows, data in weight.slices())
        return np.concatenate([np.einsum("ij,j->i", np.square(rows, out=rows), inputs) for rows in slices])

    return guess


def after_product(first: Loudness, second: Loudness) -> Loudness:
    return lambda: first() * second()
