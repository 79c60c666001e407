"""All that the backend asks of CUDA itself."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenmill.backends.torch.kernels.matmul import Hardware

_BANDWIDTH_BYTES = 4 * 2**30  # many times any cache

T = TypeVar("T")


class Device:
    """PyTorch's current GPU, which is the first that CUDA shows unless the program has chosen another."""

    def __init__(self) -> None:
        self.place = torch.device("cuda", torch.cuda.current_device())
        properties: Any = torch.cuda.get_device_properties(self.place)
        self.name: str = properties.name
        self.hardware = Hardware(properties.multi_processor_count, properties.shared_memory_per_block_optin)
        self._graph_pool = torch.cuda.graph_pool_handle()
        self._capturing_stream = torch.cuda.Stream(self.place)  # type: ignore[no-untyped-call]

    def select(self) -> None:
        """Kernels go to the GPU that their thread has selected."""
        torch.cuda.set_device(self.place)

    def multiplies_in(self, stored: torch.dtype) -> torch.dtype:
        return stored

    def memory(self) -> tuple[int, int]:
        """The bytes that are free, and all of them."""
        self.give_back()
        return torch.cuda.mem_get_info(self.place)

    def give_back(self) -> None:
        torch.cuda.empty_cache()

    def peak_of(self, work: Callable[[], object]) -> int:
        """The most memory that the work takes at once."""
        torch.cuda.reset_peak_memory_stats(self.place)
        before = torch.cuda.memory_allocated(self.place)
        work()
        return torch.cuda.max_memory_allocated(self.place) - before

    def upload(self, values: NDArray[Any], into: Tensor | None = None) -> Tensor:
        """Queued behind the work so far. Given `into`, the values go to its start and it is returned whole."""
        staged = torch.empty(values.shape, dtype=getattr(torch, values.dtype.name), pin_memory=True)
        staged.numpy()[...] = values
        if into is None:
            return staged.to(self.place, non_blocking=True)
        into[: len(staged)].copy_(staged, non_blocking=True)
        return into

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[Any]]:
        """Queues the copies, and returns what waits for them, and for nothing that was queued later."""
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        done = torch.Event(self.place)
        done.record()

        def wait() -> list[Any]:
            done.synchronize()
            return [copy.tolist() for copy in copies]

        return wait

    def capture(self, work: Callable[[], T]) -> Callable[[], T]:
        """What repeats the work's kernels on the same memory, with one call."""
        work()  # compiles them
        graph, stream = torch.cuda.CUDAGraph(), self._capturing_stream
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            graph.capture_begin(self._graph_pool, capture_error_mode="thread_local")
            try:
                results = work()
            finally:
                graph.capture_end()

        def replay() -> T:
            graph.replay()
            return results

        return replay

    def measure_bandwidth(self) -> float:
        values = torch.rand(min(self.memory()[0] // 2, _BANDWIDTH_BYTES) // 4, device=self.place)
        marks = [torch.Event(self.place, enable_timing=True) for _ in range(21)]
        for mark in marks:
            values.sum()
            mark.record()
        marks[-1].synchronize()
        return values.nbytes / statistics.median(map(torch.Event.elapsed_time, marks, marks[1:])) * 1e3
