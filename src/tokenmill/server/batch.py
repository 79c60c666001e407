"""Answers the rows of a batch with the server's own handlers, without HTTP around them."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterator
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response

from tokenmill.bounded_json import parse_json
from tokenmill.errors import GenerationError, InvalidInputError
from tokenmill.options import DEFAULT_NUM_SEQS
from tokenmill.server.app import api_routes
from tokenmill.server.endpoint import Route
from tokenmill.server.errors import HttpError, as_http_error
from tokenmill.server.json_cursor import JsonCursor
from tokenmill.server.json_encoding import Encoded, encode_json
from tokenmill.server.model_manager import ModelManager
from tokenmill.server.served_model import ServedModel
from tokenmill.server.service import Call, Service
from tokenmill.server.settings import Settings
from tokenmill.validation import plain_number
from tokenmill.workers import run_in_worker

_URLS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings", "/v1/rerank", "/v1/score")
_BYTES_IN_FLIGHT = 2**23
_RETRY_SECONDS = 0.5


class Row(NamedTuple):
    id: str
    number: int  # this is its line's number
    content: bytes


class AnsweredRow(NamedTuple):
    pieces: list[bytes]  # together they make one line
    has_failed: bool


async def answer_rows(model: ServedModel, rows: Iterator[Row]) -> AsyncIterator[AnsweredRow]:
    """Yields each row's answer as it ends, and keeps enough rows in progress to fill the engine's steps."""
    service = Service(ModelManager.of(model), Settings())
    routes = {route.path: route for route in api_routes(service.settings) if route.path in _URLS}
    limit = model.loaded.options.max_num_seqs or DEFAULT_NUM_SEQS
    sizes: dict[asyncio.Task[AnsweredRow], int] = {}
    ended: asyncio.Queue[asyncio.Task[AnsweredRow]] = asyncio.Queue()
    try:
        while True:
            while len(sizes) < limit and sum(sizes.values()) < _BYTES_IN_FLIGHT and (row := next(rows, None)):
                sizes[task := asyncio.create_task(_answer_row(service, model, routes, row))] = len(row.content)
                task.add_done_callback(ended.put_nowait)
            if not sizes:
                return
            del sizes[task := await ended.get()]
            yield task.result()
    finally:
        for task in sizes:
            task.cancel()
        await asyncio.gather(*sizes, return_exceptions=True)


async def _answer_row(service: Service, model: ServedModel, routes: dict[str, Route], row: Row) -> AnsweredRow:
    custom_id, error = None, None
    try:
        line = await run_in_worker(_parse, row, service.settings)
        custom_id = plain_number(line["custom_id"].value)
        line["method"].one_of(("POST",), "POST")
        route = routes[line["url"].one_of(_URLS)]
        body = await _call(service, route, await run_in_worker(_body_for, model, line))
    except Exception as failure:
        error = as_http_error(failure)
        if error.status >= 500 and (fault := await model.find_fault(service.settings.stall_timeout)):
            raise GenerationError(fault) from None  # every later row would fail too, so they are left for a rerun
        body = [encode_json(error.body())]
    name = custom_id if isinstance(custom_id, str | int) else None
    head = {"id": row.id, "custom_id": name, "response": {"status_code": error.status if error else 200}}
    problem = {"code": error.code, "message": f"line {row.number}: {error.message}"} if error else None
    middle = b',"request_id":%s,"body":' % encode_json(row.id)
    pieces = [encode_json(head).removesuffix(b"}}"), middle, *body, b'},"error":%s}\n' % encode_json(problem)]
    return AnsweredRow(pieces, error is not None)


def _parse(row: Row, settings: Settings) -> JsonCursor:
    if len(row.content) > settings.max_request_bytes:
        raise HttpError(413, f"the line is over {settings.max_request_bytes} bytes; shorten it", "too_large")
    try:
        return JsonCursor("request", parse_json("request", row.content, ("body",)))
    except InvalidInputError:
        raise
    except ValueError as error:
        raise HttpError(400, f"the line is not valid JSON: {error}", "invalid_json") from None


def _body_for(model: ServedModel, line: JsonCursor) -> bytes:
    """Returns the row's body. The command has named the model, so a row's `model` counts only among adapters."""
    body = line["body"].object()
    if body.get("stream"):
        raise InvalidInputError("stream", "is not for a batch", "leave it out")
    return json.dumps(body if model.loaded.adapters else body | {"model": None}).encode()


async def _call(service: Service, route: Route, content: bytes) -> list[bytes]:
    """Returns the pieces of the handler's answer. A row for which others leave no room waits for them."""
    assert route.fields
    while True:
        try:
            with Call(service, Request({"type": "http", "headers": []})) as call:
                answer = await route.handler(call, await run_in_worker(route.fields.parse, content))
        except Exception as failure:
            if (error := as_http_error(failure)).status != 429:
                raise error from None
            await asyncio.sleep(_RETRY_SECONDS)
            continue
        if isinstance(answer, Response):
            return [bytes(answer.body)]
        return answer if isinstance(answer, Encoded) else [encode_json(answer)]
