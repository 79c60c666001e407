"""Checks chat messages, and reduces the spellings that OpenAI's API accepts to one."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tokenmill import validation
from tokenmill.errors import InvalidInputError
from tokenmill.text.plain_data import plain_data

Message = Mapping[str, Any]

# Templates read reasoning under any of these names. The first that a message has counts.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_TEXT_KEYS = ("name", "refusal", "tool_call_id", *REASONING_KEYS)
_IMAGE_KEYS = {"image_url": ("image_url",), "image": ("image", "url", "path"), "image_pil": ("image_pil",)}
_MEDIA_PARTS = ("input_audio", "audio", "audio_url", "video", "video_url", "file")


class ImagePart(NamedTuple):
    """From another dialect, with the field that it has there."""

    field: str
    url: str


def normalize(messages: object) -> list[dict[str, Any]]:
    """Copies of the messages, without nulls.

    Content is text or a list of parts, and only a turn with tool calls may lack it. Every call is a function's,
    and its arguments are a dict, or else the text that does not parse as one.
    """
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        validation.refuse("messages", "a list of at least one message", messages)
    checked = [_message(f"messages[{index}]", message) for index, message in enumerate(messages)]
    _modernize_functions(checked)
    return checked


def take_images(messages: object) -> tuple[object, dict[str, object]]:
    """The messages with each picture's part left bare, and the sources by their fields. `normalize` checks the rest."""
    sources: dict[str, object] = {}

    def bare(field: str, part: object) -> object:
        if isinstance(part, ImagePart):
            sources[part.field] = part.url
            return {"type": "image"}
        if not (isinstance(part, Mapping) and isinstance(kind := part.get("type"), str) and kind in _IMAGE_KEYS):
            return part
        key = next((key for key in _IMAGE_KEYS[kind] if part.get(key) is not None), kind)
        source = part.get(key)
        sources[f"{field}.{key}"] = source.get("url") if isinstance(source, Mapping) else source
        return {"type": "image"}

    def without_images(index: int, message: object) -> object:
        if not (isinstance(message, Mapping) and isinstance(parts := message.get("content"), list | tuple)):
            return message
        return {**message, "content": [bare(f"messages[{index}].content[{i}]", part) for i, part in enumerate(parts)]}

    if isinstance(messages, list | tuple):
        messages = [without_images(index, message) for index, message in enumerate(messages)]
    return messages, sources


def spell_images(messages: list[dict[str, Any]], text: str) -> None:
    """Gives each picture's part the text that stands for it, wherever parts are joined."""
    for message in messages:
        for part in message["content"] if isinstance(message.get("content"), list) else ():
            part.setdefault("text", text)


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def text_of(content: str | list[dict[str, str]]) -> str:
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def _message(field: str, given: object) -> dict[str, Any]:
    message = _object(field, plain_data(field, given), "a dict with a role and content")
    _string(f"{field}.role", message.get("role"))
    for key in _TEXT_KEYS:
        _string(f"{field}.{key}", message.get(key, ""))
    if "audio" in message:
        raise InvalidInputError(f"{field}.audio", "is not supported; send the transcript as content")
    if calls := _tool_calls(f"{field}.tool_calls", message.get("tool_calls", [])):
        message["tool_calls"] = calls
    else:
        message.pop("tool_calls", None)
    if "function_call" in message:
        message["function_call"] = _function(f"{field}.function_call", message["function_call"])
    if "content" in message or "refusal" in message or not (calls or "function_call" in message):
        message["content"] = _content(f"{field}.content", message.get("content", "")) or message.get("refusal", "")
    if reasoning := [message[key] for key in REASONING_KEYS if key in message]:
        message |= dict.fromkeys(REASONING_KEYS, reasoning[0])
    return message


def _content(field: str, content: object) -> str | list[dict[str, Any]]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        validation.refuse(field, "text, or a list of parts", content)
    return [_part(f"{field}[{index}]", part) for index, part in enumerate(content)]


def _part(field: str, given: object) -> dict[str, Any]:
    part = _object(field, given, "a dict with a type and text")
    if part == {"type": "image"}:
        return part
    if part.get("type") in _MEDIA_PARTS:
        raise InvalidInputError(
            f"{field}.type", f"is {part['type']}, which is not supported; send only text and images"
        )
    kind = validation.one_of(f"{field}.type", part.get("type"), ("text", "refusal"))
    text = _string(f"{field}.{kind}", part.get(kind))
    return part if kind == "text" else text_part(text)


def _tool_calls(field: str, calls: object) -> list[dict[str, Any]]:
    if not isinstance(calls, list):
        validation.refuse(field, "a list of tool calls", calls)
    return [_tool_call(f"{field}[{index}]", call) for index, call in enumerate(calls)]


def _tool_call(field: str, given: object) -> dict[str, Any]:
    call = _object(field, given, "a dict with a type and a function")
    _string(f"{field}.id", call.get("id", ""))
    if validation.one_of(f"{field}.type", call.get("type", "function"), ("function", "custom")) == "function":
        function = _function(f"{field}.function", call.get("function"))
    else:  # templates know only functions
        custom = _object(f"{field}.custom", call.pop("custom", None), "a dict with a name and input")
        name, text = (_string(f"{field}.custom.{key}", custom.get(key)) for key in ("name", "input"))
        function = {"name": name, "arguments": {"input": text}}
    return call | {"type": "function", "function": function}


def _function(field: str, given: object) -> dict[str, Any]:
    function = _object(field, given, "a dict with a name and arguments")
    _string(f"{field}.name", function.get("name"))
    return function | {"arguments": _arguments(function.get("arguments", {}))}


def _arguments(given: object) -> dict[str, Any] | str:
    """Never refused: a model wrote them, and the client will send them again with every later turn."""
    if isinstance(given, dict):
        return given
    text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
    if text.strip() in ("", "null"):
        return {}
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(parsed := plain_data("arguments", json.loads(text)), dict):
            return parsed
    return text


def _modernize_functions(messages: list[dict[str, Any]]) -> None:
    """The legacy `function_call` and `function` role become a tool call and its result, linked by an id."""
    link: dict[str, str] = {}
    for index, message in enumerate(messages):
        if function := message.pop("function_call", None):
            # Some clients repeat a tool call under the legacy key.
            call = message.setdefault("tool_calls", [{"type": "function", "function": function}])[0]
            link = {"tool_call_id": call.setdefault("id", f"call{index:05}")}
        if message["role"] == "function":
            message.update(link | message, role="tool")


def _object(field: str, value: object, expected: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        validation.refuse(field, expected, value)
    return {key: item for key, item in value.items() if item is not None}


def _string(field: str, value: object) -> str:
    if not isinstance(value, str):
        validation.refuse(field, "a string", value)
    return value
