"""Matches an adapter's modules to a model's layers, which may be parts of them or have their rows in another order."""

import re
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from tokenmill.backends.ops import Linear, Origin
from tokenmill.checkpoint.adapter import LowRank, StoredAdapter
from tokenmill.errors import ModelLoadError
from tokenmill.models.registry import NOT_FOR_TEXT

# An adapter may have been trained on the model in another wrapping than its checkpoint has.
_WRAPPING = re.compile(r"^((base_model|model|language_model|text_model|transformer)\.)*")


def fit_adapter(
    adapter: StoredAdapter, layers: Iterable[Linear], *, has_encoder: bool = False
) -> dict[Linear, LowRank]:
    by_module: defaultdict[str, list[tuple[Linear, Origin]]] = defaultdict(list)
    for layer in layers:
        if layer.origin:
            by_module[_WRAPPING.sub("", layer.origin.module)].append((layer, layer.origin))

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
            fitted[layer] = update._replace(expansion=origin.arrange(update.expansion))
    if not fitted:
        raise ModelLoadError(f"{adapter.path} changes no layer of the text model; leave it out")

    for module, saved in adapter.base_weights.items():
        parts = by_module[_WRAPPING.sub("", module)]
        if not (parts and np.array_equal(parts[0][0].weight.to_float32(), saved.to_float32())):
            raise ModelLoadError(f"{adapter.path}: {saved.name} differs from the model's own weight; merge the two")
    return fitted


def _check_shapes(adapter: StoredAdapter, update: LowRank, outputs: int, inputs: int) -> None:
    rank = update.reduction.shape[0]
    for tensor, shape in ((update.reduction, (rank, inputs)), (update.expansion, (outputs, rank))):
        if tensor.shape != shape:
            raise ModelLoadError(
                f"{adapter.path}: {tensor.name} has the shape {list(tensor.shape)}, but this model needs "
                f"{list(shape)}; check that the adapter was made for it"
            )
