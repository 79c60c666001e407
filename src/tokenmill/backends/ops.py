"""Defines the operations that models are written against. A model cannot look into their tensors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenmill.checkpoint.tensors import Floats, StoredTensor

MAX_NGRAM = 8
MAX_HISTORY = 24  # of a convolution

# A tensor has a row for each token of the step or, after `select_outputs`, for each token that needs logits.
Tensor = TypeVar("Tensor")

# How much a matrix's rounding harms the output. An exact one, such as a router, is never narrowed.
Precision = Literal["plain", "sensitive", "exact"]

# Which of a token's numbers selects its row of a table.
Index = Literal["token", "position", "token_type"]

# A collective fills its second array from the first array of every rank. Both are NumPy's or PyTorch's, in f32.
Collective = Callable[[Any, Any], None]


@dataclass(frozen=True)
class Origin:
    """Says which module of the checkpoint a layer comes from, since that is how an adapter names it."""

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
    """Describes a norm that is applied separately to each `width` values of a row, such as to each head.

    The heads share a weight and a bias of that width. With longer ones, each head has its own.
    """

    width: int
    epsilon: float
    weight: StoredTensor | None = None
    bias: StoredTensor | None = None
    centered: bool = False  # LayerNorm rather than RMSNorm


@dataclass(frozen=True)
class Activation:
    """Describes an elementwise function.

    `scale` is factor * x, and `soft_cap` is limit * tanh(x / limit). `clamped_silu` is x * sigmoid(factor * x) with
    x clamped to the limit; the value that it gates is clamped too, and raised by 1. `clamp` keeps x between the
    factor and the limit. `signed_sqrt` is the root of the size of factor * x, with its sign.
    """

    function: Literal[
        "silu",
        "gelu_tanh",
        "gelu",
        "relu",
        "relu2",
        "signed_sqrt",
        "sigmoid",
        "clamped_silu",
        "soft_cap",
        "clamp",
        "scale",
    ]
    factor: float = 1
    limit: float = 0


@dataclass(frozen=True)
class Routing:
    """Says how a router's scores select experts and weight them."""

    top_k: int
    normalizes: bool = True  # the chosen experts' weights add up to 1, before any scale
    is_sigmoid: bool = False  # if false, a softmax over all the experts
    scale: float = 1
    expert_scales: StoredTensor | None = None
    choice_bias: StoredTensor | None = None  # counts in choosing an expert, but not in its weight
    # Experts are chosen from the best `top_groups`. A group's score is the sum of its `group_top_k` highest.
    groups: int = 1
    top_groups: int = 1
    group_top_k: int = 1


@dataclass(frozen=True)
class Expert:
    gate: Linear | None  # without one, the activation applies to the up projection
    up: Linear
    down: Linear

    @property
    def first_layers(self) -> tuple[Linear, ...]:
        return (self.gate, self.up) if self.gate else (self.up,)


@dataclass(frozen=True, eq=False)
class PagedKv:
    """Describes the keys and values that a layer caches for each token. Layers may share one cache."""

    heads: int
    head_dim: int
    window: int | None = None  # the sliding window, which counts the current token
    latent_dim: int | None = None  # for MLA: only keys are cached, and this many of their dimensions are the values
    max_ahead: int | None = None  # how many later tokens a token may see, if not as many as the window has earlier ones
    compress_ratio: int = 0  # for an indexer: of each group of this many tokens, only the last key is cached, in f32


@dataclass(frozen=True, eq=False)
class Convolution:
    """Describes a causal convolution of each channel over the tokens. A sequence's state is its latest inputs."""

    weight: StoredTensor  # [channels, 1, taps], the oldest tap first
    bias: StoredTensor | None = None
    dilation: int = 1
    applies_silu: bool = False

    @property
    def history(self) -> int:
        """Counts the earlier tokens whose inputs it keeps."""
        return (self.weight.shape[-1] - 1) * self.dilation


@dataclass(frozen=True, eq=False)
class Recurrence:
    """Describes the recurrence of Gated DeltaNet or of Mamba-2. A sequence's state is a matrix for each value head.

    In Mamba's terms, the queries are C, the keys are B, the values are x, and the key heads are the groups.
    """

    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    decay_rate: StoredTensor
    dt_bias: StoredTensor
    tiled: bool = False  # value head h reads key head h % key_heads, and not h // (value_heads // key_heads)
    skip: StoredTensor | None = None  # Mamba's D
    dt_limit: tuple[float, float] = (0, math.inf)


# These layers keep a state of fixed size for each sequence, in its slot.
StatefulLayer: TypeAlias = Convolution | Recurrence


@dataclass(frozen=True, eq=False)
class DiskTable:
    """Describes an embedding table so large that it stays in its file, from which each step reads a few rows."""

    weight: StoredTensor
    rows_per_token: int = 1
    # It gets MAX_NGRAM ids for each token: its own, and then those before it, which are -1 before the start.
    find_rows: Callable[[NDArray[np.int64]], NDArray[np.int64]] = lambda ngrams: ngrams[:, 0]

    @property
    def width(self) -> int:
        return self.rows_per_token * self.weight.shape[1]


