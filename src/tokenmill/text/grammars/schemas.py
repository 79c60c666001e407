"""Turns a JSON schema into an expression that compiles, or says where in the schema the trouble is."""

import json
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NoReturn

from tokenmill.errors import InvalidInputError
from tokenmill.text.grammars.checking import problem_with_expression
from tokenmill.text.grammars.schema_rewriting import Rewriter, Rewritten, Schema
from tokenmill.text.json_schema.document import Document

MAX_SCHEMA_CHARACTERS = 2**20
MAX_KEPT_CHARACTERS = 2**15
_SEARCH_SECONDS = 0.5  # of this thread's processor time, for the place of an error

# One space or one indented line in each gap: all that json.dumps and JSON.stringify write, and no way to loop.
_WHITE_SPACE = r"\x20|\n(?:\x20{0,40}|\t{1,40})"
_CONTROL_CHARACTER = re.compile(r"\\u00[01]|\x7f|\\x\{(?:[0-8bef]|1[0-9a-f]|7f)\}")


@dataclass(frozen=True)
class CheckedSchema:
    field: str
    whole: Schema  # rewritten, so that each reference is to its $defs
    expression: str

    def expression_of(self, parts: Sequence[Schema | bool]) -> str | None:
        """For the values that fit all of these parts of the whole. None if there are none."""
        schema = {"allOf": list(parts)} if len(parts) > 1 else parts[0] if parts else True
        expression = _written(schema, self.whole["$defs"])
        problem = (_kept_problem if len(expression) <= MAX_KEPT_CHARACTERS else problem_with_expression)(expression)
        if problem and "nsatisfiable" not in problem:
            raise InvalidInputError(self.field, f"cannot be enforced: {problem}")
        return None if problem else expression


def json_expression(field: str, schema: object) -> str:
    return checked_schema(field, schema).expression


def checked_schema(field: str, schema: object) -> CheckedSchema:
    """`schema` is a mapping, its text or true."""
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, ensure_ascii=False, default=_as_dict)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInputError(field, f"must be a JSON schema, but is not JSON: {error}") from None
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise InvalidInputError(field, f"is longer than {MAX_SCHEMA_CHARACTERS} characters")
    try:
        return _kept_schema(field, text) if len(text) <= MAX_KEPT_CHARACTERS else _checked(field, text)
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
    definitions = {name: own.schema for name, own in rewriter.definitions.items()}
    _refuse_endless(document, rewriter.definitions)
    expression = _written(rewriter.root.schema, definitions)
    if problem := problem_with_expression(expression):
        _blame(document, rewriter.root, definitions, problem)
    return CheckedSchema(field, _with_definitions(rewriter.root.schema, definitions), expression)


_kept_schema = lru_cache(maxsize=512)(_checked)
_kept_problem = lru_cache(maxsize=1024)(problem_with_expression)


def _with_definitions(schema: Schema | bool, definitions: Mapping[str, Schema | bool]) -> Schema:
    return (schema if isinstance(schema, dict) else {"allOf": [schema]}) | {"$defs": definitions}


def _written(schema: Schema | bool, definitions: Mapping[str, Schema | bool]) -> str:
    whole = _with_definitions(schema, definitions)
    # With \u a key has several spellings, and a second one would escape the key's schema.
    needs_codes = _CONTROL_CHARACTER.search(json.dumps(whole, ensure_ascii=False))
    options = {"whitespace_pattern": _WHITE_SPACE, "json_allowed_escapes": 'nrbtf"\\' + "u" * bool(needs_codes)}
    return "%json " + json.dumps(whole | {"x-guidance": options}, separators=(",", ":"))


def _refuse_endless(document: Document, definitions: dict[str, Rewritten]) -> None:
    """llguidance takes a definition that must hold itself, and the model could never finish it."""
    finite: set[str] = set()

    def can_end(schema: Schema | bool) -> bool:
        if isinstance(schema, bool):
            return True
        needed = list(schema.get("allOf", ()))
        if schema.get("type") == ["object"]:
            needed += [schema.get("properties", {}).get(name, True) for name in schema.get("required", ())]
        if schema.get("type") == ["array"] and (least := schema.get("minItems")):
            needed += [*schema.get("prefixItems", ()), schema.get("items", True)][:least]
        is_known = "$ref" not in schema or schema["$ref"].rpartition("/")[2] in finite
        return is_known and all(map(can_end, needed)) and any(map(can_end, schema.get("anyOf", [True])))

    while endless := [name for name in definitions if name not in finite]:
        for name in endless:
            if can_end(definitions[name].schema):
                finite.add(name)
        if finite.isdisjoint(endless):
            document.refuse(definitions[endless[0]].path, "must hold itself through $ref, so no value of it can end")


def _blame(document: Document, place: Rewritten, definitions: Mapping[str, Schema | bool], problem: str) -> NoReturn:
    """llguidance names no place, so look for the innermost schema that fails, and the keyword that makes it."""
    deadline = time.thread_time() + _SEARCH_SECONDS
    is_empty = "nsatisfiable" in problem

    def fails(schema: Schema | bool) -> bool:
        found = problem_with_expression(_written(schema, definitions))
        return found is not None and ("nsatisfiable" in found) == is_empty

    def has_time() -> bool:
        return time.thread_time() < deadline

    def matters(inner: Rewritten) -> bool:
        """An optional property that nothing fits is just left out."""
        if is_empty and inner.path[:-1] == (*place.path, "properties"):
            return inner.path[-1] in place.own.get("required", ())
        return not is_empty or inner.schema is not False or "$ref" in str(place.schema)

    while inner := next((own for own in place.inner if has_time() and matters(own) and fails(own.schema)), None):
        place = inner
    given = document.root.at(*place.path).value
    if fails(place.own):
        without = ((key, {k: v for k, v in place.own.items() if k != key}) for key in place.own if key != "type")
        keywords = [key for key, rest in without if has_time() and not fails(rest)]
        keywords = ["uniqueItems" if key == "anyOf" else key for key in keywords]
    else:
        keywords = ["allOf", "$ref", "anyOf", "oneOf", "dependentRequired", "dependentSchemas", "dependencies"]
    keywords = [key for key in keywords if isinstance(given, dict) and key in given]
    if not is_empty:  # a count of properties is what is unsupported, and not the properties
        keywords.sort(key=lambda key: key in ("properties", "additionalProperties"))
    path = (*place.path, *keywords[:1])
    if not is_empty:
        document.refuse(path, f"cannot be enforced: {problem}")
    others = f", together with {' and '.join(keywords[1:])}" if keywords[1:] else ""
    document.refuse(path, f"allows no value{others}")
