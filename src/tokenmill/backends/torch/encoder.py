"""Runs an encoder's stages on a GPU."""

from collections.abc import Sequence

import numpy as np

from tokenmill.backends.backend import EncoderChunk
from tokenmill.backends.ops import Stage
from tokenmill.backends.torch.device import Device
from tokenmill.backends.torch.eager import EagerOps, Resources
from tokenmill.backends.torch.kernels.common import BLOCK_TOKENS
from tokenmill.backends.torch.pools import Pools
from tokenmill.backends.torch.step import Bounds, describe
from tokenmill.backends.torch.weights import Weights
from tokenmill.checkpoint.tensors import Floats
from tokenmill.options import Options

_LIVE_TENSORS = 6  # of a stage's widest, at most


class TorchEncoder:
    max_rows = 4096

    def __init__(self, stages: Sequence[Stage], max_length: int, options: Options, device: Device) -> None:
        self._device = device
        self._weights, self._pools = Weights(device, options.weight_format), Pools(device.place, options.kv_cache_dtype)
        self._bounds = Bounds(1, max_length, 0, -(-max_length // BLOCK_TOKENS.value), 0, 1, has_axes=True)
        self._resources = Resources.of(device, self._weights, self._pools, self._bounds)
        for stage in stages:  # the weights and the pools learn the layers from a step without rows
            stage(EagerOps(self._resources, describe([], self._bounds, device.upload))).get()
        widest = max(max(layer.weight.shape) for layer in self._weights.sites)
        activations = _LIVE_TENSORS * 4 * widest * self.max_rows
        self.nbytes = self._weights.nbytes + activations + self._bounds.blocks * self._pools.block_bytes

    def load(self) -> None:
        self._weights.load()
        self._pools.allocate(self._bounds.blocks, 0)

    def run(self, stage: Stage, piece: EncoderChunk) -> Floats:
        self._device.select()
        bounds = self._bounds._replace(received_width=piece.rows.shape[1])
        step = describe([piece.as_chunk(BLOCK_TOKENS.value)], bounds, self._device.upload, piece.rows)
        return np.array(stage(EagerOps(self._resources, step)).get().float().cpu().numpy())

    def release_idle_memory(self) -> None:
        """The pool keeps its memory."""
