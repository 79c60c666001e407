"""From a request's fields to a chat."""

import json

from tokenmill.api.calls import Chat
from tokenmill.errors import InvalidInputError
from tokenmill.server.anthropic.fields import CountFields, ToolChoice
from tokenmill.server.anthropic.history import read_history
from tokenmill.server.reply import Json
from tokenmill.server.served_model import ServedModel
from tokenmill.server.turns.functions import Functions, named_choice, report_skipped
from tokenmill.server.turns.given import Given

_FIELD_NAMES = {
    "structured_outputs.json": "output_config.format.schema",
    "structured_outputs": "output_config.format",
    "continue_final_message": "messages[-1]",
    "stop": "stop_sequences",
}


def read_chat(fields: CountFields, model: ServedModel) -> tuple[Chat, dict[str, str]]:
    """With the names that its fields have in the request."""
    messages = read_history(Given("system", fields.system), Given("messages", fields.messages))
    variables = {**model.template_variables, **fields.chat_template_kwargs}
    if fields.messages[-1]["role"] == messages[-1]["role"] == "assistant":
        if "tool_calls" in messages[-1]:
            raise InvalidInputError("messages", "end with a tool_use; add a turn of the user's with its tool_result")
        if fields.output_config.format:
            raise InvalidInputError("output_config.format", "cannot be used with a last turn of the assistant's")
        variables["continue_final_message"] = True
    functions, choice = _functions(Given("tools", fields.tools)), fields.tool_choice
    chat = Chat(
        messages,
        variables,
        functions.definitions,
        _choice(choice),
        not choice.disable_parallel_tool_use,
        fields.output_config.effort,
        _budget(fields, model.loaded.engine.limits.max_model_len),
    )
    return chat, functions.field_names | _FIELD_NAMES


def _functions(tools: Given) -> Functions:
    functions = Functions()
    for tool in tools.entries():
        if (kind := tool["type"].text("custom")) != "custom":
            if kind == "function":
                tool["type"].refuse("custom or left out, with the name and input_schema beside it")
            report_skipped(kind)
            continue
        description = tool["description"].text("")
        if examples := tool["input_examples"].value:
            description = f"{description}\n\nExamples of input: {json.dumps(examples, ensure_ascii=False)}".lstrip()
        tool["input_schema"].object()
        functions.add(tool, tool["name"].text(), description, tool["input_schema"])
    return functions


def _choice(choice: ToolChoice) -> str | Json:
    if choice.type == "tool":
        return named_choice(Given("tool_choice.name", choice.name).text())
    return "required" if choice.type == "any" else choice.type


def _budget(fields: CountFields, context: int) -> int | None:
    if (thinking := fields.thinking) is None:
        return None
    if thinking.type == "disabled":
        return 0
    if thinking.budget_tokens is not None:
        return thinking.budget_tokens
    if thinking.type == "enabled":
        raise InvalidInputError("thinking.budget_tokens", "is required")
    # Any budget turns reasoning on, and this one is never reached.
    return None if fields.output_config.effort else context
