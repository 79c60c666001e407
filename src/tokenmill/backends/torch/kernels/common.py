"""What the kernels share."""

from typing import Any, TypeAlias

import triton
import triton.language as tl

Pointer: TypeAlias = tl.tensor  # a kernel may be given None for it, and is then compiled without that part
Tile: TypeAlias = tl.tensor

BLOCK_TOKENS = tl.constexpr(16)
_TILE_ELEMENTS = 2048


def launch(kernel: triton.KernelInterface, grid: tuple[int, ...], *arguments: object, **constants: Any) -> None:
    # A multiply-add is fused only where the source says so, or a result could change with the tile's shape.
    if all(grid):
        kernel[grid](*arguments, **constants, enable_fp_fusion=False)


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def padded(size: int, least: int = 1) -> int:
    """A tile's sides are powers of two."""
    return max(1 << (size - 1).bit_length(), least)


def row_tile(width: int) -> dict[str, int]:
    """For kernels that reduce along rows. It depends on the width alone, and so does the order of each sum."""
    columns = padded(width)
    rows = max(_TILE_ELEMENTS // columns, 1)
    return {"ROWS": rows, "COLUMNS": columns, "num_warps": min(rows * columns // 256, 16)}


@triton.jit
def narrow(values: Tile, dtype: tl.constexpr) -> Tile:
    """In f16 a value that is too large saturates. A NaN stays one."""
    if dtype == tl.float16:
        values = tl.where(values > 65504.0, 65504.0, tl.where(values < -65504.0, -65504.0, values))
    return values.to(dtype)


@triton.jit
def narrow_or_nan(values: Tile, dtype: tl.constexpr) -> Tile:
    """In f16 a value that is too large becomes NaN, which fails its request."""
    if dtype == tl.float16:
        values = tl.where(tl.abs(values) > 65504.0, float("nan"), values)
    return values.to(dtype)


@triton.jit
def sigmoid(x: Tile) -> Tile:
    return 1 / (1 + tl.exp(tl.minimum(-x, 80.0, tl.PropagateNan.ALL)))


@triton.jit
def soft_cap(x: Tile, limit: float) -> Tile:
    return limit * (2 * sigmoid(x * (2 / limit)) - 1)
