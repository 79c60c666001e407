"""Replays small steps from CUDA graphs, since Python takes longer to launch their kernels than those take to run."""

import threading
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from tokenmill.backends.backend import Chunk
from tokenmill.backends.torch.adapters import LoraUsage
from tokenmill.backends.torch.device import Device
from tokenmill.backends.torch.eager import StepOutputs
from tokenmill.backends.torch.step import Bounds, Step, build_step, max_input_length

_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_LONGEST_CHUNK = 32  # in a graph, every token reads the context separately
_DRIVER_BYTES = 8 * 2**20  # an allowance for what CUDA keeps of a graph, which PyTorch does not count
_SETS = 2  # with adapters and without
_PEAKS = 3  # the graphs' pool, its fragments, and the logits that they share

Run = Callable[[Step], StepOutputs]


def measure_graphs(device: Device, run: Run, bounds: Bounds, max_rows: int) -> int:
    """Returns the memory to set aside for `Graphs`, whatever adapters are loaded."""
    sizes = _sizes(max_rows)
    peak = device.peak_memory_of(lambda: run(build_step([], bounds, device.upload, graph_rows=sizes[-1])))
    inputs = 4 * (max_input_length(sizes[-1], bounds) + sizes[-1] * bounds.received_width)
    return _PEAKS * peak + _SETS * (inputs + len(sizes) * _DRIVER_BYTES)


class Graphs:
    """Holds two sets of graphs: one for steps without adapters, and one for steps with any of those loaded so far."""

    def __init__(self, device: Device, run: Run, bounds: Bounds, max_rows: int) -> None:
        self._sizes = _sizes(max_rows)
        # In a pipeline stage before the last, this is not the vocabulary's size.
        width = run(build_step([], bounds, device.upload)).logits.shape[1]
        logits = torch.empty((self._sizes[-1], width), dtype=torch.float32, device=device.torch_device)
        self._capture = partial(_GraphSet, device, run, bounds, self._sizes, logits)
        self._plain = self._adapted = self._capture(LoraUsage())
        self._widening = threading.Lock()

    def admit(self, loras: LoraUsage) -> None:
        """Makes the graphs cover a new adapter. Any thread may call it, and steps go on meanwhile."""
        with self._widening:
            if (wider := LoraUsage.of({self._adapted.loras, loras})) != self._adapted.loras:
                self._adapted = self._capture(wider)

    def covers(self, chunks: Sequence[Chunk]) -> bool:
        lengths = [len(chunk.tokens) for chunk in chunks]
        if any(chunk.images and chunk.images.image_embeddings for chunk in chunks):
            return False
        return 0 < sum(lengths) <= self._sizes[-1] and max(lengths) <= _LONGEST_CHUNK

    def run(self, chunks: Sequence[Chunk], received: Tensor | None) -> StepOutputs:
        """Replays the smallest graph that fits. The results include the rows of padding."""
        size = self._sizes[bisect_left(self._sizes, sum(len(chunk.tokens) for chunk in chunks))]
        graphs = self._adapted if any(chunk.adapter for chunk in chunks) else self._plain
        return graphs.replay(size, chunks, received)


class _GraphSet:
    """Holds a graph for each size. It has inputs of its own, so that it can be captured while another set runs."""

    def __init__(
        self, device: Device, run: Run, bounds: Bounds, sizes: Sequence[int], logits: Tensor, loras: LoraUsage
    ) -> None:
        self.loras, self._bounds = loras, bounds
        inputs = logits.new_zeros(max_input_length(sizes[-1], bounds), dtype=torch.int32)
        self._upload = partial(device.upload, into=inputs)
        self._received = logits.new_zeros((sizes[-1], bounds.received_width))
        self._replays = {}
        for size in reversed(sizes):  # largest first, so that the others fit in its memory
            work = partial(run, self._step(size, []))  # padding alone, which touches no cache
            self._replays[size] = device.capture(partial(_with_logits_in, logits[:size], work), warm_up=work)

    def replay(self, size: int, chunks: Sequence[Chunk], received: Tensor | None) -> StepOutputs:
        self._step(size, chunks)
        if received is not None:
            self._received[: len(received)] = received
        return self._replays[size]()

    def _step(self, size: int, chunks: Sequence[Chunk]) -> Step:
        return build_step(chunks, self._bounds, self._upload, self._received[:size], self.loras, size)


def _sizes(max_rows: int) -> list[int]:
    return sorted({min(size, max_rows) for size in _SIZES})


def _with_logits_in(logits: Tensor, work: Callable[[], StepOutputs]) -> StepOutputs:
    results = work()
    return results._replace(logits=logits.copy_(results.logits))
