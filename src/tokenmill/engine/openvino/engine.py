"""The `Engine` whose steps OpenVINO runs."""

import logging
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import SimpleQueue

from tokenmill.checkpoint.adapter import StoredAdapter
from tokenmill.checkpoint.config import Config
from tokenmill.engine.openvino.adapters import AdaptableLayers
from tokenmill.engine.openvino.dispatcher import Dispatcher
from tokenmill.engine.openvino.layout import RuntimeLayout
from tokenmill.engine.openvino.messages import Ended, Ready, Report, Scene, Setup
from tokenmill.engine.openvino.plan import Plan, without_prefix_cache
from tokenmill.engine.openvino.process import WorkerProcess
from tokenmill.engine.openvino.sampling import check_request
from tokenmill.engine.openvino.tags import turn_tags
from tokenmill.engine.protocol import Adapter, Deliver, Request, Stats
from tokenmill.errors import GenerationError, ModelLoadError
from tokenmill.text.output.scanner import Expectation
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.text.tools import ToolUse

logger = logging.getLogger(__name__)

_CLOSED = "the engine is closed"


class OpenVinoEngine:
    """One thread owns all the state. Other threads, and the worker's reports, reach it through a queue."""

    def __init__(self, plan: Plan, config: Config, tokenizer: Tokenizer, layers: AdaptableLayers) -> None:
        self.limits = plan.limits
        self.layout = RuntimeLayout(config, tokenizer, self._count_tokens) if plan.model.has_vision else None
        self._plan, self._layers = plan, layers
        self._salts: set[bytes] = set()
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        first: SimpleQueue[Report] = SimpleQueue()
        self._first_report: SimpleQueue[Report] | None = first
        self._process = os.getpid()
        self._closed = False
        self._closing = threading.RLock()  # nothing is submitted after the last command is read
        scene_of = self.layout.scene if self.layout else None
        self._dispatcher = Dispatcher(plan, tokenizer, self._start_worker(), self._start_worker, scene_of)
        try:
            self.version = self._await_worker(first)
        except BaseException:
            self._dispatcher.close(_CLOSED)
            raise
        self._thread = threading.Thread(target=self._serve, name="tokenmill-engine", daemon=True)
        self._thread.start()

    def fit(self, request: Request, expected: Expectation, use: ToolUse) -> Request:
        check_request(request, self._plan)
        if self.layout:
            self.layout.check(request)
        if not request.grammar:
            return request
        tags = turn_tags(request.params.structured_outputs, expected, use)
        return replace(request, params=replace(request.params, ignore_eos=False), grammar=None, runtime_grammar=tags)

    def load_adapter(self, stored: StoredAdapter) -> Adapter:
        if self._closed:
            raise GenerationError(_CLOSED)
        return Adapter(self._layers.fit(stored), secrets.token_bytes(16))

    def submit(self, requests: Sequence[Request], deliver: Deliver) -> None:
        self._ask(partial(self._start, requests, deliver))

    def abort(self, request_ids: Iterable[str]) -> None:
        self._commands.put(partial(self._dispatcher.end, list(request_ids)))

    def stats(self) -> Stats:
        dispatcher = self._dispatcher
        running = list(dispatcher.running.values())
        held = sum(len(job.choices[0].tokens) for job in running)
        # OpenVINO tells only the share in use, and of a cache that grows, that says nothing of the room left.
        scheduler, share = self._plan.model.scheduler or {}, dispatcher.cache_share
        is_known = held and share and ("cache_size" in scheduler or "num_kv_blocks" in scheduler)
        capacity = round(held / share) if is_known else self._plan.max_num_seqs * self.limits.max_model_len
        return Stats(
            num_running=len(running),
            num_waiting=len(dispatcher.waiting),
            num_preemptions=0,
            kv_tokens=max(capacity, held),
            kv_tokens_held=held,
            kv_tokens_cached=0,
            step_seconds=time.monotonic() - dispatcher.last_progress if running else 0,
            last_step_failed=dispatcher.last_step_failed,
        )

    def reset_prefix_cache(self) -> None:
        if self._plan.caches_prefixes:
            self._commands.put(self._dispatcher.retire_worker)

    def close(self) -> None:
        if os.getpid() != self._process:  # the worker is the parent's
            return
        with self._closing:
            self._closed = True
            self._commands.put(lambda: None)
        if worker := self._dispatcher.worker:
            worker.kill()  # the thread may be waiting for it to read
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _ask(self, command: Callable[[], None]) -> None:
        if os.getpid() != self._process:
            raise GenerationError("an engine does not survive a fork; load the model in the child process")
        with self._closing:
            if self._closed:
                raise GenerationError(_CLOSED)
            self._commands.put(command)

    def _start(self, requests: Sequence[Request], deliver: Deliver) -> None:
        """OpenVINO has one prefix cache and takes no salt, so the cache goes once a second client would share it."""
        if self._plan.caches_prefixes:
            self._salts |= {request.cache_salt for request in requests}
            if len(self._salts) > 1:
                logger.warning("prefix caching is off from here on, since OpenVINO cannot keep keys or salts apart")
                model, draft = self._plan.model, self._plan.draft
                draft = draft and without_prefix_cache(draft)
                self._plan = replace(self._plan, model=without_prefix_cache(model), draft=draft)
                self._dispatcher.retire_worker()
        self._dispatcher.start(requests, deliver)

    def _count_tokens(self, scene: Scene) -> int:
        answer: Future[int] = Future()
        self._ask(partial(self._dispatcher.count_tokens, scene, answer))
        return answer.result()

    def _start_worker(self) -> WorkerProcess:
        outline = self._layers.outline
        return WorkerProcess(Setup(self._plan.model, self._plan.draft, outline.path if outline else None), self._listen)

    def _await_worker(self, reports: SimpleQueue[Report]) -> str:
        report = reports.get()
        if isinstance(report, Ended):
            raise ModelLoadError(report.reason)
        assert isinstance(report, Ready)
        return report.version

    def _listen(self, worker: WorkerProcess, report: Report) -> None:
        if first := self._first_report:
            self._first_report = None
            first.put(report)
        elif not self._closed:
            self._commands.put(partial(self._dispatcher.receive, worker, report))

    def _serve(self) -> None:
        try:
            while not self._closed:
                self._commands.get()()
                if not self._closed:
                    self._dispatcher.admit()
        except Exception as error:  # its state can no longer be trusted, and nobody must be left waiting
            logger.error("the engine stopped: %r", error)
            self._dispatcher.last_step_failed = True
        with self._closing:
            self._closed = True
        while not self._commands.empty():
            with suppress(Exception):
                self._commands.get()()
        self._dispatcher.close(_CLOSED)
