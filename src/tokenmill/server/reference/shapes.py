"""Turns a short notation for the shape of an answer into JSON Schema.

    str, int | None     a JSON type, or several; `dict` and `list` may hold anything
    "stop|length"       one of these strings
    [shape]             an array
    {"a": shape}        an object; the key "a?" may be absent, and "*" stands for any key
    (shape, "Text.")    a shape with its description

`AnyOf` is a choice of shapes. A `Named` shape is described once, among the components of the document.
"""

from dataclasses import dataclass
from types import NoneType, UnionType
from typing import get_args

from tokenmill.server.json_encoding import Json

SCHEMAS = "#/components/schemas/"
_TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    dict: "object",
    list: "array",
    NoneType: "null",
}


@dataclass(frozen=True)
class Named:
    name: str
    shape: object


class AnyOf:
    def __init__(self, *options: object) -> None:
        self.options = options


def to_schema(shape: object, components: Json) -> Json:
    """Returns the JSON Schema of a shape, and adds those of the named shapes in it to `components`."""
    match shape:
        case Named(name, inner):
            schema = to_schema(inner, components)
            if components.setdefault(name, schema) != schema:
                raise ValueError(f"two schemas are named {name}")
            return {"$ref": SCHEMAS + name}
        case AnyOf():
            return {"anyOf": [to_schema(option, components) for option in shape.options]}
        case UnionType():
            return {"type": [_TYPES[option] for option in get_args(shape)]}
        case type() | None:
            return {"type": _TYPES[shape or NoneType]}
        case str():
            return {"enum": shape.split("|")} if "|" in shape else {"const": shape}
        case list([item]):
            return {"type": "array", "items": to_schema(item, components)}
        case tuple([inner, description]):
            return to_schema(inner, components) | {"description": description}
        case {"*": value}:
            return {"type": "object", "additionalProperties": to_schema(value, components)}
        case dict():
            properties = {key.removesuffix("?"): to_schema(value, components) for key, value in shape.items()}
            return {"type": "object", "properties": properties, "required": [key for key in shape if key[-1] != "?"]}
    raise TypeError(f"{shape!r} is not a shape")
