"""Rewrites a JSON schema in the keywords that llguidance enforces. What fits the result fits the original.

Throughout, `source` is the subschema being rewritten, and `keywords` are its checked keywords.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations, permutations
from typing import Any, NoReturn

from tokenmill.errors import InvalidInputError
from tokenmill.request_memory import check_cancelled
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
_CONSTRAINTS = {"$ref", "anyOf", "oneOf", "const", "enum", *_DEPENDENCIES}
# With any of these, an object may have keys that `properties` does not list.
_OPEN_KEYS = ("additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames", "const", "enum")
_ENUMERATING = {"enum", "type", "$ref", "allOf"}
_ONE_OF_FIX = "use anyOf, or require a const in each"
_NOTHING: tuple[object, ...] = (True, {})  # as the value of `not`

Schema = dict[str, Any]


@dataclass
class Rewritten:
    """Holds a rewritten subschema with the path that it came from, so that an error can name its place."""

    path: Path
    schema: Schema | bool = True
    local: Schema = field(default_factory=dict)  # the keywords other than applicators such as `$ref` and `allOf`
    inner: list["Rewritten"] = field(default_factory=list)


class Rewriter:
    """Rewrites one document into `root` and `definitions`, or raises with the locations of all its faults."""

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
            first, locations = self._errors[0], [error.locations[0] for error in self._errors]
            raise SchemaError(first.field, first.cause, first.fix, locations=locations)
        [self.root] = self._stack[0].inner

    def _rewrite(self, source: Subschema, is_shared: bool) -> Schema | bool:
        """Rewrites a subschema. `is_shared` says that others describe the same value, and may list more properties."""
        check_cancelled()
        self._count += 1
        if self._count > MAX_SCHEMAS:
            self._document.refuse((), f"has over {MAX_SCHEMAS} schemas within it")
        is_too_deep = self._nesting > MAX_NESTING or len(self._stack) > MAX_DEPTH
        result = Rewritten(source.path)
        self._stack[-1].inner.append(result)
        self._stack.append(result)
        self._nesting += 1
        try:
            if is_too_deep and source.value is not True:
                self._document.refuse(source.path, f"is over {MAX_NESTING} schemas deep, or {MAX_DEPTH} through $ref")
            result.schema = self._combined(source, is_shared, result)
        except SchemaError as error:
            self._errors.append(error)  # the pass goes on, to find the faults of all subschemas
        self._nesting -= 1
        self._stack.pop()
        return result.schema

    def _combined(self, source: Subschema, is_shared: bool, result: Rewritten) -> Schema | bool:
        keywords = self._document.keywords(source)
        if keywords.get("not") in _NOTHING:
            return False
        self._refuse_unsupported(source, keywords)
        # The value is composed if constraints come from several places, of which this subschema's structure is one.
        constraints = [*keywords.get("allOf", ()), *(keywords.keys() & _CONSTRAINTS)]
        is_composed = len(constraints) > (1 if _STRUCTURE.isdisjoint(keywords) else 0)
        shares = is_shared or is_composed
        result.local = self._scalars(source, keywords) | self._array(source, keywords, shares)
        result.local |= self._object(source, keywords, shares)
        # Keys are written in the order in which these pieces list them.
        pieces: list[Schema | bool] = [] if "properties" in keywords else [result.local]
        for keyword in keywords:
            pieces += [result.local] if keyword == "properties" else self._applied(source, keyword, shares)
        pieces += [piece for keyword in _DEPENDENCIES for piece in self._dependencies(source, keywords, keyword)]
        if not is_shared and (is_composed or "properties" in keywords) and (names := self._listed_names(source)):
            if is_composed:
                pieces.append({"properties": dict.fromkeys(names, True), "additionalProperties": False})
            else:
                self._close(result.local, names)
        return all_of([piece for piece in pieces if piece not in (True, {})])

    def _refuse(self, source: Subschema, keyword: str, cause: str, fix: str = "") -> NoReturn:
        self._document.refuse((*source.path, keyword), cause, fix)

    def _refuse_unsupported(self, source: Subschema, keywords: Schema) -> None:
        is_applied = any(keyword in keywords for keyword in _APPLICATORS)
        unsupported = {
            "not": keywords.get("not") is not False,
            "if": "then" in keywords or "else" in keywords,
            "contains": source.value is not True and source.value.get("minContains") != 0,
            "unevaluatedItems": is_applied and keywords.get("unevaluatedItems") not in (True, {}),
            "unevaluatedProperties": is_applied and keywords.get("unevaluatedProperties") not in (True, {}),
            **dict.fromkeys(("$dynamicRef", "$recursiveRef", "divisibleBy"), True),
        }
        for keyword in keywords:
            if unsupported.get(keyword) or (keyword == "contains" and "maxContains" in source.value):
                self._refuse(source, keyword, "cannot be enforced", "leave it out or use anyOf")

    def _applied(self, source: Subschema, keyword: str, is_shared: bool) -> list[Schema | bool]:
        match keyword:
            case "$ref":
                return [self._reference(self._document.target(source), is_shared)]
            case "allOf":
                return [self._rewrite(branch, is_shared) for branch in source.each(keyword)]
            case "anyOf":
                return [{"anyOf": [self._rewrite(branch, is_shared) for branch in source.each(keyword)]}]
            case "oneOf":
                return [{"anyOf": list(self._exclusive_branches(source, is_shared))}]
        return []

    def _reference(self, target: Subschema, is_shared: bool) -> Schema:
        if (name := self._names.get((target.path, is_shared))) is None:
            name = self._names[target.path, is_shared] = f"d{len(self._names)}"
            nesting, self._nesting = self._nesting, 0
            self._rewrite(target, is_shared)
            self._nesting = nesting
            self.definitions[name] = self._stack[-1].inner[-1]
        return {"$ref": f"#/$defs/{name}"}

    def _exclusive_branches(self, source: Subschema, is_shared: bool) -> Iterator[Schema | bool]:
        """Yields the branches of a `oneOf`, narrowed so that no value fits two.

        Objects that might fit two are kept apart by requiring their tag, or by forbidding the other branch's key.
        """
        branches, outer = source.each("oneOf"), self._overlap.facts([source])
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
                self._refuse(source, "oneOf", "has too many branches to compare", _ONE_OF_FIX)
            for ours, theirs in (pair, pair[::-1]):
                used = {*facts[ours].required, *facts[ours].members}
                key = next((name for name in facts[theirs].required if name not in used), None)
                if key is None or "object" not in facts[ours].types:
                    cause = f"cannot be enforced, as no type, value, range or key tells branch {pair[0]} from {pair[1]}"
                    self._refuse(source, "oneOf", cause, _ONE_OF_FIX)
                narrowing[ours].setdefault("properties", {})[key] = False
        for schema, extra in zip(written, narrowing, strict=True):
            yield {"allOf": [schema, {"type": "object", **extra}]} if extra else schema

    def _dependencies(self, source: Subschema, keywords: Schema, keyword: str) -> Iterator[Schema]:
        for name, needed in keywords.get(keyword, {}).items():
            if isinstance(needed, list) and all(isinstance(other, str) for other in needed):
                then: Schema | bool = {"required": needed}
            else:
                then = self._rewrite(source.at(keyword, name), True)
            yield {"anyOf": [{"properties": {name: False}}, {"allOf": [{"required": [name]}, then]}]}

    def _scalars(self, source: Subschema, keywords: Schema) -> Schema:
        result: Schema = {key: keywords[key] for key in ("type", "multipleOf", "const", "enum") if key in keywords}
        if "enum" in keywords and {identity(value)[0] for value in keywords["enum"]} <= set(keywords.get("type", ())):
            result.pop("type", None)  # the list says it all, and llguidance cannot intersect a long one
        for keyword in ("const", "enum"):
            if _has_huge_number(keywords.get(keyword)):
                self._refuse(source, keyword, f"has a number beyond {MAX_NUMBER}")
        for keyword, sign in (("minimum", 1), ("exclusiveMinimum", 1), ("maximum", -1), ("exclusiveMaximum", -1)):
            if keyword in keywords:
                if keywords[keyword] * sign > MAX_NUMBER:
                    self._refuse(source, keyword, f"allows only numbers beyond {MAX_NUMBER}")
                result[keyword] = max(-MAX_NUMBER, min(keywords[keyword], MAX_NUMBER))
        if keywords.get("format") in _FORMATS:
            result["format"] = keywords["format"]
        if "pattern" in keywords:
            result["pattern"] = self._pattern((*source.path, "pattern"), keywords["pattern"])
        elif keywords.get("format") in _FORMAT_BOUNDS:
            result["pattern"] = _FORMAT_BOUNDS[keywords["format"]]
        return result | self._counts(source, keywords, "Length", MAX_REPEATS)

    def _pattern(self, path: Path, pattern: str) -> str:
        try:
            return f"^{whole_regex('pattern', pattern, is_searched=True)}$"
        except InvalidInputError as error:
            self._document.refuse(path, error.cause, error.fix)

    def _counts(self, source: Subschema, keywords: Schema, measure: str, limit: int) -> Schema:
        if keywords.get(f"min{measure}", 0) > limit:
            self._refuse(source, f"min{measure}", f"must be at most {limit}")
        return {key: min(int(keywords[key]), limit) for key in (f"min{measure}", f"max{measure}") if key in keywords}

    def _array(self, source: Subschema, keywords: Schema, is_shared: bool) -> Schema:
        result = self._counts(source, keywords, "Items", MAX_ITEMS)
        is_tuple = isinstance(keywords.get("items"), list)
        if is_tuple and "prefixItems" in keywords:
            self._refuse(source, "items", "must be one schema where there are prefixItems")
        first, rest = ("items", "additionalItems") if is_tuple else ("prefixItems", "items")
        if first in keywords:
            result["prefixItems"] = [self._rewrite(item, is_shared) for item in source.each(first)]
        if keyword := next((key for key in (rest, "unevaluatedItems") if key in keywords), None):
            result["items"] = self._rewrite(source.at(keyword), is_shared)
        max_items = len(keywords.get(first, ())) if result.get("items") is False else keywords.get("maxItems", math.inf)
        if keywords.get("uniqueItems") and max_items > 1 and "array" in keywords.get("type", ["array"]):
            others = [{"type": json_type} for json_type in keywords.get("type", ()) if json_type != "array"]
            items = self._overlap.facts(self._overlap.facts([source]).items)
            result["anyOf"] = [{"enum": self._unique_arrays(source, keywords, items)}, *others]
            is_plain = all(rules.keys() <= _ENUMERATING for rules in items.keywords)
            if is_plain and items.values and "items" in keywords and first not in keywords:
                result.pop("items", None)  # the list says it all, and llguidance is slow to intersect the two
        return result

    def _unique_arrays(self, source: Subschema, keywords: Schema, items: Facts) -> list[list[Any]]:
        """Lists the arrays of distinct items: in every order if there are few, and otherwise in the enum's order."""
        listed = next((schema["enum"] for schema in items.keywords if "enum" in schema), None)
        listed = listed or ([True, False] if items.types == {"boolean"} else [])
        distinct: dict[Any, Any] = {identity(value): value for value in listed}
        fitting = {key for key in items.values or distinct if key[0] in items.types}
        values = [value for key, value in distinct.items() if key in fitting]
        sizes = range(int(keywords.get("minItems", 0)), min(len(values), int(keywords.get("maxItems", MAX_ITEMS))) + 1)
        if values and len(values) <= MAX_UNIQUE_ARRAYS:
            for count, arrange in ((math.perm, permutations), (math.comb, combinations)):
                if sum(count(len(values), size) for size in sizes) <= MAX_UNIQUE_ARRAYS:
                    return [list(array) for size in sizes for array in arrange(values, size)]
        cause = "can be enforced only with maxItems 1, or with items from an enum of up to 9 values"
        self._refuse(source, "uniqueItems", cause, "leave it out")

    def _object(self, source: Subschema, keywords: Schema, is_shared: bool) -> Schema:
        result = self._counts(source, keywords, "Properties", MAX_PROPERTIES)
        for keyword in ("properties", "required"):
            if len(keywords.get(keyword, ())) > MAX_PROPERTIES:
                self._refuse(source, keyword, f"has over {MAX_PROPERTIES} names")
        if "required" in keywords:
            result["required"] = keywords["required"]
        if names := keywords.get("properties"):
            result["properties"] = {name: self._rewrite(source.at("properties", name), is_shared) for name in names}
        for pattern in keywords.get("patternProperties", ()):
            inner = source.at("patternProperties", pattern)
            patterns, key = result.setdefault("patternProperties", {}), self._pattern(inner.path, pattern)
            member = self._rewrite(inner, is_shared or bool(names))
            patterns[key] = {"allOf": [patterns[key], member]} if key in patterns else member
        if other := next((key for key in ("additionalProperties", "unevaluatedProperties") if key in keywords), None):
            result["additionalProperties"] = self._rewrite(source.at(other), is_shared)
        num_unnamed = keywords.get("minProperties", 0) - len(keywords.get("required", ()))
        if num_unnamed > 1:  # a model could reach the minimum by repeating a key
            self._refuse(source, "minProperties", "can be at most 1 more than the keys in required")
        if num_unnamed > 0 and len(names or ()) > MAX_COUNTED_PROPERTIES:
            cause = f"can be enforced only with up to {MAX_COUNTED_PROPERTIES} properties"
            self._refuse(source, "minProperties", cause, "require one of them")
        if "propertyNames" in keywords:
            self._restrict_names(source.at("propertyNames"), result)
        return result

    def _restrict_names(self, source: Subschema, result: Schema) -> None:
        rules = [
            (key, value)
            for conjunct in self._document.conjuncts(source)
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
                result["patternProperties"] = {self._pattern((*source.path, "pattern"), pattern): member}
            case _:
                self._document.refuse(source.path, "can be enforced only as one enum or pattern, without properties")
        result["additionalProperties"] = False

    def _listed_names(self, root: Subschema) -> list[str]:
        """Returns the keys that an object's subschemas mention, or none if they allow other keys too."""
        names: dict[str, None] = {}
        seen: set[Path] = set()
        waiting, has_properties = [root], False
        while waiting:
            for source in self._document.conjuncts(waiting.pop()):
                if source.path in seen or not (keywords := self._document.keywords(source)):
                    continue
                seen.add(source.path)
                is_open = any(keywords.get(key, False) is not False for key in _OPEN_KEYS)
                if is_open or keywords.get("dependencies") or keywords.get("dependentSchemas"):
                    return []
                needed = (group for group in keywords.get("dependentRequired", {}).values() if isinstance(group, list))
                names |= dict.fromkeys([*keywords.get("properties", ()), *keywords.get("required", ())])
                names |= {name: None for group in needed for name in group if isinstance(name, str)}
                if keywords.get("minProperties", 0) > len(names):
                    return []
                has_properties |= bool(keywords.get("properties"))
                waiting += [branch for key in ("anyOf", "oneOf") if key in keywords for branch in source.each(key)]
                waiting += [source.at(key) for key in ("then", "else") if key in keywords]
        return list(names) if has_properties else []

    @staticmethod
    def _close(schema: Schema, names: list[str]) -> None:
        """Forbids keys other than `names`, since small models invent keys for as long as they may."""
        if schema.get("additionalProperties") is not False:
            schema["properties"] |= {name: True for name in names if name not in schema["properties"]}
            schema["additionalProperties"] = False
        if schema.get("maxProperties", 0) >= len(names):
            del schema["maxProperties"]


def all_of(schemas: Sequence[Schema | bool]) -> Schema | bool:
    if len(schemas) > 1:
        return {"allOf": list(schemas)}
    return schemas[0] if schemas else True


def _has_huge_number(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_huge_number, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and abs(value) > MAX_NUMBER
