"""Small steps replay a CUDA graph, since Python takes longer to launch their kernels than those take to run."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import torch

from tokenmill.backends.backend import Chunk
from tokenmill.backends.torch.adapters import Reach
from tokenmill.backends.torch.device import Device
from tokenmill.backends.torch.eager import Results
from tokenmill.backends.torch.step import Bounds, Step, describe, room_for
from tokenmill.checkpoint.tensors import Floats

_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_LONGEST_CHUNK = 32  # in a graph, each of its tokens reads the context for itself


class Graphs:
    """One for each of a few numbers of rows. A step is filled up to the next. Those for adapters come on first use."""

    def __init__(self, device: Device, run: Callable[[Step], Results], bounds: Bounds, most_rows: int) -> None:
        self._device, self._run, self._bounds = device, run, bounds
        self._sizes = sorted({min(size, most_rows) for size in _SIZES})
        inputs = torch.zeros(room_for(self._sizes[-1], bounds), dtype=torch.int32, device=device.place)
        self._upload = partial(device.upload, into=inputs)
        width = run(describe([], bounds, device.upload)).logits.shape[1]  # before the last stage, not the vocabulary's
        self._logits = inputs.new_empty((self._sizes[-1], width), dtype=torch.float32)
        self._replays: dict[tuple[int, Reach], Callable[[], Results]] = {}
        for size in reversed(self._sizes):  # largest first, so that the others fit in its memory
            self._capture(size, Reach())

    def covers(self, chunks: Sequence[Chunk]) -> bool:
        lengths = [len(chunk.tokens) for chunk in chunks]
        if any(chunk.images and chunk.images.image_embeddings for chunk in chunks):
            return False
        return 0 < sum(lengths) <= self._sizes[-1] and max(lengths) <= _LONGEST_CHUNK

    def run(self, chunks: Sequence[Chunk], received: Floats | None, reach: Reach) -> Results:
        """The results have rows beyond the step's."""
        size = self._sizes[bisect_left(self._sizes, sum(len(chunk.tokens) for chunk in chunks))]
        if (size, reach) not in self._replays:
            self._capture(size, reach)
        describe(chunks, self._bounds, self._upload, received, reach, size)
        return self._replays[size, reach]()

    def _capture(self, size: int, reach: Reach) -> None:
        step, shared_logits, run = describe([], self._bounds, self._upload, None, reach, size), self._logits, self._run

        def work() -> Results:
            results = run(step)
            return results._replace(logits=shared_logits[:size].copy_(results.logits))

        self._replays[size, reach] = self._device.capture(work)
