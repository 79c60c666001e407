"""Parses a model's output into reasoning, text and tool calls, by the descriptions in `formats.py`."""

import re
from functools import lru_cache

from tokenmill.text.output.calls import CallReader
from tokenmill.text.output.formats import (
    NAME,
    Channels,
    Expectation,
    ReasoningFormat,
    words,
)
from tokenmill.text.output.pieces import Piece, PieceBuffer, calls_in
from tokenmill.text.output.prose import FENCE
from tokenmill.text.output.reader import SPACE, Reader, Reading, discard
from tokenmill.text.output.value_types import ValueTypes
from tokenmill.text.output.values import ValueReader, is_json
from tokenmill.text.stop_strings import StopStrings

_LINE_ENDS = re.compile(r"\n+")
_ROLES = ("assistant", "user", "system", "developer", "all")


class Scanner:
    """Parses one sequence's output as it arrives. How the text is split does not change the result."""

    def __init__(self, expectation: Expectation, stops: StopStrings | None = None) -> None:
        self._expected = expectation
        self._stops = stops or StopStrings(())
        self._reader = Reader(self._stops)
        self._pieces = PieceBuffer(expectation.max_calls)
        self._types_of = lru_cache(lambda name: ValueTypes.of_arguments(expectation.schemas.get(name, {})))
        tool_format, reasoning = expectation.calls, expectation.reasoning
        channels = reasoning.channels if reasoning else None
        # Where a message's header names the tool, no call stands within a message.
        is_named_in_header = tool_format and tool_format.reasoning and channels and channels.recipient
        self._format = None if is_named_in_header else tool_format
        self._triggers = self._format.triggers if self._format else ()
        self._tagged = None if channels else reasoning
        self._has_quoted_marker = False
        self._scan = self._output()

    @property
    def num_calls(self) -> int:
        return self._pieces.num_calls

    @property
    def answer_start(self) -> int | None:
        """Returns the offset at which the answer began, or None while the output is reasoning or framing."""
        return self._reader.answer_start

    def feed(self, text: str, *, is_last: bool = False, is_cut: bool = False) -> list[Piece]:
        """Parses more text, and returns the new pieces. `is_cut` says that a limit, not the model, ended it."""
        self._reader.is_cut = is_cut
        # Stop strings hold only within the answer, so they must not get ahead of the parser, which finds its end.
        parts = [text] if self._stops.is_empty else list(text) or [""]
        for count, part in enumerate(parts, 1):
            if self._stops.match is None:
                self._reader.feed(part, is_last=is_last and count == len(parts))
                next(self._scan, None)
        return self._pieces.take()

    def _output(self) -> Reading[None]:
        reasoning = self._expected.reasoning
        if reasoning and reasoning.channels:
            yield from self._messages(reasoning.channels)
        else:
            if reasoning:
                yield from self._unopened_thought(reasoning)
                yield from self._framing(reasoning)
            yield from self._answer(())
        self._pieces.finish()

    def _unopened_thought(self, reasoning: ReasoningFormat) -> Reading[None]:
        """Reads reasoning that the output starts in without having to open it."""
        reader, thought = self._reader, self._expected.thought
        if thought == "closed" or (thought == "before" and reasoning.unopened == "answer"):
            return
        held = [(yield from reader.collect(SPACE))]
        is_open = (yield from reader.accept(reasoning.open.strip())) or thought == "open"
        if is_open or reasoning.unopened == "reasoning":
            if not (yield from reader.accept_cut(reasoning.open.strip())):
                yield from self._thought((reasoning.close,), held[0])
        elif (yield from reader.until((reasoning.close,), held.append)):
            self._pieces.reasoning("".join(held))
            self._pieces.drop_space()
        else:
            reader.unread("".join(held))

    def _framing(self, reasoning: ReasoningFormat) -> Reading[None]:
        """Reads the thoughts and markers before an answer. They come even when the prompt has turned thinking off."""
        reader, openings = self._reader, _openings(reasoning)
        markers = (*openings, reasoning.close, *words(reasoning.answer_open), *words(reasoning.answer_close))
        while True:
            space = yield from reader.collect(SPACE)
            if not (marker := (yield from reader.accept(*markers))):
                break
            if marker in openings:
                yield from self._thought((reasoning.close,), "")
            elif marker == reasoning.close or "\n" in reasoning.answer_open:
                yield from reader.skip(_LINE_ENDS)
        reader.unread(space)

    def _thought(self, ends: tuple[str, ...], space: str) -> Reading[None]:
        """Reads reasoning up to one of `ends`. Whole calls that nothing but the end follows are left for the answer."""
        reader, pieces = self._reader, self._pieces
        pieces.drop_space("\n")
        pieces.reasoning(space)
        while (yield from reader.until((*ends, *self._triggers), pieces.reasoning)) in self._triggers:
            tentative = _TentativeCalls(self._expected, pieces)
            while tentative.may_be_calls and (trigger := (yield from reader.accept(*self._triggers))):
                tentative.feed(trigger)
                yield from reader.until((*ends, *self._triggers), tentative.feed)
            if not tentative.may_be_calls:
                continue
            ending = ((yield from reader.accept(*ends)) or "") + (yield from reader.collect(SPACE))
            is_last = (yield from reader.is_at_end()) and (bool(ending) or not (yield from reader.accept_cut()))
            if is_last and not reader.is_cut and tentative.is_whole():
                reader.unread(tentative.text + ending)
            else:
                pieces.reasoning(tentative.text)
                reader.unread(ending)
            break
        pieces.drop_space()

    def _messages(self, channels: Channels) -> Reading[None]:
        """Reads output that is a series of channel messages, each of which is reasoning, an answer or a call."""
        reader, header = self._reader, self._expected.header
        bodies, ends = (channels.body, *channels.other_bodies), (*channels.ends, channels.start, *channels.other_starts)
        while not (yield from reader.is_at_end()):
            if not any(body in header for body in bodies):
                written: list[str] = []
                marker = yield from reader.until((*bodies, *self._triggers), written.append)
                if marker not in bodies and not _is_header(text := "".join(written), marker, reader.is_cut):
                    reader.unread(text)  # the model uses no channels
                    yield from self._answer(ends)
                    yield from reader.accept(*channels.ends)
                    continue
                header += "".join(written) + ((yield from reader.accept(*bodies)) or "")
                if marker is None:
                    return
            header = header.partition(channels.body)[0]
            if name := (yield from self._recipient(channels, header)):
                self._pieces.start_call(name)
                reader.enter_answer()
                yield from ValueReader(reader, None, ends).arguments(self._types_of(name), self._pieces.arguments)
                yield from reader.until(ends, discard)
            elif re.search(channels.reasoning, header):
                yield from self._thought(ends, "")
                if (yield from reader.peek(*self._triggers)):
                    yield from self._answer(ends)
            else:
                yield from self._answer(ends)
            reader.leave_answer()
            yield from reader.accept(*channels.ends)
            header = ""

    def _recipient(self, channels: Channels, header: str) -> Reading[str | None]:
        """Returns the tool that a message is addressed to, if it is a call."""
        if not (self._expected.calls and channels.recipient and (match := re.search(channels.recipient, header))):
            return None
        name: str = match["name"]
        reader = self._reader
        space = yield from reader.collect(SPACE)
        has_object = bool((yield from reader.peek("{")))
        is_empty = bool((yield from reader.peek(*channels.ends))) or (yield from reader.is_at_end())
        if name in self._expected.schemas or (match["namespace"] and name not in _ROLES):
            if has_object or is_empty or (yield from reader.peek('"', "null")):
                return name
        elif has_object and name not in _ROLES:
            return name
        reader.unread(space)
        return None

    def _answer(self, ends: tuple[str, ...]) -> Reading[None]:
        """Reads the answer's text and calls, up to one of `ends`."""
        reader, pieces, tool_format = self._reader, self._pieces, self._format
        openers, closers = self._answer_markers()
        tools, call_ends = self._expected.schemas, (*ends, *closers)
        calls = CallReader(reader, tool_format, tools, self._types_of, pieces, call_ends) if tool_format else None
        reader.enter_answer()
        if calls and tool_format and (leading := tool_format.leading):
            yield from reader.skip(SPACE, pieces.text)
            if (yield from reader.peek(*leading, *self._triggers, *openers, *closers)) in leading:
                pieces.text((yield from calls.read(is_announced=False, needs_known_tool=True)))
        while marker := (yield from reader.until((*ends, *self._triggers, *openers, *closers), pieces.text)):
            if marker in ends:
                return
            if reader.previous == "`" and pieces.prose.is_in_inline_code and not _is_control_token(marker):
                yield from reader.until(("`", *ends), pieces.text)  # inline code only shows a marker
            elif calls and marker in self._triggers:
                yield from self._trigger(marker, calls, ends)
            elif marker in openers:
                yield from self._opener(marker)
            else:
                yield from self._closer(marker)

    def _trigger(self, marker: str, calls: CallReader, ends: tuple[str, ...]) -> Reading[None]:
        """Reads the calls that a trigger announces, unless the answer only shows them or speaks of them."""
        reader, pieces, is_token = self._reader, self._pieces, _is_control_token(marker)
        if pieces.prose.is_in_example and not is_token:
            block: list[str] = []
            if (yield from reader.until((f"\n{FENCE}", *ends), block.append)) == f"\n{FENCE}":
                pieces.text("".join(block))
                return
            reader.unread("".join(block))  # the model left its block open, and went on to a call
        is_mentioned = pieces.prose.is_mention
        text = yield from calls.read(is_announced=True, needs_known_tool=is_mentioned and not is_token)
        if is_token and not is_mentioned and not text.startswith(marker + " "):
            text = text.removeprefix(marker)  # the model thought better of a call
        self._has_quoted_marker = self._has_quoted_marker or marker in text
        pieces.text(text)

    def _answer_markers(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Lists the opening and the closing markers that may stray into an answer."""
        openers, closers = list[str](), list[str]()
        if reasoning := self._tagged:
            openers += (*_openings(reasoning), *words(reasoning.answer_open))
            closers += (reasoning.close, *words(reasoning.answer_close))
        if tool_format := self._format:
            closers += (word for word in words(tool_format.tail + tool_format.closing) if word.startswith("<"))
            closers += (word for word in words(tool_format.address) if word != NAME and not tool_format.reasoning)
        return tuple(openers), tuple(closers)

    def _opener(self, marker: str) -> Reading[None]:
        """Reads an opening marker in an answer. After text, it is text unless it is a token or its thought is empty."""
        reader, pieces, reasoning = self._reader, self._pieces, self._tagged
        if reasoning and (_is_control_token(marker) or not pieces.has_text):
            reader.leave_answer()
            yield from self._framing(reasoning)
            reader.enter_answer()
            return
        text = (yield from reader.take(len(marker))) + (yield from reader.collect(SPACE))
        if reasoning and not pieces.prose.is_mention and (yield from reader.accept(reasoning.close)):
            yield from reader.skip(_LINE_ENDS)
        else:
            self._has_quoted_marker = True
            pieces.text(text)

    def _closer(self, marker: str) -> Reading[None]:
        """Drops a closing marker in an answer, unless the answer quotes it or speaks of it within a sentence."""
        reader, pieces = self._reader, self._pieces
        follows_space = reader.previous in (" ", "'", "(") and not pieces.follows_call
        yield from reader.take(len(marker))
        is_in_sentence = follows_space and not ((yield from reader.peek("\n")) or (yield from reader.is_at_end()))
        is_quoted = pieces.prose.is_quoted or self._has_quoted_marker
        is_wrapper = self._tagged is not None and marker in words(self._tagged.answer_close)
        if is_wrapper:
            space = yield from reader.collect(SPACE)
            if (yield from reader.is_at_end()) and not self._has_quoted_marker:
                pieces.drop_space()
                return
            reader.unread(space)
        if (is_in_sentence or is_quoted) and not (_is_control_token(marker) or pieces.follows_call):
            pieces.text(marker)


class _TentativeCalls:
    """Holds back reasoning that starts as calls do, until prose follows and shows that it only discusses them."""

    def __init__(self, expected: Expectation, pieces: PieceBuffer) -> None:
        self.may_be_calls = True
        self._tools = expected.schemas
        self._pieces = pieces
        self._scanner = Scanner(Expectation(calls=expected.calls, schemas=expected.schemas))
        self._held: list[str] = []
        self._found: list[Piece] = []

    @property
    def text(self) -> str:
        return "".join(self._held)

    def feed(self, text: str) -> None:
        self._held.append(text)
        if self.may_be_calls:
            self._note(self._scanner.feed(text))
        if not self.may_be_calls:
            self._pieces.reasoning(self.text)
            self._held = []

    def is_whole(self) -> bool:
        """Says whether the text is nothing but finished calls to tools that were offered."""
        self._note(self._scanner.feed("", is_last=True))
        calls = calls_in(self._found)
        is_sound = all(name in self._tools and is_json(arguments) for name, arguments in calls)
        return self.may_be_calls and bool(calls) and is_sound

    def _note(self, found: list[Piece]) -> None:
        self._found += found
        if any(piece.kind == "text" and not SPACE.fullmatch(piece.text) for piece in found):
            self.may_be_calls = False


def _is_control_token(marker: str) -> bool:
    """Says whether a marker is spelt as only special tokens are, so that it is never prose."""
    return marker == "[TOOL_CALLS]" or any(sign in marker for sign in ("<|", "|>", "｜"))


def _openings(reasoning: ReasoningFormat) -> tuple[str, str]:
    """Returns the text that opens a thought, and its first marker, since a model may leave out the label after that."""
    return reasoning.open.strip(), words(reasoning.open)[0]


def _is_header(text: str, trigger: str | None, is_cut: bool) -> bool:
    """Says whether text that no body follows is a message's header, or a part of one, rather than an answer."""
    text = text.strip()
    is_tool_name = trigger is not None and len(text.split()) <= 1
    return is_tool_name or "<|" in text or text.startswith("to=") or (is_cut and text in ("<", "to"))
