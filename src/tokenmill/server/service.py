"""Holds the state that all requests share, and the resources that each one takes while it lasts."""

import asyncio
import hashlib
import json
import time
import uuid
from collections import Counter
from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from typing import Any, NoReturn

from starlette.requests import Request

from tokenmill.errors import InvalidInputError
from tokenmill.request_memory import REQUEST_MEMORY, default_limit
from tokenmill.server.errors import RETRY_SOON, HttpError
from tokenmill.server.metrics import Metrics
from tokenmill.server.model_manager import ModelManager
from tokenmill.server.outbox import Outbox
from tokenmill.server.pacing import Pacer
from tokenmill.server.responses.store import ResponseStore
from tokenmill.server.served_model import ServedModel
from tokenmill.server.settings import Settings


class Service:
    """Holds the models, settings, metrics, queue counts and stored responses of one server."""

    def __init__(self, models: ModelManager, settings: Settings) -> None:
        self.models = models
        self.settings = settings
        self.metrics = Metrics(models, settings)
        # The default leaves room to parse a body of the largest size.
        REQUEST_MEMORY.limit = settings.max_request_memory or max(default_limit(), 8 * settings.max_request_bytes)
        self.is_stopping = False
        self.calls: set[Call] = set()
        self.pending_seqs = 0
        self.busy_requests = asyncio.Lock()  # they take turns on the event loop
        self.managing = asyncio.Lock()  # models are pulled and deleted one at a time
        self.responses = ResponseStore(max_bytes=REQUEST_MEMORY.limit // 4)
        self.cache_resets: Counter[str] = Counter()  # for each API key, on a server that has several

    def require_running(self) -> None:
        if self.is_stopping:
            raise _shutting_down()

    def end_calls(self) -> None:
        for call in self.calls:
            call.interrupt(_shutting_down())


class Call(ExitStack):
    """Represents one HTTP request. Whatever it enters is released when it ends, however it ends."""

    def __init__(self, service: Service, request: Request, outbox: Outbox | None = None) -> None:
        super().__init__()
        self.service = service
        self.request = request
        self.outbox = outbox
        self.pace = Pacer(service.busy_requests).pace
        self.id = uuid.uuid4().hex
        self.started = time.monotonic()
        self.describe_work: Callable[[], str] = str  # returns the end of the request's log line
        self.model: ServedModel | None = None
        self.model_name = ""  # this is the full name of the model or adapter that the request means
        self.load_seconds = 0.0
        self.while_loading: Callable[[], Coroutine[Any, Any, None]] | None = None  # keeps a stream alive
        self.api_key = ""  # the one that admitted it, if the server has any
        self._seqs = 0
        self._account = self.enter_context(REQUEST_MEMORY.account())
        self.callback(self._release)
        self._interruption: asyncio.Future[HttpError] = asyncio.get_running_loop().create_future()

    def owner(self, cache_salt: str) -> bytes:
        """Returns who owns this request's cached prefixes and stored response: its API key and its `cache_salt`.

        It is a digest, since requests travel to replicas.
        """
        if not (self.api_key or cache_salt):
            return b""
        return hashlib.sha256(json.dumps([self.api_key, cache_salt]).encode()).digest()

    def cache_fields(self, cache_salt: str) -> dict[str, object]:
        """Returns the fields of a `Request` that say whose cached prefixes it may use."""
        num_resets = self.service.cache_resets[self.api_key]
        return {"cache_salt": self.owner(cache_salt), "owner": self.owner(""), "num_resets": num_resets}

    async def use_model(self, name: str | None, keep_alive: float | None = None) -> ServedModel:
        """Returns the named model, once it is loaded. It stays so until the call ends, and `keep_alive` beyond that."""
        models, started = self.service.models, time.monotonic()
        self.model_name, plan = await models.resolve(name)
        pinging = asyncio.create_task(self.while_loading()) if self.while_loading and models.on_demand else None
        try:
            resident = await models.acquire(plan)
        finally:
            if pinging:
                pinging.cancel()
        self.callback(models.residents.release, resident)
        if models.on_demand and keep_alive is not None:
            resident.keep_alive = keep_alive
        model, self.load_seconds = resident.model, time.monotonic() - started
        self.model = model
        for observer in self.service.metrics.observers:
            self.enter_context(observer.in_progress(model.names[0]))
        return model

    def check_priority(self, priority: int) -> None:
        if priority and not self.service.settings.enable_priority:
            raise InvalidInputError("priority", "needs a server with --scheduling-policy priority", "leave it out")

    def reserve(self, seqs: int) -> None:
        """Sets how many places the request holds in the queue. Raises a 429 if it cannot have them."""
        service, limit = self.service, self.service.settings.max_pending_seqs
        if seqs > limit:
            problem = f"the prompts times n come to {seqs}, and the limit is {limit}; split the request"
            raise HttpError(400, problem, "invalid_value", "n")
        if not self._is_admitted(seqs):
            problem = f"the queue of {limit} sequences is full; retry, or raise --max-pending-seqs"
            raise HttpError(429, problem, "queue_full", headers=RETRY_SOON)
        if not self._seqs:
            service.require_running()
            service.calls.add(self)
        self.keep_places(seqs)

    def keep_places(self, seqs: int) -> None:
        """Sets the request's places without a check, as its sequences end. It keeps one until it ends itself."""
        seqs = max(seqs, 1)
        self.service.pending_seqs += seqs - self._seqs
        self._seqs = seqs

    def hold_bytes(self, num_bytes: int, field: str = "request") -> None:
        """Counts bytes against the requests' memory until the call ends, or raises if there is no room."""
        REQUEST_MEMORY.hold(self._account, field, num_bytes)

    def interrupt(self, reason: HttpError) -> None:
        if not self._interruption.done():
            self._interruption.set_result(reason)

    async def await_interruption(self) -> NoReturn:
        raise await self._interruption

    def _is_admitted(self, seqs: int) -> bool:
        """Returns whether the sequences fit, or may overfill the queue so that requests share it.

        A request can always have an equal share, so large ones cannot shut out small ones. It can have more if no other
        request has, so small ones cannot shut out a large one.
        """
        service, limit = self.service, self.service.settings.max_pending_seqs
        if service.pending_seqs - self._seqs + seqs <= limit:
            return True
        others = service.calls - {self}
        share = limit // (len(others) + 1)
        return seqs <= share or all(other._seqs <= share for other in others)

    def _release(self) -> None:
        self.service.calls.discard(self)
        self.service.pending_seqs -= self._seqs


def _shutting_down() -> HttpError:
    return HttpError(503, "the server is shutting down", "shutting_down")
