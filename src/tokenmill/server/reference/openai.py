"""Describes Chat Completions, Completions and the list of models."""

from tokenmill.server.reference.entry import MODEL, QUESTION, Entry
from tokenmill.server.reference.shapes import AnyOf, Named

_USAGE = Named(
    "Usage",
    {
        "prompt_tokens": int,
        "completion_tokens": int,
        "total_tokens": int,
        "prompt_tokens_details": {"cached_tokens": (int, "The prompt's tokens that came from the prefix cache.")},
    },
)
_TOKEN = {"token": str, "logprob": float, "bytes": [int]}
TOKEN_LOGPROB = Named("TokenLogprob", _TOKEN | {"top_logprobs": [_TOKEN]})
_CHAT_LOGPROBS = AnyOf({"content": [TOKEN_LOGPROB], "refusal": None}, None)
_TEXT_LOGPROBS = {
    "tokens": [str],
    "token_logprobs": [float | None],
    "top_logprobs": [AnyOf({"*": float}, None)],
    "text_offset": [int],
}
_PROMPT_LOGPROBS = [AnyOf({"*": {"logprob": float, "rank": int | None, "decoded_token": str | None}}, None)]
_ENDING = {
    "finish_reason": (AnyOf("stop|length|tool_calls|function_call", None), "Null until a choice's last chunk."),
    "stop_reason?": (str | int | None, "The stop string or token id that ended the choice."),
    "token_ids?": ([int], "With `return_token_ids`."),
    "prompt_token_ids?": ([int], "With `return_token_ids`, once for each choice."),
    "prompt_logprobs?": (_PROMPT_LOGPROBS, "With `prompt_logprobs`: for each position, by token id."),
}

_FUNCTION = {"name": str, "arguments": (str, "JSON, as text.")}
_FUNCTION_PIECE = {"name?": (str, "In a call's first piece."), "arguments": (str, "The next piece of the JSON.")}
_CUSTOM = {"name": str, "input": str}
_REASONING = {
    "reasoning?": (str, "What the model thought before it answered."),
    "reasoning_content?": (str, "The same, under the name that other clients read."),
}
_MESSAGE = {
    "role": "assistant",
    "content": (str | None, "The answer. It may be null if there are tool calls."),
    **_REASONING,
    "tool_calls?": [{"id": str, "type": "function|custom", "function?": _FUNCTION, "custom?": _CUSTOM}],
    "function_call?": (_FUNCTION, "In place of `tool_calls`, if the request had `functions`."),
}
_CALL_PIECE = {"index": int, "id?": str, "type?": "function|custom", "function?": _FUNCTION_PIECE, "custom?": _CUSTOM}
_DELTA = {
    "role?": ("assistant", "In a choice's first chunk."),
    "content?": (str, "The next piece of the answer. It is empty in a keep-alive chunk."),
    **_REASONING,
    "tool_calls?": ([_CALL_PIECE], "Pieces with the same `index` make one call."),
    "function_call?": _FUNCTION_PIECE,
}
_TEXT_CHOICE = {"index": int, "text": str, "logprobs": AnyOf(_TEXT_LOGPROBS, None), **_ENDING}

_VERBOSE = ({"prompt": str | None, "content": str}, "Under `tokenmill ovms --verbose_response`.")
_PROGRESS = {
    "total": (int, "The tokens in the prompt."),
    "cache": (int, "Those that came from the prefix cache."),
    "processed": (int, "Those that are done, the cached ones included."),
    "time_ms": (float, "The milliseconds spent on the prompt so far."),
}


def _envelope(object_type: str, choice: object) -> dict[str, object]:
    return {"id": str, "object": object_type, "created": (int, "Unix time."), "model": str, "choices": [choice]}


def _whole(name: str, object_type: str, choice: object) -> Named:
    return Named(name, _envelope(object_type, choice) | {"usage": _USAGE, "__verbose?": _VERBOSE})


def _chunk(name: str, object_type: str, choice: object) -> Named:
    optional = {
        "usage?": (AnyOf(_USAGE, None), "With `stream_options.include_usage`, in a last chunk that has no choices."),
        "prompt_progress?": (_PROGRESS, "With `return_progress`, in the chunks that are sent during prefill."),
        "__verbose?": _VERBOSE,
    }
    return Named(name, _envelope(object_type, choice) | optional)


CHAT = Entry(
    "POST /v1/chat/completions",
    _whole(
        "ChatCompletion", "chat.completion", {"index": int, "message": _MESSAGE, "logprobs": _CHAT_LOGPROBS, **_ENDING}
    ),
    {"model": MODEL, "messages": QUESTION, "max_tokens": 256},
    _chunk(
        "ChatCompletionChunk",
        "chat.completion.chunk",
        {"index": int, "delta": _DELTA, "logprobs": _CHAT_LOGPROBS, **_ENDING},
    ),
    tasks=["generate"],
)
COMPLETIONS = Entry(
    "POST /v1/completions",
    _whole("Completion", "text_completion", _TEXT_CHOICE),
    {"model": MODEL, "prompt": "Once upon a time", "max_tokens": 64},
    _chunk("CompletionChunk", "text_completion|text_completion.chunk", _TEXT_CHOICE),
    tasks=["generate"],
)

_MODEL = Named(
    "Model",
    {
        "id": (str, "The name to send as `model`."),
        "object": "model",
        "created": (int, "Unix time."),
        "owned_by": str,
        "max_model_len": (int, "The context length, in tokens."),
        "task": "generate|embed|score",
        "input_modalities": (["text|image"], "Text, and also images for a model that reads them."),
        "status": "loaded|loading|unloaded",
        "parent?": (str, "For an adapter, the model that it adapts."),
    },
)
MODELS = (
    Entry("GET /v1/models", {"object": "list", "data": [_MODEL]}),
    Entry("GET /v1/models/{model}", _MODEL),
)
