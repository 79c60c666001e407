"""Turns the scheduler's plan into calls to the backend, and commits the tokens that come back."""

import secrets
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, cast

from tokenmill.arithmetic import common_prefix_length
from tokenmill.backends.backend import Backend, Chunk, PendingToken, SampleRequest, SampleResult, Sampling
from tokenmill.checkpoint.adapter import StoredAdapter
from tokenmill.engine.beam_search import BeamSearch
from tokenmill.engine.cache.manager import KVCacheManager
from tokenmill.engine.generating_sequence import GeneratingSequence
from tokenmill.engine.grammar_workers import GrammarWorkers
from tokenmill.engine.job import Job
from tokenmill.engine.protocol import Acceptance
from tokenmill.engine.request import Adapter, Request
from tokenmill.engine.runner import STALLED_POLL_SECONDS, Group, Runner
from tokenmill.engine.sequence_group import SequenceGroup
from tokenmill.engine.speculation.speculator import Speculator
from tokenmill.engine.step_plan import ScheduledChunk
from tokenmill.models.adapters import fit_adapter
from tokenmill.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenmill.engine.images.encoding import ImageEncoder

NewTokens = dict[GeneratingSequence, list[SampleResult]]
_Group = Group[GeneratingSequence, list[SampleResult]]


@dataclass(slots=True)
class _Rows:
    """Describes one sequence's rows of logits in a step."""

    sequence: GeneratingSequence
    first_row: int
    positions: range  # of the tokens that the rows predict
    draft: list[int]  # the drafted tokens that the step computes
    draft_start: int
    requests: list[SampleRequest] = field(default_factory=list)


@dataclass(slots=True)
class _Step:
    """Holds a step from when its forward pass is queued until its results are read."""

    plan: Sequence[ScheduledChunk[GeneratingSequence]]
    rows: list[_Rows]
    started_at: float
    results: Iterable[SampleResult] = ()


