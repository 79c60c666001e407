"""Logs how far long prompts have come, and reports it to the requests that ask."""

import logging
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from tokenmill.engine.events import ChoiceUpdate
from tokenmill.engine.sequence import RequestSequence, Sequence
from tokenmill.engine.step_plan import S, ScheduledChunk

logger = logging.getLogger(__name__)

_INTERVAL_SECONDS = 5.0

R = TypeVar("R", bound=RequestSequence)


class _Mark(NamedTuple):
    time: float
    position: int


class ProgressLog:
    """Writes a line every few seconds for each prompt that is still being computed."""

    def __init__(self) -> None:
        self._marks: WeakKeyDictionary[Sequence, _Mark] = WeakKeyDictionary()

    def note(self, plan: Iterable[ScheduledChunk[S]]) -> None:
        """Logs the progress of the prompts in a step that has just run, where a line is due."""
        for sequence, _, end, _ in plan:
            if end >= sequence.prompt_length:
                continue
            now = _Mark(time.monotonic(), end)
            last = self._marks.setdefault(sequence, now)
            if now.time - last.time > _INTERVAL_SECONDS:
                self._marks[sequence] = now
                rate = max(end - last.position, 0) / (now.time - last.time)
                logger.info("reading a prompt: %d of %d tokens, %.0f a second", end, sequence.prompt_length, rate)


def progress_reports(plan: Iterable[ScheduledChunk[R]]) -> Iterator[ChoiceUpdate]:
    """Yields an update for each request that wants one, and whose prompt goes on after this step."""
    unfinished = {
        sequence.request.id: (sequence, end)
        for sequence, _, end, _ in plan
        if sequence.request.reports_progress and end < sequence.prompt_length == len(sequence.tokens)
    }
    for request_id, (sequence, end) in unfinished.items():
        yield ChoiceUpdate(
            request_id=request_id,
            index=0,
            events=[],
            num_prompt_tokens=sequence.prompt_length,
            num_cached_tokens=sequence.num_cached or 0,
            num_read_tokens=end,
        )
