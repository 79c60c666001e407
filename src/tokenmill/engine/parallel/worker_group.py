"""Calls the ranks of one model. None can go on without the others, so they all end when one fails."""

import logging
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import Any, NamedTuple, Protocol

from tokenmill.errors import GenerationError
from tokenmill.options import Options
from tokenmill.tracebacks import RemoteError

logger = logging.getLogger(__name__)


class RankConfig(NamedTuple):
    """Tells a rank which model to load, and where it stands among the others."""

    model: str
    folder: str  # where relative paths start
    options: Options
    has_vision: bool
    rank: int  # the ranks of one pipeline stage are consecutive
    local_rank: int
    workers_per_node: int  # the ranks on its machine, with itself
    max_threads: int  # unless `options.threads` is set


class Executor(Protocol):
    """Starts and reaches the processes that each hold a `Rank`."""

    device: str
    max_threads: int  # for each rank

    def start(self, report_death: Callable[[str], None]) -> None: ...

    def call(self, rank: int, method: str, arguments: Sequence[Any]) -> Future[Any]:
        """Queues a call, from any thread. The arguments are copied at once. A rank that has died may never answer."""

    def kill(self) -> None:
        """Ends the processes. Any thread may call this."""

    def close(self) -> None:
        """Frees what is left after `kill`."""


class WorkerGroup:
    """Sends calls to ranks by name. `ask` waits for the answer, and `tell` does not."""

    def __init__(self, executor: Executor) -> None:
        self.is_loaded = False  # until then, a failure is for the loader to report
        self.has_failed = threading.Event()
        self._executor = executor
        self._end_reason: Future[str] = Future()
        self._lock = threading.Lock()

    def ask(self, rank: int, method: str, *arguments: object) -> Any:
        return self.ask_later(rank, method, *arguments)()

    def ask_all(self, ranks: Iterable[int], method: str, *arguments: object) -> list[Any]:
        return self._gather([self._executor.call(rank, method, arguments) for rank in ranks])

    def ask_each(self, method: str, arguments: Mapping[int, Sequence[object]]) -> list[Any]:
        return self._gather([self._executor.call(rank, method, values) for rank, values in arguments.items()])

    def ask_later(self, rank: int, method: str, *arguments: object) -> Callable[[], Any]:
        """Sends a call, and returns a function that waits for its answer."""
        answer = self._executor.call(rank, method, arguments)
        return lambda: self._gather([answer])[0]

    def tell(self, ranks: Iterable[int], method: str, *arguments: object) -> None:
        """Sends a call without waiting. If it fails, all ranks end, since others may be stuck in a collective."""
        for rank in ranks:
            self._executor.call(rank, method, arguments).add_done_callback(partial(self._check, rank))

    def _gather(self, answers: Sequence[Future[Any]]) -> list[Any]:
        """Waits for the answers. The first error is raised at once, since other ranks may be waiting for that one."""
        pending = set(answers)
        while pending:
            done, _ = wait([*pending, self._end_reason], return_when=FIRST_COMPLETED)
            if self._end_reason.done():
                raise GenerationError(self._end_reason.result())
            pending -= done
            for answer in done:
                if isinstance(error := answer.result(), Exception):
                    _log_if_unexpected(error)
                    raise error
        return [answer.result() for answer in answers]

    def fail(self, reason: str) -> None:
        if self.end(reason):
            self.has_failed.set()
            if self.is_loaded:
                logger.error("%s", reason)

    def end(self, reason: str = "the ranks were stopped") -> bool:
        """Stops the ranks, and returns whether they had been running."""
        with self._lock:
            if self._end_reason.done():
                return False
            self._end_reason.set_result(reason)
        self._executor.kill()
        return True

    def close(self) -> None:
        self.end()
        self._executor.close()

    def _check(self, rank: int, answer: Future[Any]) -> None:
        if isinstance(error := answer.result(), Exception):
            if not self._end_reason.done():  # after that, the others fail only because they lost a peer
                _log_if_unexpected(error)
            self.fail(f"rank {rank} failed: {error}")


def _log_if_unexpected(error: Exception) -> None:
    if isinstance(error, RemoteError):
        logger.error("a rank failed unexpectedly", exc_info=error)
