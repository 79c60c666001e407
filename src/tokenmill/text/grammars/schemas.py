"""Turns a JSON schema into an expression that compiles, or says where in the schema the trouble is."""

import json
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NoReturn

from tokenmill.errors import InvalidInputError
from tokenmill.text.grammars.checking import expression_error
from tokenmill.text.grammars.schema_rewriting import Rewriter, Rewritten, Schema, all_of
from tokenmill.text.json_schema.document import Document

MAX_SCHEMA_CHARACTERS = 2**20
MAX_CACHED_CHARACTERS = 2**15
_SEARCH_SECONDS = 0.5  # the search for an error's place may take this much processor time

# One space or one indented line in each gap: all that json.dumps and JSON.stringify write, and no way to loop.
_WHITE_SPACE = r"\x20|\n(?:\x20{0,40}|\t{1,40})"
_CONTROL_CHARACTER = re.compile(r"\\u00[01]|\x7f|\\x\{(?:[0-8bef]|1[0-9a-f]|7f)\}")

Definitions = Mapping[str, Schema | bool]


@dataclass(frozen=True)
class CheckedSchema:
    """Holds a schema that compiles, both rewritten and as a Lark expression."""

    field: str
    whole: Schema  # rewritten, so that each reference is to its $defs
    expression: str

    def expression_of(self, subschemas: Sequence[Schema | bool]) -> str | None:
        """Returns the expression for the values that fit all these subschemas of `whole`, or None if there are none."""
        schema, definitions = all_of(subschemas), self.whole["$defs"]
        expression = _as_expression(schema, definitions)
        if not (problem := _error_in(expression)):
            return expression
        if _compiles_with_null(schema, definitions):
            return None
        raise InvalidInputError(self.field, f"cannot be enforced: {problem}")


def json_expression(field: str, schema: object) -> str:
    return checked_schema(field, schema).expression


def checked_schema(field: str, schema: object) -> CheckedSchema:
    """Rewrites and checks a schema, which is a mapping, its text or true."""
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, ensure_ascii=False, default=_as_dict)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInputError(field, f"must be a JSON schema, but is not JSON: {error}") from None
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise InvalidInputError(field, f"is longer than {MAX_SCHEMA_CHARACTERS} characters")
    try:
        return _cached_schema(field, text) if len(text) <= MAX_CACHED_CHARACTERS else _checked(field, text)
    except RecursionError:
        raise InvalidInputError(field, "is nested too deeply") from None


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a {type(value).__name__}")
    return dict(value)


def _checked(field: str, text: str) -> CheckedSchema:
    try:
        value = json.loads(text.removeprefix("\ufeff"))
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # no NaN, and no half of a surrogate pair
    except ValueError as error:
        raise InvalidInputError(field, f"must be a JSON schema, but is not JSON: {error}") from None
    document = Document(field, value)
    rewriter = Rewriter(document)
    definitions = {name: rewritten.schema for name, rewritten in rewriter.definitions.items()}
    _refuse_endless(document, rewriter.definitions)
    expression = _as_expression(rewriter.root.schema, definitions)
    if problem := expression_error(expression):
        _raise_at_fault(document, rewriter.root, definitions, problem)
    return CheckedSchema(field, _with_definitions(rewriter.root.schema, definitions), expression)


_cached_schema = lru_cache(maxsize=512)(_checked)
_cached_error = lru_cache(maxsize=1024)(expression_error)


def _error_in(expression: str) -> str | None:
    return _cached_error(expression) if len(expression) <= MAX_CACHED_CHARACTERS else expression_error(expression)


def _compiles_with_null(schema: Schema | bool, definitions: Definitions) -> bool:
    """Says whether a schema that fails to compile does so only because it, or a definition, allows no value.

    llguidance drops a branch of `anyOf` that no value fits, while any other fault in a branch is still an error.
    """
    widened = {name: {"anyOf": [definition, {"type": "null"}]} for name, definition in definitions.items()}
    return _error_in(_as_expression({"anyOf": [schema, {"type": "null"}]}, widened)) is None


