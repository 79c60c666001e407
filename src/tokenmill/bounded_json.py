"""Parses JSON from clients within limits, since Python's parser holds the GIL and can take 30 times the text's size."""

import json
import re
import sys
from collections.abc import Collection
from typing import Any, NamedTuple, NoReturn

from tokenmill.request_memory import BYTES_PER_TOKEN_ID, REQUEST_MEMORY, check_cancelled, hold
from tokenmill.workers import paced

MAX_DEPTH = 128
MAX_CONTAINERS = 2**17
MAX_STRINGS = 2**19  # keys included
MAX_VALUES = 2**22
MAX_SCALARS = 2**17  # numbers, booleans and nulls, outside the fields for token ids
MAX_DIGITS = 512  # of an integer, whose conversion takes quadratic time
_PIECE_SIZE = 2**18
_CHECK_INTERVAL = 2**12
_SURROGATE = re.compile("[\ud800-\udfff]")


class JsonLimitError(ValueError):
    """Says which limit a JSON text exceeds. The message follows the text's name."""


class _Counts(NamedTuple):
    containers: int
    strings: int
    values: int

    @property
    def overhead(self) -> int:
        """Estimates the bytes that the parsed values take, apart from the characters of their strings."""
        return 200 * self.containers + 100 * self.strings + BYTES_PER_TOKEN_ID * self.values


def parse_json(field: str, content: str | bytes | bytearray, token_id_keys: Collection[str] = ()) -> Any:
    """Returns the parsed value, which counts against the request's memory. Raises ValueError for a bad text.

    Only the top-level `token_id_keys` may hold millions of numbers, since templates write any other value out in one
    native call.
    """
    if isinstance(content, str):
        content = content.encode(errors="surrogatepass")
    elif not (encoding := json.detect_encoding(content)).startswith("utf-8"):
        content = content.decode(encoding, "surrogatepass").encode(errors="surrogatepass")
    counts = _count(content)
    # One wide character makes a whole string wide, in the decoded text and again in the parsed value.
    width = 1 if content.isascii() and b"\\u" not in content else 4
    with REQUEST_MEMORY.borrow(field, counts.overhead + 2 * width * len(content)):
        parser = _Parser(token_id_keys)
        value = parser.parse(content)
        hold(field, counts.overhead + parser.text_bytes)
    return value


def _count(content: bytes | bytearray) -> _Counts:
    """Counts what a text holds without parsing it, a piece at a time, and raises as soon as that is too much."""
    containers = quotes = commas = 0
    open_escape = b""
    for start in range(0, len(content), _PIECE_SIZE):
        check_cancelled()
        piece = (open_escape + content[start : start + _PIECE_SIZE]).replace(b"\\\\", b"").replace(b'\\"', b"")
        open_escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.split(b'"')
        outside_strings = b"".join(parts[quotes % 2 :: 2])
        quotes += len(parts) - 1
        containers += outside_strings.count(b"[") + outside_strings.count(b"{")
        commas += outside_strings.count(b",")
        _require_at_most(containers, MAX_CONTAINERS, "lists and objects")
        _require_at_most(quotes // 2, MAX_STRINGS, "strings and keys")
        _require_at_most(commas + 1, MAX_VALUES, "values")
    return _Counts(containers, quotes // 2, commas + 1)


def _require_at_most(count: int, limit: int, things: str) -> None:
    if count > limit:
        raise JsonLimitError(f"has over {limit} {things}; split it")


class _Parser:
    """Parses one text. Numbers are converted in Python, where other threads can take the GIL between them."""

    def __init__(self, token_id_keys: Collection[str]) -> None:
        self.text_bytes = 0
        self._token_id_keys = token_id_keys
        self._num_steps = self._num_scalars = 0

    def parse(self, content: bytes | bytearray) -> Any:
        try:
            value = json.loads(content, parse_int=self._integer, parse_float=self._float, parse_constant=_refuse)
            return self._clean(value, MAX_DEPTH, is_token_ids=False)
        except RecursionError:
            raise JsonLimitError(f"nests more than {MAX_DEPTH} deep; flatten it") from None

    def _step(self) -> None:
        self._num_steps += 1
        if self._num_steps % _CHECK_INTERVAL == 0:
            check_cancelled()

    def _integer(self, text: str) -> int:
        self._step()
        if len(text) > MAX_DIGITS:
            raise JsonLimitError(f"has an integer of over {MAX_DIGITS} digits; send it as a string")
        return int(text)

    def _float(self, text: str) -> float:
        self._step()
        return float(text)

    def _clean(self, value: Any, depth_left: int, is_token_ids: bool) -> Any:
        """Checks a value's depth and scalars, and replaces the lone surrogates of clients that cut UTF-16 text."""
        self._step()
        if isinstance(value, str):
            self.text_bytes += sys.getsizeof(value) - sys.getsizeof("")
            return value if value.isascii() else self._without_surrogates(value)
        if not isinstance(value, list | dict):
            if not is_token_ids:
                self._num_scalars += 1
                _require_at_most(self._num_scalars, MAX_SCALARS, "numbers, booleans and nulls that are not token ids")
            return value
        if not depth_left:
            raise RecursionError
        if isinstance(value, list):
            if not (is_token_ids and all(type(item) is int for item in paced(value))):
                for index, item in enumerate(value):
                    value[index] = self._clean(item, depth_left - 1, is_token_ids)
            return value
        id_keys = self._token_id_keys if depth_left == MAX_DEPTH else ()
        keys = [self._clean(key, 0, False) for key in value]
        for key, item in value.items():
            value[key] = self._clean(item, depth_left - 1, is_token_ids or key in id_keys)
        return value if keys == list(value) else dict(zip(keys, value.values(), strict=True))

    def _without_surrogates(self, text: str) -> str:
        pieces = []
        for start in range(0, len(text), _PIECE_SIZE):
            if start:
                check_cancelled()
            pieces.append(_SURROGATE.sub("\ufffd", text[start : start + _PIECE_SIZE]))
        return "".join(pieces)


def _refuse(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number that JSON has")
