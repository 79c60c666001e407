"""Rewrites normalized messages where a template would refuse or lose them, and nowhere else."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from tokenmill.text.messages import INSTRUCTION_ROLES, Message, text_of, text_part
from tokenmill.text.templates.capabilities import SHORT_ID_LENGTH, Capabilities, Place

# The probed role whose form of content a role gets. Any other gets the user's.
_CONTENT_LIKE = {"system": "system", "developer": "system", "assistant": "assistant", "tool": "tool"}


def fit_messages(messages: Sequence[Message], habits: Capabilities) -> list[dict[str, Any]]:
    fitted = _place_instructions(messages, habits)
    for message in fitted:
        _fit_content(message, habits)
        if "tool_calls" in message:
            message["tool_calls"] = [_fitted_call(call, habits) for call in message["tool_calls"]]
        if habits.needs_short_ids and "tool_call_id" in message:
            message["tool_call_id"] = _short_id(message["tool_call_id"])
    return fitted


def _place_instructions(messages: Sequence[Message], habits: Capabilities) -> list[dict[str, Any]]:
    """An instruction that cannot be a turn stays in place as a guest in its neighbour's, so that roles alternate."""
    turns: list[list[Message]] = []
    place: Place = "first"
    follows_guest = False
    for message in messages:
        previous_role = turns[-1][-1]["role"] if turns else None
        role = message["role"]
        if role in INSTRUCTION_ROLES:
            role = habits.instruction_roles[role, place]
            place = "later" if place == "later" else "opening"
        else:
            place = "later"
        if is_guest := role is None:
            joins_instruction = place == "opening" and previous_role in INSTRUCTION_ROLES
            joins_result = previous_role == "tool" and not habits.takes_user_after_tool
            role = previous_role if joins_instruction or joins_result else "user"
        if role != previous_role or not (is_guest or (follows_guest and role == "user")):
            turns.append([])
        turns[-1].append({**message, "role": role})
        follows_guest = is_guest
    return [_merged(turn) for turn in turns]


def _merged(turn: list[Message]) -> dict[str, Any]:
    merged = {key: value for message in turn for key, value in message.items()}
    if len(turn) > 1:
        merged["content"] = "\n\n".join(text_of(message.get("content", "")) for message in turn)
    return merged


def _fit_content(message: dict[str, Any], habits: Capabilities) -> None:
    role = _CONTENT_LIKE.get(message["role"], "user")
    content = message.get("content", "")
    if "content" not in message and habits.content_beside_calls == "missing":
        return
    if "tool_calls" in message and not content and habits.content_beside_calls == "null":
        message["content"] = None
    elif isinstance(content, str) or role not in habits.takes_parts:
        text = text_of(content)
        message["content"] = [text_part(text)] if role in habits.needs_parts else text


def _fitted_call(call: dict[str, Any], habits: Capabilities) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    if isinstance(arguments, dict) and habits.needs_text_arguments:
        arguments = json.dumps(arguments, ensure_ascii=False)
    elif isinstance(arguments, str) and not habits.takes_text_arguments:
        arguments = {"arguments": arguments}
    call = call | {"function": call["function"] | {"arguments": arguments}}
    return call | {"id": _short_id(call["id"])} if habits.needs_short_ids and "id" in call else call


def _short_id(call_id: str) -> str:
    if len(call_id) == SHORT_ID_LENGTH:
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:SHORT_ID_LENGTH]
