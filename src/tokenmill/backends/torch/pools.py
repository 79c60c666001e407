"""Holds the memory of the KV cache's blocks and of the recurrent states on a GPU."""

import math
from functools import cached_property

import torch
from torch import Tensor

from tokenmill.arithmetic import round_up
from tokenmill.backends.ops import Convolution, PagedKv, StatefulLayer
from tokenmill.backends.tables import share_tables
from tokenmill.backends.torch.kernels.common import BLOCK_TOKENS
from tokenmill.backends.torch.kernels.heads import KvLayer
from tokenmill.errors import InvalidInputError

_KV_TYPES = {"f32": torch.float32, "f16": torch.float16, "u8": torch.uint8}
_ALIGNMENT = 128

_TensorSpec = tuple[torch.dtype, tuple[int, ...]]


class Pools:
    """Holds the blocks, each with all the layers of one table, and the slots, each with all the recurrent layers.

    Like the weights, it learns of the layers from a first step without rows.
    """

    def __init__(self, device: torch.device, kv_dtype: str) -> None:
        if kv_dtype == "i16":
            raise InvalidInputError("kv_cache_dtype", "is i16, which only a CPU has", "leave it out")
        self.kv_dtype = "f16" if kv_dtype == "auto" else kv_dtype
        self._device = device
        self._caches: dict[PagedKv, KvLayer] = {}
        self._states: dict[StatefulLayer, Tensor] = {}

    @cached_property
    def tables(self) -> list[list[PagedKv]]:
        return share_tables({cache: _size(self._kv_specs(cache)) for cache in self._caches})

    @property
    def windows(self) -> tuple[int | None, ...]:
        return tuple(table[0].window for table in self.tables) or (None,)

    @property
    def block_bytes(self) -> int:
        return max((sum(_size(self._kv_specs(cache)) for cache in table) for table in self.tables), default=2**12)

    @property
    def state_bytes(self) -> int:
        return sum(_size(_state_specs(layer)) for layer in self._states)

    def cache(self, shape: PagedKv) -> KvLayer:
        if shape not in self._caches:
            self._place_cache(shape, self._reserve(0, _size(self._kv_specs(shape))), 0)
        return self._caches[shape]

    def state(self, shape: StatefulLayer) -> Tensor:
        """Returns the layer's part of every slot."""
        if shape not in self._states:
            self._place_state(shape, self._reserve(0, _size(_state_specs(shape))))
        return self._states[shape]

    def allocate(self, num_blocks: int, num_slots: int) -> None:
        blocks, slots = self._reserve(num_blocks, self.block_bytes), self._reserve(num_slots, self.state_bytes)
        self._blocks, self._slots = blocks, slots
        for index, table in enumerate(self.tables):
            rest = blocks
            for cache in table:
                rest = self._place_cache(cache, rest, index)
        for layer in self._states:
            slots = self._place_state(layer, slots)

    def copy_block(self, source: int, target: int) -> None:
        self._blocks[target] = self._blocks[source]

    def unit(self, table: int | None, index: int) -> Tensor:
        """Returns a slot or a block, without the part that its table does not use, which may be another prompt's."""
        if table is None:
            return self._slots[index]
        caches = self.tables[table] if self.tables else []
        return self._blocks[index, : sum(_size(self._kv_specs(cache)) for cache in caches) or None]

    def _reserve(self, count: int, size: int) -> Tensor:
        """Returns memory that is not cleared, since no kernel reads what has not been written."""
        return torch.empty((count, size), dtype=torch.uint8, device=self._device)

    def _kv_specs(self, cache: PagedKv) -> list[_TensorSpec]:
        if cache.compress_ratio:
            return [(torch.float32, (BLOCK_TOKENS.value // cache.compress_ratio, cache.head_dim))]
        vectors = (1 if cache.latent_dim else 2) * cache.heads * BLOCK_TOKENS.value
        elements: _TensorSpec = (_KV_TYPES[self.kv_dtype], (vectors, cache.head_dim))
        return [elements, (torch.float32, (vectors, 2))] if self.kv_dtype == "u8" else [elements]

    def _place_cache(self, shape: PagedKv, memory: Tensor, table: int) -> Tensor:
        (elements, *factors), rest = _carve(memory, self._kv_specs(shape))
        self._caches[shape] = KvLayer(shape, elements, factors[0] if factors else None, table)
        return rest

    def _place_state(self, shape: StatefulLayer, memory: Tensor) -> Tensor:
        [self._states[shape]], rest = _carve(memory, _state_specs(shape))
        return rest


def _state_specs(layer: StatefulLayer) -> list[_TensorSpec]:
    if isinstance(layer, Convolution):
        return [(torch.float32, (max(layer.history, 1), layer.weight.shape[0]))]
    return [(torch.float32, (layer.value_heads, layer.value_dim, layer.key_dim))]


def _size(specs: list[_TensorSpec]) -> int:
    return sum(round_up(math.prod(shape) * dtype.itemsize, _ALIGNMENT) for dtype, shape in specs)


def _carve(memory: Tensor, specs: list[_TensorSpec]) -> tuple[list[Tensor], Tensor]:
    """Takes the tensors from the front of each row of bytes, and returns them and the bytes that are left."""
    views = []
    for dtype, shape in specs:
        views.append(memory[:, : math.prod(shape) * dtype.itemsize].view(dtype).view(len(memory), *shape))
        memory = memory[:, _size([(dtype, shape)]) :]
    return views, memory
