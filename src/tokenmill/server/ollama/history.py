"""Reads Ollama's messages into OpenAI's shape, and drops the oldest of a chat that is too long."""

import logging
from collections.abc import Callable, Sequence

from tokenmill.api.inputs import Prepared
from tokenmill.errors import ContextLengthError
from tokenmill.server.json_cursor import JsonCursor
from tokenmill.server.json_encoding import Json
from tokenmill.text.messages import INSTRUCTION_ROLES, ImagePart, text_part

logger = logging.getLogger(__name__)

_MAX_UNANSWERED = 1024  # each result is compared with at most this many calls


def read_messages(messages: object) -> list[Json]:
    """Gives each call an id, and links each result to its call: by id, by name, or else in order."""
    converted: list[Json] = []
    unanswered: list[Json] = []
    for index, entry in enumerate(JsonCursor("messages", messages).entries()):
        role = entry["role"].text().lower()
        message: Json = {"role": role, "content": with_images(entry["content"].text(""), entry["images"])}
        if thinking := entry["thinking"].text(""):
            message["reasoning_content"] = thinking
        if entry["tool_calls"].value:
            calls = enumerate(entry["tool_calls"].entries())
            message["tool_calls"] = [_read_call(call, f"c{index:05}{place:03}") for place, call in calls]
            unanswered = message["tool_calls"][:_MAX_UNANSWERED]
        if role == "tool":
            message |= _link(
                entry["tool_call_id"].text(""), entry["tool_name"].text(entry["name"].text("")), unanswered
            )
        converted.append(message)
    return converted


def with_images(text: str, images: JsonCursor) -> object:
    """Returns a message's content. The type in a data URL does not matter, since an image is known by its bytes."""
    if not images.value:
        return text
    parts = [ImagePart(image.field, f"data:image/*;base64,{image.text()}") for image in images.entries()]
    return [*parts, text_part(text)]


def fit_messages(messages: Sequence[Json], limit: int, prepare: Callable[[Sequence[Json]], Prepared]) -> Prepared:
    """Prepares as many of the latest messages as fit in `limit` tokens, with every system message and the last one."""

    def kept(count: int) -> list[Json]:
        first = len(messages) - count
        while first < len(messages) - 1 and messages[first]["role"] == "tool":  # a result is no use without its call
            first += 1
        return [
            message for index, message in enumerate(messages) if index >= first or message["role"] in INSTRUCTION_ROLES
        ]

    def fitted(chosen: Sequence[Json]) -> Prepared | None:
        try:
            prepared = prepare(chosen)
        except ContextLengthError:
            return None
        return prepared if len(prepared.request.prompt_token_ids) <= limit else None

    if whole := fitted(messages):
        return whole
    # It doubles before it bisects, so that no attempt is much longer than the context.
    best, fitting, too_many = None, 1, len(messages)
    while too_many - fitting > 1:
        count = min(2 * fitting, (fitting + too_many) // 2)
        if attempt := fitted(kept(count)):
            best, fitting = attempt, count
        else:
            too_many = count
    best = best or prepare(kept(1))
    if dropped := len(messages) - len(kept(fitting)):
        logger.warning("the chat is over %d tokens, so its oldest %d messages are left out", limit, dropped)
    return best


def _read_call(call: JsonCursor, default_id: str) -> Json:
    function = {"name": call["function"]["name"].text(), "arguments": call["function"]["arguments"].value or {}}
    return {"id": call["id"].text("") or default_id, "type": "function", "function": function}


def _link(call_id: str, name: str, unanswered: list[Json]) -> Json:
    """Returns the id and the name of a result's call, which it takes out of `unanswered`."""
    matches = (
        call for call in unanswered if (call["id"] == call_id if call_id else name in ("", call["function"]["name"]))
    )
    if call := next(matches, None):
        unanswered.remove(call)
        call_id, name = call["id"], call["function"]["name"]
    return {key: value for key, value in (("tool_call_id", call_id), ("name", name)) if value}
