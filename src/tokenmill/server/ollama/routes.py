"""Lists Ollama's routes, and says how its streams and errors are framed."""

from functools import partial

from tokenmill.server.endpoint import Route
from tokenmill.server.errors import HttpError
from tokenmill.server.json_encoding import Json
from tokenmill.server.ollama import embeddings, fields, generation, management, models
from tokenmill.server.reply import Dialect

_ERROR_SCHEMA = {"title": "OllamaError", "type": "object", "required": ["error"]}


def _error_body(error: HttpError) -> Json:
    # Clients look for these words, and then offer to pull the model.
    return {"error": error.message.replace("is not served here", "not found")}


_DIALECT = Dialect(
    _error_body,
    _ERROR_SCHEMA | {"properties": {"error": {"type": "string"}}},
    stream_type=b"application/x-ndjson",
    around_event=(b"", b"\n"),
    ending=b"",
    statuses={429: 503},
)
_route = partial(Route, dialect=_DIALECT)
_managing_route = partial(_route, setting="allow_model_management", refuses_when_off=True)

OLLAMA_ROUTES = (
    _route("POST", "/api/chat", generation.chat, fields.OllamaChatFields, while_loading=generation.empty_lines),
    _route("POST", "/api/generate", generation.generate, fields.GenerateFields, while_loading=generation.empty_lines),
    _route("POST", "/api/embed", embeddings.embed, embeddings.EmbedFields),
    _route("POST", "/api/embeddings", embeddings.embed_prompt, embeddings.PromptFields),
    _route("GET", "/api/tags", models.list_tags),
    _route("GET", "/api/ps", models.list_loaded),
    _route("POST", "/api/show", models.show, models.ShowFields),
    _route("GET", "/api/version", models.get_version),
    _managing_route("POST", "/api/pull", management.pull, management.PullFields),
    _managing_route("DELETE", "/api/delete", management.delete, models.NameFields),
    *(_route("POST", f"/api/{name}", management.refuse) for name in ("copy", "create", "push")),
)
