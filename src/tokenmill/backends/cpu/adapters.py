"""Packs a LoRA adapter into the layout that the CPU kernels read."""

from collections.abc import Mapping

import numpy as np

from tokenmill.arithmetic import round_up
from tokenmill.backends.cpu import _native
from tokenmill.backends.ops import Linear
from tokenmill.checkpoint.adapter import LowRank
from tokenmill.checkpoint.dtypes import numpy_type
from tokenmill.resources import reserve_pages


def pack_adapter(
    device: _native.Device,
    program: _native.Program,
    sites: Mapping[Linear, int],
    updates: Mapping[Linear, LowRank],
    *,
    is_narrow: bool,
) -> _native.Adapter:
    """Packs the updates into one buffer. With `is_narrow` they are bf16, whose error a quantized model hides."""
    format = _native.Format.bf16 if is_narrow else _native.Format.f32
    dtype = numpy_type(format.name)

    def lora_a_shape(layer: Linear) -> tuple[int, int]:
        rank, inputs = round_up(updates[layer].lora_a.shape[0], 2), layer.weight.shape[1]
        return (inputs, rank) if _is_embedding(layer) else (rank, inputs)

    def sizes(layer: Linear) -> tuple[int, int]:
        outputs, rank = layer.weight.shape[0], round_up(updates[layer].lora_a.shape[0], 2)
        lora_b_bytes = round_up(outputs, _native.GROUP) * rank * dtype.itemsize
        return _native.packed_bytes(format, *lora_a_shape(layer)), lora_b_bytes

    remaining, packed = np.frombuffer(reserve_pages(sum(sum(sizes(layer)) for layer in updates)), np.uint8), []
    for layer in sorted(updates, key=sites.__getitem__):
        update, outputs, (rows, columns) = updates[layer], layer.weight.shape[0], lora_a_shape(layer)
        panels, groups, remaining = np.split(remaining, np.cumsum(sizes(layer)))
        pad = update.lora_a.shape[0] % 2
        lora_a = np.pad(update.lora_a.to_float32(), ((0, pad), (0, 0)))
        stored = (lora_a.T if _is_embedding(layer) else lora_a).astype(dtype, order="C").view(np.uint8)
        _native.pack(device, stored.reshape(-1), format, rows, np.ones(columns, np.float32), format, panels)

        lora_b = np.pad(update.lora_b.to_float32() * update.scale, ((0, -outputs % _native.GROUP), (0, pad)))
        by_output, words = lora_b.astype(dtype, order="C").view(np.uint32), groups.view(np.uint32)
        words[:] = by_output.reshape(-1, _native.GROUP, by_output.shape[1]).swapaxes(1, 2).reshape(-1)
        packed.append((sites[layer], _native.Matrix(panels, format, rows, columns), words, is_narrow))
    adapter = _native.Adapter(program, packed)
    for layer, update in updates.items():
        if update.rescale:
            program.rescale(adapter, sites[layer], *update.rescale)
    return adapter


def _is_embedding(layer: Linear) -> bool:
    """Tells whether the layer is the embedding, whose lora_a is packed as a table with a row for each token."""
    return layer.origin is not None and layer.origin.is_embedding
