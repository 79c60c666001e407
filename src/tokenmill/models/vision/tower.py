"""Builds a vision transformer as stages, each of which can run on any chunk of a tile's rows.

A layer's keys are all stored before any of its queries run. So a stage finishes one layer and stores the next one's
keys, and two caches take turns.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.ops import HiddenStates, Linear, Norm, PagedKv, Rotary, Tensor
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.tensors import Floats, StoredTensor
from tokenmill.models.blocks import Block, Residual, Stage, Step
from tokenmill.models.family import ImageSettings, require_multiple
from tokenmill.models.mixers import Attention, StoreKeys
from tokenmill.models.scope import Scope

Pixels = NDArray[np.uint8]  # as [row, column, channel]
Coordinates = NDArray[np.int32]  # three for each row
EncodingJob = Generator[None, None, Floats]  # it yields after each chunk, so that decoding can go on
# It takes a tile's shape in patches, and some patches' rows and columns, and returns their position embeddings.
Positions = Callable[[tuple[int, int], Coordinates, Coordinates], Floats]


class Rows(Protocol):
    """Gives a stage's input a slice at a time."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice, /) -> HiddenStates: ...


@dataclass(frozen=True)
class Pieces:
    """Holds a stage's output where it was computed. The next stage has as many rows, so it asks for the same pieces."""

    by_first_row: dict[int, HiddenStates]

    def __len__(self) -> int:
        return sum(map(len, self.by_first_row.values()))

    def __getitem__(self, rows: slice, /) -> HiddenStates:
        return self.by_first_row[rows.start]

    def joined(self) -> Floats:
        return np.concatenate([np.asarray(piece) for piece in self.by_first_row.values()])


StageJob = Generator[None, None, Pieces]


