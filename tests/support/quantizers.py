"""Writes quantized safetensors, as each maker's format has them.

A packer takes a weight, and returns its tensors by the endings of their names, with the values that they stand for.
"""

import json
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn, float8_e5m2, float8_e8m0fnu

TYPES = {"F32": np.float32, "F16": np.float16, "BF16": bfloat16, "U8": np.uint8, "I8": np.int8, "I32": np.int32}
TYPES |= {"I64": np.int64, "F8_E4M3": float8_e4m3fn, "F8_E5M2": float8_e5m2, "F8_E8M0": float8_e8m0fnu}
ROW, WHOLE = (1, 10**6), (10**6, 10**6)


def write_safetensors(path, tensors):
    """Nothing is aligned, which the format does not promise."""
    header, end = {}, 0
    for name, values in tensors.items():
        dtype = next(key for key, kind in TYPES.items() if kind == values.dtype)
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": [end, end := end + values.nbytes]}
    text = json.dumps(header).encode()
    text += b" " * (1 - len(text) % 2)
    path.unlink(missing_ok=True)  # it may still be mapped
    path.write_bytes(b"".join([len(text).to_bytes(8, "little"), text, *(v.tobytes() for v in tensors.values())]))


def by_tile(reduce, values, tile):
    for axis, size in zip((-2, -1), tile, strict=True):
        values = reduce.reduceat(values, np.arange(0, values.shape[axis], size), axis)
    return values


def spread(grid, tile, shape):
    rows, columns = np.arange(shape[-2]) // tile[0], np.arange(shape[-1]) // tile[1]
    return grid.astype(np.float32)[..., rows, :][..., columns]


def pack_words(codes, bits, axis, order=None):
    """Into 32-bit words, from the lowest bits up."""
    codes, count = np.moveaxis(codes, axis, -1).astype(np.uint32), 32 // bits
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % count)])
    words = sum(codes[..., index::count] << np.uint32(bits * slot) for slot, index in enumerate(order or range(count)))
    return np.moveaxis(words, -1, axis).view(np.int32)


