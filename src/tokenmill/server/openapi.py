"""Describes the routes in OpenAPI."""

import re
from collections.abc import Sequence
from importlib.metadata import version

from pydantic.json_schema import models_json_schema

from tokenmill.server.endpoint import Route
from tokenmill.server.reply import Json

_SCHEMAS = "#/components/schemas/"


def describe_api(routes: Sequence[Route]) -> Json:
    listed = [route for route in routes if route.is_listed]
    bodies = [(route.fields, "validation") for route in listed if route.fields]
    _, definitions = models_json_schema(bodies, ref_template=_SCHEMAS + "{model}")  # type: ignore[arg-type]
    paths: Json = {}
    for route in listed:
        path = route.path.replace(":path", "")
        paths.setdefault(path, {})[route.method.lower()] = _operation(route, path)
    errors = {route.dialect.error_schema["title"]: route.dialect.error_schema for route in listed}
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "tokenmill",
            "version": version("tokenmill"),
            "description": "Each /v1 route is also under /v3.",
        },
        "paths": paths,
        "components": {
            "schemas": definitions["$defs"] | errors,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route, path: str) -> Json:
    error = {"application/json": {"schema": {"$ref": _SCHEMAS + route.dialect.error_schema["title"]}}}
    responses = {
        "200": {"description": "The answer."},
        "default": {"description": "An error, which names the field at fault.", "content": error},
    }
    operation: Json = {"summary": route.handler.__doc__ or "", "responses": responses}
    operation["parameters"] = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"{(\w+)}", path)
    ]
    if route.fields:
        schema = {"$ref": _SCHEMAS + route.fields.__name__}
        operation["requestBody"] = {"required": True, "content": {"application/json": {"schema": schema}}}
    if route.needs_key:
        operation["security"] = [{"key": []}, {}]
    return operation
