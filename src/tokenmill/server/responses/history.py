"""Converts input items to chat messages."""

import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain

from tokenmill.bounded_json import parse_json
from tokenmill.errors import InvalidInputError
from tokenmill.server.json_cursor import JsonCursor
from tokenmill.server.json_encoding import Json
from tokenmill.server.responses.fields import ResponseFields
from tokenmill.server.responses.tools import ResponseTools, flat_name
from tokenmill.server.service import Call
from tokenmill.server.turns.notes import left_out, readable_json, summary, unreadable
from tokenmill.server.turns.packing import unpack
from tokenmill.server.turns.transcript import ContentPart, Transcript
from tokenmill.text.messages import ImagePart

_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")
_MEDIA_PARTS = {
    "input_file": "A file",
    "input_audio": "An audio clip",
    "input_video": "A video",
    "input_video_reference": "A video",
}
# A built-in tool's item keeps its result under these.
_RESULT_KEYS = ("result", "results", "output", "outputs", "error")
_NOT_SHOWN = ("mcp_list_tools", "reasoning_deadline")  # only OpenAI's service has a use for them


def input_items(fields: ResponseFields) -> list[Json]:
    if isinstance(fields.input, str):
        return [{"role": "user", "content": fields.input}]
    if fields.input is None and fields.previous_response_id is not None:
        return []
    return [item.object() for item in JsonCursor("input", fields.input).entries("text or a list of items")]


class History:
    """Reads a conversation into chat messages, and applies its changes to `tools`."""

    def __init__(self, call: Call, fields: ResponseFields, tools: ResponseTools, *, reads_images: bool) -> None:
        # A configuration_update item changes these two.
        self.effort: str | None = None
        self.text_format = fields.text.format
        self._tools = tools
        self._transcript = Transcript(reads_images=reads_images)
        self._transcript.add_content("system", fields.instructions or "")
        for item in _items(call, fields):
            self._add(item)
        if fields.reasoning.context == "current_turn":
            self._transcript.forget_earlier_reasoning()
        self.messages = self._transcript.messages()
        if not self.messages:
            raise InvalidInputError("input", "must have at least one message")

    def _add(self, item: JsonCursor) -> None:
        transcript = self._transcript
        match item_type := _type_of(item):
            case "message":
                role = item["role"].one_of(("user", "assistant", "system", "developer"))
                transcript.add_content(role, *_parts(item["content"], is_assistant=role == "assistant"))
            case "reasoning":
                packed = item["encrypted_content"].text("")
                transcript.add_reasoning(_text(item["content"]) or unpack(packed) or _text(item["summary"]))
            case "function_call" | "custom_tool_call":
                is_custom = item_type == "custom_tool_call"
                arguments = {"input": item["input"].text()} if is_custom else item["arguments"].value
                text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
                name = flat_name(item["name"].text(), item["namespace"].text(""))
                transcript.add_call(item["call_id"].text(), name, text)
            case "function_call_output" | "custom_tool_call_output":
                name = flat_name(item["name"].text(""), item["namespace"].text("")) if item["name"].value else ""
                transcript.add_result(item["call_id"].text(""), *_output(item["output"]), name=name)
            case "additional_tools":
                self._tools.add_from_history(item["tools"])
            case "tool_search_output":
                self._tools.add_from_history(item["tools"])
                names = [tool["name"].text("") for tool in item["tools"].entries()]
                transcript.add_result(item["call_id"].text(""), f"Found: {', '.join(names)}", name="tool_search")
            case "configuration_update":
                self._update_configuration(item)
            case "compaction_trigger":
                raise InvalidInputError(item["type"].field, "is compaction_trigger, and this server does not compact")
            case _ if item_type not in _NOT_SHOWN:
                self._add_other(item_type, item)

    def _update_configuration(self, item: JsonCursor) -> None:
        if item["reasoning"].value is not None:
            self.effort = item["reasoning"]["effort"].text("") or self.effort
        if item["text"].value is not None:
            self.text_format = item["text"]["format"].object()
        if item["tools"].value is not None:
            self._tools.update(item["tools"])

    def _add_other(self, item_type: str, item: JsonCursor) -> None:
        """Adds the item of a built-in tool, such as web search, as a call and its result. Any other becomes a note."""
        contents = {key: value for key, value in item.object().items() if key not in ("type", "status", "execution")}
        results = {key: contents.pop(key) for key in _RESULT_KEYS if contents.get(key) is not None}
        if item_type.endswith("_output"):
            self._transcript.add_result(item["call_id"].text(""), readable_json(results or contents))
        elif item_type.endswith("_call") or item_type == "program":
            name = re.sub(r"\W", "", item_type.removesuffix("_call")[:64])
            if item["call_id"].value is not None or item_type == "tool_search_call":  # its output is another item
                self._transcript.add_call(item["call_id"].text(""), name, readable_json(contents))
            else:
                result = readable_json(results) if results else "[The result was not kept.]"
                self._transcript.add_finished_call(name, readable_json(contents), result)
        else:
            self._transcript.add_note(summary(item))


