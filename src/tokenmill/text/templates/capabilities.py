"""Finds out which messages a template can render, by giving it small conversations and looking for their words."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from tokenmill.text.messages import Message, text_part

# Where an instruction stands: as the first message, among the instructions right after that, or anywhere else.
Place = Literal["first", "opening", "later"]

SHORT_ID_LENGTH = 9
_DESCRIPTION = "Looks zqfqz."
_SCHEMA = {"type": "object", "properties": {"at": {"type": "string", "description": "Where."}}, "required": ["at"]}
PROBE_TOOL = {"type": "function", "function": {"name": "look", "description": _DESCRIPTION, "parameters": _SCHEMA}}

# Words that no template writes by itself.
_WORD, _OTHER_WORD, _QUESTION, _ANSWER, _UNSEEN = (f"zq{name}qz" for name in ("a", "b", "c", "d", "e"))
_ARGUMENTS = {"at": _WORD}
_SHORT_ID = "0" * SHORT_ID_LENGTH


@dataclass
class Capabilities:
    """Says what a template can render. The defaults describe one that takes plain text, and any role anywhere."""

    # The roles whose content may be a list of parts, and those whose content must be.
    takes_parts: set[str] = field(default_factory=set)
    needs_parts: set[str] = field(default_factory=set)
    # The role to give a system or developer turn. None if it cannot be a turn of its own there.
    instruction_roles: dict[tuple[str, Place], str | None] = field(default_factory=dict)
    takes_user_after_tool: bool = True
    # How a turn with nothing but tool calls must spell its content.
    content_beside_calls: Literal["empty", "missing", "null"] = "empty"
    takes_text_arguments: bool = False
    needs_text_arguments: bool = False
    needs_short_ids: bool = False
    shows_tools: bool = False
    shows_calls: bool = False
    shows_results: bool = False


class CapabilityProbe:
    """Finds a template's capabilities. Each probe builds its conversation with what the earlier ones found."""

    def __init__(self, render: Callable[[Sequence[Message]], str]) -> None:
        self._render = render
        self._caps = Capabilities()

    def run(self) -> Capabilities:
        self._probe_content("user", [], [])
        question = self._turn("user", _QUESTION)
        self._probe_content("system", [], [question])
        self._probe_content("assistant", [question], [question])
        self._probe_content_beside_calls()
        self._probe_content("tool", [question, self._call(self._working_arguments())], [])
        self._probe_calls()
        for place in get_args(Place):
            self._probe_instructions(place)
        return self._caps

    def _probe_content(self, role: str, before: list[Message], after: list[Message]) -> None:
        def prompt(content: object) -> str:
            return self._prompt([*before, {**self._turn(role, ""), "content": content}, *after])

        def reads_parts(*words: str) -> bool:
            # A template that prints the list itself shows the extra key too.
            text = prompt([text_part(word) | {"extra": _UNSEEN} for word in words])
            return all(word in text for word in words) and _UNSEEN not in text

        if reads_parts(_WORD, _OTHER_WORD):
            self._caps.takes_parts.add(role)
        if _WORD not in prompt(_WORD) and (reads_parts(_WORD) or "user" in self._caps.needs_parts):
            self._caps.needs_parts.add(role)

    def _probe_content_beside_calls(self) -> None:
        prompts = {}
        for spelling in ("empty", "missing", "null"):
            self._caps.content_beside_calls = spelling
            prompts[spelling] = self._exchange(self._working_arguments())
        # Without content, some templates leave out the end of the turn.
        endings = {spelling: prompt.partition(_WORD)[2] for spelling, prompt in prompts.items()}
        is_cut_short = len(endings["missing"]) < len(endings["empty"])
        if _WORD in prompts["missing"] and prompts["missing"] != prompts["empty"] and not is_cut_short:
            self._caps.content_beside_calls = "missing"
        elif _WORD in prompts["empty"] or _WORD not in prompts["null"]:
            self._caps.content_beside_calls = "empty"

    def _working_arguments(self) -> object:
        """Returns a call's arguments as a dict, or as JSON text if the template shows only that."""
        as_text = json.dumps(_ARGUMENTS)
        return as_text if _WORD not in self._exchange(_ARGUMENTS) and _WORD in self._exchange(as_text) else _ARGUMENTS

    def _probe_calls(self) -> None:
        caps, as_text = self._caps, json.dumps(_ARGUMENTS)
        from_dict, from_text = self._exchange(_ARGUMENTS), self._exchange(as_text)
        caps.shows_calls = _WORD in from_dict + from_text
        caps.shows_results = _ANSWER in from_dict + from_text
        caps.shows_tools = _DESCRIPTION in self._prompt([self._turn("user", _QUESTION)])
        caps.takes_text_arguments = _WORD in from_text
        caps.needs_text_arguments = as_text in from_text and (_WORD not in from_dict or repr(_ARGUMENTS) in from_dict)
        arguments = self._working_arguments()
        if self._exchange(arguments):
            caps.needs_short_ids = not self._exchange(arguments, call_id="call_" + "0" * 24)
            caps.takes_user_after_tool = bool(self._exchange(arguments, after=[self._turn("user", _QUESTION)]))

    def _probe_instructions(self, place: Place) -> None:
        roles, question = self._caps.instruction_roles, self._turn("user", _QUESTION)
        first = [self._turn("system", _OTHER_WORD)] if place != "first" and roles["system", "first"] else []
        history = [question, self._turn("assistant", _ANSWER)] if place == "later" else []

        def prompt(role: str) -> str:
            """Returns the prompt with an instruction in this role, or "" if any instruction is lost."""
            text = self._prompt([*first, *history, {**self._turn("system", _WORD), "role": role}, question])
            return text if _WORD in text and (not first or _OTHER_WORD in text) else ""

        as_system, as_developer = prompt("system"), prompt("developer")
        # A template that fails without the instruction too, say for want of a variable, has told us nothing.
        is_lost = not as_system and _QUESTION in self._prompt([*first, *history, question])
        is_hoisted = as_system.find(_WORD) < as_system.find(_ANSWER)
        roles["system", place] = None if is_lost else "system"
        # Many templates print any role's name. One that knows the developer treats it unlike an invented role.
        if as_developer and as_developer.lower() != prompt(_UNSEEN).lower().replace(_UNSEEN, "developer"):
            roles["developer", place] = "developer"
        else:
            roles["developer", place] = None if is_lost or is_hoisted else "system"

    def _exchange(self, arguments: object, call_id: str = _SHORT_ID, after: Sequence[Message] = ()) -> str:
        """Returns the prompt for a question, a call and its result."""
        result = {**self._turn("tool", _ANSWER), "tool_call_id": call_id}
        return self._prompt([self._turn("user", _QUESTION), self._call(arguments, call_id), result, *after])

    def _call(self, arguments: object, call_id: str = _SHORT_ID) -> Message:
        turn = self._turn("assistant", "")
        turn["tool_calls"] = [{"id": call_id, "type": "function", "function": {"name": "look", "arguments": arguments}}]
        if self._caps.content_beside_calls == "missing":
            del turn["content"]
        elif self._caps.content_beside_calls == "null":
            turn["content"] = None
        return turn

    def _turn(self, role: str, text: str) -> dict[str, Any]:
        link = {"name": "look", "tool_call_id": _SHORT_ID} if role == "tool" else {}
        return {"role": role, "content": [text_part(text)] if role in self._caps.needs_parts else text, **link}

    def _prompt(self, messages: Sequence[Message]) -> str:
        """Returns the prompt for the messages, or "" if the template refuses them."""
        try:
            return self._render(messages)
        except Exception:  # a template is a program, and may fail in any way
            return ""
