"""Reads a checkpoint's tensors by name, as the layers that `Ops` works with."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.ops import Linear, Norm, Origin, Precision
from tokenmill.checkpoint.tensors import StoredTensor, Tensors


@dataclass(frozen=True)
class Scope:
    """Gives access to the tensors whose names start with a prefix. `scope / name` extends the prefix."""

    tensors: Tensors
    prefix: str = ""

    def __truediv__(self, name: str | int) -> "Scope":
        return Scope(self.tensors, f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def holding(self, name: str, *prefixes: str) -> "Scope":
        """Returns the scope of the first prefix under which the tensor exists, or else that of the last."""
        scopes = [Scope(self.tensors, self.prefix + prefix) for prefix in prefixes]
        return next((scope for scope in scopes if name in scope), scopes[-1])

    def tensor(self, name: str, *shape: int) -> StoredTensor:
        return self.tensors.take(self.prefix + name, *shape)

    def integers(self, name: str, count: int) -> NDArray[np.int64]:
        return self.tensors.take_integers(self.prefix + name, count)

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        return self.tensors.shape_of(self.prefix + name)

    def is_quantized(self, name: str) -> bool:
        return self.tensors.is_quantized(self.prefix + name)

    def optional(self, name: str, *shape: int) -> StoredTensor | None:
        return self.tensor(name, *shape) if name in self else None

    def ignore(self, *names: str) -> None:
        """Marks tensors as used that some checkpoints carry and that nothing needs."""
        self.tensors.unused.difference_update(self.prefix + name for name in names)

    def layer_norm(self, name: str, width: int, epsilon: float) -> Norm:
        weight, bias = self.tensor(f"{name}.weight", width), self.tensor(f"{name}.bias", width)
        return Norm(width, epsilon, weight, bias, centered=True)

    def linear(self, name: str, outputs: int, inputs: int, precision: Precision = "plain") -> Linear:
        """Returns a linear layer, with a bias if the checkpoint has one for it."""
        weight, bias = self.tensor(f"{name}.weight", outputs, inputs), self.optional(f"{name}.bias", outputs)
        return Linear(weight, bias, precision, Origin(self.prefix + name, outputs))

    def labels(self, name: str, inputs: int) -> Linear:
        """Returns a classifier's last layer, with as many outputs as it has labels."""
        return self.linear(name, (self.shape_of(f"{name}.weight") or (1,))[0] or 1, inputs, "exact")

    def fused(self, name: str, parts: dict[str, int], inputs: int) -> list[Linear]:
        """Returns layers that are stored either separately, or fused under one name."""
        if f"{name}.weight" not in self:
            return [self.linear(part, outputs, inputs) for part, outputs in parts.items()]
        return split(self.linear(name, sum(parts.values()), inputs), *parts.values())

    def embedding(self, name: str, vocab_size: int, width: int, *, tied: bool) -> Linear:
        """Returns the embedding. If it is tied, it may be stored only as the head, as safetensors' save_model does."""
        head_scope = self._head_scope()
        if tied and f"{name}.weight" not in self and "lm_head.weight" in head_scope:
            return Linear(head_scope.tensor("lm_head.weight", vocab_size, width), precision="sensitive")
        return self.linear(name, vocab_size, width, "sensitive")

    def head(self, embedding: Linear, *, tied: bool) -> Linear:
        """Returns the LM head. One that is said to be tied is sometimes stored too, and is used if it differs."""
        scope = self._head_scope()
        outputs, inputs = embedding.weight.shape
        origin = Origin("lm_head", outputs)
        shared = replace(embedding, origin=origin)
        if tied and "lm_head.weight" not in scope:
            return replace(shared, bias=Scope(self.tensors).optional("lm_head.bias", outputs))
        head = scope.linear("lm_head", outputs, inputs, "sensitive")
        pairs = zip(head.weight.slices(), embedding.weight.slices(), strict=True)
        is_same = tied and head.bias is None and all(np.array_equal(a, b) for (_, a), (_, b) in pairs)
        return shared if is_same else replace(head, origin=origin)

    def _head_scope(self) -> "Scope":
        return Scope(self.tensors).holding("lm_head.weight", "language_model.", "")


def rearranged(layer: Linear, arrange: Callable[[StoredTensor], StoredTensor]) -> Linear:
    """Returns the layer with its outputs rearranged. Its weight, its bias and any adapter's update move together."""
    origin = layer.origin
    moved = replace(origin, arrange=lambda rows: arrange(origin.arrange(rows))) if origin else None
    return replace(layer, weight=arrange(layer.weight), bias=arrange(layer.bias) if layer.bias else None, origin=moved)


def split(layer: Linear, *sizes: int, heads: int = 1) -> list[Linear]:
    """Splits a layer whose outputs are runs of these sizes, repeated for each head, into one layer for each run."""
    rows = np.arange(heads * sum(sizes)).reshape(heads, -1)

    def part(indexes: np.ndarray) -> Linear:
        return rearranged(layer, lambda tensor: tensor.select(indexes.reshape(-1)))

    return [part(indexes) for indexes in np.split(rows, np.cumsum(sizes[:-1], dtype=int), axis=1)]
