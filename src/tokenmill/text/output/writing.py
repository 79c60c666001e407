"""Writes tool calls as a model would, for prompts that must show them."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenmill.text.output.arguments import to_json
from tokenmill.text.output.formats import Literals, Tags, ToolFormat


def write_calls(form: ToolFormat, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
    def write(index: int, name: str, arguments: Mapping[str, Any]) -> str:
        label = f"{name}:{index}" if form.numbers_calls else name
        return form.head + label + form.neck + _arguments(form, arguments) + form.tail

    written = (form.between or "").join(write(index, *call) for index, call in enumerate(calls))
    return form.address.format(name=calls[0][0]) + form.opening + written + form.closing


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
            texts = {key: value if isinstance(value, str) else to_json(value) for key, value in arguments.items()}
            return "".join(
                tags.key_open + key + tags.value_open + text + tags.value_close for key, text in texts.items()
            )
        case Literals() as syntax:
            members = (key + syntax.assign + write_literal(syntax, value) for key, value in arguments.items())
            return syntax.open + syntax.comma.join(members) + syntax.close
    return to_json(arguments)
