"""Flattens tools of several types and in namespaces into the list of functions that a model sees."""

from collections.abc import Iterable
from typing import NamedTuple

from tokenmill.errors import InvalidInputError
from tokenmill.server.functions import FunctionTools, custom_schema, named_choice, report_skipped
from tokenmill.server.json_cursor import JsonCursor
from tokenmill.server.json_encoding import Json

_CALLABLE = ("function", "custom")
# The Open Responses specification requires these of each function in a response.
_FUNCTION_DEFAULTS = {"description": None, "parameters": None, "strict": False}


class ToolOrigin(NamedTuple):
    """Holds the name, the namespace and the type that a function has in the request."""

    name: str
    namespace: str = ""
    is_custom: bool = False


def flat_name(name: str, namespace: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class ResponseTools(FunctionTools):
    def __init__(self, tools: JsonCursor) -> None:
        super().__init__()
        self.offered: list[Json] = []  # as they were sent
        self._origins: dict[str, ToolOrigin] = {}
        self._members: dict[str, set[str]] = {}  # the flat names in each namespace
        for tool in tools.entries():
            if tool["type"].value == "function" and tool["function"].value is not None:  # nested, as in chat
                tool = JsonCursor(tool["function"].field, tool["function"].object() | {"type": "function"})
            self._add_entry(tool, replaces=False)
            if tool["type"].value in (*_CALLABLE, "namespace"):
                self.offered.append(_FUNCTION_DEFAULTS | tool.value if tool["type"].value == "function" else tool.value)

    def add_from_history(self, tools: JsonCursor) -> None:
        for tool in tools.entries():
            self._add_entry(tool, replaces=True)

    def update(self, change: JsonCursor) -> None:
        """Follows the `tools` of a configuration_update item."""
        if change["replace"].value is not None:
            self.withdrawn.update(self._origins)
        for reference in change["remove"].parts("text"):
            self.withdrawn.update(self._referred_to(reference))
        for entry in (*change["replace"].parts("text"), *change["add"].parts("text")):
            if entry["definition"].value is not None:
                self._add_entry(entry["definition"], replaces=True)
            else:
                self.withdrawn.difference_update(self._referred_to(entry["reference"]))

    def origin(self, name: str) -> ToolOrigin:
        """Returns how the request names a function. Without a grammar, a model may call one that does not exist."""
        return self._origins.get(name, ToolOrigin(name))

    def choice(self, choice: JsonCursor) -> str | Json:
        if not isinstance(choice.value, dict):
            return choice.one_of(("auto", "none", "required"))
        if choice["type"].one_of((*_CALLABLE, "allowed_tools")) in _CALLABLE:
            return named_choice(self._find(choice))
        names: dict[str, None] = {}
        namespaces: set[str] = set()
        for tool in choice["tools"].entries():
            if (tool_type := tool["type"].text()) in _CALLABLE:
                names[self._find(tool)] = None
            elif tool_type == "namespace":
                namespaces.add(tool["name"].text())
        members = (name for name, origin in self._origins.items() if origin.namespace in namespaces)
        names |= dict.fromkeys(name for name in members if name not in self.withdrawn)
        mode = choice["mode"].one_of(("auto", "required", "none"), "auto")
        if mode == "none":
            return mode
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(map(named_choice, names))}}

    def _find(self, tool: JsonCursor) -> str:
        """Returns the flat name of the tool that a choice names. A unique name needs no namespace."""
        name, namespace = tool["name"].text(), tool["namespace"].text("")
        if (flat := flat_name(name, namespace)) in self._origins:
            return flat
        found = [flat for flat, origin in self._origins.items() if origin.name == name and not namespace]
        if len(found) > 1:
            raise InvalidInputError(tool["namespace"].field, "is required, since several have a tool of that name")
        return found[0] if found else tool["name"].refuse("one of the tools")

    def _referred_to(self, reference: JsonCursor) -> Iterable[str]:
        if (tool_type := reference["type"].text()) == "namespace":
            return self._members.get(reference["name"].text(), ())
        return [flat_name(reference["name"].text(), reference["namespace"].text(""))] if tool_type in _CALLABLE else []

    def _add_entry(self, tool: JsonCursor, *, replaces: bool) -> None:
        """Adds a tool, or a namespace of them."""
        if tool["type"].text() != "namespace":
            self._add_tool(tool, "", "", replaces=replaces)
            return
        namespace, preface = tool["name"].text(), tool["description"].text("")
        for index, member in enumerate(tool["tools"].entries()):
            self._add_tool(member, namespace, "" if index else preface, replaces=replaces)

    def _add_tool(self, tool: JsonCursor, namespace: str, preface: str, *, replaces: bool) -> None:
        if (tool_type := tool["type"].text()) not in _CALLABLE:
            report_skipped(tool_type)
            return
        origin = ToolOrigin(tool["name"].text(), namespace, tool_type == "custom")
        name, description = flat_name(origin.name, namespace), f"{preface}\n\n{tool['description'].text('')}".strip()
        schema = custom_schema(tool) if origin.is_custom else tool["parameters"]
        self.add(tool, name, description, schema, replaces=replaces)
        self._origins[name] = origin
        self._members.setdefault(namespace, set()).add(name)
