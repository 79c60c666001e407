"""Packs an adapter's updates for a program."""

from collections.abc import Mapping

import ml_dtypes
import numpy as np

from tokenmill.backends.cpu import _native
from tokenmill.backends.ops import Linear
from tokenmill.checkpoint.adapter import LowRank


def pack_adapter(
    device: _native.Device,
    program: _native.Program,
    sites: Mapping[Linear, int],
    updates: Mapping[Linear, LowRank],
    *,
    is_narrow: bool,
) -> _native.Adapter:
    """Narrow weights are bf16, whose rounding is lost in that of a quantized model."""
    format, dtype = (_native.Format.bf16, ml_dtypes.bfloat16) if is_narrow else (_native.Format.f32, np.float32)
    packed = []
    for layer, update in updates.items():
        (outputs, inputs), odd = layer.weight.shape, update.reduction.shape[0] % 2
        reduction = np.pad(update.reduction.to_float32(), ((0, odd), (0, 0))).astype(dtype)
        rank, importance = len(reduction), np.ones(inputs, np.float32)
        panels = np.empty(_native.packed_bytes(format, rank, inputs), np.uint8)
        _native.pack(device, reduction.view(np.uint8).reshape(-1), format, rank, importance, format, panels)

        expansion = np.pad(update.expansion.to_float32() * update.scale, ((0, -outputs % _native.GROUP), (0, odd)))
        words = expansion.astype(dtype, order="C").view(np.uint32)
        by_group = words.reshape(-1, _native.GROUP, words.shape[1]).swapaxes(1, 2).flatten()
        packed.append((sites[layer], _native.Matrix(panels, format, rank, inputs), by_group, is_narrow))
    return _native.Adapter(program, packed)
