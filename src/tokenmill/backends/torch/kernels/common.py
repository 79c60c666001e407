"""Holds the helpers that the kernels share."""

from typing import Any, TypeAlias

import triton
import triton.language as tl

Pointer: TypeAlias = tl.tensor  # a kernel that is passed None for one is compiled without the code that uses it
TlTensor: TypeAlias = tl.tensor

BLOCK_TOKENS = tl.constexpr(16)
_TILE_ELEMENTS = 2048


def launch(kernel: triton.KernelInterface, grid: tuple[int, ...], *arguments: object, **constants: Any) -> None:
    # A multiply-add is fused only where the source says so, or a result could change with the tile's shape.
    if all(grid):
        kernel[grid](*arguments, **constants, enable_fp_fusion=False)


def padded(size: int, minimum: int = 1) -> int:
    """Rounds up to a power of two, as Triton needs for the sides of a tile."""
    return max(1 << (size - 1).bit_length(), minimum)


def row_tile(width: int) -> dict[str, int]:
    """Returns the tile for reducing along rows. Only the width decides it, and so the order of each sum."""
    columns = padded(width)
    rows = max(_TILE_ELEMENTS // columns, 1)
    return {"ROWS": rows, "COLUMNS": columns, "num_warps": min(rows * columns // 256, 16)}


@triton.jit
def narrow(values: TlTensor, dtype: tl.constexpr) -> TlTensor:
    """Converts to the dtype. In f16 a value that is too large saturates, and a NaN stays a NaN."""
    if dtype == tl.float16:
        values = tl.where(values > 65504.0, 65504.0, tl.where(values < -65504.0, -65504.0, values))
    return values.to(dtype)


@triton.jit
def narrow_or_nan(values: TlTensor, dtype: tl.constexpr) -> TlTensor:
    """Converts to the dtype. In f16 a value that is too large becomes NaN, which fails its request."""
    if dtype == tl.float16:
        values = tl.where(tl.abs(values) > 65504.0, float("nan"), values)
    return values.to(dtype)


@triton.jit
def fill_pending(tokens: TlTensor, sampled: Pointer) -> TlTensor:
    """Replaces each token of ~i with `sampled[i]`. A sample that failed is -1, and becomes token 0."""
    return tl.maximum(tl.where(tokens < 0, tl.load(sampled - 1 - tokens, tokens < 0, 0), tokens), 0)


@triton.jit
def sigmoid(x: TlTensor) -> TlTensor:
    return 1 / (1 + tl.exp(tl.minimum(-x, 80.0, tl.PropagateNan.ALL)))


@triton.jit
def soft_cap(x: TlTensor, limit: float) -> TlTensor:
    return limit * (2 * sigmoid(x * (2 / limit)) - 1)
