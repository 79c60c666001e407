"""Defines the sequence of an input to pool: how it is cut into chunks, and which hidden states it gathers."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from tokenmill.backends.backend import Chunk
from tokenmill.checkpoint.tensors import Floats
from tokenmill.engine.events import ChoiceUpdate, Finish
from tokenmill.engine.job import Job
from tokenmill.engine.request import PoolingParams, Request
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.sequence import RequestSequence
from tokenmill.errors import GenerationError
from tokenmill.models.pooling import Pooler

_NOT_FINITE = (
    "the model's output is not finite: a value is beyond the range of the KV cache's type, or the weights are "
    "damaged; try `kv_cache_dtype` f32"
)


class PoolingSequence(RequestSequence):
    """Holds an input to pool, which ends with its prompt. It is also the `Group` of its request."""

    def __init__(self, request: Request, job: Job[Any], pooler: Pooler, *, shares_prefix: bool) -> None:
        """With `shares_prefix`, a start that the job's inputs have in common is computed once, where that is sound."""
        super().__init__(request, job)
        length = self.max_length = self.prompt_length
        first_pooled, second_start = request.pooling or PoolingParams()
        self._second_start = second_start if pooler.has_token_types else 0
        self._pooler = pooler
        self._first_pooled = min(first_pooled, length - 1)
        picks_first = pooler.modes == ("cls",) and not pooler.reads_every_token
        # The one position whose hidden state the trunk gives, unless it gives them all.
        self._output_position = self._first_pooled if picks_first else length - 1
        self._hidden: list[Floats] = []
        if not pooler.is_causal:
            self.unsplittable_spans = [range(length)]
        elif shares_prefix and pooler.modes == ("lasttoken",):
            self.sibling_salt = job.salt

    @property
    def sequences(self) -> list["PoolingSequence"]:
        return [] if self.is_finished else [self]

    def chunks(self, start: int, end: int, states: list[tuple[int, int]]) -> Iterator[Chunk]:
        """Yields a step's chunks. Each has one token type, and only its last token can be an output."""
        cuts = {cut for cut in (self._second_start, self._output_position + 1) if start < cut < end}
        visible_end = 0 if self._pooler.is_causal else self.prompt_length
        for first, last in pairwise(sorted({start, *cuts, end})):
            outputs, token_type = int(last == self._output_position + 1), int(0 < self._second_start <= first)
            chunk = Chunk(self.tokens[first:last], first, outputs, self.tables, states)
            yield chunk._replace(visible_end=visible_end, token_type=token_type, preceding=self.tokens_before(first))

    def count_rows(self, start: int, end: int) -> int:
        """Counts the hidden states that the trunk gives for these positions."""
        return end - start if self._pooler.reads_every_token else int(start <= self._output_position < end)

    def gather(self, start: int, end: int, rows: Floats) -> Floats | None:
        """Keeps a step's hidden states, and returns the pooled vector once the whole input has been computed."""
        if not start:  # it may have been preempted
            self._hidden.clear()
        self._hidden.append(rows)
        if end < self.prompt_length:
            return None
        hidden, self._hidden = self._hidden[0] if len(self._hidden) == 1 else np.concatenate(self._hidden), []
        first = self._first_pooled if self._pooler.reads_every_token else 0
        return self._pooler.pool(hidden[first:], first)

    def update(
        self, _: "PoolingSequence", result: Floats, scheduler: Scheduler["PoolingSequence"]
    ) -> list[ChoiceUpdate]:
        if not np.isfinite(result).all():
            raise GenerationError(_NOT_FINITE)
        self.is_finished = True
        scheduler.remove(self)
        update = ChoiceUpdate(
            request_id=self.request.id,
            index=0,
            events=[Finish("stop")],
            num_prompt_tokens=self.prompt_length,
            num_cached_tokens=self.num_cached or 0,
            pooled=result,
        )
        return [update]
