"""Uploads a model's weights to the GPU, fusing and quantizing them on the way."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenmill.arithmetic import ceil_div
from tokenmill.backends.ops import DiskTable, Linear
from tokenmill.backends.torch.device import Device
from tokenmill.backends.torch.kernels.matmul import Format, Matrix
from tokenmill.backends.torch.quantization import BLOCK_TYPES, INT8, Codes, quantize
from tokenmill.backends.weight_formats import FormatPolicy
from tokenmill.checkpoint import dtypes
from tokenmill.checkpoint.tensors import Bytes, StoredTensor

_FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_META = torch.device("meta")

Layers = tuple[Linear, ...]


class _MatrixPlan(NamedTuple):
    stack: Sequence[Layers]  # for each matrix, the layers that are fused into it
    format: Format


class Weights:
    """Holds a model's weights. It learns which are needed from a first step without rows, before `load`."""

    def __init__(self, device: Device, weight_format: str, primary: "Weights | None" = None) -> None:
        """Starts with no layers, except that the matrices of `primary` are shared with it."""
        self.dtype = torch.float32  # of the activations that go into a matmul
        self.sites: dict[Linear, int] = {}  # each layer's index in an adapter's directory
        self.received_width = 0
        # These come with each step, keyed by their first column. None stands for the hidden states.
        self.inputs: dict[int, DiskTable | None] = {}
        self.has_axes = False
        self._device = device
        self._formats = {name: block_type.format for name, block_type in BLOCK_TYPES.items()}
        for name, stored in _FLOATS.items():
            dtype = device.compute_dtype(stored)
            self._formats[name] = Format(dtype, 8 * dtype.itemsize)
        self._policy = FormatPolicy(weight_format, {name: format.bits for name, format in self._formats.items()})
        self._plans: dict[Layers, list[_MatrixPlan]] = {}
        self._matrices: dict[Layers, list[Matrix]] = dict(primary._matrices) if primary else {}
        self._shares: dict[Layers, float] = {}
        self._vectors: dict[StoredTensor, Tensor] = {}

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for key in self._plans for matrix in self._matrices[key])

    @property
    def bytes_per_step(self) -> int:
        return int(sum(matrix.nbytes * share for key, share in self._shares.items() for matrix in self._matrices[key]))

    def declare(self, stack: Sequence[Layers], share: float) -> None:
        """Plans a stack of matrices, of which a token reads `share`. Adjacent layers of one format are fused."""
        key = stack[0]
        if key not in self._matrices:
            formats = [self._common_format(column) for column in zip(*stack, strict=True)]
            runs = ((format, list(run)) for format, run in groupby(range(len(key)), formats.__getitem__))
            self._plans[key] = [
                _MatrixPlan([row[run[0] : run[-1] + 1] for row in stack], format) for format, run in runs
            ]
            self._matrices[key] = [_allocate(plan, _META) for plan in self._plans[key]]
        self._shares[key] = max(share, self._shares.get(key, 0))

    def matrices(self, layers: Layers) -> list[Matrix]:
        """Returns the matrices of the stack that starts with these layers."""
        return self._matrices[layers]

    def vector(self, tensor: StoredTensor) -> Tensor:
        if tensor not in self._vectors:
            self._vectors[tensor] = torch.tensor(tensor.to_float32(), device=self._device.torch_device)
        return self._vectors[tensor]

    def load(self) -> None:
        sizes: Counter[torch.dtype] = Counter()
        for key, plans in self._plans.items():
            self._matrices[key] = [self._load(plan) for plan in plans]
            for matrix in self._matrices[key]:
                sizes[matrix.format.dtype] += matrix.nbytes
        self.dtype = sizes.most_common(1)[0][0]
        self._policy.warn(layer for key in self._plans for layer in key)

    def _common_format(self, layers: Sequence[Linear]) -> Format:
        formats = {self._formats[self._policy.choose(layer)] for layer in layers}
        return formats.pop() if len(formats) == 1 else INT8

    def _load(self, plan: _MatrixPlan) -> Matrix:
        matrix = _allocate(plan, self._device.torch_device)
        for index, layers in enumerate(plan.stack):
            first = 0
            for layer in layers:
                if matrix.bias is not None and layer.bias:
                    matrix.bias[index, first : first + layer.bias.shape[0]] = torch.tensor(layer.bias.to_float32())
                for rows, data in layer.weight.slices():
                    _write(matrix, index, slice(first, first + rows), self._read(layer.weight, data, plan.format))
                    first += rows
        return matrix

    def _read(self, tensor: StoredTensor, data: Bytes, format: Format) -> Tensor | Codes:
        upload, block_type = self._device.upload, BLOCK_TYPES.get(tensor.dtype)
        if block_type and block_type.format == format:
            return block_type.unpack(upload(data).view(-1, block_type.nbytes))
        if tensor.dtype in _FLOATS:
            weights = upload(data).view(_FLOATS[tensor.dtype])
        else:
            weights = upload(np.asarray(dtypes.to_float32(data, tensor.dtype)))
        weights = weights.view(-1, tensor.shape[1])
        return quantize(weights, format) if format.group else weights


def _allocate(plan: _MatrixPlan, device: torch.device) -> Matrix:
    stack, format = plan
    outputs, inputs = sum(layer.weight.shape[0] for layer in stack[0]), stack[0][0].weight.shape[1]
    has_bias = any(layer.bias for layers in stack for layer in layers)
    bias = torch.zeros((len(stack), outputs), dtype=torch.float32, device=device) if has_bias else None
    if not format.group:
        elements = torch.empty((len(stack), outputs, inputs), dtype=format.dtype, device=device)
        return Matrix(format, inputs, elements, None, None, bias)
    groups = ceil_div(inputs, format.group)
    row_bytes = groups * format.group * format.bits // 8
    codes = torch.empty((len(stack), outputs, row_bytes), dtype=torch.uint8, device=device)
    scales = torch.empty((len(stack), groups, outputs), dtype=torch.float16, device=device)
    return Matrix(format, inputs, codes, scales, torch.empty_like(scales) if format.has_minimum else None, bias)


def _write(matrix: Matrix, index: int, rows: slice, weights: Tensor | Codes) -> None:
    if not isinstance(weights, Codes):
        matrix.elements[index, rows] = weights
        return
    count = rows.stop - rows.start
    codes = weights.codes.reshape(count, -1)
    matrix.elements[index, rows] = codes if matrix.format.bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
    for target, values in ((matrix.scales, weights.scales), (matrix.minimums, weights.minimums)):
        if target is not None and values is not None:
            target[index, :, rows] = values.reshape(count, -1).T
