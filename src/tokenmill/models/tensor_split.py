"""One rank's share of every layer: some heads of each mixer, some neurons of each MLP, and some of the vocabulary.

Layers that widen are split by their outputs and those that narrow again by their inputs, so the ranks meet once for
each block, to add up what they have. What is small stays whole on all of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, is_dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.ops import Activation, Collective, Expert, Linear, Norm, PagedKv, Tensor
from tokenmill.checkpoint import dtypes
from tokenmill.checkpoint.adapter import LowRank, Rescale
from tokenmill.checkpoint.tensors import StoredTensor
from tokenmill.errors import InvalidInputError
from tokenmill.models.blocks import Block, Exchanged, GatedMlp, Lookup, Mixture, Step, Sum, walk
from tokenmill.models.decoder import Decoder
from tokenmill.models.mixers import Attention, DeltaNet, LatentAttention
from tokenmill.options import MAX_RANKS

Indexes = NDArray[np.intp]


class Team(Protocol):
    """The ranks that share each layer, as one of them sees it. Its methods are collectives."""

    @property
    def place(self) -> int: ...

    @property
    def size(self) -> int: ...

    def add(self, x: Any, out: Any) -> None: ...

    def join(self, widths: Sequence[int], x: Any, out: Any) -> None:
        """Side by side."""


class LayerShard(NamedTuple):
    """Which outputs or inputs of a layer a rank has."""

    whole: Linear
    rows: Indexes | None = None
    columns: Indexes | None = None

    def of(self, update: LowRank) -> LowRank:
        if self.rows is not None:
            update = update._replace(lora_b=update.lora_b.select(self.rows))
            if rescale := update.rescale:
                update = update._replace(rescale=Rescale(rescale.gain[self.rows], rescale.shift[self.rows]))
        if self.columns is not None:
            update = update._replace(lora_a=update.lora_a.select_columns(self.columns))
            if (rescale := update.rescale) and 0 not in self.columns:  # the outputs are summed, so one rank shifts
                update = update._replace(rescale=Rescale(rescale.gain, np.zeros_like(rescale.shift)))
        return update


def check_tensor_size(model: Decoder, size: int) -> None:
    mixers = [part for part in walk(model.blocks) if isinstance(part, Attention | LatentAttention | DeltaNet)]
    sizes = [n for n in range(1, MAX_RANKS + 1) if all(_divides(n, mixer) for mixer in mixers)]
    if size not in sizes:
        listed = ", ".join(map(str, sizes))
        raise InvalidInputError(
            "tensor_parallel_size", f"is {size}, which does not divide this model's heads", f"use one of {listed}"
        )


class TensorSplit:
    def __init__(self, model: Decoder, team: Team) -> None:
        self.cuts: dict[Linear, LayerShard] = {}  # for each of its own layers that is a part of one of the model's
        self._team = team
        self._vocab_size = model.vocab_size
        self._tables: dict[StoredTensor, StoredTensor] = {}  # a tied head stays tied
        self._caches: dict[PagedKv, PagedKv] = {}
        self.model = self._decoder(model) if team.size > 1 else model

    def _decoder(self, model: Decoder) -> Decoder:
        blocks = list(model.blocks)
        last, head = [(place, block) for place, block in enumerate(blocks) if isinstance(block, Linear)][-1]
        widths = [len(share) for share in self._shares(self._vocab_size)]
        head_share = Exchanged(self._vocabulary(head), partial(self._team.join, widths), sum(widths))
        own = (*map(self._split, blocks[:last]), head_share, *blocks[last + 1 :])
        return replace(model, blocks=own, source=self._split(Lookup(model.embedding)))

    def _split(self, block: Any) -> Any:
        match block:
            case Attention():
                return self._summed(self._attention(block), block.output)
            case LatentAttention():
                return self._summed(self._latent_attention(block), block.output)
            case DeltaNet():
                return self._summed(self._delta_net(block), block.output)
            case GatedMlp():
                return self._summed(replace(block, layers=self._expert(block.layers)), block.layers.down)
            case Mixture():
                experts = list(map(self._expert, block.experts))
                return self._summed(replace(block, experts=experts), block.experts[0].down)
            case (Linear() as up, Activation() as activation, Linear() as down):
                own = self._neurons(down)
                return self._summed((self._rows(up, own), activation, self._columns(down, own)), down)
            case Sum():
                first, second = self._split(block.first), self._split(block.second)
                if isinstance(first, Exchanged) and isinstance(second, Exchanged):  # one meeting does for both
                    return replace(first, block=Sum(first.block, second.block))
                return Sum(first, second)
            case Lookup():
                return _SharedLookup(self._vocabulary(block.table), int(self._own(self._vocab_size)[0]), self._team.add)
            case tuple():
                return tuple(map(self._split, block))
            case Linear() | Norm():
                return block
        is_composite = is_dataclass(block) and not isinstance(block, type)
        return replace(block, **{key: self._split(own) for key, own in vars(block).items()}) if is_composite else block

    def _attention(self, block: Attention) -> Attention:
        """Where there are fewer heads of keys than ranks, several ranks have the same one."""
        cache, heads = block.cache, self._own(_heads(block))
        kv_heads = np.unique(heads * cache.heads // _heads(block))
        queries, keys = _spread(heads, cache.head_dim), _spread(kv_heads, cache.head_dim)
        return replace(
            block,
            query=self._rows(block.query, queries),
            gate=block.gate and self._rows(block.gate, queries),
            key=block.key and self._rows(block.key, keys),
            value=block.value and self._rows(block.value, keys),
            output=self._columns(block.output, queries),
            cache=self._caches.setdefault(cache, replace(cache, heads=len(kv_heads))),
            query_norm=self._norm(block.query_norm, queries, cache),
            key_norm=self._norm(block.key_norm, keys, cache),
            sinks=block.sinks and block.sinks.select(heads),
        )

    def _norm(self, norm: Block, own: Indexes, cache: PagedKv) -> Block:
        if not _spans_heads(norm, cache):
            return norm
        size = self._team.size
        whole = Exchanged(None, partial(self._team.join, [len(own)] * size), len(own) * size)
        return whole, norm, _Columns(int(own[0]), len(own))

    def _latent_attention(self, block: LatentAttention) -> LatentAttention:
        """All ranks keep the latents."""
        total = len(block.to_latent)
        heads = self._own(total)
        query, query_turning = (
            self._rows(layer, _spread(heads, layer.weight.shape[0] // total))
            for layer in (block.query, block.query_turning)
        )
        return replace(
            block,
            query=query,
            query_turning=query_turning,
            to_latent=[block.to_latent[head] for head in heads],
            from_latent=[block.from_latent[head] for head in heads],
            output=self._columns(block.output, _spread(heads, block.output.weight.shape[1] // total)),
        )

    def _delta_net(self, block: DeltaNet) -> DeltaNet:
        rule, every = block.rule, np.arange(block.rule.value_heads)
        key_heads, key_width = self._own(rule.key_heads), rule.key_heads * rule.key_dim
        read = every % rule.key_heads if rule.tiled else every // (rule.value_heads // rule.key_heads)
        heads = every[np.isin(read, key_heads)]
        keys, values = _spread(key_heads, rule.key_dim), _spread(heads, rule.value_dim)
        channels = np.concatenate([keys, key_width + keys, 2 * key_width + values])
        own_rule = replace(
            rule,
            key_heads=len(key_heads),
            value_heads=len(heads),
            convolution=rule.convolution.computed(
                "share", lambda whole: whole[channels], len(channels), *rule.convolution.shape[1:]
            ),
            decay_rate=rule.decay_rate.select(heads),
            dt_bias=rule.dt_bias.select(heads),
        )
        qkv, gate = self._rows(block.qkv, channels), self._rows(block.gate, values)
        dt, beta = self._rows(block.dt, heads), self._rows(block.beta, heads)
        return DeltaNet(qkv, gate, dt, beta, own_rule, block.norm, self._columns(block.output, values))

    def _expert(self, expert: Expert) -> Expert:
        own = self._neurons(expert.down)
        return Expert(self._rows(expert.gate, own), self._rows(expert.up, own), self._columns(expert.down, own))

    def _neurons(self, down: Linear) -> Indexes:
        """In whole quantized blocks, if there are enough to go round."""
        count, unit = down.weight.shape[1], dtypes.block_weights(down.weight.dtype)
        return _spread(self._own(count // unit), unit) if count // unit >= self._team.size else self._own(count)

    def _vocabulary(self, table: Linear) -> Linear:
        rows = self._own(self._vocab_size)
        weight = self._tables.setdefault(table.weight, table.weight.select(rows))
        return self._note(LayerShard(table, rows=rows), weight, table.bias and table.bias.select(rows))

    def _rows(self, layer: Linear, rows: Indexes) -> Linear:
        return self._note(
            LayerShard(layer, rows=rows), layer.weight.select(rows), layer.bias and layer.bias.select(rows)
        )

    def _columns(self, layer: Linear, columns: Indexes) -> Linear:
        """The first rank adds the bias."""
        bias = None if self._team.place else layer.bias
        return self._note(LayerShard(layer, columns=columns), layer.weight.select_columns(columns), bias)

    def _note(self, cut: LayerShard, weight: StoredTensor, bias: StoredTensor | None) -> Linear:
        own = replace(cut.whole, weight=weight, bias=bias)
        self.cuts[own] = cut
        return own

    def _summed(self, block: Block, output: Linear) -> Exchanged:
        return Exchanged(block, self._team.add, output.weight.shape[0])

    def _own(self, count: int) -> Indexes:
        return self._shares(count)[self._team.place]

    def _shares(self, count: int) -> list[Indexes]:
        return np.array_split(np.arange(count), self._team.size)


@dataclass(frozen=True)
class _SharedLookup:
    table: Linear
    first: int
    add: Collective

    def __call__(self, step: Step[Tensor]) -> Tensor:
        return step.ops.exchange(step.ops.embed_part(self.table, self.first), self.add, self.table.weight.shape[1])


@dataclass(frozen=True)
class _Columns:
    first: int
    count: int

    def __call__(self, step: Step[Tensor], x: Tensor) -> Tensor:
        return step.ops.columns(x, self.first, self.count)


def _divides(size: int, mixer: Attention | LatentAttention | DeltaNet) -> bool:
    if isinstance(mixer, DeltaNet):
        return mixer.rule.key_heads % size == 0
    if isinstance(mixer, LatentAttention):
        return len(mixer.to_latent) % size == 0
    may_repeat = size % mixer.cache.heads == 0 and not _spans_heads(mixer.key_norm, mixer.cache)
    return _heads(mixer) % size == 0 and (mixer.cache.heads % size == 0 or may_repeat)


def _heads(attention: Attention) -> int:
    return attention.query.weight.shape[0] // attention.cache.head_dim


def _spans_heads(norm: Block, cache: PagedKv) -> bool:
    return isinstance(norm, Norm) and norm.width > cache.head_dim


def _spread(groups: Indexes, size: int) -> Indexes:
    """The members of these groups, each of which has `size` in a run."""
    return (groups[:, None] * size + np.arange(size)).reshape(-1)
