"""Runs single operations of the CUDA backend on arrays."""

from functools import cache
from itertools import accumulate

import gguf
import numpy as np
import torch

from tokenmill.backends.backend import Chunk
from tokenmill.backends.ops import Convolution, Expert, Linear, Norm, Recurrence
from tokenmill.backends.torch.eager import EagerOps, Resources, Value
from tokenmill.backends.torch.pools import Pools
from tokenmill.backends.torch.step import Bounds, build_step
from tokenmill.backends.torch.weights import Weights
from tokenmill.checkpoint import dtypes
from tokenmill.checkpoint.tensors import StoredTensor

# Where each block keeps its f16 factors.
_FACTORS = {"q4_1": [0, 2], "q4_k": [0, 2], "q6_k": [208], "mxfp4": [], "fp4_16": [0, 2]}


def stored(data, dtype, shape):
    tensor = StoredTensor("test", dtype, shape, (), lambda rows: data.view(np.uint8).reshape(tensor.num_rows, -1)[rows])
    return tensor


class KernelRig:
    def __init__(self, device, weight_format="stored"):
        self.device = device
        self.rng = np.random.default_rng(0)
        self._weight_format = weight_format
        self.norm = cache(lambda width: Norm(width, 1e-6, self.floats(width)))

    def random(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def floats(self, *shape):
        return stored(self.random(*shape), "f32", shape)

    def layer(self, dtype, outputs, inputs, bias=False):
        """With the values that it stands for. In blocks, every code occurs."""
        if dtype in dtypes.FLOAT_TYPES:
            data = self.random(outputs, inputs).astype(dtypes.numpy_type(dtype))
        else:
            kind = gguf.GGMLQuantizationType.__members__.get(dtype.upper())
            weights, size = gguf.GGML_QUANT_SIZES[kind] if kind else (32, 20)
            data = self.rng.integers(0, 256, (outputs * inputs // weights, size), np.uint8)
            data[:, 0] = self.rng.integers(120, 128, len(data))  # an exponent, unless a factor is written over it
            for offset in _FACTORS.get(dtype, [0]):
                data[:, offset : offset + 2] = (0.01 * self.random(len(data), 1)).astype("f2").view(np.uint8)
        weight = stored(data, dtype, (outputs, inputs))
        return Linear(weight, self.floats(outputs) if bias else None), weight.to_float32().astype(np.float64)

    def experts(self, dtype, count, inner, width):
        layers = [
            [self.layer(dtype, *shape) for shape in [(inner, width)] * 2 + [(width, inner)]] for _ in range(count)
        ]
        return [Expert(*(layer for layer, _ in expert)) for expert in layers], [
            [values for _, values in expert] for expert in layers
        ]

    def recurrent_layers(self, key_heads, key_dim, value_heads, value_dim, tiled=False):
        channels = 2 * key_heads * key_dim + value_heads * value_dim
        rates = stored(np.abs(self.random(value_heads)) / 4, "f32", (value_heads,))
        recurrence = Recurrence(key_heads, key_dim, value_heads, value_dim, rates, self.floats(value_heads), tiled)
        return Convolution(self.floats(channels, 1, 4), applies_silu=True), recurrence

    def run(self, function, *inputs, steps=None, kv_dtype="f32"):
        """`function` takes the ops and the inputs. `steps` cuts the rows, which are one sequence, into steps."""
        place, rows = self.device.torch_device, len(inputs[0])
        weights, pools = Weights(self.device, self._weight_format), Pools(place, kv_dtype)
        blocks = self.rng.permutation(-(-rows // 16)).tolist()
        bounds = Bounds(rows, rows, 0, len(blocks), 2, 1)
        resources = Resources(self.device, weights, pools, bounds)

        def step(start, end):
            states = [(start, 1)] * bool(start) + [(end, 1)]
            chunks = [Chunk(list(range(start, end)), start, 0, [blocks], states)] if end else []
            values = [Value(torch.tensor(array[start:end], device=place), per_output=False) for array in inputs]
            return function(EagerOps(resources, build_step(chunks, bounds, self.device.upload)), *values).get()

        step(0, 0)
        if weights.nbytes:
            weights.load()
        pools._reserve = lambda count, size: torch.full((count, size), 0xFF, dtype=torch.uint8, device=place)  # NaNs
        pools.allocate(len(blocks), 2)
        ends = list(accumulate(steps or [rows]))
        return torch.cat([step(start, end) for start, end in zip([0, *ends], ends, strict=False)]).float().cpu().numpy()

    def attend(self, shape, kv_dtype, queries, keys, values, steps, **scoring):
        def function(ops, queries, keys, values):
            ops.store_kv(shape, keys, None if shape.latent_dim else values)
            return ops.attend(shape, queries, shape.head_dim**-0.5, **scoring)

        return self.run(function, queries, keys, values, steps=steps, kv_dtype=kv_dtype)

    def attend_sparse(self, cache, index, top_k, inputs, steps, kv_dtype="f16"):
        def function(ops, queries, keys, values, index_queries, index_keys):
            ops.store_kv(cache, keys, values)
            ops.store_kv(index, index_keys)
            return ops.attend_sparse(cache, queries, cache.head_dim**-0.5, index, index_queries, top_k)

        return self.run(function, *inputs, steps=steps, kv_dtype=kv_dtype)

    def recur(self, layers, qkv, dt, beta, steps):
        def function(ops, qkv, *gates):
            return ops.recur(layers[1], ops.convolve(layers[0], qkv), *gates)

        return self.run(function, qkv, dt, beta, steps=steps)
