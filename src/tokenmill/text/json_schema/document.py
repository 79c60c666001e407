"""A JSON schema as its author wrote it: checks each part's keywords, updates old spellings and follows references."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, NoReturn
from urllib.parse import unquote, urljoin

from tokenmill.errors import InvalidInputError

Path = tuple[str | int, ...]
TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")


def _is_schema(value: object) -> bool:
    return isinstance(value, dict | bool)


def _is_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_type(value: object) -> bool:
    return all(name in TYPES for name in (value if isinstance(value, list) and value else [value]))


# Any other keyword is an annotation or unknown, and says nothing about what is valid.
_SHAPES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    keyword: (wanted, fits)
    for keywords, wanted, fits in (
        ("type", f"one or more of {', '.join(TYPES)}", _is_type),
        ("enum allOf anyOf oneOf", "a list that is not empty", lambda value: isinstance(value, list) and value != []),
        ("prefixItems", "a list", lambda value: isinstance(value, list)),
        ("items", "a schema", lambda value: _is_schema(value) or isinstance(value, list)),
        ("additionalItems additionalProperties propertyNames not if then else contains", "a schema", _is_schema),
        ("unevaluatedItems unevaluatedProperties", "a schema", _is_schema),
        (
            "properties patternProperties dependencies dependentRequired dependentSchemas",
            "an object",
            lambda value: isinstance(value, dict),
        ),
        ("required", "a list of names", lambda value: _is_names(value) or isinstance(value, bool)),
        ("$ref $dynamicRef $recursiveRef pattern format", "text", lambda value: isinstance(value, str)),
        ("uniqueItems", "true or false", lambda value: isinstance(value, bool)),
        ("minimum maximum", "a number", _is_number),
        ("exclusiveMinimum exclusiveMaximum", "a number", lambda value: isinstance(value, int | float)),
        ("multipleOf divisibleBy", "a number above 0", lambda value: _is_number(value) and value > 0),
        (
            "minLength maxLength minItems maxItems minProperties maxProperties",
            "a whole number, 0 or more",
            lambda value: _is_number(value) and value >= 0 and value % 1 == 0,
        ),
    )
    for keyword in keywords.split()
}


class Location(NamedTuple):
    """A keyword of the subschema at `path`, or with None all of that subschema."""

    path: Path
    keyword: str | None


class SchemaError(InvalidInputError):
    """A schema is malformed or cannot be enforced. The message is about the first of `locations`."""

    def __init__(self, field: str, cause: str, fix: str = "", *, locations: Sequence[Location] = ()) -> None:
        super().__init__(field, cause, fix)
        self.locations = locations


@dataclass(frozen=True)
class Subschema:
    """A schema within the document."""

    path: Path
    value: Any

    def at(self, *steps: str | int) -> "Subschema":
        value = self.value
        for step in steps:
            value = value[step]
        return Subschema(self.path + steps, value)

    def each(self, keyword: str) -> list["Subschema"]:
        return [self.at(keyword, place) for place in range(len(self.value.get(keyword) or ()))]


class Document:
    def __init__(self, field: str, value: object, *, is_lenient: bool = False) -> None:
        """A lenient one passes over keywords of the wrong shape."""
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

    def refuse(self, path: Path, problem: str) -> NoReturn:
        raise SchemaError(self.field_at(path), problem, locations=[self.locate(path)])

    def locate(self, path: Path) -> Location:
        """Finds the innermost subschema on a path, among those that have been read, and its keyword on that path."""
        length = next((length for length in range(len(path), 0, -1) if path[:length] in self._subschemas), 0)
        return Location(path[:length], str(path[length]) if length < len(path) else None)

    def keywords(self, part: Subschema) -> dict[str, Any]:
        """Those that bear on validity, each of the right shape. `type` is a list."""
        if part.path not in self._keywords:
            self._subschemas.add(part.path)
            self._keywords[part.path] = self._read(part)
        return self._keywords[part.path]

    def _read(self, part: Subschema) -> dict[str, Any]:
        if isinstance(part.value, bool):
            return {} if part.value else {"not": True}
        if not isinstance(part.value, dict):
            self.refuse(part.path, f"must be a JSON schema, as an object or true, not {json.dumps(part.value)[:60]}")
        # Some generators write null for each keyword that is not set.
        own = {
            key: value for key, value in part.value.items() if key == "const" or (key in _SHAPES and value is not None)
        }
        for keyword in [key for key, value in own.items() if key != "const" and not _SHAPES[key][1](value)]:
            given = json.dumps(own.pop(keyword))[:60]
            if not self._is_lenient:
                self.refuse((*part.path, keyword), f"must be {_SHAPES[keyword][0]}, not {given}")
        if "type" in own:
            types = own["type"] if isinstance(own["type"], list) else [own["type"]]
            own["type"] = list(dict.fromkeys(types + ["null"] * (part.value.get("nullable") is True)))
        for exclusive, inclusive in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if isinstance(own.get(exclusive), bool) and own.pop(exclusive) and inclusive in own:
                own[exclusive] = own.pop(inclusive)
        if "divisibleBy" in own and "multipleOf" not in own:
            own["multipleOf"] = own.pop("divisibleBy")
        listed = own.pop("required", None)
        members = own.get("properties", {}).items()
        marked = [name for name, member in members if isinstance(member, dict) and member.get("required") is True]
        if required := (listed if isinstance(listed, list) else []) + marked:
            own["required"] = list(dict.fromkeys(required))
        return own

    def conjuncts(self, part: Subschema) -> list[Subschema]:
        """The part, and all that `$ref` and `allOf` hold the same value to."""
        found, waiting = {}, [part]
        while waiting:
            if (part := waiting.pop()).path not in found:
                found[part.path] = part
                if own := self.keywords(part):
                    waiting += part.each("allOf")[::-1] if "allOf" in own else []
                    waiting += [self.target(part)] if "$ref" in own else []
        return list(found.values())

    def target(self, part: Subschema) -> Subschema:
        """What its `$ref` points to."""
        reference, path = part.value["$ref"], (*part.path, "$ref")
        address, _, fragment = reference.partition("#")
        base = self._address_of(part.path)
        address, fragment = _joined(base, address), unquote(fragment)
        found = self.root if address == self._address_of(()) else self._named.get((address, ""))
        if found is None:
            self.refuse(path, f"points outside the schema, to {reference[:200]!r}, which is not fetched; use $defs")
        if fragment and not fragment.startswith("/"):
            found, fragment = self._named.get((address, fragment)), ""
        for step in fragment.split("/")[1:]:
            found = found and _child(found, step.replace("~1", "/").replace("~0", "~"))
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
        """By address and anchor."""
        named: dict[tuple[str, str], Subschema] = {}
        for part in _objects(self.root):
            address, old_anchor = _id_of(part.value)
            anchors = [anchor for anchor in (old_anchor, part.value.get("$anchor")) if anchor and type(anchor) is str]
            for anchor in anchors + [""] * bool(address):
                named.setdefault((self._address_of(part.path), anchor), part)
        return named


def _id_of(value: object) -> tuple[str, str]:
    name = value.get("$id") if isinstance(value, dict) else None
    return name.partition("#")[::2] if isinstance(name, str) else ("", "")


def _joined(base: str, address: str) -> str:
    try:
        return urljoin(base, address) if address else base
    except ValueError:
        return address


def _child(part: Subschema, step: str) -> Subschema | None:
    if isinstance(part.value, dict):
        return part.at(step) if step in part.value else None
    is_index = isinstance(part.value, list) and step.isdecimal() and len(step) < 9 and int(step) < len(part.value)
    return part.at(int(step)) if is_index else None


def _objects(root: Subschema) -> Iterator[Subschema]:
    waiting = [root]
    while waiting:
        part = waiting.pop()
        if isinstance(part.value, dict):
            yield part
        steps = part.value if isinstance(part.value, dict) else range(len(part.value))
        waiting += [part.at(step) for step in steps if isinstance(part.value[step], dict | list)]
