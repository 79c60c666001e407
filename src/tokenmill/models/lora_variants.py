"""Turns PEFT's variants of LoRA into the one form that backends run: a gain, a shift and a low-rank update."""

from collections.abc import Sequence

import numpy as np

from tokenmill.backends.ops import Linear, Origin
from tokenmill.checkpoint.adapter import LowRank, Rescale, StoredAdapter
from tokenmill.checkpoint.tensors import Floats, StoredTensor
from tokenmill.errors import ModelLoadError

# These are the layers that one of a checkpoint's modules is split into.
ModuleLayers = Sequence[tuple[Linear, Origin]]


def updates_for(adapter: StoredAdapter, module: str, parts: ModuleLayers) -> dict[Linear, LowRank]:
    """Returns each layer's update. The adapter's alpha multiplies the whole change that it makes."""
    updates = [_arranged(adapter, module, layer, origin) for layer, origin in parts]
    if adapter.initialization and module in adapter.updates and not parts[0][1].is_embedding:
        updates = _without_initial_values(adapter, parts, updates)
    return {
        layer: _rescaled(adapter, module, layer, origin, update)
        for (layer, origin), update in zip(parts, updates, strict=True)
    }


def _arranged(adapter: StoredAdapter, module: str, layer: Linear, origin: Origin) -> LowRank:
    outputs, inputs = layer.weight.shape
    if update := adapter.updates.get(module):
        return LowRank(_for_inputs(origin, update.lora_a), origin.arrange(update.lora_b), update.scale)
    if replacement := adapter.replacements.get(module):  # one factor is the new weight, and the other the identity
        identity = StoredTensor.holding(np.eye(replacement.shape[1], dtype=np.float32))
        lora_a, lora_b = (replacement.transposed(), identity) if origin.is_embedding else (identity, replacement)
        return LowRank(lora_a, lora_b, 1)
    return _holding(np.zeros((1, inputs), np.float32), np.zeros((outputs, 1), np.float32), 1)


def _without_initial_values(adapter: StoredAdapter, parts: ModuleLayers, updates: Sequence[LowRank]) -> list[LowRank]:
    """Subtracts the initial update that PiSSA and OLoRA took out of the weight, which doubles the rank."""
    weights = [layer.weight for layer, _ in parts]
    is_quantized = any(weight.is_quantized for weight in weights)
    if adapter.initialization == "pissa" and is_quantized:  # rounding can swap singular vectors
        raise ModelLoadError(
            f"{adapter.path}: init_lora_weights is pissa, which needs the model's unquantized weights; use those, or "
            "save the adapter with PEFT's path_initial_model_for_weight_conversion"
        )
    matrix = np.concatenate([weight.to_float32() for weight in weights])
    lora_a, scale = updates[0].lora_a.to_float32(), updates[0].scale
    if adapter.initialization == "pissa":
        left, right = _principal_part(matrix, len(lora_a))
    else:
        first_inputs = StoredTensor.holding(np.eye(len(lora_a), matrix.shape[1], dtype=np.float32))
        basis = np.linalg.qr(matrix @ _for_inputs(parts[0][1], first_inputs).to_float32().T).Q
        left, right = basis * scale, basis.T @ matrix
    lefts = np.split(left, np.cumsum([weight.shape[0] for weight in weights[:-1]], dtype=int))
    return [
        _holding(np.vstack([lora_a, right]), np.hstack([update.lora_b.to_float32() * scale, -rows]), 1)
        for update, rows in zip(updates, lefts, strict=True)
    ]


def _principal_part(matrix: Floats, rank: int) -> tuple[Floats, Floats]:
    """Returns two factors of the truncated SVD, by way of the smaller Gram matrix, which is the quicker way."""
    if matrix.shape[0] < matrix.shape[1]:
        left, right = _principal_part(matrix.T, rank)
        return right.T, left.T
    precise = matrix.astype(np.float64)
    vectors = np.linalg.eigh(precise.T @ precise).eigenvectors[:, -rank:].astype(np.float32)
    return matrix @ vectors, vectors.T


def _rescaled(adapter: StoredAdapter, module: str, layer: Linear, origin: Origin, update: LowRank) -> LowRank:
    if module not in adapter.rescaled_modules:
        return update._replace(scale=update.scale * adapter.alpha)
    outputs = layer.weight.shape[0]
    gain = np.full(outputs, 0 if module in adapter.replacements else 1, np.float32)
    if magnitude := adapter.magnitudes.get(module):
        lora_b = update.lora_b.to_float32()
        merged = layer.weight.to_float32() + (lora_b * update.scale) @ update.lora_a.to_float32()
        norms = np.linalg.norm(merged, axis=1)
        gain = np.divide(origin.arrange(magnitude).to_float32(), norms, out=gain, where=norms > 0)
        update = update._replace(lora_b=StoredTensor.holding(lora_b * gain[:, None]))

    # The layer has added its bias by the time that the gain applies.
    old_bias = layer.bias.to_float32() if layer.bias else np.zeros(outputs, np.float32)
    trained = adapter.biases.get(module)
    new_bias = origin.arrange(trained).to_float32() if trained else old_bias
    shift = new_bias - gain * old_bias
    if lora_bias := adapter.lora_biases.get(module):
        shift += adapter.updates[module].scale * origin.arrange(lora_bias).to_float32()
    alpha = np.float32(adapter.alpha)
    rescale = Rescale(alpha * gain + (1 - alpha), alpha * shift)
    return update._replace(scale=update.scale * adapter.alpha, rescale=rescale)


def _for_inputs(origin: Origin, matrix: StoredTensor) -> StoredTensor:
    """Puts a matrix's columns in the order of the layer's inputs."""
    if origin.input_order is None:
        return matrix
    return StoredTensor.holding(matrix.to_float32().take(origin.input_order, axis=1), matrix.name)


def _holding(lora_a: Floats, lora_b: Floats, scale: float) -> LowRank:
    return LowRank(StoredTensor.holding(lora_a), StoredTensor.holding(lora_b), scale)
