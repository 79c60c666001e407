"""Reads the framing and the names of tool calls, by their format's description."""

import re
from collections.abc import Callable, Container

from tokenmill.text.output.arguments import TagReader
from tokenmill.text.output.formats import ID, KEYED_BY_NAME, Literals, Tags, ToolFormat, words
from tokenmill.text.output.pieces import PieceBuffer
from tokenmill.text.output.prose import FENCE
from tokenmill.text.output.reader import SPACE, SPACE_OR_COMMA, Reader, Reading, Sink, discard
from tokenmill.text.output.value_types import ValueTypes
from tokenmill.text.output.values import ValueReader, repaired, to_json
from tokenmill.text.plain_data import well_formed

_NAME = re.compile(r"""[^\s<>(){}\[\]"'`,;]+""")
_NAME_KEYS = ("name", "tool_name")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
# Models slip between a list of calls and a series, and some add a code fence, so every format allows these.
_OPENERS = ("[", "```json")
_SEPARATORS = ("]", ",", ";", "}")


class CallReader:
    """Reads one format's calls. Where they might be prose, only those to one of `tools` count."""

    def __init__(
        self,
        reader: Reader,
        tool_format: ToolFormat,
        tools: Container[str],
        types_of: Callable[[str], ValueTypes],
        pieces: PieceBuffer,
        ends: tuple[str, ...],
    ) -> None:
        self._reader = reader
        self._format = tool_format
        self._tools = tools
        self._types_of = types_of
        self._pieces = pieces
        self._head = () if tool_format.is_envelope else words(tool_format.head)[:1]
        list_openers = _OPENERS if tool_format.is_envelope else ("[",)
        self._openers = (*words(tool_format.opening), *tool_format.other_triggers, *list_openers)
        self._closers = words(("" if tool_format.is_envelope else tool_format.tail) + tool_format.closing)
        syntax = tool_format.arguments
        self._arguments_open = syntax.key_open if isinstance(syntax, Tags) else syntax.open if syntax else "{"
        after_name = (*words(tool_format.id_marker or ""), *words(tool_format.neck), self._arguments_open)
        self._markers = (*words(tool_format.head), *after_name, *self._openers, *self._closers)
        framing = (*self._head, *words(tool_format.opening), *self._closers, *ends)
        stops = tuple(word for word in framing if word.startswith(("<", "`", "[")) and word != "[")
        self._values = ValueReader(reader, syntax if isinstance(syntax, Literals) else None, stops)

    def read(self, *, is_announced: bool, needs_known_tool: bool) -> Reading[str]:
        """Reads framing and calls for as long as they come, and returns what turned out to be text after all.

        Calls are announced if a trigger comes first.
        """
        reader, has_call, is_fenced = self._reader, False, False
        is_in_sentence = reader.previous == " "
        reader.record()
        while True:
            yield from reader.skip(SPACE)
            closers = (*self._closers, *((FENCE,) if is_fenced else ()))
            word = yield from reader.peek(*self._head, *closers, *self._openers, *_SEPARATORS)
            if word is None and not has_call and is_announced and (yield from reader.is_at_end()):
                # The model announced a call and wrote none, unless its last sentence merely ends in a marker.
                text = reader.stop_recording()
                is_framing = not is_in_sentence and text.startswith(("<", "["))
                return "" if is_framing or (yield from reader.accept_cut()) else text
            if word is None or word in self._head:
                # After a call, more of its syntax is a call too, but a bare object may be an answer in JSON.
                is_certain = not needs_known_tool or (has_call and (is_announced or not self._format.is_envelope))
                if not (yield from self._call(is_certain)):
                    break
                has_call = True
                reader.record()
                continue
            yield from reader.take(len(word))
            is_fenced = is_fenced or word.startswith(FENCE)
            is_last = word in self._closers[-1:]
            if word in self._openers:
                continue
            # Without a call, only an empty list is framing.
            if has_call or (is_last and is_announced and not is_in_sentence and word != FENCE):
                reader.record()
            if is_last:
                return reader.stop_recording()
        is_cut = (is_announced or has_call) and (yield from reader.accept_cut(*self._markers))
        text = reader.stop_recording()
        return "" if is_cut else text

    def _call(self, is_certain: bool) -> Reading[bool]:
        """Reads one call, and says whether there was one. Unless `is_certain`, its tool must be a known one."""
        reader, tool_format = self._reader, self._format
        if tool_format.is_envelope:
            return (yield from self._envelope(is_certain))
        if not (yield from self._framing(tool_format.head)):
            return False
        yield from reader.skip(SPACE)
        name, call_id = (yield from reader.collect(_NAME)), None
        if tool_format.numbers_calls:
            name, call_id = name.rpartition(":")[0], words(tool_format.head)[-1] + name
        if tool_format.id_marker and (yield from reader.accept(tool_format.id_marker)):
            yield from reader.skip(_NAME)  # a new id replaces it, since models repeat theirs
        if not name or not (is_certain or name in self._tools) or not (yield from self._has_arguments(is_certain)):
            return False
        self._start(name, call_id)
        types, sink = self._types_of(name), self._pieces.arguments
        if isinstance(tool_format.arguments, Tags):
            yield from TagReader(reader, tool_format, tool_format.arguments, types, sink).read()
        else:
            yield from self._values.arguments(types, sink)
        return True

    def _framing(self, text: str) -> Reading[bool]:
        """Reads the markers of some framing, and says whether they were all there."""
        for word in words(text):
            yield from self._reader.skip(SPACE)
            if word == ID:
                yield from self._reader.skip(_NAME)
            elif not (yield from self._reader.accept(word)):
                return False
        return True

    def _has_arguments(self, is_certain: bool) -> Reading[bool]:
        """Reads what follows a name, and says whether arguments or the call's end come next, rather than prose."""
        reader, syntax, neck = self._reader, self._format.arguments, self._format.neck
        has_neck = bool(words(neck)) and (yield from self._framing(neck))
        yield from reader.skip(SPACE)
        starts = [self._arguments_open, *words(self._format.tail)[:1]]
        if has_neck:
            starts += (*self._head, *self._closers, *(() if syntax else ('"', "null")))
        if isinstance(syntax, Literals) and not is_certain:
            return (yield from self._has_keyword(syntax))
        if (yield from reader.peek(*starts)):
            return True
        return has_neck and ((yield from reader.accept_cut(*starts)) or (yield from reader.is_at_end()))

    def _has_keyword(self, syntax: Literals) -> Reading[bool]:
        """Says whether a keyword argument or an empty list of them comes next, without taking it."""
        reader = self._reader
        before = reader.stop_recording()
        reader.record()
        is_call = bool((yield from reader.accept(syntax.open))) and (
            (yield from reader.accept_after_space(syntax.close)) or (yield from self._values.key(discard)) is not None
        )
        reader.unread(reader.stop_recording())
        reader.record(before)
        return is_call

    def _envelope(self, is_certain: bool) -> Reading[bool]:
        """Reads an object with a name and arguments, in either order."""
        reader, values, unknown = self._reader, self._values, self._types_of("")
        name: str | None = None
        early: list[str] | None = None  # the arguments, once they have come; they wait here for a later name
        loose: list[str] = []  # arguments that stand beside the name, for want of an object of their own
        is_started = False
        if not (yield from reader.accept("{")):
            return False
        if is_certain:
            yield from reader.accept("{")  # some prompts show their example with doubled braces
        while (key := (yield from self._key())) is not None:
            if name is None and self._format.head == KEYED_BY_NAME:
                name, key = key, _ARGUMENT_KEYS[0]
            if key in _NAME_KEYS and name is None:
                name = yield from values.text()
                if not name or not (is_certain or name in self._tools):
                    return False
                if is_started := is_certain or early is not None:
                    self._start(name)
                    arguments = "".join(early or ())
                    self._pieces.arguments(repaired(arguments, self._types_of(name)) or arguments)
            elif key in _ARGUMENT_KEYS and early is None:
                if name and not is_started:
                    self._start(name)
                    is_started = True
                early = []
                sink: Sink = self._pieces.arguments if name else early.append
                yield from values.arguments(self._types_of(name or ""), sink)
            elif key == "function" and name is None and (yield from reader.accept("{")):
                continue  # OpenAI's shape, with the call one level down
            elif name and is_started and key in self._types_of(name).names:
                loose.append(f"{', ' if loose else ''}{to_json(key)}: ")
                yield from values.value(self._types_of(name).member(key), loose.append)
            elif is_started or is_certain or key in ("type", "id"):
                yield from values.value(unknown, discard)
            else:
                return False  # an answer in JSON, which should not wait
        is_closed = yield from reader.accept("}")
        if name and not is_started and is_closed:
            self._start(name)
            is_started = True
        if is_started and early is None and (is_closed or not (yield from reader.accept_cut("}"))):
            self._pieces.arguments("{" + "".join(loose) + "}")
        return is_started

    def _key(self) -> Reading[str | None]:
        reader = self._reader
        yield from reader.skip(SPACE_OR_COMMA)
        if not (yield from reader.peek('"', "'", *_NAME_KEYS, *_ARGUMENT_KEYS)):
            return None
        return (yield from self._values.key(discard))

    def _start(self, name: str, call_id: str | None = None) -> None:
        self._reader.stop_recording()
        self._pieces.start_call(well_formed(name), call_id)
