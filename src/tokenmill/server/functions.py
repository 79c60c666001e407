"""Converts a request's tools to the function tools that chat templates take."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from tokenmill.errors import InvalidInputError
from tokenmill.notices import warn_once
from tokenmill.server.json_cursor import JsonCursor
from tokenmill.server.json_encoding import Json, encode_json
from tokenmill.text.tools import MAX_TOOLS


class _Entry(NamedTuple):
    definition: Json
    tool_field: str
    schema_field: str


class FunctionTools:
    """Holds the functions that a model is offered. A history may add to those of `tools`, and withdraw some."""

    def __init__(self) -> None:
        self.withdrawn: set[str] = set()
        self._entries: dict[str, _Entry] = {}

    @property
    def definitions(self) -> list[Json]:
        return [entry.definition for entry in self._offered()]

    @property
    def field_names(self) -> dict[str, str]:
        """Maps each function's path in errors to its path in the request, since skipping and nesting move it."""
        names = {}
        for index, entry in enumerate(self._offered()):
            names[f"tools[{index}].function.parameters"] = entry.schema_field
            names[f"tools[{index}].function"] = names[f"tools[{index}]"] = entry.tool_field
        return names

    def add(self, tool: JsonCursor, name: str, description: str, schema: JsonCursor, *, replaces: bool = False) -> None:
        if name in self._entries and not replaces:
            raise InvalidInputError(tool["name"].field, f"repeats {name[:128]!r}", "give each tool its own")
        definition = function_tool(name, description, schema)
        if tool["strict"].flag():
            definition["function"]["strict"] = True
        self._entries[name] = _Entry(definition, tool.field, schema.field)
        self.withdrawn.discard(name)
        if len(self._entries) > MAX_TOOLS:
            raise InvalidInputError("tools", f"has over {MAX_TOOLS} functions", "send fewer")

    def _offered(self) -> Iterable[_Entry]:
        return (entry for name, entry in self._entries.items() if name not in self.withdrawn)


def function_tool(name: str, description: str, schema: JsonCursor) -> Json:
    function: Json = {"name": name} | ({"description": description} if description else {})
    function["parameters"] = {"type": "object", "properties": {}} if schema.value is None else schema.object()
    return {"type": "function", "function": function}


def custom_schema(tool: JsonCursor) -> JsonCursor:
    """Returns the parameters of the function that stands for a custom tool, which takes one free text."""
    text, text_format = {"type": "string"}, tool["format"]
    if text_format.value is not None and text_format["type"].one_of(("text", "grammar")) == "grammar":
        warn_once("the grammar of a custom tool is shown to the model, and is not enforced")
        grammar = text_format.unwrap("grammar")  # chat completions nest it
        syntax = grammar["syntax"].one_of(("lark", "regex"))
        text["description"] = f"Must match this {syntax} grammar:\n{grammar['definition'].text()}"
    schema = {"type": "object", "properties": {"input": text}, "required": ["input"], "additionalProperties": False}
    return JsonCursor(tool.field, schema)


def custom_input(arguments: str) -> str:
    """Returns a custom tool's text from its function's arguments, or those themselves if they hold none."""
    text = (parse_arguments(arguments) or {}).get("input")
    return text if isinstance(text, str) else arguments


def parse_arguments(text: str) -> Json | None:
    """Returns a call's arguments as an object, or None if the text is not a JSON object."""
    try:
        arguments = json.loads(text, strict=False)
        encode_json(arguments)  # Python reads numbers that JSON lacks
    except (ValueError, RecursionError):
        return None
    return arguments if isinstance(arguments, dict) else None


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def report_skipped(tool_type: str) -> None:
    """Logs that a vendor's built-in tool is skipped. Agents always offer these, so a refusal would shut them out."""
    reason = "are built into their vendor's service, and are not offered to the model"
    warn_once(f"tools of type {tool_type[:64]!r} {reason}")
