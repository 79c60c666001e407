"""Implements `Ops` on a GPU. Each call launches its kernels at once, unless its work can be fused into the next."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from tokenmill.backends.ops import (
    Activation,
    Collective,
    Convolution,
    DiskTable,
    Expert,
    Index,
    Linear,
    Norm,
    PagedKv,
    Recurrence,
    Rotary,
    Routing,
)
from tokenmill.backends.torch.device import Device
from tokenmill.backends.torch.kernels import (
    attention,
    experts,
    heads,
    indexer,
    low_rank,
    matmul,
    recurrence,
    rowwise,
    streams,
)
from tokenmill.backends.torch.kernels.heads import Heads
from tokenmill.backends.torch.kernels.matmul import Matrix, RowAssignment
from tokenmill.backends.torch.pools import Pools
from tokenmill.backends.torch.step import Bounds, Step
from tokenmill.backends.torch.weights import Layers, Weights
from tokenmill.checkpoint.tensors import StoredTensor

_RopeTables = tuple[Tensor, Tensor, float]  # the frequencies, the axes and the magnitude


class Resources:
    """Holds what lasts from one step to the next."""

    def __init__(self, device: Device, weights: Weights, pools: Pools, bounds: Bounds) -> None:
        self.hardware, self.weights, self.pools = device.hardware, weights, pools
        # These are the tokens that were sampled last, which a step that runs ahead reads as its input.
        self.sampled = torch.zeros(max(bounds.samples, 1), dtype=torch.int32, device=device.torch_device)
        self.rope_tables: Callable[..., _RopeTables] = cache(partial(_rope_tables, device, bounds.context))


def _rope_tables(device: Device, max_model_len: int, rotary: Rotary) -> _RopeTables:
    frequencies, magnitude = rotary.resolve(max_model_len)
    axes = torch.tensor(rotary.axes, dtype=torch.int64, device=device.torch_device)
    return torch.tensor(frequencies, device=device.torch_device), axes, magnitude


class StepOutputs(NamedTuple):
    logits: Tensor
    sent: Tensor | None = None
    sends_outputs: bool = False  # if false, `sent` has a row for each token


@dataclass(eq=False)
class Value:
    """Holds a tensor and any work deferred for fusion: a sum into its norm, or a norm and RoPE into the cache write."""

    source: Tensor
    per_output: bool
    addend: tuple[Tensor, float] | None = None
    norm: rowwise.NormWeights | None = None
    rotation: tuple[Tensor, int] | None = None  # the angles and the head size

    def get(self, normed_dtype: torch.dtype = torch.float32) -> Tensor:
        if self.addend:
            addend, scale = self.addend
            self.replace_with(self.source.float() + (addend if scale == 1 else addend.float() * scale))
        elif self.rotation:
            self.replace_with(heads.finish(self.as_heads(self.rotation[1])))
        elif self.norm:
            self.replace_with(rowwise.normalize(self.source, self.norm, normed_dtype)[1])
        return self.source

    def replace_with(self, result: Tensor) -> None:
        self.source, self.addend, self.norm, self.rotation = result, None, None, None

    def as_heads(self, dim: int) -> Heads:
        norm, rotation = self.norm, self.rotation
        norm_fits = norm is None or (norm.width == norm.period == dim and norm.bias is None and not norm.centered)
        if norm_fits and not self.addend and (rotation is None or rotation[1] == dim):
            return Heads(self.source, dim, norm, rotation[0] if rotation else None)
        return Heads(self.get(), dim)

    def like(self, result: Tensor) -> "Value":
        return Value(result, self.per_output)


class EagerOps:
    """Runs one step's operations. Everything is computed in f32, and only the inputs of a matmul are narrower."""

    def __init__(self, resources: Resources, step: Step) -> None:
        self._resources = resources
        self._weights = resources.weights
        self._dtype = resources.weights.dtype
        self._step = step
        self._received_width = 0
        self._sent: tuple[Tensor, bool] | tuple[()] = ()

    def results(self, logits: Value) -> StepOutputs:
        return StepOutputs(logits.get(), *self._sent)

    def embed_from_disk(self, table: DiskTable) -> Value:
        return self.receive(table.width, table)

    def receive(self, width: int, table: DiskTable | None = None) -> Value:
        first, received = self._received_width, self._step.received
        self._weights.inputs[first] = table
        self._weights.received_width = self._received_width = first + width
        return Value(received[:, first : first + width] if len(received) else received.view(0, width), per_output=False)

    def add_image_embeddings(self, x: Value, part: int, parts: int) -> Value:
        if not self._step.image_embeddings:
            return x
        rows = x.get().to(torch.float32, copy=True)
        for first, flat in self._step.image_embeddings:
            features = flat.view(-1, parts, rows.shape[1])[:, part]
            target = rows[first : first + len(features)]
            target.copy_(target + features if part else features)
        return x.like(rows)

    def send(self, x: Value) -> None:
        self._sent = x.get(), x.per_output

    def embed(self, table: Linear, index: Index = "token") -> Value:
        [matrix] = self._matrices((table,), share=0)
        step = self._step
        indexes = {"token": step.tokens, "position": step.positions, "token_type": step.token_types}[index]
        if index == "token_type":
            indexes = indexes.clamp(0, table.weight.shape[0] - 1)
        return Value(matmul.look_up(matrix, indexes, self._resources.sampled), per_output=False)

    def embed_part(self, table: Linear, first: int) -> Value:
        """Looks tokens up in a shard of the table. Ranks never run ahead, so no token is still being sampled."""
        [matrix] = self._matrices((table,), share=0)
        indexes = self._step.tokens - first
        clamped = indexes.clamp(0, table.weight.shape[0] - 1)
        rows = matmul.look_up(matrix, clamped, self._resources.sampled)
        return Value(rows.masked_fill_((clamped != indexes)[:, None], 0), per_output=False)

    def adapt_embedding(self, x: Value, layer: Linear) -> Value:
        if not self._is_adapted(layer):
            return x
        step, rows, site = self._step, x.get(), self._weights.sites[layer]
        sampled, vocab_size, rank = self._resources.sampled, layer.weight.shape[1], step.loras.rank_at(site, layer)
        low_rank.add_embedding_updates(step.tokens, sampled, vocab_size, rows, step.tiles, site, rank)
        return x.like(rows)

    def exchange(self, x: Value, collective: Collective, width: int) -> Value:
        rows = x.get().float()
        out = rows.new_empty((len(rows), width))
        if len(rows):
            collective(rows, out)
        return x.like(out)

    def linear(self, x: Value, *layers: Linear) -> list[Value]:
        step, rows, sites = self._step, x.get(self._dtype), self._weights.sites
        outs = self._multiply(rows, self._matrices(layers), layers)
        for layer, out in zip(layers, outs, strict=True):
            if self._is_adapted(layer):
                tiles = step.output_tiles if x.per_output else step.tiles
                low_rank.add_updates(rows, out, tiles, sites[layer], step.loras.rank_at(sites[layer], layer))
        return [x.like(out) for out in outs]

    def _is_adapted(self, layer: Linear) -> bool:
        """Tells whether an adapter of this step changes the layer. A step without tokens numbers the sites."""
        step, sites = self._step, self._weights.sites
        if not step.loras.rank and len(step.tokens):
            return False
        return sites.setdefault(layer, len(sites)) in step.loras.sites

    def linear_by_head(self, x: Value, layers: Sequence[Linear]) -> Value:
        """Treats each head as a separate row, which is routed to its matrix as it would be to an expert."""
        [stack] = self._matrices((layers[0],), lambda: [(layer,) for layer in layers])
        rows = x.get().reshape(-1, stack.inputs)
        chosen = torch.arange(len(rows), dtype=torch.int32, device=rows.device) % len(layers)
        out = matmul.multiply(rows, stack, self._resources.hardware, experts.group(chosen, stack))
        return x.like(out.view(-1, len(layers) * stack.outputs))

    def experts(
        self, x: Value, scores: Value, routing: Routing, layers: Sequence[Expert], activation: Activation
    ) -> Value:
        first, share = layers[0], routing.top_k / len(layers)
        gate_up = self._matrices(first.first_layers, lambda: [expert.first_layers for expert in layers], share)
        down = self._matrices((first.down,), lambda: [(expert.down,) for expert in layers], share)
        bias, scales = self._vector(routing.choice_bias), self._vector(routing.expert_scales)
        chosen, weights = experts.route(scores.get(), routing, bias, scales)
        assignment = experts.group(chosen, gate_up[0])
        from_tokens = assignment._replace(per_row=routing.top_k)
        gate, *up = self._multiply(x.get(self._dtype), gate_up, first.first_layers, from_tokens)
        activated = rowwise.activate(gate, activation, up[0] if up else None, self._dtype)
        [outputs] = self._multiply(activated, down, (first.down,), assignment)
        return x.like(experts.combine(outputs, weights))

    def normalize(self, x: Value, norm: Norm) -> Value:
        weight, bias = self._vector(norm.weight), self._vector(norm.bias)
        weights = rowwise.NormWeights(norm.width, norm.epsilon, weight, bias, norm.centered)
        if not x.addend:
            return Value(x.get(), x.per_output, norm=weights)
        total, normed = rowwise.normalize(x.source, weights, self._dtype, *x.addend)
        x.replace_with(total)
        return x.like(normed)

    def add(self, a: Value, b: Value, b_scale: float = 1) -> Value:
        return Value(a.get(), a.per_output, addend=(b.get(), b_scale))

    def activate(self, x: Value, activation: Activation, times: Value | None = None) -> Value:
        if times is None:
            return x.like(rowwise.activate(x.get(), activation, None, torch.float32))
        return x.like(rowwise.activate(x.get(), activation, times.get(), self._dtype))

    def columns(self, x: Value, first: int, count: int) -> Value:
        return x.like(x.get()[:, first : first + count])

    def join_heads(self, a: Value, b: Value, heads: int) -> Value:
        parts = [torch.unflatten(part.get().float(), 1, (heads, -1)) for part in (a, b)]
        return a.like(torch.cat(parts, dim=2).flatten(1))

    def rotary_angles(self, rotary: Rotary) -> Value:
        frequencies, axes, magnitude = self._resources.rope_tables(rotary)
        self._weights.has_axes |= bool(len(axes))
        angles = (self._step.coordinates[:, axes] if len(axes) else self._step.positions[:, None]) * frequencies
        both = torch.cat([angles.cos(), angles.sin()], dim=1)
        weight, period = rotary.growth
        if weight:
            both *= 1 + weight * torch.log1p((self._step.positions[:, None] // period).float())
        return Value(both if magnitude == 1 else both * magnitude, per_output=False)

    def rotate(self, x: Value, angles: Value, head_dim: int) -> Value:
        unrotated = Heads(x.get(), head_dim) if x.rotation else x.as_heads(head_dim)
        return Value(unrotated.x, x.per_output, norm=unrotated.norm, rotation=(angles.get(), head_dim))

    def store_kv(self, cache: PagedKv, keys: Value, values: Value | None = None) -> None:
        layer = self._resources.pools.cache(cache)
        if cache.compress_ratio:
            indexer.store(keys.get(), layer, self._step)
        else:
            heads.store(keys.as_heads(cache.head_dim), values.get() if values else None, layer, self._step)

    def attend(
        self, cache: PagedKv, queries: Value, scale: float, cap: float = 0, sinks: StoredTensor | None = None
    ) -> Value:
        step, layer, hardware = self._step, self._resources.pools.cache(cache), self._resources.hardware
        spans, scoring = step.output_spans if queries.per_output else step.spans, (scale, cap, self._vector(sinks))
        return queries.like(attention.attend(queries.get(), layer, scoring, step, spans, hardware, self._dtype))

    def attend_sparse(
        self, cache: PagedKv, queries: Value, scale: float, index: PagedKv, index_queries: Value, top_k: int
    ) -> Value:
        step, pools, hardware = self._step, self._resources.pools, self._resources.hardware
        selection = indexer.select(index_queries.get(), pools.cache(index), top_k, step)
        arguments = (pools.cache(cache), (scale, 0, None), step, [selection.spans(step)], hardware, self._dtype)
        return queries.like(attention.attend(queries.get(), *arguments, selection))

    def convolve(self, layer: Convolution, x: Value) -> Value:
        weights = self._weights.vector(layer.weight), self._vector(layer.bias)
        return x.like(recurrence.convolve(x.get(), layer, *weights, self._resources.pools.state(layer), self._step))

    def recur(self, layer: Recurrence, qkv: Value, dt: Value, beta: Value | None = None) -> Value:
        inputs, state = (qkv.get(), dt.get(), beta.get() if beta else None), self._resources.pools.state(layer)
        vectors = [self._vector(vector) for vector in (layer.decay_rate, layer.dt_bias, layer.skip)]
        return qkv.like(recurrence.recur(*inputs, layer, vectors, state, self._step))

    def mix_streams(self, x: Value, gates: Value, count: int) -> Value:
        return x.like(streams.mix(x.get(), gates.get(), count))

    def add_to_streams(self, x: Value, addend: Value, weights: Value) -> Value:
        return x.like(streams.add(x.get(), addend.get(), weights.get()))

    def dot_by_head(self, a: Value, b: Value, heads: int) -> Value:
        return a.like(streams.dot_by_head(a.get(), b.get(), heads))

    def select_outputs(self, x: Value) -> Value:
        return Value(x.get().index_select(0, self._step.output_rows), per_output=True)

    def _matrices(
        self, layers: Layers, stack: Callable[[], Sequence[Layers]] | None = None, share: float = 1
    ) -> list[Matrix]:
        if not len(self._step.tokens):
            self._weights.declare(stack() if stack else [layers], share)
        return self._weights.matrices(layers)

    def _multiply(
        self, x: Tensor, matrices: Sequence[Matrix], layers: Layers, assignment: RowAssignment | None = None
    ) -> list[Tensor]:
        """Multiplies by the fused matrices, and returns each layer's columns of the products."""
        products = (matmul.multiply(x, matrix, self._resources.hardware, assignment) for matrix in matrices)
        outs, product, first = [], next(products), 0
        for layer in layers:
            if first == product.shape[1]:
                product, first = next(products), 0
            outs.append(product[:, first : first + layer.weight.shape[0]])
            first += layer.weight.shape[0]
        return outs

    def _vector(self, tensor: StoredTensor | None) -> Tensor | None:
        return self._weights.vector(tensor) if tensor else None
