"""Hands the requests in progress to a worker, and turns its tokens into deltas. It belongs to the engine's thread."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, repeat
from typing import cast

from tokenmill.engine.choice import Choice
from tokenmill.engine.openvino.adapters import AdapterFile
from tokenmill.engine.openvino.messages import (
    Cancel,
    Count,
    Counted,
    Ended,
    Notice,
    Output,
    Progress,
    Report,
    Scene,
    Start,
)
from tokenmill.engine.openvino.plan import Plan
from tokenmill.engine.openvino.process import WorkerProcess
from tokenmill.engine.openvino.sampling import generation_config
from tokenmill.engine.protocol import Deliver, Request
from tokenmill.engine.waiting import WaitingQueue
from tokenmill.errors import GenerationError, InvalidInputError
from tokenmill.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Job:
    """One of OpenVINO's requests: a single choice, or a beam search with all those that it returns."""

    number: int
    request: Request
    deliver: Deliver
    choices: list[Choice]


class Dispatcher:
    def __init__(
        self,
        plan: Plan,
        tokenizer: Tokenizer,
        worker: WorkerProcess,
        start_worker: Callable[[], WorkerProcess],
        scene_of: Callable[[Request], Scene] | None,
    ) -> None:
        self.worker: WorkerProcess | None = worker  # one that has ended is replaced when there is work
        self.waiting: WaitingQueue[_Job] = WaitingQueue()
        self.running: dict[int, _Job] = {}
        self.last_progress = time.monotonic()
        self.last_step_failed = False
        self.cache_share = 0.0
        self._plan, self._tokenizer, self._start_worker = plan, tokenizer, start_worker
        self._jobs: dict[str, list[_Job]] = {}
        self._scene_of = scene_of
        self._counts: dict[int, Future[int]] = {}
        self._numbers = count()
        self._is_retiring = False

    def start(self, requests: Sequence[Request], deliver: Deliver) -> None:
        context = self._plan.limits.max_model_len
        for request in requests:
            choices = [Choice(request, index, 0, None, self._tokenizer, context) for index in range(request.params.n)]
            groups = [choices] if request.params.best_of > 1 else [[choice] for choice in choices]
            self._jobs[request.id] = [_Job(next(self._numbers), request, deliver, group) for group in groups]
            for job in self._jobs[request.id]:
                self.waiting.add(job, request.priority)

    def count_tokens(self, scene: Scene, answer: Future[int]) -> None:
        """It takes no place among the sequences, so it does not queue."""
        try:
            self.worker = self.worker or self._start_worker()
        except OSError as error:
            answer.set_exception(GenerationError(f"OpenVINO's process cannot be started: {error}"))
            return
        self._counts[number := next(self._numbers)] = answer
        self.worker.send(Count(number, scene))

    def end(self, request_ids: Iterable[str], reason: str | None = None) -> None:
        for request_id in request_ids:
            jobs = list(self._jobs.get(request_id, ()))
            for job in jobs:
                self._drop(job)
            if jobs and reason:
                with suppress(Exception):  # the listener may be what failed
                    jobs[0].deliver(GenerationError(reason))

    def retire_worker(self) -> None:
        """Once its jobs have ended. That is the only way to empty OpenVINO's prefix cache."""
        self._is_retiring = True

    def admit(self) -> None:
        """OpenVINO knows no priorities, and with chunked prefill no limit on sequences, so the queue is ours."""
        if self._is_retiring and not (self.running or self._counts):
            self._close_worker()
        while self.waiting and not self._is_retiring:
            job = next(iter(self.waiting))
            width = sum(own.request.params.best_of for own in (job, *self.running.values()))
            if not self.running:
                self.last_progress = time.monotonic()
            elif width > self._plan.max_num_seqs:
                return
            self.waiting.remove(job)
            self.running[job.number] = job
            try:
                self._send(job)
            except Exception as error:
                self._fail(job, error)

    def receive(self, worker: WorkerProcess, report: Report) -> None:
        if worker is not self.worker:
            return
        self.last_progress = time.monotonic()
        if isinstance(report, Ended):
            logger.error("%s; the model will be loaded again", report.reason)
            self.last_step_failed = True
            self._close_worker()
            self.end([job.request.id for job in self.running.values()], report.reason)
            self._end_counts(report.reason)
        elif isinstance(report, Notice):
            logger.warning("%s", report.text)
        elif isinstance(report, Counted) and report.fault:
            problem = f"was refused by OpenVINO ({report.fault}); send it in another size"
            self._counts.pop(report.job).set_exception(InvalidInputError("image", problem))
        elif isinstance(report, Counted):
            self._counts.pop(report.job).set_result(report.tokens)
        elif isinstance(report, Progress):
            self.last_step_failed, self.cache_share = False, report.cache_share
            for output in report.outputs:
                if job := self.running.get(output.job):
                    try:
                        self._accept(job, output)
                    except Exception as error:
                        self._fail(job, error)

    def close(self, reason: str) -> None:
        self._close_worker()
        self.end(list(self._jobs), reason)
        self._end_counts(reason)

    def _end_counts(self, reason: str) -> None:
        while self._counts:
            self._counts.popitem()[1].set_exception(GenerationError(reason))

    def _send(self, job: _Job) -> None:
        request = job.request
        self.worker = self.worker or self._start_worker()
        config = generation_config(request, job.choices[0].index, self._plan)
        adapter = cast(AdapterFile, request.adapter.weights).path if request.adapter else None
        scene = self._scene_of(request) if self._scene_of else None
        self.worker.send(Start(job.number, request.prompt_token_ids, config, adapter, request.runtime_grammar, scene))

    def _accept(self, job: _Job, output: Output) -> None:
        if output.fault:
            raise GenerationError(output.fault)
        for choice, tokens in zip(job.choices, output.tokens, strict=False):
            for token, logprob in zip(tokens, output.logprobs or repeat(0), strict=False):
                if choice.finish_reason is None:
                    choice.accept(len(choice.tokens), (token, logprob, 0, []))  # OpenVINO tells no rank
            for delta in choice.take_deltas():
                job.deliver(delta)
        if all(choice.finish_reason for choice in job.choices):
            self._drop(job)
        elif output.is_last:
            raise GenerationError("OpenVINO ended the answer early; raise --kv-cache-memory, or shorten the request")

    def _drop(self, job: _Job) -> None:
        if job in self.waiting:
            self.waiting.remove(job)
        if self.running.pop(job.number, None) and self.worker:
            self.worker.send(Cancel(job.number))
        self._jobs[job.request.id].remove(job)
        if not self._jobs[job.request.id]:
            del self._jobs[job.request.id]

    def _fail(self, job: _Job, cause: Exception) -> None:
        logger.debug("generation failed", exc_info=cause)
        self.last_step_failed = True
        self.end([job.request.id], str(cause) or repr(cause))

    def _close_worker(self) -> None:
        worker, self.worker, self._is_retiring = self.worker, None, False
        if worker:
            worker.close()
