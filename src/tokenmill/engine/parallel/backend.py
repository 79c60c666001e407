"""Presents the ranks as one backend. All take the steps in the same order, so the engine waits only for samples."""

import itertools
import logging
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from queue import Empty, SimpleQueue
from typing import Any, cast

from tokenmill.backends.backend import Chunk, EncoderChunk, Footprint, SampleRequest, SampleResult, Sampling
from tokenmill.backends.ops import HiddenStates, Linear, Model, Stage
from tokenmill.checkpoint.adapter import LowRank
from tokenmill.checkpoint.tensors import Floats
from tokenmill.engine.parallel.worker_group import WorkerGroup
from tokenmill.options import Options
from tokenmill.resources import format_bytes

logger = logging.getLogger(__name__)

_LARGEST_OF_ALL = ("weight_bytes_per_step", "bytes_per_token", "bytes_per_output", "block_bytes", "state_bytes")


@dataclass(frozen=True)
class _Adapter:
    number: int


class ParallelBackend:
    """Implements `Backend` by calling a `Shard` on each rank."""

    runs_ahead = False

    def __init__(
        self,
        workers: WorkerGroup,
        shard: str,
        footprints: dict[int, Footprint],
        sampling_rank: int,
        layers: Sequence[Linear] = (),
    ) -> None:
        """Takes the name of the `shard` on its ranks, the rank that samples, and the whole model's `layers`."""
        self.workers, self.footprints = workers, footprints
        self.footprint = _combine(list(footprints.values()))
        self._shard, self._sampling_rank, self._layers = shard, sampling_rank, layers
        self._adapter_numbers = itertools.count()
        self._unused_adapters: SimpleQueue[int] = SimpleQueue()

    @property
    def adaptable(self) -> Iterable[Linear]:
        return [self._layers[index] for index in sorted({*itertools.chain(*self._ask_all("adaptable"))})]

    def companion(self, model: Model, options: Options) -> "ParallelBackend":
        """Opens a draft model, which lies whole on the rank that samples."""
        footprint = self.workers.ask(self._sampling_rank, "open_drafter", options)
        return ParallelBackend(self.workers, "drafter", {self._sampling_rank: footprint}, self._sampling_rank)

    def encoder(self, stages: Sequence[Stage], max_length: int, options: Options) -> "_Encoder":
        return _Encoder(self.workers, stages, *self.workers.ask(0, "open_encoder", max_length, options))

    def describe(self) -> str:
        sizes = ", ".join(format_bytes(footprint.weight_bytes) for footprint in self.footprints.values())
        return f"ranks with weights of {sizes}; on the first, {self.workers.ask(0, 'model.backend.describe')}"

    def load(self, num_blocks: int, num_slots: int, max_model_len: int, max_step_tokens: int) -> None:
        capacity, windows = (num_blocks, num_slots, max_model_len, max_step_tokens), self.footprint.windows
        arguments = {
            rank: (_table_indices(footprint.windows, windows), *capacity) for rank, footprint in self.footprints.items()
        }
        self.workers.ask_each(f"{self._shard}.load", arguments)
        for message in dict.fromkeys(itertools.chain(*self.workers.ask_all(self.footprints, "take_warnings"))):
            logger.warning("%s", message)

    def make_adapter(self, updates: Mapping[Linear, LowRank]) -> object:
        self._drop_adapters()
        adapter = _Adapter(next(self._adapter_numbers))
        weakref.finalize(adapter, self._unused_adapters.put, adapter.number)
        plain = {
            index: (update.lora_a.to_float32(), update.lora_b.to_float32(), update.scale, update.rescale)
            for index, layer in enumerate(self._layers)
            if (update := updates.get(layer))
        }
        self._ask_all("add_adapter", adapter.number, plain)
        return adapter

    def copy_blocks(self, pairs: Iterable[tuple[int, int]]) -> None:
        if pairs := list(pairs):
            self._tell_all("backend.copy_blocks", pairs)

    def forward(self, chunks: Sequence[Chunk], received: HiddenStates | None = None) -> None:
        self._drop_adapters()
        plain = [chunk._replace(adapter=chunk.adapter and cast(_Adapter, chunk.adapter).number) for chunk in chunks]
        self._tell_all("forward", plain, received)

    def limit_vocabulary(self, size: int) -> None:
        self._tell_all("backend.limit_vocabulary", size)

    def sent(self) -> Floats:
        return cast(Floats, self.workers.ask(self._sampling_rank, f"{self._shard}.sent"))

    def edit_logits(self, row: int, edit: Callable[[Floats], None]) -> None:
        edit(logits := self.workers.ask(self._sampling_rank, f"{self._shard}.read_logits", row).copy())
        self.workers.tell([self._sampling_rank], f"{self._shard}.write_logits", row, logits)

    def make_sampler(self, sampling: Sampling) -> object:
        return sampling

    def sample(self, requests: Sequence[SampleRequest]) -> Iterator[SampleResult]:
        wait = self.workers.ask_later(self._sampling_rank, f"{self._shard}.sample", requests)

        def read() -> Iterator[SampleResult]:
            yield from wait()

        return read()

    def release(self, blocks: Iterable[int], slots: Iterable[int]) -> None:
        self._drop_adapters()
        blocks, slots = list(blocks), list(slots)
        for rank, footprint in self.footprints.items():
            self.workers.tell([rank], f"{self._shard}.backend.release", blocks, slots if footprint.state_bytes else [])

    def measure_bandwidth(self) -> float:
        """Returns the slowest rank's bandwidth while they all read."""
        return float(min(self._ask_all("backend.measure_bandwidth")))

    def peak_memory(self) -> int:
        return sum(self.workers.ask_all(self.footprints, "peak_memory"))

    def interrupt(self) -> None:
        self.workers.end()

    def close(self) -> None:
        self.workers.close()

    def _ask_all(self, method: str, *arguments: object) -> list[Any]:
        return self.workers.ask_all(self.footprints, f"{self._shard}.{method}", *arguments)

    def _tell_all(self, method: str, *arguments: object) -> None:
        self.workers.tell(self.footprints, f"{self._shard}.{method}", *arguments)

    def _drop_adapters(self) -> None:
        """Frees the adapters that were garbage collected. The finalizer cannot, as it may interrupt another message."""
        with suppress(Empty):
            while True:
                self._tell_all("drop_adapter", self._unused_adapters.get_nowait())


