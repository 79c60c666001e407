"""Reads integer weights from AWQ, GPTQ and compressed-tensors. A value is scale * (code - zero point)."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tokenmill.arithmetic import ceil_div
from tokenmill.checkpoint import dtypes
from tokenmill.checkpoint.quantized.blocks import BLOCK, byte_blocks, nibble_blocks, unpack_nibbles
from tokenmill.checkpoint.quantized.parts import Array, Indices, LazyArray, WeightParts
from tokenmill.checkpoint.quantized.scales import Grid, fit_grid, read_grid, scale_suffix
from tokenmill.checkpoint.quantized.settings import QuantConfig
from tokenmill.checkpoint.tensors import Bytes, StoredTensor

# The nibble of a word that holds each of its eight outputs.
_AWQ_NIBBLES = np.array([0, 4, 1, 5, 2, 6, 3, 7])

Reader = Callable[[Indices], Bytes]


@dataclass(frozen=True)
class _Integers:
    shape: tuple[int, ...]
    bits: int
    codes: Reader  # [row, input], unsigned
    scales: Grid
    zeros: Reader | None  # [row, group], or None where all are in the middle of the codes
    groups: Indices | None = None  # where groups are not runs, this has each input's group


def read_awq(parts: WeightParts, settings: QuantConfig) -> StoredTensor:
    words = parts.codes(["i32"], [2])
    shape = (8 * words.shape[1], words.shape[0])
    scales = _scales_by_column(parts, settings, shape)
    zeros = parts.tensor(".qzeros", ["i32"], (scales.values.shape[2], words.shape[1]))

    def by_output(stored: StoredTensor) -> Reader:
        columns = parts.lazy(stored).transposed()
        return lambda rows: _pick(columns, rows // 8, _AWQ_NIBBLES[rows % 8], 4)

    zero_reader = None if _all_are(zeros, 8, 4) else by_output(zeros)
    return _weight(parts, "AWQ", _Integers(shape, 4, by_output(words), scales, zero_reader))


def read_gptq(parts: WeightParts, settings: QuantConfig) -> StoredTensor:
    words, zeros = parts.codes(["i32"], [2]), parts.tensor(".qzeros", ["i32"])
    outputs = words.shape[1]
    bits = _infer_bits(parts, ".qzeros", settings, outputs, zeros.shape[1:])
    shape, middle = (outputs, words.shape[0] * 32 // bits), 1 << bits - 1
    scales = _scales_by_column(parts, settings, shape)
    if zeros.shape[0] != scales.values.shape[2]:
        parts.misshapen(".qzeros")
    word_columns, zero_columns = parts.lazy(words).transposed(), parts.lazy(zeros).transposed()

    # The first version stores one less. GPTQModel subtracts from whole words, where a zero point of 0 borrows.
    excess = 1 if settings.zeros_less_one else 0

    def zero_reader(rows: Indices) -> Bytes:
        word, slot = np.divmod(rows, 32 // bits)
        return _pick(zero_columns[word].view(np.uint32) + _filled(excess, bits), np.arange(len(rows)), slot, bits)

    # Symmetric checkpoints are sometimes labelled with the wrong version, as most engines skip their zero points.
    stored_middles = (middle - 1, middle) if settings.said_symmetric else (middle - excess,)
    is_symmetric = any(_all_are(zeros, value, bits) for value in stored_middles)
    integers = _Integers(
        shape,
        bits,
        lambda rows: _unpack(word_columns[rows], bits),
        scales,
        None if is_symmetric else zero_reader,
        _shuffled_groups(parts, ".g_idx", scales, shape[1]),
    )
    return _weight(parts, f"GPTQ v{2 - excess}", integers)


def read_packed(parts: WeightParts, settings: QuantConfig) -> StoredTensor:
    """Reads compressed-tensors' pack-quantized format."""
    words = parts.codes(["i32"])
    shape = tuple(parts.array("_shape", ["i64", "i32"], (len(words.shape),)).tolist())
    if shape[:-1] != words.shape[:-1]:
        parts.fail("_shape", f"says {list(shape)}, and the weight has the shape {list(words.shape)}")
    bits = _infer_bits(parts, "_packed", settings, shape[-1], words.shape[-1:])
    return _compressed(parts, settings, shape, bits, lambda rows: _unpack(words.read(rows), bits)[:, : shape[-1]])


def read_signed(parts: WeightParts, settings: QuantConfig) -> StoredTensor:
    """Reads weights that are stored as one signed byte each, even where the codes have 4 bits."""
    codes = parts.codes(["i8"])
    if not settings.integer_bits:
        parts.fail("", "holds integers, and the config names none")
    bits = max(settings.integer_bits)
    return _compressed(parts, settings, codes.shape, bits, lambda rows: _unsigned(parts, "", codes.read(rows), bits))


def _compressed(
    parts: WeightParts, config: QuantConfig, shape: tuple[int, ...], bits: int, codes: Reader
) -> StoredTensor:
    scales = read_grid(parts, scale_suffix(parts), shape, config.tiles)
    zeros = _compressed_zeros(parts, scales, shape, bits) if "_zero_point" in parts else None
    groups = _shuffled_groups(parts, "_g_idx", scales, shape[-1])
    return _weight(parts, "integers", _Integers(shape, bits, codes, scales, zeros, groups))


