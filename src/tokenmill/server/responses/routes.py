"""Handles POST /v1/responses, and GET and DELETE /v1/responses/ID."""

import time
from functools import partial

from starlette.responses import Response

from tokenmill.api.inputs import Chat, Downloads, Prepared
from tokenmill.errors import InvalidInputError, renaming
from tokenmill.server.generation import Generation
from tokenmill.server.json_cursor import JsonCursor
from tokenmill.server.json_encoding import Json, encode_json
from tokenmill.server.reply import Dialect, Events, EventSource
from tokenmill.server.response_format import format_names, read_response_format
from tokenmill.server.responses.fields import ResponseFields
from tokenmill.server.responses.history import History, input_items
from tokenmill.server.responses.store import StoredResponse
from tokenmill.server.responses.tools import ResponseTools
from tokenmill.server.responses.writer import ResponseWriter
from tokenmill.server.served_model import ServedModel
from tokenmill.server.service import Call
from tokenmill.server.turns.blocks import AnswerBlocks
from tokenmill.server.verbosity import with_verbosity
from tokenmill.workers import run_in_worker

DIALECT = Dialect(names_events=True, ending=b"")

_FIELD_NAMES = {
    **format_names("text.format", "text.format.schema"),
    "reasoning_effort": "reasoning.effort",
    "messages": "input",
}
_LOGPROBS = "message.output_text.logprobs"
_ECHOED = (
    *("instructions", "previous_response_id", "store", "max_output_tokens", "tool_choice", "parallel_tool_calls"),
    *("presence_penalty", "frequency_penalty", "max_tool_calls", "metadata"),
    *("user", "safety_identifier", "prompt_cache_key"),
)
# The Open Responses specification requires these of a schema's format in a response.
_FORMAT_DEFAULTS = {"name": "response", "description": None, "schema": {"type": "object"}, "strict": False}


async def create_response(call: Call, fields: ResponseFields) -> Response | Events:
    """Answers a conversation, in the shapes of OpenAI's Responses API."""
    model, created = await call.use_model(fields.model), int(time.time())
    tools = await run_in_worker(ResponseTools, JsonCursor("tools", fields.tools))
    history = await run_in_worker(_read_history, call, model, fields, tools)
    with renaming(_FIELD_NAMES):
        downloads = await model.loaded.download_images(history.messages)
    prepare = partial(_prepare, model, fields, tools, history, downloads)
    generation = await Generation.start(call, model, prepare, fields)
    params = generation.prepared[0].request.params
    head = {
        "id": f"resp_{call.id}",
        "object": "response",
        "created_at": created,
        "model": generation.model_name,
        **{name: getattr(fields, name) for name in _ECHOED},
        "tools": tools.offered,
        "reasoning": {"effort": fields.reasoning.effort, "summary": None},
        "text": {"format": _echoed_format(fields.text.format), "verbosity": fields.text.verbosity},
        "temperature": 1.0 if params.temperature is None else params.temperature,
        "top_p": (params.top_p or 1.0) if fields.top_p is None else fields.top_p,
        "top_logprobs": 0,
        "service_tier": "default",
        "background": False,
        "truncation": "disabled",
    }
    answer = AnswerBlocks(generation)
    writer = ResponseWriter(answer, head, tools, packs_reasoning="reasoning.encrypted_content" in fields.include)

    async def stream() -> EventSource:
        async for event in writer.events():
            yield event
        response = writer.response()
        if fields.store:  # first, since a client may go on from it at once
            await run_in_worker(_encode_and_store, call, fields, response)
        yield writer.last_event(response)

    if fields.stream:
        return Events(stream(), writer.keep_alive, on_failure=writer.failure_events)
    await answer.finish()
    body = await run_in_worker(_encode_and_store, call, fields, writer.response())
    return Response(body, media_type="application/json")


async def get_response(call: Call) -> Response:
    """Returns a stored response. One that was made with a cache_salt needs the same one in the query."""
    if call.request.query_params.get("stream", "false") != "false":
        raise InvalidInputError("stream", "is not supported for a stored response", "leave it out")
    body = call.service.responses.body(_owner_in_query(call), call.request.path_params["id"])
    return Response(body, media_type="application/json")


async def delete_response(call: Call) -> Json:
    """Deletes a stored response."""
    response_id = call.request.path_params["id"]
    call.service.responses.delete(_owner_in_query(call), response_id)
    return {"id": response_id, "object": "response.deleted", "deleted": True}


def _owner_in_query(call: Call) -> bytes:
    return call.owner(call.request.query_params.get("cache_salt", ""))


def _read_history(call: Call, model: ServedModel, fields: ResponseFields, tools: ResponseTools) -> History:
    _check_numbers(input=fields.input, tools=tools.offered, tool_choice=fields.tool_choice)
    _check_numbers(text=fields.text.format, metadata=fields.metadata)
    if _LOGPROBS in fields.include:
        field, cause = f"include.{fields.include.index(_LOGPROBS)}", f"is {_LOGPROBS}, which is not supported here"
        raise InvalidInputError(field, cause, "use chat completions for logprobs")
    return History(call, fields, tools, reads_images=model.reads_images)


def _prepare(
    model: ServedModel, fields: ResponseFields, tools: ResponseTools, history: History, downloads: Downloads
) -> list[Prepared]:
    chat = Chat(
        with_verbosity(history.messages, fields.text.verbosity),
        {**model.template_variables, **fields.chat_template_kwargs},
        tools.definitions,
        tools.choice(JsonCursor("tool_choice", fields.tool_choice)),
        fields.parallel_tool_calls,
        history.effort,
        downloads=downloads,
    )
    max_tokens = model.max_tokens({"max_output_tokens": fields.max_output_tokens}, None, 0)
    structured = read_response_format("text.format", history.text_format)
    with renaming(tools.field_names | _FIELD_NAMES | fields.reasoning_names):
        params = fields.sampling_params(max_tokens=max_tokens, structured_outputs=structured)
        return [model.loaded.prepare_chat(fields.with_reasoning(chat), params)]


def _echoed_format(text_format: Json) -> Json:
    if text_format.get("type") == "json_schema":
        return _FORMAT_DEFAULTS | {key: value for key, value in text_format.items() if value is not None}
    return text_format or {"type": "text"}


def _check_numbers(**kept: object) -> None:
    """Refuses a number such as 1e999, which parses as infinity, in the fields that are written out again."""
    for name, value in kept.items():
        try:
            encode_json({name: value})
        except ValueError:
            raise InvalidInputError(name, "has a number that is too large for a float") from None


def _encode_and_store(call: Call, fields: ResponseFields, response: Json) -> bytes:
    body = encode_json(response)
    if fields.store:
        items, owner = encode_json({"items": input_items(fields)}), call.owner(fields.cache_salt)
        output = {item["id"]: encode_json(item) for item in response["output"]}
        stored = StoredResponse(response["id"], owner, fields.previous_response_id, body, items, output)
        call.service.responses.add(stored)
    return body
