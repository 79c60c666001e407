"""What a model is written against: operations on tensors that it cannot look into."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenmill.checkpoint.tensors import StoredTensor

# Has a row for each token of the step or, after `select_outputs`, for each token that needs logits.
Tensor = TypeVar("Tensor")

# How much a matrix's rounding harms the output. An exact one, such as a router, is never narrowed.
Precision = Literal["plain", "sensitive", "exact"]

# Fills its second array from its first, together with other ranks. Both are NumPy's or PyTorch's, in f32.
Collective = Callable[[Any, Any], None]


@dataclass(frozen=True)
class Origin:
    """The checkpoint's module that a layer comes from, which is how an adapter names it."""

    module: str
    outputs: int
    arrange: Callable[[StoredTensor], StoredTensor] = lambda rows: rows  # from the module's rows to the layer's
    input_order: tuple[int, ...] | None = None  # which of the module's inputs each of the layer's is, if they moved
    table: StoredTensor | None = None  # where the layer stands for the embedding: its rows, as they are stored

    @property
    def is_embedding(self) -> bool:
        return self.table is not None


@dataclass(frozen=True)
class Linear:
    weight: StoredTensor  # [outputs, inputs]
    bias: StoredTensor | None = None
    precision: Precision = "plain"
    origin: Origin | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Norm:
    """It covers each `width` values of a row by themselves, such as a head's."""

    width: int
    epsilon: float
    weight: StoredTensor | None = None
    bias: StoredTensor | None = None
    centered: bool = False  # LayerNorm rather than RMSNorm


@dataclass(frozen=True)
class Activation:
    """`scale` is factor * x, and `soft_cap` is limit * tanh(x / limit).

    `clamped_silu` is x * sigmoid(factor * x) with x at most the limit. What it gates is clamped too, and raised by 1.
    """

    function: Literal["silu", "gelu_tanh", "gelu", "relu", "sigmoid", "clamped_silu", "soft_cap", "scale"]
    factor: float = 1
    limit: float = 0


@dataclass(frozen=True)
class Routing:
    """From a router's scores to experts and their weights."""

    top_k: int
    normalizes: bool = True  # the chosen experts' weights add up to 1, before any scale
    is_sigmoid: bool = False  # or else a softmax over all the experts
    scale: float = 1
    expert_scales: StoredTensor | None = None
    choice_bias: StoredTensor | None = None  # counts in choosing an expert, but not in its weight
    # Experts are chosen from the best `top_groups`. A group is as good as its best `judged_by` together.
    groups: int = 1
    top_groups: int = 1
    judged_by: int = 1


@dataclass(frozen=True)
class Expert:
    gate: Linear
    up: Linear
    down: Linear


@dataclass(frozen=True, eq=False)
class PagedKv:
    """The keys and values that a layer keeps for each token. Layers may share one."""

    heads: int
    head_dim: int
    window: int | None = None  # how many keys a query sees, its own included
    latent_dim: int | None = None  # if given, only keys are kept, and this many of their dimensions are the values


@dataclass(frozen=True, eq=False)
class DeltaRule:
    """A Gated DeltaNet layer's recurrence, which keeps a state of fixed size for each sequence."""

    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    convolution: StoredTensor  # [channels, 1, taps]
    decay_rate: StoredTensor
    dt_bias: StoredTensor
    tiled: bool = False  # value head h reads key head h % key_heads, and not h // (value heads for each)


class Rotary(Protocol):
    @property
    def pairs(self) -> int: ...

    @property
    def axes(self) -> Sequence[int]:
        """Which of a token's three coordinates turns each pair. Without any, its position turns them all."""

    @property
    def growth(self) -> tuple[float, int]:
        """A weight and a period. The factor is multiplied by 1 + weight * log(1 + position // period)."""

    def resolve(self, max_model_len: int) -> tuple[NDArray[np.float32], float]:
        """Each pair of dimensions' angle per position, and the factor on the cosines and sines."""


class Ops(Protocol[Tensor]):
    def embed(self, table: Linear, *, by_position: bool = False) -> Tensor:
        """The table's rows for the step's tokens, or for their positions."""

    def embed_part(self, table: Linear, first: int) -> Tensor:
        """From a table that has only the rows from `first` on. Any other token gets zeros."""

    def adapt_embedding(self, x: Tensor, layer: Linear) -> Tensor:
        """Applies each row's adapter, in place, to the tokens' embeddings. The layer only names the site."""

    def exchange(self, x: Tensor, collective: Collective, width: int) -> Tensor:
        """The rows of this width that the collective makes of x's. It is not called for no rows."""

    def receive(self, width: int) -> Tensor:
        """The rows that came with the step, one for each token."""

    def inlay(self, x: Tensor, part: int, parts: int) -> Tensor:
        """With one part of an image's features in that image's rows. The first replaces, and the others add."""

    def send(self, x: Tensor) -> None:
        """Keep x, to be read after the step."""

    def linear(self, x: Tensor, *layers: Linear) -> Sequence[Tensor]:
        """One output for each layer, with each row's adapter applied. Layers that share an input go in one call."""

    def linear_by_head(self, x: Tensor, layers: Sequence[Linear]) -> Tensor:
        """Each head of x through a matrix of its own, without a bias."""

    def experts(
        self, x: Tensor, scores: Tensor, routing: Routing, experts: Sequence[Expert], activation: Activation
    ) -> Tensor:
        """The weighted sum of each row's chosen experts. No other expert is read."""

    def normalize(self, x: Tensor, norm: Norm) -> Tensor: ...

    def add(self, a: Tensor, b: Tensor, b_scale: float = 1) -> Tensor: ...

    def activate(self, x: Tensor, activation: Activation, times: Tensor | None = None) -> Tensor:
        """An x of one column gates all the columns of `times`."""

    def columns(self, x: Tensor, first: int, count: int) -> Tensor: ...

    def join_heads(self, a: Tensor, b: Tensor, heads: int) -> Tensor:
        """Each head is a's and then b's."""

    def rotary_angles(self, rotary: Rotary) -> Tensor:
        """The cosines and sines for the step's positions."""

    def rotate(self, x: Tensor, angles: Tensor, head_dim: int) -> Tensor:
        """Dimension i of each head turns with dimension i + pairs."""

    def store_kv(self, cache: PagedKv, keys: Tensor, values: Tensor | None = None) -> None: ...

    def attend(
        self, cache: PagedKv, queries: Tensor, scale: float, cap: float = 0, sinks: StoredTensor | None = None
    ) -> Tensor:
        """Causal attention, unless a chunk sees further. Every key is read from the cache, so store those first.

        Scores are squeezed within `cap`, if there is one. A head's sink is one more score, with no value.
        """

    def delta_rule(self, rule: DeltaRule, qkv: Tensor, dt: Tensor, beta: Tensor) -> Tensor:
        """The convolution and the recurrence. `dt` and `beta` come before their softplus and sigmoid."""

    def select_outputs(self, x: Tensor) -> Tensor: ...


class Stage(Protocol):
    def __call__(self, ops: Ops[Tensor]) -> Tensor: ...


class Model(Protocol):
    @property
    def vocab_size(self) -> int: ...

    @property
    def default_context(self) -> int: ...

    @property
    def longest_context(self) -> int: ...

    def __call__(self, ops: Ops[Tensor]) -> Tensor:
        """One step's logits."""
