"""The one parser of a model's output, which the descriptions in `formats.py` drive."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from tokenmill.text.grammars.schema_cases import ArgumentTypes
from tokenmill.text.output.arguments import LiteralReader, TagReader, read_json, read_json_arguments, read_json_string
from tokenmill.text.output.formats import Channels, Literals, ReasoningFormat, Tags, ToolFormat, words
from tokenmill.text.output.reader import SPACE, SPACE_OR_COMMA, Reader, Reading, Sink, discard
from tokenmill.text.stop_strings import StopStrings

Kind = Literal["reasoning", "text", "call", "arguments"]

_NAME = re.compile(r"""[^\s<>(){}\[\]"'`,;]+""")
_LINE_ENDS = re.compile(r"\n+")
_SEPARATORS = ("]", ",", ";")  # models slip between a list of calls and a series, so every format allows both


class Piece(NamedTuple):
    """A call's text is its name, and the arguments that follow are its own."""

    kind: Kind
    text: str
    call_id: str | None = None


@dataclass(frozen=True)
class Expectation:
    """What one request's output may hold."""

    reasoning: ReasoningFormat | None = None
    calls: ToolFormat | None = None
    schemas: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # of each tool's arguments
    max_calls: int | None = None
    # Where the prompt has left the model: "open" in its reasoning, "closed" after it, or "before" it.
    thought: Literal["before", "open", "closed"] = "before"
    header: str = ""  # with channels, what the prompt has of the first message


