"""Shards a model for tensor parallelism. Each rank gets some heads, some of each MLP, and some of the vocabulary.

As in Megatron-LM, a block's first layers are split by their outputs and its last by its inputs, so the ranks need
one all-reduce for each block. Small layers are replicated, and so is a Mamba layer whose groups cannot be shared out.
"""

from collections.abc import Sequence
from dataclasses import dataclass, is_dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.ops import (
    Activation,
    Collective,
    Convolution,
    DiskTable,
    Expert,
    Linear,
    Norm,
    PagedKv,
    Tensor,
)
from tokenmill.checkpoint import dtypes
from tokenmill.checkpoint.adapter import LowRank, Rescale
from tokenmill.checkpoint.tensors import StoredTensor
from tokenmill.errors import InvalidInputError
from tokenmill.models.blocks import Block, Exchanged, GatedMlp, Lookup, Mixture, Step, Sum, walk
from tokenmill.models.decoder import Decoder
from tokenmill.models.mixers import Attention, LatentAttention
from tokenmill.models.recurrent import DeltaNet, Mamba2, ShortConvolution, select_channels
from tokenmill.options import MAX_RANKS

Indexes = NDArray[np.intp]
Recurrent = TypeVar("Recurrent", DeltaNet, Mamba2)


class TensorParallelGroup(Protocol):
    """Stands for the ranks that share each layer, as one of them sees them. Its methods are collectives."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def all_reduce(self, x: Any, out: Any) -> None: ...

    def all_gather(self, widths: Sequence[int], x: Any, out: Any) -> None:
        """Concatenates the ranks' columns, which have these widths."""


class LayerShard(NamedTuple):
    """Says which outputs or inputs of a layer a rank has."""

    whole: Linear
    rows: Indexes | None = None
    columns: Indexes | None = None

    def of(self, update: LowRank) -> LowRank:
        """Returns the part of an adapter's update that belongs to this shard."""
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
        cause = f"is {size}, which does not divide this model's heads"
        raise InvalidInputError("tensor_parallel_size", cause, f"use one of {listed}")


