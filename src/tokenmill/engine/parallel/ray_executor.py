"""Runs ranks as actors on a Ray cluster. Ray ends them with the process that made them."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tokenmill.engine.parallel.ray_cluster import plan_worker_resources
from tokenmill.errors import ModelLoadError
from tokenmill.options import Options

_PLACING_SECONDS = 60
_WATCH_SECONDS = 0.5


class _RankActor:
    def __init__(self) -> None:
        from tokenmill.engine.parallel.rank import Rank

        self._rank = Rank(ray.util.get_node_ip_address())

    def handle(self, method: str, arguments: Sequence[Any]) -> object:
        return self._rank.handle(method, arguments)


class RayExecutor:
    """Implements `Executor` with one actor for each rank, in one placement group."""

    def __init__(self, options: Options) -> None:
        self._count, self._resources = options.num_ranks, plan_worker_resources(options, options.num_ranks)
        self.device = self._resources.device
        self.max_threads = self._resources.cpus
        self.actors: list[Any] = []
        self._group: Any = None
        self._is_killed = threading.Event()

    def start(self, report_death: Callable[[str], None]) -> None:
        """Packs GPU ranks onto few nodes, where they talk fastest, and spreads CPU ranks for the memory bandwidth."""
        self._report_death, needs = report_death, self._resources.resources()
        strategy = "PACK" if self.device == "cuda" else "SPREAD"
        self._group = ray.util.placement_group([dict(needs) for _ in range(self._count)], strategy)
        if not self._group.wait(_PLACING_SECONDS):
            raise ModelLoadError(
                f"the Ray cluster has no room for {self._count} ranks with {needs['CPU']} CPU and {needs['GPU']} GPU "
                "each; stop what holds them, or lower `threads`"
            )
        actor_type = ray.remote(num_cpus=needs["CPU"], num_gpus=needs["GPU"])(_RankActor)
        for rank in range(self._count):
            place = PlacementGroupSchedulingStrategy(self._group, rank)
            self.actors.append(actor_type.options(scheduling_strategy=place).remote())
        threading.Thread(target=self._watch, name="tokenmill-ranks", daemon=True).start()

    def call(self, rank: int, method: str, arguments: Sequence[Any]) -> Future[Any]:
        answer: Future[Any] = Future()

        def pass_on(done: Future[Any]) -> None:
            if error := done.exception():
                self._report_death(f"rank {rank} was lost ({_cause(error)}); check its node's memory and Ray's logs")
            else:
                answer.set_result(done.result())

        if not self._is_killed.is_set():
            self.actors[rank].handle.remote(method, arguments).future().add_done_callback(pass_on)
        return answer

    def kill(self) -> None:
        """Only sets a flag, since this may run on a thread of Ray's, where a call to Ray would never return."""
        self._is_killed.set()

    def close(self) -> None:
        if self._group and ray.is_initialized():
            with suppress(RayError):
                ray.util.remove_placement_group(self._group)  # with its actors

    def _watch(self) -> None:
        """Calls each actor regularly, since Ray reports an actor's death only through a call to it."""
        calls: dict[int, Future[Any]] = {}
        while not self._is_killed.wait(_WATCH_SECONDS) and ray.is_initialized():
            for rank in range(self._count):
                if rank not in calls or calls[rank].done():
                    calls[rank] = self.call(rank, "machine", ())
        self.close()


def _cause(error: BaseException) -> str:
    return str(error).strip().splitlines()[-1][:300]
