"""Runs one HTTP request's prompts on the engine, whatever its dialect, and counts its tokens."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from tokenmill.api.inputs import Prepared
from tokenmill.api.outputs import Delta, whole_choice
from tokenmill.api.submission import AsyncSubmission
from tokenmill.engine.events import ChoiceUpdate, Reasoning, Text
from tokenmill.errors import InvalidInputError, renaming
from tokenmill.server.openai.fields import CommonFields
from tokenmill.server.reasoning import ReasoningFields
from tokenmill.server.served_model import ServedModel
from tokenmill.server.service import Call
from tokenmill.workers import run_in_worker


@dataclass
class Usage:
    """Counts a request's tokens. Each prompt counts once, however many choices it has."""

    prompt_tokens: int
    cached_tokens: int = 0
    completion_tokens: int = 0


class Generation:
    """Yields updates whose indexes run through all the prompts' choices. The work is aborted when the call ends."""

    def __init__(self, call: Call, model: ServedModel, prepared: Sequence[Prepared], fields: CommonFields) -> None:
        self.prepared = prepared
        self.n = prepared[0].request.params.n
        self.usage = Usage(sum(len(prompt.request.prompt_token_ids) for prompt in prepared))
        self.model_name = fields.model or model.names[0]  # as the answer gives it
        self.tokenizer = model.loaded.tokenizer
        self._call = call
        self._hides_reasoning = isinstance(fields, ReasoningFields) and fields.hides_reasoning
        self._metrics_label = model.names[0]
        self._prompt_index = {prompt.request.id: index for index, prompt in enumerate(prepared)}
        self._last_token_time: dict[int, float] = {}
        self._logged_output = ""
        self._first_choice: list[int] = []
        # Even a whole answer is built from a stream, so that the times between its tokens are known.
        backlog = call.service.settings.max_backlog if fields.stream else None
        self._updates = call.enter_context(AsyncSubmission(model.loaded.engine, prepared, backlog))
        call.describe_work = self._describe

    @classmethod
    async def start(
        cls, call: Call, model: ServedModel, prepare: Callable[[], Iterable[Prepared]], fields: CommonFields
    ) -> Self:
        """Runs `prepare`, which renders and tokenizes the prompts, off the event loop, and submits them."""
        if fields.priority and not call.service.settings.enable_priority:
            raise InvalidInputError("priority", "needs a server with --scheduling-policy priority", "leave it out")
        adapter = model.find_adapter(fields.model, fields.lora_adapter)

        def prepare_all() -> list[Prepared]:
            salt = call.prefix_salt(fields.cache_salt)
            changes = {"streamed": True, "priority": fields.priority, "adapter": adapter, "cache_salt": salt}
            with renaming(fields.sent_names):
                return [prompt.with_request_fields(**changes) for prompt in prepare()]

        return cls(call, model, await run_in_worker(prepare_all), fields)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ChoiceUpdate:
        update = await anext(self._updates)
        update.index += self._prompt_index[update.request_id] * self.n
        self._count(update)
        if self._hides_reasoning:
            update.events = [event for event in update.events if not isinstance(event, Reasoning)]
        return update

    async def whole_choices(self) -> Iterator[Delta]:
        """Returns a delta for each choice, in order. Each is joined as it is taken, so off the event loop."""
        updates: list[list[ChoiceUpdate]] = [[] for _ in range(len(self.prepared) * self.n)]
        async for update in self:
            updates[update.index].append(update)
        return map(whole_choice, updates)

    def verbose_fields(self) -> dict[str, object]:
        """Returns the `__verbose` field, if it is on: the first prompt and its first answer, as the model saw them."""
        if not self._call.service.settings.verbose_response:
            return {}
        return {"__verbose": {"prompt": self.prepared[0].text, "content": self.tokenizer.decode(self._first_choice)}}

    def _count(self, update: ChoiceUpdate) -> None:
        metrics, name, now = self._call.service.metrics, self._metrics_label, time.monotonic()
        if (last := self._last_token_time.get(update.index)) is not None:
            if update.token_ids:
                metrics.between_tokens.labels(name).observe(now - last)
        else:
            metrics.first_token.labels(name).observe(now - self._call.started)
            if update.index % self.n == 0:
                self.usage.cached_tokens += update.num_cached_tokens
                metrics.prompt_tokens.labels(name).inc(update.num_prompt_tokens)
                metrics.cache_queries.labels(name).inc(update.num_prompt_tokens)
                metrics.cache_hits.labels(name).inc(update.num_cached_tokens)
        self._last_token_time[update.index] = now
        self.usage.completion_tokens += len(update.token_ids)
        metrics.generation_tokens.labels(name).inc(len(update.token_ids))
        if finish := update.finish:
            metrics.finished.labels(name, finish.reason).inc()
            metrics.whole_answer.labels(name).observe(now - self._call.started)
        if update.index == 0:
            self._first_choice += update.token_ids
        if update.index == 0 and len(self._logged_output) < self._call.service.settings.max_log_len:
            self._logged_output += "".join(event.text for event in update.events if isinstance(event, Text))

    def _describe(self) -> str:
        settings, usage = self._call.service.settings, self.usage
        text, request = self.prepared[0].text, self.prepared[0].request
        line = f" id={self._call.id} model={self._metrics_label} prompt_tokens={usage.prompt_tokens}"
        line += f" cached_tokens={usage.cached_tokens} completion_tokens={usage.completion_tokens}"
        if settings.log_prompts:
            line += f" prompt={(text or request.prompt_token_ids)[: settings.max_log_len]!r}"
        if settings.log_outputs:
            line += f" output={self._logged_output[: settings.max_log_len]!r}"
        return line
