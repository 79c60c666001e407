"""Gathers a history that comes as blocks or items into chat messages."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import dropwhile, groupby, islice

from tokenmill.server.json_encoding import Json
from tokenmill.server.turns.notes import Unreadable
from tokenmill.text.messages import ImagePart, text_part
from tokenmill.text.tools import MAX_TOOLS

ContentPart = str | ImagePart | Unreadable


@dataclass
class _Turn:
    fields: Json
    parts: list[ContentPart] = field(default_factory=list)
    newest_parts: Sequence[ContentPart] = ()  # these came with the last message that was joined to the turn
    reasoning: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)


class Transcript:
    """Builds chat messages, joining neighbours of one role, since many templates demand that roles alternate."""

    def __init__(self, *, reads_images: bool) -> None:
        self._reads_images = reads_images
        self._turns: list[_Turn] = []
        self._called: dict[str, str] = {}  # each call's function, by the call's id
        self._unanswered: OrderedDict[str, None] = OrderedDict()  # the ids of the last turn's calls, until answered
        self._held_notes: list[ContentPart] = []

    def add_content(self, role: str, *parts: ContentPart) -> None:
        # An empty turn of the user's still asks for an answer. Any other says nothing.
        if any(parts) or role == "user":
            turn = self._turn(role)
            # Agents keep a message that was refused for its image. Joined to it, their next would be refused too.
            if not self._reads_images and any(isinstance(part, ImagePart) for part in turn.newest_parts):
                turn = _Turn({"role": role})
                self._turns.append(turn)
            turn.parts += parts
            turn.newest_parts = parts

    def add_note(self, text: str) -> None:
        """Adds text that nobody in the conversation wrote. It never comes between a call and its result."""
        self._held_notes.append(text)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._turn("assistant").reasoning.append(text)

    def add_call(self, call_id: str, name: str, arguments: str) -> None:
        turn = self._turn("assistant")
        if not turn.calls:
            self._unanswered.clear()
        call_id = call_id or f"call{len(self._called):05}"
        self._called[call_id] = name
        self._unanswered[call_id] = None
        turn.calls.append({"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}})

    def add_result(self, call_id: str, *parts: ContentPart, name: str = "") -> None:
        """Adds a tool's result. Without an id it answers the first open call of that `name`, or else is a note."""
        if not call_id:
            waiting = islice(self._unanswered, MAX_TOOLS)  # so that the search stays short
            call_id = next((open_id for open_id in waiting if name in ("", self._called[open_id])), "")
        if not call_id:
            self._held_notes += [f"[The output of {name or 'a tool'}:]", *parts]
            return
        self._unanswered.pop(call_id, None)
        fields = {"role": "tool", "tool_call_id": call_id}
        if name := self._called.get(call_id, name):  # some templates label a result by its function
            fields["name"] = name
        self._turns.append(_Turn(fields, list(parts)))

    def add_finished_call(self, name: str, arguments: str, result: str) -> None:
        """Adds a call that a vendor's service ran itself, with its result."""
        call_id = f"call{len(self._called):05}"
        self.add_call(call_id, name, arguments)
        self.add_result(call_id, result)

    def forget_earlier_reasoning(self) -> None:
        """Drops the reasoning before the user's last message."""
        for turn in dropwhile(lambda turn: turn.fields["role"] != "user", reversed(self._turns)):
            turn.reasoning.clear()

    def messages(self) -> list[Json]:
        self._refuse_newest_unreadable()
        self._release_notes()
        return [
            turn.fields
            | {"content": _content(turn.parts)}
            | ({"reasoning_content": "\n".join(turn.reasoning)} if turn.reasoning else {})
            | ({"tool_calls": turn.calls} if turn.calls else {})
            for turn in self._turns
        ]

    def _refuse_newest_unreadable(self) -> None:
        """Raises for unreadable content in the user's newest message, unless that follows a tool's result.

        Agents send a file that a tool has read beside its result, and could never get past a refusal there.
        """
        turns = [turn for turn in self._turns if turn.fields["role"] not in ("system", "developer")]
        roles = [turn.fields["role"] for turn in turns[-2:]]
        if roles[-1:] == ["user"] and "tool" not in roles:
            for part in turns[-1].newest_parts:
                if isinstance(part, Unreadable):
                    raise part.error

    def _release_notes(self) -> None:
        """Adds the held notes to the user's turn, since their text may come from anywhere and has no authority."""
        if self._held_notes:
            self._last_turn("user").parts += self._held_notes
            self._held_notes = []

    def _turn(self, role: str) -> _Turn:
        if role != "assistant" or not (self._turns and self._turns[-1].calls):
            self._release_notes()
        return self._last_turn(role)

    def _last_turn(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].fields["role"] != role:
            self._turns.append(_Turn({"role": role}))
        return self._turns[-1]


def _content(parts: list[ContentPart]) -> str | list[object]:
    """Returns a message's content: plain text, or a list of parts if there are images."""
    parts = [part.note if isinstance(part, Unreadable) else part for part in parts]
    parts = [part for part in parts if part]
    if all(isinstance(part, str) for part in parts):
        return _joined(parts)
    runs = [list(run) for _, run in groupby(parts, type)]
    return [part for run in runs for part in (run if isinstance(run[0], ImagePart) else [text_part(_joined(run))])]


def _joined(texts: list[ContentPart]) -> str:
    return "\n".join(map(str, texts))
