"""Encodes the pictures of requests that wait for them, one piece between two steps, and keeps the results."""

from collections import OrderedDict
from collections.abc import Container, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import numpy as np

from tokenmill.backends.backend import Encoder, Piece
from tokenmill.checkpoint.tensors import Floats
from tokenmill.engine.images.layout import Layout
from tokenmill.engine.protocol import Request
from tokenmill.models.vision.tower import Coordinates, Stage, Tower, Work
from tokenmill.vision.processors import Processor

_KEYS_OF_A_FULL_PIECE = 4096  # where a tile has more, its pieces have fewer rows
_LEAST_ROWS = 48
_POLL_SECONDS = 0.002


class ImageEncoding:
    """It belongs to the engine's thread. A request keeps its features until it ends, since it may be preempted."""

    def __init__(self, tower: Tower, processor: Processor, encoder: Encoder, max_bytes: int) -> None:
        """Beyond `max_bytes` of features in use, requests wait for others to end."""
        self.num_encoded = 0  # tiles
        self.device_bytes = encoder.nbytes
        self._tower, self._processor, self._encoder, self._max_bytes = tower, processor, encoder, max_bytes
        self._features: OrderedDict[bytes, Floats] = OrderedDict()  # the least recently used first
        self._waiting: dict[str, Request] = {}
        self._holders: dict[str, Request] = {}
        self._current: tuple[Request, Iterator[None]] | None = None
        self._cutter = ThreadPoolExecutor(1, "tokenmill-pictures")

    @property
    def num_waiting(self) -> int:
        return sum(request.params.n for request in list(self._waiting.values()))

    @property
    def current_id(self) -> str | None:
        return self._current[0].id if self._current else None

    def add(self, request: Request) -> Layout | None:
        """Its layout, if all its pictures are known already."""
        tiles = {start: tile._replace(cache_salt=request.cache_salt) for start, tile in request.tiles.items()}
        request = self._waiting[request.id] = replace(request, tiles=tiles)
        return self._release(request) if all(tile.key in self._features for tile in request.tiles.values()) else None

    def advance(self, live: Container[str]) -> tuple[Request, Layout] | None:
        """One piece of work. Returns the request that it completes."""
        self.keep_only(live)
        if not self._current and self._waiting:
            request = min(self._waiting.values(), key=lambda request: request.priority)
            if not self._holders or sum(self._sizes(request).values()) <= self._max_bytes:
                self._holders[request.id] = request
                self._current = request, self._encode_all(request)
        if not self._current:
            return None
        request, pieces = self._current
        for _ in pieces:
            return None
        self._current = None
        return request, self._release(request)

    def keep_only(self, live: Container[str]) -> None:
        if self._current and self.current_id not in live:
            self._current = None
        self._waiting = {key: request for key, request in self._waiting.items() if key in live}
        self._holders = {key: request for key, request in self._holders.items() if key in live}

    def forget_contents(self) -> None:
        self._evict(0)

    def rest(self) -> None:
        self.keep_only(())
        self._encoder.rest()

    def close(self) -> None:
        self._current = None
        self._features.clear()
        self._cutter.shutdown(wait=False, cancel_futures=True)
        del self._encoder

    def _release(self, request: Request) -> Layout:
        self._holders[request.id] = self._waiting.pop(request.id)
        for tile in request.tiles.values():
            self._features.move_to_end(tile.key)
        return Layout(request.tiles, self._features, self._tower.text_input)

    def _sizes(self, *others: Request) -> dict[bytes, int]:
        """Of the features that are in use, or would be."""
        row_bytes = 4 * self._tower.text_width * len(self._tower.heads)
        requests = (*self._holders.values(), *others)
        return {tile.key: tile.length * row_bytes for request in requests for tile in request.tiles.values()}

    def _evict(self, limit: int) -> None:
        held, size = self._sizes(), sum(rows.nbytes for rows in self._features.values())
        for key in [key for key in self._features if key not in held]:
            if size > limit:
                size -= self._features.pop(key).nbytes

    def _encode_all(self, request: Request) -> Generator[None, None, None]:
        picture = None
        for tile in request.tiles.values():
            if tile.key in self._features:
                continue
            if tile.picture != picture:
                picture = tile.picture
                cutting = self._cutter.submit(lambda own: self._processor.cut(own.open()), picture)
                while not wait([cutting], _POLL_SECONDS).done:
                    yield
            pixels = self._processor.normalize(cutting.result()[tile.number])
            self._features[tile.key] = yield from self._tower.encode(pixels, self._run)
            self.num_encoded += 1
            self._evict(self._max_bytes)

    def _run(self, stage: Stage, rows: Floats, coordinates: Coordinates | None = None) -> Work:
        most = self._encoder.max_rows
        size, results = min(max(most * _KEYS_OF_A_FULL_PIECE // len(rows), _LEAST_ROWS), most), []
        for first in range(0, len(rows), size):
            own = () if coordinates is None else coordinates[first : first + size].reshape(-1).tolist()
            results.append(self._encoder.run(stage, Piece(rows[first : first + size], first, len(rows), own)))
            yield
        return np.concatenate(results)
