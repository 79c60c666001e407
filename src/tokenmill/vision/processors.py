"""Resizes an image, cuts it into tiles and writes it into a prompt, as each family's processor in transformers does."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from PIL import Image

from tokenmill import validation
from tokenmill.checkpoint.checkpoint import Checkpoint
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.tensors import Floats
from tokenmill.models.vision.tower import Pixels
from tokenmill.request_memory import REQUEST_MEMORY
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.vision.images import ImageData, Size

_MAX_SIDE = 4096
_COMMON_KEYS = ("size", "resample", "image_mean", "image_std")


class Tile(NamedTuple):
    """Describes a piece of an image that the encoder takes at once. It becomes a run of tokens, row by row."""

    image: ImageData
    number: int
    rows: int
    columns: int
    cache_salt: bytes = b""  # requests share a tile's features only if theirs are equal

    @property
    def length(self) -> int:
        return self.rows * self.columns

    @property
    def digest(self) -> bytes:
        return self.image.digest + self.number.to_bytes(4)

    @property
    def key(self) -> bytes:
        return self.digest + self.cache_salt


class Processor(ABC):
    """Prepares images for one model, by the settings in its preprocessor_config.json."""

    defaults: ClassVar[dict[str, Any]]  # those of transformers' processor
    keys: ClassVar[tuple[str, ...]] = _COMMON_KEYS  # the settings that mm_processor_kwargs may change

    marker: str  # what the chat template writes for an image
    in_text: str  # the marker with any tokens around it, for a template that takes only text
    token_id: int  # the placeholder for each of a tile's tokens
    max_tile_tokens: int
    is_written_by_template = True
    takes_all_pixels = False

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, overrides: Mapping[str, Any]) -> None:
        for key in overrides:
            validation.one_of("mm_processor_kwargs", key, self.keys)
        saved = checkpoint.processor_config
        source = f"{saved.source} with mm_processor_kwargs" if overrides else saved.source
        values = {key: value for key, value in {**saved.values, **overrides}.items() if value is not None}
        settings = self._settings = replace(saved, source=source, values=self.defaults | values)
        self._config, self._tokenizer = checkpoint.config, tokenizer
        if not settings.flag("do_resize", True):
            settings.fail("do_resize must be true, since images come in every size")
        self.resampling = Image.Resampling(settings.size("resample", low=0, high=5))
        self._scale = settings.positive("rescale_factor", 1 / 255) if settings.flag("do_rescale", True) else 1
        normalizes = settings.flag("do_normalize", True)
        self._mean = np.array(settings.numbers("image_mean", 3) if normalizes else 0, np.float32)
        self._std = np.array(settings.positives("image_std", 3) if normalizes else 1, np.float32)
        self._read_settings(self._config.section("vision_config"))

    @property
    def reserved(self) -> frozenset[str]:
        """Returns the tokens that only an image may bring into a prompt."""
        return frozenset((self.marker, self._tokenizer.decode([self.token_id])))

    @abstractmethod
    def lay_out(self, image: ImageData) -> tuple[str, list[Tile]]:
        """Returns the text that replaces the marker, with one placeholder for each tile, and those tiles."""

    @abstractmethod
    def input_size(self, size: Size) -> Size:
        """Returns the size that an image is given before it is cut into tiles."""

    def preprocess(self, image: ImageData) -> list[Pixels]:
        """Decodes an image, resizes it, and returns its tiles' pixels."""
        size = self.input_size(image.size)
        with REQUEST_MEMORY.borrow(image.field, image.preprocessing_bytes(size)):
            return [np.asarray(tile) for tile in self._cut(self._resized(image.open(), *size))]

    def normalize(self, pixels: Pixels) -> Floats:
        """Rescales and normalizes pixels whose last axis is the channel."""
        scaled = (pixels.astype(np.float64) * self._scale).astype(np.float32)
        return np.asarray((scaled - self._mean) / self._std)

    @abstractmethod
    def _read_settings(self, vision: Config) -> None: ...

    def _cut(self, image: Image.Image) -> list[Image.Image]:
        """Returns the tiles of an image that has its input size."""
        return [image]

    def _token(self, *keys: str, default: int) -> tuple[int, str]:
        """Returns the id and the text of the token under the first of these keys that the config has."""
        key = next((key for key in keys if key in self._config), keys[0])
        token = self._config.count(key, default)
        text = self._tokenizer.decode([token])
        if self._tokenizer.encode(text, add_special_tokens=False) != [token]:
            self._config.fail(f"{key} is {token}, which the tokenizer lacks; check that the files belong together")
        return token, text

    def _resized(self, image: Image.Image, width: int, height: int) -> Image.Image:
        return image.resize((width, height), self.resampling)


