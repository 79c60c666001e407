"""Reads weights that are small floats with scales: FP8, NVFP4 and MXFP4."""

from collections.abc import Collection

import numpy as np

from tokenmill.checkpoint import dtypes
from tokenmill.checkpoint.quantized.blocks import BLOCK, nibble_blocks, unpack_nibbles
from tokenmill.checkpoint.quantized.parts import Array, Indices, WeightParts, read_rows
from tokenmill.checkpoint.quantized.scales import EXPONENT_TYPES, fit_grid, read_grid, scale_suffix
from tokenmill.checkpoint.quantized.settings import QuantConfig
from tokenmill.checkpoint.tensors import StoredTensor

FP8_TYPES: tuple[str, ...] = ("f8_e4m3", "f8_e5m2")
_NVFP4_GROUP = 16
_NAN_EXPONENT = 255


def read_fp8(parts: WeightParts, settings: QuantConfig) -> StoredTensor:
    codes = parts.codes(FP8_TYPES)
    scales, inputs = read_grid(parts, scale_suffix(parts), codes.shape, settings.tiles), codes.shape[-1]
    if "_zero_point" in parts and parts.array("_zero_point", dtypes.SAFETENSORS_TYPES).astype(np.float32).any():
        parts.fail("_zero_point", "is not zero, as it must be for FP8")

    def read(rows: Indices) -> Array:
        values = _fp8_to_float32(read_rows(codes, rows))
        values *= parts.finite(scales.floats(rows)).repeat(scales.tile[1], axis=1)[:, :inputs]
        return values

    return parts.weight(f"FP8 by {scales.tile}", "f32", codes.shape, read)


def read_fp4(parts: WeightParts, _: QuantConfig) -> StoredTensor:
    """Reads MXFP4 or NVFP4, which the type of the scales tells apart. Both pack two codes into a byte."""
    codes, suffix = parts.codes(["u8"]), scale_suffix(parts)
    return _mxfp4(parts, codes, suffix) if parts.dtype(suffix) in EXPONENT_TYPES else _nvfp4(parts, codes, suffix)


def read_gpt_oss(parts: WeightParts, _: QuantConfig) -> StoredTensor:
    blocks = parts.codes(["u8"], [4])
    if blocks.shape[-1] != BLOCK // 2:
        parts.misshapen("_blocks")
    return _mxfp4(parts, blocks.flattened(kept_dimensions=2), "_scales")


def _mxfp4(parts: WeightParts, codes: StoredTensor, suffix: str) -> StoredTensor:
    shape, exponents = _fp4_scales(parts, codes, suffix, EXPONENT_TYPES, BLOCK)

    def read(rows: Indices) -> Array:
        selected = exponents.read(rows)
        if (selected == _NAN_EXPONENT).any():
            parts.fail(suffix, "has a scale that is out of range")
        return nibble_blocks(unpack_nibbles(codes.read(rows)), selected)

    return parts.weight("MXFP4", "mxfp4", shape, read)


def _nvfp4(parts: WeightParts, codes: StoredTensor, suffix: str) -> StoredTensor:
    shape, scales = _fp4_scales(parts, codes, suffix, ["f8_e4m3"], _NVFP4_GROUP)
    # The scale of the whole tensor: compressed-tensors divides by it, and ModelOpt multiplies.
    global_suffix = parts.first_of(f"{suffix}_2", "_global_scale")
    apply = np.divide if global_suffix == "_global_scale" else np.multiply
    stored_scale = parts.lazy(parts.tensor(global_suffix, dtypes.FLOAT_TYPES))
    global_scale = fit_grid(parts, global_suffix, stored_scale, shape, ())

    def halved_scales(rows: Indices) -> Array:
        """Returns half of each scale, since the kernels double the FP4 values to make them integers."""
        return np.asarray(apply(_fp8_to_float32(read_rows(scales, rows)), global_scale.floats(rows)) / 2)

    def blocks(rows: Indices) -> Array:
        halves = parts.finite(halved_scales(rows).astype(np.float16))
        return nibble_blocks(unpack_nibbles(codes.read(rows)), halves[:, 0::2], halves[:, 1::2])

    def values(rows: Indices) -> Array:
        doubled = dtypes.DOUBLED_FP4.take(unpack_nibbles(codes.read(rows)))
        return np.asarray(doubled * parts.finite(halved_scales(rows)).repeat(_NVFP4_GROUP, axis=1))

    if shape[-1] % BLOCK:
        parts.is_widened = True
        return parts.weight("NVFP4", "f32", shape, values)
    return parts.weight("NVFP4", dtypes.FP4_16, shape, blocks)


def _fp4_scales(
    parts: WeightParts, codes: StoredTensor, suffix: str, types: Collection[str], group: int
) -> tuple[tuple[int, ...], StoredTensor]:
    """Returns the weight's shape, and its scales."""
    groups, left_over = divmod(2 * codes.shape[-1], group)
    scales = parts.tensor(suffix, types, (*codes.shape[:-1], groups))
    if left_over:
        parts.misshapen(suffix)
    return (*codes.shape[:-1], groups * group), scales


def _fp8_to_float32(fp8: Array) -> Array:
    """Converts FP8 to float32 through a table, which is several times as fast as a cast."""
    return np.arange(256, dtype=np.uint8).view(fp8.dtype).astype(np.float32).take(fp8.view(np.uint8))
