"""Describes Ollama's API."""

from tokenmill.server.reference.entry import MODEL, QUESTION, Entry
from tokenmill.server.reference.openai import TOKEN_LOGPROB
from tokenmill.server.reference.shapes import Named

_TIME = (str, "In RFC 3339.")
_NANOSECONDS = (int, "In nanoseconds.")
_CALL = {"id": str, "function": {"index": int, "name": str, "arguments": dict}}
_EXTRAS = {"thinking?": str, "tool_calls?": [_CALL]}
_ENDING = {
    "done": (bool, "True in a stream's last line, which alone has the reason, the counts and the durations."),
    "done_reason?": "stop|length|load|unload",
    "prompt_eval_count?": (int, "The prompt's tokens."),
    "prompt_eval_cached_count?": (int, "Those that came from the prefix cache."),
    "eval_count?": (int, "The answer's tokens."),
    **{f"{name}_duration?": _NANOSECONDS for name in ("total", "load", "prompt_eval", "eval")},
    "logprobs?": [TOKEN_LOGPROB],
}
_HEAD = {"model": str, "created_at": _TIME}
_CHAT = Named("OllamaChat", {**_HEAD, "message": {"role": "assistant", "content": str, **_EXTRAS}, **_ENDING})
_CONTEXT = ([int], "Send it back as `context` to go on from here.")
_GENERATED = Named("OllamaGenerated", {**_HEAD, "response": str, **_EXTRAS, **_ENDING, "context?": _CONTEXT})
_EMBEDDED = {
    "model": str,
    "embeddings": [[float]],
    **dict.fromkeys(("total_duration", "load_duration"), _NANOSECONDS),
    "prompt_eval_count": int,
}

_DETAILS = Named(
    "OllamaDetails",
    {
        **dict.fromkeys(("format", "family", "parameter_size", "quantization_level", "parent_model"), str),
        "families": [str],
    },
)
_LISTED = {"name": str, "model": str, "size": (int, "In bytes."), "digest": str, "details": _DETAILS}
_CAPABILITIES = ([str], "Such as `completion`, `tools`, `thinking`, `vision` or `embedding`.")
_SHOWN = {
    "capabilities": _CAPABILITIES,
    "details": _DETAILS,
    "model_info": (dict, "Metadata under GGUF's keys, such as `general.architecture`."),
    **dict.fromkeys(("modelfile", "parameters", "template", "system", "license"), str),
    "modified_at": _TIME,
    "tensors": ([{"name": str, "type": str, "shape": [int]}], "Only a GGUF file's are listed."),
}
_PULLED = Named(
    "OllamaProgress",
    {"status": (str, "`success` at the end."), "digest?": str, "total?": (int, "In bytes."), "completed?": int},
)

_WHOLE = {"options": {"num_predict": 256}, "stream": False}
_ON_THE_HUB = {"model": "hf.co/ORG/NAME"}  # never a served model, which a pasted example would delete
ENTRIES = (
    Entry("POST /api/chat", _CHAT, {"model": MODEL, "messages": QUESTION, **_WHOLE}, _CHAT, tasks=["generate"]),
    Entry(
        "POST /api/generate",
        _GENERATED,
        {"model": MODEL, "prompt": "Describe a lighthouse.", **_WHOLE},
        _GENERATED,
        tasks=["generate"],
    ),
    Entry("POST /api/embed", _EMBEDDED, {"model": MODEL, "input": ["Pandas eat bamboo."]}, tasks=["embed"]),
    Entry("POST /api/embeddings", {"embedding": [float]}, {"model": MODEL, "prompt": "Pandas."}, tasks=["embed"]),
    Entry("GET /api/tags", {"models": [{**_LISTED, "modified_at": _TIME, "capabilities": _CAPABILITIES}]}),
    Entry("GET /api/ps", {"models": [{**_LISTED, "size_vram": int, "context_length": int, "expires_at": _TIME}]}),
    Entry("POST /api/show", _SHOWN, {"model": MODEL}),
    Entry("GET /api/version", {"version": str}),
    Entry("POST /api/pull", _PULLED, _ON_THE_HUB | {"stream": False}, _PULLED),
    Entry("DELETE /api/delete", None, _ON_THE_HUB, successes={200: "The model is deleted. The body is empty."}),
    Entry("POST /api/create", None, successes={}),
)
