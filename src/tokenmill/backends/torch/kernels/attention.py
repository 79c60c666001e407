"""Paged attention, for prompts and for decoding.

A context is cut at fixed positions into pieces of 256, 320, 384... keys, so that their number and their length both
grow as its square root. Each piece has a softmax of its own, and they are merged in order. A short span's pieces are
shared among programs and a long one's are not, and both ways give the same bits.
"""

import math
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.torch.kernels.common import (
    BLOCK_TOKENS,
    Pointer,
    Tile,
    ceil_div,
    launch,
    narrow_or_nan,
    padded,
    soft_cap,
)
from tokenmill.backends.torch.kernels.heads import KvLayer
from tokenmill.backends.torch.kernels.matmul import Hardware
from tokenmill.backends.torch.step import Spans, Step

_LOG2_E = tl.constexpr(math.log2(math.e))
_NO_PEAK = tl.constexpr(-1e30)  # finite, so that a row which has seen no key yet makes no NaN
_MERGED_ROWS = 8
_LEAST_LANES = 4  # even in a large batch, or one long context would hold up all the others


def attend(
    queries: Tensor,
    cache: KvLayer,
    scoring: tuple[float, float, Tensor | None],
    step: Step,
    groups: list[Spans],
    hardware: Hardware,
    dtype: torch.dtype,
) -> Tensor:
    """`scoring` is the scale, the cap or 0, and the sinks."""
    shape, (scale, cap, sinks) = cache.shape, scoring
    heads, value_dim = queries.shape[1] // shape.head_dim, shape.latent_dim or shape.head_dim
    out = queries.new_empty((len(queries), heads * value_dim), dtype=dtype)
    sizes = {"HEADS": shape.heads, "GROUP": heads // shape.heads, "DIM": value_dim, "COLUMNS": padded(value_dim, 16)}
    tile = choose_tile(shape.head_dim, value_dim, cache.elements.dtype, hardware)
    pieces = (math.isqrt(step.longest_context // 8 + 49) - 7) // 2 + 1
    window = shape.window or 2**30
    for spans in groups:
        blocks, lanes = ceil_div(spans.longest * sizes["GROUP"], tile["ROWS"]), 1
        partials = totals = None
        if spans.split_rows:
            programs = len(spans.records) * blocks * shape.heads
            lanes = min(max(2 * hardware.processors // programs, _LEAST_LANES), pieces)
            partials = out.new_empty((spans.split_rows, heads, pieces, value_dim), dtype=torch.float32)
            totals = partials.new_empty((spans.split_rows, heads, pieces, 2))
        common = (spans.records, window, sinks, out, partials, totals, pieces)
        launch(
            _attend,
            (len(spans.records) * blocks * lanes, shape.heads),
            *(*common, blocks, lanes, queries, queries.stride(0), scale, cap),
            *(*cache.arguments, step.tables, step.num_tables),
            CAPPED=bool(cap),
            IS_LATENT=bool(shape.latent_dim),
            REST=shape.head_dim - value_dim,
            REST_COLUMNS=padded(shape.head_dim - value_dim, 16),
            **sizes,
            **tile,
        )
        if spans.split_rows:
            blocks = ceil_div(spans.longest * sizes["GROUP"], _MERGED_ROWS)
            launch(_gather, (len(spans.records) * blocks, shape.heads), *common, blocks, **sizes, ROWS=_MERGED_ROWS)
    return out


@cache
def choose_tile(head_dim: int, value_dim: int, dtype: torch.dtype, hardware: Hardware) -> dict[str, int]:
    """The same for every step, since it decides the order of a softmax's sums."""
    columns = padded(value_dim, 16)
    if dtype == torch.float32:
        return {"ROWS": 16, "KEYS": 16 if columns > 64 else 32, "num_warps": 4, "num_stages": 1}
    keys = 64 if columns <= 128 else 32 if columns == 256 else 16
    stages = 3 if hardware.shared_bytes > 2**17 else 2
    return {"ROWS": 64 if columns <= 128 else 16, "KEYS": keys, "num_warps": 4, "num_stages": stages}


@triton.jit
def _piece_of(key: Tile) -> Tile:
    return ((tl.sqrt((key // 64 * 8 + 53).to(tl.float32)) - 7) / 2).to(tl.int32)


@triton.jit
def _start_of(piece: Tile) -> Tile:
    return piece * (piece + 7) * 32


@triton.jit
def _locate(
    span: Pointer, block: Tile, window: int, HEADS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tuple[Tile, ...]:
    """A block's rows are a span's tokens, each with the query heads of one key head. They see `first` to `end`."""
    count, first_position = tl.load(span + 1), tl.load(span + 2)
    row = block * ROWS + tl.arange(0, ROWS)
    token, head = row // GROUP, tl.program_id(1) * GROUP + row % GROUP
    first = tl.maximum(first_position + block * ROWS // GROUP - window + 1, 0)
    end = first_position + tl.minimum((block * ROWS + ROWS - 1) // GROUP + 1, count)
    end = tl.where(block * ROWS < count * GROUP, tl.maximum(end, tl.load(span + 4)), 0)
    partial = (tl.load(span + 5) + token).to(tl.int64) * (HEADS * GROUP) + head
    return (tl.load(span) + token).to(tl.int64), head, partial, token < count, first_position + token, first, end


@triton.jit
def _merge(peak: Tile, total: Tile, sums: Tile, own_peak: Tile, own_total: Tile, own_sums: Tile) -> tuple[Tile, ...]:
    higher = tl.maximum(peak, own_peak)
    before, own = tl.exp2(peak - higher), tl.exp2(own_peak - higher)
    return higher, total * before + own_total * own, sums * before[:, None] + own_sums * own[:, None]


@triton.jit
def _store_result(out: Pointer, sinks: Pointer, head: Tile, peak: Tile, total: Tile, sums: Tile, inside: Tile) -> None:
    if sinks is not None:
        total += tl.exp2(tl.minimum(tl.load(sinks + head) * _LOG2_E - peak, 100.0))
    tl.store(out, narrow_or_nan(sums * (1 / tl.maximum(total, 1e-30))[:, None], out.dtype.element_ty), inside)


@triton.jit
def _read(elements: Pointer, factors: Pointer, column: Tile, is_read: Tile, WIDTH: tl.constexpr) -> Tile:
    vectors = tl.load(elements[:, None] + column, is_read[:, None] & (column < WIDTH), 0)
    if factors is not None:
        scale, low = tl.load(factors, is_read, 0.0)[:, None], tl.load(factors + 1, is_read, 0.0)[:, None]
        vectors = narrow_or_nan(tl.fma(vectors.to(tl.float32), scale, low), tl.float16)
    return vectors


@triton.jit(do_not_specialize=["window", "pieces", "blocks", "lanes", "table", "num_tables"])
def _attend(
    spans: Pointer,
    window: int,
    sinks: Pointer,
    out: Pointer,
    partials: Pointer,
    totals: Pointer,
    pieces: int,
    blocks: int,
    lanes: int,
    queries: Pointer,
    query_stride: int,
    scale: float,
    cap: float,
    elements: Pointer,
    block_stride: Tile,
    factors: Pointer,
    factor_stride: Tile,
    table: int,
    tables: Pointer,
    num_tables: int,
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
    row, head, partial, exists, position, first, end = _locate(span, block, window, HEADS, GROUP, ROWS)
    if tl.maximum(first, _start_of(_piece_of(first) + lane)) >= end:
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
    last = tl.maximum(position, tl.load(span + 4) - 1)
    reach = (last - position + window).to(tl.uint32)

    merged_peak, merged_total = tl.full((ROWS,), _NO_PEAK, tl.float32), tl.zeros((ROWS,), tl.float32)
    merged = tl.zeros((ROWS, COLUMNS), tl.float32)
    for piece in range(_piece_of(first) + lane, _piece_of(end - 1) + 1, lanes):
        peak, total = tl.full((ROWS,), _NO_PEAK, tl.float32), tl.zeros((ROWS,), tl.float32)
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(
            tl.maximum(_start_of(piece), first // KEYS * KEYS), tl.minimum(_start_of(piece + 1), end), KEYS
        ):
            key = start + tl.arange(0, KEYS)
            is_read = (key >= first) & (key < end)
            page = tl.maximum(tl.load(tables + key // BLOCK_TOKENS * num_tables, is_read, 0), 0).to(tl.int64)
            vector = tl.program_id(1) * BLOCK_TOKENS + key % BLOCK_TOKENS
            own = elements + page * block_stride + vector * (DIM + REST)
            own_factors = None if factors is None else factors + page * factor_stride + vector * 2
            keys = _read(own, own_factors, column, is_read, DIM)
            scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
            if REST:
                rest_keys = _read(own + DIM, own_factors, rest_column, is_read, REST)
                scores = tl.dot(rest, tl.trans(rest_keys), scores, input_precision="ieee")
            scores = soft_cap(scores * scale, cap) * _LOG2_E if CAPPED else scores * (scale * _LOG2_E)
            distance = last[:, None] - key[None, :]
            scores = tl.where(distance.to(tl.uint32) < reach[:, None], scores, -float("inf"))

            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, fading = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
            peak, total = higher, total * fading + tl.sum(weights, 1)
            if IS_LATENT:
                values = keys
            else:
                own_factors = None if factors is None else own_factors + HEADS * BLOCK_TOKENS * 2
                values = _read(own + HEADS * BLOCK_TOKENS * DIM, own_factors, column, is_read, DIM)
            sums = tl.dot(weights.to(DTYPE), values, sums * fading[:, None], input_precision="ieee")
        if partials is None:
            merged_peak, merged_total, merged = _merge(merged_peak, merged_total, merged, peak, total, sums)
        else:
            place = partial * pieces + piece
            tl.store(partials + place[:, None] * DIM + column, sums, inside)
            tl.store(totals + place * 2, peak, exists)
            tl.store(totals + place * 2 + 1, total, exists)
    if partials is None:
        out += (row * (HEADS * GROUP) + head)[:, None] * DIM + column
        _store_result(out, sinks, head, merged_peak, merged_total, merged, inside)


@triton.jit(do_not_specialize=["window", "pieces", "blocks"])
def _gather(
    spans: Pointer,
    window: int,
    sinks: Pointer,
    out: Pointer,
    partials: Pointer,
    totals: Pointer,
    pieces: int,
    blocks: int,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    span, block = spans + tl.program_id(0) // blocks * 6, tl.program_id(0) % blocks
    row, head, partial, exists, _, first, end = _locate(span, block, window, HEADS, GROUP, ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    inside = exists[:, None] & (column < DIM)
    peak, total = tl.full((ROWS,), _NO_PEAK, tl.float32), tl.zeros((ROWS,), tl.float32)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for piece in tl.range(_piece_of(first), tl.where(end > 0, _piece_of(end - 1) + 1, 0), num_stages=4):
        place = partial * pieces + piece
        own_peak, own_total = tl.load(totals + place * 2, exists, 0.0), tl.load(totals + place * 2 + 1, exists, 0.0)
        own_sums = tl.load(partials + place[:, None] * DIM + column, inside, 0.0)
        peak, total, sums = _merge(peak, total, sums, own_peak, own_total, own_sums)
    _store_result(out + (row * (HEADS * GROUP) + head)[:, None] * DIM + column, sinks, head, peak, total, sums, inside)
