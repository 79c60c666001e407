"""Carries a response's bytes to its client, and notices when the client does not read them."""

import asyncio
from collections import deque
from collections.abc import Iterable
from typing import NoReturn

from starlette.types import Message, Send

from tokenmill.server.errors import HttpError
from tokenmill.server.settings import Settings

_WRITE_BYTES = 2**17


class Outbox:
    """Joins small pieces into one write, since each costs a system call and a wait for the GIL, and cuts large ones."""

    def __init__(self, send: Send, settings: Settings) -> None:
        self.timeout: float | None = settings.reader_timeout  # for each write
        self.flush_interval = 0.0  # seconds
        self._send = send
        self._settings = settings
        self._head: Message | None = None
        self._pieces: deque[bytes | memoryview] = deque()
        self._num_bytes = 0  # the pieces add up to this
        self._body = bytearray()  # a cancelled flush leaves this for the next write
        self._has_pieces = asyncio.Event()
        self._writing = asyncio.Lock()
        self._unread_tokens: int | None = None  # these were generated during the write in progress

    @property
    def is_full(self) -> bool:
        return self._num_bytes >= _WRITE_BYTES

    def start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        """Sets the status and the headers, which go out with the first write."""
        self._head = {"type": "http.response.start", "status": status, "headers": list(headers)}

    def add(self, pieces: Iterable[bytes]) -> None:
        for piece in pieces:
            self._pieces.append(piece)
            self._num_bytes += len(piece)
        self._has_pieces.set()

    def count_tokens(self, num_tokens: int) -> None:
        """Counts new tokens, and raises if too many come during one write. Only a full socket makes a write wait."""
        if self._unread_tokens is None:
            return
        self._unread_tokens += num_tokens
        if self._unread_tokens > (limit := self._settings.max_backlog):
            raise HttpError(408, f"the client fell more than {limit} tokens behind; read the stream sooner", "timeout")

    async def keep_flushing(self) -> NoReturn:
        """Writes what has been added, whenever the task that adds it waits."""
        while True:
            await self._has_pieces.wait()
            await self.flush()
            if self.flush_interval:
                await asyncio.sleep(self.flush_interval)

    async def flush(self, *, last: bool = False) -> None:
        """Writes all the pieces, and raises if the client makes one write wait too long."""
        async with self._writing:
            self._has_pieces.clear()
            while self._fill_body():
                await self._write(last=False)
                await asyncio.sleep(0)  # lets other requests run, and a lost connection be noticed
            if self._body or last:
                await self._write(last=last)

    def _fill_body(self) -> bool:
        """Moves pieces into the next write, and returns whether any are left."""
        while self._pieces and (room := _WRITE_BYTES - len(self._body)):
            piece = self._pieces.popleft()
            if len(piece) > room:
                self._pieces.appendleft(memoryview(piece)[room:])
                piece = piece[:room]
            self._body += piece
            self._num_bytes -= len(piece)
        return bool(self._pieces)

    async def _write(self, *, last: bool) -> None:
        self._unread_tokens = 0
        try:
            async with asyncio.timeout(self.timeout):
                if self._head:
                    await self._send(self._head)
                    self._head = None
                await self._send({"type": "http.response.body", "body": bytes(self._body), "more_body": not last})
        except TimeoutError:
            problem = f"the answer was not read for {self.timeout:g} s; read it sooner"
            raise HttpError(408, problem, "timeout") from None
        finally:
            self._unread_tokens = None
        self._body.clear()
