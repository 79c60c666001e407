"""Reads values that are spelt as JSON, nearly so, or as literals, and writes JSON of the schema's types as they arrive.

Valid JSON of the right types passes through as it stands. What the output cuts short stays unclosed, so that no client
takes half a call for a whole one.
"""

import json
import re
from decimal import Decimal
from string import hexdigits
from typing import NoReturn

from tokenmill.text.json_schema.cases import is_text
from tokenmill.text.output.formats import Literals
from tokenmill.text.output.reader import SPACE, SPACE_OR_COMMA, Reader, Reading, Sink, discard
from tokenmill.text.output.value_types import ValueTypes

_MAX_DEPTH = 100
_JSON = Literals("{", ":", ", ", "}")
_BRACKETS = {"[": "]", "(": ")", "{": "}"}
_BARE_KEY = re.compile(r"""[^\s:=,(){}\[\]<"']+""")
_BARE_VALUE = re.compile(r'[^,(){}\[\]<"`\n\ud800-\udfff]+')
_COMMENT = "//"
_QUOTES = ('"""', "'''", '"', "'")
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_LOOSE_NUMBER = re.compile(r"[+-]?([0-9]{1,40}(\.[0-9]{0,40})?|\.[0-9]{1,40})([eE][+-]?[0-9]{1,2})?")
_NOT_JSON_SPACE = re.compile(r"[^ \t\r\n]")
_QUOTED_CONTAINER = re.compile(r"""\s*[\[{][\s\[{]*['"]""")


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def is_json(text: str) -> bool:
    try:
        json.loads(text, parse_constant=_refuse)
    except (ValueError, RecursionError):
        return False
    return True


def escaping(sink: Sink) -> Sink:
    """Returns a sink that writes text as the inside of a JSON string."""
    return lambda text: sink(to_json(text)[1:-1])


