"""Checks chat messages, and brings them into the shape that templates expect."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenmill import validation

Message = Mapping[str, Any]


def normalize(messages: object) -> list[dict[str, Any]]:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        validation.refuse("messages", "a list of at least one message", messages)
    return [_normalize(f"messages[{index}]", message) for index, message in enumerate(messages)]


def _normalize(field: str, message: object) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        validation.refuse(field, "a dict with a role and content", message)
    if not isinstance(message.get("role"), str):
        validation.refuse(f"{field}.role", "a string", message.get("role"))
    present = {key: value for key, value in message.items() if value is not None}
    return present | {"content": _text_of(f"{field}.content", present.get("content", ""))}


def _text_of(field: str, content: object) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for part in content if isinstance(content, Sequence) else [content]:
        match part:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case _:
                validation.refuse(field, "text, or a list of text parts", part)
    return "\n".join(texts)
