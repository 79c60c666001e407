"""From a system prompt and messages of blocks to chat messages."""

import json
import re

from tokenmill.errors import InvalidInputError
from tokenmill.server.reply import Json
from tokenmill.server.turns.given import Given
from tokenmill.server.turns.packing import unpack
from tokenmill.server.turns.transcript import Part, Transcript
from tokenmill.text.messages import ImagePart

# Claude Code starts its prompt with this line and changes it with each request, which would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_READABLE = ("text", "image", "document", "search_result")


def read_history(system: Given, messages: Given) -> list[Json]:
    transcript = Transcript()
    _add_system(transcript, system)
    for message in messages.entries():
        role, content = message["role"].one_of(("user", "assistant", "system")), message["content"]
        if message["output_config"].value or message["clear_at"].value not in (None, "never"):
            key = "output_config" if message["output_config"].value else "clear_at"
            raise InvalidInputError(message[key].field, "is not supported here; leave it out")
        if content.value is None:
            content.refuse("text or a list")
        {"system": _add_system, "user": _add_user, "assistant": _add_assistant}[role](transcript, content)
    if not messages.value or not (history := transcript.messages()):
        raise InvalidInputError("messages", "must have at least one message")
    return history


def _add_system(transcript: Transcript, content: Given) -> None:
    for block in content.parts("text"):
        block["type"].one_of(("text",))
        transcript.add_content("system", _BILLING_LINE.sub("", block["text"].text()))


def _add_user(transcript: Transcript, content: Given) -> None:
    parts: list[Part] = []
    for block in content.parts("text"):
        if block["type"].one_of((*_READABLE, "tool_result")) == "tool_result":
            result = _parts(block["content"], (*_READABLE, "tool_reference"))
            if block["is_error"].flag():  # templates have no place for the flag
                first = result.pop(0) if result and isinstance(result[0], str) else ""
                result.insert(0, f"Error: {first}")
            transcript.add_result(block["tool_use_id"].text(), *result)
        else:
            parts += _read(block)
    if parts or not content.value:  # after the results, which must follow their calls
        transcript.add_content("user", *parts)


def _add_assistant(transcript: Transcript, content: Given) -> None:
    for block in content.parts("text"):
        match block["type"].one_of(("text", "thinking", "redacted_thinking", "tool_use")):
            case "text":
                transcript.add_content("assistant", block["text"].text())
            case "thinking":
                transcript.add_reasoning(block["thinking"].text("") or unpack(block["signature"].text("")))
            case "tool_use":
                arguments = json.dumps(block["input"].value, ensure_ascii=False)
                transcript.add_call(block["id"].text(), block["name"].text(), arguments)
            case "redacted_thinking":
                pass  # only Anthropic can read it


def _parts(content: Given, allowed: tuple[str, ...]) -> list[Part]:
    return [part for block in content.parts("text") if block["type"].one_of(allowed) for part in _read(block)]


def _image(source: Given) -> ImagePart:
    if source["type"].one_of(("base64", "url")) == "url":
        return ImagePart(source["url"].field, source["url"].text())
    return ImagePart(source["data"].field, f"data:;base64,{source['data'].text()}")


def _read(block: Given) -> list[Part]:
    kind = block["type"].value
    if kind == "text":
        return [block["text"].text()]
    if kind == "image":
        return [_image(block["source"])]
    if kind == "tool_reference":  # every tool is in the prompt from the start
        return [block["tool_name"].text()]
    if block["citations"].value is not None and block["citations"]["enabled"].flag():
        raise InvalidInputError(block["citations"].field, "is not supported here; leave it out")
    source = block["source"]
    if kind == "search_result":
        lines = [source.text(), *_parts(block["content"], ("text",))]
    elif source["type"].value == "text":
        lines = [block["context"].text(""), source["data"].text()]
    elif source["type"].value == "content":
        lines = [block["context"].text(""), *_parts(source["content"], ("text", "image"))]
    else:
        raise InvalidInputError(source["type"].field, "must be text or content: a document is read only as text")
    return [block["title"].text(""), *lines]
