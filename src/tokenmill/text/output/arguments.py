"""Reads a call's arguments in any of their three syntaxes, and writes them out as JSON while they arrive.

Arguments that the output cuts short stay unclosed, so that no client takes half a call for a whole one.
"""

import json
import re
from typing import NoReturn

from tokenmill.text.grammars.schema_cases import ArgumentTypes, is_text
from tokenmill.text.output.formats import Literals, Tags, words
from tokenmill.text.output.reader import SPACE, SPACE_OR_COMMA, Reader, Reading, Sink
from tokenmill.text.plain_data import well_formed

_MAX_DEPTH = 100
_BARE_KEY = re.compile(r"[^\s:=,(){}\[\]<]+")
_BARE_VALUE = re.compile(r"[^,(){}\[\]<]+")
_QUOTES = ('"""', "'''", '"', "'")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "\n": "", **{same: same for same in "\\/\"'"}}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_CDATA = ("<![CDATA[", "]]>")
_TYPE_NAMES = {bool: {"boolean"}, int: {"integer", "number"}, float: {"number"}, list: {"array"}, dict: {"object"}}


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def read_json(reader: Reader, sink: Sink, stops: tuple[str, ...] = ()) -> Reading[None]:
    """One value, as it stands. `stops` end a broken one, unless they are in a string."""
    depth = 0
    while marker := (yield from reader.until(('"', "{", "[", "}", "]", ",", *stops), sink)):
        if marker in stops or (depth == 0 and marker in ",}]"):
            return
        sink((yield from reader.take(1)))
        depth += (marker in "{[") - (marker in "}]")
        while marker == '"' and (inner := (yield from reader.until(('"', "\\"), sink))):
            sink((yield from reader.take(1 if inner == '"' else 2)))
            if inner == '"':
                break
        if depth == 0:
            return


def read_json_string(reader: Reader) -> Reading[str | None]:
    if not (yield from reader.peek('"')):
        return None
    pieces: list[str] = []
    yield from read_json(reader, pieces.append)
    try:
        text: str = json.loads("".join(pieces), strict=False)
    except ValueError:
        return None
    return well_formed(text)


def read_json_arguments(reader: Reader, sink: Sink, stops: tuple[str, ...]) -> Reading[None]:
    """An object, which some models write inside a string. Nothing at all means no arguments."""
    if (yield from reader.peek("{")):
        yield from read_json(reader, sink, stops)
    elif (text := (yield from read_json_string(reader))) or not (yield from reader.accept_cut("null")):
        sink(text or "{}")


class TagReader:
    def __init__(self, reader: Reader, tags: Tags, types: ArgumentTypes, tail: tuple[str, ...], sink: Sink) -> None:
        self._reader = reader
        self._tags = tags
        self._types = types
        self._followers = (tags.key_open, *tail[:1])
        self._sink = sink

    def read(self) -> Reading[None]:
        reader, tags, sink, separator = self._reader, self._tags, self._sink, ""
        sink("{")
        while (yield from reader.accept_words(tags.key_open)):
            key: list[str] = []
            yield from reader.until(words(tags.value_open)[:1], key.append)
            if not (yield from reader.accept_words(*words(tags.value_open))):
                return
            if tags.value_open.endswith("\n"):
                yield from reader.accept("\n")
            name = "".join(key).strip()
            label = f"{separator}{to_json(name)}: "
            types = self._types.of(name)
            if types == {"string"} or not (types or tags.guesses_types):
                sink(label + '"')
                if not (yield from self._read_value(lambda text: sink(to_json(text)[1:-1]))):
                    return
                sink('"')
            else:
                pieces: list[str] = []
                if not (yield from self._read_value(pieces.append)):
                    return
                if not (text := "".join(pieces)).strip() and types and "string" not in types:
                    continue
                sink(label + _typed(text, types))
            separator = ", "
        if not (yield from reader.accept_cut(*self._followers)):
            sink("}")

    def _read_value(self, sink: Sink) -> Reading[bool]:
        """A value may hold its own closing tag, which ends it only if the call goes on from there."""
        reader, close = self._reader, self._tags.value_close.rstrip("\n")
        is_wrapped = yield from reader.accept(_CDATA[0])
        closes = (_CDATA[1] + close,) if is_wrapped else (close, close.lstrip("\n"))
        while marker := (yield from reader.until(closes, sink)):
            passed = [(yield from reader.take(len(marker)))]
            while not (yield from reader.peek(*closes)) and (space := (yield from reader.accept(*" \t\r\n"))):
                passed.append(space)
            if (yield from reader.peek(*self._followers)) or (yield from reader.is_at_end()):
                return True
            sink("".join(passed))
        return False


