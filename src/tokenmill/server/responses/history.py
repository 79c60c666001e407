"""From input items to chat messages."""

import json
from collections.abc import Iterator

from tokenmill.errors import InvalidInputError
from tokenmill.server.reply import Json
from tokenmill.server.responses.fields import ResponseFields
from tokenmill.server.responses.store import ResponseStore
from tokenmill.server.responses.tools import flat_name
from tokenmill.server.turns.given import Given
from tokenmill.server.turns.packing import unpack
from tokenmill.server.turns.transcript import Part, Transcript
from tokenmill.text.messages import ImagePart

_CALLS = ("function_call", "custom_tool_call")
_ITEMS = ("message", "reasoning", *_CALLS, *(f"{call}_output" for call in _CALLS), "item_reference")
_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")
_MEDIA_PARTS = ("input_file", "input_audio", "input_video")


def input_items(fields: ResponseFields) -> list[Json]:
    if isinstance(fields.input, str):
        return [{"role": "user", "content": fields.input}]
    if fields.input is None and fields.previous_response_id is not None:
        return []
    return [item.object() for item in Given("input", fields.input).entries("text or a list of items")]


def read_history(fields: ResponseFields, store: ResponseStore, max_bytes: int) -> list[Json]:
    """`max_bytes` bounds what references bring in, since a short request can repeat one many times."""
    transcript = Transcript()
    transcript.add_content("system", fields.instructions or "")
    for item in _items(fields, store):
        if _type_of(item) == "item_reference":
            stored = store.item(item["id"].field, item["id"].text())
            if (max_bytes := max_bytes - len(stored)) < 0:
                raise InvalidInputError("input", "refers to more than --max-request-bytes allows; shorten it")
            item = Given(item.field, json.loads(stored))
        _add(transcript, item)
    if not (messages := transcript.messages()):
        raise InvalidInputError("input", "must have at least one message")
    return messages


def _items(fields: ResponseFields, store: ResponseStore) -> Iterator[Given]:
    if fields.previous_response_id is not None:
        for stored in store.chain(fields.previous_response_id):
            for item in (*json.loads(stored.input)["items"], *map(json.loads, stored.output.values())):
                yield Given("previous_response_id", item)
    yield from Given("input", input_items(fields)).entries()


def _type_of(item: Given) -> str:
    is_bare_id = item["id"].value is not None and item["role"].value is None
    return item["type"].one_of(_ITEMS, "item_reference" if is_bare_id else "message")


def _add(transcript: Transcript, item: Given) -> None:
    kind = _type_of(item)
    if kind == "message":
        transcript.add_content(
            item["role"].one_of(("user", "assistant", "system", "developer")), *_parts(item["content"])
        )
    elif kind == "reasoning":
        packed = item["encrypted_content"].text("")
        transcript.add_reasoning(_text(item["content"]) or unpack(packed) or _text(item["summary"]))
    elif kind in _CALLS:
        name = flat_name(item["name"].text(), item["namespace"].text(""))
        arguments = {"input": item["input"].text()} if kind == "custom_tool_call" else item["arguments"].value
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        transcript.add_call(item["call_id"].text(), name, text)
    else:
        transcript.add_result(item["call_id"].text(), *_parts(item["output"]))


def _parts(content: Given) -> list[Part]:
    return [
        _image(part) if part["type"].value == "input_image" else _text_of(part) for part in content.parts("input_text")
    ]


def _image(part: Given) -> ImagePart:
    if part["file_id"].value is not None:
        raise InvalidInputError(part["file_id"].field, "is not supported here; send image_url")
    return ImagePart(part["image_url"].field, part["image_url"].text())


def _text(content: Given) -> str:
    return "\n".join(map(_text_of, content.parts("input_text")))


def _text_of(part: Given) -> str:
    if part["type"].value in _MEDIA_PARTS:
        part["type"].refuse_as_media()
    return part["refusal" if part["type"].one_of(_TEXT_PARTS) == "refusal" else "text"].text()
