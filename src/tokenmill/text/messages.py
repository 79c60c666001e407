"""Checks chat messages, and reduces the spellings that OpenAI's API accepts to one."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tokenmill import validation
from tokenmill.bounded_json import parse_json
from tokenmill.errors import InvalidInputError
from tokenmill.text.plain_data import plain_data

Message = Mapping[str, Any]

# Templates read reasoning under any of these names. The first that a message has counts.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
INSTRUCTION_ROLES = ("system", "developer")
_TEXT_KEYS = ("name", "refusal", "tool_call_id", *REASONING_KEYS)
_IMAGE_KEYS = {"image_url": ("image_url",), "image": ("image", "url", "path"), "image_pil": ("image_pil",)}
# The types of part that hold text, each with the key that the text is under.
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_REASONING_PARTS = ("thinking", "reasoning")


class ImagePart(NamedTuple):
    """Holds an image from another API's request, with the name of the field that it has there."""

    field: str
    url: str


def normalize(messages: object) -> list[dict[str, Any]]:
    """Returns checked copies of the messages, without nulls.

    Content is text or a list of parts, and only a turn with tool calls may lack it. Every call is a function's,
    and its arguments are a dict, or else the text that does not parse as one. A part that no model here reads
    is refused in the user's last message. Elsewhere it becomes a note, or it would fail every later turn.
    """
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        validation.refuse("messages", "a list of at least one message", messages)
    last_user = _last_user_index(messages)
    checked = [_message(f"messages[{i}]", message, is_last_user=i == last_user) for i, message in enumerate(messages)]
    _modernize_functions(checked)
    return checked


def take_images(
    messages: object, *, reads_images: bool, why_not: str | None = None
) -> tuple[object, dict[str, object]]:
    """Returns the messages with each image's part left bare, and the images' sources by their fields.

    For a model that reads only text, an image in the user's last message is refused, and any other becomes a note.
    `normalize` checks the rest.
    """
    if not isinstance(messages, list | tuple):
        return messages, {}
    sources: dict[str, object] = {}
    last_user = _last_user_index(messages)

    def bare(index: int, place: int, part: object) -> object:
        if not (image := _image_source(f"messages[{index}].content[{place}]", part)):
            return part
        field, source = image
        if reads_images:
            sources[field] = source
            return {"type": "image"}
        if index == last_user:
            reason = f": {why_not}" if why_not else ""
            raise InvalidInputError(field, f"cannot be used, since this model reads only text{reason}", "leave it out")
        return _omission_note("image")

    def without_images(index: int, message: object) -> object:
        if not (isinstance(message, Mapping) and isinstance(parts := message.get("content"), list | tuple)):
            return message
        return {**message, "content": [bare(index, place, part) for place, part in enumerate(parts)]}

    return [without_images(index, message) for index, message in enumerate(messages)], sources


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def text_of(message: Message) -> str:
    """Returns a normalized message's content as one string."""
    content = message.get("content", "")
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def _last_user_index(messages: Sequence[Any]) -> int:
    roles = [m.get("role") if isinstance(m, Mapping) else getattr(m, "role", None) for m in messages]
    return max((index for index, role in enumerate(roles) if role == "user"), default=-1)


def _image_source(field: str, part: object) -> tuple[str, object] | None:
    if isinstance(part, ImagePart):
        return part.field, part.url
    if not isinstance(part, Mapping) or (part_type := str(part.get("type"))) not in _IMAGE_KEYS:
        return None
    key = next((key for key in _IMAGE_KEYS[part_type] if part.get(key) is not None), part_type)
    source = part.get(key)
    return f"{field}.{key}", source.get("url") if isinstance(source, Mapping) else source


def _omission_note(part_type: str) -> dict[str, str]:
    return text_part(f"[{part_type[:64]} omitted: this model cannot read it]")


