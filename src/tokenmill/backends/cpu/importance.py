"""Estimates, from the weights alone, how large each channel of an activation tends to be.

A weight's rounding error is multiplied by its input, so the quantizer takes most care of the weights whose inputs
are large, as llama.cpp does with an importance matrix. An estimate is a function that returns the channels' mean
squares, up to a factor, so it costs nothing unless it is used.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import NDArray

from tokenmill.checkpoint import dtypes
from tokenmill.checkpoint.tensors import StoredTensor

Importance = Callable[[], NDArray[np.float32]]


def uniform(width: int) -> Importance:
    return lambda: np.ones(width, np.float32)


def after_norm(weight: StoredTensor, width: int) -> Importance:
    return lambda: np.resize(np.square(weight.to_float32()), width)


def after_linear(weight: StoredTensor, input_importance: Importance) -> Importance:
    @cache
    def estimate() -> NDArray[np.float32]:
        inputs = input_importance()
        # This avoids the @ operator, which would set BLAS's threads spinning beside ours.
        slices = (dtypes.to_float32(data, weight.dtype).reshape(rows, -1) for rows, data in weight.slices())
        return np.concatenate([np.einsum("ij,j->i", np.square(rows, out=rows), inputs) for rows in slices])

    return estimate


def after_product(first: Importance, second: Importance) -> Importance:
    return lambda: first() * second()
