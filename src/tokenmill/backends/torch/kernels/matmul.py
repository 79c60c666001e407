"""Multiplies by a matrix in any weight format, for experts too, and looks up a matrix's rows.

A matrix with few outputs is split along its inputs, at places that only its shape decides. Each split is summed in
order, and the splits are added in order, by one program or by several. So neither the tile's shape nor the batch
changes any bit of a product.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.arithmetic import ceil_div
from tokenmill.backends.torch.kernels.common import Pointer, TlTensor, fill_pending, launch, narrow, padded

_SPLIT_UNIT = tl.constexpr(256)  # a multiple of every tile's inputs
_MIN_SPLIT_UNITS = 2
# On Hopper a narrower tile compiles to other instructions, which add a tile's inputs in another order.
_NARROW_TILE, _WIDE_TILE = 64, 128
_FEW_TILES, _ENOUGH_TILES = 128, 256  # a large GPU has about 128 processors
_ADD_SPLITS_TILE = 512


class Format(NamedTuple):
    """Describes floats, or unsigned codes whose groups have f16 scales. Two 4-bit codes share a byte, low first."""

    dtype: torch.dtype  # the type that the matmul runs in
    bits: int
    group: int = 0  # how many inputs share a scale, or 0 for floats
    has_minimum: bool = False  # a weight is scale * code + minimum, and not scale * (code - 2^(bits-1))
    is_fp4: bool = False  # a code is an E2M1 float, and a weight is twice that, times the scale


@dataclass(frozen=True)
class Matrix:
    """Holds a stack of one or more matrices of the same shape."""

    format: Format
    inputs: int
    elements: Tensor  # [matrix, output, input], or bytes of codes
    scales: Tensor | None  # [matrix, group, output]
    minimums: Tensor | None
    bias: Tensor | None  # [matrix, output]

    @property
    def outputs(self) -> int:
        return self.elements.shape[1]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.elements, self.scales, self.minimums) if part is not None)

    @cached_property
    def arguments(self) -> tuple[object, ...]:
        groups = 0 if self.scales is None else self.scales.shape[1]
        sizes = (self.outputs, self.inputs, self.elements.shape[2], groups)
        return (self.elements, self.scales, self.minimums, *sizes, *self.format[1:3], self.format.is_fp4)


class Hardware(NamedTuple):
    processors: int
    shared_bytes: int  # the shared memory that one program may use


class RowAssignment(NamedTuple):
    """Says which matrix of a stack each output row goes through. Row i of the output reads row i // per_row of x."""

    matrices: Tensor  # for each output row
    places: Tensor  # the output rows in tiles, each of one matrix, padded with -1
    tile_rows: int
    per_row: int = 1


