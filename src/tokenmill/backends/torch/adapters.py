"""Uploads a LoRA adapter as one tensor. Kernels find it by its address, so no CUDA graph is tied to it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from tokenmill.arithmetic import round_up
from tokenmill.backends.ops import Linear
from tokenmill.backends.torch.device import Device
from tokenmill.backends.torch.kernels.low_rank import DIRECTORY_WORDS, RANK_STEP
from tokenmill.checkpoint.adapter import LowRank
from tokenmill.errors import ModelLoadError

_MAX_WORDS = 2**31


class LoraUsage(NamedTuple):
    """Says which layers a step's adapters change, and at what rank, which decides the kernels to launch."""

    sites: frozenset[int] = frozenset()
    rank: int = 0
    # Here an adapter replaces the whole matrix. That rank is kept apart, or every site would need memory for it.
    full_rank_sites: frozenset[int] = frozenset()

    @classmethod
    def of(cls, usages: Collection[Self]) -> Self:
        """Returns the least usage that covers all of these."""
        return cls(
            frozenset().union(*(loras.sites for loras in usages)),
            max((loras.rank for loras in usages), default=0),
            frozenset().union(*(loras.full_rank_sites for loras in usages)),
        )

    def rank_at(self, site: int, layer: Linear) -> int:
        """Returns a rank that no adapter of the step exceeds at this site."""
        if site not in self.full_rank_sites:
            return self.rank
        return max(self.rank, round_up(min(layer.weight.shape), RANK_STEP.value))


@dataclass(frozen=True, eq=False)
class Adapter:
    words: Tensor
    loras: LoraUsage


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
        offset += sum(part.size for part in weights)
        if offset >= _MAX_WORDS:
            raise ModelLoadError(f"the adapter has over {_MAX_WORDS} weights; merge it into the model")
    full_rank = [sites[layer] for layer in updates if updates[layer].lora_a.shape[0] == min(layer.weight.shape)]
    rank = int(np.delete(directory[:, 1], full_rank).max(initial=RANK_STEP.value))
    loras = LoraUsage(frozenset(sites[layer] for layer in updates), rank, frozenset(full_rank))
    return Adapter(device.upload(np.concatenate(parts)), loras)
