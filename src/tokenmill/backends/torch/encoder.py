"""Runs an encoder's stages on a GPU."""

from collections.abc import Sequence

import numpy as np

from tokenmill.arithmetic import ceil_div
from tokenmill.backends.backend import EncoderChunk
from tokenmill.backends.ops import Stage
from tokenmill.backends.torch.device import Device
from tokenmill.backends.torch.eager import EagerOps, Resources
from tokenmill.backends.torch.kernels.common import BLOCK_TOKENS
from tokenmill.backends.torch.pools import Pools
from tokenmill.backends.torch.step import Bounds, build_step
from tokenmill.backends.torch.weights import Weights
from tokenmill.checkpoint.tensors import Floats
from tokenmill.options import Options

_LIVE_TENSORS = 6  # a stage holds at most this many of its widest tensor at once


class TorchEncoder:
    max_rows = 4096

    def __init__(self, stages: Sequence[Stage], max_length: int, options: Options, device: Device) -> None:
        self._device = device
        self._weights = Weights(device, options.weight_format)
        self._pools = Pools(device.torch_device, options.kv_cache_dtype)
        self._bounds = Bounds(1, max_length, 0, ceil_div(max_length, BLOCK_TOKENS.value), 0, 1, has_axes=True)
        self._resources = Resources(device, self._weights, self._pools, self._bounds)
        for stage in stages:  # the weights and the pools learn the layers from a step without rows
            stage(EagerOps(self._resources, build_step([], self._bounds, device.upload))).get()
        widest = max(max(layer.weight.shape) for layer in self._weights.sites)
        activations = _LIVE_TENSORS * 4 * widest * self.max_rows
        self.nbytes = self._weights.nbytes + activations + self._bounds.blocks * self._pools.block_bytes

    def load(self) -> None:
        self._weights.load()
        self._pools.allocate(self._bounds.blocks, 0)

    def run(self, stage: Stage, chunk: EncoderChunk) -> Floats:
        self._device.select()
        bounds = self._bounds._replace(received_width=chunk.rows.shape[1])
        step = build_step([chunk.as_chunk(BLOCK_TOKENS.value)], bounds, self._device.upload, chunk.rows)
        return np.array(stage(EagerOps(self._resources, step)).get().float().cpu().numpy())

    def release_idle_memory(self) -> None:
        """Does nothing, since the pool keeps its memory."""
