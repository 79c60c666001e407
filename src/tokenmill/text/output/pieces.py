"""Defines the pieces that an output is split into, and the buffer that gathers them."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from tokenmill.text.output.prose import Prose

Kind = Literal["reasoning", "text", "call", "arguments"]


class Piece(NamedTuple):
    """Holds a piece of output. A call's text is the tool's name, and the argument pieces after it belong to it."""

    kind: Kind
    text: str
    call_id: str | None = None


def calls_in(pieces: Iterable[Piece]) -> list[tuple[str, str]]:
    """Returns the name of each call, with the text of its arguments."""
    calls: list[tuple[str, list[str]]] = []
    for piece in pieces:
        if piece.kind == "call":
            calls.append((piece.text, []))
        elif piece.kind == "arguments":
            calls[-1][1].append(piece.text)
    return [(name, "".join(arguments)) for name, arguments in calls]


class PieceBuffer:
    """Gathers pieces. It holds back white space, which is dropped if it turns out to border on a marker."""

    def __init__(self, max_calls: int | None) -> None:
        self.num_calls = 0
        self.has_text = False
        self.follows_call = False
        self.prose = Prose()
        self._max_calls = max_calls
        self._pieces: list[Piece] = []
        self._space: list[str] = []
        self._trimmed = ""  # the characters that are dropped from the start of the next text
        self._drops_call = False

    def take(self) -> list[Piece]:
        pieces, self._pieces = self._pieces, []
        return pieces

    def reasoning(self, text: str) -> None:
        self._write("reasoning", text)

    def text(self, text: str) -> None:
        self.prose.add(text)
        if self._write("text", text):
            self.has_text, self.follows_call = True, False

    def start_call(self, name: str, call_id: str | None = None) -> None:
        self.drop_space("" if self.has_text else " \t\r\n")
        self.follows_call = True
        self._drops_call = self.num_calls == self._max_calls
        if not self._drops_call:
            self.num_calls += 1
            self._pieces.append(Piece("call", name, call_id))

    def arguments(self, text: str) -> None:
        if text and not self._drops_call:
            self._pieces.append(Piece("arguments", text))

    def drop_space(self, trimmed: str = "") -> None:
        """Drops the white space that is held back, and the `trimmed` characters from the start of what comes next."""
        self._space, self._trimmed = [], trimmed

    def finish(self) -> None:
        if not self.follows_call and (space := "".join(self._space).lstrip(self._trimmed)):
            self._pieces.append(Piece("text", space))

    def _write(self, kind: Kind, text: str) -> bool:
        if stripped := text.rstrip():
            self._pieces.append(Piece(kind, ("".join(self._space) + stripped).lstrip(self._trimmed)))
            self.drop_space()
        if len(stripped) < len(text):
            self._space.append(text[len(stripped) :])
        return bool(stripped)
