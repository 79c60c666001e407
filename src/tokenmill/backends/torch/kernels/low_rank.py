"""Adds adapters' updates to a layer's output. Rows come in tiles, each of which has its adapter's address."""

import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.torch.kernels.common import Pointer, Tile, ceil_div, launch

TILE_ROWS = tl.constexpr(16)
RANK_STEP = tl.constexpr(16)
DIRECTORY_WORDS = tl.constexpr(3)
_PIECE = tl.constexpr(512)  # of the inputs. Pieces are reduced side by side, and added in order.
_COLUMNS = tl.constexpr(64)


def add_updates(x: Tensor, out: Tensor, tiles: Tensor, site: int, most_rank: int) -> None:
    """An adapter is 32-bit words. It starts with each site's offset, its rank, and whether it is rescaled.

    At that offset are [rank, input] and [output, rank], and then any gains and shifts.
    """
    inputs, outputs = x.shape[1], out.shape[1]
    pieces = ceil_div(inputs, _PIECE.value)
    reduced = out.new_empty((len(x), pieces, most_rank))
    shared = (tiles, site, reduced, pieces, most_rank, inputs)
    launch(_reduce, (len(tiles), pieces, most_rank // RANK_STEP.value), *shared, x, x.stride(0))
    launch(_expand, (len(tiles), ceil_div(outputs, _COLUMNS.value)), *shared, out, out.stride(0), outputs)


def add_embedding_updates(
    tokens: Tensor, drawn: Tensor, vocab_size: int, out: Tensor, tiles: Tensor, site: int, most_rank: int
) -> None:
    """Adds the updates of a layer whose input is one-hot. A token of ~i stands for `drawn[i]`."""
    outputs = out.shape[1]
    shared = (tiles, site, out.new_empty((len(out), 1, most_rank)), 1, most_rank, vocab_size)
    launch(_look_up, (len(tiles), most_rank // RANK_STEP.value), *shared, tokens, drawn)
    launch(_expand, (len(tiles), ceil_div(outputs, _COLUMNS.value)), *shared, out, out.stride(0), outputs)


@triton.jit
def _locate(tiles: Pointer, site: int) -> tuple[Tile, ...]:
    tile = tiles + tl.program_id(0) * 4
    count, place = tl.load(tile + 1), tl.arange(0, TILE_ROWS)[:, None]
    address = tl.load(tile + 2).to(tl.int64) << 31 | tl.load(tile + 3).to(tl.int64)
    directory = address.to(tl.pointer_type(tl.int32)) + DIRECTORY_WORDS * site
    weights = address.to(tl.pointer_type(tl.float32)) + tl.load(directory, count > 0, 0)
    rank, is_rescaled = tl.load(directory + 1, count > 0, 0), tl.load(directory + 2, count > 0, 0)
    return tl.load(tile).to(tl.int64) + place, place < count, weights, rank, is_rescaled


@triton.jit(do_not_specialize=["site", "pieces"])
def _reduce(
    tiles: Pointer, site: int, reduced: Pointer, pieces: int, most_rank: int, inputs: int, x: Pointer, x_stride: int
) -> None:
    row, exists, weights, rank, _ = _locate(tiles, site)
    if tl.program_id(2) * RANK_STEP >= rank:
        return
    own = (tl.program_id(2) * RANK_STEP + tl.arange(0, RANK_STEP))[None, :]
    sums = tl.zeros((TILE_ROWS, RANK_STEP), tl.float32)
    for first in range(tl.program_id(1) * _PIECE, tl.minimum((tl.program_id(1) + 1) * _PIECE, inputs), _COLUMNS):
        column = first + tl.arange(0, _COLUMNS)
        values = tl.load(x + row * x_stride + column[None, :], exists & (column[None, :] < inputs), 0.0)
        factors = tl.load(weights + own * inputs + column[:, None], column[:, None] < inputs, 0.0)
        sums = tl.dot(values.to(tl.float32), factors, sums, input_precision="ieee")
    tl.store(reduced + (row * pieces + tl.program_id(1)) * most_rank + own, sums, exists)


@triton.jit(do_not_specialize=["site", "pieces"])
def _look_up(
    tiles: Pointer,
    site: int,
    reduced: Pointer,
    pieces: int,
    most_rank: int,
    inputs: int,
    tokens: Pointer,
    drawn: Pointer,
) -> None:
    row, exists, weights, rank, _ = _locate(tiles, site)
    if tl.program_id(1) * RANK_STEP >= rank:
        return
    component = (tl.program_id(1) * RANK_STEP + tl.arange(0, RANK_STEP))[None, :]
    token = tl.load(tokens + row, exists, 0)
    token = tl.maximum(tl.where(token < 0, tl.load(drawn - 1 - token, token < 0, 0), token), 0)  # a failed draw is -1
    values = tl.load(weights + component * inputs + token, exists & (token < inputs), 0.0)
    tl.store(reduced + row * pieces * most_rank + component, values, exists)


@triton.jit(do_not_specialize=["site", "pieces"])
def _expand(
    tiles: Pointer,
    site: int,
    reduced: Pointer,
    pieces: int,
    most_rank: int,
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
        own = first + tl.arange(0, RANK_STEP)
        values = tl.zeros((TILE_ROWS, RANK_STEP), tl.float32)
        for piece in range(pieces):
            values += tl.load(reduced + (row * pieces + piece) * most_rank + own[None, :], exists, 0.0)
        factors = tl.load(weights + (inputs + output) * rank + own[:, None], output < outputs, 0.0)
        sums = tl.dot(values, factors, sums, input_precision="ieee")
    out += row * out_stride + output
    inside = exists & (output < outputs)
    base = tl.load(out, inside, 0.0).to(tl.float32)
    if is_rescaled != 0:
        gains = weights + (inputs + outputs) * rank + output
        base = base * tl.load(gains, output < outputs, 0.0) + tl.load(gains + outputs, output < outputs, 0.0)
    tl.store(out, base + sums, inside)
