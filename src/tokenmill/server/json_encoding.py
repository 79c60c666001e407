"""Encodes answers as JSON, whole or in pieces."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

from starlette.responses import Response

Json = dict[str, Any]


# The output is ASCII, since some clients also split lines at U+2028 and U+0085. An iterator is written as a list.
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=list)
_ITEMS_PER_PIECE = 16


class Encoded(list[bytes]):
    """Holds a large JSON object in pieces, which are never copied into one."""


def json_response(body: Json, status: int = 200) -> Response:
    return Response(encode_json(body), status, media_type="application/json")


def encode_json(value: object) -> bytes:
    return _ENCODER.encode(value).encode()


def encode_in_pieces(value: object) -> Iterator[bytes]:
    """Yields a value's JSON. The items of an iterator in a dict are made and encoded only a few at a time."""
    separator = b""
    if isinstance(value, dict):
        yield b"{"
        for key, member in value.items():
            yield separator + encode_json(key) + b":"
            yield from encode_in_pieces(member)
            separator = b","
        yield b"}"
    elif isinstance(value, Iterator):
        yield b"["
        while items := list(islice(value, _ITEMS_PER_PIECE)):
            yield separator + encode_json(items)[1:-1]
            separator = b","
        yield b"]"
    else:
        yield encode_json(value)
