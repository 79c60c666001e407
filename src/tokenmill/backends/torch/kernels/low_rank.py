"""Adds LoRA updates to a layer's output. Rows come in tiles, each of which has the address of its adapter."""

import triton
import triton.language as tl
from torch import Tensor

from tokenmill.arithmetic import ceil_div
from tokenmill.backends.torch.kernels.common import Pointer, TlTensor, fill_pending, launch

TILE_ROWS = tl.constexpr(16)
RANK_STEP = tl.constexpr(16)
DIRECTORY_WORDS = tl.constexpr(3)
_SPLIT = tl.constexpr(512)  # runs of this many inputs are multiplied in parallel, and added in order
_COLUMNS = tl.constexpr(64)


def add_updates(x: Tensor, out: Tensor, tiles: Tensor, site: int, max_rank: int) -> None:
    """Adds each tile's update for this site to `out`.

    An adapter is an array of 32-bit words. It starts with a directory of each site's offset, its rank, and whether
    it is rescaled. At that offset are lora_a as [rank, input], lora_b as [output, rank], and then any gains and
    shifts.
    """
    inputs, outputs = x.shape[1], out.shape[1]
    splits = ceil_div(inputs, _SPLIT.value)
    reduced = out.new_empty((len(x), splits, max_rank))
    shared = (tiles, site, reduced, splits, max_rank, inputs)
    launch(_shrink, (len(tiles), splits, max_rank // RANK_STEP.value), *shared, x, x.stride(0))
    launch(_expand, (len(tiles), ceil_div(outputs, _COLUMNS.value)), *shared, out, out.stride(0), outputs)


def add_embedding_updates(
    tokens: Tensor, sampled: Tensor, vocab_size: int, out: Tensor, tiles: Tensor, site: int, max_rank: int
) -> None:
    """Adds the updates of a layer whose input is one-hot. A token of ~i stands for `sampled[i]`."""
    outputs = out.shape[1]
    shared = (tiles, site, out.new_empty((len(out), 1, max_rank)), 1, max_rank, vocab_size)
    launch(_look_up, (len(tiles), max_rank // RANK_STEP.value), *shared, tokens, sampled)
    launch(_expand, (len(tiles), ceil_div(outputs, _COLUMNS.value)), *shared, out, out.stride(0), outputs)


@triton.jit
def _locate(tiles: Pointer, site: int) -> tuple[TlTensor, ...]:
    tile = tiles + tl.program_id(0) * 4
    count, offset = tl.load(tile + 1), tl.arange(0, TILE_ROWS)[:, None]
    address = tl.load(tile + 2).to(tl.int64) << 31 | tl.load(tile + 3).to(tl.int64)
    directory = address.to(tl.pointer_type(tl.int32)) + DIRECTORY_WORDS * site
    weights = address.to(tl.pointer_type(tl.float32)) + tl.load(directory, count > 0, 0)
    rank, is_rescaled = tl.load(directory + 1, count > 0, 0), tl.load(directory + 2, count > 0, 0)
    return tl.load(tile).to(tl.int64) + offset, offset < count, weights, rank, is_rescaled


@triton.jit(do_not_specialize=["site", "splits"])
def _shrink(
    tiles: Pointer, site: int, reduced: Pointer, splits: int, max_rank: int, inputs: int, x: Pointer, x_stride: int
) -> None:
    row, exists, weights, rank, _ = _locate(tiles, site)
    if tl.program_id(2) * RANK_STEP >= rank:
        return
    component = (tl.program_id(2) * RANK_STEP + tl.arange(0, RANK_STEP))[None, :]
    sums = tl.zeros((TILE_ROWS, RANK_STEP), tl.float32)
    for first in range(tl.program_id(1) * _SPLIT, tl.minimum((tl.program_id(1) + 1) * _SPLIT, inputs), _COLUMNS):
        column = first + tl.arange(0, _COLUMNS)
        values = tl.load(x + row * x_stride + column[None, :], exists & (column[None, :] < inputs), 0.0)
        factors = tl.load(weights + component * inputs + column[:, None], column[:, None] < inputs, 0.0)
        sums = tl.dot(values.to(tl.float32), factors, sums, input_precision="ieee")
    tl.store(reduced + (row * splits + tl.program_id(1)) * max_rank + component, sums, exists)


@triton.jit(do_not_specialize=["site", "splits"])
def _look_up(
    tiles: Pointer,
    site: int,
    reduced: Pointer,
    splits: int,
    max_rank: int,
    inputs: int,
    tokens: Pointer,
    sampled: Pointer,
) -> None:
    row, exists, weights, rank, _ = _locate(tiles, site)
    if tl.program_id(1) * RANK_STEP >= rank:
        return
    component = (tl.program_id(1) * RANK_STEP + tl.arange(0, RANK_STEP))[None, :]
    token = fill_pending(tl.load(tokens + row, exists, 0), sampled)
    values = tl.load(weights + component * inputs + token, exists & (token < inputs), 0.0)
    tl.store(reduced + row * splits * max_rank + component, values, exists)


@triton.jit(do_not_specialize=["site", "splits"])
def _expand(
    tiles: Pointer,
    site: int,
    reduced: Pointer,
    splits: int,
    max_rank: int,
    inputs: int,
    out: Pointer,
    out_stride: int,
    outputs: int,
) -> None:
    row, exists, weights, rank, is_rescaled = _locate(tiles, site)
    if rank == 0:
        return
    output = (tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS))[None, :]
    sums = tl.zeros((TILE_ROWS, _COLUMNS), tl.float32)
    for first in range(0, rank, RANK_STEP):
        component = first + tl.arange(0, RANK_STEP)
        values = tl.zeros((TILE_ROWS, RANK_STEP), tl.float32)
        for split in range(splits):
            values += tl.load(reduced + (row * splits + split) * max_rank + component[None, :], exists, 0.0)
        factors = tl.load(weights + (inputs + output) * rank + component[:, None], output < outputs, 0.0)
        sums = tl.dot(values, factors, sums, input_precision="ieee")
    out += row * out_stride + output
    inside = exists & (output < outputs)
    base = tl.load(out, inside, 0.0).to(tl.float32)
    if is_rescaled != 0:
        gains = weights + (inputs + outputs) * rank + output
        base = base * tl.load(gains, output < outputs, 0.0) + tl.load(gains + outputs, output < outputs, 0.0)
    tl.store(out, base + sums, inside)
