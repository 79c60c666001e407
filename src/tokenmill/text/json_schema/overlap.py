"""Proves that no value fits two schemas, which lets `oneOf` be treated as `anyOf`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from tokenmill.text.json_schema.document import TYPES, Document, Subschema

_MAX_DEPTH = 4
_MAX_COMPARISONS = 50_000
_NUMBERS = {"integer", "number"}
_MEASURES = {"string": "Length", "array": "Items"}


def identity(value: Any) -> tuple[str, Any]:
    """Equal for values that JSON Schema holds equal: 1 and 1.0, but not 1 and true."""
    if isinstance(value, list):
        return "array", tuple(map(identity, value))
    if isinstance(value, dict):
        return "object", frozenset((key, identity(own)) for key, own in value.items())
    if isinstance(value, int | float) and not isinstance(value, bool):
        return "number" if value % 1 else "integer", value
    return "null" if value is None else "string" if isinstance(value, str) else "boolean", value


@dataclass
class Facts:
    """Some of what holds for each value that fits all of a list of schemas."""

    types: set[str] = field(default_factory=lambda: set(TYPES))
    values: set[Any] | None = None
    required: list[str] = field(default_factory=list)
    members: dict[str, list[Subschema]] = field(default_factory=dict)
    items: list[Subschema] = field(default_factory=list)
    first_item: list[Subschema] = field(default_factory=list)
    choices: list[list[Subschema]] = field(default_factory=list)
    keywords: list[dict[str, Any]] = field(default_factory=list)

    @property
    def is_object(self) -> bool:
        """Says whether the schemas are meant for objects: that is their type, or they have none and list properties."""
        return self.types == {"object"} or (len(self.types) == len(TYPES) and bool(self.members))

    def within(self, outer: "Facts") -> "Facts":
        """Adds the types and required keys of the schema that holds this one as a branch."""
        return replace(self, types=self.types & outer.types, required=self.required + outer.required)

    def forbids(self, name: str) -> bool:
        closed = (own for own in self.keywords if own.get("additionalProperties") is False)
        return any(name not in own.get("properties", ()) and not own.get("patternProperties") for own in closed)

    def span(self, kind: str) -> tuple[tuple[float, int], tuple[float, int]]:
        """The least and the most, of a number or a length. The second of each pair nudges an exclusive bound."""
        lows, highs = [(-math.inf, 0)], [(math.inf, 0)]
        low, high = (f"min{_MEASURES[kind]}", f"max{_MEASURES[kind]}") if kind in _MEASURES else ("minimum", "maximum")
        for own in self.keywords:
            lows.append((own.get(low, -math.inf), 0))
            highs.append((own.get(high, math.inf), 0))
            if kind in _NUMBERS:
                lows.append((own.get("exclusiveMinimum", -math.inf), 1))
                highs.append((own.get("exclusiveMaximum", math.inf), -1))
        return max(lows), min(highs)

    def excludes_values(self, other: "Facts", kind: str) -> bool:
        """Says whether the other lists its strings or numbers, and all are outside this one's bounds."""
        low, high = self.span(kind)
        sizes = (len(value) if kind == "string" else value for own, value in other.values or () if own == kind)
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
    def __init__(self, document: Document) -> None:
        self._document = document
        self._known: dict[object, Facts] = {}
        self._comparisons = 0

    def facts(self, parts: list[Subschema]) -> Facts:
        key = tuple(part.path for part in parts)
        if key not in self._known:
            facts = Facts()
            for part in parts:
                for conjunct in self._document.conjuncts(part):
                    self._learn(facts, conjunct)
            self._known[key] = facts
        return self._known[key]

    def _learn(self, facts: Facts, part: Subschema) -> None:
        own = self._document.keywords(part)
        facts.keywords.append(own)
        if own.get("not") in (True, {}):
            facts.types.clear()
        if "type" in own:
            facts.types &= {*own["type"], *(_NUMBERS if "number" in own["type"] else ())}
        for listed in ([own["const"]] if "const" in own else None, own.get("enum")):
            if listed:
                values: set[Any] = set(map(identity, listed))
                facts.values = values if facts.values is None else facts.values & values
                facts.types &= {kind for kind, _ in facts.values}
        facts.required += own.get("required", ())
        for name in own.get("properties", ()):
            facts.members.setdefault(name, []).append(part.at("properties", name))
        if isinstance(own.get("items"), dict | bool) and "prefixItems" not in own:
            facts.items.append(part.at("items"))
        if own.get("prefixItems"):
            facts.first_item.append(part.at("prefixItems", 0))
        facts.choices += [part.each(keyword) for keyword in ("anyOf", "oneOf") if keyword in own]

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
        """Among values of these types. False where it cannot be shown."""
        self._comparisons += 1
        if depth > _MAX_DEPTH or self.is_exhausted:
            return False
        if first.values is not None and second.values is not None and first.values.isdisjoint(second.values):
            return True
        shared = types & first.types & second.types
        if not (shared := {kind for kind in sorted(shared) if not self._differ(first, second, kind, depth)}):
            return True
        return any(
            all(self.are_disjoint(self.facts([branch]), other, shared, depth + 1) for branch in branches)
            for one, other in ((first, second), (second, first))
            for branches in one.choices
        )

    def _differ(self, first: Facts, second: Facts, kind: str, depth: int) -> bool:
        def apart(ours: list[Subschema], theirs: list[Subschema]) -> bool:
            return self.are_disjoint(self.facts(ours), self.facts(theirs), set(TYPES), depth + 1)

        if kind == "object":
            return any(
                first.forbids(name)
                or second.forbids(name)
                or apart(first.members.get(name, []), second.members.get(name, []))
                for name in dict.fromkeys(first.required + second.required)
            )
        if kind in ("null", "boolean"):
            return False
        lows, highs = zip(first.span(kind), second.span(kind), strict=True)
        if max(lows) > min(highs):
            return True
        if kind == "array":
            return max(lows)[0] > 0 and apart(first.items + first.first_item, second.items + second.first_item)
        return first.excludes_values(second, kind) or second.excludes_values(first, kind)