class LiteralReader:
    def __init__(self, reader: Reader, syntax: Literals, sink: Sink) -> None:
        self._reader = reader
        self._syntax = syntax
        self._sink = sink
        self._quotes = (syntax.raw_quote, '"') if syntax.raw_quote else _QUOTES

    def read(self) -> Reading[None]:
        yield from self._reader.accept(self._syntax.open)
        yield from self._items(self._syntax.close, 0, keyed=True)

    def _items(self, close: str, depth: int, *, keyed: bool) -> Reading[bool]:
        reader, separator = self._reader, ""
        self._sink("{" if keyed else "[")
        while depth < _MAX_DEPTH:
            yield from reader.skip(SPACE_OR_COMMA)
            if (yield from reader.accept(close)):
                self._sink("}" if keyed else "]")
                return True
            self._sink(separator)
            if (keyed and not (yield from self._key())) or not (yield from self._value(depth)):
                break
            separator = ", "
        return False

    def _key(self) -> Reading[bool]:
        if quote := (yield from self._reader.accept(*self._quotes)):
            yield from self._string(quote)
        else:
            self._sink(to_json((yield from self._reader.collect(_BARE_KEY))))
        yield from self._reader.skip(SPACE)
        self._sink(": ")
        return bool((yield from self._reader.accept(self._syntax.assign, ":")))

    def _value(self, depth: int) -> Reading[bool]:
        reader = self._reader
        yield from reader.skip(SPACE)
        if quote := (yield from reader.accept(*self._quotes)):
            return (yield from self._string(quote))
        if bracket := (yield from reader.accept("[", "(", "{")):
            return (yield from self._items({"[": "]", "(": ")", "{": "}"}[bracket], depth + 1, keyed=bracket == "{"))
        if text := (yield from reader.collect(_BARE_VALUE)).strip():
            self._sink(_typed(text, set()))
        return bool(text)

    def _string(self, quote: str) -> Reading[bool]:
        reader, is_raw = self._reader, quote == self._syntax.raw_quote

        def write(text: str) -> None:
            self._sink(to_json(text)[1:-1])

        self._sink('"')
        while marker := (yield from reader.until((quote,) if is_raw else (quote, "\\"), write)):
            yield from reader.take(len(marker))
            if marker != quote:
                yield from self._escape(write)
                continue
            # A raw string cannot escape its quote, which so ends it only if the arguments go on from there.
            space = yield from reader.collect(SPACE)
            if not is_raw or (yield from reader.peek(*",:]}")):
                self._sink('"')
                return True
            write(quote + space)
        return False

    def _escape(self, write: Sink) -> Reading[None]:
        letter = yield from self._reader.take(1)
        digits = ""
        while len(digits) < _HEX_DIGITS.get(letter, 0) and (
            digit := (yield from self._reader.accept(*"0123456789abcdefABCDEF"))
        ):
            digits += digit
        if len(digits) == _HEX_DIGITS.get(letter) and int(digits, 16) < 0x110000:
            character = chr(int(digits, 16))
            self._sink(json.dumps(character, ensure_ascii="\ud800" <= character <= "\udfff")[1:-1])
        else:
            write(_ESCAPES.get(letter, f"\\{letter}{digits}"))


def _typed(text: str, types: set[str]) -> str:
    """The JSON for bare text. It stays a string where it spells nothing else that the schema allows."""
    try:
        word = text.strip().lower()
        value = _WORDS[word] if word in _WORDS else json.loads(text, parse_constant=_refuse)
        spelled = json.dumps(value, ensure_ascii=False, allow_nan=False)
        spelled.encode()
    except (ValueError, RecursionError):
        return to_json(text)
    if isinstance(value, str):
        return to_json(text) if is_text(types) else spelled
    is_allowed = "string" not in types or types & _TYPE_NAMES.get(type(value), {"null"})
    return spelled if is_allowed else to_json(text)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)
