"""An adapter on the device: one tensor, which kernels find by its address, so that no graph is tied to it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from tokenmill.backends.ops import Linear
from tokenmill.backends.torch.device import Device
from tokenmill.backends.torch.kernels.low_rank import DIRECTORY_WORDS, RANK_STEP
from tokenmill.checkpoint.adapter import LowRank
from tokenmill.errors import ModelLoadError

_MOST_WORDS = 2**31


class Reach(NamedTuple):
    """What a step launches for its adapters."""

    sites: frozenset[int] = frozenset()
    rank: int = 0

    @classmethod
    def of(cls, adapters: Iterable["Adapter"]) -> Self:
        reaches = {adapter.reach for adapter in adapters}
        return cls(frozenset().union(*(own.sites for own in reaches)), max((own.rank for own in reaches), default=0))


@dataclass(frozen=True, eq=False)
class Adapter:
    words: Tensor
    reach: Reach


def upload_adapter(device: Device, sites: Mapping[Linear, int], updates: Mapping[Linear, LowRank]) -> Adapter:
    directory = np.zeros((len(sites), DIRECTORY_WORDS.value), np.int32)
    parts, offset = [directory.reshape(-1).view(np.float32)], directory.size
    for layer, (reduction, expansion, scale, rescale) in updates.items():
        padding = -reduction.shape[0] % RANK_STEP.value
        directory[sites[layer]] = offset, reduction.shape[0] + padding, rescale is not None
        weights = [
            np.pad(reduction.to_float32(), ((0, padding), (0, 0))).reshape(-1),
            np.pad(expansion.to_float32() * scale, ((0, 0), (0, padding))).reshape(-1),
            *(rescale or ()),
        ]
        parts += weights
        if (offset := offset + sum(part.size for part in weights)) >= _MOST_WORDS:
            raise ModelLoadError(f"the adapter has over {_MOST_WORDS} weights; merge it into the model")
    reach = Reach(frozenset(sites[layer] for layer in updates), int(directory[:, 1].max()))
    return Adapter(device.upload(np.concatenate(parts)), reach)
