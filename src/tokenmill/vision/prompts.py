"""Reads a conversation's images, and puts their tokens into its prompt."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from tokenmill.errors import ContextLengthError, InvalidInputError, renaming
from tokenmill.options import Options
from tokenmill.vision.images import ImageData, read_image
from tokenmill.vision.processors import Processor, Tile
from tokenmill.vision.sources import ImageFetcher


class ImagePlaceholders(Protocol):
    """Says how an image is written in a prompt. It is a `Processor`, or OpenVINO's stand-in for one."""

    marker: str
    in_text: str
    token_id: int
    is_written_by_template: bool  # if not, the marker reaches the template as text

    @property
    def reserved(self) -> frozenset[str]:
        """Returns the tokens that only an image may bring into a prompt."""

    def lay_out(self, image: ImageData) -> tuple[str, list[Tile]]: ...


class PromptImages:
    """Holds the images of one conversation, with the text and the tiles of each."""

    def __init__(
        self, processor: ImagePlaceholders, options: Options, sources: Mapping[str, object], max_tokens: int
    ) -> None:
        """Reads the images. `sources` has each image's source, by its field in the request."""
        if len(sources) > options.max_images:
            cause = f"have {len(sources)} images, and `limit_mm_per_prompt` allows {options.max_images}"
            raise InvalidInputError("messages", cause)
        self._processor = processor
        fetcher = ImageFetcher(options)
        self._texts: list[str] = []
        self._tiles: list[Tile] = []
        for field, source in sources.items():
            image = read_image(field, fetcher.fetch(field, source))
            with renaming({"image": field}):
                text, tiles = processor.lay_out(image)
            self._texts.append(text)
            self._tiles += tiles
            if (count := sum(tile.length for tile in self._tiles)) > max_tokens:
                cause = f"brings the images to {count} tokens, and the limit is {max_tokens}"
                how = " with `mm_processor_kwargs`" if isinstance(processor, Processor) else ""
                fix = f"send fewer, or make them smaller{how}"
                raise ContextLengthError(field, cause, fix, num_tokens=count, limit=max_tokens)

    def expand(self, prompt: str) -> str:
        """Replaces each image's marker with that image's text, which has one placeholder for each tile."""
        first, *rest = prompt.split(self._processor.marker)
        self._check_placeholders(len(rest), len(self._texts))
        return first + "".join(image + text for image, text in zip(self._texts, rest, strict=True))

    def place(self, ids: Sequence[int]) -> tuple[list[int], dict[int, Tile]]:
        """Returns the ids with each placeholder repeated to its tile's length, and the tiles by first position."""
        self._check_placeholders(ids.count(self._processor.token_id), len(self._tiles))
        tokens: list[int] = []
        placed: dict[int, Tile] = {}
        for token in ids:
            if token == self._processor.token_id:
                tile = placed[len(tokens)] = self._tiles[len(placed)]
                tokens += [token] * (tile.length - 1)
            tokens.append(token)
        return tokens, placed

    def _check_placeholders(self, found: int, needed: int) -> None:
        if found != needed:
            cause = f"need {needed} places for images, and the chat template wrote {found}"
            fix = "put images in the user's turns, and use the model's own template"
            raise InvalidInputError("messages", cause, fix)
