"""Holds what the routes that pool have in common: the fields for truncation, and running a batch."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Literal, NamedTuple, TypeVar

from pydantic import Field

from tokenmill import validation
from tokenmill.api.pooling import PoolingBatch
from tokenmill.api.submission import AsyncSubmission
from tokenmill.errors import InvalidInputError, renaming
from tokenmill.server.body import Fields
from tokenmill.server.openai.fields import ModelName
from tokenmill.server.served_model import ServedModel
from tokenmill.server.service import Call
from tokenmill.text.pooling.truncation import Truncation
from tokenmill.workers import run_in_worker

T = TypeVar("T")


class PoolingFields(Fields):
    ignored = {"user", "request_id", "cache_salt", "keep_alive"}  # nothing is cached that a salt could keep apart

    model: ModelName = None
    truncate: bool | None = Field(None, description="Cut an input that is too long, and do not refuse it.")
    truncate_prompt_tokens: int | None = Field(None, description="Cut each input to this many tokens. -1 is the limit.")
    truncation_side: Literal["left", "right"] = Field("right", description="The end that is cut off.")
    use_activation: bool | None = Field(None, description="Normalize, or apply the sigmoid. The model's files decide.")
    priority: int = Field(0, description="With --scheduling-policy priority, lower numbers start first.")

    def truncation(self, model: ServedModel) -> Truncation:
        rule = model.loaded.pooling.truncation(model.truncates if self.truncate is None else self.truncate)
        if (count := self.truncate_prompt_tokens) is not None:
            if count != -1:
                rule = replace(rule, max_tokens=validation.integer("truncate_prompt_tokens", count, 1, rule.max_tokens))
            rule = replace(rule, is_on=True)
        return replace(rule, keeps_end=self.truncation_side == "left")


class Pooled(NamedTuple):
    """Holds what every answer says beside its results."""

    model_name: str
    usage: dict[str, int]


async def run_batch(
    call: Call, fields: PoolingFields, task: str, prepare: Callable[[ServedModel], PoolingBatch[T]]
) -> tuple[list[T], Pooled]:
    """Runs `prepare`, which tokenizes the inputs, off the event loop, and returns a result for each."""
    model = call.model or await call.use_model(fields.model)
    settings, metrics = call.service.settings, call.service.metrics
    model.loaded.require_task(task)
    call.check_priority(fields.priority)
    with renaming(fields.sent_names):
        batch = await run_in_worker(prepare, model)
    call.reserve(min(len(batch.prepared), settings.max_pending_seqs))
    label, num_tokens = model.names[0], batch.num_tokens
    line = f" id={call.id} model={label} inputs={len(batch.parts)} prompt_tokens={num_tokens}"
    call.describe_work = lambda: line
    updates = []
    if batch.prepared:
        async for update in call.enter_context(AsyncSubmission(model.loaded.engine, batch.prepared)):
            updates.append(update)
            call.keep_places(min(len(batch.prepared) - len(updates), settings.max_pending_seqs))
            metrics.prompt_tokens.labels(label).inc(update.num_prompt_tokens)
    metrics.finished.labels(label, "stop").inc(len(batch.parts))
    metrics.whole_answer.labels(label).observe(time.monotonic() - call.started)
    results = await run_in_worker(batch.results, updates)
    return results, Pooled(fields.model or label, {"prompt_tokens": num_tokens, "total_tokens": num_tokens})


def require_count(field: str, count: int, limit: int) -> None:
    if count > limit:
        raise InvalidInputError(field, f"has {count} items, and the limit is {limit}", "split the request")
