"""Runs the engine's step: schedule, execute, update."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Generic

from tokenmill.engine.events import ChoiceUpdate
from tokenmill.engine.job import Job
from tokenmill.engine.progress import ProgressLog, progress_reports
from tokenmill.engine.protocol import Deliver
from tokenmill.engine.request import Request
from tokenmill.engine.runner import Group, Result, Runner, S
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.step_plan import ScheduledChunk
from tokenmill.engine.thread import ENGINE_CLOSED
from tokenmill.errors import GenerationError, TokenmillError

logger = logging.getLogger(__name__)


class EngineCore(Generic[S, Result]):
    """Owns the requests in progress. A fault in one request fails it alone, and a fault in a step fails that step's."""

    def __init__(self, scheduler: Scheduler[S], runner: Runner[S, Result]) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.groups: dict[str, Group[S, Result]] = {}
        self.last_step_failed = False
        self._listeners: dict[str, Deliver] = {}
        self._is_closing = False
        self._progress = ProgressLog()

    @property
    def has_work(self) -> bool:
        return bool(self.groups) or self.runner.has_steps_in_flight

    def add(self, requests: Sequence[Request], deliver: Deliver) -> None:
        """Takes requests that together get one share of the engine."""
        jobs = {priority: Job[S](priority) for priority in {request.priority for request in requests}}
        for request in requests:
            self._listeners[request.id] = deliver
            try:
                group = self.groups[request.id] = self.runner.make_group(request, jobs[request.priority])
                if self.runner.load_inputs(group):
                    self._enqueue(group)
            except Exception as error:
                self._fail([request.id], error)

    def abort(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            self._listeners.pop(request_id, None)
            if group := self.groups.pop(request_id, None):
                self.runner.unload_inputs(group)
                for sequence in group.sequences:
                    self.scheduler.remove(sequence)
                    sequence.is_finished = True

    def step(self) -> None:
        plan: list[ScheduledChunk[S]] = []
        try:
            if group := self.runner.continue_loading_inputs():
                self._enqueue(group)
            plan = self.scheduler.schedule()
            # The results may be those of an earlier step, if the device works while the next one is planned.
            for results in self.runner.execute(plan):
                self._update(results)
            self._progress.note(plan)
            self._deliver(progress_reports(plan))
        except Exception as error:
            self._fail_step(plan, error)
        self._report_failures()
        if self.groups and not plan and not self._is_closing:
            self.runner.wait_if_stalled()

    def release_idle_memory(self) -> None:
        self.runner.release_idle_memory()

    def interrupt(self) -> None:
        """Cuts short the step in progress, because the engine is closing. Any thread may call this."""
        self._is_closing = True
        self.runner.backend.interrupt()

    def close(self) -> None:
        with suppress(Exception):
            self.runner.close()
        for deliver in self._listeners.values():
            with suppress(Exception):
                deliver(GenerationError(ENGINE_CLOSED))
        self._listeners.clear()
        self.groups.clear()

    def _enqueue(self, group: Group[S, Result]) -> None:
        for sequence in group.sequences:
            self.scheduler.add(sequence)

    def _update(self, results: Mapping[S, Result]) -> None:
        self.last_step_failed = False
        self._report_failures()
        updates: list[ChoiceUpdate] = []
        for sequence, result in results.items():
            request_id = sequence.request.id
            if not (group := self.groups.get(request_id)):
                continue
            try:
                updates += group.update(sequence, result, self.scheduler)
            except Exception as error:
                self.runner.failures[request_id] = error
        self._deliver(updates)  # in one burst, so that a listener's thread wakes once
        self._report_failures()
        for request_id in {sequence.request.id for sequence in results} & self.groups.keys():
            if not self.groups[request_id].sequences:
                self.abort([request_id])

    def _deliver(self, updates: Iterable[ChoiceUpdate]) -> None:
        for update in updates:
            try:
                if deliver := self._listeners.get(update.request_id):
                    deliver(update)
            except Exception as error:
                self.runner.failures[update.request_id] = error

    def _fail_step(self, plan: Sequence[ScheduledChunk[S]], error: Exception) -> None:
        """Fails a step's requests. Its blocks were offered for reuse, but never written."""
        cache, was_interrupted = self.scheduler.cache, self._is_closing and bool(plan)
        for chunk in plan if was_interrupted else ():  # what earlier steps computed is sound, and may yet be saved
            cache.withdraw(chunk.sequence, chunk.start)
        sequences = [chunk.sequence for chunk in plan] + self.runner.discard_steps()
        self._fail([sequence.request.id for sequence in sequences] or list(self.groups), error)
        if not was_interrupted:
            cache.forget_contents()

    def _report_failures(self) -> None:
        while self.runner.failures:
            request_id, error = self.runner.failures.popitem()
            self._fail([request_id], error)

    def _fail(self, request_ids: Iterable[str], cause: Exception) -> None:
        if not (self._is_closing or isinstance(cause, TokenmillError)):
            logger.error("generation failed", exc_info=cause)
        self.last_step_failed = True
        error = GenerationError(ENGINE_CLOSED if self._is_closing else str(cause) or repr(cause))
        for request_id in request_ids:
            deliver = self._listeners.get(request_id)
            self.abort([request_id])
            if deliver:
                with suppress(Exception):  # the listener may be what failed
                    deliver(error)
