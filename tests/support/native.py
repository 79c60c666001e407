"""Runs single kernels on NumPy arrays."""

import os

import numpy as np

from tokenmill.backends.backend import Chunk
from tokenmill.backends.cpu import _native
from tokenmill.checkpoint.dtypes import numpy_type

TIERS = _native.supported_tiers()
# Beside 8-bit weights, only avx2 keeps 16 bits of an activation. The other tiers keep 8, as llama.cpp does.
HAS_WIDE_ACTIVATIONS = (os.environ.get("TOKENMILL_ISA") or TIERS[0]) == "avx2"


def pack_bytes(device, stored, source, packed_format, outputs, inputs, importance=None):
    source, packed_format = _native.Format[source], _native.Format[packed_format]
    packed = np.empty(_native.packed_bytes(packed_format, outputs, inputs), np.uint8)
    importance = np.ones(inputs, np.float32) if importance is None else importance
    _native.pack(device, stored.view(np.uint8).reshape(-1), source, outputs, importance, packed_format, packed)
    return _native.Matrix(packed, packed_format, outputs, inputs)


def pack(device, values, source="f32", packed_format=None, importance=None):
    stored = values.astype(numpy_type(source))
    return pack_bytes(device, stored, source, packed_format or source, *values.shape, importance)


def weights(matrix, bias=()):
    return _native.Weights(matrix, list(map(float, bias)))


def activation(function, factor=1, limit=0):
    return _native.Activation(_native.Function[function], factor, limit)


def placed(layer, count):
    """A cache or a state in a pool of its own, which is full of NaNs, as stale memory might be."""
    layer.place(np.full(count * layer.nbytes, 0xFF, np.uint8), layer.nbytes, 0)
    return layer


class Rig:
    """A program whose inputs are tables of rows: token i stands for row i."""

    def __init__(self, tier, threads=2, max_tokens=512):
        self.device = _native.Device(tier, threads)
        self.program = _native.Program(self.device, max_tokens)

    def rows_of(self, matrix, width):
        tensor = self.program.tensor(width, False)
        self.program.embed(matrix, _native.Index.token, tensor)
        return tensor

    def input(self, values):
        return self.rows_of(pack(self.device, values), values.shape[1])

    def output(self, width):
        return self.program.tensor(width, False)

    def run(self, tensor, rows, first_position=0, blocks=None, states=()):
        rows = list(rows)
        blocks = list(range((first_position + len(rows)) // 16 + 1)) if blocks is None else blocks
        self.program.run([Chunk(rows, first_position, 0, [blocks], states)])
        return self.program.view(tensor).copy()


def unpack(tier, matrix, shape):
    rig = Rig(tier, max_tokens=shape[0])
    return rig.run(rig.rows_of(matrix, shape[1]), range(shape[0]))
