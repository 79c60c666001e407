"""Proves that no value fits two schemas, which lets `oneOf` be treated as `anyOf`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from tokenmill.text.json_schema.document import TYPES, Document, Subschema

_MAX_DEPTH = 4
_MAX_COMPARISONS = 50_000
_NUMBERS = {"integer", "number"}
_SCALAR_TYPES = {type(None): "null", str: "string", bool: "boolean"}
_BOUND_KEYWORDS = {"string": ("minLength", "maxLength"), "array": ("minItems", "maxItems")}


def identity(value: Any) -> tuple[str, Any]:
    """Returns a key that is equal for values that JSON Schema holds equal: 1 and 1.0, but not 1 and true."""
    if isinstance(value, list):
        return "array", tuple(map(identity, value))
    if isinstance(value, dict):
        return "object", frozenset((key, identity(item)) for key, item in value.items())
    if isinstance(value, int | float) and not isinstance(value, bool):
        return "number" if value % 1 else "integer", value
    return _SCALAR_TYPES[type(value)], value


@dataclass
class Facts:
    """Holds constraints that every value meets if it fits all of a list of subschemas. There may be others."""

    types: set[str] = field(default_factory=lambda: set(TYPES))
    values: set[Any] | None = None
    required: list[str] = field(default_factory=list)
    members: dict[str, list[Subschema]] = field(default_factory=dict)
    items: list[Subschema] = field(default_factory=list)
    first_item: list[Subschema] = field(default_factory=list)
    unions: list[list[Subschema]] = field(default_factory=list)
    keywords: list[dict[str, Any]] = field(default_factory=list)

    @property
    def is_object(self) -> bool:
        """Says whether the schemas are meant for objects: that is their type, or they have none and list properties."""
        return self.types == {"object"} or (len(self.types) == len(TYPES) and bool(self.members))

    def within(self, outer: "Facts") -> "Facts":
        """Adds the types and required keys of the schema that holds this one as a branch."""
        return replace(self, types=self.types & outer.types, required=self.required + outer.required)

    def forbids(self, name: str) -> bool:
        """Says whether an object can never have this key."""
        closed = (keywords for keywords in self.keywords if keywords.get("additionalProperties") is False)
        return any(not (name in schema.get("properties", ()) or schema.get("patternProperties")) for schema in closed)

    def span(self, json_type: str) -> tuple[tuple[float, int], tuple[float, int]]:
        """Returns the lower and upper bound of a number or length, each paired with 1 or -1 if exclusive, else 0."""
        lows, highs = [(-math.inf, 0)], [(math.inf, 0)]
        low, high = _BOUND_KEYWORDS.get(json_type, ("minimum", "maximum"))
        for keywords in self.keywords:
            lows.append((keywords.get(low, -math.inf), 0))
            highs.append((keywords.get(high, math.inf), 0))
            if json_type in _NUMBERS:
                lows.append((keywords.get("exclusiveMinimum", -math.inf), 1))
                highs.append((keywords.get("exclusiveMaximum", math.inf), -1))
        return max(lows), min(highs)

    def excludes_values(self, other: "Facts", json_type: str) -> bool:
        """Says whether the other lists its strings or numbers, and all are outside this one's bounds."""
        low, high = self.span(json_type)
        values = (value for listed_type, value in other.values or () if listed_type == json_type)
        sizes = map(len, values) if json_type == "string" else values
        return other.values is not None and not any(low <= (size, 0) <= high for size in sizes)


def pairs_that_may_meet(labels: list[set[Any] | None]) -> Iterator[tuple[int, int]]:
    """Yields each pair of places that share a label, or of which one has none, without visiting the other pairs."""
    places: dict[object, list[int]] = {}
    unlabelled: list[int] = []
    for place, values in enumerate(labels):
        sharing = {other for value in values or () for other in places.get(value, ())}
        yield from ((other, place) for other in (sorted(sharing.union(unlabelled)) if values else range(place)))
        for value in values or ():
            places.setdefault(value, []).append(place)
        if not values:
            unlabelled.append(place)