def _compressed_zeros(parts: WeightParts, scales: Grid, shape: tuple[int, ...], bits: int) -> Reader | None:
    suffix, outputs, per_word = "_zero_point", shape[-2], 32 // bits
    if parts.dtype(suffix) != "i32":
        stored = parts.tensor(suffix, ["i8"])
        grid = fit_grid(parts, suffix, parts.lazy(stored), shape, [scales.tile])
        if grid.tile != scales.tile:
            parts.misshapen(suffix)
        return None if _all_are(stored, 0, 8) else lambda rows: _unsigned(parts, suffix, grid.stored(rows), bits)

    # These are packed along the outputs, unlike the codes.
    height, groups = ceil_div(outputs, per_word), scales.values.shape[2]
    stored = parts.tensor(suffix, ["i32"], (*shape[:-2], height, groups))
    words = parts.lazy(stored).reshape((stored.num_rows, groups))

    def read(rows: Indices) -> Bytes:
        matrix, row = np.divmod(rows, outputs)
        return _pick(words, matrix * height + row // per_word, row % per_word, bits)

    return None if _all_are(stored, 1 << bits - 1, bits) else read


def _weight(parts: WeightParts, label: str, integers: _Integers) -> StoredTensor:
    """Returns the weight as GGUF blocks with the same codes where they fit, and otherwise dequantized to floats."""
    shape, bits, scales, zeros = integers.shape, integers.bits, integers.scales, integers.zeros
    inputs, how = shape[-1], f"{bits}-bit {label} by {scales.tile}{'' if zeros else ', symmetric'}"

    def values(rows: Indices) -> Array:
        groups = scales.columns(inputs) if integers.groups is None else integers.groups
        result = integers.codes(rows).astype(np.float32)
        result -= zeros(rows).take(groups, axis=1) if zeros else 1 << bits - 1
        return np.multiply(result, parts.finite(scales.floats(rows)).take(groups, axis=1), out=result)

    def blocks(rows: Indices) -> Array:
        scale = scales.floats(rows)
        factors = [scale, -scale * zeros(rows)] if zeros else [scale]
        groups = scales.columns(inputs, BLOCK)
        fields = [parts.finite(factor.astype(np.float16)).take(groups, axis=1) for factor in factors]
        codes = integers.codes(rows)
        return nibble_blocks(codes, *fields) if bits == 4 else byte_blocks(codes ^ np.uint8(0x80), *fields)

    if inputs % BLOCK or scales.tile[1] % BLOCK or integers.groups is not None or (bits == 8 and zeros):
        parts.is_widened = bits == 4
        return parts.weight(how, "f32", shape, values)
    return parts.weight(how, "q8_0" if bits == 8 else "q4_1" if zeros else "q4_0", shape, blocks)


def _scales_by_column(parts: WeightParts, settings: QuantConfig, shape: tuple[int, int]) -> Grid:
    scales = parts.tensor(".scales", dtypes.FLOAT_TYPES)
    if scales.shape[1:] != shape[:1]:
        parts.misshapen(".scales")
    return fit_grid(parts, ".scales", parts.lazy(scales).transposed(), shape, settings.tiles)


def _shuffled_groups(parts: WeightParts, suffix: str, scales: Grid, inputs: int) -> Indices | None:
    if suffix not in parts:
        return None
    groups = parts.array(suffix, ["i32", "i64"], (inputs,))
    if (groups == scales.columns(inputs)).all() or (groups == -1).all():  # -1 is compressed-tensors' for unset
        return None
    if groups.min() < 0 or groups.max() >= scales.values.shape[2]:
        parts.fail(suffix, "names a group that has no scale")
    return groups


def _infer_bits(parts: WeightParts, suffix: str, config: QuantConfig, count: int, words: tuple[int, ...]) -> int:
    """Returns the bit width at which `count` codes fill that many words, since a checkpoint may mix widths."""
    fitting = [bits for bits in config.integer_bits if (ceil_div(count * bits, 32),) == words]
    if len(fitting) != 1:
        parts.misshapen(suffix)
    return fitting[0]


def _unpack(words: Array, bits: int) -> Bytes:
    return unpack_nibbles(words) if bits == 4 else np.ascontiguousarray(words).view(np.uint8)


def _pick(words: Array | LazyArray, rows: Indices, slots: Indices, bits: int) -> Bytes:
    """Returns, for each of these rows, the code in one slot of all its words."""
    needed, positions = np.unique(rows, return_inverse=True)
    octets = np.ascontiguousarray(words[needed]).view(np.uint8).reshape(len(needed), words.shape[1], 4)
    octet, shift = np.divmod(slots * bits, 8)
    return np.asarray(octets[positions, :, octet] >> shift.astype(np.uint8)[:, None] & (1 << bits) - 1)


def _unsigned(parts: WeightParts, suffix: str, signed: Array, bits: int) -> Bytes:
    codes: Bytes = signed.view(np.uint8) + np.uint8(1 << bits - 1)
    if int(codes.max(initial=0)) >> bits:
        parts.fail(suffix, f"has a value that does not fit {bits} bits")
    return codes


def _filled(code: int, bits: int) -> np.uint32:
    """Returns a 32-bit word with this code in every slot."""
    return np.uint32(0xFFFFFFFF // ((1 << bits) - 1) * code)


def _all_are(tensor: StoredTensor, code: int, bits: int) -> bool:
    """Tells whether every code in a tensor is this one. Most tensors that differ do so in their first row."""
    byte = _filled(code, bits) & 0xFF
    return all((tensor.read(rows) == byte).all() for rows in (slice(1), slice(None)))
