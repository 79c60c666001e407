"""The blocks that model families share. They hold weights, and name no device or format."""

from dataclasses import dataclass

import numpy as np

from tokenmill.backends.ops import Linear, Ops, PagedKv, Tensor
from tokenmill.checkpoint.tensors import StoredTensor, Tensors


@dataclass(frozen=True)
class Scope:
    """The tensors whose names start with a prefix."""

    tensors: Tensors
    prefix: str = ""

    def __truediv__(self, name: str) -> "Scope":
        return Scope(self.tensors, f"{self.prefix}{name}.")

    def linear(self, name: str, outputs: int, inputs: int, *, bias: bool = False, sensitive: bool = False) -> Linear:
        weight = self.tensors.take(f"{self.prefix}{name}.weight", outputs, inputs)
        return Linear(weight, self.tensors.take(f"{self.prefix}{name}.bias", outputs) if bias else None, sensitive)

    def rms_norm(self, name: str, width: int, epsilon: float) -> "RmsNorm":
        return RmsNorm(self.tensors.take(f"{self.prefix}{name}.weight", width), epsilon)

    def head(self, name: str, embedding: Linear, *, tied: bool) -> Linear:
        """A head that is said to be tied is sometimes saved as well, and is sometimes not the same."""
        if tied and f"{self.prefix}{name}.weight" not in self.tensors:
            return embedding
        head = self.linear(name, *embedding.weight.shape, sensitive=True)
        pairs = zip(head.weight.slices(), embedding.weight.slices(), strict=True)
        return embedding if tied and all(np.array_equal(a, b) for (_, a), (_, b) in pairs) else head


@dataclass(frozen=True)
class RmsNorm:
    weight: StoredTensor
    epsilon: float

    def __call__(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, self.epsilon)


@dataclass(frozen=True)
class Attention:
    """Grouped-query attention over the paged cache."""

    query: Linear
    key: Linear
    value: Linear
    output: Linear
    cache: PagedKv

    def __call__(self, ops: Ops[Tensor], x: Tensor, angles: Tensor) -> Tensor:
        head_dim = self.cache.head_dim
        queries, keys, values = ops.linear(x, self.query, self.key, self.value)
        ops.store_kv(self.cache, ops.rotate(keys, angles, head_dim), values)
        attended = ops.attend(self.cache, ops.rotate(queries, angles, head_dim), head_dim**-0.5)
        return ops.linear(attended, self.output)[0]


@dataclass(frozen=True)
class GatedMlp:
    gate: Linear
    up: Linear
    down: Linear

    def __call__(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        gate, up = ops.linear(x, self.gate, self.up)
        return ops.linear(ops.silu_gate(gate, up), self.down)[0]


@dataclass(frozen=True)
class DecoderLayer:
    attention_norm: RmsNorm
    attention: Attention
    mlp_norm: RmsNorm
    mlp: GatedMlp

    def __call__(self, ops: Ops[Tensor], x: Tensor, angles: Tensor, *, last: bool) -> Tensor:
        x = ops.add(x, self.attention(ops, self.attention_norm(ops, x), angles))
        if last:  # the other rows have left their keys and values, and nothing else needs them
            x = ops.select_outputs(x)
        return ops.add(x, self.mlp(ops, self.mlp_norm(ops, x)))
