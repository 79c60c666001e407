"""Replays small steps from CUDA graphs, since Python takes longer to launch their kernels than those take to run."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import torch

from tokenmill.backends.backend import Chunk
from tokenmill.backends.torch.adapters import LoraUsage
from tokenmill.backends.torch.device import Device
from tokenmill.backends.torch.eager import StepOutputs
from tokenmill.backends.torch.step import Bounds, Step, build_step, max_input_length
from tokenmill.checkpoint.tensors import Floats

_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_LONGEST_CHUNK = 32  # in a graph, every token reads the context separately


class Graphs:
    """Holds a graph for each of a few batch sizes, to which steps are padded. Those for LoRA are captured on use."""

    def __init__(self, device: Device, run: Callable[[Step], StepOutputs], bounds: Bounds, max_rows: int) -> None:
        self._device, self._run, self._bounds = device, run, bounds
        self._sizes = sorted({min(size, max_rows) for size in _SIZES})
        inputs = torch.zeros(max_input_length(self._sizes[-1], bounds), dtype=torch.int32, device=device.torch_device)
        self._upload = partial(device.upload, into=inputs)
        # In a pipeline stage before the last, this is not the vocabulary's size.
        width = run(build_step([], bounds, device.upload)).logits.shape[1]
        self._logits = inputs.new_empty((self._sizes[-1], width), dtype=torch.float32)
        self._replays: dict[tuple[int, LoraUsage], Callable[[], StepOutputs]] = {}
        for size in reversed(self._sizes):  # largest first, so that the others fit in its memory
            self._capture(size, LoraUsage())

    def covers(self, chunks: Sequence[Chunk]) -> bool:
        lengths = [len(chunk.tokens) for chunk in chunks]
        if any(chunk.images and chunk.images.image_embeddings for chunk in chunks):
            return False
        return 0 < sum(lengths) <= self._sizes[-1] and max(lengths) <= _LONGEST_CHUNK

    def run(self, chunks: Sequence[Chunk], received: Floats | None, loras: LoraUsage) -> StepOutputs:
        """Replays the smallest graph that fits. The results include the rows of padding."""
        size = self._sizes[bisect_left(self._sizes, sum(len(chunk.tokens) for chunk in chunks))]
        if (size, loras) not in self._replays:
            self._capture(size, loras)
        build_step(chunks, self._bounds, self._upload, received, loras, size)
        return self._replays[size, loras]()

    def _capture(self, size: int, loras: LoraUsage) -> None:
        step = build_step([], self._bounds, self._upload, None, loras, size)
        shared_logits, run = self._logits, self._run

        def work() -> StepOutputs:
            results = run(step)
            return results._replace(logits=shared_logits[:size].copy_(results.logits))

        self._replays[size, loras] = self._device.capture(work)
