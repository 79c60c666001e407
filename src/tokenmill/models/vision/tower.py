"""Builds a vision transformer as stages, each of which can run on any chunk of a tile's rows.

A layer's keys are all stored before any of its queries run. So a stage finishes one layer and stores the next one's
keys, and two caches take turns.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.ops import Linear, Norm, PagedKv, Rotary, Tensor
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.tensors import Floats, StoredTensor
from tokenmill.models.blocks import Block, Residual, Stage, Step
from tokenmill.models.family import ImageSettings, require_multiple
from tokenmill.models.mixers import Attention, StoreKeys
from tokenmill.models.scope import Scope

Pixels = NDArray[np.uint8]  # as [row, column, channel]
Coordinates = NDArray[np.int32]  # three for each row
EncodingJob = Generator[None, None, Floats]  # it yields after each chunk, so that decoding can go on


class Rows(Protocol):
    """Gives a stage's input a slice at a time."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice, /) -> Floats: ...


class Run(Protocol):
    def __call__(self, stage: Stage, rows: Rows, coordinates: Coordinates | None = None) -> EncodingJob: ...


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


@dataclass(frozen=True)
class _Patches:
    """Makes the first stage's rows only as they are needed. For a large tile they would take a gigabyte at once."""

    grid: Pixels  # as [row of patches, row, column of patches, column, channel]
    coordinates: Coordinates
    normalize: Callable[[Pixels], Floats]
    frames: int
    position_table: Floats

    def __len__(self) -> int:
        return len(self.coordinates)

    def __getitem__(self, patches: slice, /) -> Floats:
        _, rows, columns = self.coordinates[patches].T
        pixels = self.normalize(self.grid[rows, :, columns]).transpose(0, 3, 1, 2)
        pixels = np.repeat(pixels[:, :, None], self.frames, axis=2).reshape(len(rows), -1)
        return np.hstack([pixels, self._positions(rows, columns)])

    def _positions(self, rows: Coordinates, columns: Coordinates) -> Floats:
        """Interpolates the position embeddings bilinearly, with the corners aligned."""
        table = self.position_table
        above, below, down = _neighbours(len(table), self.grid.shape[0], rows)
        left, right, across = _neighbours(len(table), self.grid.shape[2], columns)
        low, high = (table[above, side] + (table[below, side] - table[above, side]) * down for side in (left, right))
        return np.asarray(low + (high - low) * across)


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

    def encode(self, pixels: Pixels, normalize: Callable[[Pixels], Floats], run: Run) -> EncodingJob:
        """Turns a tile's pixels into one row for each token, which has every head's features."""
        rows, columns = (size // self.patch_size for size in pixels.shape[:2])
        coordinates = self._by_token(np.indices((1, rows, columns), np.int32)[:, 0].transpose(1, 2, 0))
        grid = pixels.reshape(rows, self.patch_size, columns, self.patch_size, -1)
        x: Rows = _Patches(grid, coordinates, normalize, self.frames, self._positions)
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
        side = math.isqrt(positions.shape[0])
        self._positions = positions.to_float32().reshape(side, side, -1)

    def _patch_projection(self, scope: Scope, *kernel: int) -> Linear:
        weight = scope.tensor("weight", self.width, 3, *kernel).flattened()
        return Linear(weight, scope.optional("bias", self.width), "exact")

    def _by_token(self, grid: NDArray[Any]) -> NDArray[Any]:
        """Returns a row for each patch, with the patches of one token next to each other."""
        rows, columns, merge = *grid.shape[:2], self.merge
        grouped = grid.reshape(rows // merge, merge, columns // merge, merge, -1).swapaxes(1, 2)
        return np.ascontiguousarray(grouped).reshape(rows * columns, -1)


def _neighbours(size: int, count: int, indexes: Coordinates) -> tuple[NDArray[Any], NDArray[Any], Floats]:
    """Spreads `count` places over `size` entries, and returns each index's two entries and the second's weight."""
    places = np.linspace(0, size - 1, count)[indexes]
    return np.floor(places).astype(int), np.ceil(places).astype(int), (places % 1).astype(np.float32)[:, None]
