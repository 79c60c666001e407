"""Computes causal convolutions, and the recurrences of Gated DeltaNet and Mamba-2, a token at a time in f32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.arithmetic import ceil_div
from tokenmill.backends.ops import Convolution, Recurrence
from tokenmill.backends.torch.kernels.common import Pointer, TlTensor, launch, padded, sigmoid
from tokenmill.backends.torch.step import Step


def convolve(
    x: Tensor, layer: Convolution, weights: Tensor, bias: Tensor | None, history: Tensor, step: Step
) -> Tensor:
    """Returns the convolution of x. `history` holds the latest inputs, as [slot, token, channel]."""
    rows, channels = x.shape
    out = x.new_empty(x.shape, dtype=torch.float32)
    # This makes a copy, since a step may overwrite the slot that it reads.
    past = history[step.sequences[:, 2].clamp(min=0)]
    tile_rows, columns = 8, 256
    launch(
        _convolve,
        (ceil_div(rows, tile_rows), ceil_div(channels, columns)),
        *(x, x.stride(0), weights, bias, past, history, history.stride(0), out),
        *(step.sequences, step.owners, step.saves, rows, channels),
        *(layer.history, layer.dilation, layer.applies_silu, tile_rows, columns),
    )
    return out


def recur(
    qkv: Tensor,
    dt: Tensor,
    beta: Tensor | None,
    layer: Recurrence,
    vectors: list[Tensor | None],
    matrices: Tensor,
    step: Step,
) -> Tensor:
    """Returns the recurrence's output.

    `vectors` holds the decay rates, the biases of dt and any skips. `matrices` holds the states, as [slot, value head,
    value dimension, key dimension].
    """
    out = qkv.new_empty((len(qkv), layer.value_heads * layer.value_dim))
    keys = padded(layer.key_dim)
    values = min(max(1024 // keys, 1), padded(layer.value_dim))
    launch(
        _recur,
        (len(step.sequences), layer.value_heads, ceil_div(layer.value_dim, values)),
        *(qkv, dt, dt.stride(0), beta, 0 if beta is None else beta.stride(0), *vectors),
        *(float(min(limit, 1e38)) for limit in layer.dt_limit),
        *(matrices, matrices.stride(0), out, step.sequences, step.saves),
        *(layer.key_heads, layer.key_dim, layer.value_heads, layer.value_dim, layer.tiled, keys, values),
        num_warps=1,
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _convolve(
    x: Pointer,
    stride: int,
    weights: Pointer,
    bias: Pointer,
    past: Pointer,
    history: Pointer,
    slot_stride: TlTensor,
    out: Pointer,
    sequences: Pointer,
    owners: Pointer,
    saves: Pointer,
    rows: int,
    channels: int,
    HISTORY: tl.constexpr,
    DILATION: tl.constexpr,
    APPLIES_SILU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    channel = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (row < rows) & (channel < channels)
    owner = tl.load(owners + row, row < rows, 0).to(tl.int64)
    token, resumes = row - tl.load(sequences + owner * 3), tl.load(sequences + owner * 3 + 2) >= 0
    slot = tl.load(saves + row, row < rows, -1).to(tl.int64)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    if bias is not None:
        sums += tl.load(bias + channel, channel < channels, 0.0)
    weights += channel * (HISTORY // DILATION + 1)
    for place in tl.static_range(HISTORY + 1):
        back = HISTORY - place
        fresh = tl.load(x + (row - back) * stride + channel, inside & (token >= back), 0.0).to(tl.float32)
        index = (owner * HISTORY + token + place) * channels + channel
        values = tl.where(token >= back, fresh, tl.load(past + index, inside & (token < back) & resumes, 0.0))
        if place % DILATION == 0:
            sums += values * tl.load(weights + place // DILATION, channel < channels, 0.0)
        if place > 0:
            tl.store(history + slot * slot_stride + (place - 1) * channels + channel, values, inside & (slot >= 0))
    tl.store(out + row * channels + channel, sums * sigmoid(sums) if APPLIES_SILU else sums, inside)


@triton.jit
def _recur(
    qkv: Pointer,
    dt: Pointer,
    dt_stride: int,
    beta: Pointer,
    beta_stride: int,
    decay_rate: Pointer,
    dt_bias: Pointer,
    skip: Pointer,
    min_dt: float,
    max_dt: float,
    matrices: Pointer,
    slot_stride: TlTensor,
    out: Pointer,
    sequences: Pointer,
    saves: Pointer,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TILED: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """Updates one strip of one head's state, which is possible since value dimensions do not affect each other."""
    sequence, head = sequences + tl.program_id(0) * 3, tl.program_id(1)
    first_row, count, source = tl.load(sequence).to(tl.int64), tl.load(sequence + 1), tl.load(sequence + 2).to(tl.int64)
    key_dim, value_dim = tl.arange(0, KEYS)[None, :], (tl.program_id(2) * VALUES + tl.arange(0, VALUES))[:, None]
    inside = (value_dim < VALUE_DIM) & (key_dim < KEY_DIM)
    matrices += (head * VALUE_DIM + value_dim) * KEY_DIM + key_dim
    state = tl.load(matrices + source * slot_stride, inside & (source >= 0), 0.0)
    rate, bias = tl.load(decay_rate + head), tl.load(dt_bias + head)
    key_head = head % KEY_HEADS if TILED else head // (HEADS // KEY_HEADS)
    for token in tl.range(count, num_stages=3):
        row = first_row + token
        inputs = qkv + row * (2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM)
        query = tl.load(inputs + key_head * KEY_DIM + key_dim, key_dim < KEY_DIM, 0.0)
        key = tl.load(inputs + (KEY_HEADS + key_head) * KEY_DIM + key_dim, key_dim < KEY_DIM, 0.0)
        value = tl.load(inputs + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + value_dim, value_dim < VALUE_DIM, 0.0)
        time = tl.minimum(tl.maximum(_softplus(tl.load(dt + row * dt_stride + head) + bias), min_dt), max_dt)
        slot = tl.load(saves + row).to(tl.int64)
        state *= tl.exp(-rate * time)
        if beta is None:
            state = tl.fma(value * time, key, state)
            result = tl.sum(state * query, 1)[:, None] + value * tl.load(skip + head)
        else:
            query *= tl.rsqrt((tl.sum(query * query, 1)[:, None] + 1e-6) * KEY_DIM)
            key *= tl.rsqrt(tl.sum(key * key, 1)[:, None] + 1e-6)
            strength = sigmoid(tl.load(beta + row * beta_stride + head))
            state = tl.fma((value - tl.sum(state * key, 1)[:, None]) * strength, key, state)
            result = tl.sum(state * query, 1)[:, None]
        tl.store(out + (row * HEADS + head) * VALUE_DIM + value_dim, result, value_dim < VALUE_DIM)
        if slot >= 0:
            tl.store(matrices + slot * slot_stride, state, inside)


@triton.jit
def _softplus(x: TlTensor) -> TlTensor:
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
