"""Writes an answer: whole, or as server-sent events."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, NoReturn

from starlette.responses import Response
from starlette.types import Message, Send

from tokenmill.server.errors import ERROR_SCHEMA, HttpError
from tokenmill.server.settings import Settings

Json = dict[str, Any]
EventSource = AsyncGenerator[Json, None]
FailureEvents = Callable[[HttpError], Iterable[Json]]

# A backlog would otherwise hold the event loop, even once its client has left. asyncio warns from five lost writes on.
_EVENTS_PER_TURN = 4
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


@dataclass(frozen=True)
class Events:
    """An answer that is streamed."""

    source: EventSource
    # Gives events that add nothing, for when the source is silent. Clients drop comments, and then time out.
    keep_alive: Callable[[], Iterable[Json]]
    has_opening: bool = True  # its first events need no token, so they are sent without waiting for one


@dataclass(frozen=True)
class Dialect:
    """How an API frames its streams and its errors. The defaults are those of OpenAI's chat."""

    error_body: Callable[[HttpError], Json] = HttpError.body
    error_schema: Json = field(default_factory=ERROR_SCHEMA.copy)  # of that body, with a title
    names_events: bool = False  # by their `type`
    ending: bytes = b"data: [DONE]\n\n"

    def frame(self, event: Json) -> bytes:
        name = b"event: %s\n" % event["type"].encode() if self.names_events else b""
        return b"%sdata: %s\n\n" % (name, encode_json(event))


def json_response(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode_json(body), status, headers, "application/json")


async def race(*coroutines: Coroutine[Any, Any, None]) -> None:
    """Run until one ends, and end as it does. The others are cancelled."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    next(task for task in tasks if task in done).result()


class Reply:
    """A stream's status waits for its first event, so that an early failure gets its own."""

    def __init__(self, send: Send, settings: Settings, dialect: Dialect) -> None:
        self._dialect = dialect
        self.status: int | None = None
        self.num_events = 0
        self._send = send
        self._opening_delay = settings.opening_delay
        self._ping_interval = settings.ping_interval
        self._reader_timeout = settings.reader_timeout
        self._is_streaming = False
        self._last_write = time.monotonic()
        self._writing = asyncio.Lock()

    async def answer(self, answer: Response | Json | Events) -> None:
        if isinstance(answer, Events):
            await race(self._forward(answer.source), self._keep_alive(answer))
            await self._write_in_time(self._dialect.ending, last=True)
            return
        response = answer if isinstance(answer, Response) else json_response(answer)
        await self._start(response.status_code, response.raw_headers)
        await self._send({"type": "http.response.body", "body": response.body})

    async def fail(self, error: HttpError, write_events: FailureEvents | None = None) -> None:
        if self._is_streaming:
            self.status = error.status
            events = write_events(error) if write_events else [self._dialect.error_body(error)]
            await self._write(b"".join(map(self._dialect.frame, events)) + self._dialect.ending, last=True)
        elif self.status is None:
            await self.answer(json_response(self._dialect.error_body(error), error.status, error.headers))

    async def _forward(self, events: EventSource) -> None:
        async with aclosing(events):
            async for event in events:
                self.num_events += 1
                await self._write(self._dialect.frame(event))
                if self.num_events % _EVENTS_PER_TURN == 0:
                    await asyncio.sleep(0)

    async def _keep_alive(self, events: Events) -> NoReturn:
        if events.has_opening:
            await asyncio.sleep(min(self._opening_delay, self._ping_interval))
            if not self._is_streaming:
                await self._ping(events)
        while True:
            await asyncio.sleep(self._last_write + self._ping_interval - time.monotonic())
            if time.monotonic() - self._last_write >= self._ping_interval:
                await self._ping(events)

    async def _ping(self, events: Events) -> None:
        frames = b"".join(map(self._dialect.frame, events.keep_alive()))
        await self._write_in_time(frames or b": ping\n\n")

    async def _write_in_time(self, data: bytes, *, last: bool = False) -> None:
        """Or a client that has stopped reading would keep its places in the queue. Pings stand in for events."""
        try:
            async with asyncio.timeout(self._reader_timeout):
                await self._write(data, last=last)
        except TimeoutError:
            problem = f"the stream was not read for {self._reader_timeout:g} s; read it sooner"
            raise HttpError(408, problem, "timeout") from None

    async def _write(self, data: bytes, *, last: bool = False) -> None:
        async with self._writing:
            if not self._is_streaming:
                await self._start(200, _STREAM_HEADERS)
                self._is_streaming = True
            await self._send({"type": "http.response.body", "body": data, "more_body": not last})
            self._last_write = time.monotonic()

    async def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        start: Message = {"type": "http.response.start", "status": status, "headers": list(headers)}
        await self._send(start)
        self.status = status


def encode_json(body: Json) -> bytes:
    # ASCII, since some clients also split lines at U+2028 and U+0085.
    return json.dumps(body, separators=(",", ":"), allow_nan=False).encode()
