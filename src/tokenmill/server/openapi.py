"""Describes the routes in OpenAPI. Keys that start with `x-` hold what the API page needs and OpenAPI lacks."""

import re
from collections.abc import Sequence
from importlib.metadata import version

from pydantic.json_schema import models_json_schema

from tokenmill.server.endpoint import Route
from tokenmill.server.json_encoding import Json
from tokenmill.server.reference.contents import INTRODUCTION, MAIN_FIELDS, SECTIONS
from tokenmill.server.reference.entry import MODEL, Entry
from tokenmill.server.reference.shapes import SCHEMAS, to_schema
from tokenmill.server.reply import Dialect
from tokenmill.server.settings import Settings

_JSON = "application/json"
_FEW_FIELDS = 8  # a request with no more than these has none folded away
_KEY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}
_PATH_PARAMETERS = {
    "model": {"description": "A name from /v1/models.", "example": MODEL},
    "id": {"description": "The `id` of a stored response.", "example": "RESPONSE_ID"},
}


def describe_api(routes: Sequence[Route], settings: Settings) -> Json:
    """Returns the OpenAPI document. It is served without a key, so it names no model."""
    listed = {_name(route): route for route in routes if route.is_listed}
    bodies = [(route.fields, "validation") for route in listed.values() if route.fields]
    _, definitions = models_json_schema(bodies, ref_template=SCHEMAS + "{model}")  # type: ignore[arg-type]
    schemas = {name: _main_fields_first(schema) for name, schema in definitions["$defs"].items()}
    schemas |= {route.dialect.error_schema["title"]: route.dialect.error_schema for route in listed.values()}
    paths: Json = {}
    for section in SECTIONS:
        for entry in section.entries:
            route = listed[entry.route]
            aliases = [name for name, other in listed.items() if other.handler is route.handler and other is not route]
            operation = {"tags": [section.name], **_operation(route, entry, settings, schemas), "x-aliases": aliases}
            paths.setdefault(entry.route.split()[1], {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "tokenmill",
            "version": version("tokenmill"),
            "description": INTRODUCTION,
            "x-has-keys": bool(settings.api_keys),
        },
        "servers": [{"url": "."}],  # beside this document, so also behind a path prefix
        "tags": [
            {"name": section.name, "description": section.description, "x-base-path": section.base_path}
            for section in SECTIONS
        ],
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": _KEY_SCHEMES},
    }


def _name(route: Route) -> str:
    return f"{route.method} {re.sub(r':[a-z]+}', '}', route.path)}"


def _main_fields_first(schema: Json) -> Json:
    fields = schema["properties"]
    main = dict.fromkeys(name for name in (*schema.get("required", ()), *MAIN_FIELDS) if name in fields)
    folded = {"x-main-fields": list(main)} if len(fields) > _FEW_FIELDS else {}
    return schema | {"properties": main | fields} | folded


def _operation(route: Route, entry: Entry, settings: Settings, schemas: Json) -> Json:
    text = {"schema": {"type": "string"}}
    in_path = [
        {"name": name, "in": "path", "required": True, **text, **_PATH_PARAMETERS[name]}
        for name in re.findall(r"{(\w+)}", entry.route)
    ]
    in_query = [{"name": name, "in": "query", **text, "description": about} for name, about in entry.query.items()]
    ways_in: list[Json] = [{scheme: []} for scheme in _KEY_SCHEMES] + ([] if settings.api_keys else [{}])
    operation: Json = {
        "summary": route.handler.__doc__ or "",
        "security": ways_in if route.needs_key else [],
        "parameters": in_path + in_query,
        "responses": _responses(route.dialect, entry, schemas),
    }
    if route.setting:
        operation["description"] = _describe_flag(route.setting, settings)
    if route.fields:
        examples = {"whole": {"value": entry.example}}
        if entry.events and entry.example:
            examples["stream"] = {"value": entry.example | {"stream": True}}
        body = {"schema": {"$ref": SCHEMAS + route.fields.__name__}, "examples": examples}
        operation["requestBody"] = {"required": True, "content": {_JSON: body}}
    return operation | ({"x-model-tasks": entry.tasks} if entry.tasks else {})


def _describe_flag(setting: str, settings: Settings) -> str:
    rule = f"Needs `--{setting.replace('_', '-')}`."
    if setting == "enable_metrics":
        rule = "`--disable-metrics` turns it off, and under `tokenmill ovms` it needs `--metrics_enable`."
    return f"{rule} It is {'on' if getattr(settings, setting) else 'off'} on this server."


def _responses(dialect: Dialect, entry: Entry, schemas: Json) -> Json:
    error = {"$ref": SCHEMAS + dialect.error_schema["title"]}
    content: Json = {"text/plain": {"schema": {"type": "string"}}} if entry.is_text else {}
    if entry.answer:
        content[_JSON] = {"schema": to_schema(entry.answer, schemas)}
    if entry.events:
        events = [to_schema(entry.events, schemas), error | {"description": "A failure after the stream has opened."}]
        media_type = dialect.stream_type.decode().partition(";")[0]
        content[media_type] = {"schema": {"description": _describe_framing(dialect), "anyOf": events}}
    body = {"content": content} if content else {}
    successes = {str(status): {"description": about, **body} for status, about in entry.successes.items()}
    return successes | {"default": {"description": "An error.", "content": {_JSON: {"schema": error}}}}


def _describe_framing(dialect: Dialect) -> str:
    if not dialect.around_event[0]:
        return "Each line is one of these objects."
    text = "The `data:` of each server-sent event is one of these objects."
    if dialect.names_events:
        text += " Its `event:` line repeats the `type`."
    return text + (f" The stream ends with `{dialect.ending.decode().strip()}`." if dialect.ending else "")
