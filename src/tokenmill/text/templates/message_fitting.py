"""Gives each message the role, content, arguments and ids that the template's probed capabilities ask for.

A mismatch in these often loses no text, as when a list is printed as Python, so tracers could not find it. The order
and number of turns are for repairs.py, which acts only on a conversation that is refused or loses text.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from tokenmill.text.messages import INSTRUCTION_ROLES, Message, text_of, text_part
from tokenmill.text.templates.capabilities import SHORT_ID_LENGTH, Capabilities, Place
from tokenmill.text.templates.repairs import merge_turns

# Each role takes its content in the same form as one of the probed roles. An unlisted role is like the user.
_CONTENT_LIKE = {"system": "system", "developer": "system", "assistant": "assistant", "tool": "tool"}


def with_image_parts(messages: Sequence[Message], image_part: Mapping[str, str]) -> list[Message]:
    """Replaces each bare image part with `image_part`, whose text stands for the image where parts are joined."""
    fitted = list(messages)
    for index, message in enumerate(messages):
        if isinstance(parts := message.get("content"), list):
            fitted[index] = {**message, "content": [image_part if part["type"] == "image" else part for part in parts]}
    return fitted


def fit_messages(messages: Sequence[Message], caps: Capabilities) -> list[dict[str, Any]]:
    """Returns copies of the messages in the form that the template takes."""
    fitted = _place_instructions(messages, caps)
    for message in fitted:
        _fit_content(message, caps)
        if "tool_calls" in message:
            message["tool_calls"] = [_fitted_call(call, caps) for call in message["tool_calls"]]
        if caps.needs_short_ids and "tool_call_id" in message:
            message["tool_call_id"] = _short_id(message["tool_call_id"])
    return fitted


def _place_instructions(messages: Sequence[Message], caps: Capabilities) -> list[dict[str, Any]]:
    """Merges a system or developer message into a neighbouring turn where the template cannot render it alone."""
    turns: list[list[Message]] = []
    place: Place = "first"
    follows_merged = False
    for message in messages:
        previous_role = turns[-1][-1]["role"] if turns else None
        role = message["role"]
        if role in INSTRUCTION_ROLES:
            role = caps.instruction_roles[role, place]
            place = "later" if place == "later" else "opening"
        else:
            place = "later"
        if is_merged := role is None:
            joins_instruction = place == "opening" and previous_role in INSTRUCTION_ROLES
            joins_result = previous_role == "tool" and not caps.takes_user_after_tool
            role = previous_role if joins_instruction or joins_result else "user"
        if role != previous_role or not (is_merged or (follows_merged and role == "user")):
            turns.append([])
        turns[-1].append({**message, "role": role})
        follows_merged = is_merged
    return [_as_one_turn(turn) for turn in turns]


def _as_one_turn(turns: list[Message]) -> dict[str, Any]:
    if len(turns) == 1:
        return dict(turns[0])
    return merge_turns([{**turn, "content": text_of(turn)} for turn in turns])


def _fit_content(message: dict[str, Any], caps: Capabilities) -> None:
    role = _CONTENT_LIKE.get(message["role"], "user")
    content = message.get("content", "")
    if "content" not in message and caps.content_beside_calls == "missing":
        return
    if "tool_calls" in message and not content and caps.content_beside_calls == "null":
        message["content"] = None
    elif isinstance(content, str) or role not in caps.takes_parts:
        text = text_of(message)
        message["content"] = [text_part(text)] if role in caps.needs_parts else text


def _fitted_call(call: dict[str, Any], caps: Capabilities) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    if isinstance(arguments, dict) and caps.needs_text_arguments:
        arguments = json.dumps(arguments, ensure_ascii=False)
    elif isinstance(arguments, str) and not caps.takes_text_arguments:
        arguments = {"arguments": arguments}
    call = call | {"function": call["function"] | {"arguments": arguments}}
    return call | {"id": _short_id(call["id"])} if caps.needs_short_ids and "id" in call else call


def _short_id(call_id: str) -> str:
    if len(call_id) == SHORT_ID_LENGTH:
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:SHORT_ID_LENGTH]