class ValueReader:
    """Reads values and writes them as JSON. `stops` are the markers that may follow the values.

    Each method that reads a value returns whether that value was complete.
    """

    def __init__(self, reader: Reader, syntax: Literals | None, stops: tuple[str, ...] = (), depth: int = 0) -> None:
        self._reader = reader
        self._is_json = syntax is None
        self._syntax = syntax or _JSON
        self._stops = stops
        self._depth = depth
        self._closers: list[str] = []  # each closes one of the open brackets
        self._quotes = (self._syntax.raw_quote, '"', "'") if self._syntax.raw_quote else _QUOTES

    def arguments(self, types: ValueTypes, sink: Sink) -> Reading[None]:
        """Reads a call's object of arguments, which some models write inside a string, as null, or not at all."""
        reader = self._reader
        if (yield from reader.accept(self._syntax.open)):
            if not (yield from self._items(self._syntax.close, types, sink, is_keyed=True)):
                yield from reader.until(self._stops, sink)  # the client sees what went wrong, and the answer does not
        elif (yield from reader.peek(*self._quotes)):
            if (text := (yield from self.text())) is not None:
                sink((repaired(text, types) or text) if text.strip().lower() not in ("", *_WORDS) else "{}")
        elif not (yield from reader.accept_cut("null", "None", *self._stops)):
            yield from reader.accept("null", "None")
            sink("{}")

    def value(self, types: ValueTypes, sink: Sink) -> Reading[bool]:
        reader = self._reader
        if (yield from reader.peek(*self._quotes)) and types.forbids("string"):
            if (text := (yield from self.text())) is not None:
                sink(_of_type(text, types, self._depth + len(self._closers) + 1) or to_json(text))
            return text is not None
        if quote := (yield from reader.accept(*self._quotes)):
            return (yield from self._string(quote, sink))
        if bracket := (yield from reader.accept(*_BRACKETS)):
            close, is_keyed = _BRACKETS[bracket], bracket == "{"
            if not is_text(types.allowed):
                return (yield from self._items(close, types, sink, is_keyed=is_keyed))
            sink('"')  # a document that should have been given as text
            untyped = ValueTypes.of_arguments({})
            if is_whole := (yield from self._items(close, untyped, escaping(sink), is_keyed=is_keyed)):
                sink('"')
            return is_whole
        text = yield from reader.collect(_BARE_VALUE)
        if (yield from reader.accept_cut()):
            sink(text)
            return False
        written = (text.partition(" " + _COMMENT)[0] if self._is_json else text).rstrip()
        reader.unread(text[len(written) :])
        if text := written.strip():
            spelled = _scalar(text, types)
            # Quoting a word that can be nothing the schema allows would pass broken JSON off as a sound call.
            sink(text if self._is_json and json_type_of(spelled) == "string" and types.forbids("string") else spelled)
        return bool(text)

    def text(self) -> Reading[str | None]:
        """Reads a whole string and returns its text, or None if there is none."""
        pieces: list[str] = []
        quote = yield from self._reader.accept(*self._quotes)
        return json.loads("".join(pieces)) if quote and (yield from self._string(quote, pieces.append)) else None

    def key(self, sink: Sink) -> Reading[str | None]:
        """Reads a key and the sign that follows it, and returns the key if a value may come next."""
        reader, signs, pieces = self._reader, (self._syntax.assign, ":"), list[str]()
        if quote := (yield from reader.accept(*self._quotes)):
            is_whole = yield from self._string(quote, pieces.append, signs)
        else:
            bare = yield from reader.collect(_BARE_KEY)
            pieces.append(to_json(bare))
            is_whole = bool(bare)
        spelled = "".join(pieces)
        sink(spelled)
        before = yield from reader.collect(SPACE)
        if not (is_whole and (yield from reader.accept(*signs))):
            return None
        after = yield from reader.collect(SPACE)
        sink(f"{self._spacing(before)}:{self._spacing(after)}" if self._is_json else ": ")
        return str(json.loads(spelled))

    def _items(self, close: str, types: ValueTypes, sink: Sink, *, is_keyed: bool) -> Reading[bool]:
        reader, count = self._reader, 0
        sink("{" if is_keyed else "[")
        self._closers.append(close)
        while self._depth + len(self._closers) <= _MAX_DEPTH:
            gap = yield from self._gap()
            marker = yield from reader.peek(*_BRACKETS.values(), *self._stops)
            if marker in _BRACKETS.values() and marker not in self._closers:
                yield from reader.take(1)  # a bracket too many
                continue
            if not marker and (yield from reader.accept_cut(*self._stops)):
                break
            # A missing bracket is supplied where the call or an outer value ends, or the model stops after a value.
            if marker or ((yield from reader.is_at_end()) and count and "," not in gap):
                spacing = self._spacing(gap) if (yield from reader.accept(close)) else ""
                sink(spacing + ("}" if is_keyed else "]"))
                self._closers.pop()
                return True
            if (yield from reader.is_at_end()):
                break
            if not count:
                sink(self._spacing(gap))
            else:
                before, comma, after = gap.partition(",")
                sink(f"{self._spacing(before)},{self._spacing(after)}" if self._is_json and comma else ", ")
            name = (yield from self.key(sink)) if is_keyed else ""
            if name is None or not (yield from self.value(types.member(name) if is_keyed else types.item(count), sink)):
                break
            count += 1
        self._closers.pop()
        return False

    def _gap(self) -> Reading[str]:
        """Reads the space and commas between items, and drops any comments there."""
        reader = self._reader
        gap = yield from reader.collect(SPACE_OR_COMMA)
        while self._is_json and (yield from reader.accept(_COMMENT)):
            yield from reader.until(("\n", *self._stops), discard)
            gap += yield from reader.collect(SPACE_OR_COMMA)
        return gap

    def _spacing(self, gap: str) -> str:
        return _NOT_JSON_SPACE.sub("", gap) if self._is_json else ""

    def _string(self, quote: str, sink: Sink, signs: tuple[str, ...] = ()) -> Reading[bool]:
        reader, write = self._reader, escaping(sink)
        markers = (quote,) if quote == self._syntax.raw_quote else (quote, "\\")
        # Models do not always escape the quote, so it ends the string only if the syntax goes on from there.
        followers = (*",]}", *self._closers[-1:], *signs, *self._stops)
        sink('"')
        while marker := (yield from reader.until(markers, write)):
            yield from reader.take(len(marker))
            if marker != quote:
                yield from self._escape(sink)
                continue
            space = yield from reader.collect(SPACE)
            lacks_comma = (quote,) if space and quote in _QUOTES else ()
            comment = (_COMMENT,) if space and self._is_json else ()
            if (
                (yield from reader.peek(*followers, *lacks_comma, *comment))
                or (yield from reader.accept_cut(*self._stops))
                or (yield from reader.is_at_end())
            ):
                reader.unread("" if (yield from reader.is_at_end()) else space)
                sink('"')
                return True
            write(quote + space)
        return False

    def _escape(self, sink: Sink) -> Reading[None]:
        letter, digits = (yield from self._reader.take(1)), ""
        while len(digits) < _HEX_DIGITS.get(letter, 0) and (digit := (yield from self._reader.accept(*hexdigits))):
            digits += digit
        has_digits = len(digits) == _HEX_DIGITS.get(letter)
        if letter in tuple('"\\/bfnrt') or (letter == "u" and has_digits):
            sink(f"\\{letter}{digits}")
        elif has_digits and int(digits, 16) < 0x110000:
            sink(json.dumps(chr(int(digits, 16)))[1:-1])
        elif letter == "'":
            sink(letter)
        elif letter != "\n" or self._is_json:  # in Python, that continues the line
            escaping(sink)(f"\\{letter}{digits}")


