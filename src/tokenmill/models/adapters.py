"""Matches an adapter's modules to a model's layers, which may be parts of them or have their rows in another order."""

import re
from collections.abc import Iterable
from itertools import accumulate

import numpy as np

from tokenmill.backends.ops import Linear, Origin
from tokenmill.checkpoint.adapter import LowRank, StoredAdapter
from tokenmill.checkpoint.tensors import StoredTensor
from tokenmill.errors import ModelLoadError
from tokenmill.models.building import NOT_FOR_TEXT
from tokenmill.models.decoder import EMBEDDING_MODULE
from tokenmill.models.lora_variants import ModuleLayers, updates_for

# An adapter may have been trained on the model under other wrapper classes, which prefix its module names.
_WRAPPER_PREFIXES = re.compile(r"^((base_model|model|language_model|text_model|transformer|backbone)\.)*")
# These are the relative errors of a row that was rounded to BF16, and of one that was quantized to 4 bits.
_FLOAT_ERROR, _QUANTIZED_ERROR = 2**-8, 2**-2
_COMPARED_ROWS = 4096


def fit_adapter(
    adapter: StoredAdapter, layers: Iterable[Linear], *, has_encoder: bool = False
) -> dict[Linear, LowRank]:
    """Returns the adapter's update for each layer that it changes, and raises if it does not fit the model."""
    by_module: dict[str, list[tuple[Linear, Origin]]] = {}
    for layer in layers:
        if layer.origin:
            by_module.setdefault(_plain_name(layer.origin.module), []).append((layer, layer.origin))
    _add_fused_attention(by_module)
    for module, saved in adapter.base_weights.items():
        _check_base_weight(adapter, saved, by_module.get(_plain_name(module)))

    matched = {}
    changed = adapter.rescaled_modules | {module: update.lora_a for module, update in adapter.updates.items()}
    for module, tensor in changed.items():
        if parts := by_module.get(_plain_name(module)):
            _check_shapes(adapter, module, *parts[0])
            matched[module] = parts
        elif has_encoder or not NOT_FOR_TEXT.search(module):
            raise ModelLoadError(
                f"{adapter.path}: {tensor.name} is for a layer that this model lacks, or that cannot be adapted, such "
                "as a norm, a routed expert or part of a vision encoder; check that the adapter was made for this "
                "model, or merge the two"
            )
    if not matched:
        raise ModelLoadError(f"{adapter.path} changes no layer of the text model; leave it out")
    updates: dict[Linear, LowRank] = {}
    for module, parts in matched.items():
        updates |= updates_for(adapter, module, parts)
    return updates


def _plain_name(module: str) -> str:
    name = _WRAPPER_PREFIXES.sub("", module)
    return EMBEDDING_MODULE if name in ("wte", "decoder.embed_tokens", "embeddings") else name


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


def _check_base_weight(adapter: StoredAdapter, saved: StoredTensor, parts: ModuleLayers | None) -> None:
    weight = _stored_weight(*parts[0]) if parts else None
    if weight:
        _check_vocabulary(adapter, saved, weight)
    if not (weight and _is_same_but_for_rounding(weight, saved)):
        raise ModelLoadError(f"{adapter.path}: {saved.name} differs from the model's own weight; merge the two")


def _stored_weight(layer: Linear, origin: Origin) -> StoredTensor:
    return origin.table or layer.weight


def _check_vocabulary(adapter: StoredAdapter, saved: StoredTensor, weight: StoredTensor) -> None:
    if weight.shape != saved.shape:
        raise ModelLoadError(
            f"{adapter.path}: {saved.name} has the shape {list(saved.shape)}, and the model's has "
            f"{list(weight.shape)}, as when tokens were added for training; merge the two"
        )


def _is_same_but_for_rounding(weight: StoredTensor, saved: StoredTensor) -> bool:
    """Compares two weights, allowing for training in another float type and for quantization since."""
    is_frozen = ".base_layer." in saved.name or ".original_module." in saved.name
    # A weight that was not frozen may have been trained by less than a quantizer's error, so it must match closely.
    tolerance = _QUANTIZED_ERROR if weight.is_quantized and is_frozen else _FLOAT_ERROR
    for start in range(0, weight.shape[0], _COMPARED_ROWS):
        rows = slice(start, start + _COMPARED_ROWS)
        expected, actual = saved.select(rows).to_float32(), weight.select(rows).to_float32()
        errors, sizes = np.linalg.norm(actual - expected, axis=1), np.linalg.norm(expected, axis=1)
        if (errors > tolerance * np.maximum(sizes, sizes.mean())).any():
            return False
    return True


def _check_shapes(adapter: StoredAdapter, module: str, layer: Linear, origin: Origin) -> None:
    if replacement := adapter.replacements.get(module):
        _check_vocabulary(adapter, replacement, _stored_weight(layer, origin))
    if (bias := adapter.biases.get(module)) and not layer.bias:
        raise ModelLoadError(
            f"{adapter.path}: {bias.name} is for a layer that has no bias in this model; "
            "check that the adapter was made for it"
        )
    vectors = (adapter.magnitudes, adapter.lora_biases, adapter.biases)
    shapes: dict[StoredTensor, tuple[int, ...]] = {}
    shapes |= {by_module[module]: (origin.outputs,) for by_module in vectors if module in by_module}
    if update := adapter.updates.get(module):
        rank = update.lora_a.shape[0]
        shapes |= {update.lora_a: (rank, layer.weight.shape[1]), update.lora_b: (origin.outputs, rank)}
    for tensor, shape in shapes.items():
        if tensor.shape != shape:
            raise ModelLoadError(
                f"{adapter.path}: {tensor.name} has the shape {list(tensor.shape)}, but this model needs "
                f"{list(shape)}; check that the adapter was made for it"
            )
