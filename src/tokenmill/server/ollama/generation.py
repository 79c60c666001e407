"""Handles Ollama's /api/chat and /api/generate."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

from tokenmill import validation
from tokenmill.api.inputs import Chat, Prepared
from tokenmill.errors import InvalidInputError, renaming
from tokenmill.sampling_params import SamplingParams
from tokenmill.server.generation import Generation
from tokenmill.server.json_cursor import JsonCursor
from tokenmill.server.json_encoding import Encoded, Json
from tokenmill.server.ollama.fields import FIELD_NAMES, GenerateFields, OllamaChatFields, OllamaFields
from tokenmill.server.ollama.history import fit_messages, read_messages, with_images
from tokenmill.server.ollama.writer import LineWriter, line_of
from tokenmill.server.openai.tools import ChatTools
from tokenmill.server.reply import Events, EventSource
from tokenmill.server.served_model import ServedModel
from tokenmill.server.service import Call
from tokenmill.text.infill import infill_ending_ids, infill_prompt

logger = logging.getLogger(__name__)

_ANSWER_TOKENS = 1024  # a truncated chat leaves room for these, since the context does not slide


async def chat(call: Call, fields: OllamaChatFields) -> Json | Encoded | Events:
    """Answers a conversation, as Ollama does. One that is too long loses its oldest messages."""
    if fields.messages in (None, []):
        return await _load_or_unload(call, fields)

    def prepare(model: ServedModel, params: SamplingParams) -> Prepared:
        messages, tools = read_messages(fields.messages), ChatTools(fields.tools, None, None, None)
        base = replace(_chat(fields, model), tools=tools.definitions)

        def prepare_some(kept: Sequence[Json]) -> Prepared:
            return model.loaded.prepare_chat(replace(base, messages=kept), params)

        with renaming(tools.field_names):
            if not fields.truncate:
                return prepare_some(messages)
            return fit_messages(messages, _prompt_limit(fields, model, params), prepare_some)

    return await _answer(call, fields, prepare)


async def generate(call: Call, fields: GenerateFields) -> Json | Encoded | Events:
    """Answers one prompt, as Ollama does. It goes through the chat template unless it is raw or has a suffix."""
    if not (fields.prompt or fields.suffix or fields.images):
        return await _load_or_unload(call, fields)
    return await _answer(call, fields, lambda model, params: _prepare_prompt(fields, model, params))


def empty_lines(call: Call, fields: OllamaFields) -> list[Json]:
    """Returns a line with no text. Clients parse every line, so nothing else can keep a stream alive."""
    return [line_of(fields, call.model_name)]


async def _answer(
    call: Call, fields: OllamaFields, prepare: Callable[[ServedModel, SamplingParams], Prepared]
) -> Encoded | Events:
    model = await call.use_model(_required(fields.model), fields.keep_alive)

    def prepare_one() -> list[Prepared]:
        model.loaded.require_task("generate")
        with renaming(FIELD_NAMES):
            return [prepare(model, fields.sampling_params(model, call.service.settings))]

    writer = LineWriter(call, fields, await Generation.start(call, model, prepare_one, fields))
    if fields.stream:
        return Events(writer.lines(), lambda: empty_lines(call, fields), has_opening=False)
    return await writer.whole()


async def _load_or_unload(call: Call, fields: OllamaFields) -> Json | Events:
    models = call.service.models
    if fields.keep_alive != 0:
        await call.use_model(_required(fields.model), fields.keep_alive)
    elif not models.on_demand:
        raise InvalidInputError("keep_alive", "is 0, and this server keeps its models", "start it with --keep-alive")
    else:
        models.residents.unload((await models.resolve(_required(fields.model)))[1])
    last = line_of(fields, call.model_name) | {
        "done": True,
        "done_reason": "unload" if fields.keep_alive == 0 else "load",
    }

    async def lines() -> EventSource:
        yield last

    return Events(lines(), lambda: empty_lines(call, fields), has_opening=False) if fields.stream else last


def _required(name: str | None) -> str:
    if not name:
        raise InvalidInputError("model", "is required")
    return name


def _chat(fields: OllamaFields, model: ServedModel) -> Chat:
    effort, budget = fields.think if isinstance(fields.think, str) else None, 0 if fields.think is False else None
    return Chat([], fields.thinking_variables(model), reasoning_effort=effort, reasoning_budget=budget)


def _prompt_limit(fields: OllamaFields, model: ServedModel, params: SamplingParams) -> int:
    """Returns the length beyond which a prompt loses its oldest turns."""
    limits, asked = model.loaded.engine.limits, fields.options.num_ctx
    room = min(params.max_tokens or _ANSWER_TOKENS, _ANSWER_TOKENS, limits.max_model_len // 4)
    return min(asked or limits.max_model_len, limits.max_model_len - room, limits.max_prompt_tokens)


def _prepare_prompt(fields: GenerateFields, model: ServedModel, params: SamplingParams) -> Prepared:
    loaded = model.loaded
    if fields.raw or fields.suffix:
        for name in ("system", "context", "images", "think"):
            if getattr(fields, name):
                raise InvalidInputError(
                    name, f"cannot be used with {'raw' if fields.raw else 'suffix'}", "leave one out"
                )
        if not fields.suffix:
            return loaded.prepare_prompt(fields.prompt, params)
        prepared = loaded.prepare_prompt(infill_prompt(loaded.tokenizer, fields.prompt, fields.suffix), params)
        endings = prepared.request.eos_token_ids.union(infill_ending_ids(loaded.tokenizer))
        return prepared.with_request_fields(eos_token_ids=endings)
    system = [{"role": "system", "content": fields.system}] if fields.system else []
    question = {"role": "user", "content": with_images(fields.prompt, JsonCursor("images", fields.images))}
    chat = replace(_chat(fields, model), messages=[*system, question])
    earlier = validation.token_ids("context", fields.context or [], loaded.engine.limits.vocab_size)
    with renaming({"messages": "prompt"}):
        alone = loaded.prepare_chat(chat, params)
        room = max(_prompt_limit(fields, model, params) - len(alone.request.prompt_token_ids), 0)
        if fields.truncate and len(earlier) > room:
            logger.warning(
                "the prompt is too long, so the oldest %d tokens of its context are left out", len(earlier) - room
            )
            earlier = earlier[len(earlier) - room :]
        return loaded.prepare_chat(replace(chat, earlier_ids=earlier), params) if earlier else alone
