"""Reads a conversation's images, and puts their tokens into its prompt."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from PIL import Image

from tokenmill import validation
from tokenmill.errors import ContextLengthError, InvalidInputError, renaming
from tokenmill.options import Options
from tokenmill.vision.images import ImageData, read_image
from tokenmill.vision.processors import Processor, Tile
from tokenmill.vision.sources import Sources, read_file, within_limit


class ImagePlaceholders(Protocol):
    """A family's `Processor`, or what stands for it where a runtime prepares images itself."""

    marker: str
    in_text: str
    token_id: int
    is_written_by_template: bool  # if not, the marker reaches the template as text

    @property
    def reserved(self) -> frozenset[str]:
        """What a message's own text must not spell."""

    def lay_out(self, image: ImageData) -> tuple[str, list[Tile]]: ...


class PromptImages:
    """Those of one conversation."""

    def __init__(
        self, processor: ImagePlaceholders, options: Options, given: Mapping[str, object], max_tokens: int
    ) -> None:
        """`given` has each image's source, by its place in the request."""
        if len(given) > options.max_images:
            raise InvalidInputError(
                "messages", f"have {len(given)} images, and `limit_mm_per_prompt` allows {options.max_images}"
            )
        self._processor, self._sources = processor, Sources(options)
        self._texts: list[str] = []
        self._tiles: list[Tile] = []
        for field, source in given.items():
            image = self._read(field, source)
            with renaming({"image": field}):
                text, tiles = processor.lay_out(image)
            self._texts.append(text)
            self._tiles += tiles
            if (count := sum(tile.length for tile in self._tiles)) > max_tokens:
                fix = " with `mm_processor_kwargs`" if isinstance(processor, Processor) else ""
                raise ContextLengthError(
                    field,
                    f"brings the images to {count} tokens, and the limit is {max_tokens}",
                    f"send fewer, or make them smaller{fix}",
                    num_tokens=count,
                    limit=max_tokens,
                )

    def expand(self, prompt: str) -> str:
        first, *rest = prompt.split(self._processor.marker)
        self._check_places(len(rest), len(self._texts))
        return first + "".join(image + text for image, text in zip(self._texts, rest, strict=True))

    def place(self, ids: Sequence[int]) -> tuple[list[int], dict[int, Tile]]:
        """The prompt with each placeholder repeated, and the tiles by their first positions."""
        self._check_places(ids.count(placeholder := self._processor.token_id), len(self._tiles))
        tokens: list[int] = []
        placed: dict[int, Tile] = {}
        for token in ids:
            if token == placeholder:
                tile = placed[len(tokens)] = self._tiles[len(placed)]
                tokens += [token] * (tile.length - 1)
            tokens.append(token)
        return tokens, placed

    def _read(self, field: str, source: object) -> ImageData:
        """What JSON cannot spell comes from the caller's own code, and needs no admitting."""
        match source:
            case str():
                return read_image(field, self._sources.read(field, source))
            case Path():
                return read_image(field, read_file(field, source))
            case bytes():
                return read_image(field, within_limit(field, source))
            case Image.Image():
                return read_image(field, source)
        validation.refuse(field, "a URL, or in Python a Path, bytes or a PIL image", source)

    def _check_places(self, found: int, needed: int) -> None:
        if found != needed:
            raise InvalidInputError(
                "messages",
                f"need {needed} places for images, and the chat template wrote {found}",
                "put images in the user's turns, and use the model's own template",
            )
