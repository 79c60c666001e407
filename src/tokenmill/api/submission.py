"""Requests in the engine, and their updates on the way out."""

import asyncio
from collections.abc import Iterator, Sequence
from queue import SimpleQueue
from typing import Self

from tokenmill.api.inputs import Prepared
from tokenmill.engine.events import ChoiceUpdate
from tokenmill.engine.protocol import Deliver, Engine
from tokenmill.errors import GenerationError


class BacklogError(GenerationError):
    """The reader, and not the engine, is at fault."""


class UnavailableError(GenerationError):
    """There is no engine for now."""


class _Submission:
    """Requests that have not ended when the block is left are cancelled."""

    def __init__(self, engine: Engine, prepared: Sequence[Prepared], deliver: Deliver) -> None:
        self._engine = engine
        self._requests = [each.request for each in prepared]
        self._deliver = deliver
        self._unfinished = sum(request.params.n for request in self._requests)

    def __enter__(self) -> Self:
        self._engine.submit(self._requests, self._deliver)
        return self

    def __exit__(self, *_: object) -> None:
        if self._unfinished:
            self._engine.abort(request.id for request in self._requests)

    def _receive(self, update: ChoiceUpdate | GenerationError) -> ChoiceUpdate:
        if isinstance(update, GenerationError):
            raise update
        self._unfinished -= update.finish is not None
        return update


class BlockingSubmission(_Submission):
    def __init__(self, engine: Engine, prepared: Sequence[Prepared]) -> None:
        self._inbox: SimpleQueue[ChoiceUpdate | GenerationError] = SimpleQueue()
        super().__init__(engine, prepared, self._inbox.put)

    def __iter__(self) -> Iterator[ChoiceUpdate]:
        while self._unfinished:
            yield self._receive(self._inbox.get())


class AsyncSubmission(_Submission):
    def __init__(self, engine: Engine, prepared: Sequence[Prepared], max_backlog: int | None = None) -> None:
        """A request fails when more than `max_backlog` updates wait to be read."""
        loop = asyncio.get_running_loop()
        inbox: asyncio.Queue[ChoiceUpdate | GenerationError] = asyncio.Queue()
        has_overflowed = False

        def deliver(update: ChoiceUpdate | GenerationError) -> None:
            nonlocal has_overflowed
            if has_overflowed:
                return
            if max_backlog and inbox.qsize() > max_backlog:
                has_overflowed = True
                engine.abort(own.request.id for own in prepared)
                update = BacklogError(f"the client fell more than {max_backlog} tokens behind; read the stream sooner")
            loop.call_soon_threadsafe(inbox.put_nowait, update)

        self._inbox = inbox
        super().__init__(engine, prepared, deliver)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ChoiceUpdate:
        if not self._unfinished:
            raise StopAsyncIteration
        return self._receive(await self._inbox.get())
