"""Runs steps for the requests in progress. It belongs to the engine's thread."""

import logging
import secrets
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from tokenmill.backends.backend import Backend, Chunk, Draw, Drawn, Sampling
from tokenmill.engine.beams import Beam, BeamSearch
from tokenmill.engine.choice import Choice
from tokenmill.engine.protocol import Deliver, Request
from tokenmill.engine.scheduler import Scheduler, Work
from tokenmill.engine.speculation.speculator import Speculator
from tokenmill.errors import GenerationError
from tokenmill.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenmill.engine.images.encoding import ImageEncoding
    from tokenmill.engine.images.layout import Layout

logger = logging.getLogger(__name__)


@dataclass
class _LiveRequest:
    deliver: Deliver
    choices: list[Choice]  # the unfinished ones
    search: BeamSearch | None = None


class _Row(NamedTuple):
    """Of logits, which follow the token at `position`."""

    number: int
    choice: Choice
    position: int
    token: int


class _Drawing(NamedTuple):
    """What the backend was asked for, until it is read."""

    draws: list[tuple[Choice, Draw]]
    results: Iterable[Drawn]


class Runner:
    def __init__(
        self,
        backend: Backend,
        scheduler: Scheduler[Choice],
        tokenizer: Tokenizer,
        max_model_len: int,
        speculator: Speculator | None,
        images: "ImageEncoding | None" = None,
    ) -> None:
        self.backend, self.scheduler, self.speculator, self.images = backend, scheduler, speculator, images
        self.requests: dict[str, _LiveRequest] = {}
        self.last_step_failed = False
        self.reason_for_faults: str | None = None  # told in place of their own
        self._tokenizer = tokenizer
        self._max_model_len = max_model_len
        self._in_flight: deque[_Drawing] = deque()
        self._unreported: dict[Choice, Exception | None] = {}  # those that took a draw, or failed to

    @property
    def has_work(self) -> bool:
        return bool(self.requests) or bool(self._in_flight)

    def start(self, requests: Sequence[Request], deliver: Deliver) -> None:
        for request in requests:
            live = self.requests[request.id] = _LiveRequest(deliver, [])
            params = request.params
            seed = secrets.randbits(64) if params.seed is None else params.seed
            try:
                kind, count = (Beam, 1) if params.best_of > 1 else (Choice, params.n)
                for index in range(count):
                    sampler = self.backend.make_sampler(Sampling.of(params, seed, index))
                    choice = kind(request, index, seed, sampler, self._tokenizer, self._max_model_len)
                    live.choices.append(choice)
                    live.search = BeamSearch(choice) if isinstance(choice, Beam) else None
                if not (self.images and request.tiles):
                    self._queue(live, None)
                elif pictures := self.images.add(request):
                    self._queue(live, pictures)
            except Exception as error:
                self._fail([request.id], error)

    def end(self, request_ids: Iterable[str], error: GenerationError | None = None) -> None:
        for request_id in request_ids:
            if live := self.requests.pop(request_id, None):
                for choice in live.choices:
                    self.scheduler.remove(choice)
                if error:
                    with suppress(Exception):  # the listener may be what failed
                        live.deliver(error)

    def step(self) -> None:
        """A device that runs ahead, or a pipeline, has later steps to work on while this one's tokens are read."""
        if self.images:
            self._encode(self.images)
        plan: list[Work[Choice]] = []
        try:
            with self.speculator.appending() if self.speculator else self._standing_in():
                plan = self.scheduler.schedule()
                chunks, rows = _describe_step(plan)
            if chunks:
                self.backend.copy_blocks(self.scheduler.cache.blocks.take_copies())
                self.backend.forward(chunks)
            if self.backend.runs_ahead or not chunks:
                self._accept()
                self._report()
            if chunks and self.speculator:
                self._speculate(self.speculator, plan, rows)
            elif chunks:
                self._draw(rows)
            while self._must_wait():
                self._accept()
                self._report()
        except Exception as error:
            drawing = (choice for draws, _ in self._in_flight for choice, _ in draws)
            involved = [*(work.sequence for work in plan), *drawing, *self._unreported]
            self._in_flight, self._unreported = deque(), {}
            self._fail([choice.request.id for choice in involved] or list(self.requests), error)
            self.scheduler.cache.forget_contents()  # the step's blocks and states were offered, but never written

    def rest(self, spare_blocks: int) -> None:
        self.backend.release(*self.scheduler.cache.cool(spare_blocks))
        if self.speculator:
            self.speculator.rest()
        if self.images:
            self.images.rest()

    def forget_contents(self) -> None:
        self.scheduler.cache.forget_contents()
        if self.images:
            self.images.forget_contents()

    def close(self) -> None:
        """The memory and the threads go now, whoever still refers to the engine."""
        backend, speculator, self.speculator = self.backend, self.speculator, None
        self._in_flight.clear()
        del self.backend
        if speculator:
            speculator.proposer.close()
        if self.images:
            self.images.close()
        backend.close()

    def _queue(self, live: _LiveRequest, pictures: "Layout | None") -> None:
        for choice in live.choices:
            if pictures:
                choice.see(pictures)
            self.scheduler.add(choice)

    def _encode(self, images: "ImageEncoding") -> None:
        try:
            if done := images.advance(self.requests):
                self._queue(self.requests[done[0].id], done[1])
        except Exception as error:
            self._fail([images.current_id] if images.current_id else list(self.requests), error)

    def _must_wait(self) -> bool:
        """For the oldest step in flight. Beams have no stand-ins, and branch only once all have been read."""
        if any(isinstance(choice, Beam) for draws, _ in self._in_flight for choice, _ in draws):
            return True
        return len(self._in_flight) >= self.scheduler.steps_in_flight + self.backend.runs_ahead

    @contextmanager
    def _standing_in(self) -> Iterator[None]:
        """Gives each choice a stand-in for the token that it is drawing, which the device will fill in."""
        waiting: list[Choice] = []
        draws = self._in_flight[0].draws if self._in_flight and self.backend.runs_ahead else []
        for index, (choice, draw) in enumerate(draws):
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

    def _speculate(self, speculator: Speculator, plan: Sequence[Work[Choice]], rows: Sequence[_Row]) -> None:
        """A drafted token's row is drawn from only once the choice has come to that very token by itself."""
        lengths = {work.sequence: len(work.sequence.tokens) for work in plan}
        drafted: dict[Choice, list[_Row]] = {}
        for row in rows:
            if row.position >= lengths[row.choice]:
                drafted.setdefault(row.choice, []).append(row)
        accepted = dict.fromkeys(drafted, 0)
        due, depth = [row for row in rows if row.position < lengths[row.choice]], 0
        while due or not depth:
            self._draw(due)
            self._accept()
            following = (own[depth] for choice, own in drafted.items() if accepted[choice] == depth < len(own))
            due = [row for row in following if row.choice.tokens[row.position : row.position + 1] == [row.token]]
            depth += 1
            accepted |= {row.choice: depth for row in due}
        for choice, count in accepted.items():
            self.scheduler.cache.roll_back(choice, lengths[choice] + count)
            speculator.record(choice, len(drafted[choice]), count)
        self._report()
        speculator.draft(plan, lengths)

    def _draw(self, rows: Iterable[_Row]) -> None:
        # Since the step was planned, a choice may have ended, or had the token after this one forced on it.
        draws = [
            (choice, choice.draw(number, position + 1))
            for number, choice, position, _ in rows
            if position >= choice.first_output and self._is_live(choice)
        ]
        for choice, draw in draws:
            if (process := choice.request.logits_processor) and draw.sampler:
                try:
                    self.backend.edit_logits(draw.row, partial(process, choice.tokens[choice.prompt_length :]))
                except Exception as error:
                    self._unreported[choice] = error
        self._in_flight.append(_Drawing(draws, self.backend.sample([draw for _, draw in draws])))

    def _accept(self) -> None:
        if not self._in_flight:
            return
        results = list(zip(*self._in_flight[0], strict=True))
        self._in_flight.popleft()
        self.last_step_failed = False
        for (choice, draw), drawn in results:
            # One that was preempted with a token on its way may have drawn it again.
            if self._is_live(choice) and draw.position > choice.first_output:
                self._unreported[choice] = None
                if drawn[0] < 0:  # its NaNs may have spread to blocks that others would reuse
                    self.scheduler.cache.forget_contents()
                try:
                    choice.accept(draw.position, drawn)
                except Exception as error:
                    self._unreported[choice] = error

    def _is_live(self, choice: Choice) -> bool:
        return choice.finish_reason is None and choice.request.id in self.requests and not self._unreported.get(choice)

    def _report(self) -> None:
        unreported, self._unreported = self._unreported, {}
        for choice, fault in unreported.items():
            live = self.requests.get(choice.request.id)
            try:
                if fault:
                    raise fault
                if live and choice in live.choices:
                    self._deliver(live, choice)
            except Exception as error:
                self._fail([choice.request.id], error)

    def _deliver(self, live: _LiveRequest, choice: Choice) -> None:
        if live.search:
            deltas = live.search.advance(self.scheduler)
            live.choices = list(live.search.beams)
        else:
            if choice.finish_reason is not None:
                self.scheduler.remove(choice)
                live.choices.remove(choice)
            deltas = choice.take_deltas()
        for delta in deltas:
            live.deliver(delta)
        if not live.choices:
            del self.requests[choice.request.id]

    def _fail(self, request_ids: Iterable[str], cause: Exception) -> None:
        logger.debug("generation failed", exc_info=cause)
        self.last_step_failed = True
        self.end(request_ids, GenerationError(self.reason_for_faults or str(cause) or repr(cause)))


def _describe_step(plan: Iterable[Work[Choice]]) -> tuple[list[Chunk], list[_Row]]:
    chunks: list[Chunk] = []
    rows: list[_Row] = []
    for choice, start, end, states in plan:
        outputs, adapter = range(max(start, choice.first_output), end), choice.request.adapter
        tokens = choice.tokens[start:end]
        chunk = Chunk(tokens, start, len(outputs), choice.tables, states, adapter and adapter.weights)
        chunks += choice.pictures.chunks(chunk) if choice.pictures else [chunk]
        for position in outputs:
            rows.append(_Row(len(rows), choice, position, choice.tokens[position]))
    return chunks, rows
