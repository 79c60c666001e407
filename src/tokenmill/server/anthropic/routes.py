"""POST /v1/messages and /v1/messages/count_tokens"""

import asyncio
from collections.abc import Iterator

from tokenmill.api.inputs import Prepared
from tokenmill.errors import renaming
from tokenmill.server.anthropic.fields import CountFields, MessageFields
from tokenmill.server.anthropic.request import read_chat
from tokenmill.server.anthropic.writer import MessageWriter
from tokenmill.server.errors import HttpError
from tokenmill.server.generation import Generation
from tokenmill.server.reply import Dialect, Events, Json
from tokenmill.server.response_format import read_response_format
from tokenmill.server.service import Call

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_ERROR_SCHEMA = {
    "title": "MessagesError",
    "type": "object",
    "required": ["type", "error"],
    "properties": {
        "type": {"const": "error"},
        "error": {"type": "object", "properties": {"type": {"type": "string"}, "message": {"type": "string"}}},
    },
}


def _error_body(error: HttpError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    message = error.message
    # There is no code, so agents know by these words that they should shorten their history, and by how much.
    if error.token_counts:
        num_tokens, limit = error.token_counts
        message = f"prompt is too long: {num_tokens} tokens > {limit} maximum ({message})"
    elif error.code == "context_length_exceeded":
        message = f"prompt is too long: {message}"
    return {"type": "error", "error": {"type": kind, "message": message}}


DIALECT = Dialect(_error_body, _ERROR_SCHEMA, names_events=True, ending=b"")


async def create_message(call: Call, fields: MessageFields) -> Json | Events:
    """Answer a conversation, in the shapes of Anthropic's Messages API. Its errors have that API's shape too."""
    model = call.use_model(fields.model)

    def prepare() -> Iterator[Prepared]:
        chat, field_names = read_chat(fields, model)
        max_tokens = model.max_tokens({"max_tokens": fields.max_tokens}, None, 0)
        structured = read_response_format("output_config.format", fields.output_config.format)
        with renaming(field_names):
            stop = fields.stop_sequences
            params = fields.sampling_params(max_tokens=max_tokens, stop=stop, structured_outputs=structured)
            yield model.loaded.prepare_chat(chat, params)

    generation = await Generation.start(call, model, prepare, fields)
    writer = MessageWriter(generation, fields, f"msg_{call.id}", fields.model or model.names[0])
    return Events(writer.events(), writer.keep_alive) if fields.stream else await writer.message()


async def count_tokens(call: Call, fields: CountFields) -> Json:
    """The length of the prompt that /v1/messages would make, even if it is beyond the context."""
    model = call.use_model(fields.model)

    def count() -> int:
        chat, field_names = read_chat(fields, model)
        with renaming(field_names):
            turn = model.loaded.chat_format.turn(chat, add_special_tokens=False, max_tokens=model.max_tokenized)
        return len(turn.prompt_token_ids)

    return {"input_tokens": await asyncio.to_thread(count)}