def _with_definitions(schema: Schema | bool, definitions: Definitions) -> Schema:
    return (schema if isinstance(schema, dict) else {"allOf": [schema]}) | {"$defs": definitions}


def _as_expression(schema: Schema | bool, definitions: Definitions) -> str:
    whole = _with_definitions(schema, definitions)
    # With \u a key has several spellings, and a second one would escape the key's schema.
    needs_codes = _CONTROL_CHARACTER.search(json.dumps(whole, ensure_ascii=False))
    options = {"whitespace_pattern": _WHITE_SPACE, "json_allowed_escapes": 'nrbtf"\\' + ("u" if needs_codes else "")}
    return "%json " + json.dumps(whole | {"x-guidance": options}, separators=(",", ":"))


def _refuse_endless(document: Document, definitions: dict[str, Rewritten]) -> None:
    """Raises for a definition that must contain itself, which llguidance accepts and no model can finish."""
    finite: set[str] = set()

    def can_end(schema: Schema | bool) -> bool:
        if isinstance(schema, bool):
            return True
        needed = list(schema.get("allOf", ()))
        if schema.get("type") == ["object"]:
            needed += [schema.get("properties", {}).get(name, True) for name in schema.get("required", ())]
        if schema.get("type") == ["array"] and (min_items := schema.get("minItems")):
            needed += [*schema.get("prefixItems", ()), schema.get("items", True)][:min_items]
        is_known = "$ref" not in schema or schema["$ref"].rpartition("/")[2] in finite
        return is_known and all(map(can_end, needed)) and any(map(can_end, schema.get("anyOf", [True])))

    while endless := [name for name in definitions if name not in finite]:
        for name in endless:
            if can_end(definitions[name].schema):
                finite.add(name)
        if finite.isdisjoint(endless):
            document.refuse(definitions[endless[0]].path, "must hold itself through $ref, so no value of it can end")


def _raise_at_fault(document: Document, place: Rewritten, definitions: Definitions, problem: str) -> NoReturn:
    """Raises for the innermost subschema that fails and the keyword at fault, as llguidance names neither."""
    deadline = time.thread_time() + _SEARCH_SECONDS
    is_empty = _compiles_with_null(place.schema, definitions)

    def fails(schema: Schema | bool) -> bool:
        has_error = expression_error(_as_expression(schema, definitions)) is not None
        return has_error and _compiles_with_null(schema, definitions) == is_empty

    def has_time() -> bool:
        return time.thread_time() < deadline

    def is_at_fault(inner: Rewritten) -> bool:
        if is_empty and inner.path[:-1] == (*place.path, "properties"):
            matters = inner.path[-1] in place.local.get("required", ())  # an optional one is just left out
        else:
            matters = not is_empty or inner.schema is not False or "$ref" in str(place.schema)
        return matters and has_time() and fails(inner.schema)

    while inner := next(filter(is_at_fault, place.inner), None):
        place = inner
    original = document.root.at(*place.path).value
    if fails(place.local):
        without = ((key, {k: v for k, v in place.local.items() if k != key}) for key in place.local if key != "type")
        keywords = [key for key, rest in without if has_time() and not fails(rest)]
        keywords = ["uniqueItems" if key == "anyOf" else key for key in keywords]
    else:
        keywords = ["allOf", "$ref", "anyOf", "oneOf", "dependentRequired", "dependentSchemas", "dependencies"]
    keywords = [key for key in keywords if isinstance(original, dict) and key in original]
    if not is_empty:  # a count of properties is what is unsupported, and not the properties
        keywords.sort(key=lambda key: key in ("properties", "additionalProperties"))
        document.refuse((*place.path, *keywords[:1]), f"cannot be enforced: {problem}")
    others = f", together with {' and '.join(keywords[1:])}" if keywords[1:] else ""
    document.refuse((*place.path, *keywords[:1]), f"allows no value{others}")
