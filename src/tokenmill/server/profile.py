"""Describes how one server of OpenAI's API differs from another, so that this one can take the place of either."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

from prometheus_client import CollectorRegistry


class RequestObserver(Protocol):
    """Keeps further metrics about the requests that use a model."""

    def in_progress(self, model_name: str) -> AbstractContextManager[object]:
        """Returns a context that is held for as long as a request uses the model."""

    def record(self, model_name: str, status: int, num_events: int, seconds: float) -> None:
        """Counts a request that has ended."""


@dataclass(frozen=True, kw_only=True)
class Profile:
    """Holds a server's defaults and the shapes of its answers. Those given here are vLLM's."""

    model_owner: str = "tokenmill"  # `owned_by` in /v1/models
    completion_max_tokens: int | None = 16  # for a completion that sets no limit
    completion_chunk_object: str = "text_completion"
    empty_message: Mapping[str, object] = field(default_factory=lambda: {"content": None})
    samples_when_best_of_is_n: bool = True  # if not, any `best_of` above 1 is a beam search
    parses_with_special_tokens: bool = True  # if not, `skip_special_tokens: false` leaves calls and reasoning as text
    metrics_off_message: str = ""  # what /metrics answers while metrics are off; without it there is no such route
    observers: Sequence[Callable[[CollectorRegistry], RequestObserver]] = ()
