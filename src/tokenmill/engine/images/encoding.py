"""Encodes the images of requests that wait for them, one piece between two steps, and keeps the results."""

from collections import OrderedDict
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np

from tokenmill.backends.backend import Encoder, EncoderChunk
from tokenmill.checkpoint.tensors import Floats
from tokenmill.engine.images.layout import ImageLayout
from tokenmill.engine.sequence_group import SequenceGroup
from tokenmill.models.vision.tower import Coordinates, EncodingJob, Stage, Tower
from tokenmill.vision.processors import Processor, Tile

_KEYS_OF_A_FULL_PIECE = 4096  # where a tile has more, its pieces have fewer rows
_MIN_ROWS = 48
_POLL_SECONDS = 0.002

Tiles = dict[int, Tile]  # by their first positions in the prompt


class ImageEncoder:
    """Encodes one request's images at a time. A request keeps its features until it ends, since it may be preempted."""

    def __init__(self, tower: Tower, processor: Processor, encoder: Encoder, max_bytes: int) -> None:
        """Beyond `max_bytes` of features in use, requests wait for others to end."""
        self.num_encoded = 0  # tiles
        self.device_bytes = encoder.nbytes
        self._tower, self._processor, self._encoder, self._max_bytes = tower, processor, encoder, max_bytes
        self._features: OrderedDict[bytes, Floats] = OrderedDict()  # the least recently used first
        self._waiting: dict[SequenceGroup, Tiles] = {}
        self._holders: dict[SequenceGroup, Tiles] = {}
        self._current: SequenceGroup | None = None
        self._pieces: Iterator[None] = iter(())  # the work that is left for the current request
        self._preprocessor = ThreadPoolExecutor(1, "tokenmill-images")

    @property
    def num_waiting(self) -> int:
        return sum(group.request.params.n for group in list(self._waiting))

    def add(self, group: SequenceGroup) -> bool:
        """Returns whether all the request's images were encoded already, so that it need not wait."""
        request = group.request
        tiles = {start: tile._replace(cache_salt=request.cache_salt) for start, tile in request.tiles.items()}
        self._waiting[group] = tiles
        if is_encoded := all(tile.key in self._features for tile in tiles.values()):
            self._attach_features(group)
        return is_encoded

    def remove(self, group: SequenceGroup) -> None:
        self._waiting.pop(group, None)
        self._holders.pop(group, None)
        if group is self._current:
            self._current, self._pieces = None, iter(())

    def next_group(self) -> SequenceGroup | None:
        """Returns the request that `encode_piece` will work on, if one waits and there is room for its features."""
        if not self._current and self._waiting:
            group = min(self._waiting, key=lambda group: group.request.priority)
            tiles = self._waiting[group]
            if not self._holders or sum(self._sizes(tiles).values()) <= self._max_bytes:
                self._holders[group] = tiles
                self._current, self._pieces = group, self._encode_all(tiles)
        return self._current

    def encode_piece(self) -> bool:
        """Does one piece of the current request's work, and returns whether it is ready to be scheduled."""
        for _ in self._pieces:
            return False
        if group := self._current:
            self._current = None
            self._attach_features(group)
        return True

    def forget_contents(self) -> None:
        self._evict(0)

    def release_idle_memory(self) -> None:
        self._encoder.release_idle_memory()

    def close(self) -> None:
        self._current, self._pieces = None, iter(())
        self._waiting.clear()
        self._holders.clear()
        self._features.clear()
        self._preprocessor.shutdown(wait=False, cancel_futures=True)
        del self._encoder

    def _attach_features(self, group: SequenceGroup) -> None:
        tiles = self._holders[group] = self._waiting.pop(group)
        for tile in tiles.values():
            self._features.move_to_end(tile.key)
        layout = ImageLayout(tiles, self._features, self._tower.image_settings)
        for sequence in group.sequences:
            sequence.set_images(layout)

    def _sizes(self, *added: Tiles) -> dict[bytes, int]:
        """Returns the bytes of each tile's features that are in use, or would be with the `added` tiles."""
        row_bytes = 4 * self._tower.text_width * len(self._tower.heads)
        in_use = (*self._holders.values(), *added)
        return {tile.key: tile.length * row_bytes for tiles in in_use for tile in tiles.values()}

    def _evict(self, limit: int) -> None:
        """Drops the least recently used features that no request holds, until at most `limit` bytes are left."""
        held, size = self._sizes(), sum(rows.nbytes for rows in self._features.values())
        for key in [key for key in self._features if key not in held]:
            if size > limit:
                size -= self._features.pop(key).nbytes

    def _encode_all(self, tiles: Tiles) -> Generator[None, None, None]:
        """Encodes the tiles that are not cached, and yields after each piece so that steps can run in between."""
        image = None
        for tile in tiles.values():
            if tile.key in self._features:
                continue
            if tile.image != image:
                image = tile.image
                preprocessing = self._preprocessor.submit(lambda data: self._processor.cut(data.open()), image)
                while not wait([preprocessing], _POLL_SECONDS).done:
                    yield
            pixels = self._processor.normalize(preprocessing.result()[tile.number])
            self._features[tile.key] = yield from self._tower.encode(pixels, self._run)
            self.num_encoded += 1
            self._evict(self._max_bytes)

    def _run(self, stage: Stage, rows: Floats, coordinates: Coordinates | None = None) -> EncodingJob:
        """Runs one stage of the encoder over the rows, a piece at a time."""
        max_rows = self._encoder.max_rows
        size, results = min(max(max_rows * _KEYS_OF_A_FULL_PIECE // len(rows), _MIN_ROWS), max_rows), []
        for first in range(0, len(rows), size):
            positions = () if coordinates is None else coordinates[first : first + size].reshape(-1).tolist()
            chunk = EncoderChunk(rows[first : first + size], first, len(rows), positions)
            results.append(self._encoder.run(stage, chunk))
            yield
        return np.concatenate(results)
