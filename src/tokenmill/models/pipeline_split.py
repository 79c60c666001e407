"""Cuts a model into stages of consecutive layers. Each sends its rows on, with whatever it keeps for later layers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

from tokenmill.backends.ops import PagedKv, Tensor
from tokenmill.errors import InvalidInputError
from tokenmill.models.blocks import Block, Keep, Residual, Send, Step, layers_of, walk
from tokenmill.models.decoder import Decoder
from tokenmill.models.mixers import leaves_state


def plan_stages(model: Decoder, count: int) -> list[slice]:
    """Each stage's blocks, with about as many weights to multiply by as every other's."""
    allowed = _allowed_cuts(model.blocks)
    if count > (most := len(allowed) + 1):
        sizes = f"1 to {most}" if allowed else "1"
        raise InvalidInputError(
            "pipeline_parallel_size", f"is {count}, more than this model's layers make", f"use {sizes}"
        )
    before = [0, *accumulate(map(_count_weights, model.blocks))]
    cuts = [0]
    for stages_left in range(count, 1, -1):
        goal = before[cuts[-1]] + (before[-1] - before[cuts[-1]]) / stages_left
        choices = allowed[: len(allowed) - stages_left + 2]
        cuts.append(min((abs(before[cut] - goal), cut) for cut in choices if cut > cuts[-1])[1])
    return list(map(slice, cuts, [*cuts[1:], len(model.blocks)]))


def cut_stage(model: Decoder, blocks: slice) -> Decoder:
    own, source = model.blocks[blocks], model.source
    if blocks.start:
        source = ReceiveHiddenStates(layers_of(own[0])[0].weight.shape[1], _kept(model.blocks[: blocks.start]))
    if blocks.stop < len(model.blocks):
        own = (*own, _BesideKept(_kept(model.blocks[: blocks.stop])), Send(every_token=True))
    return replace(model, blocks=own, source=source, embedding_layer=None if blocks.start else model.embedding_layer)


@dataclass(frozen=True)
class ReceiveHiddenStates:
    """From the stage before."""

    hidden_width: int
    kept: dict[str, int]  # each one's width

    @property
    def width(self) -> int:
        return self.hidden_width + sum(self.kept.values())

    def __call__(self, step: Step[Tensor]) -> Tensor:
        rows, first = step.ops.receive(self.width), self.hidden_width
        for key, width in self.kept.items():
            step.share(key, partial(step.ops.columns, rows, first, width))
            first += width
        return step.ops.columns(rows, 0, self.hidden_width) if self.kept else rows


@dataclass(frozen=True)
class _BesideKept:
    kept: dict[str, int]

    def __call__(self, step: Step[Tensor], x: Tensor) -> Tensor:
        for key in self.kept:
            x = step.ops.join_heads(x, step.shared(key), 1)
        return x


def _allowed_cuts(blocks: Sequence[Block]) -> list[int]:
    """Before any layer but the first, unless a later layer reads an earlier one's cache."""
    starts = [
        i for i, block in enumerate(blocks) if isinstance(block, Residual) and any(map(leaves_state, block.blocks))
    ]
    users: dict[PagedKv, list[int]] = {}
    for place, block in enumerate(blocks):
        for cache in (part for part in walk(block) if isinstance(part, PagedKv)):
            users.setdefault(cache, []).append(place)
    return [cut for cut in starts[1:] if not any(own[0] < cut <= own[-1] for own in users.values())]


def _count_weights(block: Block) -> int:
    return sum(math.prod(layer.weight.shape) for layer in layers_of(block))


def _kept(blocks: tuple[Block, ...]) -> dict[str, int]:
    return {part.key: part.width for part in walk(blocks) if isinstance(part, Keep)}
