"""What a model is written against: operations on tensors that it cannot look into."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenmill.checkpoint.tensors import StoredTensor

# Has a row for each token of the step or, after `select_outputs`, for each token that needs logits.
Tensor = TypeVar("Tensor")


@dataclass(frozen=True)
class Linear:
    weight: StoredTensor  # [outputs, inputs]
    bias: StoredTensor | None = None
    sensitive: bool = False  # its rounding harms the output more than most, so it deserves more bits


@dataclass(frozen=True, eq=False)
class PagedKv:
    """The keys and values that a layer keeps for each token. Layers may share one."""

    heads: int
    head_dim: int


class Rotary(Protocol):
    @property
    def pairs(self) -> int: ...

    def resolve(self, max_model_len: int) -> tuple[NDArray[np.float32], float]:
        """Each pair of dimensions' angle per position, and the factor on the cosines and sines."""


class Ops(Protocol[Tensor]):
    def embed(self, table: Linear) -> Tensor:
        """The table's rows for the step's tokens."""

    def linear(self, x: Tensor, *layers: Linear) -> Sequence[Tensor]:
        """One output for each layer. Layers that share an input go in one call."""

    def rms_norm(self, x: Tensor, weight: StoredTensor, epsilon: float) -> Tensor: ...

    def add(self, a: Tensor, b: Tensor) -> Tensor: ...

    def silu_gate(self, gate: Tensor, up: Tensor) -> Tensor: ...

    def rotary_angles(self, rotary: Rotary) -> Tensor:
        """The cosines and sines for the step's positions."""

    def rotate(self, x: Tensor, angles: Tensor, head_dim: int) -> Tensor: ...

    def store_kv(self, cache: PagedKv, keys: Tensor, values: Tensor) -> None: ...

    def attend(self, cache: PagedKv, queries: Tensor, scale: float) -> Tensor:
        """Causal attention. Every key is read from the cache, so store the step's own first."""

    def select_outputs(self, x: Tensor) -> Tensor: ...


class Model(Protocol):
    @property
    def vocab_size(self) -> int: ...

    @property
    def default_context(self) -> int: ...

    @property
    def longest_context(self) -> int: ...

    def __call__(self, ops: Ops[Tensor]) -> Tensor:
        """One step's logits."""
