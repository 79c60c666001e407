"""Writes tool calls as a model would, for prompts that must show them."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenmill.text.output.formats import ID, NAME, Literals, Tags, ToolFormat
from tokenmill.text.output.values import kind_of, to_json


def write_calls(form: ToolFormat, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
    written = []
    for index, (name, arguments) in enumerate(calls):
        before = (form.between or "") if index else form.address + form.opening
        label = f"{name}:{index}" if form.numbers_calls else name
        framing = (before + form.head).replace(NAME, name).replace(ID, str(index))
        written.append(framing + label + form.neck.replace(ID, str(index)) + _arguments(form, arguments) + form.tail)
    return "".join(written) + form.closing


def write_literal(syntax: Literals, value: object) -> str:
    if not (quote := syntax.raw_quote):
        return to_json(value)
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{write_literal(syntax, item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(write_literal(syntax, item) for item in value) + "]"
    return quote + value + quote if isinstance(value, str) else to_json(value)


def _arguments(form: ToolFormat, arguments: Mapping[str, Any]) -> str:
    match form.arguments:
        case Tags() as tags:
            return "".join(_tagged(tags, key, value) for key, value in arguments.items())
        case Literals() as syntax:
            members = (key + syntax.assign + write_literal(syntax, value) for key, value in arguments.items())
            return syntax.open + syntax.comma.join(members) + syntax.close
    return to_json(arguments)


def _tagged(tags: Tags, key: str, value: object) -> str:
    text = value if isinstance(value, str) else to_json(value)
    return tags.key_open + key + tags.opening_for(kind_of(to_json(value))) + text + tags.value_close
