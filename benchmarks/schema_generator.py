"""Draws JSON schemas like those that applications send: written by hand, by pydantic or by zod, or taken from APIs."""

import random
from typing import Any

Schema = dict[str, Any]

SUBJECTS = "order customer recipe invoice ticket flight book patient sensor employee movie repository hotel".split()  # noqa: SIM905
TEXTS = "name title summary description city country author note reason label comment company street".split()  # noqa: SIM905
INTEGERS = "age count quantity year rank pages retries floor stock port".split()  # noqa: SIM905
NUMBERS = "price score weight latitude rating confidence total temperature".split()  # noqa: SIM905
FLAGS = "active verified in_stock is_public urgent archived".split()  # noqa: SIM905
LISTS = "tags items steps authors entries keywords results attachments".split()  # noqa: SIM905
OBJECTS = "address owner settings details contact location payment source".split()  # noqa: SIM905
ENUMS = {
    "status": ["open", "pending", "closed"],
    "priority": [1, 2, 3, 4, 5],
    "sentiment": ["positive", "neutral", "negative"],
    "unit": ["°C", "°F"],
    "size": ["XS", "S", "M", "L", "XL"],
    "day": ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"],
}
FORMATS = {
    "created_at": "date-time",
    "due": "date",
    "email": "email",
    "website": "uri",
    "id": "uuid",
    "ip": "ipv4",
    "phone": "phone",
}
PATTERNS = {
    "zip": r"^\d{5}(-\d{4})?$",
    "sku": r"^[A-Z]{3}-\d{4}$",
    "color": "^#[0-9a-fA-F]{6}$",
    "slug": "^[a-z0-9]+(?:-[a-z0-9]+)*$",
    "version": r"^\d+\.\d+\.\d+$",
    "handle": r"^[\w.-]{3,16}$",
    "link": "^https?://",
}
HARD_SHARE = 0.1  # of the schemas, which get one keyword that a grammar finds hard


def draw_schema(rng: random.Random) -> Schema:
    return _Drawer(rng).root()


