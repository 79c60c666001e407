"""Describes the routes for tokens, for operators, and for OpenVINO Model Server's clients."""

from tokenmill.server.reference.entry import MODEL, Entry
from tokenmill.server.reference.shapes import AnyOf, Named

_TOKENS = {
    "tokens": [int],
    "count": int,
    "max_model_len": (int, "The context length."),
    "token_strs": (AnyOf([str], None), "With `return_token_strs`."),
}
TOKEN_ENTRIES = (
    Entry("POST /tokenize", _TOKENS, {"model": MODEL, "prompt": "Hello, world"}),
    Entry("POST /detokenize", {"prompt": str}, {"model": MODEL, "tokens": [100, 200, 300]}),
    Entry(
        "GET /tokenizer_info",
        (dict, "The keys of the model's `tokenizer_config.json`."),
        query={"model": "A name from /v1/models. With one model it may be left out."},
    ),
)

_HEALTHY = {"status": "ok"}
_ADAPTER = {"lora_name": "my-adapter"}
SERVER_ENTRIES = (
    Entry("GET /health", _HEALTHY),
    Entry("GET /metrics", None, is_text=True),
    Entry("GET /version", {"version": str}),
    Entry("GET /server_info", ({"*": dict}, "From each loaded model's name to its options and limits.")),
    Entry("GET /openapi.json", (dict, "An OpenAPI 3.1 document.")),
    Entry("POST /reset_prefix_cache", {"success": bool}),
    Entry("POST /abort_requests", {"aborted": (int, "How many were ended.")}, {"request_ids": ["RESPONSE_ID"]}),
    Entry(
        "POST /v1/load_lora_adapter",
        None,
        {"model": MODEL, **_ADAPTER, "lora_path": "/path/to/adapter"},
        tasks=["generate"],
        is_text=True,
    ),
    Entry("POST /v1/unload_lora_adapter", None, _ADAPTER, is_text=True),
)

_STATUS = {
    "version": str,
    "state": "LOADING|AVAILABLE|UNLOADING|END",
    "status": {"error_code": "OK|UNKNOWN", "error_message": str},
}
_CONFIG = Named("ModelStates", ({"*": {"model_version_status": [_STATUS]}}, "From each model's name to its state."))
_TENSORS = [{"name": str, "datatype": str, "shape": [int]}]
_METADATA = {"name": str, "versions": [str], "platform": str, "inputs": _TENSORS, "outputs": _TENSORS}
OVMS_ENTRIES = (
    Entry(
        "POST /v1/tokenize",
        {"tokens": (AnyOf([int], [[int]]), "For several texts, a list for each.")},
        {"model": MODEL, "text": "Hello, world"},
    ),
    Entry("GET /v1/config", _CONFIG),
    Entry("POST /v1/config/reload", _CONFIG, successes={200: "Nothing changed.", 201: "Something changed."}),
    Entry("GET /v2", {"name": str, "version": str}),
    Entry("GET /v2/health/live", {"live": bool}),
    Entry("GET /v2/health/ready", _HEALTHY),
    Entry("GET /v2/models/{model}", _METADATA),
    Entry("GET /v2/models/{model}/ready", {"name": str, "ready": bool}),
)
