"""Drafts from a smaller model, which draws with the same noise, and so tends to draw the same tokens."""

import math
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tokenmill.backends.backend import Backend, Chunk, Draw, Sampling
from tokenmill.engine import sequence
from tokenmill.engine.choice import Choice
from tokenmill.engine.scheduler import Work
from tokenmill.engine.sequence_cache import SequenceCache
from tokenmill.engine.speculation.proposer import Drafts, Proposer
from tokenmill.engine.speculation.step_costs import StepCosts, Timing


class DraftLimits(NamedTuple):
    vocab_size: int  # the smaller of the two models', which may be padded differently
    mask_bytes: int  # for the drafting model's own
    context: int
    step_tokens: int


class Shadow(sequence.Sequence):
    """A choice as the drafting model sees it: its tokens from `offset` on, and then the draft so far."""

    def __init__(self, choice: Choice, sampler: object, offset: int, salt: bytes) -> None:
        super().__init__(choice.tokens[offset : choice.prompt_length], salt=salt)
        self.choice, self.sampler, self.offset = choice, sampler, offset
        self.most_cached = sys.maxsize

    @property
    def first_output(self) -> int:
        return min(super().first_output, self.most_cached)

    @property
    def is_level(self) -> bool:
        """Whether it has all the choice's tokens."""
        return self.offset + self.num_firm == len(self.choice.tokens)

    @property
    def draft(self) -> list[int]:
        return self.tokens[self.num_firm :]


class DraftModelProposer(Proposer):
    """It has a cache of its own, and catches up with a choice only when asked to draft for it."""

    def __init__(self, backend: Backend, cache: SequenceCache, limits: DraftLimits) -> None:
        self._backend, self._cache, self._limits = backend, cache, limits
        self._shadows: dict[Choice, Shadow] = {}

    def propose(self, step: Sequence[Work[Choice]], lengths: Mapping[Choice, int]) -> Drafts:
        self._drop(choice for choice in self._shadows if not choice.tables)
        shadows = self._prepare(step, lengths)
        drafting = shadows
        while drafting:
            drafting = self._extend(drafting, lengths)
        return {shadow.choice: shadow.draft for shadow in shadows}

    def backlog(self, choice: Choice) -> int:
        shadow = self._shadows.get(choice)
        return max(len(choice.tokens) - 2 - (shadow.offset + shadow.num_computed if shadow else 0), 0)

    def rest(self) -> None:
        self._drop(self._shadows)
        self._backend.release(*self._cache.cool(spare_blocks=0))

    def close(self) -> None:
        self._backend.close()

    def _prepare(self, step: Sequence[Work[Choice]], lengths: Mapping[Choice, int]) -> list[Shadow]:
        """The shadows for the first pass, with the least to compute first."""
        shadows = [self._shadows.get(choice) or self._add(choice, 0, choice.request.cache_salt) for choice in lengths]
        ready = [shadow for shadow in shadows if self._follow(shadow, len(shadow.choice.tokens))]
        return sorted(ready, key=lambda shadow: len(shadow.tokens) - shadow.num_computed)

    def _add(self, choice: Choice, offset: int, salt: bytes) -> Shadow:
        params = choice.request.params
        bias = {token: own for token, own in (params.logit_bias or {}).items() if token < self._limits.vocab_size}
        sampler = self._backend.make_sampler(Sampling.of(replace(params, logit_bias=bias), choice.seed, choice.index))
        self._shadows[choice] = Shadow(choice, sampler, offset, salt)
        return self._shadows[choice]

    def _drop(self, choices: Iterable[Choice]) -> None:
        for choice in list(choices):
            self._cache.release(self._shadows.pop(choice))

    def _follow(self, shadow: Shadow, end: int) -> bool:
        """Put the choice's tokens up to `end` in place of the last draft, and say whether the model can go on."""
        news = shadow.choice.tokens[shadow.offset + shadow.num_firm : end]
        kept = shadow.num_firm + self._reusable(shadow.draft, news[:-1])
        shadow.tokens[shadow.num_firm :], shadow.num_tentative = news, 0
        self._cache.roll_back(shadow, kept)
        self._cache.settle(shadow)
        if len(shadow.tokens) > self._limits.context:
            return False
        return bool(shadow.tables) or self._cache.try_start(shadow)

    def _reusable(self, draft: list[int], accepted: list[int]) -> int:
        pairs = enumerate(zip(draft, accepted, strict=False))
        return next((place for place, (own, true) in pairs if own != true), min(len(draft), len(accepted)))

    def _extend(self, shadows: list[Shadow], lengths: Mapping[Choice, int]) -> list[Shadow]:
        """One pass, which adds a token to each draft that it can. Returns the shadows that want another."""
        began = time.perf_counter()
        chunks = self._plan(shadows, lengths)
        if not chunks:
            return []
        self._forward(chunks)
        for shadow in chunks:
            self._cache.settle(shadow)
        drawing = [shadow for shadow, chunk in chunks.items() if chunk.num_outputs]
        drawn = self._backend.sample([self._draw(row, shadow) for row, shadow in enumerate(drawing)])
        going_on = []
        for shadow, (token, logprob, *_) in zip(drawing, drawn, strict=True):
            if not 0 <= token < self._limits.vocab_size:
                continue
            shadow.tokens.append(token)
            shadow.num_tentative += 1
            is_sure = math.exp(logprob) >= (shadow.choice.request.params.assistant_confidence_threshold or 0)
            has_room = shadow.num_tentative < lengths[shadow.choice] and len(shadow.tokens) <= self._limits.context
            if is_sure and has_room:
                going_on.append(shadow)
        if drawing:
            timing = Timing(1, sum(len(chunk.tokens) for chunk in chunks.values()), time.perf_counter() - began)
            self.costs = self.costs or StepCosts(timing)
            self.costs.record(timing)
        return going_on

    def _plan(self, shadows: list[Shadow], lengths: Mapping[Choice, int]) -> dict[Shadow, Chunk]:
        chunks, budget = {}, self._limits.step_tokens
        for shadow in shadows:
            start, end = shadow.num_computed, min(len(shadow.tokens), shadow.num_computed + budget)
            if start < end and self._cache.can_advance(shadow, end):
                # A model with more padding in its vocabulary may have drawn a token that this one lacks.
                tokens = [token if token < self._limits.vocab_size else 0 for token in shadow.tokens[start:end]]
                outputs = int(end == len(shadow.tokens) and shadow.is_level and shadow.choice in lengths)
                chunks[shadow] = Chunk(tokens, start, outputs, shadow.tables, self._cache.advance(shadow, end))
                budget -= end - start
        return chunks

    def _forward(self, chunks: Mapping[Shadow, Chunk]) -> None:
        self._backend.forward(list(chunks.values()))

    def _draw(self, row: int, shadow: Shadow) -> Draw:
        choice, vocab_size = shadow.choice, self._limits.vocab_size
        own = choice.draw(row, len(choice.tokens))
        return own._replace(
            sampler=shadow.sampler,
            position=own.position + shadow.num_tentative,
            top_logprobs=0 if choice.request.params.assistant_confidence_threshold else -1,
            banned=[token for token in own.banned if token < vocab_size],
            history=own.history and [token if token < vocab_size else 0 for token in (*own.history, *shadow.draft)],
            # A grammar's mask is known only for the next token.
            allowed=own.allowed.ljust(self._limits.mask_bytes, b"\0")
            if own.allowed and not shadow.num_tentative
            else None,
        )
