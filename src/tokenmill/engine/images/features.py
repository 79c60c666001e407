"""Keeps the features of encoded tiles, and shares the room for them between requests."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable

from tokenmill.checkpoint.tensors import Floats
from tokenmill.vision.processors import Tile

_RESERVED_SHARE = 1 / 4  # of the room, for small requests alone
_SMALL_SHARE = 1 / 16

_Holders = dict[Hashable, dict[bytes, int]]  # the bytes of each holder's features, by their tiles' keys


class FeatureCache:
    """Caches features by their tiles' keys. A request holds its own until it ends, since it may be preempted."""

    def __init__(self, max_bytes: int, bytes_per_token: int) -> None:
        self.max_bytes = max_bytes
        self.features: OrderedDict[bytes, Floats] = OrderedDict()  # the least recently used first
        self._bytes_per_token = bytes_per_token
        self._holders: _Holders = {}
        self._small_holders: _Holders = {}

    def holds(self, holder: Hashable) -> bool:
        return holder in self._holders or holder in self._small_holders

    def try_hold(self, holder: Hashable, tiles: Iterable[Tile], *, reserve_only: bool) -> bool:
        """Sets room aside for the tiles, and returns whether there was any. A request that is alone always fits."""
        sizes = {tile.key: tile.length * self._bytes_per_token for tile in tiles}
        reserve, held = self.max_bytes * _RESERVED_SHARE, _merged(self._holders)
        limit = max(self.max_bytes - reserve, sum(held.values()))
        is_small = sum(sizes.values()) <= self.max_bytes * _SMALL_SHARE
        if not reserve_only and (not held or sum((held | sizes).values()) <= limit):
            self._holders[holder] = sizes
        elif is_small and sum((_merged(self._small_holders) | sizes).values()) <= reserve:
            self._small_holders[holder] = sizes
        return self.holds(holder)

    def release(self, holder: Hashable) -> None:
        self._holders.pop(holder, None)
        self._small_holders.pop(holder, None)

    def add(self, tile: Tile, features: Floats) -> None:
        self.features[tile.key] = features
        self.evict(self.max_bytes)

    def evict(self, limit: int) -> None:
        """Drops the least recently used features that no request holds, until at most `limit` bytes are left."""
        held = _merged(self._holders | self._small_holders)
        size = sum(rows.nbytes for rows in self.features.values())
        for key in [key for key in self.features if key not in held]:
            if size > limit:
                size -= self.features.pop(key).nbytes

    def clear(self) -> None:
        self._holders.clear()
        self._small_holders.clear()
        self.features.clear()


def _merged(holders: _Holders) -> dict[bytes, int]:
    return {key: size for sizes in holders.values() for key, size in sizes.items()}
