"""Writes an answer, either whole or as server-sent events."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, NoReturn

from starlette.responses import Response
from starlette.types import Send

from tokenmill.server.errors import ERROR_SCHEMA, HttpError
from tokenmill.server.settings import Settings

Json = dict[str, Any]
EventSource = AsyncGenerator[Json, None]

# A stream yields to the event loop this often, so a backlog cannot block it. asyncio warns after five lost writes.
_EVENTS_PER_TURN = 4
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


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
    ending: bytes = b"data: [DONE]\n\n"

    def frame(self, event: Json) -> bytes:
        name = b"event: %s\n" % event["type"].encode() if self.names_events else b""
        return b"%sdata: %s\n\n" % (name, encode_json(event))

    def error_response(self, error: HttpError) -> Response:
        return Response(encode_json(self.error_body(error)), error.status, error.headers, "application/json")


def json_response(body: Json, status: int = 200) -> Response:
    return Response(encode_json(body), status, media_type="application/json")


async def race(*coroutines: Coroutine[Any, Any, object]) -> None:
    """Runs the coroutines until one ends, raises if that one did, and cancels the others."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    next(task for task in tasks if task in done).result()


class Reply:
    """Sends one request's answer. A stream's status waits for its first event, so an early failure gets its own."""

    def __init__(self, send: Send, settings: Settings, dialect: Dialect) -> None:
        self._dialect = dialect
        self.status: int | None = None
        self.num_events = 0
        self._send = send
        self._settings = settings
        self._events: Events | None = None
        self._is_streaming = False
        self._last_write = time.monotonic()
        self._writing = asyncio.Lock()

    async def answer(self, answer: Response | Json | Events) -> None:
        if isinstance(answer, Events):
            self._events = answer
            await race(self._forward(answer.source), self._keep_alive(answer))
            await self._write_in_time(self._dialect.ending, last=True)
            return
        response = answer if isinstance(answer, Response) else json_response(answer)
        await self._start(response.status_code, response.headers.raw)
        await self._send({"type": "http.response.body", "body": response.body})

    async def fail(self, error: HttpError) -> None:
        if self._is_streaming:
            self.status = error.status
            on_failure = self._events.on_failure if self._events else None
            events = on_failure(error) if on_failure else [self._dialect.error_body(error)]
            await self._write(b"".join(map(self._dialect.frame, events)) + self._dialect.ending, last=True)
        elif self.status is None:
            await self.answer(self._dialect.error_response(error))

    async def _forward(self, events: EventSource) -> None:
        async with aclosing(events):
            async for event in events:
                self.num_events += 1
                await self._write(self._dialect.frame(event))
                if self.num_events % _EVENTS_PER_TURN == 0:
                    await asyncio.sleep(0)

    async def _keep_alive(self, events: Events) -> NoReturn:
        interval = self._settings.ping_interval
        if events.has_opening:
            await asyncio.sleep(min(self._settings.opening_delay, interval))
            if not self._is_streaming:
                await self._ping(events)
        while True:
            await asyncio.sleep(self._last_write + interval - time.monotonic())
            if time.monotonic() - self._last_write >= interval:
                await self._ping(events)

    async def _ping(self, events: Events) -> None:
        frames = b"".join(map(self._dialect.frame, events.keep_alive()))
        await self._write_in_time(frames or b": ping\n\n")

    async def _write_in_time(self, data: bytes, *, last: bool = False) -> None:
        """Writes with a timeout, so that a client that stops reading loses its place in the queue."""
        try:
            async with asyncio.timeout(self._settings.reader_timeout):
                await self._write(data, last=last)
        except TimeoutError:
            problem = f"the stream was not read for {self._settings.reader_timeout:g} s; read it sooner"
            raise HttpError(408, problem, "timeout") from None

    async def _write(self, data: bytes, *, last: bool = False) -> None:
        async with self._writing:
            if not self._is_streaming:
                await self._start(200, _STREAM_HEADERS)
                self._is_streaming = True
            await self._send({"type": "http.response.body", "body": data, "more_body": not last})
            self._last_write = time.monotonic()

    async def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        await self._send({"type": "http.response.start", "status": status, "headers": list(headers)})
        self.status = status


def encode_json(body: Json) -> bytes:
    # The output is ASCII, since some clients also split lines at U+2028 and U+0085.
    return json.dumps(body, separators=(",", ":"), allow_nan=False).encode()
