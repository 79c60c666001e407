"""Runs sparse attention's indexer, which has one key for each group of tokens, and selects a token's groups."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.arithmetic import ceil_div
from tokenmill.backends.torch.kernels.common import BLOCK_TOKENS, Pointer, TlTensor, launch, padded
from tokenmill.backends.torch.kernels.heads import KvLayer
from tokenmill.backends.torch.step import Selection, Step

_SCORED_ROWS = 256  # at a time; each takes memory for every group of the longest context
_SCORED_GROUPS, _COUNTED_GROUPS = 32, 1024


def store(keys: Tensor, index: KvLayer, step: Step) -> None:
    dim = index.shape.head_dim
    launch(_store, (len(keys),), keys, keys.stride(0), *_addressing(index, step, 0), dim, padded(dim))


def select(queries: Tensor, index: KvLayer, top_k: int, step: Step) -> Selection:
    (rows, width), dim, ratio = queries.shape, index.shape.head_dim, index.shape.compress_ratio
    max_groups = ceil_div(step.longest_context, ratio)
    top_k = min(top_k, max_groups)
    scores = queries.new_empty((min(rows, _SCORED_ROWS), max_groups), dtype=torch.int32)
    groups, positions = scores.new_empty((rows, top_k + 1)), scores.new_empty(rows)
    for first in range(0, rows, _SCORED_ROWS):
        count, addressing = min(rows - first, _SCORED_ROWS), _addressing(index, step, first)
        sizes = (top_k, width // dim, dim, padded(dim), _SCORED_GROUPS)
        lanes = min(ceil_div(_SCORED_ROWS, count), ceil_div(max_groups, _SCORED_GROUPS))
        launch(_score, (count, lanes), queries[first:], queries.stride(0), scores, max_groups, *addressing, *sizes)
        results = (groups[first:], positions[first:])
        launch(_select, (count,), scores, max_groups, step.positions[first:], *results, top_k, ratio, _COUNTED_GROUPS)
    return Selection(groups, ratio, positions)


def _addressing(index: KvLayer, step: Step, first_row: int) -> tuple[object, ...]:
    rows = (step.positions[first_row:], step.table_starts[first_row:])
    tables = (step.tables[index.table :], step.num_tables)
    return (index.elements, index.elements.stride(0), *rows, *tables, index.shape.compress_ratio)


@triton.jit(do_not_specialize=["num_tables"])
def _store(
    keys: Pointer,
    stride: int,
    elements: Pointer,
    block_stride: TlTensor,
    positions: Pointer,
    table_starts: Pointer,
    tables: Pointer,
    num_tables: int,
    RATIO: tl.constexpr,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    position = tl.load(positions + row)
    if position >= 0 and position % RATIO == RATIO - 1:
        block = tl.load(tables + tl.load(table_starts + row) + position // BLOCK_TOKENS * num_tables).to(tl.int64)
        key = tl.load(keys + row * stride + column, column < DIM).to(tl.float32)
        elements += block * block_stride + position % BLOCK_TOKENS // RATIO * DIM
        tl.store(elements + column, key, (column < DIM) & (block >= 0))


@triton.jit(do_not_specialize=["max_groups", "num_tables", "top_k"])
def _score(
    queries: Pointer,
    stride: int,
    scores: Pointer,
    max_groups: int,
    elements: Pointer,
    block_stride: TlTensor,
    positions: Pointer,
    table_starts: Pointer,
    tables: Pointer,
    num_tables: int,
    RATIO: tl.constexpr,
    top_k: int,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """Writes the bits of each complete group's score. A score is never negative, so its bits have the same order."""
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)[None, :]
    count = (tl.load(positions + row) + 1) // RATIO
    tables += tl.load(table_starts + row)
    for first in range(tl.program_id(1) * GROUPS, tl.where(count > top_k, count, 0), tl.num_programs(1) * GROUPS):
        group = first + tl.arange(0, GROUPS)
        token = group * RATIO
        block = tl.maximum(tl.load(tables + token // BLOCK_TOKENS * num_tables, group < count, 0), 0).to(tl.int64)
        place = block * block_stride + token % BLOCK_TOKENS // RATIO * DIM
        keys = tl.load(elements + place[:, None] + column, (group < count)[:, None] & (column < DIM), 0.0)
        total = tl.zeros((GROUPS,), tl.float32)
        for head in range(HEADS):
            query = tl.load(queries + row * stride + head * DIM + column, column < DIM, 0.0).to(tl.float32)
            total += tl.maximum(tl.sum(keys * query, 1), 0.0)
        tl.store(scores + row * max_groups + group, total.to(tl.int32, bitcast=True) & 0x7FFFFFFF, group < count)


@triton.jit
def _count_above(scores: Pointer, count: TlTensor, threshold: TlTensor, RUN: tl.constexpr) -> TlTensor:
    counts = tl.zeros((RUN,), tl.int32)
    for first in range(0, count, RUN):
        group = first + tl.arange(0, RUN)
        counts += (tl.load(scores + group, group < count, -1) > threshold).to(tl.int32)
    return tl.sum(counts)


@triton.jit(do_not_specialize=["max_groups", "top_k"])
def _select(
    scores: Pointer,
    max_groups: int,
    positions: Pointer,
    groups: Pointer,
    sparse_positions: Pointer,
    top_k: int,
    RATIO: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Lists the best groups in order, and then the incomplete one. Of groups that tie, the earlier ones win."""
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + row)
    count = (position + 1) // RATIO
    scores, groups = scores + row * max_groups, groups + row * (top_k + 1)
    num_scored = tl.where(count > top_k, count, 0)
    threshold = tl.zeros((), tl.int32)  # the lowest score that is selected, found a bit at a time
    for bit in range(tl.where(count > top_k, 31, 0)):
        higher = threshold | (0x40000000 >> bit)
        threshold = tl.where(_count_above(scores, count, higher - 1, RUN) >= top_k, higher, threshold)
    ties_left = top_k - _count_above(scores, num_scored, threshold, RUN)
    num_listed = tl.zeros((), tl.int32)
    for first in range(0, count, RUN):
        group = first + tl.arange(0, RUN)
        score = tl.load(scores + group, group < num_scored, 0)
        ties = ((score == threshold) & (group < count)).to(tl.int32)
        chosen = ((score > threshold) | ((ties > 0) & (tl.cumsum(ties) <= ties_left))).to(tl.int32)
        tl.store(groups + num_listed + tl.cumsum(chosen) - 1, group, chosen > 0)
        num_listed += tl.sum(chosen)
        ties_left -= tl.sum(ties)
    tl.store(groups + num_listed, count)
    tl.store(sparse_positions + row, position - (count - num_listed) * RATIO)
