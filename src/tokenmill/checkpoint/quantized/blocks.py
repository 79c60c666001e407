"""Lays codes and scales out as GGUF's blocks of 32 weights."""

import numpy as np

from tokenmill.checkpoint.quantized.parts import Array
from tokenmill.checkpoint.tensors import Bytes

BLOCK = 32


def unpack_nibbles(packed: Array) -> Bytes:
    """Returns a byte for each nibble along the last dimension, the low one first."""
    wide = np.ascontiguousarray(packed).view(np.uint8).astype(np.uint16)
    wide |= wide << 4
    wide &= 0x0F0F
    return wide.view(np.uint8)


def nibble_blocks(codes: Bytes, *fields: Array) -> Bytes:
    """Packs 4-bit codes into blocks, with the first 16 in the low nibbles and the last 16 in the high ones."""
    words = np.ascontiguousarray(codes).view(np.uint64).reshape(len(codes), codes.shape[1] // BLOCK, 4)
    packed = np.stack([words[..., 0] | words[..., 2] << 4, words[..., 1] | words[..., 3] << 4], axis=-1)
    return _blocks(packed.view(np.uint8), fields)


def byte_blocks(codes: Bytes, *fields: Array) -> Bytes:
    return _blocks(codes.reshape(len(codes), codes.shape[1] // BLOCK, BLOCK), fields)


def _blocks(codes: Bytes, fields: tuple[Array, ...]) -> Bytes:
    """Puts the fields, each shaped [row, block], before the codes of each block."""
    return np.concatenate([*(np.ascontiguousarray(field)[..., None].view(np.uint8) for field in fields), codes], -1)
