"""Estimates, from the weights alone, how large each channel of an activation tends to be.

A weight's rounding error is multiplied by its input, so the quantizer takes most care of the weights whose inputs
are large, as llama.cpp does with an importance matrix. An estimate is the channels' mean squares, up to a
constant factor. It treats channels as independent and ignores biases. It is computed lazily, by a function, so one
that is never used costs nothing.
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
    """Estimates a norm's output. The weight of a per-head norm is repeated to fill the width."""
    return lambda: np.resize(np.square(weight.to_float32()), width)


def after_linear(weight: StoredTensor, input_importance: Importance) -> Importance:
    """Estimates a linear layer's output from its input's estimate."""

    @cache
    def estimate() -> NDArray[np.float32]:
        inputs = input_importance()
        # This avoids the @ operator, which would set BLAS's threads spinning beside ours.
        slices = (dtypes.to_float32(data, weight.dtype).reshape(count, -1) for count, data in weight.slices())
        return np.concatenate([np.einsum("ij,j->i", np.square(rows, out=rows), inputs) for rows in slices])

    return estimate


def after_product(first: Importance, second: Importance) -> Importance:
    """Estimates an elementwise product, such as that of the gate and up projections."""
    return lambda: first() * second()


def after_mean(streams: Importance, count: int) -> Importance:
    """Estimates the mean of residual streams that lie side by side."""
    return lambda: streams().reshape(count, -1).mean(axis=0)
