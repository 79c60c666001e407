"""Runs ranks as processes on this machine."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from tokenmill.backends.opening import usable_gpus
from tokenmill.engine.child import describe_exit, start_child
from tokenmill.errors import ModelLoadError
from tokenmill.options import Options
from tokenmill.resources import usable_cores

_RANK_MODULE = __package__  # what each child runs


class MultiprocExecutor:
    """Implements `Executor` with one child process for each rank."""

    def __init__(self, options: Options) -> None:
        self._count, gpus = options.num_ranks, usable_gpus(options.device)
        if 0 < gpus < self._count:
            raise ModelLoadError(
                f"{self._count} ranks need a GPU each, and there are {gpus}; lower the parallel sizes, "
                "or use `ray_address` or `device` cpu"
            )
        self.device, self.max_threads = "cuda" if gpus else "cpu", usable_cores()
        self.children: list[_Child] = []

    def start(self, report_death: Callable[[str], None]) -> None:
        self.children.extend(_Child(rank, report_death) for rank in range(self._count))

    def call(self, rank: int, method: str, arguments: Sequence[Any]) -> Future[Any]:
        return self.children[rank].call(method, arguments)

    def kill(self) -> None:
        for child in self.children:
            child.process.kill()

    def close(self) -> None:
        for child in self.children:
            child.close()


class _Child:
    """Sends calls to one process, and matches its answers to them in order."""

    def __init__(self, rank: int, report_death: Callable[[str], None]) -> None:
        self.process, self._connection = start_child(_RANK_MODULE)
        self._answers: deque[Future[Any]] = deque()
        self._sending = threading.Lock()
        self._reader = threading.Thread(
            target=self._read, args=(rank, report_death), name=f"tokenmill-rank-{rank}", daemon=True
        )
        self._reader.start()

    def call(self, method: str, arguments: Sequence[Any]) -> Future[Any]:
        answer: Future[Any] = Future()
        with self._sending, suppress(OSError):  # the reader tells of a rank that has gone
            if self._reader.is_alive():
                self._answers.append(answer)
                self._connection.send((method, arguments))
        return answer

    def close(self) -> None:
        self._reader.join()
        self._connection.close()

    def _read(self, rank: int, report_death: Callable[[str], None]) -> None:
        with suppress(EOFError, OSError):
            while True:
                outcome = self._connection.recv()
                self._answers.popleft().set_result(outcome)
        report_death(f"rank {rank} {describe_exit(self.process)}")
