"""Hands the requests in progress to a worker, and turns the tokens that it reports into updates."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, islice, repeat
from typing import cast

from tokenmill.engine.output import OutputProcessor
from tokenmill.engine.protocol import Deliver
from tokenmill.engine.thread import ENGINE_CLOSED
from tokenmill.engine.waiting import WaitingQueue
from tokenmill.errors import GenerationError, InvalidInputError, TokenmillError
from tokenmill.openvino import messages
from tokenmill.openvino.adapters import AdapterFile
from tokenmill.openvino.plan import Plan
from tokenmill.openvino.process import WorkerProcess
from tokenmill.openvino.request import OpenVinoRequest
from tokenmill.openvino.sampling import generation_config
from tokenmill.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Job:
    """Tracks one of OpenVINO's requests: a single choice, or a beam search with all the choices that it returns."""

    number: int
    turn: int  # the round in which it may start; a call has one job in each
    request: OpenVinoRequest
    deliver: Deliver
    index: int  # of its first choice
    outputs: list[OutputProcessor]


class Dispatcher:
    """Implements the `EngineLoop` of OpenVINO's engine. The work itself is done in the worker's process."""

    has_work = False  # the thread need never poll, since the worker's reports come as commands

    def __init__(
        self,
        plan: Plan,
        tokenizer: Tokenizer,
        start_worker: Callable[[], WorkerProcess],
        vlm_prompt_of: Callable[[OpenVinoRequest], messages.VlmPrompt] | None,
    ) -> None:
        self.worker: WorkerProcess | None = None  # one that has ended is replaced when there is work
        self.waiting: WaitingQueue[_Job] = WaitingQueue()
        self.running: dict[int, _Job] = {}
        self.last_progress = time.monotonic()
        self.last_step_failed = False
        self.kv_cache_usage = 0.0
        self._plan, self._tokenizer, self._start_worker = plan, tokenizer, start_worker
        self._jobs: dict[str, list[_Job]] = {}
        self._vlm_prompt_of = vlm_prompt_of
        self._token_counts: dict[int, Future[int]] = {}
        self._numbers = count()
        self._turn = 0
        self._is_retiring = False

    def start(self, requests: Sequence[OpenVinoRequest], deliver: Deliver) -> None:
        """Queues the requests. Their jobs take turns with those of other calls."""
        context, turns = self._plan.limits.max_model_len, count(self._turn + 1)
        for request in requests:
            outputs = [OutputProcessor(request, index, self._tokenizer, context) for index in range(request.params.n)]
            groups = [outputs] if request.params.best_of > 1 else [[output] for output in outputs]
            self._jobs[request.id] = [
                _Job(next(self._numbers), next(turns), request, deliver, index, group)
                for index, group in enumerate(groups)
            ]
            for job in self._jobs[request.id]:
                self.waiting.put(job, (request.priority, job.turn, job.number))

    def count_tokens(self, vlm_prompt: messages.VlmPrompt, answer: Future[int]) -> None:
        """Asks the worker for a vision prompt's length. That does not count against `max_num_seqs`, or wait for it."""
        try:
            self.worker = self.worker or self._start_worker()
        except OSError as error:
            answer.set_exception(GenerationError(f"OpenVINO's process cannot be started: {error}"))
            return
        self._token_counts[number := next(self._numbers)] = answer
        self.worker.send(messages.Count(number, vlm_prompt))

    def end(self, request_ids: Iterable[str], reason: str | None = None) -> None:
        for request_id in request_ids:
            jobs = list(self._jobs.get(request_id, ()))
            for job in jobs:
                self._drop(job)
            if jobs and reason:
                with suppress(Exception):  # the listener may be what failed
                    jobs[0].deliver(GenerationError(reason))

    def retire_worker(self) -> None:
        """Replaces the worker once its jobs have ended. That is the only way to empty OpenVINO's prefix cache."""
        self._is_retiring = True

    def step(self) -> None:
        """Admits waiting jobs. The queue is ours, since OpenVINO has no priorities and may have no limit on jobs."""
        if self._is_retiring and not (self.running or self._token_counts):
            self._close_worker()
        while self.waiting and not self._is_retiring:
            if not self.running:
                self.last_progress = time.monotonic()
            if not (job := self._next_to_start()):
                return
            self.waiting.discard(job)
            self._turn = max(self._turn, job.turn)
            self.running[job.number] = job
            try:
                self._send(job)
            except Exception as error:
                self._fail(job, error)

    def receive(self, worker: WorkerProcess, report: messages.Report) -> None:
        if worker is not self.worker:
            return
        self.last_progress = time.monotonic()
        if isinstance(report, messages.Ended):
            logger.error("%s; the model will be loaded again", report.reason)
            self.last_step_failed = True
            self._close_worker()
            self.end([job.request.id for job in self.running.values()], report.reason)
            self._fail_token_counts(report.reason)
        elif isinstance(report, messages.Counted) and report.fault:
            problem = f"was refused by OpenVINO ({report.fault}); send it in another size"
            self._token_counts.pop(report.job).set_exception(InvalidInputError("image", problem))
        elif isinstance(report, messages.Counted):
            self._token_counts.pop(report.job).set_result(report.tokens)
        elif isinstance(report, messages.Progress):
            self.last_step_failed, self.kv_cache_usage = False, report.kv_cache_usage
            for output in report.outputs:
                if job := self.running.get(output.job):
                    try:
                        self._accept(job, output)
                    except Exception as error:
                        self._fail(job, error)

    def release_idle_memory(self) -> None:
        """Does nothing, since OpenVINO manages its other memory."""

    def close(self) -> None:
        self._close_worker()
        self.end(list(self._jobs), ENGINE_CLOSED)
        self._fail_token_counts(ENGINE_CLOSED)

    def _next_to_start(self) -> _Job | None:
        """Returns the first waiting job that there is room for.

        OpenVINO cannot pause a job, so an eighth of `max_num_seqs` is kept for calls that have none running.
        """
        max_num_seqs = self._plan.max_num_seqs
        free = max_num_seqs - sum(job.request.params.best_of for job in self.running.values())
        callers = {job.deliver for job in self.running.values()}
        for job in islice(self.waiting, 2 * len(callers) + 1):
            if job.request.params.best_of > free and self.running:
                return None
            if job.deliver not in callers or free - job.request.params.best_of >= max_num_seqs // 8:
                return job
        return None

    def _fail_token_counts(self, reason: str) -> None:
        while self._token_counts:
            self._token_counts.popitem()[1].set_exception(GenerationError(reason))

    def _send(self, job: _Job) -> None:
        request = job.request
        self.worker = self.worker or self._start_worker()
        config = generation_config(request, job.index, self._plan)
        adapter = cast(AdapterFile, request.adapter.weights).path if request.adapter else None
        vlm_prompt = self._vlm_prompt_of(request) if self._vlm_prompt_of else None
        prompt, tags = request.prompt_token_ids, request.structural_tags
        self.worker.send(messages.Start(job.number, prompt, config, adapter, tags, vlm_prompt))

    def _accept(self, job: _Job, output: messages.Output) -> None:
        if output.fault:
            raise GenerationError(output.fault)
        for processor, tokens in zip(job.outputs, output.tokens, strict=False):
            if processor.is_finished:
                continue
            scored = zip(tokens, output.logprobs or repeat(0), strict=False)
            processor.add((token, logprob, 0, []) for token, logprob in scored)  # OpenVINO reports no rank
            if processor.has_update:
                job.deliver(processor.take_update(num_cached_tokens=0))
        if all(processor.is_finished for processor in job.outputs):
            self._drop(job)
        elif output.is_last:
            raise GenerationError(
                "OpenVINO ended the answer early; raise `kv_cache_memory_bytes`, or shorten the request"
            )

    def _drop(self, job: _Job) -> None:
        self.waiting.discard(job)
        if self.running.pop(job.number, None) and self.worker:
            self.worker.send(messages.Cancel(job.number))
        self._jobs[job.request.id].remove(job)
        if not self._jobs[job.request.id]:
            del self._jobs[job.request.id]

    def _fail(self, job: _Job, cause: Exception) -> None:
        if not isinstance(cause, TokenmillError):
            logger.error("a request failed unexpectedly", exc_info=cause)
        self.last_step_failed = True
        self.end([job.request.id], str(cause) or repr(cause))

    def _close_worker(self) -> None:
        worker, self.worker, self._is_retiring = self.worker, None, False
        if worker:
            worker.close()
