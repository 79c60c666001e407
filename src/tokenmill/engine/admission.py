"""Decides which sequences hold memory: it starts waiting ones, and preempts running ones."""

import math
from collections import abc
from itertools import count
from operator import attrgetter
from typing import Generic, NamedTuple, TypeVar

from tokenmill.engine.cache.manager import NOTHING, KVCacheManager, Needs
from tokenmill.engine.job import Job
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.waiting import WaitingQueue

# A job is small if its prompts and answers cannot pass this many tokens, or an eighth of the KV cache.
_SMALL_TOKENS, _SMALL_SHARE = 512, 8
_CHOICES_PER_TURN = 8  # a prompt's choices start and stay together, since they share its blocks

S = TypeVar("S", bound=Sequence)


class _Rank(NamedTuple):
    """Orders the sequences' claims to memory, best first."""

    priority: int
    size_class: float  # 0 for the oldest sequence, so that each ends; then small jobs, by powers of four
    turn: int


class Admission(Generic[S]):
    """Keeps the running sequences, and the queue of the jobs that have waiting ones.

    Jobs take turns to start a sequence. One that finds no room preempts those of a worse rank. Equals never preempt
    each other to start, so an even load runs first come, first served.
    """

    def __init__(self, cache: KVCacheManager, max_num_seqs: int) -> None:
        self.running: list[S] = []  # in the order in which they started
        self.jobs: dict[Job[S], None] = {}  # those with a running sequence
        self.queue: WaitingQueue[Job[S]] = WaitingQueue()
        self.shortest_first: WaitingQueue[Job[S]] = WaitingQueue()  # the same jobs
        self.num_waiting = self.num_preemptions = 0
        self._cache = cache
        self._max_num_seqs = max_num_seqs
        self._small_tokens = min(_SMALL_TOKENS, cache.token_capacity // _SMALL_SHARE)
        self._tickets = count(1)
        self._oldest: S | None = None  # of those that ran or stood first in the queue when this step began
        self._blocked: Job[S] | None = None  # the best-ranked job that has found no room

    def is_small(self, job: Job[S]) -> bool:
        return job.max_tokens <= self._small_tokens

    def size_order(self, job: Job[S], uncomputed: int) -> tuple[int, int]:
        """Returns the key that puts small jobs first, and then the shortest prompts."""
        return job.priority, job.max_tokens if self.is_small(job) else self._small_tokens + uncomputed

    def add(self, sequence: S, *, is_first: bool = False) -> None:
        job = sequence.job
        job.waiting[sequence] = None
        job.waiting.move_to_end(sequence, last=not is_first)
        self.num_waiting += 1
        if sequence is job.next_waiting:
            self.measure_next(job)
        self._requeue(job)

    def remove(self, sequence: S) -> None:
        job = sequence.job
        if sequence in job.waiting:
            del job.waiting[sequence]
            self.num_waiting -= 1
        elif sequence.tables:
            self.running.remove(sequence)
            job.running.remove(sequence)
            self._cache.release(sequence)
        if sequence is self._oldest:
            self._oldest = None
        self._requeue(job)

    def branch(self, parent: S, children: abc.Sequence[S]) -> None:
        """Replaces a sequence with its children. They share its cache while their job has places, and the rest wait."""
        job = parent.job
        places = max(self._max_num_seqs - len(job.running), 0) + 1 if parent.tables else 0
        if places:
            for running in (self.running, job.running):
                after = running.index(parent) + 1
                running[after:after] = children[:places]
        for child in children[:places]:
            self._cache.fork(parent, child)
        for child in children[places:]:
            self.add(child, is_first=True)
        self.remove(parent)

    def make_room(self, max_step_tokens: int) -> dict[S, Needs]:
        """Preempts until every running sequence can take its next step, and returns the memory that each needs for it.

        The job that found no room in the last step then starts, if it can do so at the cost of worse ones.
        """
        cache = self._cache

        def next_step(sequence: S) -> Needs:
            return cache.needs(sequence, min(sequence.num_tokens, sequence.num_computed + max_step_tokens))

        needs = {sequence: next_step(sequence) for sequence in self.running if sequence.has_uncomputed}
        promised = Needs.total(needs.values())
        blocked, self._blocked = self._blocked, None
        front = [self.queue.first.next_waiting] if self.queue else []
        self._oldest = min(self.running + front, key=attrgetter("ticket"), default=None)
        cache.renew_budget(self._oldest, len(self.running))
        if not blocked and cache.has_room(promised):
            return needs
        ranks = {s: self._rank(s, index) for job in self.jobs for index, s in enumerate(job.running)}
        victims = sorted(self.running, key=lambda sequence: (ranks[sequence], sequence.ticket))
        while victims and not cache.has_room(promised):
            promised = promised.minus(needs.pop(self._preempt(victims.pop()), NOTHING))
        if blocked and self.is_candidate(blocked):
            rank = self._next_rank(blocked)
            while not (started := self.start(blocked, promised)) and victims and ranks[victims[-1]] > rank:
                promised = promised.minus(needs.pop(self._preempt(victims.pop()), NOTHING))
            if started:
                self._blocked, needs[started] = None, next_step(started)
                self.measure_next(blocked)
        return needs

    def is_candidate(self, job: Job[S]) -> bool:
        """Returns whether the job may try to start a sequence.

        When all the places are taken, it still may if it has less than an equal share of them.
        """
        if not job.waiting or (self._blocked and self._precedence(job) >= self._precedence(self._blocked)):
            return False
        if len(self.running) < self._max_num_seqs:
            return True
        share = self._max_num_seqs // len(self.jobs) if job.running else 1
        return len(job.running) < share and any(job.priority <= other.priority for other in self.jobs)

    def next_candidate(self) -> Job[S] | None:
        """Returns the first job in the queue that may try to start a sequence."""
        for job in self.queue:
            if self.is_candidate(job):
                return job
            if not job.running:  # those behind it have no better claim, unless they are small
                break
        return None

    def start(self, job: Job[S], promised: Needs) -> S | None:
        """Starts the job's next sequence if there is room beside the `promised` memory, and returns it."""
        sequence = job.next_waiting
        if self._would_crowd(job) or not self._cache.try_start(sequence, promised):
            self._blocked = job
            return None
        del job.waiting[sequence]
        self.num_waiting -= 1
        self.running.append(sequence)
        job.running.append(sequence)
        if sequence.num_cached is None:
            sequence.num_cached = sequence.num_computed
        if job.waiting and sequence.is_sibling_of(job.next_waiting):
            job.next_waiting.ticket = sequence.ticket
        self._requeue(job)
        return sequence

    def measure_next(self, job: Job[S]) -> None:
        """Notes how much of the job's next sequence the prefix cache lacks."""
        if job.waiting:
            sequence = job.next_waiting
            job.next_uncomputed = len(sequence.tokens) - self._cache.cached_length(sequence)
            self._requeue(job)

    def _would_crowd(self, job: Job[S]) -> bool:
        """Returns whether one more sequence would add nothing to the throughput, and may cause preemptions.

        That is accepted for the oldest, and for a job that is smaller than one that runs.
        """
        if len(self.running) < self._max_num_seqs or not self._cache.is_half_full:
            return False
        return self._next_rank(job).size_class >= max(map(self._size_class, self.jobs))

    def _requeue(self, job: Job[S]) -> None:
        if job.running:
            self.jobs[job] = None
        else:
            self.jobs.pop(job, None)
        if job.waiting:
            sequence = job.next_waiting
            sequence.ticket = sequence.ticket or next(self._tickets)
            self.queue.put(job, (job.priority, _turn(sequence, len(job.running)), sequence.ticket))
            self.shortest_first.put(job, (*self.size_order(job, job.next_uncomputed), sequence.ticket))
            return
        self.queue.discard(job)
        self.shortest_first.discard(job)
        if job is self._blocked:
            self._blocked = None

    def _preempt(self, sequence: S) -> S:
        self.remove(sequence)
        sequence.lookahead = []
        self.add(sequence, is_first=True)
        self.num_preemptions += 1
        return sequence

    def _precedence(self, job: Job[S]) -> tuple[_Rank, int]:
        return self._next_rank(job), job.next_waiting.ticket

    def _next_rank(self, job: Job[S]) -> _Rank:
        return self._rank(job.next_waiting, len(job.running))

    def _rank(self, sequence: S, index: int) -> _Rank:
        size_class = 0 if sequence is self._oldest else self._size_class(sequence.job)
        return _Rank(sequence.job.priority, size_class, _turn(sequence, index))

    def _size_class(self, job: Job[S]) -> float:
        return 1 + job.max_tokens.bit_length() // 2 if self.is_small(job) else math.inf


def _turn(sequence: Sequence, index: int) -> int:
    """Returns the round of turns among the jobs in which a job's sequence number `index` starts."""
    return index // _CHOICES_PER_TURN if sequence.sibling_salt else index