class TensorSplit:
    def __init__(self, model: Decoder, group: TensorParallelGroup) -> None:
        self.cuts: dict[Linear, LayerShard] = {}  # for each of this rank's layers that is a shard
        self._group = group
        self._vocab_size = model.vocab_size
        self._tables: dict[StoredTensor, StoredTensor] = {}  # a tied head stays tied
        self._caches: dict[PagedKv, PagedKv] = {}
        self.model = self._decoder(model) if group.size > 1 else model

    def _decoder(self, model: Decoder) -> Decoder:
        blocks = list(model.blocks)
        last, head = [(index, block) for index, block in enumerate(blocks) if isinstance(block, Linear)][-1]
        widths = [len(shard) for shard in self._all_shards(self._vocab_size)]
        sharded_head = Exchanged(self._vocabulary(head), partial(self._group.all_gather, widths), sum(widths))
        sharded = (*map(self._split, blocks[:last]), sharded_head, *blocks[last + 1 :])
        return replace(model, blocks=sharded, source=self._split(Lookup(model.embedding)))

    def _split(self, block: Any) -> Any:
        match block:
            case Attention():
                return self._all_reduced(self._attention(block), block.output)
            case LatentAttention():
                return self._all_reduced(self._latent_attention(block), block.output)
            case DeltaNet():
                return self._all_reduced(self._delta_net(block), block.output)
            case Mamba2() if block.recurrence.key_heads % self._group.size == 0:
                return self._all_reduced(self._mamba(block), block.output)
            case ShortConvolution():
                return self._all_reduced(self._short_convolution(block), block.output)
            case GatedMlp():
                return self._all_reduced(replace(block, layers=self._expert(block.layers)), block.layers.down)
            case Mixture():
                experts = list(map(self._expert, block.experts))
                return self._all_reduced(replace(block, experts=experts), block.experts[0].down)
            case (Linear() as up, Activation() as activation, Linear() as down):
                neurons = self._neurons(down)
                return self._all_reduced((self._rows(up, neurons), activation, self._columns(down, neurons)), down)
            case Sum():
                first, second = self._split(block.first), self._split(block.second)
                if isinstance(first, Exchanged) and isinstance(second, Exchanged):  # one all-reduce serves both
                    return replace(first, block=Sum(first.block, second.block))
                return Sum(first, second)
            case Lookup():
                first_row = int(self._shard(self._vocab_size)[0])
                return _VocabParallelLookup(self._vocabulary(block.table), first_row, self._group.all_reduce)
            case tuple():
                return tuple(map(self._split, block))
            case Linear() | Norm() | Mamba2() | Convolution() | DiskTable():
                return block
        if is_dataclass(block) and not isinstance(block, type):
            return replace(block, **{key: self._split(part) for key, part in vars(block).items()})
        return block

    def _attention(self, block: Attention) -> Attention:
        """Shards attention by heads. If there are fewer KV heads than ranks, they are replicated."""
        cache, heads = block.cache, self._shard(_heads(block))
        kv_heads = np.unique(heads * cache.heads // _heads(block))
        queries, keys = _expand(heads, cache.head_dim), _expand(kv_heads, cache.head_dim)
        return replace(
            block,
            query=self._rows(block.query, queries),
            gate=self._rows(block.gate, _expand(heads, block.gate.weight.shape[0] // _heads(block)))
            if block.gate
            else None,
            key=self._rows(block.key, keys) if block.key else None,
            value=self._rows(block.value, keys) if block.value else None,
            output=self._columns(block.output, queries),
            cache=self._caches.setdefault(cache, replace(cache, heads=len(kv_heads))),
            query_norm=self._norm(block.query_norm, queries, cache),
            key_norm=self._norm(block.key_norm, keys, cache),
            sinks=block.sinks.select(heads) if block.sinks else None,
        )

    def _norm(self, norm: Block, columns: Indexes, cache: PagedKv) -> Block:
        if isinstance(norm, Norm) and norm.weight and norm.weight.shape[0] > norm.width:
            return _own_heads(norm, columns)
        if not _spans_heads(norm, cache):
            return norm
        size = self._group.size
        whole = Exchanged(None, partial(self._group.all_gather, [len(columns)] * size), len(columns) * size)
        return whole, norm, _Columns(int(columns[0]), len(columns))

    def _latent_attention(self, block: LatentAttention) -> LatentAttention:
        """Shards MLA by heads. Every rank caches the whole latent."""
        total = len(block.to_latent)
        heads = self._shard(total)
        query, query_rope = (
            self._rows(layer, _expand(heads, layer.weight.shape[0] // total))
            for layer in (block.query_nope, block.query_rope)
        )
        return replace(
            block,
            query_nope=query,
            query_rope=query_rope,
            to_latent=[block.to_latent[head] for head in heads],
            from_latent=[block.from_latent[head] for head in heads],
            output=self._columns(block.output, _expand(heads, block.output.weight.shape[1] // total)),
        )

    def _delta_net(self, block: DeltaNet) -> DeltaNet:
        sharded, heads = self._recurrent_layers(block)
        return replace(sharded, beta=self._rows(block.beta, heads))

    def _mamba(self, block: Mamba2) -> Mamba2:
        sharded, heads = self._recurrent_layers(block)
        return replace(sharded, norm=_own_heads(block.norm, _expand(heads, block.recurrence.value_dim)))

    def _recurrent_layers(self, block: Recurrent) -> tuple[Recurrent, Indexes]:
        """Shards by key heads what DeltaNet and Mamba have in common, and returns this rank's value heads too."""
        whole, every = block.recurrence, np.arange(block.recurrence.value_heads)
        key_heads, key_width = self._shard(whole.key_heads), whole.key_heads * whole.key_dim
        read = every % whole.key_heads if whole.tiled else every // (whole.value_heads // whole.key_heads)
        heads = every[np.isin(read, key_heads)]
        keys, values = _expand(key_heads, whole.key_dim), _expand(heads, whole.value_dim)
        channels = np.concatenate([keys, key_width + keys, 2 * key_width + values])
        recurrence = replace(
            whole,
            key_heads=len(key_heads),
            value_heads=len(heads),
            decay_rate=whole.decay_rate.select(heads),
            dt_bias=whole.dt_bias.select(heads),
            skip=whole.skip.select(heads) if whole.skip else None,
        )
        sharded = replace(
            block,
            qkv=self._rows(block.qkv, channels),
            gate=self._rows(block.gate, values),
            dt=self._rows(block.dt, heads),
            convolution=select_channels(block.convolution, channels),
            recurrence=recurrence,
            output=self._columns(block.output, values),
        )
        return sharded, heads

    def _short_convolution(self, block: ShortConvolution) -> ShortConvolution:
        channels = self._neurons(block.output)
        input_gate, output_gate, value = (
            self._rows(layer, channels) for layer in (block.input_gate, block.output_gate, block.value)
        )
        convolution = select_channels(block.convolution, channels)
        return ShortConvolution(input_gate, output_gate, value, convolution, self._columns(block.output, channels))

    def _expert(self, expert: Expert) -> Expert:
        neurons = self._neurons(expert.down)
        gate = self._rows(expert.gate, neurons) if expert.gate else None
        return Expert(gate, self._rows(expert.up, neurons), self._columns(expert.down, neurons))

    def _neurons(self, down: Linear) -> Indexes:
        """Returns this rank's neurons of an MLP, in whole quantized blocks if each rank can have one."""
        count, unit = down.weight.shape[1], dtypes.block_weights(down.weight.dtype)
        return _expand(self._shard(count // unit), unit) if count // unit >= self._group.size else self._shard(count)

    def _vocabulary(self, table: Linear) -> Linear:
        rows = self._shard(self._vocab_size)
        weight = self._tables.setdefault(table.weight, table.weight.select(rows))
        return self._record(LayerShard(table, rows=rows), weight, table.bias.select(rows) if table.bias else None)

    def _rows(self, layer: Linear, rows: Indexes) -> Linear:
        bias = layer.bias.select(rows) if layer.bias else None
        return self._record(LayerShard(layer, rows=rows), layer.weight.select(rows), bias)

    def _columns(self, layer: Linear, columns: Indexes) -> Linear:
        """Shards a layer by its inputs. Only the first rank adds the bias."""
        bias = None if self._group.rank else layer.bias
        return self._record(LayerShard(layer, columns=columns), layer.weight.select_columns(columns), bias)

    def _record(self, layer_shard: LayerShard, weight: StoredTensor, bias: StoredTensor | None) -> Linear:
        layer = replace(layer_shard.whole, weight=weight, bias=bias)
        self.cuts[layer] = layer_shard
        return layer

    def _all_reduced(self, block: Block, output: Linear) -> Exchanged:
        return Exchanged(block, self._group.all_reduce, output.weight.shape[0])

    def _shard(self, count: int) -> Indexes:
        return self._all_shards(count)[self._group.rank]

    def _all_shards(self, count: int) -> list[Indexes]:
        return np.array_split(np.arange(count), self._group.size)


@dataclass(frozen=True)
class _VocabParallelLookup:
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
        return mixer.recurrence.key_heads % size == 0
    if isinstance(mixer, LatentAttention):
        return len(mixer.to_latent) % size == 0
    may_repeat = size % mixer.cache.heads == 0 and not _spans_heads(mixer.key_norm, mixer.cache)
    return _heads(mixer) % size == 0 and (mixer.cache.heads % size == 0 or may_repeat)


def _heads(attention: Attention) -> int:
    return attention.query.weight.shape[0] // attention.cache.head_dim


def _spans_heads(norm: Block, cache: PagedKv) -> bool:
    return isinstance(norm, Norm) and norm.width > cache.head_dim


def _own_heads(norm: Norm, columns: Indexes) -> Norm:
    """Shards a norm in which each head has its own weight."""
    weight, bias = (vector.select(columns) if vector else None for vector in (norm.weight, norm.bias))
    return replace(norm, weight=weight, bias=bias)


def _expand(groups: Indexes, size: int) -> Indexes:
    """Returns the indexes of the members of these groups, each of which is a run of `size`."""
    return (groups[:, None] * size + np.arange(size)).reshape(-1)
