"""Holds the memory of the KV cache's blocks and of the recurrent states on the CPU."""

import mmap
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from tokenmill.arithmetic import ceil_div, round_up
from tokenmill.backends.cpu import _native
from tokenmill.backends.ops import Convolution, PagedKv, Recurrence, StatefulLayer
from tokenmill.backends.tables import share_tables
from tokenmill.errors import ModelLoadError
from tokenmill.resources import release_pages, reserve_pages


class _Pool:
    """Holds page-aligned units of one size, so that each can be given back to the system by itself."""

    def __init__(self, unit_bytes: int) -> None:
        self.unit_bytes = unit_bytes
        # The stride is an odd number of pages, or one head's blocks would all compete for the same CPU cache sets.
        self.stride = (ceil_div(unit_bytes, mmap.PAGESIZE) | 1) * mmap.PAGESIZE

    def release(self, units: Iterable[int]) -> None:
        for unit in units:
            release_pages(self._pages, unit * self.stride, self.stride)

    def copy(self, source: int, target: int) -> None:
        self._pages.move(target * self.stride, source * self.stride, self.unit_bytes)

    def view(self, unit: int, size: int) -> NDArray[np.uint8]:
        return np.frombuffer(self._pages, np.uint8, size, unit * self.stride)

    def _reserve(self, count: int) -> NDArray[np.uint8]:
        self._pages = reserve_pages(max(count, 1) * self.stride)
        return np.frombuffer(self._pages, np.uint8)


class KvPool(_Pool):
    """Holds the KV blocks. A block has 16 tokens of all the layers of one table, side by side."""

    def __init__(self, caches: Iterable[PagedKv], dtype: str) -> None:
        self.dtype = dtype
        self._layers = {cache: _kv_layer(cache, self.dtype) for cache in caches}
        sizes = {cache: layer.nbytes for cache, layer in self._layers.items()}
        self._tables = share_tables(sizes)
        self.windows = tuple(table[0].window for table in self._tables) or (None,)
        # Beyond its table's bytes, a block may hold what another prompt left there.
        self.table_bytes = [sum(sizes[cache] for cache in table) for table in self._tables] or [mmap.PAGESIZE]
        super().__init__(max(self.table_bytes))
        # i16's scales count as padding, so that a cache of a given size holds as many tokens as in f16.
        if dtype == "i16":
            sizes = {cache: _kv_layer(cache, "f16").nbytes for cache in sizes}
        self.block_bytes = max((sum(sizes[cache] for cache in table) for table in self._tables), default=mmap.PAGESIZE)

    def allocate(self, num_blocks: int) -> Mapping[PagedKv, _native.KvLayer]:
        pool = self._reserve(num_blocks)
        for index, table in enumerate(self._tables):
            offset = 0
            for cache in table:
                self._layers[cache].place(pool, self.stride, offset, index)
                offset += self._layers[cache].nbytes
        return self._layers


class StatePool(_Pool):
    """Holds the state slots. A slot has one sequence's state for all the recurrent layers."""

    def __init__(self, layers: Iterable[StatefulLayer]) -> None:
        self._layers = {layer: _native.StateLayer(_count_floats(layer)) for layer in layers}
        super().__init__(sum(layer.nbytes for layer in self._layers.values()))

    def allocate(self, num_slots: int) -> Mapping[StatefulLayer, _native.StateLayer]:
        pool, offset = self._reserve(num_slots), 0
        for layer in self._layers.values():
            layer.place(pool, self.stride, offset)
            offset += layer.nbytes
        return self._layers


def _kv_layer(cache: PagedKv, dtype: str) -> _native.KvLayer:
    if cache.head_dim > _native.MAX_HEAD_DIM:
        raise ModelLoadError(f"head_dim is {cache.head_dim}; at most {_native.MAX_HEAD_DIM} is supported")
    if cache.compress_ratio:
        return _native.KvLayer.indexer(cache.head_dim, cache.compress_ratio)
    sizes = (cache.heads, cache.head_dim, cache.window or 0, cache.latent_dim or 0)
    return _native.KvLayer(_native.KvType[dtype], *sizes, cache.max_ahead)


def recurrent_heads(layer: Recurrence) -> _native.RecurrentHeads:
    return _native.RecurrentHeads(layer.key_heads, layer.key_dim, layer.value_heads, layer.value_dim, layer.tiled)


def _count_floats(layer: StatefulLayer) -> int:
    if isinstance(layer, Convolution):
        return max(layer.history, 1) * round_up(layer.weight.shape[0], _native.GROUP)
    return recurrent_heads(layer).state_floats
