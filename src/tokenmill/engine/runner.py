"""Defines what the core asks of a runner, which executes the steps of one task: generating or pooling."""

import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Generic, Protocol, TypeVar

from tokenmill.backends.backend import ForwardBackend
from tokenmill.checkpoint.adapter import StoredAdapter
from tokenmill.engine.cache.manager import KVCacheManager
from tokenmill.engine.events import ChoiceUpdate
from tokenmill.engine.job import Job
from tokenmill.engine.protocol import Acceptance
from tokenmill.engine.request import Adapter, Request
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.sequence import RequestSequence
from tokenmill.engine.step_plan import ScheduledChunk

STALLED_POLL_SECONDS = 0.01

S = TypeVar("S", bound=RequestSequence)
Result = TypeVar("Result")  # what a step yields for one sequence
_Taken = TypeVar("_Taken", contravariant=True)


class Group(Protocol[S, _Taken]):
    """Holds the sequences of one request."""

    @property
    def request(self) -> Request: ...

    @property
    def sequences(self) -> Collection[S]:
        """Returns those that are unfinished."""

    def update(self, sequence: S, result: _Taken, scheduler: Scheduler[S], /) -> list[ChoiceUpdate]:
        """Takes a step's result for a sequence, removes it if that ends it, and returns what can be delivered."""


class Runner(ABC, Generic[S, Result]):
    """Executes plans on a backend. The defaults are for a runner that finishes each step before it takes the next."""

    def __init__(self, backend: ForwardBackend, cache: KVCacheManager, spare_blocks: int) -> None:
        """`spare_blocks` is how many free blocks keep their memory while the engine is idle."""
        self.backend = backend
        self.failures: dict[str, Exception] = {}  # by request id, until the core reports them
        self._cache = cache
        self._spare_blocks = spare_blocks

    @property
    def has_steps_in_flight(self) -> bool:
        return False

    @property
    def num_loading(self) -> int:
        """Counts the requests whose inputs are still being loaded."""
        return 0

    @property
    def acceptance(self) -> Acceptance | None:
        return None

    @abstractmethod
    def make_group(self, request: Request, job: Job[S]) -> Group[S, Result]: ...

    @abstractmethod
    def load_adapter(self, stored: StoredAdapter) -> Adapter: ...

    @abstractmethod
    def execute(self, plan: Sequence[ScheduledChunk[S]]) -> Iterator[Mapping[S, Result]]:
        """Runs or queues the plan's step, and yields the results of each step that has finished."""

    def load_inputs(self, group: Group[S, Result]) -> bool:
        """Returns whether the request can be scheduled now. If not, `continue_loading_inputs` returns it later."""
        return True

    def continue_loading_inputs(self) -> Group[S, Result] | None:
        return None

    def unload_inputs(self, group: Group[S, Result]) -> None:
        """Frees what `load_inputs` took for a request that has ended."""

    def wait_if_stalled(self) -> None:
        """Pauses after an empty plan, when all that is left waits for another model's memory."""
        time.sleep(STALLED_POLL_SECONDS)

    def discard_steps(self) -> list[S]:
        """Drops the steps in flight after a fault, and returns their sequences."""
        return []

    def reset_prefix_cache(self, owner: bytes, keeps_memory: bool) -> None:
        """Forgets what earlier requests have left, if they leave anything."""

    def release_idle_memory(self) -> None:
        self.backend.release(*self._cache.evict_idle(self._spare_blocks))
        self._cache.renew_budget(None, 0)
        self._release_surplus()

    def close(self) -> None:
        """Frees the memory and the threads now, even if something still refers to the engine."""
        backend = self.backend
        self._cache.close()
        del self.backend
        backend.close()

    def _release_surplus(self) -> None:
        if any(surplus := self._cache.evict_over_budget()):
            self.backend.release(*surplus)
