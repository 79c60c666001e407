"""Ranks, as one backend. Every rank takes the steps in the same order, so the engine need only wait for draws."""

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

from tokenmill.backends.backend import Chunk, Footprint, Piece, SampleRequest, SampleResult, Sampling
from tokenmill.backends.ops import Linear, Model, Stage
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


class RankedBackend:
    runs_ahead = False

    def __init__(
        self,
        workers: WorkerGroup,
        part: str,
        footprints: dict[int, Footprint],
        drawer: int,
        layers: Sequence[Linear] = (),
    ) -> None:
        """`part` is what its ranks call it, and the rank `drawer` draws the tokens. `layers` are the whole model's."""
        self.workers, self.footprints = workers, footprints
        self.footprint = _combine(list(footprints.values()))
        self._part, self._drawer, self._layers = part, drawer, layers
        self._adapter_numbers = itertools.count()
        self._unused_adapters: SimpleQueue[int] = SimpleQueue()

    @property
    def adaptable(self) -> Iterable[Linear]:
        return [self._layers[place] for place in sorted({*itertools.chain(*self._ask_all("adaptable"))})]

    def companion(self, model: Model, options: Options) -> "RankedBackend":
        """It is whole, on the rank that draws."""
        footprint = self.workers.ask(self._drawer, "open_drafter", options)
        return RankedBackend(self.workers, "drafter", {self._drawer: footprint}, self._drawer)

    def encoder(self, stages: Sequence[Stage], max_length: int, options: Options) -> "_Encoder":
        return _Encoder(self.workers, stages, *self.workers.ask(0, "open_encoder", max_length, options))

    def describe(self) -> str:
        sizes = ", ".join(format_bytes(own.weight_bytes) for own in self.footprints.values())
        return f"ranks with weights of {sizes}; on the first, {self.workers.ask(0, 'model.backend.describe')}"

    def load(self, num_blocks: int, num_slots: int, max_model_len: int, max_step_tokens: int) -> None:
        capacity, windows = (num_blocks, num_slots, max_model_len, max_step_tokens), self.footprint.windows
        arguments = {rank: (_places(own.windows, windows), *capacity) for rank, own in self.footprints.items()}
        self.workers.ask_each(f"{self._part}.load", arguments)
        for message in dict.fromkeys(itertools.chain(*self.workers.ask_all(self.footprints, "take_warnings"))):
            logger.warning("%s", message)

    def make_adapter(self, updates: Mapping[Linear, LowRank]) -> object:
        self._drop_adapters()
        adapter = _Adapter(next(self._adapter_numbers))
        weakref.finalize(adapter, self._unused_adapters.put, adapter.number)
        plain = {
            place: (update.lora_a.to_float32(), update.lora_b.to_float32(), update.scale, update.rescale)
            for place, layer in enumerate(self._layers)
            if (update := updates.get(layer))
        }
        self._ask_all("add_adapter", adapter.number, plain)
        return adapter

    def copy_blocks(self, pairs: Iterable[tuple[int, int]]) -> None:
        if pairs := list(pairs):
            self._tell_all("backend.copy_blocks", pairs)

    def forward(self, chunks: Sequence[Chunk], received: Floats | None = None) -> None:
        self._drop_adapters()
        plain = [chunk._replace(adapter=chunk.adapter and cast(_Adapter, chunk.adapter).number) for chunk in chunks]
        self._tell_all("forward", plain, received)

    def sent(self) -> Floats:
        return cast(Floats, self.workers.ask(self._drawer, f"{self._part}.backend.sent"))

    def edit_logits(self, row: int, edit: Callable[[Floats], None]) -> None:
        edit(logits := self.workers.ask(self._drawer, f"{self._part}.read_logits", row).copy())
        self.workers.tell([self._drawer], f"{self._part}.write_logits", row, logits)

    def make_sampler(self, sampling: Sampling) -> object:
        return sampling

    def sample(self, draws: Sequence[SampleRequest]) -> Iterator[SampleResult]:
        wait = self.workers.ask_later(self._drawer, f"{self._part}.sample", draws)

        def read() -> Iterator[SampleResult]:
            yield from wait()

        return read()

    def release(self, blocks: Iterable[int], slots: Iterable[int]) -> None:
        self._drop_adapters()
        blocks, slots = list(blocks), list(slots)
        for rank, own in self.footprints.items():
            self.workers.tell([rank], f"{self._part}.backend.release", blocks, slots if own.state_bytes else [])

    def measure_bandwidth(self) -> float:
        """Each rank's, while they all read."""
        return float(min(self._ask_all("backend.measure_bandwidth")))

    def peak_memory(self) -> int:
        return sum(self.workers.ask_all(self.footprints, "peak_memory"))

    def interrupt(self) -> None:
        self.workers.end()

    def close(self) -> None:
        self.workers.close()

    def _ask_all(self, method: str, *arguments: object) -> list[Any]:
        return self.workers.ask_all(self.footprints, f"{self._part}.{method}", *arguments)

    def _tell_all(self, method: str, *arguments: object) -> None:
        self.workers.tell(self.footprints, f"{self._part}.{method}", *arguments)

    def _drop_adapters(self) -> None:
        """Not as they are collected, which may happen in the middle of sending something else."""
        with suppress(Empty):
            while True:
                self._tell_all("drop_adapter", self._unused_adapters.get_nowait())


@dataclass
class _Encoder:
    """It is whole, on the first rank."""

    workers: WorkerGroup
    stages: Sequence[Stage]
    max_rows: int
    nbytes: int

    def run(self, stage: Stage, piece: Piece) -> Floats:
        return cast(Floats, self.workers.ask(0, "encode", self.stages.index(stage), piece))

    def release_idle_memory(self) -> None:
        self.workers.tell([0], "encoder.release_idle_memory")


def _combine(footprints: Sequence[Footprint]) -> Footprint:
    """Of a rank that has the least room and the largest needs, and every rank's block tables."""
    tightest = min(footprints, key=lambda own: own.free_bytes - own.weight_bytes)
    windows = reduce(or_, (Counter(own.windows) for own in footprints))
    largest = {name: max(getattr(own, name) for own in footprints) for name in _LARGEST_OF_ALL}
    return replace(tightest, windows=tuple(windows.elements()), **largest)


def _places(own: Sequence[int | None], windows: Sequence[int | None]) -> list[int]:
    """Among all the tables, where those with one window are consecutive."""
    return [windows.index(window) + own[:place].count(window) for place, window in enumerate(own)]
