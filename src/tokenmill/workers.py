"""Runs requests' work off the event loop, so that large work never keeps small work waiting.

Every job starts on one of a few pooled threads, since what it will cost is not known. A job that turns out to be long
keeps its thread, and the pool gets a new one. Long jobs then run in turns, because each thread that competes for the
GIL delays the event loop and the engine. All the threads are daemons, so none keeps the process from exiting.
"""

import contextvars
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from tokenmill.resources import lower_priority

T = TypeVar("T")

POOL_SIZE = 4
_SLICE_SECONDS = 0.025  # of processor time; a job that has used one slice is long
_MAX_TURN_SECONDS = 0.2  # a job that keeps its turn for longer is in a native call or blocked, so the next one starts
_ITEMS_PER_CHECKPOINT = 2**12
_NICENESS_AFTER_SECONDS = {0.1: 10, 10: 19}


class RequestCancelled(BaseException):
    """Ends work whose client has left. Like asyncio's CancelledError, it passes through `except Exception`."""


class _Job:
    def __init__(self, work: Callable[[], Any]) -> None:
        self.work = work
        self.context = contextvars.copy_context()
        self.future: Future[Any] = Future()
        self.is_cancelled = False
        self.is_in_pool = True
        self.slice_end = 0.0
        self.turn_over = threading.Event()


class _Pool:
    """Holds the queue of new jobs, and the line in which long jobs wait for their turns."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._unstarted = threading.Semaphore(POOL_SIZE)
        self._line = threading.Lock()
        self._turn_over = threading.Event()
        self._turn_over.set()

    def submit(self, job: _Job) -> None:
        if self._unstarted.acquire(blocking=False):
            self._start_thread()
        self._jobs.put(job)

    def step_aside(self, job: _Job) -> None:
        if job.is_in_pool:
            self._start_thread()
            job.is_in_pool = False
        job.turn_over.set()
        job.slice_end = 0

    def wait_for_turn(self, job: _Job) -> None:
        self.step_aside(job)
        with self._line:
            if not job.is_cancelled:
                self._turn_over.wait(_MAX_TURN_SECONDS)
                self._turn_over = job.turn_over = threading.Event()
        job.slice_end = time.thread_time() + _SLICE_SECONDS

    def _start_thread(self) -> None:
        threading.Thread(target=self._serve, name="tokenmill-worker", daemon=True).start()

    def _serve(self) -> None:
        while self._run(self._jobs.get()):
            pass

    def _run(self, job: _Job) -> bool:
        """Runs a job unless it was cancelled in the queue, and returns whether this thread is still the pool's."""
        if job.future.set_running_or_notify_cancel():
            job.slice_end = time.thread_time() + _SLICE_SECONDS
            job.context.run(_job.set, job)
            job.context.run(_resolve, job.future, job.work)
            job.turn_over.set()
        del job.work, job.context, job.future  # an error's traceback leads back here, and would keep the request alive
        return job.is_in_pool


_POOL = _Pool()
_job: contextvars.ContextVar[_Job | None] = contextvars.ContextVar("job", default=None)
os.register_at_fork(after_in_child=_POOL.__init__)  # type: ignore[misc]  # a child has none of the threads


async def run_in_worker(function: Callable[..., T], *arguments: object) -> T:
    """Runs a request's work on a worker thread. If the caller is cancelled, the work stops at its next checkpoint."""
    import asyncio  # slow to import, and `import tokenmill` would pay for it

    job = _Job(partial(function, *arguments))
    result: asyncio.Future[T] = asyncio.wrap_future(job.future)
    _POOL.submit(job)
    try:
        return await result
    finally:
        job.is_cancelled = True
        del result  # it holds any error, whose traceback holds this frame


def checkpoint() -> None:
    """Lets other jobs run if this thread's job is long, and raises if it was cancelled."""
    if job := _job.get():
        if not job.is_cancelled and time.thread_time() > job.slice_end:
            _POOL.wait_for_turn(job)
        if job.is_cancelled:
            raise RequestCancelled


def paced(items: Iterable[T]) -> Iterator[T]:
    """Yields the items of a long loop whose steps are cheap, with a checkpoint now and then."""
    remaining = iter(items)
    while batch := list(islice(remaining, _ITEMS_PER_CHECKPOINT)):
        checkpoint()
        yield from batch


def step_aside() -> None:
    """Marks this thread's job as long and ends its turn, before a wait. Its next checkpoint waits for a new turn."""
    if job := _job.get():
        _POOL.step_aside(job)


def call_native(function: Callable[[], T]) -> T:
    """Makes a call that releases the GIL and cannot be interrupted, and lowers its priority if it runs long."""
    if not _job.get():
        return function()
    checkpoint()
    future: Future[T] = Future()
    # It gets a thread of its own, since a thread's priority cannot be raised again.
    thread = threading.Thread(target=_resolve, args=(future, function), name="tokenmill-native", daemon=True)
    thread.start()
    if wait([future], _SLICE_SECONDS).not_done:
        step_aside()
        for seconds, niceness in _NICENESS_AFTER_SECONDS.items():
            if wait([future], seconds).not_done and thread.native_id:
                lower_priority(thread.native_id, niceness)
    result = future.result()
    checkpoint()
    return result


def _resolve(future: Future[T], function: Callable[[], T]) -> None:
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)
        del future  # the error's traceback holds this frame


@contextmanager
def with_value(variable: contextvars.ContextVar[T], value: T) -> Iterator[None]:
    """Sets a context variable for a block, and so for the work that the block hands to threads."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
