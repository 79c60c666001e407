"""Describes the types in which a tensor may be stored, and converts them to float32."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# These map each type to the bytes of one value.
FLOAT_TYPES = {"f32": 4, "f16": 2, "bf16": 2}
# These add the types that quantized weights are made of.
SAFETENSORS_TYPES = FLOAT_TYPES | {"u8": 1, "i8": 1, "i32": 4, "i64": 8, "f8_e4m3": 1, "f8_e5m2": 1, "f8_e8m0": 1}
_NOT_IN_NUMPY = {"bf16": "bfloat16", "f8_e4m3": "float8_e4m3fn", "f8_e5m2": "float8_e5m2", "f8_e8m0": "float8_e8m0fnu"}

# This type is ours. A block has two f16 scales, for 16 weights each, and then 32 nibbles as in GGUF's MXFP4.
FP4_16 = "fp4_16"
DOUBLED_FP4 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.float32)


class GgufType(NamedTuple):
    name: str
    block_weights: int
    block_bytes: int


# These are the common types, by their number in GGUF. The gguf package knows the rest, but is slow to import.
_GGUF_TYPES = {
    0: GgufType("f32", 1, 4),
    1: GgufType("f16", 1, 2),
    2: GgufType("q4_0", 32, 18),
    3: GgufType("q4_1", 32, 20),
    6: GgufType("q5_0", 32, 22),
    7: GgufType("q5_1", 32, 24),
    8: GgufType("q8_0", 32, 34),
    10: GgufType("q2_k", 256, 84),
    11: GgufType("q3_k", 256, 110),
    12: GgufType("q4_k", 256, 144),
    13: GgufType("q5_k", 256, 176),
    14: GgufType("q6_k", 256, 210),
    16: GgufType("iq2_xxs", 256, 66),
    17: GgufType("iq2_xs", 256, 74),
    18: GgufType("iq3_xxs", 256, 98),
    19: GgufType("iq1_s", 256, 50),
    20: GgufType("iq4_nl", 32, 18),
    21: GgufType("iq3_s", 256, 110),
    22: GgufType("iq2_s", 256, 82),
    23: GgufType("iq4_xs", 256, 136),
    29: GgufType("iq1_m", 256, 56),
    30: GgufType("bf16", 1, 2),
    39: GgufType("mxfp4", 32, 17),
}


def numpy_type(dtype: str) -> np.dtype[Any]:
    if dtype not in _NOT_IN_NUMPY:
        return np.dtype(f"{dtype[0]}{SAFETENSORS_TYPES[dtype]}")
    import ml_dtypes  # importing it can take half of a warm start

    scalar_type: type[np.generic] = getattr(ml_dtypes, _NOT_IN_NUMPY[dtype])
    return np.dtype(scalar_type)


def from_gguf(type_id: int) -> GgufType | None:
    if type_id in _GGUF_TYPES:
        return _GGUF_TYPES[type_id]
    import gguf

    sizes = {
        int(ggml_type): GgufType(ggml_type.name.lower(), *size) for ggml_type, size in gguf.GGML_QUANT_SIZES.items()
    }
    return sizes.get(type_id)


def block_weights(dtype: str) -> int:
    """Returns how many consecutive weights a type stores in one block."""
    known = {FP4_16: 32} | {common.name: common.block_weights for common in _GGUF_TYPES.values()}
    if dtype in known:
        return known[dtype]
    import gguf

    return int(gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[dtype.upper()]][0])


def is_readable(dtype: str) -> bool:
    if dtype == FP4_16 or any(dtype == known.name for known in _GGUF_TYPES.values()):
        return True
    import gguf

    try:
        _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[dtype.upper()]]
        to_float32(np.zeros(block_bytes, np.uint8), dtype)
    except (KeyError, NotImplementedError):
        return False
    return True


def to_float32(data: NDArray[np.uint8], dtype: str) -> NDArray[np.float32]:
    if dtype == "bf16":  # the upper half of an f32
        return np.left_shift(data.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    if dtype in FLOAT_TYPES:
        return data.view(numpy_type(dtype)).astype(np.float32)
    if dtype == FP4_16:
        blocks = data.reshape(-1, 20)
        nibbles = np.stack([blocks[:, 4:] & 15, blocks[:, 4:] >> 4], axis=1)
        return np.asarray(DOUBLED_FP4[nibbles] * blocks[:, :4].copy().view(np.float16)[..., None]).reshape(-1)
    import gguf

    return np.asarray(gguf.dequantize(data, gguf.GGMLQuantizationType[dtype.upper()]), np.float32)
