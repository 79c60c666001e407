"""Writes tool calls as a model would, for prompts that must show them."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenmill.text.output.formats import ID, NAME, Literals, Tags, ToolFormat
from tokenmill.text.output.values import json_type_of, to_json


def write_calls(tool_format: ToolFormat, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
    written = []
    for index, (name, arguments) in enumerate(calls):
        before = (tool_format.between or "") if index else tool_format.address + tool_format.opening
        label = f"{name}:{index}" if tool_format.numbers_calls else name
        framing = (before + tool_format.head).replace(NAME, name).replace(ID, str(index))
        neck = tool_format.neck.replace(ID, str(index))
        written += [framing, label, neck, _arguments(tool_format, arguments), tool_format.tail]
    return "".join(written) + tool_format.closing


def _literal(syntax: Literals, value: object) -> str:
    if not (quote := syntax.raw_quote):
        return to_json(value)
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_literal(syntax, item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_literal(syntax, item) for item in value) + "]"
    return quote + value + quote if isinstance(value, str) else to_json(value)


def _arguments(tool_format: ToolFormat, arguments: Mapping[str, Any]) -> str:
    match tool_format.arguments:
        case Tags() as tags:
            return "".join(_tagged(tags, key, value) for key, value in arguments.items())
        case Literals() as syntax:
            members = (key + syntax.assign + _literal(syntax, value) for key, value in arguments.items())
            return syntax.open + syntax.comma.join(members) + syntax.close
    return to_json(arguments)


def _tagged(tags: Tags, key: str, value: object) -> str:
    text = value if isinstance(value, str) else to_json(value)
    return tags.key_open + key + tags.opening_for(json_type_of(to_json(value))) + text + tags.value_close
