"""The memory behind the KV cache's blocks."""

import mmap
from collections.abc import Iterable

import numpy as np

from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu.memory import reserve, round_up
from tokenmill.backends.ops import PagedKv
from tokenmill.errors import ModelLoadError


class KvPool:
    """A block holds all the layers of its tokens side by side, so its pages come and go together."""

    def __init__(self, caches: Iterable[PagedKv], dtype: str) -> None:
        self.dtype = "f16" if dtype == "auto" else dtype
        self._type = _native.KvType[self.dtype]
        self._offsets: dict[PagedKv, int] = {}
        self.block_bytes = 0
        for cache in caches:
            if cache.head_dim > _native.MAX_HEAD_DIM:
                raise ModelLoadError(f"head_dim is {cache.head_dim}; at most {_native.MAX_HEAD_DIM} is supported")
            self._offsets[cache] = self.block_bytes
            self.block_bytes += _native.kv_layer_bytes(self._type, cache.heads, cache.head_dim)
        # An odd number of pages, or one head's blocks would all compete for the same cache sets.
        self._stride = (round_up(self.block_bytes, mmap.PAGESIZE) // mmap.PAGESIZE | 1) * mmap.PAGESIZE

    def allocate(self, num_blocks: int) -> dict[PagedKv, _native.KvLayer]:
        self._pages = reserve(num_blocks * self._stride)
        pool = np.frombuffer(self._pages, np.uint8)
        return {
            cache: _native.KvLayer(pool, self._stride, offset, self._type, cache.heads, cache.head_dim)
            for cache, offset in self._offsets.items()
        }

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._pages.madvise(mmap.MADV_DONTNEED, block * self._stride, self._stride)
