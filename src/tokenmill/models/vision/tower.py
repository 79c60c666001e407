"""Builds a vision transformer as stages, each of which can run on any chunk of a tile's rows.

A layer's keys are all stored before any of its queries run. So a stage finishes one layer and stores the next one's
keys, and two caches take turns.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.ops import Linear, Norm, Ops, PagedKv, Rotary, Tensor
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.tensors import Floats, StoredTensor
from tokenmill.models.blocks import Block, Residual, Step
from tokenmill.models.family import ImageSettings, require_multiple
from tokenmill.models.mixers import Attention, StoreKeys
from tokenmill.models.scope import Scope

Coordinates = NDArray[np.int32]  # three for each row
EncodingJob = Generator[None, None, Floats]  # it yields after each chunk, so that decoding can go on


@dataclass(frozen=True, eq=False)
class Stage:
    width: int  # of its input
    blocks: Block

    def __call__(self, ops: Ops[Tensor]) -> Tensor:
        return Step(ops).run(self.blocks, ops.receive(self.width))


class Run(Protocol):
    def __call__(self, stage: Stage, rows: Floats, coordinates: Coordinates | None = None) -> EncodingJob: ...


class Layer(NamedTuple):
    attention_norm: Norm
    projections: Sequence[Linear]  # the query, key, value and output
    mlp: Block  # with its norm


class Head(NamedTuple):
    """Makes a token's features from the concatenated hidden states of its patches after `depth` layers."""

    depth: int
    stage: Stage
    gather: Callable[[Floats], Floats] = np.asarray


@dataclass(frozen=True)
class _Embedding:
    """Projects a patch's pixels and adds its position embedding. The two arrive side by side in one row."""

    projection: Linear

    def __call__(self, step: Step[Tensor], x: Tensor) -> Tensor:
        ops, (width, pixels) = step.ops, self.projection.weight.shape
        return ops.add(step.run(self.projection, ops.columns(x, 0, pixels)), ops.columns(x, pixels, width))


class Tower(ABC):
    defaults: ClassVar[dict[str, object]] = {}  # transformers' values for missing keys

    # A family sets these as it reads its weights.
    patch_size: int
    merge: int  # how many patches along each side merge into one token
    frames = 1  # copies of the image that a patch holds
    heads: list[Head]  # the first replaces the embedding, and each other is added after a layer of the text model
    image_settings: ImageSettings

    def __init__(self, config: Config, weights: Scope, text_width: int) -> None:
        self.config, self.vision = config, config.section("vision_config").with_defaults(self.defaults)
        self.width, self.text_width = self.vision.size("hidden_size"), text_width
        self._read(weights)

    @property
    def stages(self) -> list[Stage]:
        return [*self._trunk, *(head.stage for head in self.heads)]

    def encode(self, pixels: Floats, run: Run) -> EncodingJob:
        """Turns pixels, as [row, column, channel], into one row for each token, which has every head's features."""
        rows, columns = (size // self.patch_size for size in pixels.shape[:2])
        coordinates = self._by_token(np.indices((1, rows, columns), np.int32)[:, 0].transpose(1, 2, 0))
        patches = pixels.reshape(rows, self.patch_size, columns, self.patch_size, -1).transpose(0, 2, 4, 1, 3)
        patches = self._by_token(np.repeat(patches[:, :, :, None], self.frames, axis=3))
        x = np.hstack([patches, self._by_token(_interpolate(self._positions, rows, columns))])
        features = {}
        for depth, stage in enumerate(self._trunk):
            x = yield from run(stage, x, coordinates)
            for index, head in enumerate(self.heads):
                if head.depth == depth:
                    features[index] = yield from run(head.stage, head.gather(x.reshape(-1, self.merge**2 * self.width)))
        return np.hstack([features[index] for index in range(len(self.heads))])

    @abstractmethod
    def _read(self, weights: Scope) -> None:
        """Reads the family's weights, and passes them to `_assemble`."""

    def _assemble(
        self,
        projection: Linear,
        positions: StoredTensor,
        layers: Sequence[Layer],
        num_heads: int,
        rope: Rotary | None = None,
        last_norm: Norm | None = None,
    ) -> None:
        require_multiple(self.vision, "hidden_size", self.width, "the heads", num_heads)
        if math.isqrt(positions.shape[0]) ** 2 != positions.shape[0]:
            self.vision.fail("the learned positions must make a square")
        caches = [PagedKv(num_heads, self.width // num_heads) for _ in range(2)]
        blocks: list[list[Block]] = [[_Embedding(projection)]]
        for index, (norm, (query, key, value, output), mlp) in enumerate(layers):
            cache = caches[index % 2]
            blocks[-1].append(StoreKeys(norm, key, value, cache, rope))
            attention = Attention(query, None, None, output, cache, cache.head_dim**-0.5, rope)
            blocks.append([Residual((norm, attention)), Residual((mlp,))])
        blocks[-1].append(last_norm)
        widths = [sum(projection.weight.shape), *[self.width] * len(layers)]
        self._trunk = [Stage(width, tuple(stage_blocks)) for width, stage_blocks in zip(widths, blocks, strict=True)]
        self._position_table = positions

    def _patch_projection(self, scope: Scope, *kernel: int) -> Linear:
        weight = scope.tensor("weight", self.width, 3, *kernel).flattened()
        return Linear(weight, scope.optional("bias", self.width), "exact")

    @cached_property
    def _positions(self) -> Floats:
        side = math.isqrt(self._position_table.shape[0])
        return self._position_table.to_float32().reshape(side, side, -1).copy()

    def _by_token(self, grid: NDArray[Any]) -> NDArray[Any]:
        """Returns a row for each patch, with the patches of one token next to each other."""
        rows, columns, merge = *grid.shape[:2], self.merge
        grouped = grid.reshape(rows // merge, merge, columns // merge, merge, -1).swapaxes(1, 2)
        return np.ascontiguousarray(grouped).reshape(rows * columns, -1)


def _interpolate(table: Floats, rows: int, columns: int) -> Floats:
    """Resizes the position embeddings bilinearly, with the corners aligned."""
    for axis, count in enumerate((rows, columns)):
        if count != (size := table.shape[axis]):
            places = np.linspace(0, size - 1, count)
            share = np.expand_dims(places % 1, (1 - axis, 2)).astype(np.float32)
            low, high = (table.take(rounded(places).astype(int), axis) for rounded in (np.floor, np.ceil))
            table = low + (high - low) * share
    return table
