"""All the replicas, as the one engine that the ingress talks to."""

import asyncio
import contextvars
import logging
import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import astuple, replace
from functools import partial
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import ray
from ray.serve.exceptions import DeploymentUnavailableError

from tokenmill.api.submission import UnavailableError
from tokenmill.checkpoint.adapter import StoredAdapter
from tokenmill.cluster.replica import Job, Parcel
from tokenmill.engine.protocol import Acceptance, Deliver, Limits, Stats
from tokenmill.engine.request import Adapter, Request
from tokenmill.errors import GenerationError, ModelLoadError

logger = logging.getLogger(__name__)

_REPORT_SECONDS = 0.5
_ANSWER_SECONDS = 5
_COUNTS = ("num_running", "num_waiting", "num_preemptions", "kv_tokens", "kv_tokens_held", "kv_tokens_cached")
_NONE_RUNNING = "no replica is running; retry"
_ALL_DOWN = Stats(0, 0, 0, 1, 0, 0, step_seconds=0, last_step_failed=True)


class ReplicatedEngine:
    def __init__(self, handle: Any) -> None:
        """On the ingress's event loop."""
        self._handle, self._loop = handle, asyncio.get_running_loop()
        self._streams: dict[str, asyncio.Task[None]] = {}
        self._adapters: WeakValueDictionary[bytes, Parcel] = WeakValueDictionary()
        self._stats = _ALL_DOWN

    async def start(self) -> None:
        """Waits for a replica to be up."""
        while not (limits := await self._ask_all("limits")):
            await asyncio.sleep(_REPORT_SECONDS)
        self.limits = Limits(*map(min, zip(*map(astuple, limits), strict=True)))
        await self._gather_reports()
        self._reporting = self._loop.create_task(self._keep_reports())

    def load_adapter(self, stored: StoredAdapter) -> Adapter:
        """Its weights stay in Ray's store, so that later replicas get the very same."""
        adapter = Adapter(weights := Parcel(ray.put(stored.in_memory())), secrets.token_bytes(16))
        self._adapters[adapter.salt] = weights
        checking = self._ask_all("check_adapter", adapter)
        if not (faults := asyncio.run_coroutine_threadsafe(checking, self._loop).result()) or faults[0]:
            raise faults[0] if faults else ModelLoadError(_NONE_RUNNING)
        return adapter

    def submit(self, requests: Sequence[Request], deliver: Deliver) -> None:
        """On the event loop."""
        for request in requests:
            # Outside of the HTTP request's context, or Serve would take all its prompts for one call.
            task = self._loop.create_task(self._stream(request, deliver), context=contextvars.Context())
            self._streams[request.id] = task
            task.add_done_callback(partial(self._streams.pop, request.id))

    def abort(self, request_ids: Iterable[str]) -> None:
        for task in filter(None, map(self._streams.get, request_ids)):
            self._loop.call_soon_threadsafe(task.cancel)

    def stats(self) -> Stats:
        return self._stats

    def reset_prefix_cache(self) -> None:
        asyncio.run_coroutine_threadsafe(self._ask_all("reset_prefix_cache"), self._loop)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._reporting.cancel)

    async def _stream(self, request: Request, deliver: Deliver) -> None:
        if self._stats is _ALL_DOWN:  # one may be back by now
            await self._gather_reports()
        if self._stats is _ALL_DOWN:
            deliver(UnavailableError(_NONE_RUNNING))
            return
        job = Job(replace(request, grammar=None), request.grammar.source if request.grammar else None)
        # Ray's store takes twice as long for each token as gRPC, but only it keeps count of an adapter's users.
        stream = self._handle.options(stream=True, _by_reference=bool(request.adapter)).generate.remote(job)
        try:
            async for update in stream:
                deliver(update)
        except asyncio.CancelledError:
            stream.cancel()
            raise
        except Exception as error:
            logger.warning("a call to a replica failed: %.500r", error)
            deliver(GenerationError("the request's replica was lost; retry"))

    async def _keep_reports(self) -> NoReturn:
        while True:
            await asyncio.sleep(_REPORT_SECONDS)
            await self._gather_reports()

    async def _gather_reports(self) -> None:
        with suppress(TimeoutError):  # one is stuck, and Serve will replace it
            reports = await self._ask_all("report", frozenset(self._adapters), timeout=_ANSWER_SECONDS)
            self._stats = _add_up(reports) if reports else _ALL_DOWN

    async def _ask_all(self, method: str, *arguments: object, timeout: float | None = None) -> list[Any]:
        """The answers of those that are up."""
        try:
            asking = self._handle.broadcast(method, *arguments)
            answers = await asking.results_async(timeout_s=timeout, return_exceptions=True)
        except DeploymentUnavailableError:
            return []
        return [own for own in answers if isinstance(own, ModelLoadError) or not isinstance(own, BaseException)]


def _add_up(reports: Sequence[Stats]) -> Stats:
    """It is healthy while any replica is."""
    drafts = [own.acceptance for own in reports if own.acceptance]
    return Stats(
        **{name: sum(getattr(own, name) for own in reports) for name in _COUNTS},
        step_seconds=min(own.step_seconds for own in reports),
        last_step_failed=all(own.last_step_failed for own in reports),
        acceptance=Acceptance(*map(sum, zip(*drafts, strict=True))) if drafts else None,
    )
