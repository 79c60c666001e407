"""Routes rows to experts, groups them by expert, and sums the experts' outputs, all without a wait on the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.arithmetic import ceil_div
from tokenmill.backends.ops import Routing
from tokenmill.backends.torch.kernels.common import Pointer, TlTensor, launch, padded, row_tile, sigmoid
from tokenmill.backends.torch.kernels.matmul import Matrix, RowAssignment, choose_tile_rows

_RUN = 1024


def route(scores: Tensor, routing: Routing, bias: Tensor | None, scales: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns each row's experts, best first, and their weights."""
    rows, experts = scores.shape
    chosen = scores.new_empty((rows, routing.top_k), dtype=torch.int32)
    weights = scores.new_empty(chosen.shape, dtype=torch.float32)
    tile = row_tile(max(experts, 256))
    launch(
        _route,
        (ceil_div(rows, tile["ROWS"]),),
        *(scores, scores.stride(0), bias, scales, routing.scale, chosen, weights, rows, experts),
        *(routing.top_k, routing.is_sigmoid, routing.normalizes),
        *(routing.groups, routing.top_groups, routing.group_top_k),
        **tile,
    )
    return chosen, weights


def group(chosen: Tensor, stack: Matrix) -> RowAssignment:
    """Sorts the rows into tiles, each of which goes through one matrix of the stack."""
    count, size = chosen.numel(), len(stack.elements)
    tile_rows = choose_tile_rows(ceil_div(count, size), stack)
    tiles = count // tile_rows + min(count, size)
    places = chosen.new_full((tiles * tile_rows + 1,), -1)  # the last element counts the tiles claimed, from -1
    launch(_group, (size if count else 0,), chosen, count, places, tiles * tile_rows, tile_rows, _RUN)
    return RowAssignment(chosen, places[:-1], tile_rows)


def combine(outputs: Tensor, weights: Tensor) -> Tensor:
    (rows, top_k), width = weights.shape, outputs.shape[1]
    out = outputs.new_empty((rows, width))
    columns = min(padded(width), _RUN)
    grid = (ceil_div(rows, _RUN // columns), ceil_div(width, columns))
    launch(_combine, grid, outputs, weights, out, rows, width, top_k, _RUN // columns, columns)
    return out


@triton.jit
def _best(keys: TlTensor, eligible: TlTensor, column: TlTensor, COLUMNS: tl.constexpr) -> TlTensor:
    """Returns the first eligible column of each row that has the highest key."""
    peak = tl.max(tl.where(eligible, keys, -float("inf")), 1)[:, None]
    return tl.min(tl.where(eligible & (keys == peak), column, COLUMNS), 1)[:, None]


@triton.jit(do_not_specialize=["rows"])
def _route(
    logits: Pointer,
    stride: int,
    bias: Pointer,
    scales: Pointer,
    scale: float,
    chosen: Pointer,
    weights: Pointer,
    rows: int,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    IS_SIGMOID: tl.constexpr,
    NORMALIZES: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    expert = tl.arange(0, COLUMNS)[None, :]
    eligible = (expert < EXPERTS).broadcast_to(ROWS, COLUMNS)
    scores = tl.load(logits + row.to(tl.int64) * stride + expert, eligible & (row < rows), 0.0).to(tl.float32)
    if IS_SIGMOID:
        scores = sigmoid(scores)
    else:
        scores = tl.where(eligible, scores, -float("inf"))
        scores = tl.exp(scores - tl.max(scores, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    keys = scores if bias is None else scores + tl.load(bias + expert, expert < EXPERTS, 0.0)
    keys = tl.where(keys == keys, keys, 0.0)  # a NaN must still choose experts that exist

    if TOP_GROUPS < GROUPS:
        group_of = expert // (EXPERTS // GROUPS)
        group_keys = tl.zeros((ROWS, COLUMNS), tl.float32)  # each expert gets its group's score
        for group in range(GROUPS):
            members = eligible & (group_of == group)
            for _ in range(GROUP_TOP_K):
                is_best = expert == _best(keys, members, expert, COLUMNS)
                group_keys += tl.where(group_of == group, tl.sum(tl.where(is_best, keys, 0.0), 1)[:, None], 0.0)
                members &= ~is_best
        rejected = eligible
        for _ in range(TOP_GROUPS):
            rejected &= group_of != _best(group_keys, rejected, group_of, COLUMNS)
        eligible &= ~rejected

    rank = tl.full((ROWS, COLUMNS), TOP_K, tl.int32)
    for k in range(TOP_K):
        rank = tl.where(expert == _best(keys, eligible & (rank == TOP_K), expert, COLUMNS), k, rank)
    if NORMALIZES:
        scores /= tl.sum(tl.where(rank < TOP_K, scores, 0.0), 1)[:, None] + 1e-20
    if scales is not None:
        scores *= tl.load(scales + expert, expert < EXPERTS, 0.0)
    kept = (rank < TOP_K) & (row < rows)
    tl.store(chosen + row * TOP_K + rank, expert.broadcast_to(ROWS, COLUMNS), kept)
    tl.store(weights + row * TOP_K + rank, scores * scale, kept)


@triton.jit(do_not_specialize=["count", "capacity", "tile_rows"])
def _group(chosen: Pointer, count: int, places: Pointer, capacity: int, tile_rows: int, RUN: tl.constexpr) -> None:
    """Fills one expert's tiles. Experts claim tiles in any order, since a row's product is the same in every tile."""
    expert, num_rows = tl.program_id(0), 0
    for first in range(0, count, RUN):
        pick = first + tl.arange(0, RUN)
        num_rows += tl.sum((tl.load(chosen + pick, pick < count, -1) == expert).to(tl.int32))
    if num_rows > 0:
        slot = (tl.atomic_add(places + capacity, (num_rows + tile_rows - 1) // tile_rows) + 1) * tile_rows
        for first in range(0, count, RUN):
            pick = first + tl.arange(0, RUN)
            matches = (tl.load(chosen + pick, pick < count, -1) == expert).to(tl.int32)
            tl.store(places + slot + tl.cumsum(matches) - 1, pick, matches > 0)
            slot += tl.sum(matches)


@triton.jit(do_not_specialize=["rows"])
def _combine(
    outputs: Pointer,
    weights: Pointer,
    out: Pointer,
    rows: int,
    width: int,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (row < rows) & (column < width)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in tl.static_range(TOP_K):
        pick = row * TOP_K + k
        sums += tl.load(weights + pick, row < rows, 0.0) * tl.load(outputs + pick * width + column, inside, 0.0)
    tl.store(out + row * width + column, sums, inside)
