"""Defines the token mixers, which are the blocks through which a token sees those before it."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenmill.backends.ops import Activation, DeltaRule, Linear, Norm, PagedKv, Rotary, Tensor
from tokenmill.checkpoint.tensors import StoredTensor
from tokenmill.models.blocks import Block, Residual, Step, walk
from tokenmill.models.rope import Rope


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
    gate: Linear | None = None
    cap: float = 0
    sinks: StoredTensor | None = None
    query_rope: Rotary | None = None  # if it differs from the keys'

    def __call__(self, step: Step[Tensor], x: Tensor) -> Tensor:
        ops, head_dim = step.ops, self.cache.head_dim
        layers = [layer for layer in (self.query, self.key, self.value, self.gate) if layer]
        projected = dict(zip(layers, ops.linear(x, *layers), strict=True))
        if self.key:
            keys = _rotate(step, step.run(self.key_norm, projected[self.key]), self.rope, head_dim)
            ops.store_kv(self.cache, keys, step.run(self.value_norm, projected[self.value or self.key]))
        queries = step.run(self.query_norm, projected[self.query])
        queries = _rotate(step, queries, self.query_rope or self.rope, head_dim)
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


@dataclass(frozen=True)
class DeltaNet:
    qkv: Linear
    gate: Linear
    dt: Linear
    beta: Linear
    rule: DeltaRule
    norm: Norm
    output: Linear

    def __call__(self, step: Step[Tensor], x: Tensor) -> Tensor:
        ops = step.ops
        qkv, gate, dt, beta = ops.linear(x, self.qkv, self.gate, self.dt, self.beta)
        mixed = ops.normalize(ops.delta_rule(self.rule, qkv, dt, beta), self.norm)
        return step.run(self.output, ops.activate(gate, Activation("silu"), mixed))


def writes_state(block: Block) -> bool:
    """Tells whether the block is a residual branch that writes a KV cache or a recurrent state."""
    return isinstance(block, Residual) and any(map(_leaves_state, walk(block)))


def _leaves_state(block: object) -> bool:
    return isinstance(block, LatentAttention | DeltaNet) or (isinstance(block, Attention) and block.key is not None)


def _rotate(step: Step[Tensor], x: Tensor, rope: Rotary | None, head_dim: int) -> Tensor:
    if rope is None:
        return x
    step.share(rope, lambda: step.ops.rotary_angles(rope))
    return step.ops.rotate(x, step.shared(rope), head_dim)
