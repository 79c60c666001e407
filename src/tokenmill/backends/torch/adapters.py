"""An adapter on the device: one tensor, which kernels find by its address, so that no graph is tied to it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from tokenmill.backends.ops import Linear
from tokenmill.backends.torch.device import Device
from tokenmill.backends.torch.kernels.common import ceil_div
from tokenmill.backends.torch.kernels.low_rank import DIRECTORY_WORDS, RANK_STEP
from tokenmill.checkpoint.adapter import LowRank
from tokenmill.errors import ModelLoadError

_MOST_WORDS = 2**31


class Reach(NamedTuple):
    """What a step launches for its adapters."""

    sites: frozenset[int] = frozenset()
    rank: int = 0
    # Where an adapter replaces the whole matrix. Their rank is kept apart, or every site would need room for it.
    full_rank_sites: frozenset[int] = frozenset()

    @classmethod
    def of(cls, adapters: Iterable["Adapter"]) -> Self:
        reaches = {adapter.reach for adapter in adapters}
        return cls(
            frozenset().union(*(reach.sites for reach in reaches)),
            max((reach.rank for reach in reaches), default=0),
            frozenset().union(*(reach.full_rank_sites for reach in reaches)),
        )

    def rank_at(self, site: int, layer: Linear) -> int:
        """Returns a rank that no adapter of the step exceeds at this site."""
        if site not in self.full_rank_sites:
            return self.rank
        return max(self.rank, ceil_div(min(layer.weight.shape), RANK_STEP.value) * RANK_STEP.value)


@dataclass(frozen=True, eq=False)
class Adapter:
    words: Tensor
    reach: Reach


def upload_adapter(device: Device, sites: Mapping[Linear, int], updates: Mapping[Linear, LowRank]) -> Adapter:
    directory = np.zeros((len(sites), DIRECTORY_WORDS.value), np.int32)
    parts, offset = [directory.reshape(-1).view(np.float32)], directory.size
    for layer, (lora_a, lora_b, scale, rescale) in updates.items():
        padding = -lora_a.shape[0] % RANK_STEP.value
        directory[sites[layer]] = offset, lora_a.shape[0] + padding, rescale is not None
        weights = [
            np.pad(lora_a.to_float32(), ((0, padding), (0, 0))).reshape(-1),
            np.pad(lora_b.to_float32() * scale, ((0, 0), (0, padding))).reshape(-1),
            *(rescale or ()),
        ]
        parts += weights
        if (offset := offset + sum(part.size for part in weights)) >= _MOST_WORDS:
            raise ModelLoadError(f"the adapter has over {_MOST_WORDS} weights; merge it into the model")
    full_rank = [sites[layer] for layer in updates if updates[layer].lora_a.shape[0] == min(layer.weight.shape)]
    rank = int(np.delete(directory[:, 1], full_rank).max(initial=RANK_STEP.value))
    reach = Reach(frozenset(sites[layer] for layer in updates), rank, frozenset(full_rank))
    return Adapter(device.upload(np.concatenate(parts)), reach)
