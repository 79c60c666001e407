"""Implements `Ops` for the CPU. A forward pass is recorded once, and then built into a native program."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple

from tokenmill.arithmetic import round_up
from tokenmill.backends.cpu import _native, importance
from tokenmill.backends.cpu.importance import Importance
from tokenmill.backends.cpu.pools import recurrent_heads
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
    Stage,
    StatefulLayer,
)
from tokenmill.checkpoint.tensors import StoredTensor


@dataclass(frozen=True, eq=False)
class Value:
    """Stands for a tensor that each step will compute."""

    width: int
    per_output: bool = False
    estimate: Importance | None = None

    @property
    def importance(self) -> Importance:
        return self.estimate or importance.uniform(self.width)


@dataclass(frozen=True)
class Target:
    """Holds the native program that a recording is built into, and the memory that it will use."""

    program: _native.Program
    matrices: Mapping[StoredTensor, _native.Matrix]
    caches: Mapping[PagedKv, _native.KvLayer]
    states: Mapping[StatefulLayer, _native.StateLayer]
    max_model_len: int
    sites: dict[Linear, int] = field(default_factory=dict)  # each layer's index in an adapter, filled by `build`

    def weights(self, layer: Linear) -> _native.Weights:
        return _native.Weights(self.matrices[layer.weight], _floats(layer.bias))


class _Operation(NamedTuple):
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    emit: Callable[..., None]  # takes the target, then the buffer of each input and each output

    @property
    def values(self) -> tuple[Value, ...]:
        return (*self.inputs, *self.outputs)


class Recording:
    def __init__(self, *stages: Stage) -> None:
        """Records each stage as one segment of the program."""
        self.uses: list[tuple[Linear, Importance]] = []  # each layer, with the importance of its inputs
        self.read_shares: dict[StoredTensor, float] = {}  # each matrix, with the share of tokens that read it
        self.caches: list[PagedKv] = []
        self.stateful: list[StatefulLayer] = []
        self.inputs: list[DiskTable | None] = []  # what comes with a step, in order; None is the hidden states
        self.rotaries: list[Rotary] = []
        self._operations: list[_Operation] = []
        self._sent: list[Value] = []
        self._results: list[Value] = []
        for stage in stages:
            results = [stage(self), *self._sent]
            self._results += results
            # Making the results inputs of this last operation keeps their buffers until the segment ends.
            self._operations.append(_Operation(results, [], lambda target, *_: target.program.begin_segment()))
        self._buffers = self._share_buffers()

    def bytes_per_row(self, *, per_output: bool) -> int:
        return 4 * sum(buffer.width for buffer in set(self._buffers.values()) if buffer.per_output == per_output)

    def build(self, target: Target) -> list[int]:
        """Appends the operations to the program, and returns the tensor ids of the results and of what is sent."""
        buffers = dict.fromkeys(self._buffers.values())
        ids = {buffer: target.program.tensor(buffer.width, buffer.per_output) for buffer in buffers}
        for operation in self._operations:
            operation.emit(target, *(ids[self._buffers[value]] for value in operation.values))
        return [ids[self._buffers[value]] for value in self._results]

    def embed(self, table: Linear, index: Index = "token") -> Value:
        output, by = Value(table.weight.shape[1]), _native.Index[index]
        self.uses.append((table, output.importance))
        return self._record([], output, lambda t, out: t.program.embed(t.matrices[table.weight], by, out))

    def embed_part(self, table: Linear, first: int) -> Value:
        output = Value(table.weight.shape[1])
        self.uses.append((table, output.importance))
        return self._record([], output, lambda t, out: t.program.embed_part(t.matrices[table.weight], first, out))

    def adapt_embedding(self, x: Value, layer: Linear) -> Value:
        def emit(target: Target, x: int) -> None:
            target.sites[layer] = target.program.adapt_embedding(x, layer.weight.shape[1])

        self._operations.append(_Operation([x], [], emit))
        return x

    def exchange(self, x: Value, collective: Collective, width: int) -> Value:
        return self._record([x], Value(width, x.per_output), lambda t, x, out: t.program.exchange(x, collective, out))

    def embed_from_disk(self, table: DiskTable) -> Value:
        return self.receive(table.width, table)

    def receive(self, width: int, table: DiskTable | None = None) -> Value:
        self.inputs.append(table)
        return self._record([], Value(width), lambda t, out: t.program.receive(out))

    def add_image_embeddings(self, x: Value, part: int, parts: int) -> Value:
        return self._record([x], replace(x), lambda t, x, out: t.program.add_image_embeddings(x, part, parts, out))

    def send(self, x: Value) -> None:
        self._sent.append(x)

    def linear(self, x: Value, *layers: Linear) -> list[Value]:
        def emit(target: Target, x: int, *outs: int) -> None:
            first_site = target.program.linear(x, list(zip(map(target.weights, layers), outs, strict=True)))
            target.sites.update((layer, site) for site, layer in enumerate(layers, first_site))

        outputs = [Value(layer.weight.shape[0], x.per_output, self._use(layer, x.importance)) for layer in layers]
        self._operations.append(_Operation([x], outputs, emit))
        return outputs

    def linear_by_head(self, x: Value, layers: Sequence[Linear]) -> Value:
        def emit(target: Target, x: int, out: int, scratch: int) -> None:
            target.program.linear_by_head(x, [target.matrices[layer.weight] for layer in layers], scratch, out)

        outputs, inputs = layers[0].weight.shape
        for layer in layers:
            self._use(layer, importance.uniform(inputs))
        scratch = len(layers) * round_up(outputs, _native.GROUP)
        return self._record([x], Value(len(layers) * outputs, x.per_output), emit, scratch)

    def experts(
        self, x: Value, scores: Value, routing: Routing, experts: Sequence[Expert], activation: Activation
    ) -> Value:
        def emit(target: Target, x: int, scores: int, out: int, scratch: int) -> None:
            packed = [
                (target.weights(e.gate) if e.gate else None, target.weights(e.up), target.weights(e.down))
                for e in experts
            ]
            native = _native_routing(routing, len(experts))
            target.program.experts(x, scores, packed, native, _native_activation(activation), scratch, out)

        share = routing.top_k / len(experts)
        for expert in experts:
            estimates = [self._use(layer, x.importance, share) for layer in expert.first_layers]
            self._use(expert.down, reduce(importance.after_product, estimates), share)
        inner = experts[0].up.weight.shape[0]
        scratch = routing.top_k * (2 * round_up(inner, _native.GROUP) + round_up(x.width, _native.GROUP))
        return self._record([x, scores], replace(x, estimate=None), emit, scratch)

    def normalize(self, x: Value, norm: Norm) -> Value:
        def emit(target: Target, x: int, out: int) -> None:
            weight = _floats(norm.weight) or [1.0] * norm.width
            target.program.normalize(x, norm.width, weight, _floats(norm.bias), norm.epsilon, norm.centered, out)

        estimate = importance.after_norm(norm.weight, x.width) if norm.weight else None
        return self._record([x], replace(x, estimate=estimate), emit)

    def add(self, a: Value, b: Value, b_scale: float = 1) -> Value:
        return self._record([a, b], replace(a, estimate=None), lambda t, a, b, out: t.program.add(a, b, b_scale, out))

    def activate(self, x: Value, activation: Activation, times: Value | None = None) -> Value:
        function = _native_activation(activation)
        if times is None:
            return self._record([x], replace(x), lambda t, x, out: t.program.activate(x, function, None, out))
        # A sigmoid does not grow with its input, so x says nothing of the output's size.
        is_bounded = activation.function == "sigmoid"
        estimate = times.estimate if is_bounded else importance.after_product(x.importance, times.importance)
        output = replace(times, estimate=estimate)
        return self._record([x, times], output, lambda t, x, *ids: t.program.activate(x, function, *ids))

    def columns(self, x: Value, first: int, count: int) -> Value:
        return self._record([x], Value(count, x.per_output), lambda t, x, out: t.program.columns(x, first, out))

    def join_heads(self, a: Value, b: Value, heads: int) -> Value:
        joined = Value(a.width + b.width, a.per_output)
        return self._record([a, b], joined, lambda t, a, b, out: t.program.join_heads(a, b, heads, out))

    def rotary_angles(self, rotary: Rotary) -> Value:
        self.rotaries.append(rotary)

        def emit(target: Target, out: int) -> None:
            frequencies, magnitude = rotary.resolve(target.max_model_len)
            target.program.rotary_angles(frequencies.tolist(), rotary.axes, magnitude, *rotary.growth, out)

        return self._record([], Value(2 * rotary.pairs), emit)

    def rotate(self, x: Value, angles: Value, head_dim: int) -> Value:
        return self._record([x, angles], replace(x), lambda t, x, by, out: t.program.rotate(x, by, head_dim, out))

    def store_kv(self, cache: PagedKv, keys: Value, values: Value | None = None) -> None:
        def emit(target: Target, keys: int, values: int) -> None:
            target.program.store_kv(keys, values, target.caches[cache])

        self.caches.append(cache)
        self._operations.append(_Operation([keys, values or keys], [], emit))

    def attend(
        self, cache: PagedKv, queries: Value, scale: float, cap: float = 0, sinks: StoredTensor | None = None
    ) -> Value:
        def emit(target: Target, queries: int, out: int) -> None:
            target.program.attend(queries, target.caches[cache], scale, cap, _floats(sinks), out)

        width = queries.width // cache.head_dim * (cache.latent_dim or cache.head_dim)
        return self._record([queries], Value(width, queries.per_output), emit)

    def attend_sparse(
        self, cache: PagedKv, queries: Value, scale: float, index: PagedKv, index_queries: Value, top_k: int
    ) -> Value:
        def emit(target: Target, queries: int, index_queries: int, out: int) -> None:
            caches = target.caches
            target.program.attend_sparse(queries, caches[cache], scale, index_queries, caches[index], top_k, out)

        return self._record([queries, index_queries], Value(queries.width), emit)

    def convolve(self, layer: Convolution, x: Value) -> Value:
        def emit(target: Target, x: int, out: int) -> None:
            weight, bias = _floats(layer.weight), _floats(layer.bias)
            target.program.convolve(x, target.states[layer], weight, bias, layer.dilation, layer.applies_silu, out)

        self.stateful.append(layer)
        return self._record([x], Value(x.width), emit)

    def recur(self, layer: Recurrence, qkv: Value, dt: Value, beta: Value | None = None) -> Value:
        def emit(target: Target, qkv: int, dt: int, beta_or_dt: int, out: int) -> None:
            gates, state = (dt, beta_or_dt if beta else None), target.states[layer]
            decay_rate, dt_bias, skip = map(_floats, (layer.decay_rate, layer.dt_bias, layer.skip))
            heads = recurrent_heads(layer)
            target.program.recur(qkv, *gates, state, heads, decay_rate, dt_bias, skip, layer.dt_limit, out)

        self.stateful.append(layer)
        return self._record([qkv, dt, beta or dt], Value(layer.value_heads * layer.value_dim), emit)

    def mix_streams(self, x: Value, gates: Value, streams: int) -> Value:
        output = Value(x.width // streams, x.per_output, importance.after_mean(x.importance, streams))
        return self._record([x, gates], output, lambda t, *ids: t.program.mix_streams(*ids))

    def add_to_streams(self, x: Value, addend: Value, weights: Value) -> Value:
        output = replace(x, estimate=None)
        return self._record([x, addend, weights], output, lambda t, *ids: t.program.add_to_streams(*ids))

    def dot_by_head(self, a: Value, b: Value, heads: int) -> Value:
        return self._record([a, b], Value(heads, a.per_output), lambda t, *ids: t.program.dot_by_head(*ids))

    def select_outputs(self, x: Value) -> Value:
        return self._record([x], replace(x, per_output=True), lambda t, *ids: t.program.select_outputs(*ids))

    def _use(self, layer: Linear, input_importance: Importance, share: float = 1) -> Importance:
        """Notes that a step multiplies by the layer, and returns the importance of its outputs."""
        self.read_shares[layer.weight] = share
        self.uses.append((layer, input_importance))
        return importance.after_linear(layer.weight, input_importance)

    def _record(self, inputs: Sequence[Value], output: Value, emit: Callable[..., None], scratch: int = 0) -> Value:
        """Appends an operation. If it needs a `scratch` tensor of that width, `emit` gets it last."""
        outputs = [output, Value(scratch, output.per_output)] if scratch else [output]
        self._operations.append(_Operation(inputs, outputs, emit))
        return output

    def _share_buffers(self) -> dict[Value, Value]:
        """Maps each value to the one whose buffer it reuses. No operation overwrites its input."""
        last_use = {value: operation for operation in self._operations for value in operation.values}
        free: defaultdict[tuple[int, bool], list[Value]] = defaultdict(list)
        buffers: dict[Value, Value] = {}
        for operation in self._operations:
            for value in operation.outputs:
                spare = free[value.width, value.per_output]
                buffers[value] = spare.pop() if spare else value
            for value in dict.fromkeys(operation.values):
                if last_use[value] is operation:
                    free[value.width, value.per_output].append(buffers[value])
        return buffers


def _native_activation(activation: Activation) -> _native.Activation:
    return _native.Activation(_native.Function[activation.function], activation.factor, activation.limit)


def _native_routing(routing: Routing, experts: int) -> _native.Routing:
    choice_bias = _floats(routing.choice_bias) or [0.0] * experts
    scales = [routing.scale * scale for scale in _floats(routing.expert_scales) or [1.0] * experts]
    groups = (routing.groups, routing.top_groups, routing.group_top_k)
    return _native.Routing(routing.top_k, routing.is_sigmoid, routing.normalizes, *groups, choice_bias, scales)


def _floats(tensor: StoredTensor | None) -> list[float]:
    if tensor is None:
        return []
    values: list[float] = tensor.to_float32().reshape(-1).tolist()
    return values
