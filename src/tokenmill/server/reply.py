"""Writes an answer, either whole or as a stream of events."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import NoReturn

from starlette.responses import Response
from starlette.types import Send

from tokenmill.server.errors import ERROR_SCHEMA, HttpError
from tokenmill.server.json_encoding import Encoded, Json, encode_json, json_response
from tokenmill.server.outbox import Outbox
from tokenmill.server.racing import race
from tokenmill.server.settings import Settings

EventSource = AsyncGenerator[Json | Encoded, None]

# nginx would otherwise hold the events back.
_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


@dataclass(frozen=True)
class Events:
    """Holds a streamed answer, with the events that its dialect sends to keep it alive and to report a failure."""

    source: EventSource
    # Returns empty events, for when the source is silent. Clients drop comments, and then time out.
    keep_alive: Callable[[], Iterable[Json]]
    has_opening: bool = True  # its first events need no token, so they are sent without waiting for one
    on_failure: Callable[[HttpError], Iterable[Json]] | None = None  # for a stream that ends with more than the error


@dataclass(frozen=True)
class Dialect:
    """Says how an API frames its streams and its errors. The defaults are those of OpenAI's chat completions."""

    error_body: Callable[[HttpError], Json] = HttpError.body
    error_schema: Json = field(default_factory=ERROR_SCHEMA.copy)  # describes that body, and has a title
    names_events: bool = False  # whether each event gets an `event:` line with its `type`
    stream_type: bytes = b"text/event-stream; charset=utf-8"
    around_event: tuple[bytes, bytes] = (b"data: ", b"\n\n")
    ending: bytes = b"data: [DONE]\n\n"
    statuses: Mapping[int, int] = field(default_factory=dict)  # this maps OpenAI's statuses to the dialect's

    def frame(self, event: Json) -> bytes:
        name = b"event: %s\n" % event.get("type", "error").encode() if self.names_events else b""
        return name + encode_json(event).join(self.around_event)

    def error_response(self, error: HttpError) -> Response:
        status = self.statuses.get(error.status, error.status)
        return Response(encode_json(self.error_body(error)), status, error.headers, "application/json")


class Reply:
    """Sends one request's answer. A stream's status waits for its first event, so an early failure gets its own."""

    def __init__(self, send: Send, settings: Settings, dialect: Dialect) -> None:
        self.status: int | None = None
        self.num_events = 0
        self.outbox = Outbox(send, settings)
        self._dialect = dialect
        self._settings = settings
        self._events: Events | None = None
        self._is_streaming = False
        self._last_event_time = time.monotonic()

    async def answer(self, answer: Response | Json | Encoded | Events) -> None:
        if isinstance(answer, Events):
            self._events = answer
            await race(self._forward(answer.source), self.outbox.keep_flushing(), self._keep_alive(answer))
            self._add_to_stream([self._dialect.ending])
        elif isinstance(answer, Encoded):
            length = sum(map(len, answer))
            self._start(200, [(b"content-length", b"%d" % length), (b"content-type", b"application/json")])
            self.outbox.add(answer)
        else:
            response = answer if isinstance(answer, Response) else json_response(answer)
            self._start(response.status_code, response.headers.raw)
            self.outbox.add([bytes(response.body)])
        await self.outbox.flush(last=True)

    async def keep_waiting(self, make_events: Callable[[], Iterable[Json]]) -> NoReturn:
        """Opens a stream that has no source yet, and keeps it alive."""
        while True:
            await asyncio.sleep(self._settings.ping_interval)
            self._ping(make_events())
            await self.outbox.flush()

    async def fail(self, error: HttpError) -> None:
        """Sends the error, if there is still a way to. The listener drops a connection that does not read it."""
        self.outbox.timeout = None
        if self.status is None:
            await self.answer(self._dialect.error_response(error))
            return
        self.status = error.status
        if self._is_streaming:
            on_failure = self._events.on_failure if self._events else None
            events = on_failure(error) if on_failure else [self._dialect.error_body(error)]
            self._add_to_stream([*map(self._dialect.frame, events), self._dialect.ending])
            await self.outbox.flush(last=True)

    async def _forward(self, events: EventSource) -> None:
        async with aclosing(events):
            async for event in events:
                self.num_events += 1
                if isinstance(event, Encoded):
                    self._add_to_stream([self._dialect.around_event[0], *event, self._dialect.around_event[1]])
                else:
                    self._add_to_stream([self._dialect.frame(event)])
                if self.outbox.is_full:
                    await self.outbox.flush()

    async def _keep_alive(self, events: Events) -> NoReturn:
        interval = self._settings.ping_interval
        if events.has_opening:
            await asyncio.sleep(min(self._settings.opening_delay, interval))
            if not self._is_streaming:
                self._ping(events.keep_alive())
        while True:
            await asyncio.sleep(self._last_event_time + interval - time.monotonic())
            if time.monotonic() - self._last_event_time >= interval:
                self._ping(events.keep_alive())

    def _ping(self, events: Iterable[Json]) -> None:
        frames = b"".join(map(self._dialect.frame, events))
        self._add_to_stream([frames or b": ping\n\n"])

    def _add_to_stream(self, pieces: Iterable[bytes]) -> None:
        if not self._is_streaming:
            self._start(200, [(b"content-type", self._dialect.stream_type), *_STREAM_HEADERS])
            self._is_streaming = True
        self.outbox.add(pieces)
        self._last_event_time = time.monotonic()

    def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        self.outbox.start(status, headers)
        self.status = status
