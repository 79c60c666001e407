"""Defines a language model: an embedding, and then blocks that end in logits or, for pooling, in hidden states."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from tokenmill.backends.ops import Linear, Ops, Origin, Tensor
from tokenmill.models.blocks import Block, ImageEmbeddings, Lookup, Send, Source, Step, layers_of
from tokenmill.models.mixers import writes_state

EMBEDDING_MODULE = "embed_tokens"


@dataclass(frozen=True)
class Decoder:
    embedding: Linear
    blocks: tuple[Block, ...]
    default_context: int
    longest_context: int
    source: Source | None = None  # in place of the embedding, for a rank that lacks some or all of it
    embedding_layer: Linear | None = None  # the embedding as adapters know it, on a rank that looks tokens up

    @classmethod
    def of(cls, embedding: Linear, blocks: tuple[Block, ...], default_context: int, longest_context: int) -> Self:
        """Returns a whole model. Adapters treat its embedding as a linear layer whose input is one-hot."""
        table = embedding.weight
        layer = Linear(table.transposed(), origin=Origin(EMBEDDING_MODULE, table.shape[1], table=table))
        return cls(embedding, blocks, default_context, longest_context, embedding_layer=layer)

    @property
    def vocab_size(self) -> int:
        return self.embedding.weight.shape[0]

    @property
    def layers(self) -> list[Linear]:
        """Returns every layer that an adapter might change, in an order that all ranks share."""
        return layers_of((self.embedding_layer, self.blocks))

    @cached_property
    def _blocks_on_every_row(self) -> int:
        """Counts the blocks up to the last that stores keys or states. Later ones need only the rows for logits."""
        return next(count for count in range(len(self.blocks), 0, -1) if _needs_every_row(self.blocks[count - 1]))

    def __call__(self, ops: Ops[Tensor]) -> Tensor:
        step, cut = Step(ops), self._blocks_on_every_row
        x = (self.source or Lookup(self.embedding))(step)
        if self.embedding_layer:
            x = ops.adapt_embedding(x, self.embedding_layer)
        x = step.run(self.blocks[:cut], x)
        return step.run(self.blocks[cut:], step.keep_outputs(x))


def _needs_every_row(block: Block) -> bool:
    return writes_state(block) or isinstance(block, ImageEmbeddings) or block == Send(every_token=True)
