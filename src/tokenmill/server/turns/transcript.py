"""Gathers a history that comes as blocks or items into chat messages."""

from dataclasses import dataclass, field

from tokenmill.server.reply import Json


@dataclass
class _Turn:
    head: Json
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)


class Transcript:
    """Neighbours of one role make one message, since many templates demand that roles alternate."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []
        self._called: dict[str, str] = {}

    def add_text(self, role: str, text: str) -> None:
        # An empty turn of the user's still asks for an answer. Any other says nothing.
        if text or role == "user":
            self._turn(role).texts.append(text)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._turn("assistant").thoughts.append(text)

    def add_call(self, call_id: str, name: str, arguments: str) -> None:
        self._called[call_id] = name
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn("assistant").calls.append(call)

    def add_result(self, call_id: str, text: str) -> None:
        head = {"role": "tool", "tool_call_id": call_id}
        if call_id in self._called:  # some templates label a result by its function
            head["name"] = self._called[call_id]
        self._turns.append(_Turn(head, [text]))

    def messages(self) -> list[Json]:
        return [
            turn.head
            | {"content": "\n".join(filter(None, turn.texts))}
            | ({"reasoning_content": "\n".join(turn.thoughts)} if turn.thoughts else {})
            | ({"tool_calls": turn.calls} if turn.calls else {})
            for turn in self._turns
        ]

    def _turn(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].head["role"] != role:
            self._turns.append(_Turn({"role": role}))
        return self._turns[-1]
