"""Describes OpenAI's Responses API."""

from tokenmill.server.reference.entry import MODEL, Entry
from tokenmill.server.reference.shapes import AnyOf, Named

_TEXT = {"type": "output_text", "text": str, "annotations": list, "logprobs": list}
_THOUGHT = {"type": "reasoning_text", "text": str}
_STATE = {"id": str, "status": "in_progress|completed|incomplete"}
_CALL = {**_STATE, "call_id": str, "name": str, "namespace?": str}
_PACKED = (str, "If `include` has `reasoning.encrypted_content`.")
_ITEM = Named(
    "OutputItem",
    AnyOf(
        {"type": "message", **_STATE, "role": "assistant", "content": [_TEXT]},
        {"type": "reasoning", **_STATE, "summary": list, "content": [_THOUGHT], "encrypted_content?": _PACKED},
        {"type": "function_call", **_CALL, "arguments": (str, "JSON, as text.")},
        {"type": "custom_tool_call", **_CALL, "input": str},
    ),
)
_USAGE = {
    "input_tokens": int,
    "input_tokens_details": {"cached_tokens": int, "cache_write_tokens": int},
    "output_tokens": int,
    "output_tokens_details": {"reasoning_tokens": int},
    "total_tokens": int,
}
_RESPONSE = Named(
    "Response",
    {
        "id": (str, "Send it as `previous_response_id` to go on from here."),
        "object": "response",
        "model": str,
        "status": "in_progress|completed|incomplete|failed",
        "output": ([_ITEM], "The reasoning, the answer and the tool calls, in order."),
        "usage": AnyOf(_USAGE, None),
        "error": AnyOf({"code": str, "message": str}, None),
        "incomplete_details": AnyOf({"reason": "max_output_tokens"}, None),
        "created_at": (int, "Unix time."),
        "completed_at": int | None,
        **dict.fromkeys(("instructions", "previous_response_id"), str | None),
        **dict.fromkeys(("max_output_tokens", "max_tool_calls"), int | None),
        **dict.fromkeys(("temperature", "top_p", "presence_penalty", "frequency_penalty"), float),
        "tools": [dict],
        "tool_choice": str | dict,
        **dict.fromkeys(("parallel_tool_calls", "store", "background"), bool),
        "reasoning": {"effort": str | None, "summary": None},
        "text": {"format": dict, "verbosity": str},
        "metadata": dict,
        **dict.fromkeys(("user", "safety_identifier", "prompt_cache_key"), str | None),
        "top_logprobs": int,
        "service_tier": "default",
        "truncation": "disabled",
    },
)


def _event(names: str, **fields: object) -> dict[str, object]:
    return {"type": "|".join(f"response.{name}" for name in names.split()), "sequence_number": int, **fields}


_IN_CALL = {"item_id": str, "output_index": int}
_IN_PART = {**_IN_CALL, "content_index": int}
_CAUSE = {"code": str | None, "message": str, "param": str | None}
_EVENT = Named(
    "ResponseEvent",
    AnyOf(
        _event("created in_progress", response=_RESPONSE),
        _event("output_item.added output_item.done", output_index=int, item=_ITEM),
        _event("content_part.added content_part.done", **_IN_PART, part=AnyOf(_TEXT, _THOUGHT)),
        _event("output_text.delta", **_IN_PART, delta=str, logprobs=list),
        _event("output_text.done", **_IN_PART, text=str, logprobs=list),
        _event("reasoning_text.delta", **_IN_PART, delta=str),
        _event("reasoning_text.done", **_IN_PART, text=str),
        _event("function_call_arguments.delta custom_tool_call_input.delta", **_IN_CALL, delta=str),
        _event("function_call_arguments.done", **_IN_CALL, name=str, arguments=str),
        _event("custom_tool_call_input.done", **_IN_CALL, name=str, input=str),
        (_event("completed incomplete failed", response=_RESPONSE), "The last event."),
        {"type": "error", "sequence_number": int, **_CAUSE, "error": {"type": str, **_CAUSE}},
    ),
)

_SALT = {"cache_salt": "The one that the response was made with, if any."}
_EXAMPLE = {"model": MODEL, "input": "Describe a lighthouse.", "max_output_tokens": 256}
ENTRIES = (
    Entry("POST /v1/responses", _RESPONSE, _EXAMPLE, _EVENT, tasks=["generate"]),
    Entry("GET /v1/responses/{id}", _RESPONSE, query=_SALT),
    Entry("DELETE /v1/responses/{id}", {"id": str, "object": "response.deleted", "deleted": bool}, query=_SALT),
)
