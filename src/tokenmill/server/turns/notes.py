"""Writes the notes that stand in a prompt for blocks and items that have no place in a chat template."""

import json
import re
from typing import Any, NamedTuple

from tokenmill.errors import InvalidInputError
from tokenmill.server.json_cursor import JsonCursor

_BOOKKEEPING = re.compile(r"(\w+_)?id|encrypted_\w+|signature|fingerprint|cache_control|prompt_cache_breakpoint|caller")
_BINARY = re.compile(r"data:[^,\s]*,\S*|[A-Za-z0-9+/]{72,}={0,2}")


class Unreadable(NamedTuple):
    """Marks content that no model here can use. It is refused in the user's newest message, and a note elsewhere."""

    note: str
    error: InvalidInputError


def unreadable(what: str, source: JsonCursor, cause: str, fix: str = "") -> Unreadable:
    return Unreadable(f"[{what} was here, which you cannot read.]", InvalidInputError(source.field, cause, fix))


def left_out(block: JsonCursor) -> str:
    """Returns a note that repeats none of the block's text, for the model's turns, where control tokens count."""
    block_type = re.sub(r"[^\w.-]", "", block["type"].text()[:64])
    return f"[A block of type {block_type} was here, which you cannot read.]"


def summary(block: JsonCursor) -> str:
    """Returns a note with the block's type and whatever in it can be read."""
    contents = {key: value for key, value in block.object().items() if key != "type"}
    if isinstance(contents.get("text"), str) and readable(contents).keys() == {"text"}:
        return block["text"].text()
    return f"[{block['type'].text()}: {readable_json(contents)}]" if readable(contents) else left_out(block)


def readable_json(value: object) -> str:
    return json.dumps(readable(value), ensure_ascii=False)


def readable(value: Any) -> Any:
    """Returns a JSON value without its ids, encrypted parts and binary data."""
    if isinstance(value, dict):
        kept = (key for key in value if value[key] is not None and not _BOOKKEEPING.fullmatch(key))
        return {key: readable(value[key]) for key in kept}
    if isinstance(value, list):
        return [readable(item) for item in value]
    return "(binary data)" if isinstance(value, str) and _BINARY.fullmatch(value) else value