def round_to_integers(weight, bits, tile, symmetric, scale_type, shuffled=False):
    """Unsigned codes, scales, zero points, each input's group, and the values."""
    inputs, top = weight.shape[-1], 2**bits - 1
    order = np.random.default_rng(0).permutation(inputs) if shuffled else np.arange(inputs)
    weight = weight[..., order]
    low, high = by_tile(np.minimum, weight, tile).clip(max=0), by_tile(np.maximum, weight, tile).clip(min=0)
    scales = ((2 * np.maximum(high, -low) if symmetric else high - low) / top).astype(scale_type)
    zeros = np.full(low.shape, 2 ** (bits - 1)) if symmetric else np.rint(-low / scales.astype("f4")).clip(0, top)
    scale, zero = spread(scales, tile, weight.shape), spread(zeros, tile, weight.shape)
    codes, back = np.rint(weight / scale + zero).clip(0, top), np.argsort(order)
    groups = (back // tile[1]).astype(np.int32)
    return codes[..., back].astype(int), scales, zeros.astype(int), groups, ((codes - zero) * scale)[..., back]


def awq(weight, group=64, order=(0, 2, 4, 6, 1, 3, 5, 7)):
    codes, scales, zeros, _, values = round_to_integers(weight, 4, (1, group), False, np.float16)
    words, zero_words = (pack_words(part.T, 4, 1, order) for part in (codes, zeros))
    return {".qweight": words, ".qzeros": zero_words, ".scales": scales.T}, values


def gptq(weight, bits=4, group=64, symmetric=True, version=1, shuffled=False):
    codes, scales, zeros, groups, values = round_to_integers(weight, bits, (1, group), symmetric, np.float16, shuffled)
    zero_words = pack_words(zeros.T, bits, 1) - pack_words(np.full_like(zeros.T, 2 - version), bits, 1)
    tensors = {".qweight": pack_words(codes.T, bits, 0), ".qzeros": zero_words, ".scales": scales.T, ".g_idx": groups}
    return tensors, values


def packed(weight, bits=4, tile=(1, 64), symmetric=True, shuffled=False):
    codes, scales, zeros, groups, values = round_to_integers(weight, bits, tile, symmetric, bfloat16, shuffled)
    tensors = {".weight_packed": pack_words(codes, bits, -1), ".weight_scale": scales}
    tensors[".weight_shape"] = np.array(weight.shape)
    tensors |= {} if symmetric else {".weight_zero_point": pack_words(zeros, bits, -2)}
    return tensors | ({".weight_g_idx": groups} if shuffled else {}), values


def signed(weight, bits=8, tile=ROW, symmetric=True):
    codes, scales, zeros, _, values = round_to_integers(weight, bits, tile, symmetric, np.float32)
    codes, zeros = ((part - 2 ** (bits - 1)).astype(np.int8) for part in (codes, zeros))
    return {".weight": codes, ".weight_scale": scales} | ({} if symmetric else {".weight_zero_point": zeros}), values


def fp8(weight, tile=WHOLE, ending=".weight_scale", store=lambda scales: scales, exponents=False, kind=float8_e4m3fn):
    scales = by_tile(np.maximum, np.abs(weight), tile) / 448
    scales = np.exp2(np.ceil(np.log2(scales))) if exponents else scales
    codes = (weight / spread(scales, tile, weight.shape)).astype(kind)
    return {".weight": codes, ending: store(scales)}, codes.astype(np.float32) * spread(scales, tile, weight.shape)


def round_to_fp4(weight, scale):
    codes = (weight / scale).clip(-6, 6).astype(float4_e2m1fn)
    nibbles = codes.view(np.uint8)
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4, codes.astype(np.float32) * scale


def nvfp4(weight, modelopt=True):
    whole = np.abs(weight).max((-2, -1), keepdims=True) / (6 * 448)
    scales = (by_tile(np.maximum, np.abs(weight), (1, 16)) / 6 / whole).astype(float8_e4m3fn)
    codes, values = round_to_fp4(weight, spread(scales, (1, 16), weight.shape) * whole)
    if modelopt:
        return {".weight": codes, ".weight_scale": scales, ".weight_scale_2": whole[..., 0, 0]}, values
    return {".weight_packed": codes, ".weight_scale": scales, ".weight_global_scale": 1 / whole[..., 0]}, values


def mxfp4(weight, gpt_oss=False):
    exponents = np.ceil(np.log2(by_tile(np.maximum, np.abs(weight), (1, 32)) / 6))
    codes, values = round_to_fp4(weight, spread(np.exp2(exponents), (1, 32), weight.shape))
    scales = (exponents + 127).astype(np.uint8)
    if gpt_oss:
        return {"_blocks": codes.reshape(*scales.shape, 16), "_scales": scales}, values
    return {".weight_packed": codes, ".weight_scale": scales}, values


class Format(NamedTuple):
    config: dict
    pack: Callable
    becomes: str  # "widened" is int8, rounded anew


def compressed(name, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int"} | weights}}
    empty = {"sparsity_config": {}, "transform_config": {}}
    return {"quant_method": "compressed-tensors", "format": name, "config_groups": groups} | empty


def modelopt(algorithm, **others):
    return {"quant_method": "modelopt", "quant_algo": algorithm} | others


_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True}
_SKEWED = _GPTQ | {"sym": False}
_PACKED = compressed("pack-quantized", group_size=64)
_FLOAT8 = {"num_bits": 8, "type": "float"}
_BLOCKS = {"quant_method": "fp8", "weight_block_size": [64, 128]}
_inverse = partial(fp8, tile=(64, 128), ending=".weight_scale_inv")

FORMATS = {
    "awq": Format({"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm"}, awq, "q4_1"),
    "awq by 16": Format({"quant_method": "awq", "bits": 4, "group_size": 16}, partial(awq, group=16), "widened"),
    "gptq": Format(_GPTQ, gptq, "q4_0"),
    "gptq by row": Format(_GPTQ | {"group_size": -1}, partial(gptq, group=ROW[1]), "q4_0"),
    "gptq v2 called v1": Format(_GPTQ, partial(gptq, version=2), "q4_0"),
    "gptq asymmetric": Format(_SKEWED, partial(gptq, symmetric=False), "q4_1"),
    "gptq v2": Format(_SKEWED | {"checkpoint_format": "gptq_v2"}, partial(gptq, symmetric=False, version=2), "q4_1"),
    "gptq act-order": Format(_SKEWED | {"desc_act": True}, partial(gptq, symmetric=False, shuffled=True), "widened"),
    "gptq 8": Format(_GPTQ | {"bits": 8}, partial(gptq, bits=8), "q8_0"),
    "gptq 8 asymmetric": Format(_SKEWED | {"bits": 8}, partial(gptq, bits=8, symmetric=False), "widened"),
    "gptq dynamic": Format(
        _GPTQ | {"dynamic": {"+:.*": {"bits": 8, "group_size": 32}}}, partial(gptq, bits=8, group=32), "q8_0"
    ),
    "w4a16": Format(_PACKED, packed, "q4_0"),
    "w4a16 by row": Format(compressed("pack-quantized"), partial(packed, tile=ROW), "q4_0"),
    "w4a16 asymmetric": Format(_PACKED, partial(packed, symmetric=False), "q4_1"),
    "w4a16 act-order": Format(_PACKED, partial(packed, shuffled=True), "widened"),
    "w4a8": Format(compressed("int-quantized", group_size=32), partial(signed, bits=4, tile=(1, 32)), "q4_0"),
    "w8a16": Format(compressed("pack-quantized", num_bits=8, group_size=64), partial(packed, bits=8), "q8_0"),
    "w8a8": Format(compressed("int-quantized", num_bits=8), signed, "q8_0"),
    "w8a8 asymmetric": Format(compressed("int-quantized", num_bits=8), partial(signed, symmetric=False), "widened"),
    "nvfp4 modelopt": Format(modelopt("NVFP4", group_size=16), nvfp4, "fp4_16"),
    "nvfp4": Format(compressed("nvfp4-pack-quantized", type="float"), partial(nvfp4, modelopt=False), "fp4_16"),
    "mxfp4": Format(compressed("mxfp4-pack-quantized", type="float", group_size=32), mxfp4, "mxfp4"),
    "fp8": Format({"quant_method": "fp8"}, partial(fp8, store=np.squeeze), "widened"),
    "fp8 e5m2": Format({"quant_method": "fp8"}, partial(fp8, kind=float8_e5m2), "widened"),
    "fp8 blocks": Format(_BLOCKS, _inverse, "widened"),
    "fp8 exponents": Format(
        _BLOCKS, partial(_inverse, exponents=True, store=lambda scales: scales.astype(float8_e8m0fnu)), "widened"
    ),
    "fp8 fbgemm": Format({"quant_method": "fbgemm_fp8"}, partial(fp8, tile=ROW), "widened"),
    "fp8 compressed blocks": Format(
        compressed("float-quantized", **_FLOAT8, block_structure=[128, 64]), partial(fp8, tile=(128, 64)), "widened"
    ),
    "fp8 modelopt by row": Format(
        modelopt("FP8_PER_CHANNEL_PER_TOKEN"), partial(fp8, tile=ROW, store=np.squeeze), "widened"
    ),
    "fp8 modelopt blocks": Format(
        modelopt("FP8_PB_WO"), partial(fp8, tile=(128, 128), store=lambda s: s[..., None, :, None]), "widened"
    ),
    "mxfp8": Format(
        compressed("mxfp8-quantized", **_FLOAT8, group_size=32),
        partial(fp8, tile=(1, 32), exponents=True, store=lambda scales: (np.log2(scales) + 127).astype(np.uint8)),
        "widened",
    ),
}
GPT_OSS = Format({"quant_method": "mxfp4"}, partial(mxfp4, gpt_oss=True), "mxfp4")
