"""Tools of several types and in namespaces, as the flat list of functions that a model sees."""

from typing import NamedTuple

from tokenmill.errors import InvalidInputError
from tokenmill.server.reply import Json
from tokenmill.server.turns.functions import Functions, named_choice, report_skipped, warn_once
from tokenmill.server.turns.given import Given

_CALLABLE = ("function", "custom")


class Origin(NamedTuple):
    """How the request knows a function."""

    name: str
    namespace: str = ""
    is_custom: bool = False


def flat_name(name: str, namespace: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class Toolbox(Functions):
    def __init__(self, tools: Given) -> None:
        super().__init__()
        self.offered: list[Json] = []  # as they were sent
        self._origins: dict[str, Origin] = {}
        for tool in tools.entries():
            if (kind := tool["type"].text()) in _CALLABLE:
                self._add_tool(tool, "", "")
            elif kind == "namespace":
                namespace, preface = tool["name"].text(), tool["description"].text("")
                for place, member in enumerate(tool["tools"].entries()):
                    self._add_tool(member, namespace, "" if place else preface)
            else:
                report_skipped(kind)
                continue
            self.offered.append(tool.value)

    def origin(self, name: str) -> Origin:
        """Left to itself, a model may call a function that does not exist."""
        return self._origins.get(name, Origin(name))

    def choice(self, choice: Given) -> str | Json:
        if not isinstance(choice.value, dict):
            return choice.one_of(("auto", "none", "required"))
        if choice["type"].one_of((*_CALLABLE, "allowed_tools")) in _CALLABLE:
            return named_choice(self._find(choice))
        names: dict[str, None] = {}
        namespaces: set[str] = set()
        for tool in choice["tools"].entries():
            if (kind := tool["type"].text()) in _CALLABLE:
                names[self._find(tool)] = None
            elif kind == "namespace":
                namespaces.add(tool["name"].text())
        names |= {name: None for name, origin in self._origins.items() if origin.namespace in namespaces}
        mode = choice["mode"].one_of(("auto", "required"), "auto")
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(map(named_choice, names))}}

    def _find(self, tool: Given) -> str:
        """The namespace may be left out where only one has the name."""
        name, namespace = tool["name"].text(), tool["namespace"].text("")
        if (flat := flat_name(name, namespace)) in self._origins:
            return flat
        found = [flat for flat, origin in self._origins.items() if origin.name == name and not namespace]
        if len(found) > 1:
            raise InvalidInputError(tool["namespace"].field, "is required, since several have a tool of that name")
        return found[0] if found else tool["name"].refuse("one of the tools")

    def _add_tool(self, tool: Given, namespace: str, preface: str) -> None:
        origin = Origin(tool["name"].text(), namespace, tool["type"].one_of(_CALLABLE) == "custom")
        name, description = flat_name(origin.name, namespace), f"{preface}\n\n{tool['description'].text('')}".strip()
        schema = Given(tool.field, _input_schema(tool["format"])) if origin.is_custom else tool["parameters"]
        self.add(tool, name, description, schema)
        self._origins[name] = origin


def _input_schema(form: Given) -> Json:
    text = {"type": "string"}
    if form.value is not None and form["type"].one_of(("text", "grammar")) == "grammar":
        warn_once("the grammar of a custom tool is shown to the model, and is not enforced")
        syntax = form["syntax"].one_of(("lark", "regex"))
        text["description"] = f"Must match this {syntax} grammar:\n{form['definition'].text()}"
    return {"type": "object", "properties": {"input": text}, "required": ["input"], "additionalProperties": False}
