"""Turns weights into integer codes and scales, by unpacking a checkpoint's blocks or by quantizing floats."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tokenmill.backends.torch.kernels.matmul import Format

INT8 = Format(torch.float16, 8, 32)
INT4 = Format(torch.float16, 4, 32, has_minimum=True)
_REFINEMENTS = 3


class Codes(NamedTuple):
    codes: Tensor  # a byte each, in the order of the weights
    scales: Tensor  # in the order of the groups
    minimums: Tensor | None = None


def quantize(weights: Tensor, format: Format) -> Codes:
    groups = torch.nn.functional.pad(weights.float(), (0, -weights.shape[1] % format.group)).view(-1, format.group)
    return _fit_range(groups, 2**format.bits - 1) if format.has_minimum else _fit_peak(groups)


def _fit_peak(groups: Tensor) -> Codes:
    """Quantizes symmetrically to 8 bits. The weight of the largest magnitude gets the code -128."""
    scales = (groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -128).half()
    return Codes(_round(groups / scales + 128, 255).byte(), scales)


def _fit_range(groups: Tensor, max_code: int) -> Codes:
    """Quantizes with a scale and a minimum, which start from the group's range and are refined by least squares."""
    minimums, mean = groups.amin(1, keepdim=True), groups.mean(1, keepdim=True)
    scales = (groups.amax(1, keepdim=True) - minimums) / max_code
    for _ in range(_REFINEMENTS):
        codes = _round((groups - minimums) / scales, max_code)
        middle = codes.mean(1, keepdim=True)
        codes -= middle
        scales = (codes * groups).sum(1, keepdim=True) / codes.square().sum(1, keepdim=True).clamp(min=1e-6)
        minimums = mean - scales * middle
    scales, minimums = scales.half(), minimums.half()
    return Codes(_round((groups - minimums) / scales, max_code).byte(), scales, minimums)


def _round(codes: Tensor, max_code: int) -> Tensor:
    return codes.nan_to_num(0).round().clamp(0, max_code)


def _read_f16(blocks: Tensor, first: int, count: int = 1) -> Tensor:
    return blocks[:, first : first + 2 * count].contiguous().view(torch.float16)


def _nibbles(packed: Tensor) -> Tensor:
    """Returns the low nibbles of the bytes, followed by the high ones."""
    return torch.cat([packed & 15, packed >> 4], dim=-1)


def _q4_k(blocks: Tensor) -> Codes:
    """Unpacks Q4_K, whose eight groups have 6-bit multiples of one scale and one minimum.

    The top two bits for the last four groups are stored in the bytes of the first four.
    """
    scales, minimums, rest = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scales = torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], dim=1)
    minimums = torch.cat([minimums & 63, rest >> 4 | minimums >> 6 << 4], dim=1)
    codes = _nibbles(blocks[:, 16:].reshape(-1, 32))
    return Codes(codes, _read_f16(blocks, 0) * scales, -_read_f16(blocks, 2) * minimums)


class BlockType(NamedTuple):
    format: Format
    nbytes: int
    unpack: Callable[[Tensor], Codes]  # takes [block, byte]


_FP4 = Format(torch.float16, 4, 32, is_fp4=True)
# These stored formats are loaded without being quantized again.
BLOCK_TYPES = {
    "q8_0": BlockType(INT8, 34, lambda b: Codes(b[:, 2:] ^ 128, _read_f16(b, 0))),
    "q4_0": BlockType(Format(torch.float16, 4, 32), 18, lambda b: Codes(_nibbles(b[:, 2:]), _read_f16(b, 0))),
    "q4_1": BlockType(INT4, 20, lambda b: Codes(_nibbles(b[:, 4:]), _read_f16(b, 0), _read_f16(b, 2))),
    "q4_k": BlockType(INT4, 144, _q4_k),
    "mxfp4": BlockType(_FP4, 17, lambda b: Codes(_nibbles(b[:, 1:]), torch.exp2(b[:, :1].float() - 128))),
    "fp4_16": BlockType(_FP4._replace(group=16), 20, lambda b: Codes(_nibbles(b[:, 4:]), _read_f16(b, 0, 2))),
}