class Overlap:
    """Gathers the facts of one document's subschemas and compares them, within a limit on the comparisons."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._known: dict[object, Facts] = {}
        self._comparisons = 0

    def facts(self, subschemas: list[Subschema]) -> Facts:
        key = tuple(subschema.path for subschema in subschemas)
        if key not in self._known:
            facts = Facts()
            for subschema in subschemas:
                for conjunct in self._document.conjuncts(subschema):
                    self._learn(facts, conjunct)
            self._known[key] = facts
        return self._known[key]

    def _learn(self, facts: Facts, subschema: Subschema) -> None:
        keywords = self._document.keywords(subschema)
        facts.keywords.append(keywords)
        if keywords.get("not") in (True, {}):
            facts.types.clear()
        if "type" in keywords:
            facts.types &= {*keywords["type"], *(_NUMBERS if "number" in keywords["type"] else ())}
        for listed in ([keywords["const"]] if "const" in keywords else None, keywords.get("enum")):
            if listed:
                values: set[Any] = set(map(identity, listed))
                facts.values = values if facts.values is None else facts.values & values
                facts.types &= {json_type for json_type, _ in facts.values}
        facts.required += keywords.get("required", ())
        for name in keywords.get("properties", ()):
            facts.members.setdefault(name, []).append(subschema.at("properties", name))
        if isinstance(keywords.get("items"), dict | bool) and "prefixItems" not in keywords:
            facts.items.append(subschema.at("items"))
        if keywords.get("prefixItems"):
            facts.first_item.append(subschema.at("prefixItems", 0))
        facts.unions += [subschema.each(keyword) for keyword in ("anyOf", "oneOf") if keyword in keywords]

    def labels(self, branches: list[Facts]) -> tuple[str | None, list[set[Any] | None]]:
        """Returns the key that tags a union's objects, if there is one, and what each branch's value or tag may be."""
        objects = [branch for branch in branches if branch.is_object]
        for tag in objects[0].members if len(objects) > 1 else ():
            if self._is_tag(tag, objects):
                # An object's schema that gives no type also fits every other kind of value.
                are_typed = all(branch.types == {"object"} for branch in objects)
                others = [branch.values if are_typed and "object" not in branch.types else None for branch in branches]
                pairs = zip(branches, others, strict=True)
                return tag, [self._values(branch, tag) if branch.is_object else values for branch, values in pairs]
        return None, [branch.values for branch in branches]

    def _is_tag(self, name: str, objects: list[Facts]) -> bool:
        """Says whether each object has values of its own for this key, and either requires it or has only one."""
        seen: set[Any] = set()
        for branch in objects:
            values = self._values(branch, name)
            if not values or not seen.isdisjoint(values) or (len(values) > 1 and name not in branch.required):
                return False
            seen |= values
        return True

    def _values(self, branch: Facts, name: str) -> set[Any] | None:
        return self.facts(branch.members.get(name, [])).values

    @property
    def is_exhausted(self) -> bool:
        return self._comparisons > _MAX_COMPARISONS

    def are_disjoint(self, first: Facts, second: Facts, types: set[str], depth: int = 0) -> bool:
        """Says whether no value of these types fits both. It is also false where that cannot be shown."""
        self._comparisons += 1
        if depth > _MAX_DEPTH or self.is_exhausted:
            return False
        if first.values is not None and second.values is not None and first.values.isdisjoint(second.values):
            return True
        shared = types & first.types & second.types
        shared = {json_type for json_type in sorted(shared) if not self._differ(first, second, json_type, depth)}
        if not shared:
            return True
        return any(
            all(self.are_disjoint(self.facts([branch]), other, shared, depth + 1) for branch in branches)
            for one, other in ((first, second), (second, first))
            for branches in one.unions
        )

    def _differ(self, first: Facts, second: Facts, json_type: str, depth: int) -> bool:
        """Says whether the bounds, keys or items of the two leave no value of this type that fits both."""

        def apart(ours: list[Subschema], theirs: list[Subschema]) -> bool:
            return self.are_disjoint(self.facts(ours), self.facts(theirs), set(TYPES), depth + 1)

        if json_type == "object":
            return any(
                first.forbids(name)
                or second.forbids(name)
                or apart(first.members.get(name, []), second.members.get(name, []))
                for name in dict.fromkeys(first.required + second.required)
            )
        if json_type in ("null", "boolean"):
            return False
        lows, highs = zip(first.span(json_type), second.span(json_type), strict=True)
        if max(lows) > min(highs):
            return True
        if json_type == "array":
            return max(lows)[0] > 0 and apart(first.items + first.first_item, second.items + second.first_item)
        return first.excludes_values(second, json_type) or second.excludes_values(first, json_type)
