"""Decoding replays a CUDA graph, since Python takes longer to launch a step's kernels than they take to run."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from tokenmill.backends.backend import Chunk
from tokenmill.backends.torch.device import Device
from tokenmill.backends.torch.step import PADDING, Bounds, Step, describe, room_for

_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)


def batch_sizes(most: int) -> list[int]:
    return sorted({min(size, most) for size in _SIZES})


class Graphs:
    """One for each of a few batch sizes. A batch is filled up to the next."""

    def __init__(self, device: Device, run: Callable[[Step], Tensor], bounds: Bounds, max_num_seqs: int) -> None:
        self._sizes = batch_sizes(max_num_seqs)
        self._bounds = bounds
        inputs = torch.zeros(room_for(self._sizes[-1], bounds), dtype=torch.int32, device=device.place)
        self._upload = partial(device.upload, into=inputs)
        logits = self._logits = inputs.new_empty((self._sizes[-1], bounds.vocabulary), dtype=torch.float32)

        def capture(size: int) -> Callable[[], object]:
            step = describe([PADDING] * size, bounds, self._upload)
            return device.capture(lambda: logits[:size].copy_(run(step)))

        # Largest first, so that the others fit in its memory.
        self._replays = {size: capture(size) for size in reversed(self._sizes)}

    def covers(self, chunks: Sequence[Chunk]) -> bool:
        return len(chunks) <= self._sizes[-1] and all(len(chunk.tokens) == chunk.num_outputs == 1 for chunk in chunks)

    def run(self, chunks: Sequence[Chunk]) -> Tensor:
        size = self._sizes[bisect_left(self._sizes, len(chunks))]
        describe([*chunks, *[PADDING] * (size - len(chunks))], self._bounds, self._upload)
        self._replays[size]()
        return self._logits[: len(chunks)]
