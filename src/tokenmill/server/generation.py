"""Runs one HTTP request's prompts on the engine, whatever its dialect, and counts its tokens."""

import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from tokenmill.api.inputs import Prepared
from tokenmill.api.outputs import Delta, extend_update, whole_choice
from tokenmill.api.submission import AsyncSubmission
from tokenmill.engine.events import ChoiceUpdate, Reasoning, Text
from tokenmill.engine.request import Request
from tokenmill.errors import renaming
from tokenmill.server.answer_memory import UPDATE_BYTES, AnswerMemory
from tokenmill.server.openai.fields import CompletionFields, GenerationFields, SubmissionFields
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


class _Arrivals:
    """Counts updates as they come from the engine, whether or not the client is reading."""

    def __init__(self, call: Call, memory: AnswerMemory, requests: Sequence[Request]) -> None:
        self._call = call
        self._memory = memory
        self._params = requests[0].params
        self._num_unfinished = len(requests) * self._params.n

    def count(self, update: ChoiceUpdate) -> None:
        if self._call.outbox:
            self._call.outbox.count_tokens(len(update.token_ids))
        self._memory.add(UPDATE_BYTES + self._memory.size_of_tokens(update))
        if update.finish:
            self._num_unfinished -= 1
            n, best_of = self._params.n, self._params.best_of
            self._call.keep_places(self._num_unfinished * max(n, best_of) // n)


class Generation:
    """Yields updates whose indexes run through all the prompts' choices. The work is aborted when the call ends."""

    def __init__(self, call: Call, model: ServedModel, prepared: Sequence[Prepared], fields: SubmissionFields) -> None:
        self.prepared = prepared
        self.n = prepared[0].request.params.n
        self.usage = Usage(sum(len(prompt.request.prompt_token_ids) for prompt in prepared))
        self.model_name = fields.model or model.names[0]  # as the answer gives it
        self.tokenizer = model.loaded.tokenizer
        self._call = call
        self._hides_reasoning = isinstance(fields, ReasoningFields) and fields.hides_reasoning
        self._metrics_label = label = model.names[0]
        self._between_tokens = call.service.metrics.between_tokens.labels(label)
        self._generation_tokens = call.service.metrics.generation_tokens.labels(label)
        self._prompt_index = {prompt.request.id: index for index, prompt in enumerate(prepared)}
        self._last_token_time: dict[int, float] = {}
        self._logged_output = ""
        self._first_choice: list[int] = []
        engine, requests = model.loaded.engine, [prompt.request for prompt in prepared]
        self.memory = AnswerMemory(call, requests)
        if not fields.stream:
            echoes = isinstance(fields, CompletionFields) and fields.echo
            self.memory.expect_whole_answer(engine.limits.max_model_len, echoes=echoes)
        # Even a whole answer is built from a stream, so that the times between its tokens are known.
        arrivals = _Arrivals(call, self.memory, requests)
        self._updates = call.enter_context(AsyncSubmission(engine, prepared, arrivals.count))
        call.describe_work = self._describe

    @classmethod
    async def start(
        cls, call: Call, model: ServedModel, prepare: Callable[[], Iterable[Prepared]], fields: SubmissionFields
    ) -> Self:
        """Runs `prepare`, which renders and tokenizes the prompts, off the event loop, and submits them."""
        call.check_priority(fields.priority)
        adapter = model.find_adapter(call.model_name, fields.lora_adapter)

        def prepare_all() -> list[Prepared]:
            changes = call.cache_fields(fields.cache_salt) | {
                "streamed": True,
                "priority": fields.priority,
                "adapter": adapter,
                "reports_progress": isinstance(fields, GenerationFields) and fields.stream and fields.return_progress,
            }
            with renaming(fields.sent_names):
                return [prompt.with_request_fields(**changes) for prompt in prepare()]

        return cls(call, model, await run_in_worker(prepare_all), fields)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ChoiceUpdate:
        """Returns the next update. Its tokens count in `memory` until the caller removes them."""
        await self._call.pace()
        update = await anext(self._updates)
        self.memory.remove(UPDATE_BYTES)
        update.index += self._prompt_index[update.request_id] * self.n
        if update.num_read_tokens is None:
            self._count(update)
        if self._hides_reasoning:
            update.events = [event for event in update.events if not isinstance(event, Reasoning)]
        return update

    async def whole_choices(self) -> AsyncIterator[Delta]:
        """Yields a delta for each choice as it ends."""
        choices: dict[int, ChoiceUpdate] = {}
        async for update in self:
            joined = choices.setdefault(update.index, update)
            if joined is not update:
                extend_update(joined, update)
            if update.finish:
                yield whole_choice([choices.pop(update.index)])
                self.memory.remove(self.memory.size_of_tokens(joined))

    def verbose_fields(self) -> dict[str, object]:
        """Returns the `__verbose` field, if it is on: the first prompt and its first answer, as the model saw them."""
        if not self._call.service.settings.verbose_response:
            return {}
        return {"__verbose": {"prompt": self.prepared[0].text, "content": self.tokenizer.decode(self._first_choice)}}

    def _count(self, update: ChoiceUpdate) -> None:
        metrics, name, now = self._call.service.metrics, self._metrics_label, time.monotonic()
        if (last := self._last_token_time.get(update.index)) is not None:
            if update.token_ids:
                self._between_tokens.observe(now - last)
        else:
            metrics.first_token.labels(name).observe(now - self._call.started)
            if update.index % self.n == 0:
                self.usage.cached_tokens += update.num_cached_tokens
                metrics.prompt_tokens.labels(name).inc(update.num_prompt_tokens)
                metrics.cache_queries.labels(name).inc(update.num_prompt_tokens)
                metrics.cache_hits.labels(name).inc(update.num_cached_tokens)
        self._last_token_time[update.index] = now
        self.usage.completion_tokens += len(update.token_ids)
        self._generation_tokens.inc(len(update.token_ids))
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
