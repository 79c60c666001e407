"""Routing, the grouping of rows by expert, and the sum of the experts' answers. The host waits for none of it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.ops import Routing
from tokenmill.backends.torch.kernels.common import Pointer, Tile, ceil_div, launch, padded, row_tile, sigmoid
from tokenmill.backends.torch.kernels.matmul import Matrix, Picks, choose_tile_rows

_RUN = 1024


def route(scores: Tensor, routing: Routing, bias: Tensor | None, scales: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each row's experts, best first, and their weights."""
    rows, experts = scores.shape
    chosen = scores.new_empty((rows, routing.top_k), dtype=torch.int32)
    weights = scores.new_empty(chosen.shape, dtype=torch.float32)
    tile = row_tile(max(experts, 256))
    launch(
        _route,
        (ceil_div(rows, tile["ROWS"]),),
        *(scores, scores.stride(0), bias, scales, routing.scale, chosen, weights, rows, experts),
        *(routing.top_k, routing.is_sigmoid, routing.normalizes, routing.groups, routing.top_groups, routing.judged_by),
        **tile,
    )
    return chosen, weights


def group(chosen: Tensor, stack: Matrix) -> Picks:
    """Gathers the choices of each of the stack's matrices into tiles."""
    count, size = chosen.numel(), len(stack.elements)
    tile_rows = choose_tile_rows(ceil_div(count, size), stack)
    tiles = count // tile_rows + min(count, size)
    places = chosen.new_full((tiles * tile_rows + 1,), -1)  # the last is the last tile that has been claimed
    launch(_group, (size if count else 0,), chosen, count, places, tiles * tile_rows, tile_rows, _RUN)
    return Picks(chosen, places[:-1], tile_rows)


def combine(answers: Tensor, weights: Tensor) -> Tensor:
    (rows, top_k), width = weights.shape, answers.shape[1]
    out = answers.new_empty((rows, width))
    columns = min(padded(width), _RUN)
    grid = (ceil_div(rows, _RUN // columns), ceil_div(width, columns))
    launch(_combine, grid, answers, weights, out, rows, width, top_k, _RUN // columns, columns)
    return out


@triton.jit
def _best(merits: Tile, is_open: Tile, column: Tile, COLUMNS: tl.constexpr) -> Tile:
    """Of each row's open columns, the first with the highest merit."""
    peak = tl.max(tl.where(is_open, merits, -float("inf")), 1)[:, None]
    return tl.min(tl.where(is_open & (merits == peak), column, COLUMNS), 1)[:, None]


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
    JUDGED_BY: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    expert = tl.arange(0, COLUMNS)[None, :]
    is_open = (expert < EXPERTS).broadcast_to(ROWS, COLUMNS)
    scores = tl.load(logits + row.to(tl.int64) * stride + expert, is_open & (row < rows), 0.0).to(tl.float32)
    if IS_SIGMOID:
        scores = sigmoid(scores)
    else:
        scores = tl.where(is_open, scores, -float("inf"))
        scores = tl.exp(scores - tl.max(scores, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    merits = scores if bias is None else scores + tl.load(bias + expert, expert < EXPERTS, 0.0)
    merits = tl.where(merits == merits, merits, 0.0)  # a NaN must still choose experts that exist

    if TOP_GROUPS < GROUPS:
        own_group = expert // (EXPERTS // GROUPS)
        group_merits = tl.zeros((ROWS, COLUMNS), tl.float32)  # each expert has its group's
        for group in range(GROUPS):
            members = is_open & (own_group == group)
            for _ in range(JUDGED_BY):
                is_best = expert == _best(merits, members, expert, COLUMNS)
                group_merits += tl.where(own_group == group, tl.sum(tl.where(is_best, merits, 0.0), 1)[:, None], 0.0)
                members &= ~is_best
        passed_over = is_open
        for _ in range(TOP_GROUPS):
            passed_over &= own_group != _best(group_merits, passed_over, own_group, COLUMNS)
        is_open &= ~passed_over

    rank = tl.full((ROWS, COLUMNS), TOP_K, tl.int32)
    for k in range(TOP_K):
        rank = tl.where(expert == _best(merits, is_open & (rank == TOP_K), expert, COLUMNS), k, rank)
    if NORMALIZES:
        scores /= tl.sum(tl.where(rank < TOP_K, scores, 0.0), 1)[:, None] + 1e-20
    if scales is not None:
        scores *= tl.load(scales + expert, expert < EXPERTS, 0.0)
    kept = (rank < TOP_K) & (row < rows)
    tl.store(chosen + row * TOP_K + rank, expert.broadcast_to(ROWS, COLUMNS), kept)
    tl.store(weights + row * TOP_K + rank, scores * scale, kept)


@triton.jit(do_not_specialize=["count", "room", "tile_rows"])
def _group(chosen: Pointer, count: int, places: Pointer, room: int, tile_rows: int, RUN: tl.constexpr) -> None:
    """Experts claim tiles in any order, which is safe since a row's product is the same in every tile."""
    expert, own = tl.program_id(0), 0
    for first in range(0, count, RUN):
        pick = first + tl.arange(0, RUN)
        own += tl.sum((tl.load(chosen + pick, pick < count, -1) == expert).to(tl.int32))
    if own > 0:
        place = (tl.atomic_add(places + room, (own + tile_rows - 1) // tile_rows) + 1) * tile_rows
        for first in range(0, count, RUN):
            pick = first + tl.arange(0, RUN)
            is_own = (tl.load(chosen + pick, pick < count, -1) == expert).to(tl.int32)
            tl.store(places + place + tl.cumsum(is_own) - 1, pick, is_own > 0)
            place += tl.sum(is_own)


@triton.jit(do_not_specialize=["rows"])
def _combine(
    answers: Pointer,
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
        sums += tl.load(weights + pick, row < rows, 0.0) * tl.load(answers + pick * width + column, inside, 0.0)
    tl.store(out + row * width + column, sums, inside)
