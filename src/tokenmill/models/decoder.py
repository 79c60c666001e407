"""A decoder-only language model: an embedding, and then blocks that end in logits."""

from dataclasses import dataclass

from tokenmill.backends.ops import Linear, Ops, Tensor
from tokenmill.models.blocks import Block, Residual, Step
from tokenmill.models.mixers import leaves_state


@dataclass(frozen=True)
class Decoder:
    embedding: Linear
    blocks: tuple[Block, ...]
    default_context: int
    longest_context: int

    @property
    def vocab_size(self) -> int:
        return self.embedding.weight.shape[0]

    def __call__(self, ops: Ops[Tensor]) -> Tensor:
        # Once the last keys and states are stored, nothing needs the rows that get no logits.
        storing = (isinstance(block, Residual) and any(map(leaves_state, block.blocks)) for block in self.blocks)
        cut = max(place for place, stores in enumerate(storing, 1) if stores)
        step = Step(ops)
        x = step.run(self.blocks[:cut], ops.embed(self.embedding))
        return step.run(self.blocks[cut:], step.keep_outputs(x))
