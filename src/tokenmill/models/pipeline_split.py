"""Cuts a model into pipeline stages. Each sends on its hidden states, with any tensors that later layers share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

from tokenmill.backends.ops import PagedKv, Tensor
from tokenmill.errors import InvalidInputError
from tokenmill.models.blocks import Block, Keep, Send, Step, layers_of, walk
from tokenmill.models.decoder import Decoder
from tokenmill.models.mixers import writes_state


def plan_stages(model: Decoder, count: int) -> list[slice]:
    """Returns each stage's blocks, so that all stages have about as many weights to multiply by."""
    allowed = _allowed_cuts(model.blocks)
    if count > len(allowed) + 1:
        fix = f"use 1 to {len(allowed) + 1}" if allowed else "use 1"
        raise InvalidInputError("pipeline_parallel_size", f"is {count}, more than this model's layers make", fix)
    weights_before = [0, *accumulate(map(_count_weights, model.blocks))]
    cuts = [0]
    for stages_left in range(count, 1, -1):
        goal = weights_before[cuts[-1]] + (weights_before[-1] - weights_before[cuts[-1]]) / stages_left
        choices = allowed[: len(allowed) - stages_left + 2]
        cuts.append(min((abs(weights_before[cut] - goal), cut) for cut in choices if cut > cuts[-1])[1])
    return list(map(slice, cuts, [*cuts[1:], len(model.blocks)]))


def cut_stage(model: Decoder, blocks: slice) -> Decoder:
    stage, source = model.blocks[blocks], model.source
    if blocks.start:
        source = ReceiveHiddenStates(layers_of(stage[0])[0].weight.shape[1], _kept(model.blocks[: blocks.start]))
    if blocks.stop < len(model.blocks):
        stage = (*stage, _ConcatenateKept(_kept(model.blocks[: blocks.stop])), Send(every_token=True))
    return replace(model, blocks=stage, source=source, embedding_layer=None if blocks.start else model.embedding_layer)


@dataclass(frozen=True)
class ReceiveHiddenStates:
    """Starts a stage from the rows that the previous stage sent."""

    hidden_width: int
    kept: dict[str, int]  # the width of each tensor that a `Keep` block has computed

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
class _ConcatenateKept:
    kept: dict[str, int]

    def __call__(self, step: Step[Tensor], x: Tensor) -> Tensor:
        for key in self.kept:
            x = step.ops.join_heads(x, step.shared(key), 1)
        return x


def _allowed_cuts(blocks: Sequence[Block]) -> list[int]:
    """Returns where a stage may start: at any layer but the first, unless that would split the users of a cache."""
    starts = [index for index, block in enumerate(blocks) if writes_state(block)]
    users: dict[PagedKv, list[int]] = {}
    for index, block in enumerate(blocks):
        for cache in (part for part in walk(block) if isinstance(part, PagedKv)):
            users.setdefault(cache, []).append(index)
    return [cut for cut in starts[1:] if not any(indexes[0] < cut <= indexes[-1] for indexes in users.values())]


def _count_weights(block: Block) -> int:
    return sum(math.prod(layer.weight.shape) for layer in layers_of(block))


def _kept(blocks: tuple[Block, ...]) -> dict[str, int]:
    return {part.key: part.width for part in walk(blocks) if isinstance(part, Keep)}
