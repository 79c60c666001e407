"""Drafts with a smaller model. It samples with the same noise as the target, so it tends to get the same tokens."""

import math
import sys
import time
from collections import abc
from dataclasses import replace
from typing import NamedTuple

from tokenmill.arithmetic import common_prefix_length
from tokenmill.backends.backend import NO_LOGPROBS, Backend, Chunk, SampleRequest, Sampling
from tokenmill.engine.cache.manager import KVCacheManager
from tokenmill.engine.generating_sequence import GeneratingSequence
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.speculation.acceptance_rates import RatedProposer
from tokenmill.engine.speculation.proposer import Drafts, Lengths, Step
from tokenmill.engine.speculation.step_costs import StepCosts, Timing


class DraftLimits(NamedTuple):
    vocab_size: int  # the smaller of the two models', which may be padded differently
    mask_bytes: int  # for the draft model's vocabulary
    context: int
    step_tokens: int
    max_tokens: int  # of a draft


class DraftSequence(Sequence):
    """Mirrors a target sequence for the draft model: its tokens from `offset` on, with the draft as lookahead."""

    def __init__(self, target: GeneratingSequence, sampler: object, offset: int, salt: bytes) -> None:
        super().__init__(target.tokens[offset : target.prompt_length], salt=salt)
        self.target, self.sampler, self.offset = target, sampler, offset
        self.max_cached = sys.maxsize

    @property
    def first_output(self) -> int:
        return min(super().first_output, self.max_cached)

    @property
    def is_caught_up(self) -> bool:
        """Returns whether it has all of the target's tokens."""
        return self.offset + len(self.tokens) == len(self.target.tokens)


