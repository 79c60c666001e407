"""Matches an adapter's modules to a model's layers, which may be parts of them or have their rows in another order."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import accumulate

import numpy as np

from tokenmill.backends.ops import Linear, Origin
from tokenmill.checkpoint.adapter import LowRank, StoredAdapter
from tokenmill.checkpoint.dtypes import FLOAT_TYPES
from tokenmill.checkpoint.tensors import StoredTensor
from tokenmill.errors import ModelLoadError
from tokenmill.models.registry import NOT_FOR_TEXT
from tokenmill.models.scope import HeadOrigin

# An adapter may have been trained on the model in another wrapping than its checkpoint has.
_WRAPPING = re.compile(r"^((base_model|model|language_model|text_model|transformer)\.)*")
# The relative error of a row that was rounded to BF16, and of one that was quantized to 4 bits.
_FLOAT_ERROR, _QUANTIZED_ERROR = 2**-8, 2**-2
_COMPARED_ROWS = 4096


def fit_adapter(
    adapter: StoredAdapter, layers: Iterable[Linear], *, has_encoder: bool = False
) -> dict[Linear, LowRank]:
    by_module: defaultdict[str, list[tuple[Linear, Origin]]] = defaultdict(list)
    for layer in layers:
        if layer.origin:
            by_module[_WRAPPING.sub("", layer.origin.module)].append((layer, layer.origin))
    _add_fused_attention(by_module)

    fitted = {}
    for module, update in adapter.updates.items():
        parts = by_module[_WRAPPING.sub("", module)]
        if not parts and (has_encoder or not NOT_FOR_TEXT.search(module)):
            raise ModelLoadError(
                f"{adapter.path}: {update.reduction.name} is for a layer that this model lacks or cannot adapt; "
                "check that the adapter was made for it, or merge the two"
            )
        for layer, origin in parts:
            _check_shapes(adapter, update, origin.outputs, layer.weight.shape[1])
            fitted[layer] = LowRank(
                _for_inputs(origin, update.reduction), origin.arrange(update.expansion), update.scale
            )
    if not fitted:
        raise ModelLoadError(f"{adapter.path} changes no layer of the text model; leave it out")

    for module, saved in adapter.base_weights.items():
        weight = _base_weight(by_module, _WRAPPING.sub("", module))
        if weight and weight.shape != saved.shape:
            raise ModelLoadError(
                f"{adapter.path}: {saved.name} has the shape {list(saved.shape)}, and the model's has "
                f"{list(weight.shape)}, as when tokens were added for training; merge the two"
            )
        if not (weight and _is_same_but_for_rounding(weight, saved)):
            raise ModelLoadError(f"{adapter.path}: {saved.name} differs from the model's own weight; merge the two")
    return fitted


def _add_fused_attention(by_module: dict[str, list[tuple[Linear, Origin]]]) -> None:
    """Lets qkv_proj stand for the three layers that a GGUF file's fused matrix is read as."""

    def within(part: Origin, fused: str, outputs: int, start: int) -> Origin:
        rows = slice(start, start + part.outputs)
        return Origin(fused, outputs, lambda tensor: part.arrange(tensor.select(rows)))

    for prefix in [module.removesuffix("q_proj") for module in by_module if module.endswith(".q_proj")]:
        modules = [by_module.get(f"{prefix}{letter}_proj", []) for letter in "qkv"]
        if all(modules):
            *starts, outputs = accumulate((parts[0][1].outputs for parts in modules), initial=0)
            by_module[prefix + "qkv_proj"] = [
                (layer, within(origin, prefix + "qkv_proj", outputs, start))
                for parts, start in zip(modules, starts, strict=True)
                for layer, origin in parts
            ]


def _for_inputs(origin: Origin, matrix: StoredTensor) -> StoredTensor:
    """Puts a matrix's columns in the order of the layer's inputs."""
    if origin.input_order is None:
        return matrix
    return StoredTensor.holding(matrix.to_float32().take(origin.input_order, axis=1), matrix.name)


def _base_weight(by_module: Mapping[str, list[tuple[Linear, Origin]]], module: str) -> StoredTensor | None:
    if module.endswith(("embed_tokens", "wte")):
        origins = (origin for _, origin in by_module.get("lm_head", ()))
        return next((origin.embedding for origin in origins if isinstance(origin, HeadOrigin)), None)
    return next((layer.weight for layer, _ in by_module.get(module, ())), None)


def _is_same_but_for_rounding(weight: StoredTensor, saved: StoredTensor) -> bool:
    """The adapter may have been trained in another float type, and the model may have been quantized since."""
    is_quantized = weight.was_quantized or weight.dtype not in FLOAT_TYPES
    is_frozen = ".base_layer." in saved.name  # any other may have been trained, by less than a quantizer's error
    tolerance = _QUANTIZED_ERROR if is_quantized and is_frozen else _FLOAT_ERROR
    for start in range(0, weight.shape[0], _COMPARED_ROWS):
        rows = slice(start, start + _COMPARED_ROWS)
        expected, actual = saved.select(rows).to_float32(), weight.select(rows).to_float32()
        errors, sizes = np.linalg.norm(actual - expected, axis=1), np.linalg.norm(expected, axis=1)
        if (errors > tolerance * np.maximum(sizes, sizes.mean())).any():
            return False
    return True


def _check_shapes(adapter: StoredAdapter, update: LowRank, outputs: int, inputs: int) -> None:
    rank = update.reduction.shape[0]
    for tensor, shape in ((update.reduction, (rank, inputs)), (update.expansion, (outputs, rank))):
        if tensor.shape != shape:
            raise ModelLoadError(
                f"{adapter.path}: {tensor.name} has the shape {list(tensor.shape)}, but this model needs "
                f"{list(shape)}; check that the adapter was made for it"
            )