def _items(call: Call, fields: ResponseFields) -> Iterator[JsonCursor]:
    """Yields the items with their references looked up, within a bound, since a short request can repeat one."""
    bytes_left, owner = call.service.settings.max_request_bytes, call.owner(fields.cache_salt)
    for item in chain(_earlier_items(call, fields), JsonCursor("input", input_items(fields)).entries()):
        if _type_of(item) == "item_reference":
            stored = call.service.responses.item(owner, item["id"].field, item["id"].text())
            bytes_left -= len(stored)
            if bytes_left < 0:
                raise InvalidInputError("input", "refers to more than --max-request-bytes allows", "shorten it")
            item = JsonCursor(item.field, parse_json("input", stored))
        yield item


def _earlier_items(call: Call, fields: ResponseFields) -> Iterator[JsonCursor]:
    if fields.previous_response_id is not None:
        for stored in call.service.responses.chain(call.owner(fields.cache_salt), fields.previous_response_id):
            parse = partial(parse_json, "previous_response_id")
            for item in (*parse(stored.input)["items"], *map(parse, stored.output.values())):
                yield JsonCursor("previous_response_id", item)


def _type_of(item: JsonCursor) -> str:
    is_bare_id = item["id"].value is not None and item["role"].value is None
    return item["type"].text("item_reference" if is_bare_id else "message")


def _output(output: JsonCursor) -> list[ContentPart]:
    """Returns a function's output as parts. Some clients send its JSON as it is, where the API asks for text."""
    value = output.value
    is_parts = isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value)
    if is_parts or isinstance(value, str | None):
        return _parts(output)
    return [json.dumps(value, ensure_ascii=False)]


def _parts(content: JsonCursor, *, is_assistant: bool = False) -> list[ContentPart]:
    return [_part(part, is_assistant=is_assistant) for part in content.parts("input_text")]


def _part(part: JsonCursor, *, is_assistant: bool) -> ContentPart:
    if (part_type := part["type"].text()) in _TEXT_PARTS:
        return part["text"].text()
    if part_type == "refusal":
        return part["refusal"].text()
    if part_type in ("input_image", "image_url"):
        return _image(part)
    if part_type in _MEDIA_PARTS:
        cause = f"is {part_type}, which is not supported"
        return unreadable(_MEDIA_PARTS[part_type], part["type"], cause, "send only text and images")
    return left_out(part) if is_assistant else summary(part)


def _image(part: JsonCursor) -> ContentPart:
    url = part["image_url"]
    if url.value is None and part["file_id"].value is not None:
        return unreadable("An image", part["file_id"], "is not supported here", "send image_url")
    url = url["url"] if isinstance(url.value, dict) else url  # as in chat
    return ImagePart(url.field, url.text())


def _text(content: JsonCursor) -> str:
    return "\n".join(part["text"].text("") for part in content.parts("input_text"))
