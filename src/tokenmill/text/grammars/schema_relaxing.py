"""Drops what cannot be enforced from the schema of a tool that is not strict, so that the rest still is.

A `SchemaError` has the locations of the keywords at fault. Those are dropped, and the schema is checked again.
That only loosens it: `not` and `if`, within which a looser schema would allow less, are dropped whole, and a `oneOf`
whose branches may overlap becomes an `anyOf`.
"""

import json
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from tokenmill.errors import InvalidInputError
from tokenmill.notices import warn_once
from tokenmill.text.grammars.schema_rewriting import MAX_PROPERTIES, Schema
from tokenmill.text.grammars.schemas import MAX_CACHED_CHARACTERS, checked_schema
from tokenmill.text.json_schema.cases import JSON_ONLY_KEYWORDS, Cases
from tokenmill.text.json_schema.document import Document, Location, SchemaError, Subschema

_MAX_SECONDS = 3  # this counts the thread's processor time
_MAX_NAMED = 20
_WHOLE_SCHEMA = Location((), None)
_APPLICATORS = ("$ref", "$dynamicRef", "$recursiveRef", "allOf", "anyOf", "oneOf", "dependencies", "dependentSchemas")
_UNEVALUATED = ("unevaluatedItems", "unevaluatedProperties")
# These apply to what a keyword leaves over, so without that keyword they would apply to more.
_DEPENDENTS = {
    "contains": ("minContains", "maxContains", "unevaluatedItems"),
    "prefixItems": ("items", "unevaluatedItems"),
    "items": ("additionalItems", "unevaluatedItems"),
    "properties": ("additionalProperties", "unevaluatedProperties"),
    "patternProperties": ("additionalProperties", "unevaluatedProperties"),
    **dict.fromkeys((*_APPLICATORS, "if", "additionalItems", "additionalProperties"), _UNEVALUATED),
}
# Unlike in JSON Schema, an object here is closed: it gets only the keys that its schema lists. These keywords may
# allow more keys, so dropping one of them must open the object.
_ADMITTING_KEYS = (*_APPLICATORS, "properties", "patternProperties", "additionalProperties", "propertyNames")


def enforceable_schema(field: str, schema: Mapping[str, Any], *, is_json: bool = True) -> Schema:
    """Returns a tool's schema without the keywords that cannot be enforced, and names those in the log once.

    `field` is the schema's path in the request, for messages. `is_json` is false for a tool format that writes the
    arguments in tags or as literals, and so cannot enforce the `JSON_ONLY_KEYWORDS`.
    """
    text = json.dumps({**schema, "type": "object"}, ensure_ascii=False)
    relaxed_text, notice = (_cached_relaxed if len(text) <= MAX_CACHED_CHARACTERS else _relaxed)(field, text, is_json)
    if notice:
        warn_once(notice)
    relaxed: Schema = json.loads(relaxed_text)
    return relaxed


def _relaxed(field: str, text: str, is_json: bool) -> tuple[str, str | None]:
    """Returns the text of the relaxed schema, and a notice if anything was dropped."""
    document = Document(field, json.loads(text), is_lenient=True)
    schema, deadline = document.root.value, time.thread_time() + _MAX_SECONDS
    place_of_keyword: dict[str | int, str] = {}
    while locations := _unenforceable(field, schema, is_json):
        is_hopeless = _WHOLE_SCHEMA in locations or time.thread_time() > deadline
        dropped = [] if is_hopeless else [location for location in locations if _drop(schema, location)]
        if not dropped:
            notice = f"{field} cannot be enforced as a whole; calls of this tool follow only its argument names"
            return json.dumps(_names_only(json.loads(text))), notice
        for path, keyword in dropped:
            place = (*path, keyword) if keyword else path
            place_of_keyword.setdefault(place[-1], document.field_at(place))
    if not place_of_keyword:
        return text, None
    places = ", ".join(list(place_of_keyword.values())[:_MAX_NAMED])
    return json.dumps(schema), f"a tool that is not strict follows its schema, but this is not enforced: {places}"


_cached_relaxed = lru_cache(maxsize=512)(_relaxed)


def _unenforceable(field: str, schema: Schema, is_json: bool) -> Sequence[Location]:
    try:
        checked = checked_schema(field, schema)
    except SchemaError as error:
        return error.locations
    except InvalidInputError:
        return [_WHOLE_SCHEMA]
    try:
        if is_json or not _uses_of(JSON_ONLY_KEYWORDS, Document(field, checked.whole)):
            return []
        original = Document(field, schema)
        # The rewriting turns propertyNames into patternProperties, so that may be the keyword at fault.
        return _uses_of(JSON_ONLY_KEYWORDS, original) or _uses_of(["propertyNames"], original) or [_WHOLE_SCHEMA]
    except InvalidInputError:
        return [_WHOLE_SCHEMA]


def _uses_of(keywords: Iterable[str], document: Document) -> list[Location]:
    """Finds these keywords in the subschemas that describe the object of arguments itself."""
    cases = Cases(document).of([document.root])
    present = {subschema.path: document.keywords(subschema) for case in cases for subschema in case.conjuncts}
    return [Location(path, name) for path in present for name in keywords if name in present[path]]


def _drop(root: Schema, location: Location) -> bool:
    """Changes the schema in place, and returns false if there was nothing left to drop at that location."""
    path, keyword = location
    try:
        schema = Subschema((), root).at(*path).value
    except (LookupError, TypeError):
        return False
    if keyword is None:
        Subschema((), root).at(*path[:-1]).value[path[-1]] = True
        return schema is not True
    if not isinstance(schema, dict) or keyword not in schema:
        return False
    value = schema.pop(keyword)
    for dependent in _DEPENDENTS.get(keyword, ()):
        schema.pop(dependent, None)
    if keyword == "oneOf" and "anyOf" not in schema:
        schema["anyOf"] = value
    elif _admits_other_keys(schema, keyword, value):
        schema.setdefault("additionalProperties", True)
    return True


def _admits_other_keys(schema: Schema, keyword: str, value: object) -> bool:
    match keyword, value, schema.get("properties"):
        case "minProperties", int(min_count), dict(listed):
            return min_count > len(listed)
        case "unevaluatedProperties", _, _:
            return value is not False
    return keyword in _ADMITTING_KEYS


def _names_only(schema: Schema) -> Schema:
    """Returns a schema that keeps only the names of the arguments, and which of them are required."""
    document = Document("", schema, is_lenient=True)
    keywords = document.keywords(document.root)
    required = keywords.get("required", [])
    names = dict.fromkeys([*keywords.get("properties", ()), *required], True)
    result = {"type": "object", "properties": names, "required": required, "additionalProperties": True}
    return result if len(names) <= MAX_PROPERTIES else {"type": "object"}
