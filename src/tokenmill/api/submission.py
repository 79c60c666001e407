"""Submits requests to an engine, and passes their updates to the thread or task that reads them."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Self
from weakref import WeakValueDictionary

from tokenmill.api.inputs import Prepared
from tokenmill.engine.events import ChoiceUpdate
from tokenmill.engine.protocol import Deliver, Engine
from tokenmill.errors import GenerationError

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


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

    def _receive(self, update: ChoiceUpdate | Exception) -> ChoiceUpdate:
        if isinstance(update, Exception):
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


class _Mailbox:
    """Carries updates from engines' threads to one event loop, and wakes it once for all that come together."""

    def __init__(self, loop: "AbstractEventLoop") -> None:
        self._loop = loop
        self._updates: deque[tuple[Deliver, ChoiceUpdate | GenerationError]] = deque()
        self._is_wakeup_due = False

    def post(self, deliver: Deliver, update: ChoiceUpdate | GenerationError) -> None:
        if self._loop.is_closed():
            raise RuntimeError("the event loop is closed")
        self._updates.append((deliver, update))
        if not self._is_wakeup_due:
            self._is_wakeup_due = True
            self._loop.call_soon_threadsafe(self._hand_out)

    def _hand_out(self) -> None:
        self._is_wakeup_due = False  # first, so that an update that comes too late for this round asks for another
        for _ in range(len(self._updates)):
            deliver, update = self._updates.popleft()
            deliver(update)


_mailboxes: "WeakValueDictionary[AbstractEventLoop, _Mailbox]" = WeakValueDictionary()


class AsyncSubmission(_Submission):
    """Yields the requests' updates to an asyncio task."""

    def __init__(
        self, engine: Engine, prepared: Sequence[Prepared], on_arrival: Callable[[ChoiceUpdate], None] | None = None
    ) -> None:
        """`on_arrival` sees each update before it waits to be read. If it raises, the requests fail with its error."""
        import asyncio  # slow to import, and `LLM` does not need it

        loop = asyncio.get_running_loop()
        self._inbox: asyncio.Queue[ChoiceUpdate | Exception] = asyncio.Queue()
        self._on_arrival = on_arrival
        self._is_closed = False
        mailbox = _mailboxes.setdefault(loop, _Mailbox(loop))
        super().__init__(engine, prepared, partial(mailbox.post, self._arrive))

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        super().__exit__()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ChoiceUpdate:
        if not self._num_unfinished:
            raise StopAsyncIteration
        return self._receive(await self._inbox.get())

    async def next_updates(self) -> list[ChoiceUpdate]:
        """Waits for an update, and returns all that have arrived. The list is empty once the requests have finished."""
        updates: list[ChoiceUpdate] = []
        while self._num_unfinished and not (updates and self._inbox.empty()):
            updates.append(await anext(self))
        return updates

    def _arrive(self, update: ChoiceUpdate | GenerationError) -> None:
        if self._is_closed:
            return
        try:
            if self._on_arrival and isinstance(update, ChoiceUpdate):
                self._on_arrival(update)
        except Exception as error:
            self.__exit__()  # now, since the reader may be stuck
            while not self._inbox.empty():
                self._inbox.get_nowait()
            self._inbox.put_nowait(error)
        else:
            self._inbox.put_nowait(update)
