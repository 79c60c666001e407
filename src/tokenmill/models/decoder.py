"""A decoder-only language model: an embedding, a stack of layers and a head."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenmill.backends.ops import Linear, Ops, Tensor
from tokenmill.models.blocks import DecoderLayer, RmsNorm
from tokenmill.models.rope import Rope


@dataclass(frozen=True)
class Decoder:
    embedding: Linear
    rope: Rope
    layers: Sequence[DecoderLayer]
    norm: RmsNorm
    head: Linear

    @property
    def vocab_size(self) -> int:
        return self.head.weight.shape[0]

    @property
    def default_context(self) -> int:
        return self.rope.max_positions

    @property
    def longest_context(self) -> int:
        return self.rope.longest_context

    def __call__(self, ops: Ops[Tensor]) -> Tensor:
        x = ops.embed(self.embedding)
        angles = ops.rotary_angles(self.rope)
        for layer in self.layers:
            x = layer(ops, x, angles, last=layer is self.layers[-1])
        return ops.linear(self.norm(ops, x), self.head)[0]
