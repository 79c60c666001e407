"""Loads an IR folder, and implements the `Engine` whose steps OpenVINO runs."""

import logging
import secrets
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import cast

from tokenmill.checkpoint.adapter import StoredAdapter
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.files import WatchedFile, require_unchanged
from tokenmill.engine.protocol import Deliver, Stats
from tokenmill.engine.request import Adapter, Request
from tokenmill.engine.thread import EngineThread
from tokenmill.errors import ModelLoadError, how_to_install
from tokenmill.openvino.adapters import AdaptableLayers
from tokenmill.openvino.dispatcher import Dispatcher
from tokenmill.openvino.layout import RuntimeLayout
from tokenmill.openvino.messages import Ended, Notice, Ready, Report, Setup, VlmPrompt
from tokenmill.openvino.plan import Plan, make_plan
from tokenmill.openvino.process import WorkerProcess
from tokenmill.openvino.request import OpenVinoRequest, check_request
from tokenmill.openvino.settings import without_prefix_cache
from tokenmill.openvino.tags import turn_tags
from tokenmill.options import Options
from tokenmill.text.output.formats import Expectation
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.text.tools import ToolUse

logger = logging.getLogger(__name__)


def start_openvino(
    folder: Path,
    config: Config,
    draft_folder: Path | None,
    tokenizer: Tokenizer,
    options: Options,
    adapters: Sequence[StoredAdapter],
    files: Sequence[WatchedFile],
) -> "OpenVinoEngine":
    if not find_spec("openvino_genai"):
        raise ModelLoadError(f"{folder} is OpenVINO IR, which needs openvino-genai; {how_to_install('openvino')}")
    plan = make_plan(folder.absolute(), config, draft_folder and draft_folder.absolute(), options)
    engine = OpenVinoEngine(plan, config, tokenizer, AdaptableLayers(folder, adapters), files)
    logger.info(
        "OpenVINO GenAI %s on %s, %s, %s, context %d",
        engine.version,
        plan.model.device,
        "continuous batching" if plan.model.scheduler else "stateful pipeline",
        "one request at a time" if plan.max_num_seqs == 1 else f"up to {plan.max_num_seqs} sequences",
        plan.limits.max_model_len,
    )
    if plan.speculation:
        logger.info("speculating by %s, up to %d tokens ahead", plan.speculation.method, plan.speculation.max_tokens)
    return engine


class OpenVinoEngine:
    """Passes other threads' calls, and the worker's reports, to a `Dispatcher` on an `EngineThread`."""

    def __init__(
        self, plan: Plan, config: Config, tokenizer: Tokenizer, layers: AdaptableLayers, files: Sequence[WatchedFile]
    ) -> None:
        self.limits = plan.limits
        self.layout = RuntimeLayout(config, tokenizer, self._count_tokens) if plan.model.has_vision else None
        self._plan, self._layers, self._files = plan, layers, files
        self._salts: set[bytes] = set()
        self._first_report: Future[Report] = Future()
        vlm_prompt_of = self.layout.vlm_prompt if self.layout else None
        self._dispatcher = Dispatcher(plan, tokenizer, self._start_worker, vlm_prompt_of)
        self._thread = EngineThread(self._dispatcher)
        try:
            self._dispatcher.worker = self._start_worker()
            self.version = self._await_worker()
        except BaseException:
            self.close()
            raise

    def translate(self, request: Request, prompt: str | None, expected: Expectation, use: ToolUse) -> OpenVinoRequest:
        check_request(request, self._plan)
        translated = OpenVinoRequest(**vars(request), prompt_text=prompt)
        if self.layout:
            self.layout.check(translated)
        if not request.grammar:
            return translated
        tags = turn_tags(request.params.structured_outputs, expected, use)
        return replace(translated, params=replace(request.params, ignore_eos=False), grammar=None, structural_tags=tags)

    def load_adapter(self, stored: StoredAdapter) -> Adapter:
        self._thread.check_open()
        return Adapter(self._layers.fit(stored), secrets.token_bytes(16))

    def submit(self, requests: Sequence[Request], deliver: Deliver) -> None:
        """Queues the requests, which must have come from `translate`."""
        self._thread.submit(partial(self._start, cast(Sequence[OpenVinoRequest], requests), deliver))

    def abort(self, request_ids: Iterable[str]) -> None:
        self._thread.post(partial(self._dispatcher.end, list(request_ids)))

    def stats(self) -> Stats:
        dispatcher = self._dispatcher
        running = list(dispatcher.running.values())
        held = sum(len(job.request.prompt_token_ids) + job.outputs[0].num_tokens for job in running)
        # OpenVINO tells only the share in use, and of a cache that grows, that says nothing of the room left.
        scheduler, share = self._plan.model.scheduler or {}, dispatcher.kv_cache_usage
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
            last_step_failed=dispatcher.last_step_failed or self._thread.has_crashed,
        )

    def reset_prefix_cache(self, owner: bytes = b"", keeps_memory: bool = False) -> None:
        if self._plan.caches_prefixes and not keeps_memory:
            self._thread.post(self._dispatcher.retire_worker)

    def close(self) -> None:
        self._thread.close(self._kill_worker)

    def _kill_worker(self) -> None:
        if worker := self._dispatcher.worker:
            worker.kill()  # the thread may be waiting for it to read

    def _start(self, requests: Sequence[OpenVinoRequest], deliver: Deliver) -> None:
        """Starts the requests. OpenVINO's prefix cache takes no salt, so a second salt turns it off."""
        if self._plan.caches_prefixes:
            self._salts |= {request.memory_salt for request in requests}
            if len(self._salts) > 1:
                logger.warning("prefix caching is off from here on, since OpenVINO cannot keep keys or salts apart")
                model, draft = self._plan.model, self._plan.draft
                draft = draft and without_prefix_cache(draft)
                self._plan = replace(self._plan, model=without_prefix_cache(model), draft=draft)
                self._dispatcher.retire_worker()
        self._dispatcher.start(requests, deliver)

    def _count_tokens(self, vlm_prompt: VlmPrompt) -> int:
        answer: Future[int] = Future()
        self._thread.submit(partial(self._dispatcher.count_tokens, vlm_prompt, answer))
        return answer.result()

    def _start_worker(self) -> WorkerProcess:
        prototype = self._layers.prototype
        setup = Setup(self._plan.model, self._plan.draft, prototype.path if prototype else None)
        return WorkerProcess(setup, self._listen)

    def _await_worker(self) -> str:
        report = self._first_report.result()
        if isinstance(report, Ended):
            raise ModelLoadError(report.reason)
        assert isinstance(report, Ready)
        return report.version

    def _listen(self, worker: WorkerProcess, report: Report) -> None:
        if isinstance(report, Ready | Ended):
            try:
                require_unchanged(self._files)  # a later worker must load the same model as the first
            except ModelLoadError as error:
                report = Ended(str(error))
        if isinstance(report, Notice):
            logger.log(logging.ERROR if report.error else logging.WARNING, "%s", report.text, exc_info=report.error)
        elif self._first_report.done():
            self._thread.post(partial(self._dispatcher.receive, worker, report))
        else:
            self._first_report.set_result(report)
