"""Executes the steps that pool: one forward pass for all the inputs of a step, and then the head."""

from collections.abc import Iterator, Sequence
from typing import NoReturn

import numpy as np

from tokenmill.backends.backend import EncoderChunk, ForwardBackend
from tokenmill.backends.cpu.backend import open_small_encoder
from tokenmill.checkpoint.adapter import StoredAdapter
from tokenmill.checkpoint.tensors import Floats
from tokenmill.engine.cache.manager import KVCacheManager
from tokenmill.engine.job import Job
from tokenmill.engine.pooling.sequence import PoolingSequence
from tokenmill.engine.request import Request
from tokenmill.engine.runner import Runner
from tokenmill.engine.step_plan import ScheduledChunk
from tokenmill.errors import ModelLoadError
from tokenmill.models.pooling import Pooler

NO_ADAPTERS = "a model that embeds or scores takes no LoRA adapter; merge the adapter into it"


class PoolingRunner(Runner[PoolingSequence, Floats]):
    """Pools on the host. The head has only a row for each input, so it runs on the CPU whatever runs the trunk."""

    def __init__(
        self,
        backend: ForwardBackend,
        cache: KVCacheManager,
        pooler: Pooler,
        *,
        spare_blocks: int,
        shares_prefixes: bool,
    ) -> None:
        super().__init__(backend, cache, spare_blocks)
        self._pooler, self._shares_prefixes = pooler, shares_prefixes
        self._head = open_small_encoder(pooler.head) if pooler.head else None

    def make_group(self, request: Request, job: Job[PoolingSequence]) -> PoolingSequence:
        return PoolingSequence(request, job, self._pooler, shares_prefix=self._shares_prefixes)

    def load_adapter(self, stored: StoredAdapter) -> NoReturn:
        raise ModelLoadError(NO_ADAPTERS)

    def execute(self, plan: Sequence[ScheduledChunk[PoolingSequence]]) -> Iterator[dict[PoolingSequence, Floats]]:
        self._release_surplus()
        if not plan:
            return
        self.backend.forward(
            [chunk for part in plan for chunk in part.sequence.chunks(part.start, part.end, part.states)]
        )
        hidden, pooled = np.asarray(self.backend.sent()), {}
        for sequence, start, end, _ in plan:
            count = sequence.count_rows(start, end)
            if (vector := sequence.gather(start, end, hidden[:count])) is not None:
                pooled[sequence] = vector
            hidden = hidden[count:]
        yield dict(zip(pooled, self._apply_head(list(pooled.values())), strict=True))

    def _apply_head(self, vectors: list[Floats]) -> Iterator[Floats]:
        if not (self._head and self._pooler.head):
            yield from vectors
            return
        for first in range(0, len(vectors), self._head.max_rows):
            rows = np.stack(vectors[first : first + self._head.max_rows])
            yield from self._head.run(self._pooler.head, EncoderChunk(rows, 0, len(rows), (), 0))
