"""Handles POST /v1/messages and /v1/messages/count_tokens."""

from dataclasses import replace

from tokenmill.api.inputs import Chat, Prepared
from tokenmill.errors import InvalidInputError, renaming
from tokenmill.server.anthropic.fields import CountFields, MessageFields, ToolChoice
from tokenmill.server.anthropic.history import History
from tokenmill.server.anthropic.tools import MessageTools
from tokenmill.server.anthropic.writer import MessageWriter
from tokenmill.server.errors import HttpError
from tokenmill.server.functions import named_choice
from tokenmill.server.generation import Generation
from tokenmill.server.json_cursor import JsonCursor
from tokenmill.server.json_encoding import Json
from tokenmill.server.reply import Dialect, Events
from tokenmill.server.response_format import format_names, read_response_format
from tokenmill.server.served_model import ServedModel
from tokenmill.server.service import Call
from tokenmill.workers import run_in_worker

_FIELD_NAMES = {
    **format_names("output_config.format", "output_config.format.schema"),
    "continue_final_message": "messages[-1]",
    "reasoning_effort": "output_config.effort",
    "stop": "stop_sequences",
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_ERROR_OBJECT = {"type": "object", "properties": {"type": {"type": "string"}, "message": {"type": "string"}}}
_PROPERTIES = {"type": {"const": "error"}, "error": _ERROR_OBJECT}
_ERROR_SCHEMA = {"title": "MessagesError", "type": "object", "required": ["type", "error"], "properties": _PROPERTIES}


def _error_body(error: HttpError) -> Json:
    error_type = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    message = error.message
    # There is no code, so agents know by these words that they should shorten their history, and by how much.
    if error.token_counts:
        num_tokens, limit = error.token_counts
        message = f"prompt is too long: {num_tokens} tokens > {limit} maximum ({message})"
    elif error.code == "context_length_exceeded":
        message = f"prompt is too long: {message}"
    return {"type": "error", "error": {"type": error_type, "message": message}}


DIALECT = Dialect(_error_body, _ERROR_SCHEMA, names_events=True, ending=b"")


async def create_message(call: Call, fields: MessageFields) -> Json | Events:
    """Answers a conversation, in the shapes of Anthropic's Messages API. Its errors have that API's shape too."""
    model = await call.use_model(fields.model)
    chat, names = await _read_chat(fields, model)

    def prepare() -> list[Prepared]:
        with renaming(names):
            max_tokens = model.max_tokens({"max_tokens": fields.max_tokens}, None, 0)
            output = read_response_format("output_config.format", fields.output_config.format)
            overrides = {"max_tokens": max_tokens, "stop": fields.stop_sequences, "structured_outputs": output}
            return [model.loaded.prepare_chat(chat, fields.sampling_params(**overrides))]

    generation = await Generation.start(call, model, prepare, fields)
    writer = MessageWriter(generation, fields, f"msg_{call.id}")
    return Events(writer.events(), writer.keep_alive) if fields.stream else await writer.message()


async def count_tokens(call: Call, fields: CountFields) -> Json:
    """Returns the length of the prompt that /v1/messages would make, even if it is beyond the context."""
    model = await call.use_model(fields.model)
    chat, names = await _read_chat(fields, model)

    def count() -> int:
        with renaming(names):
            turn = model.loaded.chat_format.turn(chat, add_special_tokens=False, max_tokens=model.max_tokenized)
        return len(turn.prompt_token_ids)

    return {"input_tokens": await run_in_worker(count)}


async def _read_chat(fields: CountFields, model: ServedModel) -> tuple[Chat, dict[str, str]]:
    """Returns the request's chat with its images fetched, and the names that its fields have in this dialect."""
    chat, names = await run_in_worker(_translate_chat, fields, model)
    return replace(chat, downloads=await model.loaded.download_images(chat.messages)), names


def _translate_chat(fields: CountFields, model: ServedModel) -> tuple[Chat, dict[str, str]]:
    tools, choice = MessageTools(JsonCursor("tools", fields.tools)), fields.tool_choice
    system, turns = JsonCursor("system", fields.system), JsonCursor("messages", fields.messages)
    history = History(system, turns, tools, reads_images=model.reads_images)
    messages, variables = history.messages, {**model.template_variables, **fields.chat_template_kwargs}
    if fields.messages[-1]["role"] == messages[-1]["role"] == "assistant":
        if "tool_calls" in messages[-1]:
            raise InvalidInputError("messages", "end with a tool_use", "add a turn of the user's with its tool_result")
        if fields.output_config.format:
            raise InvalidInputError("output_config.format", "cannot be used with a last turn of the assistant's")
        variables["continue_final_message"] = True
    effort = history.effort or fields.output_config.effort
    chat = Chat(messages, variables, tools.definitions, _choice(choice), not choice.disable_parallel_tool_use, effort)
    return fields.with_reasoning(chat), tools.field_names | _FIELD_NAMES | fields.reasoning_names


def _choice(choice: ToolChoice) -> str | Json:
    if choice.type == "tool":
        return named_choice(JsonCursor("tool_choice.name", choice.name).text())
    return "required" if choice.type == "any" else choice.type
