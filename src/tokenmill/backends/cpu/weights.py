"""Packs a model's matrices into the kernels' formats."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu.memory import reserve, round_up
from tokenmill.backends.ops import Linear
from tokenmill.checkpoint.tensors import StoredTensor

_ALIGNMENT = 64
_PANEL_ROWS = 16
_SLICE_BYTES = 16 * 2**20  # how much of the source is in memory at a time


@dataclass(frozen=True)
class Placement:
    format: _native.Format
    span: slice


class PackedWeights:
    """All the matrices in one buffer, in the order in which a step reads them."""

    def __init__(self, layers: Iterable[Linear], weight_format: str) -> None:
        self._placements: dict[StoredTensor, Placement] = {}
        self.nbytes = 0
        for layer in layers:
            if layer.weight not in self._placements:
                packed_format = _choose_format(layer, weight_format)
                size = _native.packed_bytes(packed_format, *layer.weight.shape)
                self._placements[layer.weight] = Placement(
                    packed_format, slice(self.nbytes, self.nbytes + size)
                )
                self.nbytes += round_up(size, _ALIGNMENT)

    def load(self, device: _native.Device) -> dict[StoredTensor, _native.Matrix]:
        buffer = np.frombuffer(reserve(self.nbytes), np.uint8)
        for tensor, placement in self._placements.items():
            _pack(device, tensor, placement.format, buffer[placement.span])
        return {
            tensor: _native.Matrix(buffer[placement.span], placement.format, *tensor.shape)
            for tensor, placement in self._placements.items()
        }


def _choose_format(layer: Linear, weight_format: str) -> _native.Format:
    return _native.Format[layer.weight.dtype if weight_format == "stored" else "q8_0"]


def _pack(
    device: _native.Device, tensor: StoredTensor, packed_format: _native.Format, packed: NDArray[np.uint8]
) -> None:
    outputs, inputs = tensor.shape
    step = round_up(max(_SLICE_BYTES * outputs // tensor.nbytes, 1), _PANEL_ROWS)
    for start in range(0, outputs, step):
        rows = min(step, outputs - start)
        size = _native.packed_bytes(packed_format, rows, inputs)
        source = tensor.read_rows(start, start + rows)
        _native.pack(device, source, _native.Format[tensor.dtype], rows, inputs, packed_format, packed[:size])
        packed = packed[size:]
        tensor.drop_pages()
