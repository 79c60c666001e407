"""Converts a system prompt and messages of content blocks to chat messages."""

import json
import re

from tokenmill.errors import InvalidInputError
from tokenmill.server.anthropic.tools import MessageTools
from tokenmill.server.json_cursor import JsonCursor
from tokenmill.server.turns.notes import Unreadable, left_out, readable_json, summary, unreadable
from tokenmill.server.turns.packing import unpack
from tokenmill.server.turns.transcript import ContentPart, Transcript
from tokenmill.text.messages import ImagePart

# Claude Code starts its prompt with this line and changes it with each request, which would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_TOOL_CHANGES = ("tool_addition", "tool_removal")
_NOT_SHOWN = ("redacted_thinking", "fallback", "mcp_tool_listing")  # only Anthropic's service has a use for them


class History:
    """Reads a conversation into chat messages, and applies its changes to `tools`."""

    def __init__(self, system: JsonCursor, messages: JsonCursor, tools: MessageTools, *, reads_images: bool) -> None:
        self.effort: str | None = None  # from the last system message that sets it
        self._tools = tools
        self._transcript = Transcript(reads_images=reads_images)
        self._add_system(system)
        entries = list(messages.entries())
        roles = [message["role"].one_of(("user", "assistant", "system")) for message in entries]
        last_user = max((index for index, role in enumerate(roles) if role == "user"), default=-1)
        for index, (role, message) in enumerate(zip(roles, entries, strict=True)):
            content = message["content"]
            if content.value is None and role != "system":
                content.refuse("text or a list")
            if role == "user":
                self._add_user(content)
            elif role == "assistant":
                self._add_assistant(content)
            else:
                clears = message["clear_at"].one_of(("never", "next_user_message"), "never") != "never"
                self._add_system(content, is_shown=not clears or index > last_user)
            if message["output_config"].value is not None:
                self.effort = message["output_config"]["effort"].text("") or self.effort
        self.messages = self._transcript.messages()
        if not entries or not self.messages:
            raise InvalidInputError("messages", "must have at least one message")

    def _add_system(self, content: JsonCursor, *, is_shown: bool = True) -> None:
        for block in content.parts("text"):
            if (block_type := block["type"].text()) in _TOOL_CHANGES:
                self._tools.change(block)
            elif is_shown:
                text = _BILLING_LINE.sub("", block["text"].text()) if block_type == "text" else summary(block)
                self._transcript.add_content("system", text)

    def _add_user(self, content: JsonCursor) -> None:
        parts: list[ContentPart] = []
        for block in content.parts("text"):
            if not self._add_in_any_role(block):
                parts += _read(block)
        if parts or not content.value:  # after the results, which must follow their calls
            self._transcript.add_content("user", *parts)

    def _add_assistant(self, content: JsonCursor) -> None:
        transcript = self._transcript
        for block in content.parts("text"):
            if (block_type := block["type"].text()) == "text":
                transcript.add_content("assistant", block["text"].text())
            elif block_type == "thinking":
                transcript.add_reasoning(block["thinking"].text("") or unpack(block["signature"].text("")))
            elif block_type.endswith("tool_use"):  # also server_tool_use and mcp_tool_use
                arguments = json.dumps(block["input"].value, ensure_ascii=False)
                transcript.add_call(block["id"].text(), block["name"].text(), arguments)
            elif not self._add_in_any_role(block):
                transcript.add_content("assistant", left_out(block))

    def _add_in_any_role(self, block: JsonCursor) -> bool:
        """Adds a block whose meaning does not depend on its message's role. Returns false for any other."""
        if (block_type := block["type"].text()).endswith("tool_result"):  # also web_search_tool_result and its like
            self._transcript.add_result(block["tool_use_id"].text(""), *_result(block))
        elif block_type in _TOOL_CHANGES:
            self._tools.change(block)
        elif block_type == "compaction":
            if text := block["content"].text(""):
                self._transcript.add_note(f"[A summary of the conversation so far:]\n{text}")
            for change in block["tool_changes"].parts("text"):
                self._tools.change(change)
        else:
            return block_type in _NOT_SHOWN
        return True


def _result(block: JsonCursor) -> list[ContentPart]:
    content = block["content"]
    result: list[ContentPart] = [readable_json(content.value)] if isinstance(content.value, dict) else _parts(content)
    if block["is_error"].flag() or block["status"].value == "failed":  # templates have no place for the flag
        first = result.pop(0) if result and isinstance(result[0], str) else ""
        result.insert(0, f"Error: {first}")
    return result


def _parts(content: JsonCursor) -> list[ContentPart]:
    return [part for block in content.parts("text") for part in _read(block)]


def _read(block: JsonCursor) -> list[ContentPart]:
    match block["type"].text():
        case "text":
            return [block["text"].text()]
        case "image":
            return [_image(block["source"])]
        case "tool_reference":  # every tool is in the prompt from the start
            return [block["tool_name"].text()]
        case "search_result":
            return [*_heading(block), block["source"].text(), *_parts(block["content"])]
        case "document":
            return [*_heading(block), block["context"].text(""), *_document(block["source"])]
        case "container_upload":
            return [unreadable("A file", block["type"], "is container_upload, which is not supported", "send its text")]
    return [summary(block)]


def _image(source: JsonCursor) -> ContentPart:
    match source["type"].text():
        case "url":
            return ImagePart(source["url"].field, source["url"].text())
        case "base64":
            return ImagePart(source["data"].field, f"data:;base64,{source['data'].text()}")
    return unreadable("An image", source["type"], "must be base64 or url: this server stores no files")


def _heading(block: JsonCursor) -> list[ContentPart]:
    heading: list[ContentPart] = [block["title"].text("")]
    if block["citations"].value is not None and block["citations"]["enabled"].flag():
        error = InvalidInputError(block["citations"].field, "is not supported here", "leave it out")
        heading.append(Unreadable("", error))
    return heading


def _document(source: JsonCursor) -> list[ContentPart]:
    match source["type"].text():
        case "text":
            return [source["data"].text()]
        case "content":
            return _parts(source["content"])
    return [unreadable("A document", source["type"], "must be text or content: a document is read only as text")]
