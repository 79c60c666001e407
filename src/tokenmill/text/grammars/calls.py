"""Builds the grammar of one tool's arguments, as JSON, tags or literals."""

import math
from collections.abc import Iterator
from typing import Any, NoReturn

from tokenmill.errors import InvalidInputError
from tokenmill.text.grammars.lark import ANY_TEXT, Rules, literal, regex
from tokenmill.text.grammars.patterns import escaped
from tokenmill.text.grammars.schemas import checked_schema
from tokenmill.text.json_schema.cases import JSON_ONLY_KEYWORDS, Case, Cases, is_text
from tokenmill.text.json_schema.document import Document, Subschema
from tokenmill.text.output.formats import TYPE, Literals, Tags, ToolFormat
from tokenmill.text.output.value_types import ValueTypes
from tokenmill.text.tools import Tool

_ANY_KEY = r"""/[^\x00-\x20\s:=,(){}\[\]<>"']+/"""  # has no character that would end a key
_QUOTED_KEY = r'/"[^\x00-\x1f"\\]*"/'
_PLAIN_KEYS = {"type", "properties", "required", "title", "description", "$schema"}
_NON_STRING_TYPES = {"null", "boolean", "number", "array", "object"}
_MAX_DEPTH = 6  # literals that nest deeper are written as JSON, which the scanner reads too
# Only JSON can hold an array to these.
_JSON_ONLY_ARRAY_KEYWORDS = ("prefixItems", "minItems", "maxItems", "const", "enum")


