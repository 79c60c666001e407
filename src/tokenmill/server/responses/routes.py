"""POST /v1/responses, and GET and DELETE /v1/responses/ID"""

import asyncio
import time
from collections.abc import Iterator

from starlette.responses import Response

from tokenmill.api.calls import Chat, Prepared
from tokenmill.errors import InvalidInputError
from tokenmill.server.errors import renaming
from tokenmill.server.generation import Generation
from tokenmill.server.openai.fields import structured_outputs
from tokenmill.server.reply import Dialect, Events, Json, encode_json
from tokenmill.server.responses.fields import ResponseFields
from tokenmill.server.responses.history import input_items, read_history
from tokenmill.server.responses.store import Stored
from tokenmill.server.responses.tools import Toolbox
from tokenmill.server.responses.writer import ResponseWriter
from tokenmill.server.served_model import ServedModel
from tokenmill.server.service import Call
from tokenmill.server.turns.blocks import BlockedAnswer
from tokenmill.server.turns.given import Given

DIALECT = Dialect(names_events=True, ending=b"")

_FIELD_NAMES = {
    "structured_outputs.json": "text.format.schema",
    "structured_outputs": "text.format",
    "reasoning_effort": "reasoning.effort",
    "messages": "input",
}
_ECHOED = ("instructions", "previous_response_id", "store", "max_output_tokens", "tool_choice", "parallel_tool_calls")


async def create_response(call: Call, fields: ResponseFields) -> Response | Events:
    """Answer a conversation, in the shapes of OpenAI's Responses API."""
    model, created = call.use_model(fields.model), int(time.time())
    toolbox = await asyncio.to_thread(Toolbox, Given("tools", fields.tools))
    generation = await Generation.start(call, model, lambda: _prepare(call, model, fields, toolbox), fields)
    params = generation.prepared[0].request.params
    head = {
        "id": f"resp_{call.id}",
        "object": "response",
        "created_at": created,
        "model": fields.model or model.names[0],
        **{name: getattr(fields, name) for name in _ECHOED},
        "tools": toolbox.offered,
        "reasoning": {"effort": fields.reasoning.effort, "summary": None},
        "text": {"format": fields.text.format},
        "temperature": 1.0 if params.temperature is None else params.temperature,
        "top_p": params.top_p or 1.0,
        "metadata": fields.metadata,
        "background": False,
        "truncation": "disabled",
    }
    answer = BlockedAnswer(generation)
    writer = ResponseWriter(answer, head, toolbox, packs_reasoning="reasoning.encrypted_content" in fields.include)

    async def stream() -> Events:
        async for event in writer.events():
            yield event
        response = writer.response()
        if fields.store:  # first, since a client may go on from it at once
            await asyncio.to_thread(_encode_and_store, call, fields, response)
        yield writer.last_event(response)

    if fields.stream:
        call.failure_events = writer.failure_events
        return stream()
    await answer.finish()
    body = await asyncio.to_thread(_encode_and_store, call, fields, writer.response())
    return Response(body, media_type="application/json")


async def get_response(call: Call) -> Response:
    """A stored response."""
    if call.request.query_params.get("stream", "false") != "false":
        raise InvalidInputError("stream", "is not supported for a stored response; leave it out")
    return Response(call.service.responses.body(call.request.path_params["id"]), media_type="application/json")


async def delete_response(call: Call) -> Json:
    """Forget a stored response."""
    call.service.responses.delete(response_id := call.request.path_params["id"])
    return {"id": response_id, "object": "response.deleted", "deleted": True}


def _prepare(call: Call, model: ServedModel, fields: ResponseFields, toolbox: Toolbox) -> Iterator[Prepared]:
    _check_numbers(input=fields.input, tools=toolbox.offered, tool_choice=fields.tool_choice, text=fields.text.format)
    chat = Chat(
        read_history(fields, call.service.responses, call.service.settings.max_request_bytes),
        {**model.template_variables, **fields.chat_template_kwargs},
        toolbox.definitions,
        toolbox.choice(Given("tool_choice", fields.tool_choice)),
        fields.parallel_tool_calls,
        fields.reasoning.effort,
    )
    max_tokens = model.max_tokens({"max_output_tokens": fields.max_output_tokens}, None, 0)
    structured = structured_outputs("text.format", fields.text.format)
    with renaming(toolbox.field_names | _FIELD_NAMES):
        yield model.loaded.prepare_chat(
            chat, fields.sampling_params(max_tokens=max_tokens, structured_outputs=structured)
        )


def _check_numbers(**kept: object) -> None:
    """These fields are written out again, and a number such as 1e999 has become infinity."""
    for name, value in kept.items():
        try:
            encode_json({name: value})
        except ValueError:
            raise InvalidInputError(name, "has a number that is too large for a float") from None


def _encode_and_store(call: Call, fields: ResponseFields, response: Json) -> bytes:
    body = encode_json(response)
    if fields.store:
        given = encode_json({"items": input_items(fields)})
        output = {item["id"]: encode_json(item) for item in response["output"]}
        call.service.responses.add(Stored(response["id"], fields.previous_response_id, body, given, output))
    return body
