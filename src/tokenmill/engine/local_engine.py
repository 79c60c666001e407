"""The engine that runs in this process, on a thread of its own."""

import logging
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

from tokenmill.backends.backend import Backend, Chunk, Draw
from tokenmill.engine.choice import Choice
from tokenmill.engine.protocol import Deliver, Limits, Request, Stats
from tokenmill.engine.scheduler import Scheduler, Work
from tokenmill.errors import GenerationError
from tokenmill.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_CLOSED = "the engine is closed"
_SPARE_SLOTS = 3  # what one sequence goes through


@dataclass
class _LiveRequest:
    deliver: Deliver
    choices: list[Choice]  # the unfinished ones


class LocalEngine:
    """One thread owns all the state. Other threads reach it through a queue of commands."""

    def __init__(
        self,
        backend: Backend,
        scheduler: Scheduler[Choice],
        tokenizer: Tokenizer,
        limits: Limits,
        spare_blocks: int,
    ) -> None:
        """`spare_blocks` is how many free blocks keep their memory while the engine is idle."""
        self.limits = limits
        self.scheduler = scheduler
        self.backend = backend
        self._tokenizer = tokenizer
        self._tokens_per_block = backend.footprint.block_size / len(backend.footprint.windows)
        self._spare_blocks = spare_blocks
        self._requests: dict[str, _LiveRequest] = {}
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._busy_since: float | None = None
        self._last_step_failed = False
        self._process = os.getpid()
        self._closed = False
        self._closing = threading.RLock()  # nothing is submitted after the last command is read
        self._thread = threading.Thread(target=self._serve, name="tokenmill-engine", daemon=True)
        self._thread.start()

    def submit(self, requests: Sequence[Request], deliver: Deliver) -> None:
        if os.getpid() != self._process:
            raise GenerationError("an engine does not survive a fork; load the model in the child process")
        with self._closing:
            if self._closed:
                raise GenerationError(_CLOSED)
            self._commands.put(partial(self._start, requests, deliver))

    def abort(self, request_ids: Iterable[str]) -> None:
        self._commands.put(partial(self._end, list(request_ids)))

    def stats(self) -> Stats:
        scheduler, pool, busy_since = self.scheduler, self.scheduler.cache.blocks.pool, self._busy_since
        return Stats(
            num_running=len(scheduler.running),
            num_waiting=len(scheduler.waiting),
            num_preemptions=scheduler.num_preemptions,
            kv_tokens=round(pool.capacity * self._tokens_per_block),
            kv_tokens_held=int(pool.num_held * self._tokens_per_block),
            kv_tokens_cached=int(pool.num_cached * self._tokens_per_block),
            step_seconds=0 if busy_since is None else time.monotonic() - busy_since,
            last_step_failed=self._last_step_failed,
        )

    def reset_prefix_cache(self) -> None:
        self._commands.put(self.scheduler.cache.forget_contents)

    def close(self) -> None:
        with self._closing:
            if not self._closed:
                self._closed = True
                self.backend.interrupt()
                self._commands.put(lambda: None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self) -> None:
        try:
            while not (self._closed and self._commands.empty()):
                self._take_turn()
        except Exception as error:  # its state can no longer be trusted, and nobody must be left waiting
            logger.error("the engine stopped: %r", error)
            self._last_step_failed = True
        with self._closing:
            self._closed = True
            del self.backend  # the memory and the threads go now, whoever still refers to the engine
        while not self._commands.empty():
            with suppress(Exception):
                self._commands.get()()
        for live in self._requests.values():
            with suppress(Exception):
                live.deliver(GenerationError(_CLOSED))

    def _take_turn(self) -> None:
        self._busy_since = time.monotonic()
        if not self._commands.empty():
            self._commands.get()()
        elif self._requests:
            self._step()
        else:
            self._give_memory_back()
            self._busy_since = None
            self._commands.get()()

    def _give_memory_back(self) -> None:
        cache = self.scheduler.cache
        slots = cache.states.pool.cool(keep=_SPARE_SLOTS) if cache.states else []
        self.backend.release(cache.blocks.pool.cool(keep=self._spare_blocks), slots)

    def _start(self, requests: Sequence[Request], deliver: Deliver) -> None:
        for request in requests:
            live = self._requests[request.id] = _LiveRequest(deliver, [])
            params = request.params
            seed = secrets.randbits(64) if params.seed is None else params.seed
            try:
                for index in range(params.n):
                    sampler = self.backend.make_sampler(params, seed, index)
                    live.choices.append(Choice(request, index, sampler, self._tokenizer, self.limits.max_model_len))
                    self.scheduler.add(live.choices[-1])
            except Exception as error:
                self._fail([request.id], error)

    def _step(self) -> None:
        plan: list[Work[Choice]] = []
        try:
            plan = self.scheduler.schedule()
            chunks, draws, owners = _describe_step(plan)
            self.backend.forward(chunks)
            results = self.backend.sample(draws)
        except Exception as error:
            self._fail([work.sequence.request.id for work in plan] or list(self._requests), error)
            self.scheduler.cache.forget_contents()  # the step's blocks and states were offered, but never written
            return
        self._last_step_failed = False
        for choice, draw, drawn in zip(owners, draws, results, strict=True):
            if choice.finish_reason is None and (live := self._requests.get(choice.request.id)):
                try:
                    choice.accept(draw.position, drawn)
                    self._report(live, choice)
                except Exception as error:
                    self._fail([choice.request.id], error)

    def _report(self, live: _LiveRequest, choice: Choice) -> None:
        if choice.finish_reason is not None:
            self.scheduler.remove(choice)
            live.choices.remove(choice)
        if delta := choice.take_delta():
            live.deliver(delta)
        if not live.choices:
            del self._requests[choice.request.id]

    def _fail(self, request_ids: Iterable[str], cause: Exception) -> None:
        logger.debug("generation failed", exc_info=cause)
        self._last_step_failed = True
        self._end(request_ids, GenerationError(_CLOSED if self._closed else str(cause) or repr(cause)))

    def _end(self, request_ids: Iterable[str], error: GenerationError | None = None) -> None:
        for request_id in request_ids:
            if live := self._requests.pop(request_id, None):
                for choice in live.choices:
                    self.scheduler.remove(choice)
                if error:
                    with suppress(Exception):  # the listener may be what failed
                        live.deliver(error)


def _describe_step(plan: Iterable[Work[Choice]]) -> tuple[list[Chunk], list[Draw], list[Choice]]:
    """The work for the backend, and the choice that each row of logits belongs to."""
    chunks: list[Chunk] = []
    draws: list[Draw] = []
    owners: list[Choice] = []
    for choice, start, end, states in plan:
        outputs = range(max(start, choice.first_output), end)
        chunks.append(Chunk(choice.tokens[start:end], start, len(outputs), choice.tables, states))
        for position in outputs:
            draws.append(choice.draw(len(draws), position + 1))
            owners.append(choice)
    return chunks, draws, owners
