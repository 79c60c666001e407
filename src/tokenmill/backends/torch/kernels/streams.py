"""Computes hyper-connections, in which a row holds several residual streams side by side."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.arithmetic import ceil_div
from tokenmill.backends.torch.kernels.common import Pointer, launch, row_tile, sigmoid


def mix(x: Tensor, gates: Tensor, streams: int) -> Tensor:
    width = x.shape[1] // streams
    out, tile = x.new_empty((len(x), width), dtype=torch.float32), row_tile(width)
    grid = (ceil_div(len(x), tile["ROWS"]),)
    launch(_mix, grid, x, x.stride(0), gates, gates.stride(0), out, len(x), streams, width, **tile)
    return out


def add(x: Tensor, addend: Tensor, weights: Tensor) -> Tensor:
    return x.float() + (weights.float()[:, :, None] * addend.float()[:, None]).flatten(1)


def dot_by_head(a: Tensor, b: Tensor, heads: int) -> Tensor:
    dim = a.shape[1] // heads
    out, tile = a.new_empty((len(a), heads), dtype=torch.float32), row_tile(dim)
    grid = (ceil_div(out.numel(), tile["ROWS"]),)
    launch(_dot, grid, a, a.stride(0), b, b.stride(0), out, out.numel(), heads, dim, **tile)
    return out


@triton.jit(do_not_specialize=["count"])
def _mix(
    x: Pointer,
    x_stride: int,
    gates: Pointer,
    gate_stride: int,
    out: Pointer,
    count: int,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < count) & (column < WIDTH)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for stream in tl.static_range(STREAMS):
        gate = tl.load(gates + row * gate_stride + stream * WIDTH + column, inside, 0.0).to(tl.float32)
        sums += sigmoid(gate) * tl.load(x + row * x_stride + stream * WIDTH + column, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, sums / STREAMS, inside)


@triton.jit(do_not_specialize=["count"])
def _dot(
    a: Pointer,
    a_stride: int,
    b: Pointer,
    b_stride: int,
    out: Pointer,
    count: int,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    index = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    row, offset, inside = index // HEADS, index % HEADS * DIM + column, (index < count) & (column < DIM)
    left = tl.load(a + row * a_stride + offset, inside, 0.0).to(tl.float32)
    right = tl.load(b + row * b_stride + offset, inside, 0.0).to(tl.float32)
    tl.store(out + index, tl.sum(left * right, 1)[:, None], index < count)
