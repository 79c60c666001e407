"""Submits requests to an engine, and passes their updates to the thread or task that reads them."""

from collections.abc import Iterator, Sequence
from queue import SimpleQueue
from typing import Self

from tokenmill.api.inputs import Prepared
from tokenmill.engine.events import ChoiceUpdate
from tokenmill.engine.protocol import Deliver, Engine
from tokenmill.errors import GenerationError


class BacklogError(GenerationError):
    """Says that a stream was cancelled because its reader fell too far behind."""


class UnavailableError(GenerationError):
    """Says that no engine can take the request at the moment."""


class _Submission:
    """Submits requests for the length of a `with` block, and cancels those that are unfinished when it ends."""

    def __init__(self, engine: Engine, prepared: Sequence[Prepared], deliver: Deliver) -> None:
        self._engine = engine
        self._requests = [entry.request for entry in prepared]
        self._deliver = deliver
        self._num_unfinished = sum(request.params.n for request in self._requests)

    def __enter__(self) -> Self:
        self._engine.submit(self._requests, self._deliver)
        del self._deliver  # it may refer back to this object, and that cycle would keep the prompts in memory
        return self

    def __exit__(self, *_: object) -> None:
        if self._num_unfinished:
            self._engine.abort(request.id for request in self._requests)

    def _receive(self, update: ChoiceUpdate | GenerationError) -> ChoiceUpdate:
        if isinstance(update, GenerationError):
            raise update
        if update.finish is not None:
            self._num_unfinished -= 1
        return update


class BlockingSubmission(_Submission):
    """Yields the requests' updates to a thread, which blocks while it waits."""

    def __init__(self, engine: Engine, prepared: Sequence[Prepared]) -> None:
        self._inbox: SimpleQueue[ChoiceUpdate | GenerationError] = SimpleQueue()
        super().__init__(engine, prepared, self._inbox.put)

    def __iter__(self) -> Iterator[ChoiceUpdate]:
        while self._num_unfinished:
            yield self._receive(self._inbox.get())


class AsyncSubmission(_Submission):
    """Yields the requests' updates to an asyncio task."""

    def __init__(self, engine: Engine, prepared: Sequence[Prepared], max_backlog: int | None = None) -> None:
        """Sets up the queue. The requests fail when more than `max_backlog` updates wait to be read."""
        import asyncio  # slow to import, and `LLM` does not need it

        self._loop = asyncio.get_running_loop()
        self._inbox: asyncio.Queue[ChoiceUpdate | GenerationError] = asyncio.Queue()
        self._max_backlog = max_backlog
        self._has_overflowed = False
        super().__init__(engine, prepared, self._put_from_engine_thread)

    def _put_from_engine_thread(self, update: ChoiceUpdate | GenerationError) -> None:
        if self._has_overflowed:
            return
        if (limit := self._max_backlog) and self._inbox.qsize() > limit:
            self._has_overflowed = True
            self._engine.abort(request.id for request in self._requests)
            update = BacklogError(f"the client fell more than {limit} tokens behind; read the stream sooner")
        self._loop.call_soon_threadsafe(self._inbox.put_nowait, update)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ChoiceUpdate:
        if not self._num_unfinished:
            raise StopAsyncIteration
        return self._receive(await self._inbox.get())