class ModelRunner(Runner[GeneratingSequence, list[SampleResult]]):
    """Executes the steps that generate. On a GPU or a pipeline, some are in flight while the next is planned."""

    def __init__(
        self,
        backend: Backend,
        cache: KVCacheManager,
        tokenizer: Tokenizer,
        *,
        max_model_len: int,
        steps_in_flight: int,
        spare_blocks: int,
        speculator: Speculator | None,
        image_encoder: "ImageEncoder | None",
    ) -> None:
        super().__init__(backend, cache, spare_blocks)
        self.backend: Backend = backend
        self.speculator = speculator
        self.image_encoder = image_encoder
        self.in_flight: deque[_Step] = deque()
        self._tokenizer, self._max_model_len = tokenizer, max_model_len
        self._grammars = GrammarWorkers()
        self._max_in_flight = steps_in_flight if backend.runs_ahead else steps_in_flight - 1

    @property
    def has_steps_in_flight(self) -> bool:
        return bool(self.in_flight)

    @property
    def num_loading(self) -> int:
        return self.image_encoder.num_waiting if self.image_encoder else 0

    @property
    def acceptance(self) -> Acceptance | None:
        return self.speculator.acceptance if self.speculator else None

    def make_group(self, request: Request, job: Job[GeneratingSequence]) -> SequenceGroup:
        group_type = BeamSearch if request.params.best_of > 1 else SequenceGroup
        return group_type(request, job, self._tokenizer, self._max_model_len, self.make_sampler)

    def make_sampler(self, sampling: Sampling) -> object:
        return self.backend.make_sampler(sampling)

    def load_adapter(self, stored: StoredAdapter) -> Adapter:
        backend = self.backend
        updates = fit_adapter(stored, backend.adaptable, has_encoder=bool(self.image_encoder))
        adapter = Adapter(backend.make_adapter(updates), secrets.token_bytes(16))
        if not self._cache.disk:
            return adapter
        from tokenmill.engine.cache.disk.fingerprint import adapter_digest

        return adapter._replace(digest=adapter_digest(backend.adaptable, updates))

    def load_inputs(self, group: _Group) -> bool:
        return (
            self.image_encoder.add(cast(SequenceGroup, group)) if self.image_encoder and group.request.tiles else True
        )

    def continue_loading_inputs(self) -> SequenceGroup | None:
        """Encodes one piece of an image, and returns the request that this makes ready."""
        if not self.image_encoder or not (group := self.image_encoder.next_group()):
            return None
        try:
            return group if self.image_encoder.encode_piece() else None
        except Exception as error:
            self.failures[group.request.id] = error
            return None

    def unload_inputs(self, group: _Group) -> None:
        if self.image_encoder:
            self.image_encoder.remove(cast(SequenceGroup, group))

    def execute(self, plan: Sequence[ScheduledChunk[GeneratingSequence]]) -> Iterator[NewTokens]:
        """Queues the plan's step, and yields the new tokens of each step that must finish before the next is planned.

        The caller must apply what is yielded before it asks for more, so that nothing is sampled or drafted for a
        sequence that has ended.
        """
        self._release_surplus()
        if plan:
            yield from self._queue_step(plan)
        elif self.in_flight:
            yield from self._finish_oldest(is_overtaken=False)
        elif new_tokens := self._resume_guided({}):
            yield new_tokens
        if self._cache.disk:
            self._cache.disk.exchange(is_idle=not (plan or self.in_flight or self.num_loading))

    def wait_if_stalled(self) -> None:
        """Pauses after an empty plan, if all that is left waits for a grammar or for another model's memory."""
        if not (self.in_flight or self.num_loading or (self._cache.disk and self._cache.disk.has_just_read)):
            self._grammars.wait_for_any(STALLED_POLL_SECONDS)

    def discard_steps(self) -> list[GeneratingSequence]:
        sequences = [chunk.sequence for step in self.in_flight for chunk in step.plan]
        self.in_flight.clear()
        return sequences

    def reset_prefix_cache(self, owner: bytes, keeps_memory: bool) -> None:
        if not keeps_memory:
            self._forget_contents()
        if self._cache.disk:
            self._cache.disk.clear(owner)

    def release_idle_memory(self) -> None:
        super().release_idle_memory()
        if self.speculator:
            self.speculator.release_idle_memory()
        if self.image_encoder:
            self.image_encoder.release_idle_memory()

    def close(self) -> None:
        backend, speculator, self.speculator = self.backend, self.speculator, None
        self.in_flight.clear()
        self._grammars.close()
        self._cache.close()
        del self.backend
        if speculator:
            speculator.close()
        if self.image_encoder:
            self.image_encoder.close()
        backend.close()

    def _forget_contents(self) -> None:
        self._cache.forget_contents()
        if self.speculator:
            self.speculator.forget_contents()
        if self.image_encoder:
            self.image_encoder.forget_contents()

    def _queue_step(self, plan: Sequence[ScheduledChunk[GeneratingSequence]]) -> Iterator[NewTokens]:
        step = self._forward(plan)
        if self.backend.runs_ahead and self.in_flight:  # masks and penalties depend on the previous step's tokens
            yield from self._finish_oldest(is_overtaken=True)
        self._sample(step)
        for _ in range(len(self.in_flight) - (0 if self._must_wait_for(step) else self._max_in_flight)):
            yield from self._finish_oldest(is_overtaken=False)

    def _forward(self, plan: Sequence[ScheduledChunk[GeneratingSequence]]) -> _Step:
        step = _Step(plan, [], time.perf_counter())
        chunks: list[Chunk] = []
        num_rows = 0
        for sequence, start, end, states in plan:
            draft, num_committed = [], len(sequence.tokens)
            if sequence.lookahead and end >= num_committed:
                del sequence.lookahead[end - num_committed :]  # the rest of a draft that did not fit is dropped
                draft = sequence.draft
            positions = range(max(start, sequence.first_output) + 1, end + 1)
            adapter = sequence.request.adapter.weights if sequence.request.adapter else None
            tokens, preceding = sequence.tokens_between(start, end), sequence.tokens_before(start)
            chunk = Chunk(tokens, start, len(positions), sequence.tables, states, adapter, preceding=preceding)
            chunks += sequence.images.chunks(chunk) if sequence.images else [chunk]
            if positions:
                step.rows.append(_Rows(sequence, num_rows, positions, draft, num_committed))
                num_rows += len(positions)
        self.backend.copy_blocks(self._cache.blocks.take_copies())
        self.backend.forward(chunks)
        return step

    def _sample(self, step: _Step) -> None:
        """Samples every row in one call. Noise is keyed by position, so a drafted token's row need not wait."""
        requests: list[SampleRequest] = []
        for rows in step.rows:
            sequence = rows.sequence
            if sequence.is_finished:
                continue
            try:
                rows.requests = sequence.sample_requests(rows.first_row, rows.positions, rows.draft)
                self._process_logits(rows)
            except Exception as error:
                self._fail(sequence, error)
            requests += rows.requests
            may_run_ahead = self.backend.runs_ahead and not rows.draft and not self._grammars.is_slow(sequence)
            if may_run_ahead and rows.requests and sequence.goes_on_after(requests[-1]):
                sequence.lookahead = [PendingToken(len(requests) - 1)]
        step.results = self.backend.sample(requests)
        self.in_flight.append(step)

    def _process_logits(self, rows: _Rows) -> None:
        sequence = rows.sequence
        if (process := sequence.request.logits_processor) and rows.requests and rows.requests[-1].sampler:
            output_ids = sequence.tokens[sequence.prompt_length :]
            self.backend.edit_logits(rows.requests[-1].row, partial(process, output_ids))

    def _must_wait_for(self, step: _Step) -> bool:
        """Returns whether the next step cannot be planned until this one's tokens are known."""
        if not self._max_in_flight or any(rows.sequence.moves_in_lockstep for rows in step.rows):
            return True
        if not (self.speculator and self.backend.runs_ahead):  # in a pipeline, the next step has other sequences
            return False
        return any(rows.draft for rows in step.rows) or self.speculator.needs_results(step.plan)

    def _finish_oldest(self, *, is_overtaken: bool) -> Iterator[NewTokens]:
        """Waits for the oldest step. It `is_overtaken` if its sequences are already in a later one."""
        step = self.in_flight[0]
        results = iter(list(step.results))
        new_tokens: NewTokens = {}
        lengths = {rows.sequence: len(rows.sequence.tokens) for rows in step.rows}
        step_seconds = time.perf_counter() - step.started_at
        if self._cache.disk:
            self._cache.disk.note_step(sum(chunk.end - chunk.start for chunk in step.plan), step_seconds)
        verified, held = [], []
        for rows in step.rows:
            try:
                if self._verify(rows, list(islice(results, len(rows.requests))), new_tokens):
                    held.append(rows.sequence)
                if rows.draft and (rows.sequence in new_tokens or rows.sequence.held):
                    verified.append(rows)
            except Exception as error:
                self._fail(rows.sequence, error)
        self._grammars.run(held, step_seconds, len(step.plan))
        for sequence in held:
            if is_overtaken and sequence.num_computed > len(sequence.tokens):  # the later step must sample for it now
                self._grammars.wait_for(sequence)
        self._resume_guided(new_tokens)
        for rows in verified:
            self._drop_rejected(rows)
        yield new_tokens
        if self.speculator:
            grown = [sequence for sequence, length in lengths.items() if len(sequence.tokens) > length]
            self.speculator.after_step(step.plan, grown, step.started_at, is_overtaken=is_overtaken)
            self._grammars.run([s for s in grown if s.request.grammar and s.draft], step_seconds, len(step.plan))
            if new_tokens := self._resume_guided({}):
                yield new_tokens
        self.in_flight.popleft()

    def _verify(self, rows: _Rows, results: Sequence[SampleResult], new_tokens: NewTokens) -> bool:
        """Commits a draft left to right, up to the first token that the model did not sample.

        It returns whether the last token is held for the grammar, and not yet committed.
        """
        sequence, draft, start = rows.sequence, rows.draft, rows.draft_start
        for request, result in zip(rows.requests, results, strict=True):
            # A sequence that was preempted with a token in flight may have sampled that position again.
            if sequence.is_finished or sequence.held or request.position != sequence.num_reported:
                continue
            if draft and sequence.tokens[start : request.position] != draft[: max(request.position - start, 0)]:
                break
            if result[0] < 0:  # its NaNs may have spread to blocks that others would reuse
                self._cache.forget_contents()
                if self._cache.disk:
                    self._cache.disk.remove(sequence)
            is_last = request is rows.requests[-1] or draft[request.position - start :][:1] != [result[0]]
            if is_last and sequence.hold(result):
                return True
            new_tokens.setdefault(sequence, []).extend(sequence.commit(result))
        return False

    def _drop_rejected(self, rows: _Rows) -> None:
        sequence, start = rows.sequence, rows.draft_start
        num_accepted = common_prefix_length(rows.draft, sequence.tokens[start:])
        kept = start + num_accepted
        self._cache.roll_back(sequence, kept if sequence.held else min(kept, sequence.first_output))
        if self.speculator:
            self.speculator.record(sequence, len(rows.draft), num_accepted)

    def _resume_guided(self, new_tokens: NewTokens) -> NewTokens:
        """Commits the held tokens that their grammars have now followed, and adds them to `new_tokens`."""
        for sequence, error in self._grammars.take_done().items():
            if error:
                self._fail(sequence, error)
            elif sequence.held and not sequence.is_finished:
                new_tokens.setdefault(sequence, []).extend(sequence.commit(sequence.held))
        return new_tokens

    def _fail(self, sequence: GeneratingSequence, error: Exception) -> None:
        sequence.is_finished = True
        self.failures.setdefault(sequence.request.id, error)
