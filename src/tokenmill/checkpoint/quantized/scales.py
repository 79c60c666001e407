"""Finds which of a weight's scales belongs to each of its values."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from tokenmill.arithmetic import ceil_div
from tokenmill.checkpoint import dtypes
from tokenmill.checkpoint.quantized.parts import Array, Indices, LazyArray, WeightParts
from tokenmill.checkpoint.quantized.settings import TileShape
from tokenmill.checkpoint.tensors import Floats

EXPONENT_TYPES = ("u8", "f8_e8m0")
SCALE_TYPES = (*dtypes.FLOAT_TYPES, *EXPONENT_TYPES)


@dataclass(frozen=True)
class Grid:
    """Holds one scale for each tile of a matrix, or of a stack of matrices. The last tiles may be cut short."""

    values: LazyArray  # [matrix, tile of outputs, tile of inputs]
    outputs: int
    tile: TileShape

    def stored(self, rows: Indices) -> Array:
        matrix, row = np.divmod(rows, self.outputs)
        return self.values[matrix, row // self.tile[0]]

    def floats(self, rows: Indices) -> Floats:
        values = self.stored(rows)
        return (values.view(dtypes.numpy_type("f8_e8m0")) if values.dtype == np.uint8 else values).astype("f4")

    def columns(self, inputs: int, step: int = 1) -> Indices:
        """Returns the index of the tile that holds every `step`th input."""
        return np.arange(0, inputs, step) // self.tile[1]


def fit_grid(
    parts: WeightParts, suffix: str, values: LazyArray, shape: tuple[int, ...], tiles: Collection[TileShape]
) -> Grid:
    """Finds the tile that these scales belong to.

    The config must name it, since 192 rows in two tiles may be 128 and 64.
    """
    *stack, outputs, inputs = shape
    count = stack[0] if stack else 1
    declared = {(min(height, outputs), min(width, inputs)) for height, width in tiles}
    halves = {(outputs // 2, inputs)} if stack and outputs % 2 == 0 else set()  # the gate, and the up projection
    for candidates in (declared | {(outputs, inputs), (1, inputs)}, halves):
        sizes = {tile: (count, ceil_div(outputs, tile[0]), ceil_div(inputs, tile[1])) for tile in candidates}
        fitting = [tile for tile, size in sizes.items() if _squeezed(size) == _squeezed(values.shape)]
        if len(fitting) > 1:  # as with a row of three tiles and a column of three
            fitting = [tile for tile in fitting if sizes[tile][-2:] == values.shape[-2:]]
        if len(fitting) == 1:
            return Grid(values.reshape(sizes[fitting[0]]), outputs, fitting[0])
    parts.misshapen(suffix)


def read_grid(parts: WeightParts, suffix: str, shape: tuple[int, ...], tiles: Collection[TileShape]) -> Grid:
    return fit_grid(parts, suffix, parts.lazy(parts.tensor(suffix, SCALE_TYPES)), shape, tiles)


def scale_suffix(parts: WeightParts) -> str:
    """Returns the suffix of the scales.

    `_scale_inv` multiplies too, and ModelOpt writes `_weight_scale` for stacked experts.
    """
    return parts.first_of("_scale", "_scale_inv", "_weight_scale")


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    """Drops the dimensions of size 1, which some quantizers keep and others do not."""
    return [size for size in shape if size != 1]
