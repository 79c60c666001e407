"""Beam search, by the rules that transformers follows."""

from collections import Counter
from copy import copy
from typing import Self

from tokenmill.backends.backend import Draw, Drawn
from tokenmill.engine.choice import Choice
from tokenmill.engine.outputs import Delta
from tokenmill.engine.scheduler import Scheduler


class Beam(Choice):
    """It draws no token. It learns the likeliest ones, and the search goes on with copies of it."""

    may_draft = False
    keeps_step = True
    score = 0.0
    likeliest: list[tuple[int, float]] | None = None

    @property
    def merit(self) -> float:
        return float(self.score / max(len(self.tokens) - self.prompt_length, 1) ** self._params.length_penalty)

    def draw(self, row: int, position: int) -> Draw:
        if position < self.prompt_length:
            return super().draw(row, position)
        lowered = len(self._ending_ids) + len(self._banned_tokens()) + len(set(self.tokens) if self._penalized else ())
        return Draw(row, None, 0, position, max(2 * self._params.best_of + lowered, self._params.logprobs or 0))

    def accept(self, position: int, drawn: Drawn) -> None:
        if position < self.prompt_length or drawn[0] < 0:
            super().accept(position, drawn)
        else:
            self.likeliest = drawn[3]

    def options(self) -> list[tuple[float, int]]:
        """The score that each of the likeliest tokens would lead to, with its place among them."""
        params, banned = self._params, self._banned_tokens()
        seen = set(self.tokens) if self._penalized else ()
        generated = Counter(self.tokens[self.prompt_length :] if self._penalized else ())

        def penalized(token: int, logprob: float) -> float:
            logprob *= (params.repetition_penalty or 1) if token in seen else 1
            return (
                logprob - params.presence_penalty * (token in generated) - params.frequency_penalty * generated[token]
            )

        return [
            (self.score + penalized(token, logprob), place)
            for place, (token, logprob) in enumerate(self.likeliest or ())
            if token not in banned
        ]

    def extended(self, score: float, place: int) -> Self:
        likeliest, child = self.likeliest or [], copy(self)
        child.score, child.likeliest = score, None
        Choice.accept(child, len(self.tokens), (*likeliest[place], place + 1, likeliest[: self._params.logprobs or 0]))
        return child

    def as_choice(self, index: int) -> list[Delta]:
        self.index = index
        if index:
            self._prompt_logprobs = None
        return self.take_deltas()


class BeamSearch:
    def __init__(self, first: Beam) -> None:
        self.beams = [first]
        self._params = first.request.params
        self._finished: list[Beam] = []

    def advance(self, scheduler: Scheduler[Choice]) -> list[Delta]:
        """After a step. Returns the best answers, once no beam is left."""
        if not all(beam.likeliest for beam in self.beams):
            # Those that wait for the others must not hold the room that the others need.
            for beam in self.beams:
                if beam.likeliest:
                    scheduler.remove(beam)
            return []
        children = self._select()
        self.beams = [child for own in children.values() for child in own]
        scheduler.branch(children)
        best = [] if self.beams else self._finished[: self._params.n]
        return [delta for index, beam in enumerate(best) for delta in beam.as_choice(index)]

    def _select(self) -> dict[Choice, list[Beam]]:
        width = self._params.best_of
        options = [(score, place, beam) for beam in self.beams for score, place in beam.options()]
        options.sort(key=lambda option: -option[0])
        going_on: list[tuple[Beam, Beam]] = []
        for rank, (score, place, parent) in enumerate(options):
            if len(going_on) == width or (rank == width and parent.is_drawing_last):
                break
            child = parent.extended(score, place)
            if child.finish_reason is None:
                going_on.append((parent, child))
            elif rank < width:
                self._finished.append(child)
        self._finished = sorted(self._finished, key=lambda beam: -beam.merit)[:width]
        if going_on and len(self._finished) == width and going_on[0][1].merit <= self._finished[-1].merit:
            going_on = []
        return {parent: [child for own, child in going_on if own is parent] for parent in self.beams}
