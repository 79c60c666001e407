"""The blocks through which a token sees those before it."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenmill.backends.ops import Activation, DeltaRule, Linear, Norm, PagedKv, Rotary, Tensor
from tokenmill.checkpoint.tensors import StoredTensor
from tokenmill.models.blocks import Block, Exchanged, Step
from tokenmill.models.rope import Rope


@dataclass(frozen=True)
class Attention:
    """Grouped-query attention over the paged cache."""

    query: Linear
    key: Linear | None  # None where it reads an earlier layer's cache
    value: Linear | None  # None there too, and where the keys' projection serves for both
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
    query_rope: Rotary | None = None  # where it is not the keys'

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
    """For an attention that runs later. It leaves x as it is."""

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
    """The cache holds one latent and one rotary key a token. Queries are taken to the latent, and results back."""

    query_latent: Block
    query: Linear
    query_turning: Linear
    latent: Linear
    key_turning: Linear
    latent_norm: Norm
    to_latent: Sequence[Linear]  # for each head
    from_latent: Sequence[Linear]
    output: Linear
    cache: PagedKv
    scale: float
    rope: Rope

    def __call__(self, step: Step[Tensor], x: Tensor) -> Tensor:
        ops, turning = step.ops, self.key_turning.weight.shape[0]
        latent, key = ops.linear(x, self.latent, self.key_turning)
        key = _rotate(step, key, self.rope, turning)
        ops.store_kv(self.cache, ops.join_heads(ops.normalize(latent, self.latent_norm), key, 1))
        still, turned = ops.linear(step.run(self.query_latent, x), self.query, self.query_turning)
        turned = _rotate(step, turned, self.rope, turning)
        queries = ops.join_heads(ops.linear_by_head(still, self.to_latent), turned, len(self.to_latent))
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
        recalled = ops.normalize(ops.delta_rule(self.rule, qkv, dt, beta), self.norm)
        return step.run(self.output, ops.activate(gate, Activation("silu"), recalled))


def leaves_state(block: Block) -> bool:
    """Whether later tokens need it to have run on this one."""
    block = block.block if isinstance(block, Exchanged) else block
    return isinstance(block, LatentAttention | DeltaNet) or (isinstance(block, Attention) and block.key is not None)


def _rotate(step: Step[Tensor], x: Tensor, rope: Rotary | None, head_dim: int) -> Tensor:
    if rope is None:
        return x
    step.share(rope, lambda: step.ops.rotary_angles(rope))
    return step.ops.rotate(x, step.shared(rope), head_dim)
