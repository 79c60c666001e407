"""Checks the tools of a request, and which of them the model may call."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenmill import validation
from tokenmill.errors import InvalidInputError
from tokenmill.text.plain_data import plain_data

MAX_TOOLS = 1024
_NAME = re.compile(r"[\w.:/-]{1,128}")


@dataclass(frozen=True)
class Tool:
    """Holds a tool's name and the schema of its arguments."""

    name: str
    schema: Mapping[str, Any]
    is_strict: bool
    field: str  # the request has its schema at this path


@dataclass(frozen=True)
class ToolUse:
    """Holds a request's tools, and what its `tool_choice` allows or demands."""

    definitions: list[dict[str, Any]]  # for the prompt, as they were sent
    allowed: list[Tool]
    is_required: bool = False
    is_parallel: bool = True


def check_tool_use(tools: object, choice: object, parallel: object) -> ToolUse:
    """Checks `tools`, `tool_choice` and `parallel_tool_calls`, which have the shapes of OpenAI's chat API."""
    definitions = plain_data("tools", [] if tools is None else tools)
    if not isinstance(definitions, list) or len(definitions) > MAX_TOOLS:
        validation.refuse("tools", f"a list of at most {MAX_TOOLS}", tools)
    by_name: dict[str, Tool] = {}
    for index, definition in enumerate(definitions):
        tool = _tool(f"tools[{index}]", definition)
        if by_name.setdefault(tool.name, tool) is not tool:
            raise InvalidInputError(f"tools[{index}].function.name", f"repeats {tool.name}", "give each tool its own")
    mode, names = _choice(choice, list(by_name))
    if mode == "none":
        return ToolUse([], [])
    if missing := [name for name in names if not isinstance(name, str) or name not in by_name]:
        validation.refuse("tool_choice", "one of the tools", missing[0])
    if mode != "auto" and not names:
        raise InvalidInputError("tool_choice", "asks for a call, and there are no tools", "add one")
    is_parallel = validation.boolean("parallel_tool_calls", parallel) and mode != "named"
    return ToolUse(definitions, [by_name[name] for name in dict.fromkeys(names)], mode != "auto", is_parallel)


def _tool(field: str, definition: object) -> Tool:
    if not isinstance(definition, dict):
        validation.refuse(field, "a dict with a type and a function", definition)
    validation.one_of(f"{field}.type", definition.get("type", "function"), ("function",))
    field, function = f"{field}.function", definition.get("function")
    if not isinstance(function, dict):
        validation.refuse(field, "a dict with a name and parameters", function)
    if not isinstance(name := function.get("name"), str) or not _NAME.fullmatch(name):
        validation.refuse(f"{field}.name", "1 to 128 letters, digits or any of _.:/-", name)
    if not isinstance(schema := function.get("parameters"), dict | None):
        validation.refuse(f"{field}.parameters", "a JSON schema", schema)
    is_strict = validation.boolean(f"{field}.strict", function.get("strict") or False)
    return Tool(name, schema or {"type": "object", "properties": {}}, is_strict, f"{field}.parameters")


def _choice(choice: object, names: list[str]) -> tuple[str, list[Any]]:
    """Returns the mode of a `tool_choice`, and the names of the tools that it allows."""
    match choice:
        case None | "auto" | "none" | "required":
            return str(choice or "auto"), list(names)
        case {"function": {"name": name}}:
            return "named", [name]
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}}:
            return mode, [name for tool in tools for name in _choice(tool if isinstance(tool, dict) else [], [])[1]]
    validation.refuse("tool_choice", 'auto, none, required or {"type": "function", "function": {"name": ...}}', choice)
