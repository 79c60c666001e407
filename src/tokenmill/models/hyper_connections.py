"""Defines hyper-connections, in which the hidden state is several residual streams side by side."""

from dataclasses import dataclass

from tokenmill.backends.ops import Activation, Convolution, DiskTable, Linear, Norm, Tensor
from tokenmill.models.blocks import Block, Step, scaled

_SIGMOID = Activation("sigmoid")


@dataclass(frozen=True)
class Repeat:
    """Starts each stream as a copy of x."""

    streams: int

    def __call__(self, step: Step[Tensor], x: Tensor) -> Tensor:
        repeated = x
        for _ in range(self.streams - 1):
            repeated = step.ops.join_heads(repeated, x, 1)
        return repeated


@dataclass(frozen=True)
class MixStreams:
    """Normalizes the streams, and returns their mean under gates that a low-rank MLP computes from them."""

    norm: Norm
    down: Linear
    up: Linear
    streams: int

    def __call__(self, step: Step[Tensor], x: Tensor) -> Tensor:
        normalized = step.run(self.norm, x)
        return self.mix(step, normalized, step.run(self.down, normalized))

    def mix(self, step: Step[Tensor], normalized: Tensor, low_rank: Tensor) -> Tensor:
        gates = step.run((scaled(1 / self.streams), Activation("silu"), self.up), low_rank)
        return step.ops.mix_streams(normalized, gates, self.streams)


@dataclass(frozen=True)
class HyperResidual:
    """Runs a block on a mix of the streams, and adds its output to each of them with a weight from 0 to 2."""

    input: MixStreams
    injection: Linear
    block: Block

    def __call__(self, step: Step[Tensor], x: Tensor) -> Tensor:
        normalized = step.run(self.input.norm, x)
        low_rank, injection = step.ops.linear(normalized, self.input.down, self.injection)
        weights = step.run((scaled(1 / self.input.streams), _SIGMOID, scaled(2)), injection)
        return step.ops.add_to_streams(x, step.run(self.block, self.input.mix(step, normalized, low_rank)), weights)


@dataclass(frozen=True)
class AddNgramEmbeddings:
    """Adds a value from the tokens' n-grams to each stream, as far as the stream agrees with their key for it."""

    table: DiskTable
    key: Linear
    value: Linear
    key_norm: Norm
    query_norm: Norm
    convolution_norm: Norm
    convolution: Convolution
    streams: int

    def __call__(self, step: Step[Tensor], x: Tensor) -> Tensor:
        ops = step.ops
        keys, value = ops.linear(ops.embed_from_disk(self.table), self.key, self.value)
        scores = ops.dot_by_head(step.run(self.key_norm, keys), step.run(self.query_norm, x), self.streams)
        roots = ops.activate(scores, Activation("signed_sqrt", self.key_norm.width**-0.5))
        gated = ops.activate(roots, _SIGMOID, step.run(Repeat(self.streams), value))
        return ops.add(x, ops.add(gated, ops.convolve(self.convolution, step.run(self.convolution_norm, gated))))


@dataclass(frozen=True)
class AddToReceivedStreams:
    """Starts an MTP head's streams from the model's own, each projected and added to the token's embedding."""

    embedding: Block
    received_norm: Norm
    projection: Linear
    streams: int

    def __call__(self, step: Step[Tensor], x: Tensor) -> Tensor:
        received = step.run(self.received_norm, step.ops.receive(self.streams * self.received_norm.width))
        projected = step.ops.linear_by_head(received, [self.projection] * self.streams)
        return step.ops.add(projected, step.run((self.embedding, Repeat(self.streams)), x))
