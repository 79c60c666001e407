"""Applies the norm and RoPE to queries and keys in one pass, and writes keys and values to the cache."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.arithmetic import ceil_div
from tokenmill.backends.ops import PagedKv
from tokenmill.backends.torch.kernels.common import BLOCK_TOKENS, Pointer, TlTensor, launch, narrow_or_nan, row_tile
from tokenmill.backends.torch.kernels.rowwise import NormWeights
from tokenmill.backends.torch.step import Step


@dataclass(frozen=True)
class KvLayer:
    """Holds one layer's part of every block. Its vectors are [keys or values, head, token]; MLA has only keys."""

    shape: PagedKv
    elements: Tensor  # [block, vector, dimension]
    factors: Tensor | None  # in u8: [block, vector, a scale and a minimum]
    table: int

    @property
    def arguments(self) -> tuple[object, ...]:
        factor_stride = 0 if self.factors is None else self.factors.stride(0)
        return (self.elements, self.elements.stride(0), self.factors, factor_stride, self.table)


class Heads(NamedTuple):
    """Holds a tensor, with the norm and the rotation that are still to be applied to each of its heads."""

    x: Tensor
    dim: int
    norm: NormWeights | None = None  # RMS, without a bias
    angles: Tensor | None = None


def finish(heads: Heads) -> Tensor:
    out = heads.x.new_empty(heads.x.shape, dtype=torch.float32)
    _launch(heads, out, None, 0, *(None, 0, None, 0, 0), *(None, None, None, 0))
    return out


def store(keys: Heads, values: Tensor | None, cache: KvLayer, step: Step) -> None:
    addressing = (step.positions, step.table_starts, step.tables, step.num_tables)
    _launch(keys, None, values, 0 if values is None else values.stride(0), *cache.arguments, *addressing)


def _launch(heads: Heads, *destination: object) -> None:
    x, dim, norm, angles = heads
    count, tile = x.numel() // dim, row_tile(dim)
    weight, epsilon = (norm.weight, norm.epsilon) if norm else (None, 0.0)
    launch(
        _finish,
        (ceil_div(count, tile["ROWS"]),),
        *(x, x.stride(0), weight, epsilon, angles, count, *destination),
        HEADS=x.shape[1] // dim,
        DIM=dim,
        NORMALIZES=norm is not None,
        PAIRS=0 if angles is None else angles.shape[1] // 2,
        **tile,
    )


@triton.jit
def _write(
    values: TlTensor, elements: Pointer, factors: Pointer, column: TlTensor, is_kept: TlTensor, DIM: tl.constexpr
) -> None:
    if factors is None:
        stored = narrow_or_nan(values, elements.dtype.element_ty)
    else:
        low = tl.min(tl.where(column < DIM, values, float("inf")), 1)[:, None]
        extent = tl.max(tl.where(column < DIM, values, -float("inf")), 1)[:, None] - low
        extent += tl.sum(values * 0.0, 1)[:, None]  # a NaN must not turn into a plausible byte
        stored = ((values - low) * (255 / tl.maximum(extent, 1e-30)) + 0.5).to(tl.int32).to(tl.uint8)
        tl.store(factors, extent / 255, is_kept)
        tl.store(factors + 1, low, is_kept)
    tl.store(elements + column, stored, is_kept & (column < DIM))


@triton.jit(do_not_specialize=["count", "table", "num_tables"])
def _finish(
    x: Pointer,
    x_stride: int,
    weight: Pointer,
    epsilon: float,
    angles: Pointer,
    count: int,
    out: Pointer,
    values: Pointer,
    values_stride: int,
    elements: Pointer,
    block_stride: TlTensor,
    factors: Pointer,
    factor_stride: TlTensor,
    table: int,
    positions: Pointer,
    table_starts: Pointer,
    tables: Pointer,
    num_tables: int,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    NORMALIZES: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    index = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    row, head, column = index // HEADS, index % HEADS, tl.arange(0, COLUMNS)[None, :]
    inside = (index < count) & (column < DIM)
    x += row * x_stride + head * DIM
    result = tl.load(x + column, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(result * result, 1)[:, None] / DIM + epsilon) if NORMALIZES else 1.0
    result *= scale
    if weight is not None:
        result *= tl.load(weight + column, column < DIM, 0.0)
    if angles is not None:
        rotates = inside & (column < 2 * PAIRS)
        partner = (column + PAIRS) % (2 * PAIRS)
        other = tl.load(x + partner, rotates, 0.0).to(tl.float32) * scale
        if weight is not None:
            other *= tl.load(weight + partner)
        angles += row * (2 * PAIRS) + column % PAIRS
        sine = tl.load(angles + PAIRS, rotates, 0.0)
        result = result * tl.load(angles, rotates, 1.0) + other * tl.where(column < PAIRS, -sine, sine)

    if out is not None:
        tl.store(out + index * DIM + column, result, inside)
    else:
        position = tl.load(positions + row, index < count, -1)
        is_kept = position >= 0
        entry = tl.load(table_starts + row, index < count, 0) + position // BLOCK_TOKENS * num_tables + table
        block = tl.load(tables + entry, is_kept, -1).to(tl.int64)
        is_kept = block >= 0
        vector = head * BLOCK_TOKENS + position % BLOCK_TOKENS
        elements += block * block_stride + vector * DIM
        if factors is not None:
            factors += block * factor_stride + vector * 2
        _write(result, elements, factors, column, is_kept, DIM)
        if values is not None:
            result = tl.load(values + row * values_stride + head * DIM + column, inside, 0.0).to(tl.float32)
            if factors is not None:
                factors += HEADS * BLOCK_TOKENS * 2
            _write(result, elements + HEADS * BLOCK_TOKENS * DIM, factors, column, is_kept, DIM)
