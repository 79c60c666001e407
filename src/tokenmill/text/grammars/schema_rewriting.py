"""Rewrites a JSON schema in the keywords that llguidance enforces. What fits the result fits the original."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import combinations, permutations
from typing import Any

from tokenmill.errors import InvalidInputError
from tokenmill.text.grammars.patterns import MAX_REPEATS, whole_regex
from tokenmill.text.json_schema.document import Document, Path, SchemaError, Subschema
from tokenmill.text.json_schema.overlap import Facts, Overlap, identity, pairs_that_may_meet

MAX_SCHEMAS = 10_000
MAX_NESTING = 32
MAX_DEPTH = 100  # through references too; llguidance recurses as deeply on a native stack
MAX_PROPERTIES = 1000
MAX_COUNTED_PROPERTIES = 160  # under minProperties, the grammar grows with their square
MAX_ITEMS = 4096
MAX_UNIQUE_ARRAYS = 512
MAX_NUMBER = 2**53 - 1  # llguidance keeps numbers as doubles

_FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
# llguidance's formats leave these parts without an end, so a model that has missed the @ or the colon never gets out.
_FORMAT_BOUNDS = {
    "email": "^[^@]{1,64}@[^@]{1,253}$",  # the lengths that mail and DNS allow
    "hostname": "^.{1,253}$",
    "uri": "^[^:]{1,128}:.*$",
    **dict.fromkeys(("date-time", "time"), r"^[^.]*(?:\.[0-9]{1,12}[^0-9].*)?$"),
}
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_APPLICATORS = ("$ref", "allOf", "anyOf", "oneOf", *_DEPENDENCIES)
_STRUCTURE = {"properties", "patternProperties", "additionalProperties", "required", "items", "prefixItems"}
_OPENING = ("additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames", "const", "enum")
_ENUMERATING = {"enum", "type", "$ref", "allOf"}
_NOTHING: tuple[object, ...] = (True, {})  # as the value of `not`

Schema = dict[str, Any]


@dataclass
class Rewritten:
    """Says where each piece of the result came from, so that an error can."""

    path: Path
    schema: Schema | bool = True
    own: Schema = field(default_factory=dict)  # without the applicators
    inner: list["Rewritten"] = field(default_factory=list)


class Rewriter:
    def __init__(self, document: Document) -> None:
        self.definitions: dict[str, Rewritten] = {}
        self._document = document
        self._overlap = Overlap(document)
        self._names: dict[tuple[Path, bool], str] = {}
        self._stack = [Rewritten(())]
        self._nesting = self._count = 0
        self._errors: list[SchemaError] = []
        self._rewrite(document.root, False)
        if self._errors:
            first = self._errors[0]
            raise SchemaError(first.field, first.problem, locations=[error.locations[0] for error in self._errors])
        [self.root] = self._stack[0].inner

    def _rewrite(self, part: Subschema, is_shared: bool) -> Schema | bool:
        """`is_shared` says that other schemas describe the same value, and may list more properties."""
        self._count += 1
        if self._count > MAX_SCHEMAS:
            self._document.refuse((), f"has over {MAX_SCHEMAS} schemas within it")
        is_too_deep = self._nesting > MAX_NESTING or len(self._stack) > MAX_DEPTH
        result = Rewritten(part.path)
        self._stack[-1].inner.append(result)
        self._stack.append(result)
        self._nesting += 1
        try:
            if is_too_deep and part.value is not True:
                self._document.refuse(part.path, f"is over {MAX_NESTING} schemas deep, or {MAX_DEPTH} through $ref")
            result.schema = self._combined(part, is_shared, result)
        except SchemaError as error:
            self._errors.append(error)  # and go on, so that one pass finds the faults of all subschemas
        self._nesting -= 1
        self._stack.pop()
        return result.schema

    def _combined(self, part: Subschema, is_shared: bool, result: Rewritten) -> Schema | bool:
        own = self._document.keywords(part)
        if own.get("not") in _NOTHING:
            return False
        self._refuse_unsupported(part, own)
        sources = len(own.get("allOf", ())) + sum(key in own for key in (*_APPLICATORS, "const", "enum"))
        is_composed = sources - ("allOf" in own) + (not _STRUCTURE.isdisjoint(own)) > 1
        shares = is_shared or is_composed
        result.own = self._scalars(part, own) | self._array(part, own, shares) | self._object(part, own, shares)
        # Keys are written in the order in which these pieces list them.
        pieces: list[Schema | bool] = [] if "properties" in own else [result.own]
        for keyword in own:
            pieces += [result.own] if keyword == "properties" else self._applied(part, keyword, shares)
        pieces += [piece for keyword in _DEPENDENCIES for piece in self._dependencies(part, own, keyword)]
        if not is_shared and (is_composed or "properties" in own) and (names := self._listed_names(part)):
            if is_composed:
                pieces.append({"properties": dict.fromkeys(names, True), "additionalProperties": False})
            else:
                self._close(result.own, names)
        pieces = [piece for piece in pieces if piece not in (True, {})]
        return {"allOf": pieces} if len(pieces) > 1 else pieces[0] if pieces else True

    def _refuse_unsupported(self, part: Subschema, own: Schema) -> None:
        is_applied = any(keyword in own for keyword in _APPLICATORS)
        unsupported = {
            "not": own.get("not") is not False,
            "if": "then" in own or "else" in own,
            "contains": part.value is not True and part.value.get("minContains") != 0,
            "unevaluatedItems": is_applied and own.get("unevaluatedItems") not in (True, {}),
            "unevaluatedProperties": is_applied and own.get("unevaluatedProperties") not in (True, {}),
            **dict.fromkeys(("$dynamicRef", "$recursiveRef", "divisibleBy"), True),
        }
        for keyword in own:
            if unsupported.get(keyword) or (keyword == "contains" and "maxContains" in part.value):
                self._document.refuse((*part.path, keyword), "cannot be enforced; leave it out or use anyOf")

    def _applied(self, part: Subschema, keyword: str, is_shared: bool) -> list[Schema | bool]:
        match keyword:
            case "$ref":
                return [self._reference(self._document.target(part), is_shared)]
            case "allOf":
                return [self._rewrite(branch, is_shared) for branch in part.each(keyword)]
            case "anyOf":
                return [{"anyOf": [self._rewrite(branch, is_shared) for branch in part.each(keyword)]}]
            case "oneOf":
                return [{"anyOf": list(self._exclusive_branches(part, is_shared))}]
        return []

    def _reference(self, target: Subschema, is_shared: bool) -> Schema:
        if (name := self._names.get((target.path, is_shared))) is None:
            name = self._names[target.path, is_shared] = f"d{len(self._names)}"
            nesting, self._nesting = self._nesting, 0
            self._rewrite(target, is_shared)
            self._nesting = nesting
            self.definitions[name] = self._stack[-1].inner[-1]
        return {"$ref": f"#/$defs/{name}"}

    def _exclusive_branches(self, part: Subschema, is_shared: bool) -> Iterator[Schema | bool]:
        """Objects that might fit two branches are kept apart by requiring their tag, or leaving out the other's key."""
        branches, outer = part.each("oneOf"), self._overlap.facts([part])
        written = [self._rewrite(branch, is_shared) for branch in branches]
        facts = [self._overlap.facts([branch]).within(outer) for branch in branches]
        tag, labels = self._overlap.labels(facts)
        narrowing: list[Schema] = [{} for _ in branches]
        for place, branch in enumerate(facts):
            if tag is not None and branch.is_object and (tag not in branch.required or branch.types != {"object"}):
                narrowing[place]["required"] = [tag]
        for pair in pairs_that_may_meet(labels):
            if self._overlap.are_disjoint(facts[pair[0]], facts[pair[1]], outer.types):
                continue
            if self._overlap.is_exhausted:
                problem = "has too many branches to compare; use anyOf, or require a const in each"
                self._document.refuse((*part.path, "oneOf"), problem)
            for ours, theirs in (pair, pair[::-1]):
                used = {*facts[ours].required, *facts[ours].members}
                key = next((name for name in facts[theirs].required if name not in used), None)
                if key is None or "object" not in facts[ours].types:
                    problem = (
                        f"cannot be enforced, as no type, value, range or key tells branch {pair[0]} from {pair[1]}"
                    )
                    self._document.refuse((*part.path, "oneOf"), f"{problem}; use anyOf, or require a const in each")
                narrowing[ours].setdefault("properties", {})[key] = False
        for schema, keywords in zip(written, narrowing, strict=True):
            yield {"allOf": [schema, {"type": "object", **keywords}]} if keywords else schema

    def _dependencies(self, part: Subschema, own: Schema, keyword: str) -> Iterator[Schema]:
        for name, needed in own.get(keyword, {}).items():
            if isinstance(needed, list) and all(isinstance(other, str) for other in needed):
                then: Schema | bool = {"required": needed}
            else:
                then = self._rewrite(part.at(keyword, name), True)
            yield {"anyOf": [{"properties": {name: False}}, {"allOf": [{"required": [name]}, then]}]}

    def _scalars(self, part: Subschema, own: Schema) -> Schema:
        result: Schema = {key: own[key] for key in ("type", "multipleOf", "const", "enum") if key in own}
        if "enum" in own and {identity(value)[0] for value in own["enum"]} <= set(own.get("type", ())):
            result.pop("type", None)  # the list says it all, and llguidance cannot intersect a long one
        for keyword in ("const", "enum"):
            if _has_huge_number(own.get(keyword)):
                self._document.refuse((*part.path, keyword), f"has a number beyond {MAX_NUMBER}")
        for keyword, sign in (("minimum", 1), ("exclusiveMinimum", 1), ("maximum", -1), ("exclusiveMaximum", -1)):
            if keyword in own:
                if own[keyword] * sign > MAX_NUMBER:
                    self._document.refuse((*part.path, keyword), f"allows only numbers beyond {MAX_NUMBER}")
                result[keyword] = max(-MAX_NUMBER, min(own[keyword], MAX_NUMBER))
        if own.get("format") in _FORMATS:
            result["format"] = own["format"]
        if "pattern" in own:
            result["pattern"] = self._pattern((*part.path, "pattern"), own["pattern"])
        elif own.get("format") in _FORMAT_BOUNDS:
            result["pattern"] = _FORMAT_BOUNDS[own["format"]]
        return result | self._counts(part, own, "Length", MAX_REPEATS)

    def _pattern(self, path: Path, pattern: str) -> str:
        try:
            return f"^{whole_regex('pattern', pattern, is_searched=True)}$"
        except InvalidInputError as error:
            self._document.refuse(path, error.problem)

    def _counts(self, part: Subschema, own: Schema, measure: str, limit: int) -> Schema:
        if own.get(f"min{measure}", 0) > limit:
            self._document.refuse((*part.path, f"min{measure}"), f"must be at most {limit}")
        return {key: min(int(own[key]), limit) for key in (f"min{measure}", f"max{measure}") if key in own}

    def _array(self, part: Subschema, own: Schema, is_shared: bool) -> Schema:
        result = self._counts(part, own, "Items", MAX_ITEMS)
        is_tuple = isinstance(own.get("items"), list)
        if is_tuple and "prefixItems" in own:
            self._document.refuse((*part.path, "items"), "must be one schema where there are prefixItems")
        first, rest = ("items", "additionalItems") if is_tuple else ("prefixItems", "items")
        if first in own:
            result["prefixItems"] = [self._rewrite(item, is_shared) for item in part.each(first)]
        if keyword := next((key for key in (rest, "unevaluatedItems") if key in own), None):
            result["items"] = self._rewrite(part.at(keyword), is_shared)
        most = len(own.get(first, ())) if result.get("items") is False else own.get("maxItems", math.inf)
        if own.get("uniqueItems") and most > 1 and "array" in own.get("type", ["array"]):
            others = [{"type": kind} for kind in own.get("type", ()) if kind != "array"]
            items = self._overlap.facts(self._overlap.facts([part]).items)
            result["anyOf"] = [{"enum": self._unique_arrays(part, own, items)}, *others]
            is_plain = all(rules.keys() <= _ENUMERATING for rules in items.keywords)
            if is_plain and items.values and "items" in own and first not in own:
                result.pop("items", None)  # the list says it all, and llguidance is slow to intersect the two
        return result

    def _unique_arrays(self, part: Subschema, own: Schema, items: Facts) -> list[list[Any]]:
        """In any order while that keeps the list short, and otherwise in the enum's."""
        listed = next((keywords["enum"] for keywords in items.keywords if "enum" in keywords), None)
        listed = listed or ([True, False] if items.types == {"boolean"} else [])
        distinct: dict[Any, Any] = {identity(value): value for value in listed}
        fitting = {key for key in items.values or distinct if key[0] in items.types}
        values = [value for key, value in distinct.items() if key in fitting]
        sizes = range(int(own.get("minItems", 0)), min(len(values), int(own.get("maxItems", MAX_ITEMS))) + 1)
        if values and len(values) <= MAX_UNIQUE_ARRAYS:
            for count, arrange in ((math.perm, permutations), (math.comb, combinations)):
                if sum(count(len(values), size) for size in sizes) <= MAX_UNIQUE_ARRAYS:
                    return [list(array) for size in sizes for array in arrange(values, size)]
        problem = "can be enforced only with maxItems 1, or with items from an enum of up to 9 values; leave it out"
        self._document.refuse((*part.path, "uniqueItems"), problem)

    def _object(self, part: Subschema, own: Schema, is_shared: bool) -> Schema:
        result = self._counts(part, own, "Properties", MAX_PROPERTIES)
        for keyword in ("properties", "required"):
            if len(own.get(keyword, ())) > MAX_PROPERTIES:
                self._document.refuse((*part.path, keyword), f"has over {MAX_PROPERTIES} names")
        if "required" in own:
            result["required"] = own["required"]
        if names := own.get("properties"):
            result["properties"] = {name: self._rewrite(part.at("properties", name), is_shared) for name in names}
        for pattern in own.get("patternProperties", ()):
            inner = part.at("patternProperties", pattern)
            patterns, key = result.setdefault("patternProperties", {}), self._pattern(inner.path, pattern)
            member = self._rewrite(inner, is_shared or bool(names))
            patterns[key] = {"allOf": [patterns[key], member]} if key in patterns else member
        if other := next((key for key in ("additionalProperties", "unevaluatedProperties") if key in own), None):
            result["additionalProperties"] = self._rewrite(part.at(other), is_shared)
        if own.get("minProperties", 0) > len(own.get("required", ())) + 1:  # a model could reach it by repeating a key
            self._document.refuse((*part.path, "minProperties"), "can be at most 1 more than the keys in required")
        if own.get("minProperties", 0) > len(own.get("required", ())) and len(names or ()) > MAX_COUNTED_PROPERTIES:
            problem = f"can be enforced only with up to {MAX_COUNTED_PROPERTIES} properties; require one of them"
            self._document.refuse((*part.path, "minProperties"), problem)
        if "propertyNames" in own:
            self._restrict_names(part.at("propertyNames"), result)
        return result

    def _restrict_names(self, part: Subschema, result: Schema) -> None:
        rules = [
            (key, value)
            for conjunct in self._document.conjuncts(part)
            for key, value in self._document.keywords(conjunct).items()
            if key not in ("$ref", "allOf") and not (key == "type" and "string" in value)
        ]
        if not rules:
            return
        is_map = result.keys().isdisjoint(("properties", "patternProperties"))
        member = result.get("additionalProperties", True)
        match rules:
            case [("enum", names)] if is_map and len(names) <= MAX_PROPERTIES:
                result["properties"] = {name: member for name in names if isinstance(name, str)}
            case [("pattern", pattern)] if is_map:
                result["patternProperties"] = {self._pattern((*part.path, "pattern"), pattern): member}
            case _:
                self._document.refuse(part.path, "can be enforced only as one enum or pattern, without properties")
        result["additionalProperties"] = False

    def _listed_names(self, root: Subschema) -> list[str]:
        """All the keys that the schemas of one object mention, or none if they ask for others too."""
        names: dict[str, None] = {}
        seen: set[Path] = set()
        waiting, has_properties = [root], False
        while waiting:
            for part in self._document.conjuncts(waiting.pop()):
                if part.path in seen or not (own := self._document.keywords(part)):
                    continue
                seen.add(part.path)
                if any(own.get(key, False) is not False for key in _OPENING) or any(map(own.get, _DEPENDENCIES[::2])):
                    return []
                needed = (own for own in own.get("dependentRequired", {}).values() if isinstance(own, list))
                names |= dict.fromkeys([*own.get("properties", ()), *own.get("required", ())])
                names |= {name: None for group in needed for name in group if isinstance(name, str)}
                if own.get("minProperties", 0) > len(names):
                    return []
                has_properties |= bool(own.get("properties"))
                waiting += [branch for key in ("anyOf", "oneOf") if key in own for branch in part.each(key)]
                waiting += [part.at(key) for key in ("then", "else") if key in own]
        return list(names) if has_properties else []

    @staticmethod
    def _close(schema: Schema, names: list[str]) -> None:
        """Small models make up keys for as long as they may."""
        if schema.get("additionalProperties") is not False:
            schema["properties"] |= {name: True for name in names if name not in schema["properties"]}
            schema["additionalProperties"] = False
        if schema.get("maxProperties", 0) >= len(names):
            del schema["maxProperties"]


def _has_huge_number(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_huge_number, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and abs(value) > MAX_NUMBER
