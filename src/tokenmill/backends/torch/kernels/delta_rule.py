"""Computes Gated DeltaNet in f32: a short convolution, and then a recurrence that takes one token at a time."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.arithmetic import ceil_div
from tokenmill.backends.ops import DeltaRule
from tokenmill.backends.torch.kernels.common import Pointer, TlTensor, launch, padded, sigmoid
from tokenmill.backends.torch.step import Step


@dataclass(frozen=True)
class StateLayer:
    """Holds one layer's part of every state slot."""

    shape: DeltaRule
    history: Tensor  # the convolution's last inputs: [slot, token, channel]
    matrices: Tensor  # [slot, value head, value dimension, key dimension]


def convolve(qkv: Tensor, weights: Tensor, state: StateLayer, step: Step) -> Tensor:
    rows, channels = qkv.shape
    out = qkv.new_empty(qkv.shape, dtype=torch.float32)
    # This makes a copy, since a step may overwrite the slot that it reads.
    past = state.history[step.sequences[:, 2].clamp(min=0)]
    tile_rows, columns = 8, 256
    launch(
        _convolve,
        (ceil_div(rows, tile_rows), ceil_div(channels, columns)),
        *(qkv, qkv.stride(0), weights, past, state.history, state.history.stride(0), out),
        *(step.sequences, step.owners, step.saves, rows, channels, weights.shape[-1], tile_rows, columns),
    )
    return out


def recur(
    mixed: Tensor, dt: Tensor, beta: Tensor, decay_rate: Tensor, dt_bias: Tensor, state: StateLayer, step: Step
) -> Tensor:
    rule = state.shape
    out = mixed.new_empty((len(mixed), rule.value_heads * rule.value_dim))
    keys = padded(rule.key_dim)
    values = min(max(1024 // keys, 1), padded(rule.value_dim))
    launch(
        _recur,
        (len(step.sequences), rule.value_heads, ceil_div(rule.value_dim, values)),
        *(mixed, dt, dt.stride(0), beta, beta.stride(0), decay_rate, dt_bias),
        *(state.matrices, state.matrices.stride(0), out, step.sequences, step.saves),
        *(rule.key_heads, rule.key_dim, rule.value_heads, rule.value_dim, rule.tiled, keys, values),
        num_warps=1,
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _convolve(
    qkv: Pointer,
    stride: int,
    weights: Pointer,
    past: Pointer,
    history: Pointer,
    slot_stride: TlTensor,
    out: Pointer,
    sequences: Pointer,
    owners: Pointer,
    saves: Pointer,
    rows: int,
    channels: int,
    TAPS: tl.constexpr,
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
    for tap in tl.static_range(TAPS):
        back = TAPS - 1 - tap
        fresh = tl.load(qkv + (row - back) * stride + channel, inside & (token >= back), 0.0).to(tl.float32)
        index = (owner * (TAPS - 1) + token + tap) * channels + channel
        values = tl.where(token >= back, fresh, tl.load(past + index, inside & (token < back) & resumes, 0.0))
        sums += values * tl.load(weights + channel * TAPS + tap, channel < channels, 0.0)
        if tap > 0:
            tl.store(history + slot * slot_stride + (tap - 1) * channels + channel, values, inside & (slot >= 0))
    tl.store(out + row * channels + channel, sums * sigmoid(sums), inside)


@triton.jit
def _recur(
    mixed: Pointer,
    dt: Pointer,
    dt_stride: int,
    beta: Pointer,
    beta_stride: int,
    decay_rate: Pointer,
    dt_bias: Pointer,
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
        inputs = mixed + row * (2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM)
        query = tl.load(inputs + key_head * KEY_DIM + key_dim, key_dim < KEY_DIM, 0.0)
        key = tl.load(inputs + (KEY_HEADS + key_head) * KEY_DIM + key_dim, key_dim < KEY_DIM, 0.0)
        value = tl.load(inputs + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + value_dim, value_dim < VALUE_DIM, 0.0)
        time, strength = tl.load(dt + row * dt_stride + head) + bias, sigmoid(tl.load(beta + row * beta_stride + head))
        slot = tl.load(saves + row).to(tl.int64)
        query *= tl.rsqrt((tl.sum(query * query, 1)[:, None] + 1e-6) * KEY_DIM)
        key *= tl.rsqrt(tl.sum(key * key, 1)[:, None] + 1e-6)

        state *= tl.exp(-rate * _softplus(time))
        state = tl.fma((value - tl.sum(state * key, 1)[:, None]) * strength, key, state)
        target = out + (row * HEADS + head) * VALUE_DIM + value_dim
        tl.store(target, tl.sum(state * query, 1)[:, None], value_dim < VALUE_DIM)
        if slot >= 0:
            tl.store(matrices + slot * slot_stride, state, inside)


@triton.jit
def _softplus(x: TlTensor) -> TlTensor:
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
