"""Takes every request through the same steps: API key, body, handler, reply and log."""

import hmac
import logging
import time
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import NoReturn

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenmill.server.body import Fields, read_body
from tokenmill.server.errors import HttpError, as_http_error
from tokenmill.server.json_encoding import Encoded, Json
from tokenmill.server.racing import race
from tokenmill.server.reply import Dialect, Events, Reply
from tokenmill.server.request_log import describe_failure
from tokenmill.server.service import Call, Service
from tokenmill.server.settings import Settings
from tokenmill.workers import run_in_worker

logger = logging.getLogger(__name__)

_CLIENT_LEFT = 499  # as nginx logs it


@dataclass(frozen=True)
class Route:
    """Binds a path to a handler, which takes the call and any parsed `fields`. Its docstring goes on the API page.

    A listed route needs an entry in `server/reference`, unless it shares its handler with a route that has one.
    """

    method: str
    path: str
    handler: Callable[..., Awaitable[Response | Json | Encoded | Events]]
    fields: type[Fields] | None = None
    needs_key: bool = True
    is_listed: bool = True
    is_queued: bool = True  # whether a request with a body takes a place in the queue
    is_logged: bool = True  # whether a request with a body gets a line in the log, even if it succeeds
    dialect: Dialect = field(default_factory=Dialect)
    while_loading: Callable[..., list[Json]] | None = None  # it makes a stream's keep-alive events
    setting: str = ""  # the field of `Settings` that turns it on, if it needs one
    refuses_when_off: bool = False  # whether its handler then says so; otherwise there is no such route

    def is_served(self, settings: Settings) -> bool:
        return not self.setting or self.refuses_when_off or getattr(settings, self.setting)


class Endpoint:
    """Serves one route as a plain ASGI application, since middleware that wraps `receive` would hide disconnects."""

    def __init__(self, service: Service, route: Route) -> None:
        self._service = service
        self._route = route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = Reply(send, self._service.settings, self._route.dialect)
        call = Call(self._service, Request(scope, receive), reply.outbox)
        failure = None
        try:
            with call:
                await race(self._serve(call, reply), call.await_interruption())
        except Exception as error:
            failure = None if isinstance(error, ClientDisconnect) else as_http_error(error)
            # The error's frames hold the body and refer back to the error, and the cycle collector may be slow.
            traceback.clear_frames(error.__traceback__)
            if failure:
                await reply.fail(failure)
            else:
                reply.status = _CLIENT_LEFT
        self._record(call, reply, describe_failure(failure, self._service.settings) if failure else "")
        call.describe_work, call.while_loading = str, None  # breaks the reference cycles that hold the prompts

    async def _serve(self, call: Call, reply: Reply) -> None:
        route, settings = self._route, self._service.settings
        if route.needs_key and settings.api_keys:
            call.api_key = self._check_key(call.request)
        content = bytearray()
        if route.fields:
            if route.is_queued:
                call.reserve(1)  # before the body, which a full queue need not read
            content = await read_body(call.request, settings, call.hold_bytes)
        await race(self._answer(call, content, reply), _await_disconnect(call.request))

    async def _answer(self, call: Call, content: bytearray, reply: Reply) -> None:
        fields = self._route.fields
        arguments = [await run_in_worker(fields.parse, content)] if fields else []
        call.hold_bytes(-len(content))
        content.clear()
        if self._route.while_loading and getattr(arguments[0], "stream", False):
            call.while_loading = partial(reply.keep_waiting, partial(self._route.while_loading, call, *arguments))
        await reply.answer(await self._route.handler(call, *arguments))

    def _check_key(self, request: Request) -> str:
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        offered = [bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
        for text, key in product(offered, self._service.settings.api_keys):
            if hmac.compare_digest(text.strip().encode("latin-1"), key.encode()):
                return key
        problem = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
        raise HttpError(401, problem, "invalid_api_key", headers={"www-authenticate": "Bearer"})

    def _record(self, call: Call, reply: Reply, reason: str) -> None:
        route, service, status = self._route, self._service, reply.status
        service.metrics.responses.labels(route.path, str(status)).inc()
        is_notable = (route.fields and route.is_logged) or (reason and status in range(400, 500))
        level = logging.INFO if service.settings.log_requests and is_notable else logging.DEBUG
        seconds = time.monotonic() - call.started
        if call.model:
            for observer in service.metrics.observers:
                observer.record(call.model.names[0], status or _CLIENT_LEFT, reply.num_events, seconds)
        details = call.describe_work() + reason
        logger.log(level, "%s %s %s secs=%.3f%s", route.method, route.path, status, seconds, details)


async def _await_disconnect(request: Request) -> NoReturn:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    raise ClientDisconnect
