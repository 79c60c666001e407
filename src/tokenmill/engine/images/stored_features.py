"""Keeps tiles' features in the prefix cache's disk tier, so that a prompt that is read from it needs no encoding."""

import time
from collections.abc import Iterable, Mapping
from functools import partial

import numpy as np

from tokenmill.checkpoint.tensors import Floats
from tokenmill.engine.cache.disk.reader import Reader
from tokenmill.engine.cache.disk.tier import MIN_TOKENS, DiskTier
from tokenmill.engine.images.features import FeatureCache
from tokenmill.engine.request import Request
from tokenmill.vision.processors import Tile


class Fetch:
    """Brings one request's features from the disk into the feature cache."""

    def __init__(self, reader: Reader, secrets: Mapping[bytes, bytes], tiles: list[Tile], cache: FeatureCache) -> None:
        self.future = reader.fetch(secrets)
        self._reader, self._tiles, self._cache = reader, tiles, cache
        self._started_at = time.monotonic()

    def take(self) -> bool:
        """Adds the features that have arrived, and returns whether the wait for them is over."""
        if not self.future.done():
            return self._reader.gives_up(self.future, self._started_at)
        found = self.future.result()
        for tile in self._tiles:
            if data := found.pop(tile.key, None):
                self._cache.add(tile, np.frombuffer(data, np.float32).reshape(tile.length, -1).copy())
        return True


class StoredFeatures:
    """Moves the features of a request's tiles between the feature cache and the disk."""

    def __init__(self, disk: DiskTier, cache: FeatureCache) -> None:
        self._disk, self._cache = disk, cache

    def fetch(self, request: Request, tiles: Iterable[Tile]) -> Fetch:
        missing = [tile for tile in tiles if tile.key not in self._cache.features]
        secrets = {tile.key: _secret(request, tile) for tile in missing}
        return Fetch(self._disk.reader, secrets, missing, self._cache)

    def offer(self, request: Request, tiles: Iterable[Tile]) -> None:
        if len(request.prompt_token_ids) >= MIN_TOKENS:
            sources = {_secret(request, tile): partial(_copy, self._cache.features, tile.key) for tile in tiles}
            self._disk.writer.offer(request.owner, sources)


def _secret(request: Request, tile: Tile) -> bytes:
    return request.disk_salt + b"tile" + tile.digest


def _copy(features: Mapping[bytes, Floats], key: bytes) -> bytes | None:
    return features[key].tobytes() if key in features else None
