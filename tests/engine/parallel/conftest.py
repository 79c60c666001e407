import logging
import pickle
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
import torch

from tokenmill.backends.cpu import _native, backend
from tokenmill.engine.parallel import starting
from tokenmill.engine.parallel.rank import Rank


class Threads:
    """Real ranks and real gloo, without the seconds that each process takes to import PyTorch."""

    device, max_threads = "cpu", 1

    def __init__(self, options):
        logger = logging.getLogger("tokenmill")
        before = logger.handlers, logger.propagate
        self._ranks = [(Rank("127.0.0.1"), ThreadPoolExecutor(1)) for _ in range(options.num_ranks)]
        logger.handlers, logger.propagate = before
        self._is_killed = False

    def start(self, report_death):
        pass

    def call(self, rank, method, arguments):
        shard, thread = self._ranks[rank]
        return (
            Future() if self._is_killed else thread.submit(shard.handle, method, pickle.loads(pickle.dumps(arguments)))
        )

    def kill(self):
        self._is_killed = True

    def close(self):
        for _, thread in self._ranks:
            thread.shutdown()


@pytest.fixture
def threads_as_ranks(monkeypatch):
    monkeypatch.setattr(starting, "MultiprocExecutor", Threads)
    monkeypatch.setattr(backend, "_shared_device", _native.Device)  # ranks cannot take turns
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
