"""Defines the token mixers that attend to a KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenmill.backends.ops import Activation, Convolution, Linear, Norm, PagedKv, Rotary, StatefulLayer, Tensor
from tokenmill.checkpoint.tensors import StoredTensor
from tokenmill.models.blocks import Block, Residual, Step, walk
from tokenmill.models.hyper_connections import HyperResidual
from tokenmill.models.rope import Rope


@dataclass(frozen=True)
class Indexer:
    """Chooses the groups of tokens that sparse attention reads. A group's key is the mean of its tokens' keys."""

    query: Linear
    key: Linear
    query_norm: Norm
    key_norm: Norm
    group_mean: Convolution  # at a group's last token, these two give the group's mean and its first token's value
    group_start: Convolution
    cache: PagedKv
    top_k: int

    def store_keys(self, step: Step[Tensor], x: Tensor, rope: Rotary) -> Tensor:
        """Stores the keys of the groups that the step completes, and returns the queries."""
        ops, head_dim = step.ops, self.cache.head_dim
        queries, keys = ops.linear(x, self.query, self.key)
        queries = _rotate(step, step.run(self.query_norm, queries), rope, head_dim)
        step.share(self.group_start, lambda: ops.convolve(self.group_start, step.shared(rope)))
        keys = step.run(self.key_norm, ops.convolve(self.group_mean, keys))
        ops.store_kv(self.cache, ops.rotate(keys, step.shared(self.group_start), head_dim))
        return queries


@dataclass(frozen=True)
class Attention:
    """Runs grouped-query attention over the paged cache."""

    query: Linear
    key: Linear | None  # None if the layer reads another's cache
    value: Linear | None  # None then too, and if the keys are also the values
    output: Linear
    cache: PagedKv
    scale: float
    rope: Rotary | None = None
    query_norm: Block = None
    key_norm: Block = None
    value_norm: Norm | None = None
    gate: Linear | None = None  # with an output for each value, or for each head
    cap: float = 0
    sinks: StoredTensor | None = None
    query_rope: Rotary | None = None  # if it differs from the keys'
    indexer: Indexer | None = None

    def __call__(self, step: Step[Tensor], x: Tensor) -> Tensor:
        ops, head_dim = step.ops, self.cache.head_dim
        layers = [layer for layer in (self.query, self.key, self.value, self.gate) if layer]
        projected = dict(zip(layers, ops.linear(x, *layers), strict=True))
        if self.key:
            keys = _rotate(step, step.run(self.key_norm, projected[self.key]), self.rope, head_dim)
            ops.store_kv(self.cache, keys, step.run(self.value_norm, projected[self.value or self.key]))
        queries = step.run(self.query_norm, projected[self.query])
        queries = _rotate(step, queries, self.query_rope or self.rope, head_dim)
        if (indexer := self.indexer) and self.rope:
            index_queries = indexer.store_keys(step, x, self.rope)
            attended = ops.attend_sparse(self.cache, queries, self.scale, indexer.cache, index_queries, indexer.top_k)
        else:
            attended = ops.attend(self.cache, queries, self.scale, self.cap, self.sinks)
        if self.gate:
            attended = ops.activate(projected[self.gate], Activation("sigmoid"), attended)
        return step.run(self.output, attended)


@dataclass(frozen=True)
class StoreKeys:
    """Stores keys and values for an attention that runs later, and leaves x as it is."""

    norm: Norm
    key: Linear
    value: Linear
    cache: PagedKv
    rope: Rotary | None

    def __call__(self, step: Step[Tensor], x: Tensor) -> Tensor:
        keys, values = step.ops.linear(step.run(self.norm, x), self.key, self.value)
        step.ops.store_kv(self.cache, _rotate(step, keys, self.rope, self.cache.head_dim), values)
        return x


@dataclass(frozen=True)
class LatentAttention:
    """Runs multi-head latent attention (MLA), which caches one latent and one rotary key for each token.

    The up projections are absorbed: queries are projected into the latent space, and the results back out of it.
    """

    query_latent: Block
    query_nope: Linear
    query_rope: Linear
    latent: Linear
    key_rope: Linear
    latent_norm: Norm
    to_latent: Sequence[Linear]  # for each head
    from_latent: Sequence[Linear]
    output: Linear
    cache: PagedKv
    scale: float
    rope: Rope

    def __call__(self, step: Step[Tensor], x: Tensor) -> Tensor:
        ops, rope_dim = step.ops, self.key_rope.weight.shape[0]
        latent, key = ops.linear(x, self.latent, self.key_rope)
        key = _rotate(step, key, self.rope, rope_dim)
        ops.store_kv(self.cache, ops.join_heads(ops.normalize(latent, self.latent_norm), key, 1))
        nope, rotated = ops.linear(step.run(self.query_latent, x), self.query_nope, self.query_rope)
        rotated = _rotate(step, rotated, self.rope, rope_dim)
        queries = ops.join_heads(ops.linear_by_head(nope, self.to_latent), rotated, len(self.to_latent))
        return step.run(self.output, ops.linear_by_head(ops.attend(self.cache, queries, self.scale), self.from_latent))


def writes_state(block: Block) -> bool:
    """Tells whether the block is a residual branch that writes a KV cache or a recurrent state."""
    return isinstance(block, Residual | HyperResidual) and any(map(_leaves_state, walk(block)))


def _leaves_state(part: object) -> bool:
    return isinstance(part, LatentAttention | StatefulLayer) or (isinstance(part, Attention) and part.key is not None)


def _rotate(step: Step[Tensor], x: Tensor, rope: Rotary | None, head_dim: int) -> Tensor:
    if rope is None:
        return x
    step.share(rope, lambda: step.ops.rotary_angles(rope))
    return step.ops.rotate(x, step.shared(rope), head_dim)