def _message(field: str, value: object, *, is_last_user: bool) -> dict[str, Any]:
    message = _object(field, plain_data(field, value), "a dict with a role and content")
    _string(f"{field}.role", message.get("role"))
    for key in _TEXT_KEYS:
        _string(f"{field}.{key}", message.get(key, ""))
    if (audio := message.pop("audio", None)) and not message.get("content"):  # an earlier spoken answer
        transcript = audio.get("transcript") if isinstance(audio, dict) else None
        message["content"] = transcript or [_omission_note("audio")]
    if isinstance(message.get("content"), list) and message["role"] == "assistant":
        _take_reasoning_parts(message)
    if calls := _tool_calls(f"{field}.tool_calls", message.get("tool_calls", [])):
        message["tool_calls"] = calls
    else:
        message.pop("tool_calls", None)
    if "function_call" in message:
        message["function_call"] = _function(f"{field}.function_call", message["function_call"])
    if "content" in message or "refusal" in message or not (calls or "function_call" in message):
        content = _content(f"{field}.content", message.get("content", ""), is_last_user)
        message["content"] = content or message.get("refusal", "")
    if reasoning := [message[key] for key in REASONING_KEYS if key in message]:
        message |= dict.fromkeys(REASONING_KEYS, reasoning[0])
    return message


def _take_reasoning_parts(message: dict[str, Any]) -> None:
    """Moves reasoning that a client sent as parts of the content to its own key."""
    thoughts, others = [], []
    for part in message["content"]:
        if isinstance(part, dict) and part.get("type") in _REASONING_PARTS:
            thought = part.get(part["type"], part.get("text"))
            chunks = thought if isinstance(thought, list) else [{"text": thought}]  # Mistral nests text parts
            thoughts += [chunk.get("text") for chunk in chunks if isinstance(chunk, dict)]
        else:
            others.append(part)
    message["content"] = others
    if reasoning := "\n".join(thought for thought in thoughts if isinstance(thought, str)):
        message.setdefault(REASONING_KEYS[0], reasoning)


def _content(field: str, content: object, is_last_user: bool) -> str | list[dict[str, Any]]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        validation.refuse(field, "text, or a list of parts", content)
    return [_part(f"{field}[{index}]", part, is_last_user) for index, part in enumerate(content)]


def _part(field: str, value: object, is_last_user: bool) -> dict[str, Any]:
    part = _object(field, value, "a dict with a type and text")
    if part == {"type": "image"}:
        return part
    part_type = _string(f"{field}.type", part.get("type"))
    if key := _TEXT_PARTS.get(part_type):
        text = _string(f"{field}.{key}", part.get(key))
        return part if part_type == "text" else text_part(text)
    if is_last_user:
        cause = f"is {part_type[:64]!r}, which is not supported"
        raise InvalidInputError(f"{field}.type", cause, "send only text and images")
    return _omission_note(part_type)


def _tool_calls(field: str, calls: object) -> list[dict[str, Any]]:
    if not isinstance(calls, list):
        validation.refuse(field, "a list of tool calls", calls)
    return [_tool_call(f"{field}[{index}]", call) for index, call in enumerate(calls)]


def _tool_call(field: str, value: object) -> dict[str, Any]:
    call = _object(field, value, "a dict with a type and a function")
    _string(f"{field}.id", call.get("id", ""))
    if validation.one_of(f"{field}.type", call.get("type", "function"), ("function", "custom")) == "function":
        function = _function(f"{field}.function", call.get("function"))
    else:  # templates know only functions
        custom = _object(f"{field}.custom", call.pop("custom", None), "a dict with a name and input")
        name, text = (_string(f"{field}.custom.{key}", custom.get(key)) for key in ("name", "input"))
        function = {"name": name, "arguments": {"input": text}}
    return call | {"type": "function", "function": function}


def _function(field: str, value: object) -> dict[str, Any]:
    function = _object(field, value, "a dict with a name and arguments")
    _string(f"{field}.name", function.get("name"))
    return function | {"arguments": call_arguments(function.get("arguments", {}))}


def call_arguments(value: object) -> dict[str, Any] | str:
    """Returns a call's arguments as a dict, or as text if they are no JSON object.

    They are never refused, since a model wrote them and the client will send them again with every later turn.
    """
    if isinstance(value, dict):
        return value
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if text.strip() in ("", "null"):
        return {}
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(parsed := plain_data("arguments", parse_json("messages", text)), dict):
            return parsed
    return text


def _modernize_functions(messages: list[dict[str, Any]]) -> None:
    """Turns the legacy `function_call` and `function` role into a tool call and its result, linked by an id."""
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
