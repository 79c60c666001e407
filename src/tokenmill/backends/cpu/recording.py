"""`Ops` for the CPU: a forward pass is written down once, then built into a native program."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.cpu import _native, loudness
from tokenmill.backends.cpu.loudness import Loudness
from tokenmill.backends.ops import Linear, Model, PagedKv, Rotary
from tokenmill.checkpoint.tensors import StoredTensor


@dataclass(frozen=True, eq=False)
class Value:
    """Stands for a tensor that each step will compute."""

    width: int
    per_output: bool = False
    guess: Loudness | None = None

    @property
    def loudness(self) -> Loudness:
        return self.guess or loudness.even(self.width)


@dataclass(frozen=True)
class Target:
    """What a recording is built onto."""

    program: _native.Program
    matrices: Mapping[StoredTensor, _native.Matrix]
    caches: Mapping[PagedKv, _native.KvLayer]
    max_model_len: int


class _Operation(NamedTuple):
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    emit: Callable[..., None]  # takes the target, then the buffer of each input and each output


class Recording:
    def __init__(self, model: Model) -> None:
        self.uses: list[tuple[Linear, Loudness]] = []  # each layer, with the loudness of its input
        self.multiplied: set[StoredTensor] = set()
        self.caches: list[PagedKv] = []
        self._operations: list[_Operation] = []
        self._logits = model(self)
        self._buffers = self._share_buffers()

    def bytes_per_row(self, *, per_output: bool) -> int:
        return 4 * sum(buffer.width for buffer in set(self._buffers.values()) if buffer.per_output == per_output)

    def build(self, target: Target) -> int:
        """Append the operations to the target's program, and return the tensor that holds the logits."""
        buffers = dict.fromkeys(self._buffers.values())
        ids = {buffer: target.program.tensor(buffer.width, buffer.per_output) for buffer in buffers}
        for inputs, outputs, emit in self._operations:
            emit(target, *(ids[self._buffers[value]] for value in (*inputs, *outputs)))
        return ids[self._buffers[self._logits]]

    def embed(self, table: Linear) -> Value:
        def emit(target: Target, out: int) -> None:
            target.program.embed(target.matrices[table.weight], out)

        output = Value(table.weight.shape[1])
        self.uses.append((table, output.loudness))
        return self._record([], output, emit)

    def linear(self, x: Value, *layers: Linear) -> list[Value]:
        def emit(target: Target, x: int, *outs: int) -> None:
            pairs = zip(layers, outs, strict=True)
            target.program.linear(x, [(target.matrices[i.weight], _floats(i.bias), out) for i, out in pairs])

        self.multiplied.update(layer.weight for layer in layers)
        self.uses += [(layer, x.loudness) for layer in layers]
        outputs = [
            Value(layer.weight.shape[0], x.per_output, loudness.after_linear(layer.weight, x.loudness))
            for layer in layers
        ]
        self._operations.append(_Operation([x], outputs, emit))
        return outputs

    def rms_norm(self, x: Value, weight: StoredTensor, epsilon: float) -> Value:
        def emit(target: Target, x: int, out: int) -> None:
            target.program.rms_norm(x, _floats(weight), epsilon, out)

        return self._record([x], replace(x, guess=loudness.after_norm(weight)), emit)

    def add(self, a: Value, b: Value) -> Value:
        return self._record([a, b], replace(a, guess=None), lambda t, *ids: t.program.add(*ids))

    def silu_gate(self, gate: Value, up: Value) -> Value:
        return self._record(
            [gate, up],
            replace(gate, guess=loudness.after_product(gate.loudness, up.loudness)),
            lambda t, *ids: t.program.silu_gate(*ids),
        )

    def rotary_angles(self, rotary: Rotary) -> Value:
        def emit(target: Target, out: int) -> None:
            target.program.rotary_angles(*rotary.resolve(target.max_model_len), out)

        return self._record([], Value(2 * rotary.pairs), emit)

    def rotate(self, x: Value, angles: Value, head_dim: int) -> Value:
        def emit(target: Target, x: int, angles: int, out: int) -> None:
            target.program.rotate(x, angles, head_dim, out)

        return self._record([x, angles], replace(x), emit)

    def store_kv(self, cache: PagedKv, keys: Value, values: Value) -> None:
        def emit(target: Target, keys: int, values: int) -> None:
            target.program.store_kv(keys, values, target.caches[cache])

        self.caches.append(cache)
        self._operations.append(_Operation([keys, values], [], emit))

    def attend(self, cache: PagedKv, queries: Value, scale: float) -> Value:
        def emit(target: Target, queries: int, out: int) -> None:
            target.program.attend(queries, target.caches[cache], scale, out)

        return self._record([queries], replace(queries, guess=None), emit)

    def select_outputs(self, x: Value) -> Value:
        return self._record([x], Value(x.width, per_output=True), lambda t, *ids: t.program.select_outputs(*ids))

    def _record(self, inputs: Sequence[Value], output: Value, emit: Callable[..., None]) -> Value:
        self._operations.append(_Operation(inputs, [output], emit))
        return output

    def _share_buffers(self) -> dict[Value, Value]:
        """Map each value to the one whose memory it takes over. No operation writes over its own input."""
        last_use = {value: operation for operation in self._operations for value in operation.inputs}
        free: defaultdict[tuple[int, bool], list[Value]] = defaultdict(list)
        buffers: dict[Value, Value] = {}
        for operation in self._operations:
            for value in operation.outputs:
                spare = free[value.width, value.per_output]
                buffers[value] = spare.pop() if spare else value
            for value in dict.fromkeys(operation.inputs):
                if last_use[value] is operation:
                    free[value.width, value.per_output].append(buffers[value])
        return buffers


def _floats(tensor: StoredTensor | None) -> NDArray[np.float32]:
    if tensor is None:
        return np.empty(0, np.float32)
    values = tensor.to_float32()
    tensor.drop_pages()
    return values
