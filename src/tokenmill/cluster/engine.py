"""Presents all the replicas as the one engine that the ingress talks to."""

import asyncio
import contextvars
import logging
import random
import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import astuple, replace
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import ray
from ray.serve.exceptions import DeploymentUnavailableError

from tokenmill.api.submission import UnavailableError
from tokenmill.arithmetic import ceil_div
from tokenmill.checkpoint.adapter import StoredAdapter
from tokenmill.cluster.replica import ReplicaJob, WeightsRef
from tokenmill.engine.protocol import Acceptance, Deliver, DiskStats, Limits, Stats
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
        """Wraps the replicas' deployment handle. This must run on the ingress's event loop."""
        self._handle, self._loop = handle, asyncio.get_running_loop()
        self._streams: dict[str, asyncio.Task[None]] = {}  # by request id
        self._num_replicas = 0
        self._adapters: WeakValueDictionary[bytes, WeightsRef] = WeakValueDictionary()
        self._stats = _ALL_DOWN

    async def start(self) -> None:
        """Waits for a replica to be up."""
        while not (limits := await self._ask_all("limits")):
            await asyncio.sleep(_REPORT_SECONDS)
        self.limits = Limits(*map(min, zip(*map(astuple, limits), strict=True)))
        await self._gather_reports()
        self._reporting = self._loop.create_task(self._poll_reports())

    def load_adapter(self, stored: StoredAdapter) -> Adapter:
        """Loads an adapter on every replica. Its weights stay in Ray's store, so that later replicas get the same."""
        weights = WeightsRef(ray.put(stored.in_memory()))
        adapter = Adapter(weights, secrets.token_bytes(16))
        self._adapters[adapter.salt] = weights
        faults = asyncio.run_coroutine_threadsafe(self._ask_all("check_adapter", adapter), self._loop).result()
        if not faults or faults[0]:
            raise faults[0] if faults else ModelLoadError(_NONE_RUNNING)
        return adapter

    def submit(self, requests: Sequence[Request], deliver: Deliver) -> None:
        """Divides the requests between the replicas, each of which gets one submission. Call it on the event loop."""
        size = ceil_div(len(requests), max(self._num_replicas, 1))
        parts = [requests[start : start + size] for start in range(0, len(requests), size)]
        for position, part in enumerate(parts, random.getrandbits(16)):
            grammars = [request.grammar.source if request.grammar else None for request in part]
            sendable = [replace(request, grammar=None, dry_breakers=None) for request in part]
            self._start_stream(ReplicaJob(sendable, grammars, position if len(parts) > 1 else None), deliver)

    def abort(self, request_ids: Iterable[str]) -> None:
        """Stops the requests, with the others of their submission that are on the same replicas."""
        for task in set(filter(None, map(self._streams.get, request_ids))):
            self._loop.call_soon_threadsafe(task.cancel)

    def stats(self) -> Stats:
        return self._stats

    def reset_prefix_cache(self, owner: bytes = b"", keeps_memory: bool = False) -> None:
        asyncio.run_coroutine_threadsafe(self._ask_all("reset_prefix_cache", owner, keeps_memory), self._loop)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._reporting.cancel)

    def _start_stream(self, job: ReplicaJob, deliver: Deliver) -> None:
        def forget(_: object) -> None:
            for request in job.requests:
                del self._streams[request.id]

        # Outside of the HTTP request's context, or Serve would take all its jobs for one call.
        task = self._loop.create_task(self._stream(job, deliver), context=contextvars.Context())
        self._streams |= {request.id: task for request in job.requests}
        task.add_done_callback(forget)

    async def _stream(self, job: ReplicaJob, deliver: Deliver) -> None:
        if self._stats is _ALL_DOWN:  # one may be back by now
            await self._gather_reports()
        if self._stats is _ALL_DOWN:
            deliver(UnavailableError(_NONE_RUNNING))
            return
        # Ray's store takes twice as long for each token as gRPC, but only it keeps count of an adapter's users.
        has_adapter = any(request.adapter for request in job.requests)
        stream = self._handle.options(stream=True, _by_reference=has_adapter).generate.remote(job)
        try:
            async for updates in stream:
                for update in [updates] if isinstance(updates, GenerationError) else updates:
                    deliver(update)
        except asyncio.CancelledError:
            stream.cancel()
            raise
        except Exception as error:
            logger.warning("a call to a replica failed: %.500r", error)
            deliver(GenerationError("the request's replica was lost; retry"))

    async def _poll_reports(self) -> NoReturn:
        while True:
            await asyncio.sleep(_REPORT_SECONDS)
            try:
                await self._gather_reports()
            except Exception:
                if self._stats is not _ALL_DOWN:
                    logger.exception("the replicas' reports cannot be gathered")
                self._stats = _ALL_DOWN

    async def _gather_reports(self) -> None:
        with suppress(TimeoutError):  # one is stuck, and Serve will replace it
            reports = await self._ask_all("report", frozenset(self._adapters), timeout=_ANSWER_SECONDS)
            self._stats = _combine_stats(reports) if reports else _ALL_DOWN
            self._num_replicas = len(reports)

    async def _ask_all(self, method: str, *arguments: object, timeout: float | None = None) -> list[Any]:
        """Calls a method on every replica, and returns the results of those that are up."""
        try:
            asking = self._handle.broadcast(method, *arguments)
            answers = await asking.results_async(timeout_s=timeout, return_exceptions=True)
        except DeploymentUnavailableError:
            return []
        return [item for item in answers if isinstance(item, ModelLoadError) or not isinstance(item, BaseException)]


def _combine_stats(reports: Sequence[Stats]) -> Stats:
    """Adds up the replicas' statistics. The whole is healthy while any replica is."""
    drafts = [report.acceptance for report in reports if report.acceptance]
    disks = [report.disk for report in reports if report.disk]
    return Stats(
        **{name: sum(getattr(report, name) for report in reports) for name in _COUNTS},
        step_seconds=min(report.step_seconds for report in reports),
        last_step_failed=all(report.last_step_failed for report in reports),
        acceptance=Acceptance(*map(sum, zip(*drafts, strict=True))) if drafts else None,
        disk=DiskStats(*map(sum, zip(*disks, strict=True))) if disks else None,
    )
