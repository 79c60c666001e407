"""Unpacks GGUF's IQ1, IQ2 and IQ3 types for `_native.pack`. No number changes.

Those types name a run of weights by a row of a grid. Looking rows up would slow every step, so it is done once: each
weight becomes an index into its format's codebook, which `csrc/formats.h` lists. An unpacked block is an f16 scale, a
byte that multiplies it for each 16 or 32 weights, and then a byte for each of the 256 weights.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.checkpoint.tensors import Bytes

_Array = NDArray[Any]
_IQ1_INDEXES = {1: 0, 7: 1, 9: 2, -1: 4, -7: 5, -9: 6}  # by eight times the value


class _Parts(NamedTuple):
    """Holds the fields of some blocks, with a row for each block."""

    scales: _Array
    levels: _Array  # the scale is multiplied by twice this, plus one
    rows: _Array  # of the grid
    signs: _Array | None = None  # a bit for each weight


def unpack(data: Bytes, dtype: str) -> Bytes:
    """Returns blocks of one of the `PACKED_FORMATS`' types, unpacked."""
    read, layout, packed_format = _TYPES[dtype]
    parts = read(data.view(np.dtype(layout)))
    count = len(parts.scales)
    indexes = _grid(dtype)[parts.rows].view(np.uint8).reshape(count, -1)
    if parts.signs is not None:
        signs = np.unpackbits(parts.signs.astype(np.uint8), axis=-1, bitorder="little").reshape(count, -1)
        indexes |= signs * np.uint8(4 if packed_format == "iq2" else 8)
    levels = parts.levels.reshape(count, -1)
    num_multiples = 8 if packed_format.startswith("iq3") else 16
    multiples = np.repeat(2 * levels + 1, num_multiples // levels.shape[1], axis=1).astype(np.uint8)
    scales = parts.scales.astype("<u2").view(np.uint8).reshape(count, 2)
    return np.concatenate([scales, multiples, indexes], axis=1).reshape(-1)


@cache
def _grid(dtype: str) -> _Array:
    """Returns a type's grid, with each row's indexes in one integer. IQ1's has its rows shifted up, and then down."""
    import gguf

    quantizer = getattr(gguf.quants, dtype.upper())
    quantizer.init_grid()
    values = quantizer.grid.reshape(quantizer.grid_shape)
    if dtype.startswith("iq1"):
        indexes = np.vectorize(_IQ1_INDEXES.__getitem__)(np.concatenate([8 * values + 1, 8 * values - 1]))
    else:
        indexes = np.searchsorted(quantizer.grid_map, values)
    return np.asarray(indexes, np.uint8).view(f"u{values.shape[1]}")[:, 0]


def _fields(words: _Array, bits: int, count: int) -> _Array:
    """Cuts each word into its lowest `count` fields of so many bits."""
    shifts = np.arange(count, dtype=words.dtype) * bits
    fields: _Array = words[..., None] >> shifts & (1 << bits) - 1
    return fields.reshape(len(words), -1).astype(np.uint16)


def _with_parity(signs: _Array) -> _Array:
    """Adds the eighth sign to seven, such that an even number are negative."""
    return np.array([seven | seven.bit_count() % 2 << 7 for seven in range(128)], np.uint8)[signs]


def _iq2_xxs(blocks: _Array) -> _Parts:
    words = blocks["groups"]["word"]
    return _Parts(blocks["d"], words >> 28, blocks["groups"]["rows"], _with_parity(_fields(words, 7, 4)))


def _iq2_xs(blocks: _Array) -> _Parts:
    words = blocks["words"]
    return _Parts(blocks["d"], _fields(blocks["levels"], 4, 2), words & 511, _with_parity(words >> 9))


def _iq2_s(blocks: _Array) -> _Parts:
    rows = blocks["rows"] | _fields(blocks["high"], 2, 4) << 8
    return _Parts(blocks["d"], _fields(blocks["levels"], 4, 2), rows, blocks["signs"])


def _iq3_xxs(blocks: _Array) -> _Parts:
    words = blocks["words"]
    return _Parts(blocks["d"], words >> 28, blocks["rows"], _with_parity(_fields(words, 7, 4)))


def _iq3_s(blocks: _Array) -> _Parts:
    rows = blocks["rows"] | _fields(blocks["high"], 1, 8) << 8
    return _Parts(blocks["d"], _fields(blocks["levels"], 4, 2), rows, blocks["signs"])


def _iq1_s(blocks: _Array) -> _Parts:
    words = blocks["words"]
    rows = blocks["rows"] | _fields(words, 3, 4) << 8 | np.repeat(words >> 15, 4, axis=1) << 11
    return _Parts(blocks["d"], words >> 12 & 7, rows)


def _iq1_m(blocks: _Array) -> _Parts:
    words = blocks["words"]  # the top nibbles of the four make up the scale
    scales = (words >> 12 << np.array([0, 4, 8, 12], np.uint16)).sum(axis=1)
    return _Parts(scales, _fields(words, 3, 4), blocks["rows"] | _fields(blocks["high"], 4, 2) << 8)


_SCALE = ("d", "<u2")
# These give each type's reader, the fields of its block, and the format that holds it.
_TYPES: dict[str, tuple[Callable[[_Array], _Parts], list[Any], str]] = {
    "iq2_xxs": (_iq2_xxs, [_SCALE, ("groups", [("rows", "4u1"), ("word", "<u4")], 8)], "iq2"),
    "iq2_xs": (_iq2_xs, [_SCALE, ("words", "<32u2"), ("levels", "8u1")], "iq2"),
    "iq2_s": (_iq2_s, [_SCALE, ("rows", "32u1"), ("signs", "32u1"), ("high", "8u1"), ("levels", "8u1")], "iq2"),
    "iq3_xxs": (_iq3_xxs, [_SCALE, ("rows", "64u1"), ("words", "<8u4")], "iq3_xxs"),
    "iq3_s": (_iq3_s, [_SCALE, ("rows", "64u1"), ("high", "8u1"), ("signs", "32u1"), ("levels", "4u1")], "iq3_s"),
    "iq1_s": (_iq1_s, [_SCALE, ("rows", "32u1"), ("words", "<8u2")], "iq1"),
    "iq1_m": (_iq1_m, [("rows", "32u1"), ("high", "16u1"), ("words", "<4u2")], "iq1"),
}
PACKED_FORMATS = {dtype: packed_format for dtype, (_, _, packed_format) in _TYPES.items()}
