"""The engine in the ingress and its router, on replicas that only record their jobs."""

import asyncio
from collections import defaultdict
from types import SimpleNamespace

import pytest

from tokenmill import SamplingParams
from tokenmill.cluster.engine import ReplicatedEngine
from tokenmill.cluster.router import PrefixRouter
from tokenmill.engine.protocol import Limits, Stats
from tokenmill.engine.request import Request

NAMES = "abc"


class Handle:
    """Routes each job with the real router, and answers with the ids of its requests."""

    def __init__(self):
        self.jobs = defaultdict(list)
        self.generate = SimpleNamespace(remote=self._generate)
        self._router = SimpleNamespace(replica_queue_len_cache={})
        PrefixRouter.initialize_state(self._router)

    def options(self, **_):
        return self

    def broadcast(self, method, *_):
        async def results_async(**_):
            return [{"limits": Limits(9, 9, 9), "report": Stats(0, 0, 0, 1, 0, 0, 0, False)}[method]] * len(NAMES)

        return SimpleNamespace(results_async=results_async)

    async def _generate(self, job):
        replicas = [SimpleNamespace(replica_id=name) for name in NAMES]
        pending = SimpleNamespace(args=[job], routing_context=SimpleNamespace())
        [chosen], _ = await PrefixRouter.choose_replicas(self._router, replicas, pending)
        self.jobs[chosen.replica_id].append(job)
        yield [request.id for request in job.requests]


@pytest.mark.parametrize(("count", "sizes"), [(1, [1]), (2, [1, 1]), (100, [32, 34, 34])])
def test_each_replica_gets_at_most_one_job_of_a_submission(count, sizes):
    async def submit():
        engine, delivered = ReplicatedEngine(handle), asyncio.Queue()
        await engine.start()
        engine.submit(requests, delivered.put_nowait)
        return {await delivered.get() for _ in requests}

    handle = Handle()
    requests = [Request(str(number), [7] * 32, SamplingParams(), frozenset(), True) for number in range(count)]
    assert asyncio.run(asyncio.wait_for(submit(), 60)) == {request.id for request in requests}
    assert sorted(len(job.requests) for [job] in handle.jobs.values()) == sizes
