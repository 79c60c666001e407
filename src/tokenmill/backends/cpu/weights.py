"""Chooses each matrix's format, and packs it."""

import logging
import mmap
from collections.abc import Container, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu._native import Format
from tokenmill.backends.cpu.loudness import Loudness
from tokenmill.backends.cpu.memory import reserve, round_up
from tokenmill.backends.cpu.weight_cache import WeightCache
from tokenmill.backends.ops import Linear
from tokenmill.checkpoint import dtypes
from tokenmill.checkpoint.tensors import StoredTensor

logger = logging.getLogger(__name__)

_ALIGNMENT = 64
_TARGETS = {
    "int8": {"plain": Format.q8_0, "sensitive": Format.q8_0},
    "int4": {"plain": Format.q4_k, "sensitive": Format.q5_k},
}


@dataclass(frozen=True)
class _Placement:
    format: Format
    span: slice
    input_loudness: Loudness


class PackedWeights:
    """All the matrices in one buffer, in the order in which a step reads them."""

    def __init__(
        self, uses: Iterable[tuple[Linear, Loudness]], weight_format: str, held: Container[StoredTensor] = ()
    ) -> None:
        """Those that are `held` elsewhere are left out."""
        self._placements: dict[StoredTensor, _Placement] = {}
        self.nbytes = 0
        for tensor, (layer, loudness) in {use[0].weight: use for use in uses if use[0].weight not in held}.items():
            packed_format = _choose_format(layer, weight_format)
            size = _native.packed_bytes(packed_format, *tensor.shape)
            self._placements[tensor] = _Placement(packed_format, slice(self.nbytes, self.nbytes + size), loudness)
            self.nbytes += round_up(size, _ALIGNMENT)
        self._report(weight_format)

    def __contains__(self, tensor: object) -> bool:
        return tensor in self._placements

    @property
    def is_quantized(self) -> bool:
        return any(placement.format.name not in dtypes.FLOAT_TYPES for placement in self._placements.values())

    def size_of(self, tensor: StoredTensor) -> int:
        span = self._placements[tensor].span if tensor in self else slice(0, 0)
        return int(span.stop - span.start)

    def load(self, device: _native.Device, tier: str) -> dict[StoredTensor, _native.Matrix]:
        cache = WeightCache()
        recipe = [(t.name, t.dtype, t.shape, p.format.name) for t, p in self._placements.items()]
        sources = list(dict.fromkeys(file for tensor in self._placements for file in tensor.files))
        entry = cache.entry_for(sources, repr((tier, recipe)))
        pages = cache.read(entry, self.nbytes) if entry else None
        if pages is None:
            pages = self._pack_all(device)
            if entry:
                cache.write(entry, pages, sources)
        self.buffer = np.frombuffer(pages, np.uint8)
        return {t: _native.Matrix(self.buffer[p.span], p.format, *t.shape) for t, p in self._placements.items()}

    def _pack_all(self, device: _native.Device) -> mmap.mmap:
        pages = reserve(self.nbytes)
        for tensor, placement in self._placements.items():
            _pack(device, tensor, placement, np.frombuffer(pages, np.uint8)[placement.span])
        return pages

    def _report(self, weight_format: str) -> None:
        stored = {tensor.dtype for tensor in self._placements}
        if foreign := stored - set(Format.__members__):
            logger.warning("no kernel reads %s, so those tensors are widened to int8", _names(foreign))
        kept = {t.dtype for t, p in self._placements.items() if t.dtype == p.format.name} - dtypes.FLOAT_TYPES.keys()
        if kept and weight_format != "stored":
            logger.warning(
                "tensors in %s are already as narrow as %s, and stay as they are", _names(kept), weight_format
            )


def _names(types: set[str]) -> str:
    return ", ".join(sorted(types)).upper()


def _choose_format(layer: Linear, weight_format: str) -> Format:
    stored = Format.q8_0 if layer.weight.was_quantized else Format.__members__.get(layer.weight.dtype)
    if stored is None:  # rounding it to 4 bits a second time would lose as much again
        return Format.q8_0
    if weight_format == "stored" or layer.precision == "exact":
        return stored
    target = _TARGETS[weight_format][layer.precision]
    return target if _native.format_bits(target) < _native.format_bits(stored) else stored


def _pack(device: _native.Device, tensor: StoredTensor, placement: _Placement, packed: NDArray[np.uint8]) -> None:
    target, inputs = placement.format, tensor.shape[1]
    direct = tensor.dtype == target.name or tensor.dtype in dtypes.FLOAT_TYPES
    source_format = Format[tensor.dtype] if direct else Format.f32
    fitted = tensor.dtype != target.name and target is not Format.q8_0
    importance = placement.input_loudness() if fitted else np.ones(inputs, np.float32)
    for rows, data in tensor.slices():
        source = data if direct else dtypes.to_float32(data, tensor.dtype).view(np.uint8).reshape(-1)
        size = _native.packed_bytes(target, rows, inputs)
        _native.pack(device, source, source_format, rows, importance, target, packed[:size])
        packed = packed[size:]
