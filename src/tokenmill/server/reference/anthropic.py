"""Describes Anthropic's Messages API."""

from tokenmill.server.reference.entry import MODEL, QUESTION, Entry
from tokenmill.server.reference.shapes import AnyOf, Named

_BLOCK = Named(
    "ContentBlock",
    AnyOf(
        {"type": "text", "text": str},
        {"type": "thinking", "thinking": str, "signature": str},
        {"type": "tool_use", "id": str, "name": str, "input": dict},
    ),
)
_USAGE = Named(
    "MessageUsage",
    {
        "input_tokens": (int, "The prompt's tokens, apart from the cached ones."),
        "cache_read_input_tokens": (int, "Those that came from the prefix cache."),
        "cache_creation_input_tokens": (int, "Always 0."),
        "output_tokens": int,
        "output_tokens_details": {"thinking_tokens": int},
    },
)
_ENDING = {
    "stop_reason": AnyOf("end_turn|max_tokens|stop_sequence|tool_use|model_context_window_exceeded", None),
    "stop_sequence": (str | None, "The one that ended the answer."),
}
_MESSAGE = Named(
    "AssistantMessage",
    {"id": str, "type": "message", "role": "assistant", "model": str, "content": [_BLOCK], **_ENDING, "usage": _USAGE},
)
_DELTA = AnyOf(
    {"type": "text_delta", "text": str},
    {"type": "thinking_delta", "thinking": str},
    {"type": "signature_delta", "signature": str},
    {"type": "input_json_delta", "partial_json": str},
)
_EVENT = Named(
    "MessageEvent",
    AnyOf(
        {"type": "message_start", "message": _MESSAGE},
        {"type": "content_block_start", "index": int, "content_block": _BLOCK},
        {"type": "content_block_delta", "index": int, "delta": _DELTA},
        {"type": "content_block_stop", "index": int},
        {"type": "message_delta", "delta": _ENDING, "usage": (_USAGE, "It corrects that of `message_start`.")},
        ({"type": "message_stop"}, "The last event."),
        ({"type": "ping"}, "It keeps the stream alive."),
    ),
)

_EXAMPLE = {"model": MODEL, "messages": QUESTION}
ENTRIES = (
    Entry("POST /v1/messages", _MESSAGE, _EXAMPLE | {"max_tokens": 256}, _EVENT, tasks=["generate"]),
    Entry("POST /v1/messages/count_tokens", {"input_tokens": int}, _EXAMPLE, tasks=["generate"]),
)