class DraftModelProposer(RatedProposer):
    """Keeps a KV cache of its own, and catches up with a sequence only when asked to draft for it."""

    def __init__(self, backend: Backend, cache: KVCacheManager, limits: DraftLimits) -> None:
        super().__init__(limits.max_tokens)
        self._backend, self._cache, self._limits = backend, cache, limits
        self._sequences: dict[GeneratingSequence, DraftSequence] = {}

    def propose(self, step: Step, lengths: Lengths) -> Drafts:
        self._drop(target for target in self._sequences if not target.tables)
        sequences = self._prepare(step, lengths)
        unfinished = sequences
        while unfinished:
            unfinished = self._extend(unfinished, lengths)
        return {sequence.target: sequence.draft for sequence in sequences if sequence.target in lengths}

    def backlog(self, sequence: GeneratingSequence) -> int:
        mirror = self._sequences.get(sequence)
        return max(len(sequence.tokens) - 2 - (mirror.offset + mirror.num_computed if mirror else 0), 0)

    def release_idle_memory(self) -> None:
        super().release_idle_memory()
        self._drop(self._sequences)
        self._backend.release(*self._cache.evict_idle(spare_blocks=0))

    def close(self) -> None:
        self._backend.close()

    def _prepare(self, step: Step, lengths: Lengths) -> list[DraftSequence]:
        """Returns the sequences for the first pass. Those with the least to compute come first."""
        sequences = [
            self._sequences.get(target) or self._add(target, 0, target.request.memory_salt) for target in lengths
        ]
        ready = [sequence for sequence in sequences if self._follow(sequence, len(sequence.target.tokens))]
        return sorted(ready, key=lambda sequence: len(sequence.tokens) - sequence.num_computed)

    def _add(self, target: GeneratingSequence, offset: int, salt: bytes) -> DraftSequence:
        params = target.request.params
        bias = {token: value for token, value in (params.logit_bias or {}).items() if token < self._limits.vocab_size}
        sampler = self._backend.make_sampler(Sampling.of(replace(params, logit_bias=bias), target.seed, target.index))
        self._sequences[target] = DraftSequence(target, sampler, offset, salt)
        return self._sequences[target]

    def _drop(self, targets: abc.Iterable[GeneratingSequence]) -> None:
        for target in list(targets):
            self._cache.release(self._sequences.pop(target))

    def _follow(self, sequence: DraftSequence, end: int) -> bool:
        """Commits the target's tokens up to `end` in place of the last draft. Returns whether the model can go on."""
        new_tokens = sequence.target.tokens[sequence.offset + len(sequence.tokens) : end]
        num_kept = len(sequence.tokens) + self._num_reusable(sequence.draft, new_tokens[:-1])
        sequence.tokens += new_tokens
        sequence.lookahead = []
        self._cache.roll_back(sequence, num_kept)
        self._cache.settle(sequence)
        if len(sequence.tokens) > self._limits.context:
            return False
        return bool(sequence.tables) or self._cache.try_start(sequence)

    def _num_reusable(self, draft: list[int], accepted: list[int]) -> int:
        """Counts the drafted tokens whose keys and values are still right."""
        return common_prefix_length(draft, accepted)

    def _extend(self, sequences: list[DraftSequence], lengths: Lengths) -> list[DraftSequence]:
        """Runs one pass, which adds a token to each draft that it can. Returns the sequences that want another."""
        started_at = time.perf_counter()
        chunks = self._plan(sequences, lengths)
        if not chunks:
            return []
        self._forward(chunks)
        for sequence in chunks:
            self._cache.settle(sequence)
        sampling = [sequence for sequence, chunk in chunks.items() if chunk.num_outputs]
        results = self._backend.sample([self._sample_request(row, sequence) for row, sequence in enumerate(sampling)])
        unfinished = []
        for sequence, (token, logprob, *_) in zip(sampling, results, strict=True):
            if not 0 <= token < self._limits.vocab_size:
                continue
            sequence.lookahead.append(token)
            is_confident = math.exp(logprob) >= (sequence.target.request.params.assistant_confidence_threshold or 0)
            is_short = len(sequence.lookahead) < lengths[sequence.target]
            if is_confident and is_short and sequence.num_tokens <= self._limits.context:
                unfinished.append(sequence)
        if sampling:
            timing = Timing(1, sum(len(chunk.tokens) for chunk in chunks.values()), time.perf_counter() - started_at)
            self.costs = self.costs or StepCosts(timing)
            self.costs.record(timing)
        return unfinished

    def _plan(self, sequences: list[DraftSequence], lengths: Lengths) -> dict[DraftSequence, Chunk]:
        chunks, budget = {}, self._limits.step_tokens
        for sequence in sequences:
            start, end = sequence.num_computed, min(sequence.num_tokens, sequence.num_computed + budget)
            if start < end and self._cache.can_advance(sequence, end):
                tokens = self._within_vocabulary(sequence.tokens_between(start, end))
                is_sampled = end == sequence.num_tokens and sequence.is_caught_up and sequence.target in lengths
                states = self._cache.advance(sequence, end)
                preceding = self._within_vocabulary(sequence.tokens_before(start))
                chunks[sequence] = Chunk(tokens, start, int(is_sampled), sequence.tables, states, preceding=preceding)
                budget -= end - start
        return chunks

    def _forward(self, chunks: abc.Mapping[DraftSequence, Chunk]) -> None:
        self._backend.forward(list(chunks.values()))

    def _sample_request(self, row: int, sequence: DraftSequence) -> SampleRequest:
        """Returns the request that the target would make after the draft so far, fitted to this model."""
        target = sequence.target
        mask = None if sequence.lookahead else target.next_token_mask  # it is known only for the next token
        request = target.next_token_request(row, sequence.draft, mask and mask.ljust(self._limits.mask_bytes, b"\0"))
        return request._replace(
            sampler=sequence.sampler,
            top_logprobs=0 if target.request.params.assistant_confidence_threshold else NO_LOGPROBS,
            banned=[token for token in request.banned if token < self._limits.vocab_size],
            history=self._within_vocabulary(request.history),
        )

    def _within_vocabulary(self, tokens: abc.Iterable[object]) -> list[int]:
        """Replaces tokens that this model lacks, which a target with a more padded vocabulary may have sampled."""
        return [token if isinstance(token, int) and token < self._limits.vocab_size else 0 for token in tokens]
