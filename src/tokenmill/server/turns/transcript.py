"""Gathers a history that comes as blocks or items into chat messages."""

from dataclasses import dataclass, field
from itertools import groupby

from tokenmill.server.reply import Json
from tokenmill.text.messages import ImagePart, text_part

Part = str | ImagePart


@dataclass
class _Turn:
    head: Json
    parts: list[Part] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)


class Transcript:
    """Neighbours of one role make one message, since many templates demand that roles alternate."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []
        self._called: dict[str, str] = {}

    def add_content(self, role: str, *parts: Part) -> None:
        # An empty turn of the user's still asks for an answer. Any other says nothing.
        if any(parts) or role == "user":
            self._turn(role).parts += parts

    def add_reasoning(self, text: str) -> None:
        if text:
            self._turn("assistant").thoughts.append(text)

    def add_call(self, call_id: str, name: str, arguments: str) -> None:
        self._called[call_id] = name
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn("assistant").calls.append(call)

    def add_result(self, call_id: str, *parts: Part) -> None:
        head = {"role": "tool", "tool_call_id": call_id}
        if call_id in self._called:  # some templates label a result by its function
            head["name"] = self._called[call_id]
        self._turns.append(_Turn(head, list(parts)))

    def messages(self) -> list[Json]:
        return [
            turn.head
            | {"content": _content(turn.parts)}
            | ({"reasoning_content": "\n".join(turn.thoughts)} if turn.thoughts else {})
            | ({"tool_calls": turn.calls} if turn.calls else {})
            for turn in self._turns
        ]

    def _turn(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].head["role"] != role:
            self._turns.append(_Turn({"role": role}))
        return self._turns[-1]


def _content(parts: list[Part]) -> str | list[object]:
    """Plain text, unless there are pictures."""
    parts = [part for part in parts if part]
    if all(isinstance(part, str) for part in parts):
        return _joined(parts)
    runs = [list(run) for _, run in groupby(parts, type)]
    return [part for run in runs for part in (run if isinstance(run[0], ImagePart) else [text_part(_joined(run))])]


def _joined(texts: list[Part]) -> str:
    return "\n".join(map(str, texts))
