"""Lists the routes, and builds the ASGI application that serves them."""

import asyncio
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

from starlette import routing
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from tokenmill.server import adapters, operations, tokens
from tokenmill.server.access import AccessMiddleware
from tokenmill.server.anthropic import routes as anthropic
from tokenmill.server.anthropic.fields import CountFields, MessageFields
from tokenmill.server.endpoint import Endpoint, Route
from tokenmill.server.errors import HttpError
from tokenmill.server.json_encoding import encode_json
from tokenmill.server.ollama.routes import OLLAMA_ROUTES
from tokenmill.server.openai.chat import chat_while_loading, create_chat_completion
from tokenmill.server.openai.completions import completion_while_loading, create_completion
from tokenmill.server.openai.fields import ChatFields, CompletionFields
from tokenmill.server.openai.models import get_model, list_models
from tokenmill.server.pages import page_routes
from tokenmill.server.pooling.embeddings import EmbeddingFields, create_embeddings, create_ovms_embeddings
from tokenmill.server.pooling.rerank import RerankFields, rerank, rerank_as_ovms
from tokenmill.server.pooling.score import ScoreFields, score
from tokenmill.server.reply import Dialect
from tokenmill.server.request_log import log_refusal
from tokenmill.server.responses import routes as responses
from tokenmill.server.responses.fields import ResponseFields
from tokenmill.server.service import Call, Service
from tokenmill.server.settings import Settings


def create_app(service: Service) -> ASGIApp:
    settings = service.settings

    @cache
    def description() -> bytes:
        from tokenmill.server.openapi import describe_api  # on first use, so that the server starts sooner

        return encode_json(describe_api(all_routes, settings))

    async def get_description(call: Call) -> Response:
        """Returns this reference, for tools that read OpenAPI."""
        return Response(await asyncio.to_thread(description), media_type="application/json")

    all_routes = [*api_routes(settings), Route("GET", "/openapi.json", get_description, needs_key=False)]
    routes = [route for route in (*all_routes, *page_routes()) if route.is_served(settings)]

    def refuse(request: Request, error: HttpError) -> Response:
        """Answers a request that reaches no handler, in the dialect of the first route that its path starts with."""
        path = request.scope["path"]
        log_refusal(request.method, path, error, settings)
        nearby = (route.dialect for route in routes if path.startswith(route.path.partition("/{")[0]))
        return next(nearby, Dialect()).error_response(error)

    async def no_route(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        problem = f"{request.method} {request.scope['path'][:200]} is not a route; /docs lists them"
        return refuse(request, HttpError(error.status_code, problem, "unknown_route", headers=error.headers or {}))

    return Starlette(
        routes=[routing.Route(route.path, Endpoint(service, route), methods=[route.method]) for route in routes],
        middleware=[Middleware(AccessMiddleware, settings, refuse)],
        exception_handlers={HTTPException: no_route},
    )


# These are served under each of `_PREFIXES`.
_PREFIXES = ("/v1", "/v3", "/v3/v1")
_PREFIXED_ROUTES = (
    Route("POST", "/chat/completions", create_chat_completion, ChatFields, while_loading=chat_while_loading),
    Route("POST", "/completions", create_completion, CompletionFields, while_loading=completion_while_loading),
    Route(
        "POST",
        "/responses",
        responses.create_response,
        ResponseFields,
        dialect=responses.DIALECT,
        while_loading=lambda *_: [],
    ),
    Route("GET", "/responses/{id}", responses.get_response, dialect=responses.DIALECT),
    Route("DELETE", "/responses/{id}", responses.delete_response, dialect=responses.DIALECT),
    Route(
        "POST",
        "/messages",
        anthropic.create_message,
        MessageFields,
        dialect=anthropic.DIALECT,
        while_loading=lambda *_: [{"type": "ping"}],
    ),
    Route("POST", "/messages/count_tokens", anthropic.count_tokens, CountFields, dialect=anthropic.DIALECT),
    Route("GET", "/models", list_models),
    Route("GET", "/models/{model:path}", get_model),
    Route("POST", "/tokenize", tokens.tokenize_texts, tokens.TextFields),
)


def api_routes(settings: Settings) -> Iterator[Route]:
    """Yields every route of the API, also those that the settings turn off."""
    for prefix in _PREFIXES:
        for route in _PREFIXED_ROUTES:
            yield replace(route, path=prefix + route.path)
    yield Route("POST", "/v1/embeddings", create_embeddings, EmbeddingFields)
    for path in ("/v1/rerank", "/v2/rerank", "/rerank"):
        yield Route("POST", path, rerank, RerankFields)
    for path in ("/v1/score", "/score"):
        yield Route("POST", path, score, ScoreFields)
    for prefix in _PREFIXES[1:]:
        yield Route("POST", f"{prefix}/embeddings", create_ovms_embeddings, EmbeddingFields)
        yield Route("POST", f"{prefix}/rerank", rerank_as_ovms, RerankFields)
        yield Route("POST", f"{prefix}/score", score, ScoreFields)
    yield from OLLAMA_ROUTES
    yield Route("GET", "/v1/config", operations.get_config)
    yield Route("POST", "/v1/config/reload", operations.reload_config)
    yield Route("GET", "/v2", operations.get_metadata)
    yield Route("GET", "/v2/health/live", operations.is_live, needs_key=False)
    yield Route("GET", "/v2/health/ready", operations.is_ready, needs_key=False)
    # A name may hold slashes, so the longer paths come first. As in OVMS, a text model answers to any version.
    model, version = "/v2/models/{model:path}", "/versions/{version:int}"
    yield Route("GET", f"{model}{version}/ready", operations.is_model_ready, needs_key=False)
    yield Route("GET", f"{model}/ready", operations.is_model_ready, needs_key=False)
    yield Route("GET", f"{model}{version}", operations.get_model_metadata)
    yield Route("GET", model, operations.get_model_metadata)
    yield Route("POST", "/tokenize", tokens.tokenize, tokens.TokenizeFields)
    yield Route("POST", "/detokenize", tokens.detokenize, tokens.DetokenizeFields)
    yield Route("GET", "/health", operations.health, needs_key=False)
    yield Route("GET", "/ping", operations.health, needs_key=False)
    yield Route("POST", "/ping", operations.health, needs_key=False)
    yield Route("GET", "/api/hello", operations.is_live, needs_key=False)  # Claude Code's probe
    yield Route("GET", "/version", operations.get_version)
    yield Route("GET", "/server_info", operations.server_info)
    yield Route("POST", "/reset_prefix_cache", operations.reset_prefix_cache)
    has_message = bool(settings.profile.metrics_off_message)
    yield Route(
        "GET", "/metrics", operations.metrics, needs_key=False, setting="enable_metrics", refuses_when_off=has_message
    )
    yield Route("GET", "/tokenizer_info", tokens.tokenizer_info, setting="enable_tokenizer_info_endpoint")
    lora_route = partial(Route, "POST", setting="enable_runtime_lora")
    yield lora_route("/v1/load_lora_adapter", adapters.load_adapter, adapters.LoadFields)
    yield lora_route("/v1/unload_lora_adapter", adapters.unload_adapter, adapters.UnloadFields)
    abort_route = partial(Route, is_queued=False, setting="enable_server_dev_mode")
    yield abort_route("POST", "/abort_requests", operations.abort_requests, operations.AbortFields)
