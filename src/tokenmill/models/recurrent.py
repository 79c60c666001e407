"""Defines the token mixers that keep a state of fixed size for each sequence, in place of a KV cache."""

from dataclasses import dataclass, replace

import numpy as np

from tokenmill.backends.ops import MAX_HISTORY, Activation, Convolution, Linear, Norm, Recurrence, Tensor
from tokenmill.checkpoint.config import Config
from tokenmill.models.blocks import PRODUCT, Step
from tokenmill.models.scope import Scope

MAX_RECURRENT_SIZE = 4096  # of a head, and of the number of heads


@dataclass(frozen=True)
class DeltaNet:
    qkv: Linear
    gate: Linear
    dt: Linear
    beta: Linear
    convolution: Convolution
    recurrence: Recurrence
    norm: Norm
    gate_activation: Activation
    output: Linear

    def __call__(self, step: Step[Tensor], x: Tensor) -> Tensor:
        ops = step.ops
        qkv, gate, dt, beta = ops.linear(x, self.qkv, self.gate, self.dt, self.beta)
        mixed = ops.recur(self.recurrence, ops.convolve(self.convolution, qkv), dt, beta)
        return step.run(self.output, ops.activate(gate, self.gate_activation, ops.normalize(mixed, self.norm)))


@dataclass(frozen=True)
class Mamba2:
    qkv: Linear  # C, B and x
    gate: Linear
    dt: Linear
    convolution: Convolution
    recurrence: Recurrence
    norm: Norm
    output: Linear

    def __call__(self, step: Step[Tensor], x: Tensor) -> Tensor:
        ops = step.ops
        qkv, gate, dt = ops.linear(x, self.qkv, self.gate, self.dt)
        mixed = ops.recur(self.recurrence, ops.convolve(self.convolution, qkv), dt)
        return step.run((self.norm, self.output), ops.activate(gate, Activation("silu"), mixed))


@dataclass(frozen=True)
class ShortConvolution:
    """Runs LFM2's mixer, which is a convolution with a linear gate before it and another after it."""

    input_gate: Linear
    output_gate: Linear
    value: Linear
    convolution: Convolution
    output: Linear

    def __call__(self, step: Step[Tensor], x: Tensor) -> Tensor:
        ops = step.ops
        input_gate, output_gate, value = ops.linear(x, self.input_gate, self.output_gate, self.value)
        mixed = ops.convolve(self.convolution, ops.activate(input_gate, PRODUCT, value))
        return step.run(self.output, ops.activate(output_gate, PRODUCT, mixed))


def read_convolution(
    scope: Scope, channels: int, config: Config, taps_key: str, *, dilation: int = 1, applies_silu: bool = True
) -> Convolution:
    taps = config.size(taps_key, high=MAX_HISTORY // dilation + 1)
    return Convolution(
        scope.tensor("weight", channels, 1, taps), scope.optional("bias", channels), dilation, applies_silu
    )


def select_channels(convolution: Convolution, channels: np.ndarray) -> Convolution:
    weight, bias = convolution.weight, convolution.bias
    selected = weight.computed("channels", lambda whole: whole[channels], len(channels), *weight.shape[1:])
    return replace(convolution, weight=selected, bias=bias.select(channels) if bias else None)
