"""The grammar of one tool's arguments, in each of the three syntaxes."""

from collections.abc import Mapping
from typing import Any

from tokenmill.text.grammars.answers import json_expression
from tokenmill.text.grammars.lark import Rules, literal, regex
from tokenmill.text.grammars.patterns import whole_regex
from tokenmill.text.output.arguments import resolved, types_of
from tokenmill.text.output.formats import Literals, Tags, ToolFormat
from tokenmill.text.output.writing import write_literal
from tokenmill.text.tools import Tool

_ANY_KEY = r"/[A-Za-z_][A-Za-z0-9_]*/"
_PLAIN_KEYS = {"type", "properties", "required", "title", "description", "$schema"}
_MAX_DEPTH = 6  # of literals; deeper values are written as JSON, which the scanner reads too


class Arguments:
    def __init__(self, rules: Rules, form: ToolFormat, tool: Tool, *, follows_schema: bool) -> None:
        self._rules = rules
        self._form = form
        self._field = tool.field
        self._root = {**tool.schema, "type": "object"} if follows_schema else {"type": "object"}

    def expression(self) -> str:
        root = self._root
        match self._form.arguments:
            case Tags() as tags:
                self._json(root)  # a schema is refused alike in every syntax
                return self._tagged(tags, resolved(root, root))
            case Literals() as syntax:
                self._json(root)
                members = self._members(syntax, resolved(root, root), syntax.assign, 0)
                return f"{literal(syntax.open)} {members} {literal(syntax.close)}"
        # Empty properties allow any object in a schema, but in a tool they mean that it takes no arguments.
        takes_none = root.get("properties") == {} and not root.get("required") and root.keys() <= _PLAIN_KEYS
        return self._json({**root, "additionalProperties": False} if takes_none else root)

    def _json(self, schema: object) -> str:
        """A part of the root's schema goes inside the root's definitions, which it may refer to."""
        shared = {key: self._root[key] for key in ("$defs", "definitions") if key in self._root}
        return self._rules.rule(json_expression(self._field, shared | schema if isinstance(schema, dict) else schema))

    def _tagged(self, tags: Tags, schema: Mapping[str, Any]) -> str:
        if "properties" not in schema:
            value = self._text({}, tags.value_close)
            return f"({literal(tags.key_open)} {_ANY_KEY} {literal(tags.value_open)} {value})*"
        members = []
        for key, own in schema["properties"].items():
            if types_of(own, self._root) - {"null"} == {"string"}:
                value = self._text(resolved(own, self._root), tags.value_close)
            else:
                value = f"{self._json(own)} {literal(tags.value_close)}"
            member = f"{literal(tags.key_open + key + tags.value_open)} {value}"
            members.append(member if key in schema.get("required", ()) else f"({member})?")
        return " ".join(members)

    def _text(self, schema: Mapping[str, Any], close: str) -> str:
        """A bare string, and the marker that closes it."""
        if values := [schema["const"]] if "const" in schema else schema.get("enum"):
            return "(" + " | ".join(literal(value + close) for value in values if isinstance(value, str)) + ")"
        shapes = [f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"]
        if pattern := schema.get("pattern"):
            shapes.append(regex(whole_regex(self._field, pattern, is_searched=True)))
        shapes.append(f"~(/(?s:.*)/ {literal(close.strip())} /(?s:.*)/)")
        return self._rules.rule(self._rules.terminal(f"({' & '.join(shapes)}) {literal(close)}"), "[lazy]")

    def _members(self, syntax: Literals, schema: Mapping[str, Any], assign: str, depth: int) -> str:
        comma, rules = literal(syntax.comma), self._rules
        if "properties" not in schema:
            member = rules.rule(f"{_ANY_KEY} {literal(assign)} {self._literal(syntax, {}, depth)}")
            return f"({member} ({comma} {member})*)?"
        # From the last member back: `rest` is those that may follow a member, and `start` those that may come first.
        rest = start = '""'
        for key, own in reversed(schema["properties"].items()):
            member = rules.rule(f"{literal(key + assign)} {self._literal(syntax, own, depth)} {rest}")
            is_required = key in schema.get("required", ())
            rest = rules.rule(f"{comma} {member}" + ("" if is_required else f" | {rest}"))
            start = rules.rule(member + ("" if is_required else f" | {start}"))
        return start

    def _literal(self, syntax: Literals, given: object, depth: int) -> str:
        schema, types = resolved(given, self._root), types_of(given, self._root)
        if isinstance(values := schema.get("enum"), list):
            return "(" + " | ".join(literal(write_literal(syntax, value)) for value in values) + ")"
        if not (quote := syntax.raw_quote):
            return (
                '("True" | "False" | "true" | "false")'
                if schema.get("type") == "boolean" and "const" not in schema
                else self._json(given)
            )
        if types == {"string"} or not schema:
            text = f"{literal(quote)} {self._text(schema, quote)}"
            return f"({text})" if schema else f"({text} | {self._json(given)})"
        if depth < _MAX_DEPTH and types == {"object"} and "properties" in schema:
            return f'"{{" {self._members(syntax, schema, ":", depth + 1)} "}}"'
        if depth < _MAX_DEPTH and types == {"array"} and schema.keys() <= {"type", "items", "description", "title"}:
            item = self._rules.rule(self._literal(syntax, schema.get("items", {}), depth + 1))
            return f'"[" ({item} ("," {item})*)? "]"'
        return self._json(given)
