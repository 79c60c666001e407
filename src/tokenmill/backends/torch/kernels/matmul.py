"""Multiplies by a matrix in any weight format, for experts too, and looks up a matrix's rows.

One program sums each output along its inputs in order, so neither the tile's shape nor the batch changes any bit of
it.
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
    out = x.new_empty((rows, matrix.outputs), dtype=torch.float32)
    tile_rows = assignment.tile_rows if assignment else choose_tile_rows(rows, matrix)
    row_tiles = ceil_div(len(assignment.places) if assignment else rows, tile_rows)
    tiling = choose_tiling(tile_rows, min(row_tiles, hardware.processors), matrix.outputs, matrix.format, hardware)
    launch(
        _multiply,
        (row_tiles * ceil_div(matrix.outputs, tiling.outputs),),
        *(x, x.stride(0), matrix.bias, out, rows, row_tiles),
        *((assignment.matrices, assignment.places, assignment.per_row) if assignment else (None, None, 1)),
        *matrix.arguments,
        *tiling[:3],
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return out


def choose_tile_rows(rows: int, matrix: Matrix) -> int:
    return min(padded(rows, 16), 32 if matrix.format.bits == 32 else 128)


@cache
def choose_tiling(rows: int, row_tiles: int, outputs: int, format: Format, hardware: Hardware) -> Tiling:
    """Returns the widest tile that leaves no processor idle. A narrower one loads more inputs at a time."""
    if format.bits == 32:
        return Tiling(rows, 64, 32, 4, 2)
    fitting = (width for width in (128, 64) if row_tiles * ceil_div(outputs, width) >= 0.9 * hardware.processors)
    width = next(fitting, 32)
    inputs = 64 if rows + width > 160 else 128 if rows + width > 80 else 256
    stage_bytes = inputs * (2 * rows + format.bits * width // 8)
    return Tiling(rows, width, inputs, 4, max(min(hardware.shared_bytes * 3 // 4 // stage_bytes, 4), 2))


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


@triton.jit(do_not_specialize=["rows", "row_tiles", "per_row"])
def _multiply(
    x: Pointer,
    x_stride: int,
    bias: Pointer,
    out: Pointer,
    rows: int,
    row_tiles: int,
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

    # The weights are the left operand, which tensor cores take straight from the registers that decoded them.
    sums = tl.zeros((OUTPUTS, ROWS), tl.float32)
    x += source[None, :].to(tl.int64) * x_stride
    for first in range(0, inputs, INPUTS):
        weights = _read(
            elements, scales, minimums, output, first, outputs, stride, groups, BITS, GROUP, IS_FP4, OUTPUTS, INPUTS
        )
        column = (first + tl.arange(0, INPUTS))[:, None]
        values = tl.load(x + column, exists & (column < inputs), 0.0)
        if values.dtype != weights.dtype:
            values = narrow(values.to(tl.float32), weights.dtype)
        sums = tl.dot(weights, values, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + matrix * outputs + output, output < outputs, 0.0)[:, None]
    tl.store(out + row[None, :].to(tl.int64) * outputs + output[:, None], sums, exists & (output[:, None] < outputs))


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
