"""Rewrites a tool's definition where a template would refuse it, or leave out part of its schema.

Many templates print only the names, types and descriptions of the top-level arguments. What they would leave out goes
into a description, as JSON.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

from tokenmill.errors import InvalidInputError
from tokenmill.text.output.values import to_json
from tokenmill.text.templates.tracers import Tracers

Definition = dict[str, Any]
RenderTools = Callable[[list[Definition]], str]

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
# The keywords whose values the model must see.
_VALUE_KEYWORDS = ("description", "enum", "const", "default", "pattern", "format", *_BOUNDS, *_COUNTS)
_SCHEMA_MAPS = ("$defs", "definitions", "patternProperties", "dependentSchemas")
# Some templates skip a property with such a name, so its tracer goes into its description.
_KEYWORD_NAMES = ("type", "description", "properties", "required", "nullable", "items", "enum", "default", "title")
_NO_ARGUMENTS = {"type": "object", "properties": {}, "required": []}


def fit_tools(tools: Sequence[Definition], render: RenderTools) -> list[Definition] | None:
    """Returns the tools in a form that the template shows whole, or None if there is none."""
    tracers = Tracers()
    if _missing([_TracedTool(tool, tracers).definition for tool in tools], tracers, render) == set():
        return list(tools)
    fitted = []
    for tool in tools:
        if (definition := _fit_tool(tool, render)) is None:
            return None
        fitted.append(definition)
    return fitted


def _fit_tool(tool: Definition, render: RenderTools) -> Definition | None:
    """Tries ever larger changes. Each is made to a traced copy first, to see what the template does with it."""
    tracers = Tracers()
    traced = _TracedTool(tool, tracers)
    if _missing([traced.definition], tracers, render) == set():
        return tool
    missing = _missing([_completed(traced.definition)], tracers, render) or set()
    lossy = {place for place, issued in enumerate(traced.tracers_by_argument) if not missing.isdisjoint(issued)}
    changes: list[Callable[[Definition], Definition]] = [
        partial(_with_notes, places=lossy, notes_root=not missing.isdisjoint(traced.root_tracers)),
        _with_plain_arguments,
        lambda tool: _with_whole_schema(tool, _with_plain_arguments(tool)["function"]["parameters"]),
        lambda tool: _with_whole_schema(tool, _NO_ARGUMENTS),
    ]
    for change in changes:
        if _missing([change(_completed(traced.definition))], tracers, render) == set():
            return change(_completed(tool))
    return None


def _missing(tools: list[Definition], tracers: Tracers, render: RenderTools) -> set[str] | None:
    """Returns the tracers that the template leaves out, or None if it refuses the tools."""
    try:
        return tracers.missing_from(render(tools))
    except InvalidInputError:
        return None


class _TracedTool:
    """Holds a copy of a tool with a tracer in each name and value, and knows which argument each belongs to."""

    def __init__(self, tool: Definition, tracers: Tracers) -> None:
        self._tracers = tracers
        self.tracers_by_argument: list[list[str]] = []
        first, function = len(tracers.issued), dict(tool["function"])
        function["name"] += tracers.new()
        if isinstance(function.get("description"), str):
            function["description"] = tracers.added_to(function["description"])
        if "parameters" in function:
            function["parameters"] = self._schema(function["parameters"], is_root=True)
        self.definition = tool | {"function": function}
        self.root_tracers = set(tracers.issued[first:]).difference(*self.tracers_by_argument)

    def _schema(self, schema: Any, *, is_root: bool = False) -> Any:
        if isinstance(schema, list):
            return [self._schema(item) for item in schema]
        if not isinstance(schema, dict):
            return schema
        traced, new_names = dict(schema), {}
        for keyword, value in schema.items():
            if keyword == "properties" and isinstance(value, dict):
                traced[keyword] = {}
                for name, subschema in value.items():
                    first = len(self._tracers.issued)
                    if name in _KEYWORD_NAMES and isinstance(subschema, dict):
                        new_names[name], subschema = name, subschema | {"description": _description(subschema) or name}
                    else:
                        new_names[name] = name + self._tracers.new()
                    traced[keyword][new_names[name]] = self._schema(subschema)
                    if is_root:
                        self.tracers_by_argument.append(self._tracers.issued[first:])
            elif keyword in _SCHEMA_MAPS and isinstance(value, dict):
                traced[keyword] = {name: self._schema(subschema) for name, subschema in value.items()}
            elif keyword in _VALUE_KEYWORDS:
                traced[keyword] = self._value(value)
            else:
                traced[keyword] = self._schema(value)
        if isinstance(required := schema.get("required"), list):
            traced["required"] = [new_names.get(name, name) if isinstance(name, str) else name for name in required]
        return traced

    def _value(self, value: object) -> object:
        if isinstance(value, list):
            return [self._value(item) for item in value]
        if isinstance(value, str):
            return self._tracers.added_to(value)
        return int(self._tracers.new()) if type(value) in (int, float) else value


def _completed(tool: Definition) -> Definition:
    """Fills in what the APIs let a client leave out, and templates take for granted."""
    function = {key: value for key, value in tool["function"].items() if value is not None}
    parameters = {key: value for key, value in function.get("parameters", {}).items() if value is not None}
    schema = parameters | {key: value for key, value in _NO_ARGUMENTS.items() if key not in parameters}
    schema["properties"] = {
        name: argument | {"description": _description(argument)} for name, argument in _arguments(schema).items()
    }
    function = {"name": "", "description": ""} | function | {"parameters": schema}
    return {"type": "function"} | tool | {"function": function}


def _with_notes(tool: Definition, places: Collection[int], notes_root: bool) -> Definition:
    """Appends the schema of each argument at `places` to its description, and the rest to the tool's."""
    function = dict(tool["function"])
    schema = function["parameters"]
    arguments = {
        name: argument | {"description": _schema_note(argument)} if place in places else argument
        for place, (name, argument) in enumerate(schema["properties"].items())
    }
    rest = {keyword: value for keyword, value in schema.items() if keyword not in _NO_ARGUMENTS}
    if notes_root and rest:
        function["description"] = f"{function['description']} The arguments' JSON schema also has: {to_json(rest)}"
    return tool | {"function": function | {"parameters": schema | {"properties": arguments}}}


