"""Reads a JSON schema as its author wrote it: checks the keywords, updates old spellings and follows references."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, NoReturn
from urllib.parse import unquote, urljoin

from tokenmill.errors import InvalidInputError
from tokenmill.request_memory import check_cancelled

Path = tuple[str | int, ...]
TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")


def _is_schema(value: object) -> bool:
    return isinstance(value, dict | bool)


def _is_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value % 1 == 0


def _is_object(value: object) -> bool:
    return isinstance(value, dict)


def _is_type(value: object) -> bool:
    return all(name in TYPES for name in (value if isinstance(value, list) and value else [value]))


# Any other keyword is an annotation or unknown, and says nothing about what is valid.
_KEYWORD_CHECKS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    keyword: (wanted, fits)
    for keywords, wanted, fits in (
        ("type", f"one or more of {', '.join(TYPES)}", _is_type),
        ("enum allOf anyOf oneOf", "a list that is not empty", lambda value: isinstance(value, list) and value != []),
        ("prefixItems", "a list", lambda value: isinstance(value, list)),
        ("items", "a schema", lambda value: _is_schema(value) or isinstance(value, list)),
        ("additionalItems additionalProperties propertyNames not if then else contains", "a schema", _is_schema),
        ("unevaluatedItems unevaluatedProperties", "a schema", _is_schema),
        ("properties patternProperties dependencies dependentRequired dependentSchemas", "an object", _is_object),
        ("required", "a list of names", lambda value: _is_names(value) or isinstance(value, bool)),
        ("$ref $dynamicRef $recursiveRef pattern format", "text", lambda value: isinstance(value, str)),
        ("uniqueItems", "true or false", lambda value: isinstance(value, bool)),
        ("minimum maximum", "a number", _is_number),
        ("exclusiveMinimum exclusiveMaximum", "a number", lambda value: isinstance(value, int | float)),
        ("multipleOf divisibleBy", "a number above 0", lambda value: _is_number(value) and value > 0),
        ("minLength maxLength minItems maxItems minProperties maxProperties", "a whole number, 0 or more", _is_count),
    )
    for keyword in keywords.split()
}


class Location(NamedTuple):
    """Points to a keyword of the subschema at `path`, or to all of that subschema if `keyword` is None."""

    path: Path
    keyword: str | None


class SchemaError(InvalidInputError):
    """Says that a schema is malformed or cannot be enforced. The message is about the first of `locations`."""

    def __init__(self, field: str, cause: str, fix: str = "", *, locations: Sequence[Location] = ()) -> None:
        super().__init__(field, cause, fix)
        self.locations = locations


@dataclass(frozen=True)
class Subschema:
    """Holds a schema within the document, and the path that leads to it."""

    path: Path
    value: Any

    def at(self, *steps: str | int) -> "Subschema":
        value = self.value
        for step in steps:
            value = value[step]
        return Subschema(self.path + steps, value)

    def each(self, keyword: str) -> list["Subschema"]:
        """Returns the subschemas that a keyword such as `anyOf` lists."""
        return [self.at(keyword, place) for place in range(len(self.value.get(keyword) or ()))]


class Document:
    """Holds a whole schema, and reports its faults by their place in the request."""

    def __init__(self, field: str, value: object, *, is_lenient: bool = False) -> None:
        """Wraps a schema. With `is_lenient`, keywords of the wrong shape are skipped instead of refused."""
        self.root = Subschema((), value)
        self._is_lenient = is_lenient
        self._field = field
        self._keywords: dict[Path, dict[str, Any]] = {}
        self._subschemas: set[Path] = set()

    def field_at(self, path: Path) -> str:
        steps = (
            f".{step}" if isinstance(step, str) and step.lstrip("$").isidentifier() else f"[{json.dumps(step)}]"
            for step in path
        )
        return self._field + "".join(step[:100] for step in steps)

    def refuse(self, path: Path, cause: str, fix: str = "") -> NoReturn:
        """Raises for a path, located by the innermost subschema on it that has been read, and its next keyword."""
        length = next((length for length in range(len(path), 0, -1) if path[:length] in self._subschemas), 0)
        location = Location(path[:length], str(path[length]) if length < len(path) else None)
        raise SchemaError(self.field_at(path), cause, fix, locations=[location])

    def keywords(self, subschema: Subschema) -> dict[str, Any]:
        """Returns the subschema's keywords that bear on validity, each of the right shape. `type` is always a list."""
        if subschema.path not in self._keywords:
            check_cancelled()
            self._subschemas.add(subschema.path)
            self._keywords[subschema.path] = self._read(subschema)
        return self._keywords[subschema.path]

    def _read(self, subschema: Subschema) -> dict[str, Any]:
        path, schema = subschema.path, subschema.value
        if isinstance(schema, bool):
            return {} if schema else {"not": True}
        if not isinstance(schema, dict):
            self.refuse(path, f"must be a JSON schema, as an object or true, not {json.dumps(schema)[:60]}")
        keywords = {}
        for keyword, value in schema.items():
            if keyword == "const":
                keywords[keyword] = value
            elif keyword in _KEYWORD_CHECKS and value is not None:  # some generators write null for what is not set
                wanted, fits = _KEYWORD_CHECKS[keyword]
                if fits(value):
                    keywords[keyword] = value
                elif not self._is_lenient:
                    self.refuse((*path, keyword), f"must be {wanted}, not {json.dumps(value)[:60]}")
        if "type" in keywords:
            types = keywords["type"] if isinstance(keywords["type"], list) else [keywords["type"]]
            keywords["type"] = list(dict.fromkeys([*types, "null"] if schema.get("nullable") is True else types))
        for exclusive, inclusive in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if isinstance(keywords.get(exclusive), bool) and keywords.pop(exclusive) and inclusive in keywords:
                keywords[exclusive] = keywords.pop(inclusive)
        if "divisibleBy" in keywords and "multipleOf" not in keywords:
            keywords["multipleOf"] = keywords.pop("divisibleBy")
        listed = keywords.pop("required", None)
        members = keywords.get("properties", {}).items()
        marked = [name for name, member in members if isinstance(member, dict) and member.get("required") is True]
        if required := (listed if isinstance(listed, list) else []) + marked:
            keywords["required"] = list(dict.fromkeys(required))
        return keywords

    def conjuncts(self, subschema: Subschema) -> list[Subschema]:
        """Returns the subschema, and all others that `$ref` and `allOf` apply to the same value."""
        found, waiting = {}, [subschema]
        while waiting:
            subschema = waiting.pop()
            if subschema.path not in found:
                found[subschema.path], keywords = subschema, self.keywords(subschema)
                waiting += subschema.each("allOf")[::-1] if "allOf" in keywords else []
                waiting += [self.target(subschema)] if "$ref" in keywords else []
        return list(found.values())

    def target(self, subschema: Subschema) -> Subschema:
        """Returns the subschema that this one's `$ref` points to."""
        reference, path = subschema.value["$ref"], (*subschema.path, "$ref")
        address, _, fragment = reference.partition("#")
        address, fragment = _joined(self._address_of(subschema.path), address), unquote(fragment)
        found = self.root if address == self._address_of(()) else self._named.get((address, ""))
        if found is None:
            self.refuse(path, f"points outside the schema, to {reference[:200]!r}, which is not fetched", "use $defs")
        if fragment and not fragment.startswith("/"):
            found, fragment = self._named.get((address, fragment)), ""
        for step in fragment.split("/")[1:]:
            found = _child(found, step.replace("~1", "/").replace("~0", "~")) if found else None
        if found is None:
            self.refuse(path, f"points to {reference[:200]!r}, which is not in the schema")
        return found

    def _address_of(self, path: Path) -> str:
        value = self.root.value
        address = _joined("", _id_of(value)[0])
        for step in path:
            value = value[step]
            address = _joined(address, _id_of(value)[0])
        return address

    @cached_property
    def _named(self) -> dict[tuple[str, str], Subschema]:
        """Returns the subschemas that have an `$id` or an anchor, by address and anchor."""
        named: dict[tuple[str, str], Subschema] = {}
        for subschema in _objects(self.root):
            address, old_anchor = _id_of(subschema.value)
            names = (old_anchor, subschema.value.get("$anchor"))
            anchors = [name for name in names if name and isinstance(name, str)]
            for anchor in [*anchors, ""] if address else anchors:
                named.setdefault((self._address_of(subschema.path), anchor), subschema)
        return named


def _id_of(value: object) -> tuple[str, str]:
    name = value.get("$id") if isinstance(value, dict) else None
    return name.partition("#")[::2] if isinstance(name, str) else ("", "")


def _joined(base: str, address: str) -> str:
    try:
        return urljoin(base, address) if address else base
    except ValueError:
        return address


def _child(subschema: Subschema, step: str) -> Subschema | None:
    if isinstance(value := subschema.value, dict):
        return subschema.at(step) if step in value else None
    is_index = isinstance(value, list) and step.isdecimal() and len(step) < 9 and int(step) < len(value)
    return subschema.at(int(step)) if is_index else None


def _objects(root: Subschema) -> Iterator[Subschema]:
    waiting = [root]
    while waiting:
        subschema = waiting.pop()
        if isinstance(subschema.value, dict):
            yield subschema
        steps = subschema.value if isinstance(subschema.value, dict) else range(len(subschema.value))
        waiting += [subschema.at(step) for step in steps if isinstance(subschema.value[step], dict | list)]
