"""A decoder-only language model: an embedding, and then blocks that end in logits."""

from dataclasses import dataclass

from tokenmill.backends.ops import Linear, Ops, Tensor
from tokenmill.models.blocks import Block, Inlay, Lookup, Residual, Send, Source, Step
from tokenmill.models.mixers import leaves_state


@dataclass(frozen=True)
class Decoder:
    embedding: Linear
    blocks: tuple[Block, ...]
    default_context: int
    longest_context: int
    source: Source | None = None  # in place of the embedding, for a rank that lacks some or all of it

    @property
    def vocab_size(self) -> int:
        return self.embedding.weight.shape[0]

    def __call__(self, ops: Ops[Tensor]) -> Tensor:
        # Once the last keys and states are stored, nothing needs the rows that get no logits.
        cut = max(place for place, block in enumerate(self.blocks, 1) if _needs_every_row(block))
        step = Step(ops)
        x = step.run(self.blocks[:cut], (self.source or Lookup(self.embedding))(step))
        return step.run(self.blocks[cut:], step.keep_outputs(x))


def _needs_every_row(block: Block) -> bool:
    if isinstance(block, Residual):
        return any(map(leaves_state, block.blocks))
    return isinstance(block, Inlay) or block == Send(every_token=True)
