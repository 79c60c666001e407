"""The engine that runs in this process, on a thread of its own."""

import logging
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

from tokenmill.backends.backend import Backend, Chunk, Draw, Drawn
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
        self._drawing: list[tuple[Choice, Draw]] = []  # what the backend was last asked for, until it is read
        self._drawn: Iterable[Drawn] | None = None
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
            self._drawn = None
            with suppress(Exception):
                self.backend.close()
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
        elif self._requests or self._drawn is not None:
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
        """Where the device runs ahead, it has the next forward pass to work on while the last one's tokens are read."""
        plan: list[Work[Choice]] = []
        try:
            with self._standing_in():
                plan = self.scheduler.schedule()
                chunks, rows = _describe_step(plan)
            if chunks:
                self.backend.forward(chunks)
            self._accept()
            if chunks:
                self._draw(rows)
            if not self.backend.runs_ahead:
                self._accept()
        except Exception as error:
            involved = [work.sequence for work in plan] + [choice for choice, _ in self._drawing]
            self._drawing, self._drawn = [], None
            self._fail([choice.request.id for choice in involved] or list(self._requests), error)
            self.scheduler.cache.forget_contents()  # the step's blocks and states were offered, but never written

    @contextmanager
    def _standing_in(self) -> Iterator[None]:
        """Gives each choice a stand-in for the token that it is drawing, which the device will fill in."""
        waiting: list[Choice] = []
        for index, (choice, draw) in enumerate(self._drawing):
            if draw.position == len(choice.tokens) and self._is_live(choice):
                if choice.is_drawing_last:
                    self.scheduler.remove(choice)
                else:
                    choice.tokens.append(~index)
                    waiting.append(choice)
        try:
            yield
        finally:
            for choice in waiting:
                choice.tokens.pop()

    def _draw(self, rows: Sequence[tuple[Choice, int]]) -> None:
        # Since a step was planned ahead, a choice may have ended, or had the token after this one forced on it.
        self._drawing = [
            (choice, choice.draw(row, position + 1))
            for row, (choice, position) in enumerate(rows)
            if position >= choice.first_output and self._is_live(choice)
        ]
        self._drawn = self.backend.sample([draw for _, draw in self._drawing])

    def _accept(self) -> None:
        if self._drawn is None:
            return
        results = list(zip(self._drawing, self._drawn, strict=True))
        self._drawing, self._drawn, self._last_step_failed = [], None, False
        for (choice, draw), drawn in results:
            if self._is_live(choice):
                try:
                    choice.accept(draw.position, drawn)
                    self._report(self._requests[choice.request.id], choice)
                except Exception as error:
                    self._fail([choice.request.id], error)

    def _is_live(self, choice: Choice) -> bool:
        return choice.finish_reason is None and choice.request.id in self._requests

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


def _describe_step(plan: Iterable[Work[Choice]]) -> tuple[list[Chunk], list[tuple[Choice, int]]]:
    """The work for the backend, and the choice and position that each row of logits belongs to."""
    chunks: list[Chunk] = []
    rows: list[tuple[Choice, int]] = []
    for choice, start, end, states in plan:
        outputs = range(max(start, choice.first_output), end)
        chunks.append(Chunk(choice.tokens[start:end], start, len(outputs), choice.tables, states))
        rows += [(choice, position) for position in outputs]
    return chunks, rows
