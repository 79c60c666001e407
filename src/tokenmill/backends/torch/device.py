"""Wraps every call that the backend makes to CUDA itself."""

import gc
import statistics
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenmill.backends.torch.kernels.matmul import Hardware

_BANDWIDTH_BYTES = 4 * 2**30  # many times any cache
# PyTorch allows one capture at a time in a process, and no emptying of its cache meanwhile.
_capturing = threading.Lock()

T = TypeVar("T")


class Device:
    """Stands for PyTorch's current GPU, which is the first that CUDA shows unless the program has chosen another."""

    def __init__(self) -> None:
        self.torch_device = torch.device("cuda", torch.cuda.current_device())
        properties: Any = torch.cuda.get_device_properties(self.torch_device)
        self.name: str = properties.name
        self.hardware = Hardware(properties.multi_processor_count, properties.shared_memory_per_block_optin)
        self._graph_pool = torch.cuda.graph_pool_handle()
        self._capturing_stream = torch.cuda.Stream(self.torch_device)  # type: ignore[no-untyped-call]

    def select(self) -> None:
        """Makes this the calling thread's current GPU, which is where its kernels go."""
        torch.cuda.set_device(self.torch_device)

    def compute_dtype(self, stored: torch.dtype) -> torch.dtype:
        """Returns the type that weights of a stored type are multiplied in. A GPU runs each as it is."""
        return stored

    def memory(self) -> tuple[int, int]:
        """Returns the free bytes and the total bytes."""
        self.empty_cache()
        return torch.cuda.mem_get_info(self.torch_device)

    def empty_cache(self) -> None:
        with _capturing:
            torch.cuda.empty_cache()

    def peak_memory_of(self, function: Callable[[], object]) -> int:
        """Calls the function, and returns the most memory that it took at once."""
        torch.cuda.reset_peak_memory_stats(self.torch_device)
        before = torch.cuda.memory_allocated(self.torch_device)
        function()
        return torch.cuda.max_memory_allocated(self.torch_device) - before

    def upload(self, values: NDArray[Any], into: Tensor | None = None) -> Tensor:
        """Queues a copy to the GPU. Given `into`, the values go to its start and all of it is returned."""
        staged = torch.empty(values.shape, dtype=getattr(torch, values.dtype.name), pin_memory=True)
        staged.numpy()[...] = values
        if into is None:
            return staged.to(self.torch_device, non_blocking=True)
        into[: len(staged)].copy_(staged, non_blocking=True)
        return into

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[Any]]:
        """Queues copies to the host, and returns a function that waits for them but for nothing queued later."""
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        done = torch.Event(self.torch_device)
        done.record()

        def wait() -> list[Any]:
            done.synchronize()
            return [copy.tolist() for copy in copies]

        return wait

    def capture(self, function: Callable[[], T], warm_up: Callable[[], object]) -> Callable[[], T]:
        """Captures the function's kernels in a CUDA graph without running them, and returns what replays them.

        `warm_up` runs first, to compile them.
        """
        warm_up()
        graph, stream = torch.cuda.CUDAGraph(), self._capturing_stream
        with _capturing, _no_garbage_collection(), torch.cuda.stream(stream):
            graph.capture_begin(self._graph_pool, capture_error_mode="thread_local")
            try:
                results = function()
            finally:
                graph.capture_end()

        def replay() -> T:
            graph.replay()
            return results

        return replay

    def measure_bandwidth(self) -> float:
        values = torch.rand(min(self.memory()[0] // 2, _BANDWIDTH_BYTES) // 4, device=self.torch_device)
        marks = [torch.Event(self.torch_device, enable_timing=True) for _ in range(21)]
        for mark in marks:
            values.sum()
            mark.record()
        marks[-1].synchronize()
        return values.nbytes / statistics.median(map(torch.Event.elapsed_time, marks, marks[1:])) * 1e3


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Keeps the collector from closing a forgotten model or freeing a graph, either of which would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
