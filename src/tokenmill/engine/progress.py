"""Logs how far long prompts have come."""

import logging
import time
from collections.abc import Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from tokenmill.engine.sequence import Sequence
from tokenmill.engine.step_plan import S, ScheduledChunk

logger = logging.getLogger(__name__)

_INTERVAL_SECONDS = 5.0


class _Mark(NamedTuple):
    time: float
    position: int


class ProgressLog:
    """Writes a line every few seconds for each prompt that is still being computed."""

    def __init__(self) -> None:
        self._marks: WeakKeyDictionary[Sequence, _Mark] = WeakKeyDictionary()

    def note(self, plan: Iterable[ScheduledChunk[S]]) -> None:
        """Takes a step that has just run."""
        for sequence, _, end, _ in plan:
            if end >= sequence.prompt_length:
                continue
            now = _Mark(time.monotonic(), end)
            last = self._marks.setdefault(sequence, now)
            if now.time - last.time > _INTERVAL_SECONDS:
                self._marks[sequence] = now
                rate = max(end - last.position, 0) / (now.time - last.time)
                logger.info("reading a prompt: %d of %d tokens, %.0f a second", end, sequence.prompt_length, rate)
