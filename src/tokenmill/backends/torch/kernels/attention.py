"""Computes paged attention, for prefill and for decoding.

A context is cut at fixed positions into partitions of 256, 320, 384... keys, so that their number and their length
both grow as its square root. Each partition has a separate softmax, and they are merged in order. The partitions of
a short span are divided among several programs ("lanes") and those of a long span are not. Both ways give the same
bits.
"""

import math
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.arithmetic import ceil_div
from tokenmill.backends.torch.kernels.common import (
    BLOCK_TOKENS,
    Pointer,
    TlTensor,
    launch,
    narrow_or_nan,
    padded,
    soft_cap,
)
from tokenmill.backends.torch.kernels.heads import KvLayer
from tokenmill.backends.torch.kernels.matmul import Hardware
from tokenmill.backends.torch.step import Selection, Spans, Step

_LOG2_E = tl.constexpr(math.log2(math.e))
_NO_PEAK = tl.constexpr(-1e30)  # finite, so that a row which has seen no key yet makes no NaN
_MERGED_ROWS = 8
_MIN_LANES = 4  # even in a large batch, or one long context would hold up all the others


def attend(
    queries: Tensor,
    cache: KvLayer,
    scoring: tuple[float, float, Tensor | None],
    step: Step,
    groups: list[Spans],
    hardware: Hardware,
    dtype: torch.dtype,
    selection: Selection | None = None,
) -> Tensor:
    """Returns the attention's output. `scoring` holds the scale, the soft cap or 0, and the sinks."""
    shape, (scale, cap, sinks) = cache.shape, scoring
    heads, value_dim = queries.shape[1] // shape.head_dim, shape.latent_dim or shape.head_dim
    out = queries.new_empty((len(queries), heads * value_dim), dtype=dtype)
    sizes = {"HEADS": shape.heads, "GROUP": heads // shape.heads, "DIM": value_dim, "COLUMNS": padded(value_dim, 16)}
    tile = choose_tile(value_dim, cache.elements.dtype, hardware)
    selected, group_size = selection[:2] if selection else (None, 0)
    num_selected = 0 if selected is None else selected.shape[1]
    max_keys = num_selected * group_size or step.longest_context
    partitions = (math.isqrt(max_keys // 8 + 49) - 7) // 2 + 1  # this inverts `_start_of`
    window = shape.window or 2**30
    ahead = window - 1 if shape.max_ahead is None else shape.max_ahead
    for spans in groups:
        blocks, lanes = ceil_div(spans.longest * sizes["GROUP"], tile["ROWS"]), 1
        partials = totals = None
        if spans.split_rows:
            programs = len(spans.records) * blocks * shape.heads
            lanes = min(max(2 * hardware.processors // programs, _MIN_LANES), partitions)
            partials = out.new_empty((spans.split_rows, heads, partitions, value_dim), dtype=torch.float32)
            totals = partials.new_empty((spans.split_rows, heads, partitions, 2))
        common = (spans.records, window, ahead, sinks, out, partials, totals, partitions)
        launch(
            _attend,
            (len(spans.records) * blocks * lanes, shape.heads),
            *(*common, blocks, lanes, queries, queries.stride(0), scale, cap),
            *(*cache.arguments, step.tables, step.num_tables, selected, num_selected),
            GROUP_SIZE=group_size,
            CAPPED=bool(cap),
            IS_LATENT=bool(shape.latent_dim),
            REST=shape.head_dim - value_dim,
            REST_COLUMNS=padded(shape.head_dim - value_dim, 16),
            **sizes,
            **tile,
        )
        if spans.split_rows:
            blocks = ceil_div(spans.longest * sizes["GROUP"], _MERGED_ROWS)
            grid = (len(spans.records) * blocks, shape.heads)
            launch(_merge_partitions, grid, *common, blocks, **sizes, ROWS=_MERGED_ROWS)
    return out


@cache
def choose_tile(value_dim: int, dtype: torch.dtype, hardware: Hardware) -> dict[str, int]:
    """Returns a tile that is the same for every step, since it decides the order of a softmax's sums."""
    columns = padded(value_dim, 16)
    if dtype == torch.float32:
        return {"ROWS": 16, "KEYS": 16 if columns > 64 else 32, "num_warps": 4, "num_stages": 1}
    keys = 64 if columns <= 128 else 32 if columns == 256 else 16
    stages = 3 if hardware.shared_bytes > 2**17 else 2
    return {"ROWS": 64 if columns <= 128 else 16, "KEYS": keys, "num_warps": 4, "num_stages": stages}


@triton.jit
def _partition_of(key: TlTensor) -> TlTensor:
    return ((tl.sqrt((key // 64 * 8 + 53).to(tl.float32)) - 7) / 2).to(tl.int32)


@triton.jit
def _start_of(part: TlTensor) -> TlTensor:
    return part * (part + 7) * 32


@triton.jit
def _locate(
    span: Pointer,
    block: TlTensor,
    window: int,
    ahead: int,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[TlTensor, ...]:
    """Finds a block's rows, one for each token and query head of one KV head, and the range of keys that they see."""
    count, first_position = tl.load(span + 1), tl.load(span + 2)
    row = block * ROWS + tl.arange(0, ROWS)
    token, head = row // GROUP, tl.program_id(1) * GROUP + row % GROUP
    first = tl.maximum(first_position + block * ROWS // GROUP - window + 1, 0)
    end = first_position + tl.minimum((block * ROWS + ROWS - 1) // GROUP + 1, count)
    end = tl.maximum(end, tl.minimum(tl.load(span + 4), end + ahead))
    end = tl.where(block * ROWS < count * GROUP, end, 0)
    partial = (tl.load(span + 5) + token).to(tl.int64) * (HEADS * GROUP) + head
    return (tl.load(span) + token).to(tl.int64), head, partial, token < count, first_position + token, first, end


@triton.jit
def _merge(
    peak: TlTensor, total: TlTensor, sums: TlTensor, new_peak: TlTensor, new_total: TlTensor, new_sums: TlTensor
) -> tuple[TlTensor, ...]:
    higher = tl.maximum(peak, new_peak)
    old_factor, new_factor = tl.exp2(peak - higher), tl.exp2(new_peak - higher)
    total = total * old_factor + new_total * new_factor
    return higher, total, sums * old_factor[:, None] + new_sums * new_factor[:, None]


@triton.jit
def _store_result(
    out: Pointer, sinks: Pointer, head: TlTensor, peak: TlTensor, total: TlTensor, sums: TlTensor, inside: TlTensor
) -> None:
    if sinks is not None:
        total += tl.exp2(tl.minimum(tl.load(sinks + head) * _LOG2_E - peak, 100.0))
    tl.store(out, narrow_or_nan(sums * (1 / tl.maximum(total, 1e-30))[:, None], out.dtype.element_ty), inside)


@triton.jit
def _read(elements: Pointer, factors: Pointer, column: TlTensor, is_read: TlTensor, WIDTH: tl.constexpr) -> TlTensor:
    vectors = tl.load(elements[:, None] + column, is_read[:, None] & (column < WIDTH), 0)
    if factors is not None:
        scale, low = tl.load(factors, is_read, 0.0)[:, None], tl.load(factors + 1, is_read, 0.0)[:, None]
        vectors = narrow_or_nan(tl.fma(vectors.to(tl.float32), scale, low), tl.float16)
    return vectors


@triton.jit(
    do_not_specialize=["window", "ahead", "partitions", "blocks", "lanes", "table", "num_tables", "num_selected"]
)
def _attend(
    spans: Pointer,
    window: int,
    ahead: int,
    sinks: Pointer,
    out: Pointer,
    partials: Pointer,
    totals: Pointer,
    partitions: int,
    blocks: int,
    lanes: int,
    queries: Pointer,
    query_stride: int,
    scale: float,
    cap: float,
    elements: Pointer,
    block_stride: TlTensor,
    factors: Pointer,
    factor_stride: TlTensor,
    table: int,
    tables: Pointer,
    num_tables: int,
    selected: Pointer,
    num_selected: int,
    GROUP_SIZE: tl.constexpr,
    CAPPED: tl.constexpr,
    IS_LATENT: tl.constexpr,
    REST: tl.constexpr,  # the dimensions that a key has beyond a value's
    REST_COLUMNS: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    lane, block = tl.program_id(0) % lanes, blocks - 1 - tl.program_id(0) // lanes % blocks  # the longest go first
    span = spans + tl.program_id(0) // lanes // blocks * 6
    row, head, partial, exists, position, first, end = _locate(span, block, window, ahead, HEADS, GROUP, ROWS)
    if tl.maximum(first, _start_of(_partition_of(first) + lane)) >= end:
        return
    DTYPE: tl.constexpr = tl.float32 if elements.dtype.element_ty == tl.float32 else tl.float16
    column, rest_column = tl.arange(0, COLUMNS)[None, :], tl.arange(0, REST_COLUMNS)[None, :]
    inside = exists[:, None] & (column < DIM)
    queries += (row * query_stride + head * (DIM + REST))[:, None]
    query = narrow_or_nan(tl.load(queries + column, inside, 0.0).to(tl.float32), DTYPE)
    if REST:
        rest = tl.load(queries + DIM + rest_column, exists[:, None] & (rest_column < REST), 0.0)
        rest = narrow_or_nan(rest.to(tl.float32), DTYPE)
    tables += tl.load(span + 3) + table
    last = tl.maximum(position, tl.minimum(tl.load(span + 4) - 1, position + ahead))
    num_visible = (last - position + window).to(tl.uint32)

    merged_peak, merged_total = tl.full((ROWS,), _NO_PEAK, tl.float32), tl.zeros((ROWS,), tl.float32)
    merged = tl.zeros((ROWS, COLUMNS), tl.float32)
    for part in range(_partition_of(first) + lane, _partition_of(end - 1) + 1, lanes):
        peak, total = tl.full((ROWS,), _NO_PEAK, tl.float32), tl.zeros((ROWS,), tl.float32)
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        first_key = tl.maximum(_start_of(part), first // KEYS * KEYS)
        for start in range(first_key, tl.minimum(_start_of(part + 1), end), KEYS):
            key = start + tl.arange(0, KEYS)
            is_read = (key >= first) & (key < end)
            token = key
            if selected is not None:
                group = tl.load(selected + tl.load(span).to(tl.int64) * num_selected + key // GROUP_SIZE, is_read, 0)
                token = group * GROUP_SIZE + key % GROUP_SIZE
            page = tl.maximum(tl.load(tables + token // BLOCK_TOKENS * num_tables, is_read, 0), 0).to(tl.int64)
            vector = tl.program_id(1) * BLOCK_TOKENS + token % BLOCK_TOKENS
            vectors = elements + page * block_stride + vector * (DIM + REST)
            vector_factors = None if factors is None else factors + page * factor_stride + vector * 2
            keys = _read(vectors, vector_factors, column, is_read, DIM)
            scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
            if REST:
                rest_keys = _read(vectors + DIM, vector_factors, rest_column, is_read, REST)
                scores = tl.dot(rest, tl.trans(rest_keys), scores, input_precision="ieee")
            scores = soft_cap(scores * scale, cap) * _LOG2_E if CAPPED else scores * (scale * _LOG2_E)
            distance = last[:, None] - key[None, :]
            scores = tl.where(distance.to(tl.uint32) < num_visible[:, None], scores, -float("inf"))

            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
            peak, total = higher, total * decay + tl.sum(weights, 1)
            if IS_LATENT:
                values = keys
            else:
                vector_factors = None if factors is None else vector_factors + HEADS * BLOCK_TOKENS * 2
                values = _read(vectors + HEADS * BLOCK_TOKENS * DIM, vector_factors, column, is_read, DIM)
            sums = tl.dot(weights.to(DTYPE), values, sums * decay[:, None], input_precision="ieee")
        if partials is None:
            merged_peak, merged_total, merged = _merge(merged_peak, merged_total, merged, peak, total, sums)
        else:
            slot = partial * partitions + part
            tl.store(partials + slot[:, None] * DIM + column, sums, inside)
            tl.store(totals + slot * 2, peak, exists)
            tl.store(totals + slot * 2 + 1, total, exists)
    if partials is None:
        out += (row * (HEADS * GROUP) + head)[:, None] * DIM + column
        _store_result(out, sinks, head, merged_peak, merged_total, merged, inside)


@triton.jit(do_not_specialize=["window", "ahead", "partitions", "blocks"])
def _merge_partitions(
    spans: Pointer,
    window: int,
    ahead: int,
    sinks: Pointer,
    out: Pointer,
    partials: Pointer,
    totals: Pointer,
    partitions: int,
    blocks: int,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    span, block = spans + tl.program_id(0) // blocks * 6, tl.program_id(0) % blocks
    row, head, partial, exists, _, first, end = _locate(span, block, window, ahead, HEADS, GROUP, ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    inside = exists[:, None] & (column < DIM)
    peak, total = tl.full((ROWS,), _NO_PEAK, tl.float32), tl.zeros((ROWS,), tl.float32)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for part in tl.range(_partition_of(first), tl.where(end > 0, _partition_of(end - 1) + 1, 0), num_stages=4):
        slot = partial * partitions + part
        part_peak, part_total = tl.load(totals + slot * 2, exists, 0.0), tl.load(totals + slot * 2 + 1, exists, 0.0)
        part_sums = tl.load(partials + slot[:, None] * DIM + column, inside, 0.0)
        peak, total, sums = _merge(peak, total, sums, part_peak, part_total, part_sums)
    _store_result(out + (row * (HEADS * GROUP) + head)[:, None] * DIM + column, sinks, head, peak, total, sums, inside)