class Rotary(Protocol):
    @property
    def pairs(self) -> int: ...

    @property
    def axes(self) -> Sequence[int]:
        """Returns which of a token's three M-RoPE positions rotates each pair. It is empty for plain RoPE."""

    @property
    def growth(self) -> tuple[float, int]:
        """Returns a weight and a period. The magnitude is multiplied by 1 + weight * log(1 + position // period)."""

    def resolve(self, max_model_len: int) -> tuple[NDArray[np.float32], float]:
        """Returns the frequency of each pair of dimensions, and the magnitude of the cosines and sines."""


class Ops(Protocol[Tensor]):
    def embed(self, table: Linear, index: Index = "token") -> Tensor:
        """Looks up a row of the table for each of the step's tokens."""

    def embed_part(self, table: Linear, first: int) -> Tensor:
        """Looks tokens up in a shard of a table, whose rows start at `first`. Any other token gets zeros."""

    def embed_from_disk(self, table: DiskTable) -> Tensor:
        """Returns each token's rows of the table, side by side."""

    def adapt_embedding(self, x: Tensor, layer: Linear) -> Tensor:
        """Applies each row's adapter, in place, to the tokens' embeddings. The layer only names the site."""

    def exchange(self, x: Tensor, collective: Collective, width: int) -> Tensor:
        """Returns the rows of this width that the collective makes from x. It is skipped if x has no rows."""

    def receive(self, width: int) -> Tensor:
        """Returns the hidden states that came with the step, one row for each token."""

    def add_image_embeddings(self, x: Tensor, part: int, parts: int) -> Tensor:
        """Puts one of the `parts` of each image's features into its rows. Part 0 replaces, and others are added."""

    def send(self, x: Tensor) -> None:
        """Keeps x, for `Backend.sent` to return after the step."""

    def linear(self, x: Tensor, *layers: Linear) -> Sequence[Tensor]:
        """Returns each layer's output, with each row's adapter applied. Layers that share an input go in one call."""

    def linear_by_head(self, x: Tensor, layers: Sequence[Linear]) -> Tensor:
        """Multiplies each head of x by a separate matrix, without a bias."""

    def experts(
        self, x: Tensor, scores: Tensor, routing: Routing, experts: Sequence[Expert], activation: Activation
    ) -> Tensor:
        """Returns the weighted sum of each row's chosen experts. No other expert is read."""

    def normalize(self, x: Tensor, norm: Norm) -> Tensor: ...

    def add(self, a: Tensor, b: Tensor, b_scale: float = 1) -> Tensor: ...

    def activate(self, x: Tensor, activation: Activation, times: Tensor | None = None) -> Tensor:
        """Returns the activation of x, multiplied by any `times`. A narrower x has a column for each of its heads."""

    def columns(self, x: Tensor, first: int, count: int) -> Tensor: ...

    def join_heads(self, a: Tensor, b: Tensor, heads: int) -> Tensor:
        """Concatenates a and b within each head."""

    def rotary_angles(self, rotary: Rotary) -> Tensor:
        """Returns the cosines and sines for the step's positions."""

    def rotate(self, x: Tensor, angles: Tensor, head_dim: int) -> Tensor:
        """Applies RoPE, in which dimension i of each head is paired with dimension i + pairs."""

    def store_kv(self, cache: PagedKv, keys: Tensor, values: Tensor | None = None) -> None: ...

    def attend(
        self, cache: PagedKv, queries: Tensor, scale: float, cap: float = 0, sinks: StoredTensor | None = None
    ) -> Tensor:
        """Computes attention over the cache, so the step's keys must be stored first.

        It is causal unless a chunk has a `visible_end`, and then a window reaches both ways. A `cap` other than 0
        soft-caps the scores. A head's sink is one more score, which has no value.
        """

    def attend_sparse(
        self, cache: PagedKv, queries: Tensor, scale: float, index: PagedKv, index_queries: Tensor, top_k: int
    ) -> Tensor:
        """Computes causal attention over the incomplete group of tokens, and the `top_k` best complete ones.

        A group's score is the sum of ReLU(query * key) over the heads of `index_queries`, with its key in `index`.
        """

    def convolve(self, convolution: Convolution, x: Tensor) -> Tensor: ...

    def recur(self, recurrence: Recurrence, qkv: Tensor, dt: Tensor, beta: Tensor | None = None) -> Tensor:
        """Runs DeltaNet's recurrence or, without `beta`, Mamba's. `dt` and `beta` come before softplus and sigmoid."""

    def mix_streams(self, x: Tensor, gates: Tensor, streams: int) -> Tensor:
        """Returns the mean over the residual streams in x, each multiplied by the sigmoid of its gates."""

    def add_to_streams(self, x: Tensor, addend: Tensor, weights: Tensor) -> Tensor:
        """Adds the addend to each residual stream in x, multiplied by that stream's weight."""

    def dot_by_head(self, a: Tensor, b: Tensor, heads: int) -> Tensor: ...

    def select_outputs(self, x: Tensor) -> Tensor:
        """Returns only the rows of the tokens that need logits."""


class HiddenStates(Protocol):
    """Holds rows of f32 that may lie on a GPU, where they stay until NumPy asks for them."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice, /) -> "HiddenStates": ...

    def __array__(self) -> Floats: ...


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
        """Returns one step's logits."""