@dataclass
class _Encoder:
    """Calls the vision encoder, which lies whole on the first rank."""

    workers: WorkerGroup
    stages: Sequence[Stage]
    max_rows: int
    nbytes: int

    def run(self, stage: Stage, chunk: EncoderChunk) -> Floats:
        return cast(Floats, self.workers.ask(0, "encode", self.stages.index(stage), chunk))

    def release_idle_memory(self) -> None:
        self.workers.tell([0], "encoder.release_idle_memory")


def _combine(footprints: Sequence[Footprint]) -> Footprint:
    """Returns the footprint of a rank that has the least room, the largest needs, and every rank's block tables."""
    tightest = min(footprints, key=lambda footprint: footprint.free_bytes - footprint.weight_bytes)
    windows = reduce(or_, (Counter(footprint.windows) for footprint in footprints))
    largest = {name: max(getattr(footprint, name) for footprint in footprints) for name in _LARGEST_OF_ALL}
    return replace(tightest, windows=tuple(windows.elements()), **largest)


def _table_indices(rank_windows: Sequence[int | None], windows: Sequence[int | None]) -> list[int]:
    """Returns where a rank's block tables stand among all of them, in which those with one window are consecutive."""
    return [windows.index(window) + rank_windows[:index].count(window) for index, window in enumerate(rank_windows)]