class Arguments:
    """Builds the grammar of a tool's arguments. A method that returns None has found that no value fits."""

    def __init__(self, rules: Rules, tool_format: ToolFormat, tool: Tool, *, follows_schema: bool) -> None:
        self._rules = rules
        self._syntax = tool_format.arguments
        self._tool = tool
        root = {**tool.schema, "type": "object"} if follows_schema else {"type": "object"}
        # Empty properties allow any object in a schema, but in a tool they mean that it takes no arguments.
        takes_none = root.get("properties") == {} and not root.get("required") and root.keys() <= _PLAIN_KEYS
        self._original = {**root, "additionalProperties": False} if takes_none else root
        self._schema = checked_schema(tool.field, self._original)
        # Subschemas are taken from the rewritten schema, where a reference means the same in whatever place it stands.
        self._document = Document(tool.field, self._schema.whole)
        self._cases = Cases(self._document)
        self._literals: dict[tuple[object, ...], str | None] = {}

    def expression(self) -> str:
        if (syntax := self._syntax) is None:
            return self._rules.rule(self._schema.expression)
        cases = self._cases.of([self._document.root])
        if keyword := next((found for case in cases if (found := case.uses(JSON_ONLY_KEYWORDS))), None):
            cause = f"has {keyword} or the like for its keys, which this model's tool format cannot be held to"
            raise InvalidInputError(self._tool.field, cause, "list the properties")
        if isinstance(syntax, Tags):
            types = ValueTypes.of_arguments(self._original)
            return _either([self._tagged(syntax, case, types) for case in cases]) or self._refuse()
        members = _either([self._members(syntax, case, syntax.assign, 0) for case in cases]) or self._refuse()
        return f"{literal(syntax.open)} {members} {literal(syntax.close)}"

    def _refuse(self) -> NoReturn:
        raise InvalidInputError(self._tool.field, "allows no arguments that this model's tool format can write")

    def _is_possible(self, subschemas: list[Subschema]) -> bool:
        return self._schema.expression_of([subschema.value for subschema in subschemas]) is not None

    def _json(self, subschemas: list[Subschema], *more: dict[str, Any]) -> str | None:
        """Returns a rule for the JSON values that fit all the subschemas."""
        expression = self._schema.expression_of([*(subschema.value for subschema in subschemas), *more])
        return self._rules.rule(expression) if expression else None

    def _tagged(self, tags: Tags, case: Case, types: ValueTypes) -> str | None:
        """Returns the expression for one case's arguments, each between tags."""

        def value(name: str | None, before: str) -> str | None:
            """Returns a value with its framing, which in some formats tells its type, after the text `before`."""

            def opened(json_types: set[str], rest: str | None) -> str | None:
                openings = _either([literal(before + tags.opening_for(json_type)) for json_type in sorted(json_types)])
                return f"{openings} {rest}" if rest else None

            subschemas, json_types = case.member(name), types.member(name).allowed
            if not self._is_possible(subschemas):
                return None
            if json_types and not is_text(json_types):
                return opened(json_types - {"string"}, f"{self._json(subschemas)} {literal(tags.value_close)}")
            cases = self._cases.of(subschemas)
            null = literal("null" + tags.value_close) if json_types and _with_type(cases, "null") else None
            text = self._text(_with_type(cases, "string"), tags.value_close)
            options = [opened({"string"}, text), opened({"null"}, null)]
            if not json_types and TYPE in tags.value_open:
                options.append(opened(_NON_STRING_TYPES, f"{self._json(subschemas)} {literal(tags.value_close)}"))
            return _either(options)

        if not case.names:
            other = value(None, "")
            return f"({literal(tags.key_open)} {_ANY_KEY} {other})*" if other else '""'
        members = []
        for name in case.names:
            if member := value(name, tags.key_open + name):
                members.append(member if name in case.facts.required else f"({member})?")
            elif name in case.facts.required:
                return None
        return " ".join(members) or '""'

    def _text(self, cases: list[Case], close: str) -> str | None:
        """Returns a rule for a bare string and the marker that closes it."""
        if not (shapes := _either([" & ".join(_string_shapes(case)) for case in cases])):
            return None
        unclosed = regex(_text_without(close.strip()))
        return self._rules.rule(self._rules.terminal(f"({shapes} & {unclosed}) {literal(close)}"), "[lazy]")

    def _members(self, syntax: Literals, case: Case, assign: str, depth: int) -> str | None:
        """Returns the expression for one case's keys and literal values, separated by commas."""
        comma, rules = literal(syntax.comma), self._rules
        if not case.names:
            if not (value := self._literal(syntax, case.member(None), depth)):
                return '""'
            key = _either([_ANY_KEY, _QUOTED_KEY if depth else None])  # those of a map may be any text
            member = rules.rule(f"{key} {literal(assign)} {value}")
            return f"({member} ({comma} {member})*)?"
        # From the last member back: `rest` is those that may follow a member, and `start` those that may come first.
        rest = start = '""'
        for name in reversed(case.names):
            is_required = name in case.facts.required
            if value := self._literal(syntax, case.member(name), depth):
                member = rules.rule(f"{literal(name + assign)} {value} {rest}")
                rest = rules.rule(f"{comma} {member}" + ("" if is_required else f" | {rest}"))
                start = rules.rule(member + ("" if is_required else f" | {start}"))
            elif is_required:
                return None
        return start

    def _literal(self, syntax: Literals, subschemas: list[Subschema], depth: int) -> str | None:
        key = (depth, *(subschema.path for subschema in subschemas))
        if key not in self._literals:  # a schema that holds itself comes by the same subschemas many times
            options = self._literal_options(syntax, subschemas, depth) if self._is_possible(subschemas) else []
            either = _either(options)
            self._literals[key] = self._rules.rule(either) if either else None
        return self._literals[key]

    def _literal_options(self, syntax: Literals, subschemas: list[Subschema], depth: int) -> list[str | None]:
        cases = self._cases.of(subschemas)
        if not (quote := syntax.raw_quote):
            words = (repr(word) for word in (True, False, None) if any(case.allows(word) for case in cases))
            return [self._json(subschemas), *map(literal, words)]
        native: dict[str, str | None] = {}
        if text := self._text(_with_type(cases, "string"), quote):
            native["string"] = f"{literal(quote)} {text}"
        match _with_type(cases, "object") if depth < _MAX_DEPTH else []:
            case [case] if not case.uses(JSON_ONLY_KEYWORDS):
                members = self._members(syntax, case, ":", depth + 1)
                native["object"] = f'"{{" {members} "}}"' if members else None
        match _with_type(cases, "array") if depth < _MAX_DEPTH else []:
            case [case] if not case.uses(_JSON_ONLY_ARRAY_KEYWORDS):
                item = self._literal(syntax, case.facts.items, depth + 1)
                native["array"] = f'"[" ({item} ("," {item})*)? "]"' if item else '"[" "]"'
        if not native:
            return [self._json(subschemas)]
        others = sorted({json_type for case in cases for json_type in case.facts.types} - native.keys())
        return [*native.values(), self._json(subschemas, {"type": others}) if others else None]


def _either(options: list[str | None]) -> str | None:
    possible = " | ".join(dict.fromkeys(filter(None, options)))
    return f"({possible})" if possible else None


def _with_type(cases: list[Case], json_type: str) -> list[Case]:
    return [case for case in cases if json_type in case.facts.types]


def _text_without(marker: str) -> str:
    """Returns a regex for text that lacks a marker. The marker's first character must not recur in it.

    With a complement, llguidance would search each length that a string may have, and run out of fuel at the marker.
    """
    first, *middle, last = map(escaped, marker)
    unlike = f"(?:[^{first}{last}][^{first}]*)?"
    for character in reversed(middle):
        unlike = f"(?:[^{first}{character}][^{first}]*|{character}{unlike})?"
    return f"[^{first}]*(?:{first}{unlike})*"


def _string_shapes(case: Case) -> Iterator[str]:
    """Yields a regex or a list of literals for each constraint on a case's strings."""
    (low, _), (high, _) = case.facts.span("string")
    yield f"/(?s:.{{{max(low, 0)},{'' if high == math.inf else high}}})/" if low <= high else f"~{ANY_TEXT}"
    if case.facts.values is not None:
        texts = sorted(text for json_type, text in case.facts.values if json_type == "string")
        yield f"({' | '.join(map(literal, texts))})"
    for keywords in case.facts.keywords:
        if "pattern" in keywords:
            yield regex(keywords["pattern"][1:-1])  # the rewriting anchored it at both ends
