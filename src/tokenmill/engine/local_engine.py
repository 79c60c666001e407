"""Implements the `Engine` that runs in this process, as an `EngineCore` on an `EngineThread`."""

import secrets
import threading
from collections.abc import Iterable, Sequence
from functools import partial

from tokenmill.backends.backend import Backend
from tokenmill.checkpoint.adapter import StoredAdapter
from tokenmill.engine.beam_search import BeamSearch
from tokenmill.engine.core import EngineCore
from tokenmill.engine.generating_sequence import GeneratingSequence
from tokenmill.engine.job import Job
from tokenmill.engine.model_runner import ModelRunner
from tokenmill.engine.protocol import Deliver, Limits, Stats
from tokenmill.engine.request import Adapter, Request
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.sequence_group import SequenceGroup
from tokenmill.engine.thread import EngineThread
from tokenmill.models.adapters import fit_adapter
from tokenmill.text.tokenizer import Tokenizer


class LocalEngine:
    """Passes other threads' calls to the core."""

    def __init__(
        self,
        scheduler: Scheduler[GeneratingSequence],
        runner: ModelRunner,
        tokenizer: Tokenizer,
        limits: Limits,
        backend_failed: threading.Event | None,
    ) -> None:
        """`backend_failed` is for a backend that can fail between steps."""
        self.limits = limits
        self.core = EngineCore(scheduler, runner, self._make_group)
        self._tokenizer = tokenizer
        self._backend_failed = backend_failed or threading.Event()
        self._tokens_per_block = self.backend.footprint.block_size / len(self.backend.footprint.windows)
        self._thread = EngineThread(self.core)
        wake = partial(self._thread.post, lambda: None)
        if claim := scheduler.cache.claim:
            claim.wake = wake
        if disk := scheduler.cache.disk:
            disk.writer.wake = wake

    @property
    def backend(self) -> Backend:
        return self.core.runner.backend

    def load_adapter(self, stored: StoredAdapter) -> Adapter:
        self._thread.check_open()
        backend = self.backend
        updates = fit_adapter(stored, backend.adaptable, has_encoder=bool(self.core.runner.image_encoder))
        adapter = Adapter(backend.make_adapter(updates), secrets.token_bytes(16))
        if not self.core.scheduler.cache.disk:
            return adapter
        from tokenmill.engine.cache.disk.fingerprint import adapter_digest

        return adapter._replace(digest=adapter_digest(backend.adaptable, updates))

    def submit(self, requests: Sequence[Request], deliver: Deliver) -> None:
        self._thread.submit(partial(self.core.add, requests, deliver))

    def abort(self, request_ids: Iterable[str]) -> None:
        self._thread.post(partial(self.core.abort, list(request_ids)))

    def stats(self) -> Stats:
        scheduler, runner = self.core.scheduler, self.core.runner
        pool, encoder, speculator = scheduler.cache.blocks.pool, runner.image_encoder, runner.speculator
        admission, disk = scheduler.admission, scheduler.cache.disk
        num_started = len(admission.running)
        num_running = min(num_started, scheduler.max_num_seqs)  # any others wait for their turns
        return Stats(
            num_running=num_running,
            num_waiting=num_started - num_running + admission.num_waiting + (encoder.num_waiting if encoder else 0),
            num_preemptions=admission.num_preemptions,
            kv_tokens=round(pool.capacity * self._tokens_per_block),
            kv_tokens_held=int(pool.num_held * self._tokens_per_block),
            kv_tokens_cached=int(pool.num_cached * self._tokens_per_block),
            step_seconds=self._thread.busy_seconds,
            last_step_failed=self.core.last_step_failed or self._thread.has_crashed or self._backend_failed.is_set(),
            acceptance=speculator.acceptance if speculator else None,
            disk=disk.stats() if disk else None,
        )

    def reset_prefix_cache(self, owner: bytes = b"", keeps_memory: bool = False) -> None:
        self._thread.post(partial(self.core.runner.reset_prefix_cache, owner, keeps_memory))

    def close(self) -> None:
        self._thread.close(self.core.interrupt)

    def _make_group(self, request: Request, job: Job[GeneratingSequence]) -> SequenceGroup:
        group_type = BeamSearch if request.params.best_of > 1 else SequenceGroup
        return group_type(request, job, self._tokenizer, self.limits.max_model_len, self.core.runner.make_sampler)