class Idefics3(Processor):
    """Cuts the enlarged image into square tiles, and adds one tile of the whole image."""

    defaults = {"resample": 1, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    defaults |= {"size": {"longest_edge": 1456}, "max_image_size": {"longest_edge": 364}}
    keys = ("do_image_splitting", *_COMMON_KEYS)

    def _read_settings(self, vision: Config) -> None:
        self.token_id, self.marker = self._token("image_token_id", default=128257)
        self.in_text = self.marker
        self._splits = self._settings.flag("do_image_splitting", True)
        self._longest = min(self._settings.section("size").size("longest_edge"), _MAX_SIDE)
        self._side = self._settings.section("max_image_size").size("longest_edge")
        if self._side != vision.size("image_size", 224):
            self._settings.fail("max_image_size differs from the model's image_size; make them equal")
        self._tokens_across = self._side // vision.size("patch_size", 32) // self._config.size("scale_factor", 2)
        self.max_tile_tokens = self._tokens_across**2

    def lay_out(self, image: ImageData) -> tuple[str, list[Tile]]:
        columns, rows = self._grid(*self.input_size(image.size))
        border, text = "<fake_token_around_image>", ""
        for row in range(1, rows + 1):
            text += "".join(f"{border}<row_{row}_col_{column + 1}>{self.marker}" for column in range(columns)) + "\n"
        text += ("\n" if rows else "") + f"{border}<global-img>{self.marker}{border}"
        across = self._tokens_across
        return text, [Tile(image, number, across, across) for number in range(rows * columns + 1)]

    def _cut(self, image: Image.Image) -> list[Image.Image]:
        side = self._side
        columns, rows = self._grid(*image.size)
        if rows:
            image = self._resized(image, columns * side, rows * side)
        corners = [(column * side, row * side) for row in range(rows) for column in range(columns)]
        return [*(image.crop((x, y, x + side, y + side)) for x, y in corners), self._resized(image, side, side)]

    def input_size(self, size: Size) -> Size:
        width, height = size
        shorter = _shorter_side(width, height, self._longest)
        shorter = max(shorter + shorter % 2, 1)
        return (self._longest, shorter) if width >= height else (shorter, self._longest)

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Returns the numbers of columns and rows of tiles, which are 0 if the image is not split."""
        along = math.ceil(max(width, height) / self._side)
        if along == 1 or not self._splits:
            return 0, 0
        across = math.ceil(max(_shorter_side(width, height, along * self._side), 1) / self._side)
        return (along, across) if width >= height else (across, along)


def _shorter_side(width: int, height: int, longer: int) -> int:
    """Returns the shorter side of the scaled image, rounded through the same floats as in training."""
    return int(longer / (width / height) if width >= height else longer * (width / height))


class Qwen(Processor):
    """Makes one tile of about the image's size."""

    defaults = {"resample": 3, "size": {"shortest_edge": 56**2, "longest_edge": 28**2 * 1280}}
    defaults |= {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
    keys = ("min_pixels", "max_pixels", *_COMMON_KEYS)

    def _read_settings(self, vision: Config) -> None:
        self.token_id, self.marker = self._token("image_token_id", default=151655)
        opening = self._token("vision_start_token_id", default=151652)[1]
        self.in_text = opening + self.marker + self._token("vision_end_token_id", default=151653)[1]
        unit = self._token_side = vision.size("patch_size", 16) * vision.size("spatial_merge_size", 2)
        size = self._settings.section("size")
        self._max_pixels = self._settings.size("max_pixels", size.get("longest_edge"), low=unit**2, high=2**26)
        self._min_pixels = min(self._settings.size("min_pixels", size.get("shortest_edge")), self._max_pixels)
        self.max_tile_tokens = self._max_pixels // unit**2

    def lay_out(self, image: ImageData) -> tuple[str, list[Tile]]:
        columns, rows = self._grid(*image.size)
        return self.marker, [Tile(image, 0, rows, columns)]

    def input_size(self, size: Size) -> Size:
        columns, rows = self._grid(*size)
        return columns * self._token_side, rows * self._token_side

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        unit = self._token_side
        columns, rows = round(width / unit), round(height / unit)
        if columns * rows * unit**2 > self._max_pixels:
            shrink = math.sqrt(width * height / self._max_pixels)
            columns, rows = (max(math.floor(side / shrink / unit), 1) for side in (width, height))
        elif columns * rows * unit**2 < self._min_pixels:
            growth = math.sqrt(self._min_pixels / (width * height))
            columns, rows = (math.ceil(side * growth / unit) for side in (width, height))
        # A thin image is rounded up to one token across, which may take it past the limit.
        rows = min(rows, max(self.max_tile_tokens // columns, 1))
        return min(columns, self.max_tile_tokens // rows), rows


class Gemma3(Processor):
    """Makes one square tile."""

    defaults = {"resample": 2, "image_mean": [0.5] * 3, "image_std": [0.5] * 3, "size": {"height": 224, "width": 224}}

    def _read_settings(self, vision: Config) -> None:
        self.token_id, placeholder = self._token("image_token_index", "image_token_id", default=262144)
        self.marker = self.in_text = self._token("boi_token_index", "boi_token_id", default=255999)[1]
        closing = self._token("eoi_token_index", "eoi_token_id", default=256000)[1]
        self._text = f"\n\n{self.marker}{placeholder}{closing}\n\n"
        self._side = vision.size("image_size", 224)
        if any(self._settings.section("size").size(key) != self._side for key in ("height", "width")):
            self._settings.fail("size differs from the model's image_size; make them equal")
        self.max_tile_tokens = self._config.size("mm_tokens_per_image", 256)

    def lay_out(self, image: ImageData) -> tuple[str, list[Tile]]:
        across = math.isqrt(self.max_tile_tokens)
        return self._text, [Tile(image, 0, across, across)]

    def input_size(self, size: Size) -> Size:
        return self._side, self._side


class Gemma4(Processor):
    """Makes the largest tile of about the image's shape that stays within a budget of tokens."""

    defaults = {"resample": 3, "do_normalize": False, "image_mean": [0] * 3, "image_std": [1] * 3}
    keys = ("max_soft_tokens", "resample")
    budgets = (70, 140, 280, 560, 1120)  # that it was trained with

    def _read_settings(self, vision: Config) -> None:
        self.token_id, self.marker = self._token("image_token_id", default=258880)
        self.in_text = self.marker
        opening, closing = self._token("boi_token_id", default=255999), self._token("eoi_token_id", default=258882)
        self._text = opening[1] + self.marker + closing[1]
        self._token_side = vision.size("patch_size", 16) * vision.size("pooling_kernel_size", 3)
        self.max_tile_tokens = self._settings.size("max_soft_tokens", 280)
        if self.max_tile_tokens not in self.budgets:
            self._settings.fail(f"max_soft_tokens must be one of {', '.join(map(str, self.budgets))}")
        if self.max_tile_tokens > (limit := self._max_tokens_across(vision)):
            self._settings.fail(f"max_soft_tokens is above {limit}, where the model's positions end; lower it")

    def _max_tokens_across(self, vision: Config) -> int:
        return vision.size("position_embedding_size", 10240) // vision.size("pooling_kernel_size", 3)

    def lay_out(self, image: ImageData) -> tuple[str, list[Tile]]:
        columns, rows = self._grid(*image.size)
        return self._text, [Tile(image, 0, rows, columns)]

    def input_size(self, size: Size) -> Size:
        columns, rows = self._grid(*size)
        return columns * self._token_side, rows * self._token_side

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        unit, budget = self._token_side, self.max_tile_tokens
        growth = math.sqrt(budget * unit**2 / (width * height))
        # A thin image is rounded up to one token across, and its length is cut to the budget.
        columns, rows = (min(max(math.floor(growth * side / unit), 1), budget) for side in (width, height))
        return columns, rows


class Gemma4Unified(Gemma4):
    def _max_tokens_across(self, vision: Config) -> int:
        return vision.size("mm_posemb_size", 1120)


PROCESSORS: dict[str, type[Processor]] = {"idefics3": Idefics3, "qwen": Qwen, "gemma3": Gemma3}
PROCESSORS |= {"gemma4": Gemma4, "gemma4_unified": Gemma4Unified}