class Run(Protocol):
    def __call__(self, stage: Stage, rows: Rows, coordinates: Coordinates | None = None) -> StageJob: ...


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
class AxialRope:
    """Rotates half of the pairs by a patch's row, and half by its column."""

    pairs: int
    theta: float
    growth: tuple[float, int] = (0, 1)

    @property
    def axes(self) -> list[int]:
        return [1] * (self.pairs // 2) + [2] * (self.pairs // 2)

    def resolve(self, max_model_len: int) -> tuple[Floats, float]:
        return np.tile(self.theta ** -(np.arange(0, self.pairs, 2) / self.pairs), 2).astype(np.float32), 1.0


@dataclass(frozen=True)
class _Embedding:
    """Projects a patch's pixels and adds its position embedding. The two arrive side by side in one row."""

    projection: Block
    pixels: int
    width: int

    def __call__(self, step: Step[Tensor], x: Tensor) -> Tensor:
        ops, pixels, width = step.ops, self.pixels, self.width
        return ops.add(step.run(self.projection, ops.columns(x, 0, pixels)), ops.columns(x, pixels, width))


@dataclass(frozen=True)
class _Patches:
    """Makes the first stage's rows only as they are needed. For a large tile they would take a gigabyte at once."""

    grid: Pixels  # as [row of patches, row, column of patches, column, channel]
    coordinates: Coordinates
    normalize: Callable[[Pixels], Floats]
    frames: int
    channels_first: bool
    positions: Positions

    def __len__(self) -> int:
        return len(self.coordinates)

    def __getitem__(self, patches: slice, /) -> Floats:
        _, rows, columns = self.coordinates[patches].T
        pixels = self.normalize(self.grid[rows, :, columns])
        if self.channels_first:
            pixels = np.repeat(pixels.transpose(0, 3, 1, 2)[:, :, None], self.frames, axis=2)
        shape = self.grid.shape[0], self.grid.shape[2]
        return np.hstack([pixels.reshape(len(rows), -1), self.positions(shape, rows, columns)])


class Tower(ABC):
    defaults: ClassVar[dict[str, object]] = {}  # transformers' values for missing keys
    width_key: ClassVar[str] = "hidden_size"

    # A family sets these as it reads its weights.
    patch_size: int
    merge: int  # how many patches along each side merge into one token
    frames = 1  # copies of the image that a patch holds
    channels_first = True  # the order of a patch's values, as in a convolution's weights
    heads: list[Head]  # the first replaces the embedding, and each other is added after a layer of the text model
    image_settings: ImageSettings

    def __init__(self, config: Config, weights: Scope, text_width: int) -> None:
        self.config, self.vision = config, config.section("vision_config").with_defaults(self.defaults)
        self.width, self.text_width = self.vision.size(self.width_key), text_width
        self._read(weights)

    @property
    def stages(self) -> list[Stage]:
        return [*self._trunk, *(head.stage for head in self.heads)]

    def encode(self, pixels: Pixels, normalize: Callable[[Pixels], Floats], run: Run) -> EncodingJob:
        """Turns a tile's pixels into one row for each token, which has every head's features."""
        rows, columns = (size // self.patch_size for size in pixels.shape[:2])
        coordinates = self._by_token(np.indices((1, rows, columns), np.int32)[:, 0].transpose(1, 2, 0))
        grid = pixels.reshape(rows, self.patch_size, columns, self.patch_size, -1)
        x: Rows = _Patches(grid, coordinates, normalize, self.frames, self.channels_first, self._positions)
        features = {}
        for depth, stage in enumerate(self._trunk):
            x = yield from run(stage, x, coordinates)
            for index, head in enumerate(self.heads):
                if head.depth == depth:
                    tokens = head.gather(x.joined().reshape(-1, self.merge**2 * self.width))
                    features[index] = (yield from run(head.stage, tokens)).joined()
        return np.hstack([features[index] for index in range(len(self.heads))])

    @abstractmethod
    def _read(self, weights: Scope) -> None:
        """Reads the family's weights, and passes them to `_assemble` or `_chain`."""

    def _assemble(
        self,
        projection: Linear,
        positions: StoredTensor,
        layers: Sequence[Layer],
        num_heads: int,
        rope: Rotary | None = None,
        last_norm: Norm | None = None,
    ) -> None:
        """Builds the stages of a plain ViT, whose learned positions make a square."""
        require_multiple(self.vision, "hidden_size", self.width, "the heads", num_heads)
        if math.isqrt(positions.shape[0]) ** 2 != positions.shape[0]:
            self.vision.fail("the learned positions must make a square")
        caches = [PagedKv(num_heads, self.width // num_heads) for _ in range(2)]
        halves: list[tuple[Block, Block]] = []
        for index, (norm, (query, key, value, output), mlp) in enumerate(layers):
            cache = caches[index % 2]
            attention = Attention(query, None, None, output, cache, cache.head_dim**-0.5, rope)
            rest = Residual((norm, attention)), Residual((mlp,))
            halves.append((StoreKeys(norm, key, value, cache, rope), rest))
        side = math.isqrt(positions.shape[0])
        table = positions.to_float32().reshape(side, side, -1)
        self._chain(projection, projection.weight.shape[1], partial(_interpolated, table), halves, last_norm)

    def _chain(
        self,
        projection: Block,
        pixels: int,
        positions: Positions,
        layers: Sequence[tuple[Block, Block]],
        last_norm: Norm | None = None,
    ) -> None:
        """Builds the stages. Each layer comes as the block that stores its keys, and the block that does the rest."""
        starts = [_Embedding(projection, pixels, self.width), *(rest for _, rest in layers)]
        ends = [*(store for store, _ in layers), last_norm]
        widths = [pixels + self.width, *[self.width] * len(layers)]
        self._trunk = [Stage(width, (start, end)) for width, start, end in zip(widths, starts, ends, strict=True)]
        self._positions = positions

    def _patch_projection(self, scope: Scope, *kernel: int) -> Linear:
        weight = scope.tensor("weight", self.width, 3, *kernel).flattened()
        return Linear(weight, scope.optional("bias", self.width), "exact")

    def _by_token(self, grid: NDArray[Any]) -> NDArray[Any]:
        """Returns a row for each patch, with the patches of one token next to each other."""
        rows, columns, merge = *grid.shape[:2], self.merge
        grouped = grid.reshape(rows // merge, merge, columns // merge, merge, -1).swapaxes(1, 2)
        return np.ascontiguousarray(grouped).reshape(rows * columns, -1)


def _interpolated(table: Floats, shape: tuple[int, int], rows: Coordinates, columns: Coordinates) -> Floats:
    """Interpolates a square of position embeddings bilinearly, with the corners aligned."""
    above, below, down = _neighbours(len(table), shape[0], rows)
    left, right, across = _neighbours(len(table), shape[1], columns)
    low, high = (table[above, side] + (table[below, side] - table[above, side]) * down for side in (left, right))
    return np.asarray(low + (high - low) * across)


def _neighbours(size: int, count: int, indexes: Coordinates) -> tuple[NDArray[Any], NDArray[Any], Floats]:
    """Spreads `count` places over `size` entries, and returns each index's two entries and the second's weight."""
    places = np.linspace(0, size - 1, count)[indexes]
    return np.floor(places).astype(int), np.ceil(places).astype(int), (places % 1).astype(np.float32)[:, None]
