"""A backend without weights, and a look at an engine's insides."""

import threading
import time

from tokenmill.backends.backend import Footprint

BLOCK_BYTES = 1024


class ScriptedBackend:
    """Choice i emits script i, and then repeats its last token."""

    runs_ahead = False

    def __init__(self, scripts):
        self.footprint = Footprint(2**30, 0, 0, 1, 1, BLOCK_BYTES, 16)
        self.steps = []
        self.released = []
        self.before_step = lambda number: None
        self.interrupted = threading.Event()
        self._scripts = scripts

    def describe(self):
        return "scripted"

    def load(self, num_blocks, num_slots, max_model_len, max_step_tokens):
        pass

    def copy_blocks(self, pairs):
        assert not pairs

    def forward(self, chunks):
        self.steps.append([len(chunk.tokens) for chunk in chunks])
        self.before_step(len(self.steps))

    def make_sampler(self, sampling):
        return self._scripts[sampling.choice % len(self._scripts)]

    def sample(self, draws):
        tokens = [
            d.sampler[min(d.position - d.prompt_length, len(d.sampler) - 1)] if d.sampler else d.token for d in draws
        ]
        return [(token, 0.0, 1, []) for token in tokens]

    def release(self, blocks, slots):
        self.released += blocks

    def interrupt(self):
        self.interrupted.set()

    def close(self):
        pass


class Gate:
    """Holds a scripted backend in step `number` until it is opened."""

    def __init__(self, backend, number):
        self.reached, self.opened = threading.Event(), threading.Event()
        self._number = len(backend.steps) + number
        backend.before_step = self._hold

    def _hold(self, number):
        if number == self._number:
            self.reached.set()
            assert self.opened.wait(60)


def wait_until(condition):
    deadline = time.monotonic() + 180  # against hangs only: Ray takes over a minute to start on busy cores
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def scheduler_of(llm):
    return llm._model.engine.core.scheduler


def assert_settles(llm):
    """The engine comes to rest with every block and slot free or cached."""
    scheduler, engine = scheduler_of(llm), llm._model.engine
    pools = [part.pool for part in (scheduler.cache.blocks, scheduler.cache.states) if part]
    wait_until(lambda: engine._thread._commands.empty() and not engine.core.groups)
    # A request that ends leaves the runner before its choices leave the scheduler.
    wait_until(
        lambda: not (scheduler.admission.running or scheduler.admission.queue or any(pool.num_held for pool in pools))
    )
    assert all(pool.num_free + pool.num_cached == pool.capacity for pool in pools)
