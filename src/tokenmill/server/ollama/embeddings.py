"""Handles Ollama's /api/embed, and its older /api/embeddings."""

import time
from dataclasses import replace

from pydantic import Field, SkipValidation

from tokenmill import validation
from tokenmill.api.pooling import PoolingBatch, name_each
from tokenmill.checkpoint.tensors import Floats
from tokenmill.request_memory import hold
from tokenmill.server.json_encoding import Encoded, Json, encode_in_pieces
from tokenmill.server.ollama.fields import KeepAlive, OllamaOptions
from tokenmill.server.ollama.writer import nanoseconds
from tokenmill.server.pooling.common import Pooled, PoolingFields, require_count, run_batch
from tokenmill.server.pooling.embeddings import JSON_BYTES, MAX_INPUTS, as_floats
from tokenmill.server.served_model import ServedModel
from tokenmill.server.service import Call
from tokenmill.workers import run_in_worker


class _OllamaPoolingFields(PoolingFields):
    truncate: bool | None = Field(True, description="Cut an input that is too long, and do not refuse it.")
    dimensions: int = Field(0, ge=0, description="Keep only the first numbers, before normalizing.")
    options: OllamaOptions = Field(OllamaOptions(), description="Only num_ctx applies, as the longest input.")
    keep_alive: KeepAlive = None


class EmbedFields(_OllamaPoolingFields):
    input: SkipValidation[str | list[str]] = Field("", examples=["Hello"], description="A text, or a list.")


class PromptFields(_OllamaPoolingFields):
    prompt: str = ""


async def embed(call: Call, fields: EmbedFields) -> Encoded:
    """Returns an embedding of unit length for each input, as Ollama does."""
    texts = fields.input
    if not isinstance(texts, str):
        require_count("input", len(validation.list_of("input", texts, str, "text or a list of texts")), MAX_INPUTS)
    vectors, (name, usage) = await _embed(call, fields, name_each("input", texts or []), normalizes=True)
    answer = {
        "model": name,
        "embeddings": map(as_floats, vectors),
        "total_duration": nanoseconds(time.monotonic() - call.started),
        "load_duration": nanoseconds(call.load_seconds),
        "prompt_eval_count": usage["prompt_tokens"],
    }
    return await run_in_worker(lambda: Encoded(encode_in_pieces(answer)))


async def embed_prompt(call: Call, fields: PromptFields) -> Json:
    """Returns the embedding of one prompt, which is not normalized. This is Ollama's older route."""
    vectors, _ = await _embed(call, fields, name_each("prompt", fields.prompt or []), normalizes=False)
    return {"embedding": vectors[0].tolist() if vectors else []}


async def _embed(
    call: Call, fields: _OllamaPoolingFields, inputs: dict[str, object], *, normalizes: bool
) -> tuple[list[Floats], Pooled]:
    def prepare(model: ServedModel) -> PoolingBatch[Floats]:
        rule = fields.truncation(model)
        rule = replace(rule, max_tokens=min(fields.options.num_ctx or rule.max_tokens, rule.max_tokens))
        hold("input", len(inputs) * model.loaded.engine.limits.dimensions * JSON_BYTES["float"])
        return model.loaded.pooling.embeddings(
            inputs,
            rule,
            dimensions=fields.dimensions or None,
            normalizes=normalizes if fields.use_activation is None else fields.use_activation,
            priority=fields.priority,
        )

    await call.use_model(fields.model, fields.keep_alive)
    return await run_batch(call, fields, "embed", prepare)