class _Drawer:
    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        self._is_strict = rng.random() < 0.35  # as OpenAI's strict mode wants: all required, and nothing else
        self._home = rng.choice(["$defs", "$defs", "definitions"])
        self._definitions: Schema = {}

    def root(self) -> Schema:
        rng = self._rng
        schema = self._object(0)
        if rng.random() < HARD_SHARE:
            self._harden(schema)
        if rng.random() < 0.08:
            schema = self._array(schema)
        schema = {"title": rng.choice(SUBJECTS).title(), **schema}
        return schema | ({self._home: self._definitions} if self._definitions else {})

    def _object(self, depth: int) -> Schema:
        rng = self._rng
        members = dict(self._member(depth) for _ in range(rng.randint(2, 4 if depth else 8)))
        for name, member in members.items():
            if rng.random() < 0.25:
                member["description"] = f"The {name.replace('_', ' ')}."
        required = [name for name in members if self._is_strict or rng.random() < 0.7]
        closed = {"additionalProperties": False} if self._is_strict or rng.random() < 0.15 else {}
        return {"type": "object", "properties": members, "required": required, **closed}

    def _member(self, depth: int) -> tuple[str, Schema]:
        rng = self._rng
        if depth >= 2 or rng.random() < 0.72:
            name, schema = self._scalar()
            return name, {"anyOf": [schema, {"type": "null"}]} if rng.random() < 0.1 else schema
        [kind] = rng.choices(["list", "table", "object", "map", "tuple", "tree"], [35, 22, 30, 6, 4, 3])
        match kind:
            case "list":
                return rng.choice(LISTS), self._array(self._scalar()[1])
            case "table":
                return rng.choice(LISTS), self._array(self._perhaps_defined(self._object(depth + 1)))
            case "object":
                return rng.choice(OBJECTS), self._perhaps_defined(self._object(depth + 1))
            case "map":
                return "metadata", {"type": "object", "additionalProperties": rng.choice([True, {"type": "string"}])}
            case "tuple":
                point = [{"type": "number"}, {"type": "number"}]
                return "position", {"type": "array", "prefixItems": point, "minItems": 2, "maxItems": 2}
        node = {"$ref": f"#/{self._home}/Node"}
        members = {"name": {"type": "string"}, "children": {"type": "array", "items": node}}
        self._definitions["Node"] = {"type": "object", "properties": members, "required": ["name"]}
        return "category", dict(node)

    def _scalar(self) -> tuple[str, Schema]:
        rng = self._rng
        kinds = {"text": 36, "integer": 15, "number": 11, "flag": 10, "enum": 14, "format": 9, "pattern": 5}
        match rng.choices(list(kinds), list(kinds.values()))[0]:
            case "text":
                limits = [{}, {"minLength": 1}, {"maxLength": rng.choice([20, 50, 100, 255, 2000])}]
                return rng.choice(TEXTS), {"type": "string", **rng.choices(limits, [70, 10, 20])[0]}
            case "integer":
                limits = [{}, {}, {"minimum": 0}, {"minimum": 1, "maximum": rng.choice([5, 100, 65535])}]
                return rng.choice(INTEGERS), {"type": "integer", **rng.choice(limits)}
            case "number":
                limits = [
                    {},
                    {},
                    {"exclusiveMinimum": 0},
                    {"minimum": 0, "maximum": 1},
                    {"minimum": -90, "maximum": 90},
                ]
                return rng.choice(NUMBERS), {"type": "number", **rng.choice(limits)}
            case "flag":
                return rng.choice(FLAGS), {"type": "boolean"}
            case "enum":
                name = rng.choice(list(ENUMS))
                return name, self._perhaps_defined({"enum": ENUMS[name]})
            case "format":
                name = rng.choice(list(FORMATS))
                return name, {"type": "string", "format": FORMATS[name]}
        name = rng.choice(list(PATTERNS))
        return name, {"type": "string", "pattern": PATTERNS[name]}

    def _array(self, items: Schema) -> Schema:
        limits = [{}, {"minItems": 1}, {"maxItems": self._rng.choice([3, 5, 10, 100])}]
        return {"type": "array", "items": items, **self._rng.choices(limits, [60, 20, 20])[0]}

    def _perhaps_defined(self, schema: Schema) -> Schema:
        if self._rng.random() < 0.6:
            return schema
        name = f"Type{len(self._definitions)}"
        self._definitions[name] = schema
        return {"$ref": f"#/{self._home}/{name}"}

    def _harden(self, schema: Schema) -> None:
        members = schema["properties"]
        first, last = next(iter(members)), next(reversed(members))
        variants = [self._object(2), self._object(2)]
        tagged = []
        for kind, variant in zip(("card", "cash"), variants, strict=True):
            properties = {"kind": {"const": kind}, **variant["properties"]}
            tagged.append(variant | {"properties": properties, "required": ["kind", *variant["required"]]})
        additions = [
            {"oneOf": tagged},
            {"oneOf": variants},
            {"oneOf": [{"type": "string"}, {"type": "integer"}]},
            {"allOf": [{key: variant[key] for key in ("type", "properties")} for variant in variants]},
            {"type": "array", "items": {"enum": ENUMS["size"]}, "uniqueItems": True},
            {"type": "array", "items": {"type": "string"}, "uniqueItems": True},
            {"type": "object", "patternProperties": {"^[a-z]{2}$": {"type": "string"}}, "additionalProperties": False},
            {"type": "integer", "multipleOf": 5},
            {"type": "string", "not": {"const": ""}},
        ]
        conditions = [
            {"dependentRequired": {first: [last]}},
            {"if": {"required": [first]}, "then": {"required": [last]}},
            {"minProperties": 1},
        ]
        if (chosen := self._rng.choice(additions + conditions)) in conditions:
            schema.update(chosen)
        else:
            members["extra"] = chosen
            schema["required"].append("extra")
