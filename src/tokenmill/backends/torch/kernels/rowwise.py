"""Computes activations, and norms fused with the residual sum."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.arithmetic import ceil_div
from tokenmill.backends.ops import Activation
from tokenmill.backends.torch.kernels.common import Pointer, launch, narrow, padded, row_tile, sigmoid, soft_cap

_ACTIVATION_TILE = 1024


@dataclass(frozen=True)
class NormWeights:
    width: int
    epsilon: float
    weight: Tensor | None
    bias: Tensor | None
    centered: bool

    @property
    def period(self) -> int:
        """Returns after how many values of a row the weight and the bias repeat."""
        return self.width if self.weight is None else len(self.weight)


def normalize(
    x: Tensor, norm: NormWeights, dtype: torch.dtype, addend: Tensor | None = None, addend_scale: float = 1
) -> tuple[Tensor, Tensor]:
    """Returns the sum of x and any addend, and that sum normalized."""
    total = x if addend is None else x.new_empty(x.shape, dtype=torch.float32)
    out = x.new_empty(x.shape, dtype=dtype)
    parts, tile = x.shape[1] // norm.width, row_tile(norm.width)
    launch(
        _normalize,
        (ceil_div(len(x) * parts, tile["ROWS"]),),
        *(x, x.stride(0), addend, 0 if addend is None else addend.stride(0), addend_scale),
        *(norm.weight, norm.bias, norm.epsilon, total, out, len(x) * parts),
        PARTS=parts,
        WIDTH=norm.width,
        PERIOD=norm.period,
        CENTERED=norm.centered,
        **tile,
    )
    return total, out


def activate(x: Tensor, activation: Activation, times: Tensor | None, dtype: torch.dtype) -> Tensor:
    like = x if times is None else times
    out = x.new_empty(like.shape, dtype=dtype)
    rows, width = out.shape
    columns = min(padded(width), _ACTIVATION_TILE)
    launch(
        _activate,
        (ceil_div(rows, _ACTIVATION_TILE // columns), ceil_div(width, columns)),
        *(x, x.stride(0), times, like.stride(0), activation.factor, activation.limit, out, rows, width),
        FUNCTION=activation.function,
        HEAD_DIM=width // x.shape[1],
        ROWS=_ACTIVATION_TILE // columns,
        COLUMNS=columns,
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _normalize(
    x: Pointer,
    x_stride: int,
    addend: Pointer,
    addend_stride: int,
    addend_scale: float,
    weight: Pointer,
    bias: Pointer,
    epsilon: float,
    total: Pointer,
    out: Pointer,
    count: int,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    PERIOD: tl.constexpr,
    CENTERED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    part = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (part < count) & (column < WIDTH)
    row, offset = part // PARTS, part % PARTS * WIDTH + column
    place = column if PERIOD == WIDTH else offset % PERIOD
    gain = 1.0 if weight is None else tl.load(weight + place, column < WIDTH)
    values = tl.load(x + row * x_stride + offset, inside, 0.0).to(tl.float32)
    if addend is not None:
        values += tl.load(addend + row * addend_stride + offset, inside, 0.0).to(tl.float32) * addend_scale
        tl.store(total + part * WIDTH + column, values, inside)
    if CENTERED:
        values = tl.where(inside, values - tl.sum(values, 1)[:, None] / WIDTH, 0.0)
    values = values * tl.rsqrt(tl.sum(values * values, 1)[:, None] / WIDTH + epsilon) * gain
    if bias is not None:
        values += tl.load(bias + place, column < WIDTH)
    tl.store(out + part * WIDTH + column, narrow(values, out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["count"])
def _activate(
    x: Pointer,
    x_stride: int,
    times: Pointer,
    times_stride: int,
    factor: float,
    limit: float,
    out: Pointer,
    count: int,
    width: int,
    FUNCTION: tl.constexpr,
    HEAD_DIM: tl.constexpr,  # how many columns share a gate
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (row < count) & (column < width)
    gate = tl.load(x + row * x_stride + column // HEAD_DIM, inside, 0.0).to(tl.float32)
    if FUNCTION == "silu":
        values = gate * sigmoid(gate)
    elif FUNCTION == "gelu_tanh":
        values = gate * sigmoid(1.59576912 * gate * (1 + 0.044715 * gate * gate))
    elif FUNCTION == "gelu":
        values = 0.5 * gate * (1 + tl.erf(gate * 0.70710678))
    elif FUNCTION == "relu":
        values = tl.where(gate < 0, 0.0, gate)
    elif FUNCTION == "relu2":
        values = tl.where(gate < 0, 0.0, gate * gate)
    elif FUNCTION == "signed_sqrt":
        root = tl.sqrt(tl.maximum(tl.abs(gate * factor), 1e-6, tl.PropagateNan.ALL))
        values = tl.where(gate == 0, 0.0, tl.where(gate < 0, -root, root))
    elif FUNCTION == "sigmoid":
        values = sigmoid(gate)
    elif FUNCTION == "clamped_silu":
        gate = tl.where(gate > limit, limit, gate)
        values = gate * sigmoid(factor * gate)
    elif FUNCTION == "soft_cap":
        values = soft_cap(gate, limit)
    elif FUNCTION == "clamp":
        values = tl.where(gate > limit, limit, tl.where(gate < factor, factor, gate))
    else:
        tl.static_assert(FUNCTION == "scale")
        values = gate * factor
    if times is not None:
        up = tl.load(times + row * times_stride + column, inside, 0.0).to(tl.float32)
        if FUNCTION == "clamped_silu":
            up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + 1
        values *= up
    tl.store(out + row * width + column, narrow(values, out.dtype.element_ty), inside)
