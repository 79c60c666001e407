"""Records where a request's images stand among its tokens, and what a step must know of them."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np

from tokenmill.backends.backend import Chunk, ImageInputs, PendingToken
from tokenmill.checkpoint.tensors import Floats
from tokenmill.models.family import ImageSettings
from tokenmill.vision.processors import Tile


class ImageLayout:
    """Adds image embeddings and multimodal RoPE positions to the chunks of one request."""

    def __init__(self, tiles: Mapping[int, Tile], features: Mapping[bytes, Floats], settings: ImageSettings) -> None:
        """Takes the tiles by their first positions, in order."""
        self.digests = {start: tile.digest for start, tile in tiles.items()}
        self._features = {range(start, start + tile.length): features[tile.key] for start, tile in tiles.items()}
        self.unsplittable_spans = list(self._features) if settings.is_bidirectional else []
        self._token_id = settings.token_id
        self._coordinates = _coordinates(tiles) if settings.rope_sections else None

    def chunks(self, chunk: Chunk) -> Iterator[Chunk]:
        """Attaches the images to a chunk. Tokens that attend to each other both ways get a chunk of their own."""
        start, end = chunk.first_position, chunk.first_position + len(chunk.tokens)
        tokens = self._with_image_token(chunk.tokens, start)
        cuts = {edge for span in self.unsplittable_spans for edge in (span.start, span.stop) if start < edge < end}
        for first, last in pairwise(sorted({start, *cuts, end})):
            yield chunk._replace(
                tokens=tokens[first - start : last - start],
                first_position=first,
                num_outputs=max(last - max(first, end - chunk.num_outputs), 0),
                images=self._image_inputs(first, last),
                visible_end=next((span.stop for span in self.unsplittable_spans if first in span), 0),
            )

    def _with_image_token(self, tokens: Sequence[int | PendingToken], start: int) -> Sequence[int | PendingToken]:
        if self._token_id is None:
            return tokens
        replaced = list(tokens)
        for span in self._features:
            for position in range(max(span.start, start), min(span.stop, start + len(tokens))):
                replaced[position - start] = self._token_id
        return replaced

    def _image_inputs(self, start: int, end: int) -> ImageInputs:
        embeddings = [
            (max(span.start - start, 0), rows[max(start - span.start, 0) : end - span.start].reshape(-1))
            for span, rows in self._features.items()
            if span.start < end and start < span.stop
        ]
        if (known := self._coordinates) is None:
            return ImageInputs(embeddings, ())
        last = len(known) - 1  # the first token after the images, from which text counts on
        positions = np.arange(start, end)
        coordinates = known[np.minimum(positions, last)] + np.maximum(positions - last, 0)[:, None]
        return ImageInputs(embeddings, coordinates.reshape(-1).tolist())


def _coordinates(tiles: Mapping[int, Tile]) -> np.ndarray:
    """Returns the three RoPE positions (time, row, column) of each token, up to the first after the last image.

    Text has the same number on all three axes. An image is one moment with rows and columns, and the text after it goes
    on past both.
    """
    runs, position, rope_position = [], 0, 0
    for start, tile in tiles.items():
        num_text_tokens = start - position
        runs.append(np.repeat(np.arange(rope_position, rope_position + num_text_tokens)[:, None], 3, axis=1))
        rope_position += num_text_tokens
        runs.append(rope_position + np.indices((1, tile.rows, tile.columns)).reshape(3, -1).T)
        position, rope_position = start + tile.length, rope_position + max(tile.rows, tile.columns)
    return np.vstack([*runs, [rope_position] * 3])
