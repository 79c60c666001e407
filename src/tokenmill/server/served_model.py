"""Pairs a loaded model with the names and the limits that the server gives it."""

import asyncio
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tokenmill.api.submission import AsyncSubmission, UnavailableError
from tokenmill.engine.request import Adapter
from tokenmill.errors import GenerationError, InvalidInputError

if TYPE_CHECKING:
    from tokenmill.api.loaded_model import LoadedModel

MAX_CHUNKS = 10_000  # one request's documents may come to this many
_PROBE_SECONDS = 5
_MAX_TOKENIZED = 2**20


@dataclass(frozen=True)
class ServedModel:
    loaded: "LoadedModel"
    names: Sequence[str]  # the first is the one in metrics
    max_tokens_limit: int | None = None
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    created: int = field(default_factory=lambda: int(time.time()))
    caps_max_tokens: bool = False  # a request above the limit is cut to it, where OVMS would refuse it
    truncates: bool = False  # an input to embed that is too long is cut, unless its request says otherwise
    max_chunks: int = MAX_CHUNKS

    def __post_init__(self) -> None:
        if taken := self.loaded.adapters.keys() & set(self.names):
            raise InvalidInputError("lora_modules", f"names an adapter {min(taken)}, as the model is", "rename it")

    @property
    def all_names(self) -> list[str]:
        """Returns the model's names and those of its adapters."""
        return [*self.names, *self.loaded.adapters]

    @property
    def reads_images(self) -> bool:
        return self.loaded.processor is not None

    def find_adapter(self, model: str | None, lora_adapter: str | None) -> Adapter | None:
        """Returns the adapter that a request names, in `model` or in `lora_adapter`."""
        if not model or model in self.names:
            return self.loaded.find_adapter("lora_adapter", lora_adapter or None)
        if lora_adapter and lora_adapter != model:
            raise InvalidInputError("lora_adapter", f"differs from the adapter that model names, {model}", "give one")
        return self.loaded.find_adapter("model", model)

    @property
    def max_tokenized(self) -> int:
        """Returns the token limit of the routes that only tokenize or count, whose input need not fit the context."""
        return max(self.loaded.engine.limits.max_model_len, _MAX_TOKENIZED)

    def max_tokens(self, asked: Mapping[str, int | None], default: int | None, min_tokens: int) -> int | None:
        """Returns an answer's token limit. The lowest of the `asked` fields wins, and a negative one is no limit."""
        limit = self.max_tokens_limit
        counts = {name: count for name, count in asked.items() if count is not None}
        refusable = {"min_tokens": min_tokens} if self.caps_max_tokens else {**counts, "min_tokens": min_tokens}
        for name, count in refusable.items():
            if limit is not None and count > limit:
                raise InvalidInputError(name, f"is {count}, and this server's limit is {limit}", "lower it")
        if counts:
            return min(count for count in (*counts.values(), limit or sys.maxsize) if count >= 0)
        bounds = [count for count in (default, self.loaded.sampling_defaults.get("max_tokens"), limit) if count]
        return max(min(bounds), min_tokens) if bounds else None

    async def find_fault(self, stall_timeout: float) -> str | None:
        """Returns why the model cannot answer, or None if it is healthy."""
        stats = self.loaded.engine.stats()
        if stats.step_seconds > stall_timeout:
            return f"the engine has made no progress for {stats.step_seconds:.0f} s"
        if not stats.last_step_failed:
            return None
        # A one-token probe tells a lasting fault from a passing one, even after a balancer has stopped all traffic.
        probe = self.loaded.prepare_probe()
        try:
            with AsyncSubmission(self.loaded.engine, [probe]) as submission:
                await asyncio.wait_for(anext(submission), _PROBE_SECONDS)
        except UnavailableError as error:
            return str(error)
        except (GenerationError, TimeoutError):
            if self.loaded.engine.stats().last_step_failed:  # if not, it only waited behind steps that succeed
                return "the engine's steps are failing; the log has the cause"
        return None
