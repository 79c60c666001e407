"""Reads arguments that are written between tags, and writes them out as JSON while they arrive."""

import re

from tokenmill.text.output.formats import TYPE, Tags, ToolFormat, words
from tokenmill.text.output.reader import SPACE, Reader, Reading, Sink
from tokenmill.text.output.value_types import ValueTypes
from tokenmill.text.output.values import escaping, to_json, typed

_CDATA = ("<![CDATA[", "]]>")
_TYPE_NAME = re.compile(r"\w+")
_KEY = re.compile(r'[^\s<>"]+')


class TagReader:
    """Reads one call's arguments. A closing tag may be missing where what follows shows that the value has ended."""

    def __init__(self, reader: Reader, tool_format: ToolFormat, tags: Tags, types: ValueTypes, sink: Sink) -> None:
        self._reader = reader
        self._tags = tags
        self._types = types
        self._sink = sink
        self._head = words(tool_format.head)[0]
        self._call_ends = (*words(tool_format.tail)[:1], *words(tool_format.closing)[:1])
        self._followers = (tags.key_open, *self._call_ends, self._head)
        self._key_ends = tuple(word for word in words(tags.value_open) if word != TYPE)
        self._seen: set[str] = set()

    def read(self) -> Reading[None]:
        reader, tags, sink, separator = self._reader, self._tags, self._sink, ""
        sink("{")
        while (yield from reader.accept_after_space(tags.key_open)):
            key: list[str] = []
            if not (yield from reader.until(self._key_ends, key.append)):
                return
            is_marked_string = yield from self._open_value()
            name = "".join(key).strip().strip('"')
            self._seen.add(name)
            label, types = f"{separator}{to_json(name)}: ", self._types.member(name)
            if is_marked_string is None:
                is_string = types.allowed == {"string"} or not (types.allowed or tags.guesses_types)
            else:
                is_string = types.allowed == {"string"} or (is_marked_string and not types.forbids("string"))
            if is_string:
                sink(label + '"')
                if not (yield from self._read_value(escaping(sink))):
                    return
                sink('"')
            else:
                pieces: list[str] = []
                if not (yield from self._read_value(pieces.append)):
                    return
                if not (text := "".join(pieces)).strip() and types.forbids("string"):
                    continue
                sink(label + typed(text, types))
            separator = ", "
        if not (yield from reader.accept_cut(*self._followers)):
            sink("}")

    def _open_value(self) -> Reading[bool | None]:
        """Reads the framing between a key and its value, and says whether it marks a string, if it tells."""
        reader, tags, is_string = self._reader, self._tags, None
        for word in words(tags.value_open):
            space = yield from reader.collect(SPACE)
            if word == TYPE:
                if type_name := (yield from reader.collect(_TYPE_NAME)):
                    is_string = tags.value_open.replace(TYPE, type_name) == tags.opening_for("string")
            elif not (yield from reader.accept(word)):
                if (yield from reader.accept_cut(word)):
                    break
                reader.unread(space)
        if tags.value_open.endswith("\n"):
            yield from reader.accept("\n")
        return is_string

    def _read_value(self, sink: Sink) -> Reading[bool]:
        """Reads a value, which may hold tags. They end it only if the call goes on from there."""
        reader, tags, close = self._reader, self._tags, self._tags.value_close.rstrip("\n")
        is_cdata = yield from reader.accept(_CDATA[0])
        closes = (_CDATA[1] + close,) if is_cdata else (close, close.lstrip("\n"))
        others = () if is_cdata else (tags.key_open, *self._call_ends)
        line_end = "\n" if "\n" in tags.value_close else ""
        while marker := (yield from reader.until((*closes, *others, *(line_end + tag for tag in others)), sink)):
            passed = [(yield from reader.take(len(marker)))]
            if marker in closes:
                while not (yield from reader.peek(*closes)) and (space := (yield from reader.accept(*" \t\r\n"))):
                    passed.append(space)
                if (
                    (yield from reader.peek(*self._followers))
                    or (yield from reader.accept_cut(*self._followers))
                    or (yield from reader.is_at_end())
                ):
                    return True
            elif (yield from self._lacks_close(marker, closes, passed)):
                reader.unread("".join(passed))
                return True
            sink("".join(passed))
        return False

    def _lacks_close(self, marker: str, closes: tuple[str, ...], passed: list[str]) -> Reading[bool]:
        """Says whether the next argument or the call's end has come before the value's closing tag."""
        reader, key_open = self._reader, self._tags.key_open
        if marker.endswith(key_open):
            name = yield from reader.collect(_KEY)
            passed.append(name)
            is_awaited = name not in self._seen and (name in self._types.names or not self._types.names)
            return bool(name and is_awaited and (yield from reader.peek(*self._key_ends)))
        # If the value's closing tag still comes, the call's was only text. A later call's tags do not count.
        found = yield from reader.until((*closes, key_open), passed.append)
        if found is None:
            return not (yield from reader.accept_cut())
        return found == key_open and self._head in "".join(passed)
