"""Reads text that is still arriving.

Parsers are generators, written as if the whole text were there. A read that cannot be decided yet yields, and goes on
when there is more. So no result depends on where the text was cut, and nothing is read twice.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeAlias, TypeVar

from tokenmill.text.stop_strings import StopStrings

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Sink = Callable[[str], object]

# A lone surrogate stands for a hidden special token, which framing passes over as it does white space.
SPACE = re.compile(r"[\s\ud800-\udfff]+")
SPACE_OR_COMMA = re.compile(r"[\s,\ud800-\udfff]+")


def discard(_: str) -> None:
    pass


class Reader:
    """Holds the unread output. Within the answer, a stop string ends it."""

    def __init__(self, stops: StopStrings | None = None) -> None:
        self.is_cut = False  # the end is the token limit's, and not the model's
        self.answer_start: int | None = None  # as an offset into all the text; None outside the answer
        self.previous = ""  # the character that was read last, if that is known
        self._stops = stops or StopStrings(())
        self._num_fed = 0
        self._text = ""
        self._at = 0
        self._has_ended = False
        self._recording: list[str] | None = None

    def feed(self, text: str, *, is_last: bool) -> None:
        self._num_fed += len(text)
        self._append(text, is_last)

    def unread(self, text: str) -> None:
        """Puts back the text that was read last."""
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self._text, self._at = text + self._text[self._at :], 0
        if text:
            self.previous = ""
        count = len(text)
        while count > 0 and self._recording:
            last = self._recording.pop()
            if len(last) > count:
                self._recording.append(last[:-count])
            count -= len(last)

    def enter_answer(self) -> None:
        """Marks the unread text as the answer's or its calls', to which stop strings and logprobs belong."""
        if self.answer_start is None:
            unread, self._text, self._at = self._text[self._at :], "", 0
            self.answer_start = self._num_fed - len(unread)
            self._append(unread, self._has_ended)

    def leave_answer(self) -> None:
        """Marks the unread text as reasoning or framing."""
        self.answer_start = None
        self._text += self._stops.flush()

    def _append(self, text: str, is_last: bool) -> None:
        if self.answer_start is not None:
            text = self._stops.push(text, is_last=is_last)
        self._text, self._at = self._text[self._at :] + text, 0
        self._has_ended = is_last or self._stops.match is not None

    def record(self, earlier: str = "") -> None:
        """Starts to keep what is read, in case it turns out to be plain text."""
        self._recording = [earlier]

    def stop_recording(self) -> str:
        recorded, self._recording = self._recording or [], None
        return "".join(recorded)

    def take(self, count: int) -> Reading[str]:
        """Reads `count` characters, or fewer if the output ends first."""
        while len(self._text) - self._at < count and not self._has_ended:
            yield
        piece = self._text[self._at : self._at + count]
        self._at += len(piece)
        self.previous = piece[-1:] or self.previous
        if self._recording is not None:
            self._recording.append(piece)
        return piece

    def is_at_end(self) -> Reading[bool]:
        while self._at == len(self._text) and not self._has_ended:
            yield
        return self._at == len(self._text)

    def peek(self, *markers: str) -> Reading[str | None]:
        """Returns the longest of the markers that comes next, without reading it."""
        while True:
            rest = self._text[self._at : self._at + max(map(len, markers), default=0)]
            if self._has_ended or not any(len(marker) > len(rest) and marker.startswith(rest) for marker in markers):
                return max(filter(rest.startswith, markers), key=len, default=None)
            yield

    def accept(self, *markers: str) -> Reading[str | None]:
        """Reads and returns the longest of the markers that comes next, if any does."""
        if marker := (yield from self.peek(*markers)):
            yield from self.take(len(marker))
        return marker

    def accept_cut(self, *markers: str) -> Reading[bool]:
        """Says whether the limit or a stop string came here or within one of the markers, and takes that part."""
        if (yield from self.is_at_end()):
            return self._is_cut_short()
        yield from self.peek(*markers)  # this waits while a marker may be arriving
        return bool((yield from self.take(len(self._cut_marker(markers)))))

    def _is_cut_short(self) -> bool:
        return self._has_ended and (self.is_cut or self._stops.match is not None)

    def _cut_marker(self, markers: tuple[str, ...]) -> str:
        """Returns the unread text if it is the start of a marker that was cut short."""
        if not self._is_cut_short():
            return ""
        rest = self._text[self._at : self._at + max(map(len, markers), default=0)]
        written = rest + self._stops.dropped
        is_start = any(len(rest) < len(marker) and marker.startswith(written[: len(marker)]) for marker in markers)
        return rest if is_start else ""

    def accept_after_space(self, marker: str) -> Reading[bool]:
        """Reads any white space and then the marker, and says whether the marker was there."""
        yield from self.skip(SPACE)
        return (yield from self.accept(marker)) is not None

    def skip(self, run: re.Pattern[str], sink: Sink = discard) -> Reading[None]:
        """Reads for as long as the characters match `run`, and passes them to the sink."""
        while not (yield from self.is_at_end()) and (match := run.match(self._text, self._at)):
            sink((yield from self.take(match.end() - match.start())))

    def collect(self, run: re.Pattern[str]) -> Reading[str]:
        pieces: list[str] = []
        yield from self.skip(run, pieces.append)
        return "".join(pieces)

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str | None]:
        """Passes the text before the first marker to the sink, and returns that marker without reading it.

        The start of a marker that was cut short is dropped, unless it reads as ordinary text.
        """
        while True:
            yield from self.skip(_plain_run(markers), sink)
            if (marker := (yield from self.peek(*markers))) or (yield from self.is_at_end()):
                return marker
            rest = self._cut_marker(markers)
            is_lone_bracket = len(rest) == 1 and (self.previous == " " or self.previous.isalnum())
            if ("<" in rest or rest.lstrip().startswith(("[", "]"))) and not is_lone_bracket:
                yield from self.take(len(rest))
                return None
            sink((yield from self.take(1)))


@lru_cache(maxsize=256)
def _plain_run(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Returns a regex for a run of characters with which none of the markers starts."""
    starts = re.escape("".join(marker[0] for marker in markers))
    return re.compile(f"[^{starts}]+" if starts else "(?s).+")
