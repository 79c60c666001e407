"""Packs a model's matrices into the layouts that the CPU kernels read."""

import mmap
from collections.abc import Container, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenmill.arithmetic import round_up
from tokenmill.backends.cpu import _native, grids
from tokenmill.backends.cpu._native import Format
from tokenmill.backends.cpu.importance import Importance
from tokenmill.backends.cpu.weight_cache import WeightCache
from tokenmill.backends.ops import Linear
from tokenmill.backends.weight_formats import FormatPolicy
from tokenmill.checkpoint import dtypes
from tokenmill.checkpoint.tensors import StoredTensor
from tokenmill.resources import reserve_pages

_ALIGNMENT = 64
_FORMATS = {name: Format[grids.PACKED_FORMATS.get(name, name)] for name in (*Format.__members__, *grids.PACKED_FORMATS)}
_FORMAT_BITS = {name: _native.format_bits(format) for name, format in _FORMATS.items()}


@dataclass(frozen=True)
class _Placement:
    format: Format
    span: slice
    input_importance: Importance


class PackedWeights:
    """Holds all the matrices in one buffer, in the order in which a step reads them."""

    def __init__(
        self, uses: Iterable[tuple[Linear, Importance]], weight_format: str, held: Container[StoredTensor] = ()
    ) -> None:
        """Plans the buffer, leaving out the tensors that are already `held` by another model."""
        self._placements: dict[StoredTensor, _Placement] = {}
        self.nbytes = 0
        policy = FormatPolicy(weight_format, _FORMAT_BITS)
        last_uses = {layer.weight: (layer, importance) for layer, importance in uses if layer.weight not in held}
        for tensor, (layer, importance) in last_uses.items():
            packed_format = _FORMATS[policy.choose(layer)]
            size = _native.packed_bytes(packed_format, *tensor.shape)
            self._placements[tensor] = _Placement(packed_format, slice(self.nbytes, self.nbytes + size), importance)
            self.nbytes += round_up(size, _ALIGNMENT)
        policy.warn(layer for layer, _ in last_uses.values())

    def __contains__(self, tensor: object) -> bool:
        return tensor in self._placements

    @property
    def is_quantized(self) -> bool:
        return any(placement.format.name not in dtypes.FLOAT_TYPES for placement in self._placements.values())

    def size_of(self, tensor: StoredTensor) -> int:
        span = self._placements[tensor].span if tensor in self else slice(0, 0)
        return int(span.stop - span.start)

    def load(self, device: _native.Device, tier: str) -> dict[StoredTensor, _native.Matrix]:
        """Maps the packed weights from the disk cache, or else packs and caches them."""
        cache = WeightCache()
        recipe = [(t.name, t.dtype, t.shape, p.format.name) for t, p in self._placements.items()]
        sources = list(dict.fromkeys(file for tensor in self._placements for file in tensor.files))
        entry = cache.entry_for(sources, repr((tier, recipe)))
        pages = cache.read(entry, self.nbytes) if entry else None
        if pages is None:
            pages = self._pack_all(device)
            if entry:
                cache.write(entry, pages)
        if entry and sources:
            cache.note_use(entry, sources[0])
        self.buffer = np.frombuffer(pages, np.uint8)
        return {t: _native.Matrix(self.buffer[p.span], p.format, *t.shape) for t, p in self._placements.items()}

    def _pack_all(self, device: _native.Device) -> mmap.mmap:
        pages = reserve_pages(self.nbytes)
        for tensor, placement in self._placements.items():
            _pack(device, tensor, placement, np.frombuffer(pages, np.uint8)[placement.span])
        return pages


def _pack(device: _native.Device, tensor: StoredTensor, placement: _Placement, packed: NDArray[np.uint8]) -> None:
    target, inputs = placement.format, tensor.shape[1]
    is_kept = _FORMATS.get(tensor.dtype) is target
    needs_no_decoding = is_kept or tensor.dtype in dtypes.FLOAT_TYPES
    source_format = _FORMATS[tensor.dtype] if needs_no_decoding else Format.f32
    uses_importance = not is_kept and target is not Format.q8_0
    importance = placement.input_importance() if uses_importance else np.ones(inputs, np.float32)
    for rows, data in tensor.slices():
        source = data if needs_no_decoding else dtypes.to_float32(data, tensor.dtype).view(np.uint8).reshape(-1)
        if is_kept and tensor.dtype in grids.PACKED_FORMATS:
            source = grids.unpack(data, tensor.dtype)
        size = _native.packed_bytes(target, rows, inputs)
        _native.pack(device, source, source_format, rows, importance, target, packed[:size])
        packed = packed[size:]
