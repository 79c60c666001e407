"""Writes tools, calls and results into the conversation itself, for a template that would leave them out."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from tokenmill.text.messages import INSTRUCTION_ROLES, Message, text_of
from tokenmill.text.output.formats import ToolFormat
from tokenmill.text.output.values import to_json
from tokenmill.text.output.writing import write_calls
from tokenmill.text.templates.repairs import result_as_user_turn, without_key

# Small models copy whichever tag they saw last, so the form of a call comes at the end, and results have no tag.
_INSTRUCTIONS = """You can call these functions:
<tools>{tools}</tools>

When no function is needed, or you already have its result, answer in plain words.
To call a function, reply in exactly this form, with nothing else:
{example}"""
# Without this line after its results, SmolLM2-1.7B mostly repeats a call whose result is plain text.
_AFTER_RESULTS = "\n\nIf you need no other function, tell me the answer in plain words."
_EXAMPLE = ("function_name", {"argument_name": "value"})


def with_tools(messages: Sequence[Message], tools: Sequence[Message], tool_format: ToolFormat) -> list[Message]:
    """Adds the tools, and how to call them, to the system prompt."""
    instructions = _INSTRUCTIONS.format(tools=to_json(tools), example=write_calls(tool_format, [_EXAMPLE]))
    return _with_instructions(messages, instructions)


def with_documents(messages: Sequence[Message], documents: object) -> list[Message]:
    return _with_instructions(messages, f"Answer with the help of these documents:\n{to_json(documents)}")


def _with_instructions(messages: Sequence[Message], instructions: str) -> list[Message]:
    first, *rest = messages
    if first["role"] not in INSTRUCTION_ROLES:
        return [{"role": "system", "content": instructions}, *messages]
    return [{**first, "content": f"{text_of(first)}\n\n{instructions}"}, *rest]


def with_calls_as_text(messages: Sequence[Message], tool_format: ToolFormat, *, keeps_results: bool) -> list[Message]:
    """Writes each call into its turn's content, in the model's tool format.

    Without `keeps_results`, results become a user turn and join one that follows, so that roles still alternate.
    """
    turns: list[Message] = []
    follows_result = False
    for message, following in zip_longest(messages, messages[1:]):
        text, is_result = text_of(message), message["role"] == "tool" and not keeps_results
        if is_result:
            message = result_as_user_turn(message)
            if following is None or following["role"] not in ("tool", "user"):
                message = {**message, "content": message["content"] + _AFTER_RESULTS}
        elif "tool_calls" in message:
            calls = [_name_and_arguments(call["function"]) for call in message["tool_calls"]]
            content = f"{text}\n{write_calls(tool_format, calls)}".lstrip("\n")
            message = {**without_key(message, "tool_calls"), "content": content}
        if follows_result and message["role"] == "user":
            turns[-1] = {"role": "user", "content": f"{turns[-1]['content']}\n{text_of(message)}"}
        else:
            turns.append(message)
        follows_result = is_result
    return turns


def _name_and_arguments(function: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    arguments = function["arguments"]
    return function["name"], arguments if isinstance(arguments, dict) else {"arguments": arguments}
