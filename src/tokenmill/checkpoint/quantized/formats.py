"""Replaces each group of a checkpoint's tensors that holds a quantized weight with that weight."""

import logging
import re
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from tokenmill.checkpoint.quantized import floats, integers
from tokenmill.checkpoint.quantized.parts import WeightParts
from tokenmill.checkpoint.quantized.settings import Layout, QuantConfig
from tokenmill.checkpoint.tensors import StoredTensor
from tokenmill.errors import ModelLoadError

logger = logging.getLogger(__name__)


class _Format(NamedTuple):
    layout: Layout
    codes: re.Pattern[str]  # the name of the tensor of codes, whose first group is the stem of its parts' names
    types: Collection[str]
    read: Callable[[WeightParts, QuantConfig], StoredTensor]
    ending: str = ""  # after the stem, in the weight's name


_WEIGHT = r"(.+\.(?:weight|experts\.gate_up_proj|experts\.down_proj))"
_FORMATS = (
    _Format("awq", re.compile(r"(.+)\.qweight"), ["i32"], integers.read_awq, ".weight"),
    _Format("gptq", re.compile(r"(.+)\.qweight"), ["i32"], integers.read_gptq, ".weight"),
    _Format("gpt-oss", re.compile(r"(.+)_blocks"), ["u8"], floats.read_gpt_oss, ".weight"),
    _Format("scaled", re.compile(f"{_WEIGHT}_packed"), ["i32"], integers.read_packed),
    _Format("scaled", re.compile(_WEIGHT), ["i8"], integers.read_signed),
    _Format("scaled", re.compile(_WEIGHT), floats.FP8_TYPES, floats.read_fp8),
    _Format("scaled", re.compile(f"{_WEIGHT}(?:_packed)?"), ["u8"], floats.read_fp4),
)
# For rounding activations and the KV cache, which the kernels do in their own way.
_FOR_ACTIVATIONS = re.compile(
    r"[._]((input|output|activation)_(global_scale|scale|scale_ub|zero_point)|(q|k|v|kv|prob)_(scale|zero_point))$"
    r"|_proj\.[kv]_bias$"
)
# A tensor like this changes a weight's values, so none may be left over.
_FOR_WEIGHTS = re.compile(
    r"(\.weight|_proj)_(weight_)?(scale|global_scale|zero_point|packed|g_idx|blocks)"
    r"|\.(qweight|qzeros|scales|g_idx|pre_quant_scale)$|svdquant"
)
_DROPPED_WARNING = "%d scales of activations or the KV cache are not needed, such as %r"
_WIDENED_WARNING = "%d 4-bit weights, such as %r, are widened to int8, as their groups are not runs of a multiple of 32"


def assemble_weights(stored: Mapping[str, StoredTensor], settings: QuantConfig) -> dict[str, StoredTensor]:
    weights: dict[str, StoredTensor] = {}
    used: set[str] = set()
    widened = []
    candidates = [candidate for candidate in _FORMATS if candidate.layout == settings.layout]
    for weight_format in candidates:
        for codes in stored.values():
            if codes.dtype not in weight_format.types or not (match := weight_format.codes.fullmatch(codes.name)):
                continue
            name, parts = match[1] + weight_format.ending, WeightParts(stored, match[1], codes)
            if name != codes.name and name in stored:
                raise ModelLoadError(f"{codes.files[0].path} has both {name!r} and {codes.name!r}; keep only one")
            weights[name] = weight_format.read(parts, settings)
            used.update(parts.used)
            if parts.is_widened:
                widened.append(name)

    dropped = {name for name in stored if _FOR_ACTIVATIONS.search(name)}
    others = {name: tensor for name, tensor in stored.items() if name not in used and name not in dropped}
    if left := [name for name in others if _FOR_WEIGHTS.search(name)]:
        raise ModelLoadError(
            f"{others[left[0]].files[0].path}: {left[0]!r} is no part of a supported format with this config; "
            "check that the config and the weights belong together"
        )
    if dropped:
        logger.warning(_DROPPED_WARNING, len(dropped), min(dropped))
    if widened:
        logger.warning(_WIDENED_WARNING, len(widened), min(widened))
    return others | weights