def _with_plain_arguments(tool: Definition) -> Definition:
    """Leaves each argument only one type and a description, which holds the rest of its schema."""
    function = _with_notes(tool, (), notes_root=True)["function"]
    schema = function["parameters"]
    arguments = {
        name: argument if _is_plain(argument) else {"type": _main_type(argument), "description": _schema_note(argument)}
        for name, argument in schema["properties"].items()
    }
    plain = {"type": "object", "properties": arguments, "required": schema["required"]}
    return tool | {"function": function | {"parameters": plain}}


def _with_whole_schema(tool: Definition, shown: Definition) -> Definition:
    """Puts the whole schema into the tool's description, and gives the template `shown` as the parameters."""
    function = tool["function"]
    description = f"{function['description']} The arguments' JSON schema: {to_json(function['parameters'])}"
    return tool | {"function": function | {"description": description.lstrip(), "parameters": shown}}


def _arguments(schema: Definition) -> dict[str, Definition]:
    """Returns the top-level properties. `true` is a schema too, and allows any value."""
    properties = schema["properties"] if isinstance(schema["properties"], dict) else {}
    return {name: argument if isinstance(argument, dict) else {} for name, argument in properties.items()}


def _description(argument: Definition) -> str:
    return str(argument.get("description") or "")


def _schema_note(argument: Definition) -> str:
    """Returns an argument's description, followed by the rest of its schema as JSON."""
    rest = {keyword: value for keyword, value in argument.items() if keyword != "description"}
    return f"{_description(argument)} JSON schema: {to_json(rest)}".lstrip()


def _is_plain(argument: Definition) -> bool:
    return argument.keys() == {"type", "description"} and isinstance(argument["type"], str)


def _main_type(argument: Definition) -> str:
    branches = argument.get("anyOf") or argument.get("oneOf")
    for schema in [argument, *(branches if isinstance(branches, list) else ())]:
        types = schema.get("type") if isinstance(schema, dict) else None
        for name in types if isinstance(types, list) else [types]:
            if isinstance(name, str) and name != "null":
                return name
        if isinstance(schema, dict) and "$ref" in schema:
            return "object"
    return "string"
