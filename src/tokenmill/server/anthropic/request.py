"""From a request's fields to a chat."""

from tokenmill.api.inputs import Chat
from tokenmill.errors import InvalidInputError
from tokenmill.server.anthropic.fields import CountFields, ToolChoice
from tokenmill.server.anthropic.history import History
from tokenmill.server.anthropic.tools import MessageTools
from tokenmill.server.functions import named_choice
from tokenmill.server.json_cursor import JsonCursor
from tokenmill.server.reply import Json
from tokenmill.server.response_format import format_names
from tokenmill.server.served_model import ServedModel

_FIELD_NAMES = {
    **format_names("output_config.format", "output_config.format.schema"),
    "continue_final_message": "messages[-1]",
    "reasoning_effort": "output_config.effort",
    "stop": "stop_sequences",
}


def read_chat(fields: CountFields, model: ServedModel) -> tuple[Chat, dict[str, str]]:
    """Returns the chat, and the names that its fields have in the request."""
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