class Scanner:
    def __init__(self, expectation: Expectation, stops: StopStrings | None = None) -> None:
        self.num_calls = 0
        self._expected = expectation
        self._reader = Reader(stops)
        self._pieces: list[Piece] = []
        self._space: list[str] = []  # white space is held back, since that around markers is only framing
        self._trimmed = ""  # the characters that are dropped from the start of the next text
        self._has_text = self._follows_call = self._drops_call = False
        self._types = lru_cache(lambda name: ArgumentTypes(expectation.schemas.get(name, {})))
        self._scan = self._output()

    @property
    def answer_start(self) -> int | None:
        """Returns the offset at which the answer began, or None while the output is reasoning or framing."""
        return self._reader.answer_start

    def feed(self, text: str, *, is_last: bool = False, is_cut: bool = False) -> list[Piece]:
        """`is_cut` says that the last text ends at the token limit, so what it lacks might still have come."""
        self._reader.is_cut = is_cut
        self._reader.feed(text, is_last=is_last)
        next(self._scan, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _output(self) -> Reading[None]:
        reasoning = self._expected.reasoning
        if reasoning and reasoning.channels:
            yield from self._messages(reasoning.channels)
        else:
            if reasoning and self._expected.thought != "closed":
                yield from self._thought(reasoning)
            yield from self._answer(())
        if self._space and not self._follows_call and (space := "".join(self._space).lstrip(self._trimmed)):
            self._pieces.append(Piece("text", space))

    def _thought(self, reasoning: ReasoningFormat) -> Reading[None]:
        reader, opening = self._reader, reasoning.open.strip()
        space = yield from reader.collect(SPACE)
        is_open = (yield from reader.accept(opening)) or self._expected.thought == "open"
        if is_open or reasoning.unopened == "reasoning":
            self._space, self._trimmed = [space], "\n"
            yield from reader.until((reasoning.close,), self._reasoning)
        elif reasoning.unopened == "reasoning if closed":
            held = [space]
            if not (yield from reader.until((reasoning.close,), held.append)):
                reader.unread("".join(held))
                return
            self._reasoning("".join(held))
        else:
            reader.unread(space)
            return
        yield from reader.accept(reasoning.close)
        yield from reader.skip(_LINE_ENDS)
        self._space, self._trimmed = [], ""

    def _messages(self, channels: Channels) -> Reading[None]:
        reader, header, ends = self._reader, self._expected.header, (*channels.ends, channels.start)
        while not (yield from reader.is_at_end()):
            if channels.body not in header:
                pieces: list[str] = []
                yield from reader.until((channels.body,), pieces.append)
                header += (written := "".join(pieces))
                if not (yield from reader.accept(channels.body)):
                    if "<|" not in written and not written.lstrip().startswith("to="):  # the model uses no channels
                        reader.unread(written)
                        yield from self._answer(())
                    return
            header = header.partition(channels.body)[0]
            if self._expected.calls and channels.recipient and (recipient := re.search(channels.recipient, header)):
                self._start_call(recipient[1])
                reader.enter_answer()
                yield from reader.skip(SPACE)
                yield from read_json_arguments(reader, self._arguments, ends)
                yield from reader.until(ends, discard)
            elif re.search(channels.reasoning, header):
                yield from reader.until(ends, self._reasoning)
                self._space = []
            elif channels.recipient:
                reader.enter_answer()
                yield from reader.until(ends, self._text)
            else:
                yield from self._answer(ends)
            reader.leave_answer()
            yield from reader.accept(*channels.ends)
            header = ""

    def _answer(self, ends: tuple[str, ...]) -> Reading[None]:
        reader, form = self._reader, self._expected.calls
        reader.enter_answer()
        if form and form.leading:
            yield from reader.skip(SPACE, self._text)
            if (yield from reader.peek(*form.leading, *form.triggers)) in form.leading:
                yield from self._calls(form, is_announced=False)
        while (marker := (yield from reader.until((*ends, *(form.triggers if form else ())), self._text))) and form:
            if marker in ends:
                return
            yield from self._calls(form, is_announced=True)

    def _calls(self, form: ToolFormat, *, is_announced: bool) -> Reading[None]:
        """Reads framing and calls for as long as they come. What turns out to be neither is text after all."""
        reader = self._reader
        head, closers = (
            (() if form.is_envelope else words(form.head)[:1]),
            words(("" if form.is_envelope else form.tail) + form.closing),
        )
        openers = ("[", *words(form.opening), *form.other_triggers)
        reader.record()
        while True:
            yield from reader.skip(SPACE)
            word = yield from reader.peek(*head, *closers, *openers, *_SEPARATORS)
            if word is None or word in head:
                if not (yield from self._call(form, is_announced)):
                    break
                is_announced = True
                reader.record()
                continue
            yield from reader.take(len(word))
            if is_announced and word not in openers:
                reader.record()
                if word in closers[-1:]:
                    break
        self._text(reader.stop_recording())

    def _call(self, form: ToolFormat, is_announced: bool) -> Reading[bool]:
        reader = self._reader
        stops = tuple(word for word in words(form.opening + form.tail + form.closing) if word.startswith(("<", "`")))
        if form.is_envelope:
            return (yield from self._envelope(stops, is_announced))
        if not (yield from reader.accept_words(*words(form.head))):
            return False
        yield from reader.skip(SPACE)
        name, call_id = (yield from reader.collect(_NAME)), None
        if form.numbers_calls:
            name, call_id = name.rpartition(":")[0], words(form.head)[-1] + name
        if form.id_marker and (yield from reader.accept(form.id_marker)):
            yield from reader.skip(_NAME)  # ours takes its place, since models repeat theirs
        if not name or not (is_announced or name in self._expected.schemas):
            return False
        has_neck = bool(words(form.neck)) and (yield from reader.accept_words(*words(form.neck)))
        yield from reader.skip(SPACE)
        if not has_neck and not (yield from reader.peek(_first_of_arguments(form), *words(form.tail)[:1])):
            return False
        self._start_call(name, call_id)
        match form.arguments:
            case Tags() as tags:
                yield from TagReader(reader, tags, self._types(name), words(form.tail), self._arguments).read()
            case Literals() as syntax:
                yield from LiteralReader(reader, syntax, self._arguments).read()
            case None:
                yield from read_json_arguments(reader, self._arguments, stops)
        return True

    def _envelope(self, stops: tuple[str, ...], is_announced: bool) -> Reading[bool]:
        """An object with a name and arguments, in either order."""
        reader, is_named = self._reader, False
        early: list[str] | None = None
        if not (yield from reader.accept("{")):
            return False
        while (key := (yield from self._key())) is not None:
            if key == "name" and not is_named:
                name = yield from read_json_string(reader)
                if not name or not (is_announced or name in self._expected.schemas):
                    return False
                self._start_call(name)
                self._arguments("".join(early or ()))
                is_named = True
            elif not (is_named or is_announced or key in ("type", "arguments", "parameters")):
                return False  # an answer in JSON, which should not wait
            elif key in ("arguments", "parameters") and early is None:
                early = []
                sink: Sink = self._arguments if is_named else early.append
                yield from reader.accept("null")
                yield from read_json_arguments(reader, sink, stops)
            else:
                yield from read_json(reader, discard, stops)
        is_whole = (yield from reader.accept("}")) or not (yield from reader.accept_cut("}"))
        if is_named and early is None and is_whole:
            self._arguments("{}")
        return is_named

    def _key(self) -> Reading[str | None]:
        yield from self._reader.skip(SPACE_OR_COMMA)
        key = yield from read_json_string(self._reader)
        if key is None or not (yield from self._reader.accept_words(":")):
            return None
        yield from self._reader.skip(SPACE)
        return key

    def _start_call(self, name: str, call_id: str | None = None) -> None:
        self._reader.stop_recording()
        self._space, self._follows_call = [], True
        self._trimmed = "" if self._has_text else " \t\r\n"
        self._drops_call = self.num_calls == self._expected.max_calls
        if not self._drops_call:
            self.num_calls += 1
            self._pieces.append(Piece("call", name, call_id))

    def _arguments(self, text: str) -> None:
        if text and not self._drops_call:
            self._pieces.append(Piece("arguments", text))

    def _reasoning(self, text: str) -> None:
        self._write("reasoning", text)

    def _text(self, text: str) -> None:
        if self._write("text", text):
            self._has_text, self._follows_call = True, False

    def _write(self, kind: Kind, text: str) -> bool:
        if solid := text.rstrip():
            self._pieces.append(Piece(kind, ("".join(self._space) + solid).lstrip(self._trimmed)))
            self._space, self._trimmed = [], ""
        if len(solid) < len(text):
            self._space.append(text[len(solid) :])
        return bool(solid)


def _first_of_arguments(form: ToolFormat) -> str:
    syntax = form.arguments
    return "{" if syntax is None else syntax.key_open if isinstance(syntax, Tags) else syntax.open
