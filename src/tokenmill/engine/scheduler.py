"""Decides which tokens each step computes. It knows only token ids and the cache."""

from collections import abc, deque
from itertools import islice
from typing import Generic, TypeVar

from tokenmill.arithmetic import ceil_div
from tokenmill.engine.admission import Admission
from tokenmill.engine.cache.manager import KVCacheManager
from tokenmill.engine.job import Job
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.step_plan import Budget, ScheduledChunk, StepPlan

_MAX_OVERTAKERS = 16  # how many waiting jobs a step looks at for shorter work

S = TypeVar("S", bound=Sequence)


class Scheduler(Generic[S]):
    """Shares one budget a step among the jobs. There is no prefill or decode phase.

    Decoding goes first, then prompts that are much shorter than the rest, and then the oldest prompts. Each of the
    three leaves up to half of what it finds to those after it.
    """

    def __init__(
        self,
        cache: KVCacheManager,
        *,
        max_step_tokens: int,
        max_step_outputs: int,
        max_num_seqs: int,
        chunked_prefill: bool = True,
        longest_span: int = 0,
        steps_in_flight: int = 1,
    ) -> None:
        """Takes the limits of a step.

        `longest_span` of its tokens and outputs are held in reserve, so that a step can run on to the end of a span
        that must not be split. A pipeline has `steps_in_flight` steps at once, and each gets an equal share of the
        sequences.
        """
        self.steps_in_flight = steps_in_flight
        self.cache = cache
        self.max_num_seqs = max_num_seqs
        self.admission: Admission[S] = Admission(cache, max_num_seqs)
        self._max_step_tokens = max_step_tokens
        self._budget = Budget(max_step_tokens - longest_span, max_step_outputs - longest_span)
        self._chunked_prefill = chunked_prefill
        self._num_steps = 0

    def add(self, sequence: S) -> None:
        self.cache.register(sequence)
        self.admission.add(sequence)

    def remove(self, sequence: S) -> None:
        self.admission.remove(sequence)

    def branch(self, children: abc.Mapping[S, abc.Sequence[S]]) -> None:
        """Replaces each parent with its children."""
        for parent, offspring in sorted(children.items(), key=lambda item: len(item[1])):
            self.admission.branch(parent, offspring)

    def schedule(self) -> list[ScheduledChunk[S]]:
        """Plans a step. From here on its tokens count as computed."""
        admission = self.admission
        self._num_steps += 1
        for sequence in admission.running:
            self.cache.settle(sequence)
        needs = admission.make_room(self._max_step_tokens)
        num_seqs = min(len(admission.running) + admission.num_waiting, self.max_num_seqs)
        budget = Budget(self._budget.tokens, self._budget.outputs, ceil_div(num_seqs, self.steps_in_flight))
        plan = StepPlan(self.cache, budget, needs, chunked_prefill=self._chunked_prefill, step=self._num_steps)
        decoding, prompts = self._ready_sequences()
        if not (prompts or admission.num_waiting):  # most steps only decode, and need no sharing out
            self._add_decoding(plan, decoding, Budget())
            return list(plan.chunks.values())
        # The oldest prompts, by job: those that have started, and then the next in the queue.
        oldest = {sequence.job: _uncomputed(sequence) for sequence in reversed(prompts)}
        if (front := admission.next_candidate()) and front not in oldest:
            oldest[front] = front.next_uncomputed
        head = prompts[0].job if prompts else front
        shorter = self._shorter_jobs(head, oldest)
        self._add_decoding(plan, decoding, self._half(plan, oldest | shorter, self._num_steps))
        if shorter:
            longer = {job: uncomputed for job, uncomputed in oldest.items() if job not in shorter}
            self._add_shorter(plan, shorter, prompts, self._half(plan, longer, self._num_steps // 2))
        self._add_oldest(plan, prompts)
        self._add_decoding(plan, decoding, Budget())  # the prompts may have needed less than was left to them
        return list(plan.chunks.values())

    def _ready_sequences(self) -> tuple[list[S], list[S]]:
        """Returns the sequences that decode, in the order of their turns, and those within a prompt, oldest first."""
        turns: dict[S, tuple[int, int, int]] = {}
        for job in self.admission.jobs:
            turn, previous = 0, None
            for sequence in job.running:
                if sequence.is_ready and _uncomputed(sequence) <= 1:
                    turn += 0 if previous and sequence.follows_in_lockstep(previous) else 1
                    turns[sequence], previous = (job.priority, turn, job.last_decoded), sequence
        prompts = [sequence for sequence in self.admission.running if sequence not in turns and sequence.is_ready]
        return sorted(turns, key=turns.__getitem__), sorted(prompts, key=lambda sequence: sequence.job.priority)

    def _shorter_jobs(self, head: Job[S] | None, oldest: abc.Mapping[Job[S], int]) -> dict[Job[S], int]:
        """Returns the jobs that may overtake the `head`, shortest first, with the tokens of their next prompts.

        A prompt of about the same length may not, since it may share a prefix that is still being computed.
        """
        admission, longest = self.admission, max(oldest.values(), default=0)
        if not admission.queue and len(oldest) <= 1:
            return {}
        waiting = {
            job: job.next_uncomputed
            for job in islice(admission.shortest_first, _MAX_OVERTAKERS)
            if job.priority == admission.queue.first.priority and admission.is_candidate(job)
        }

        def overtakes(job: Job[S], uncomputed: int) -> bool:
            if not head or job.priority < head.priority:
                return True
            is_smaller = admission.is_small(job) and job.expected_tokens <= head.expected_tokens // 2
            is_shorter = uncomputed <= longest // 2
            if admission.is_small(head):
                is_shorter = is_shorter and job.expected_tokens <= head.expected_tokens
            return job is not head and (is_smaller or is_shorter)

        shorter = [entry for entry in {**waiting, **oldest}.items() if overtakes(*entry)]
        return dict(sorted(shorter, key=lambda entry: admission.size_order(*entry)))

    def _half(self, plan: StepPlan[S], prompts: abc.Mapping[Job[S], int], turn: int) -> Budget:
        """Returns what to keep for the prompts: all that they need, up to half of what is left.

        What cannot be halved, such as a single place or a step for an unchunked prompt, is theirs in every other turn.
        """
        left, odd, tokens = plan.left, turn % 2, sum(prompts.values())
        half_tokens = (left.tokens + odd) // 2 if self._chunked_prefill else left.tokens * odd
        return Budget(
            min(tokens, half_tokens),
            min(len(prompts), (left.outputs + odd) // 2),
            min(len(prompts), (left.seqs + odd) // 2),
        )

    def _add_decoding(self, plan: StepPlan[S], sequences: list[S], kept: Budget) -> None:
        previous = None
        for sequence in sequences:
            if sequence in plan.chunks:
                continue
            if not (plan.has_room(kept) or (previous and sequence.follows_in_lockstep(previous))):
                return
            plan.add(sequence, kept)
            sequence.job.last_decoded, previous = self._num_steps, sequence

    def _add_shorter(self, plan: StepPlan[S], jobs: abc.Mapping[Job[S], int], prompts: list[S], kept: Budget) -> None:
        """Gives the jobs one prompt each in turn, for as long as their next ones are no longer."""
        started = {sequence.job: sequence for sequence in reversed(prompts)}
        turns = deque(jobs)
        while turns and plan.has_room(kept):
            job = turns.popleft()
            is_whole = (
                self._add_prompt(plan, started.pop(job), kept) if job in started else self._start(plan, job, kept)
            )
            if is_whole and job.next_uncomputed <= 2 * jobs[job]:
                turns.append(job)

    def _add_oldest(self, plan: StepPlan[S], prompts: list[S]) -> None:
        everything = Budget()
        for sequence in prompts:
            if sequence not in plan.chunks and not (
                plan.has_room(everything) and self._add_prompt(plan, sequence, everything)
            ):
                return
        while plan.has_room(everything) and (job := self.admission.next_candidate()):
            if not self._start(plan, job, everything):
                return

    def _start(self, plan: StepPlan[S], job: Job[S], kept: Budget) -> bool:
        """Starts the job's next sequence in this step if it can, and returns whether the step has all its tokens."""
        admission, disk = self.admission, self.cache.disk
        if not admission.is_candidate(job) or (disk and disk.restorer.is_fetching_for(job.next_waiting)):
            return False
        if not (sequence := admission.start(job, plan.promised)):
            return False
        return sequence.is_ready and self._add_prompt(plan, sequence, kept)

    def _add_prompt(self, plan: StepPlan[S], sequence: S, kept: Budget) -> bool:
        is_whole = plan.add(sequence, kept)
        self.admission.measure_next(sequence.job)  # which may share what has just been computed
        return is_whole


def _uncomputed(sequence: Sequence) -> int:
    """Counts the committed tokens that have yet to go through the model."""
    return len(sequence.tokens) - sequence.num_computed