class Tiling(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


def multiply(x: Tensor, matrix: Matrix, hardware: Hardware, assignment: RowAssignment | None = None) -> Tensor:
    """Returns the product in f32."""
    rows = len(x) * (assignment.per_row if assignment else 1)
    tile_rows = assignment.tile_rows if assignment else choose_tile_rows(rows, matrix)
    row_tiles = ceil_div(len(assignment.places) if assignment else rows, tile_rows)
    splits, units = choose_splits(matrix.outputs, matrix.inputs, is_stack=bool(assignment))
    would_idle = row_tiles * ceil_div(matrix.outputs, _NARROW_TILE) < 0.9 * hardware.processors
    parts, in_turn = (splits, 1) if would_idle else (1, splits)
    copies = min(row_tiles * parts, hardware.processors)
    tiling = choose_tiling(tile_rows, copies, matrix.outputs, in_turn, matrix.format, hardware)
    sums = x.new_empty((parts, rows, matrix.outputs), dtype=torch.float32)
    launch(
        _multiply,
        (row_tiles * ceil_div(matrix.outputs, tiling.outputs), parts),
        *(x, x.stride(0), matrix.bias if parts == 1 else None, sums, rows, row_tiles, units),
        *((assignment.matrices, assignment.places, assignment.per_row) if assignment else (None, None, 1)),
        *matrix.arguments,
        *(*tiling[:3], in_turn),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    if parts == 1:
        return sums[0]
    out = torch.empty_like(sums[0])
    grid = (rows, ceil_div(matrix.outputs, _ADD_SPLITS_TILE))
    launch(_add_splits, grid, sums, matrix.bias, out, rows, matrix.outputs, parts, _ADD_SPLITS_TILE)
    return out


@cache
def choose_splits(outputs: int, inputs: int, *, is_stack: bool) -> tuple[int, int]:
    """Returns how many splits a matrix has, and their length in units. A stack has work for many programs as it is."""
    tiles, all_units = ceil_div(outputs, _NARROW_TILE), ceil_div(inputs, _SPLIT_UNIT.value)
    wanted = ceil_div(_ENOUGH_TILES, tiles) if tiles < _FEW_TILES and not is_stack else 1
    units = max(ceil_div(all_units, wanted), _MIN_SPLIT_UNITS)
    return ceil_div(all_units, units), units


def choose_tile_rows(rows: int, matrix: Matrix) -> int:
    return min(padded(rows, 16), 32 if matrix.format.bits == 32 else 128)


@cache
def choose_tiling(rows: int, copies: int, outputs: int, in_turn: int, format: Format, hardware: Hardware) -> Tiling:
    """Returns a wide tile if that leaves no processor idle. A narrow one loads more inputs at a time.

    `copies` programs share each tile's outputs, and each of them sums `in_turn` splits.
    """
    if format.bits == 32:
        return Tiling(rows, 64, 32, 4, 2)
    width = _WIDE_TILE if copies * ceil_div(outputs, _WIDE_TILE) >= 0.9 * hardware.processors else _NARROW_TILE
    inputs = 64 if rows + width > 160 else 128 if rows + width > 80 else 256
    stage_bytes = inputs * (2 * rows + format.bits * width // 8)
    warps = 8 if in_turn > 1 and rows * width > 64 * 128 else 4  # the total of the splits needs registers too
    return Tiling(rows, width, inputs, warps, max(min(hardware.shared_bytes * 3 // 4 // stage_bytes, 4), 2))


def look_up(matrix: Matrix, indexes: Tensor, sampled: Tensor) -> Tensor:
    """Returns the matrix's rows in f32. An index of ~i stands for `sampled[i]`."""
    out = indexes.new_empty((len(indexes), matrix.inputs), dtype=torch.float32)
    rows, columns = 16, 128
    grid = (ceil_div(len(indexes), rows), ceil_div(matrix.inputs, columns))
    launch(_look_up, grid, indexes, sampled, out, len(indexes), *matrix.arguments, rows, columns)
    return out


@triton.jit
def _read(
    elements: Pointer,
    scales: Pointer,
    minimums: Pointer,
    output: TlTensor,
    first: int,
    outputs: int,
    stride: int,
    groups: int,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    IS_FP4: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> TlTensor:
    """Decodes the weights of some outputs from input `first` on, with zeros beyond the matrix."""
    PER_ELEMENT: tl.constexpr = 2 if BITS == 4 else 1
    column = (first // PER_ELEMENT + tl.arange(0, INPUTS // PER_ELEMENT))[None, :]
    exists = output[:, None] < outputs
    weights = tl.load(elements + output[:, None].to(tl.int64) * stride + column, exists & (column < stride), 0)
    if GROUP:
        codes = weights.to(tl.uint16)
        if BITS == 4:
            codes = tl.interleave(codes & 15, codes >> 4)
        # Both build an f16 from its bits, since converting an integer is several times slower.
        if IS_FP4:
            weights = ((codes & 8) << 12 | (codes & 7) << 9).to(tl.float16, bitcast=True) * 32768.0
        else:
            weights = (codes | 0x6400).to(tl.float16, bitcast=True)
            weights -= 1024.0 + (2 ** (BITS - 1) if minimums is None else 0)
        group = (first // GROUP + tl.arange(0, INPUTS // GROUP))[None, :]
        index, exists = group.to(tl.int64) * outputs + output[:, None], exists & (group < groups)
        scale = _spread(tl.load(scales + index, exists, 0.0), OUTPUTS, INPUTS, GROUP)
        if minimums is None:
            weights *= scale
        else:
            weights = tl.fma(weights, scale, _spread(tl.load(minimums + index, exists, 0.0), OUTPUTS, INPUTS, GROUP))
    return weights


@triton.jit
def _spread(by_group: TlTensor, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GROUP: tl.constexpr) -> TlTensor:
    return by_group[:, :, None].broadcast_to(OUTPUTS, INPUTS // GROUP, GROUP).reshape(OUTPUTS, INPUTS)


@triton.jit(do_not_specialize=["rows", "row_tiles", "units", "per_row"])
def _multiply(
    x: Pointer,
    x_stride: int,
    bias: Pointer,
    out: Pointer,
    rows: int,
    row_tiles: int,
    units: int,
    matrices: Pointer,
    places: Pointer,
    per_row: int,
    elements: Pointer,
    scales: Pointer,
    minimums: Pointer,
    outputs: int,
    inputs: int,
    stride: int,
    groups: int,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    IS_FP4: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    IN_TURN: tl.constexpr,
) -> None:
    # Programs that run together cover a band of 16 tiles of rows, which stays in L2 while the weights pass by.
    per_band = 16 * ((outputs + OUTPUTS - 1) // OUTPUTS)
    band, within = tl.program_id(0) // per_band * 16, tl.program_id(0) % per_band
    height = tl.minimum(row_tiles - band, 16)
    first_row = (band + within % height) * ROWS
    output = within // height * OUTPUTS + tl.arange(0, OUTPUTS)
    row = first_row + tl.arange(0, ROWS)
    source, matrix = row, 0
    if places is not None:
        first_pick = tl.load(places + first_row)
        if first_pick < 0:
            return
        matrix = tl.load(matrices + first_pick).to(tl.int64)
        row = tl.load(places + row)
        source = row // per_row
        elements += matrix * outputs * stride
        if scales is not None:
            scales += matrix * groups * outputs
        if minimums is not None:
            minimums += matrix * groups * outputs
    exists = ((row >= 0) & (row < rows))[None, :]

    total = tl.zeros((OUTPUTS, ROWS), tl.float32)
    x += source[None, :].to(tl.int64) * x_stride
    for turn in range(IN_TURN):
        start = (tl.program_id(1) + turn) * units * _SPLIT_UNIT
        sums = tl.zeros((OUTPUTS, ROWS), tl.float32)
        for first in range(start, tl.minimum(start + units * _SPLIT_UNIT, inputs), INPUTS):
            weights = _read(
                elements, scales, minimums, output, first, outputs, stride, groups, BITS, GROUP, IS_FP4, OUTPUTS, INPUTS
            )
            column = (first + tl.arange(0, INPUTS))[:, None]
            values = tl.load(x + column, exists & (column < inputs), 0.0)
            if values.dtype != weights.dtype:
                values = narrow(values.to(tl.float32), weights.dtype)
            # The weights are the left operand, which tensor cores take straight from the registers that decoded them.
            sums = tl.dot(weights, values, sums, input_precision="ieee")
        total += sums
    if bias is not None:
        total += tl.load(bias + matrix * outputs + output, output < outputs, 0.0)[:, None]
    out += (tl.program_id(1).to(tl.int64) * rows + row[None, :]) * outputs
    tl.store(out + output[:, None], total, exists & (output[:, None] < outputs))


@triton.jit(do_not_specialize=["rows"])
def _add_splits(
    sums: Pointer, bias: Pointer, out: Pointer, rows: int, outputs: int, SPLITS: tl.constexpr, OUTPUTS: tl.constexpr
) -> None:
    row, output = tl.program_id(0).to(tl.int64), tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    total = tl.zeros((OUTPUTS,), tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(sums + (split * rows + row) * outputs + output, output < outputs, 0.0)
    if bias is not None:
        total += tl.load(bias + output, output < outputs, 0.0)
    tl.store(out + row * outputs + output, total, output < outputs)


@triton.jit(do_not_specialize=["rows"])
def _look_up(
    indexes: Pointer,
    sampled: Pointer,
    out: Pointer,
    rows: int,
    elements: Pointer,
    scales: Pointer,
    minimums: Pointer,
    outputs: int,
    inputs: int,
    stride: int,
    groups: int,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    IS_FP4: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    row, first = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * INPUTS
    index = fill_pending(tl.load(indexes + row, row < rows, 0), sampled)
    weights = _read(
        elements, scales, minimums, index, first, outputs, stride, groups, BITS, GROUP, IS_FP4, ROWS, INPUTS
    )
    column = (first + tl.arange(0, INPUTS))[None, :]
    inside = (row[:, None] < rows) & (column < inputs)
    tl.store(out + row[:, None].to(tl.int64) * inputs + column, weights.to(tl.float32), inside)
