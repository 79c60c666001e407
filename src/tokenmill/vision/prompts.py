"""Reads a conversation's images, and puts their tokens into its prompt."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from PIL import Image

from tokenmill.errors import ContextLengthError, InvalidInputError, renaming
from tokenmill.options import Options
from tokenmill.request_memory import hold
from tokenmill.vision.images import PIXEL_BYTES, ImageData, Size, read_image
from tokenmill.vision.processors import Processor, Tile
from tokenmill.vision.sources import read_source, urls_to_download


class ImagePlaceholders(Protocol):
    """Says how an image is written in a prompt. It is a `Processor`, or OpenVINO's stand-in for one."""

    marker: str
    in_text: str
    token_id: int
    is_written_by_template: bool  # if not, the marker reaches the template as text
    takes_all_pixels: bool  # whether all of a prompt's images are decoded at once, and not one by one
    resampling: Image.Resampling

    @property
    def reserved(self) -> frozenset[str]:
        """Returns the tokens that only an image may bring into a prompt."""

    def lay_out(self, image: ImageData) -> tuple[str, list[Tile]]: ...

    def input_size(self, size: Size) -> Size:
        """Returns the size that the model first gives an image of this size."""


class PromptImages:
    """Holds the images of one conversation, with the text and the tiles of each."""

    def __init__(
        self,
        processor: ImagePlaceholders,
        options: Options,
        sources: Mapping[str, object],
        downloads: Mapping[str, bytes],
        max_tokens: int,
    ) -> None:
        """Reads the images' headers. `sources` has each image's source by its field, and `downloads` is by URL."""
        urls = urls_to_download(sources, options)
        if missing := {field: url for field, url in urls.items() if url not in downloads}:
            from tokenmill.vision.downloads import download_blocking

            downloads = {**downloads, **download_blocking(missing, options)}
        self._processor = processor
        self._texts: list[str] = []
        self._tiles: list[Tile] = []
        for field, source in sources.items():
            image = read_image(field, read_source(field, source, options, downloads))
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


def load_images(processor: ImagePlaceholders, tiles: Mapping[int, Tile]) -> dict[int, Tile]:
    """Returns a prompt's tiles with their images loaded. It comes last, since a prompt's length needs no pixels."""
    sizes = {tile.image: processor.input_size(tile.image.size) for tile in tiles.values()}
    if processor.takes_all_pixels:
        for image, (width, height) in sizes.items():
            hold(image.field, PIXEL_BYTES * width * height)
    loaded = {image: image.load(size, processor.resampling) for image, size in sizes.items()}
    return {start: tile._replace(image=loaded[tile.image]) for start, tile in tiles.items()}