def repaired(text: str, types: ValueTypes, depth: int = 0) -> str | None:
    """Returns the JSON for text that is one whole value, or else None."""
    reader, pieces = Reader(), list[str]()
    reader.feed(text.strip(), is_last=True)

    def read() -> Reading[None]:
        is_whole = yield from ValueReader(reader, None, depth=depth).value(types, pieces.append)
        if not (is_whole and (yield from reader.is_at_end())):
            pieces.clear()

    next(read(), None)  # with all the text there, it never waits
    spelled = "".join(pieces)
    return spelled if is_json(spelled) else None


def typed(text: str, types: ValueTypes) -> str:
    """Returns the JSON for bare text. It stays a string where it spells nothing else that the schema allows."""
    is_not_text = types.forbids("string") or _QUOTED_CONTAINER.match(text)
    if is_not_text and (spelled := _of_type(text, types, 1)):
        return spelled
    spelled = _WORDS.get(text.strip().lower(), text.strip())
    if not is_json(spelled):
        return to_json(text)
    if (json_type := json_type_of(spelled)) == "string":
        return to_json(text) if is_text(types.allowed) else spelled
    return to_json(text) if "string" in types.allowed and json_type not in types.allowed else spelled


def json_type_of(spelled: str) -> str:
    """Returns the JSON Schema type of a value that is spelt as valid JSON."""
    number = "integer" if spelled.lstrip("-").isdigit() else "number"
    by_first_character = {'"': "string", "[": "array", "{": "object", "t": "boolean", "f": "boolean", "n": "null"}
    return by_first_character.get(spelled[0], number)


def _of_type(text: str, types: ValueTypes, depth: int) -> str | None:
    """Returns the JSON for text that spells a value of a type that the schema allows, other than a string."""
    spelled = repaired(text, types, depth) if depth < _MAX_DEPTH else None
    json_type = json_type_of(spelled) if spelled else "string"
    return None if json_type == "string" or types.forbids(json_type) else spelled


def _scalar(text: str, types: ValueTypes) -> str:
    spelled = _WORDS.get(text.lower()) or (text if _JSON_NUMBER.fullmatch(text) else None)
    if "integer" in types.allowed and _LOOSE_NUMBER.fullmatch(text):
        number = Decimal(text)
        if "number" not in types.allowed and number == int(number):
            spelled = str(int(number))
        elif spelled is None and "string" not in types.allowed:
            spelled = str(number)
    if spelled is None or ("string" in types.allowed and json_type_of(spelled) not in (*types.allowed, "null")):
        return to_json(text)
    return spelled


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)
