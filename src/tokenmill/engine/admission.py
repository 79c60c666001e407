"""Decides which sequences hold memory: it starts waiting ones, and preempts running ones."""

from collections import abc
from itertools import count
from operator import attrgetter
from typing import Generic, TypeVar

from tokenmill.arithmetic import common_prefix_length
from tokenmill.engine.cache.manager import NOTHING, KVCacheManager, Needs
from tokenmill.engine.job import Job
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.waiting import WaitingQueue

# A job is small if it is expected to come to no more than this many tokens, and an eighth of the KV cache.
_SMALL_TOKENS, _SMALL_SHARE = 1024, 8
_EXPECTED_ANSWER_TOKENS = 512  # unless max_tokens is lower
_MUCH_SMALLER = 4  # times
# A turn lasts until its sequences have cost four times the prefix that they share. An answer counts up to 64 tokens.
_TURN_FACTOR, _FOLLOWER_TOKENS = 4, 64

S = TypeVar("S", bound=Sequence)


class Admission(Generic[S]):
    """Keeps the running sequences, and the queue of the jobs that have waiting ones.

    Jobs take turns to start sequences. Those that share a prefix start in one turn, under one ticket. A job that finds
    no room preempts one that is less urgent, is much larger, or has had more turns. Equals never do, so an even load
    runs first come, first served. The oldest sequence yields only to a more urgent one, so each of them ends.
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
        self._max_running_tokens = 0  # what the running sequences could grow to
        self._oldest: S | None = None  # of those that ran or stood first in the queue when this step began
        self._blocked: Job[S] | None = None  # the job with the best claim of those that have found no room

    def is_small(self, job: Job[S]) -> bool:
        return job.expected_tokens <= self._small_tokens

    def size_order(self, job: Job[S], uncomputed: int) -> tuple[int, int]:
        """Returns the key that puts small jobs first, and then the shortest prompts."""
        return job.priority, job.expected_tokens if self.is_small(job) else self._small_tokens + uncomputed

    def add(self, sequence: S) -> None:
        sequence.job.expected_tokens += min(sequence.max_length, sequence.prompt_length + _EXPECTED_ANSWER_TOKENS)
        self._enqueue(sequence, is_first=False)

    def remove(self, sequence: S) -> None:
        job = sequence.job
        if sequence in job.waiting:
            del job.waiting[sequence]
            self.num_waiting -= 1
        elif sequence.tables:
            self.running.remove(sequence)
            job.running.remove(sequence)
            self._count_running(sequence, -1)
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
            self._count_running(child, 1)
        for child in children[places:]:
            self._enqueue(child, is_first=True)
        self.remove(parent)

    def make_room(self, max_step_tokens: int) -> dict[S, Needs]:
        """Preempts until every running sequence can take its next step, and returns the memory that each needs for it.

        The job that found no room in the last step then starts, if it can do so at the cost of worse ones. Drafts get
        only the memory that is left after that.
        """
        cache = self._cache
        stepping = (sequence for sequence in self.running if sequence.has_uncomputed and not sequence.awaits_disk)
        needs = {sequence: self._next_step(sequence, max_step_tokens) for sequence in stepping}
        promised = Needs.total(needs.values())
        blocked, self._blocked = self._blocked, None
        front = [self.queue.first.next_waiting] if self.queue else []
        self._oldest = min(self.running + front, key=attrgetter("ticket"), default=None)
        cache.renew_budget(self._oldest, len(self.running))
        while self.running and not cache.has_room(promised):
            last = self._last_of(self.running)
            victim = self._last_of(self._much_larger_than(last.job) or [last])
            promised = promised.minus(needs.pop(self._preempt(victim), NOTHING))
            if blocked and self._goes_before(victim.job, blocked):
                blocked = victim.job
        if blocked and self.is_candidate(blocked):
            while not (started := self.start(blocked, promised)) and (victims := self._yielding_to(blocked)):
                promised = promised.minus(needs.pop(self._preempt(self._last_of(victims)), NOTHING))
            if started:
                self._blocked, needs[started] = None, self._next_step(started, max_step_tokens)
                self.measure_next(blocked)
                promised = promised.plus(needs[started])
        for sequence in [sequence for sequence in needs if sequence.lookahead and sequence.draft]:
            others = promised.minus(needs[sequence])
            needs[sequence] = self._fit_draft(sequence, others, max_step_tokens)
            promised = others.plus(needs[sequence])
        return needs

    def is_candidate(self, job: Job[S]) -> bool:
        """Returns whether the job may try to start a sequence.

        When all the places are taken, it still may if it has less than an equal share of them.
        """
        if not job.waiting or (self._blocked and not self._goes_before(job, self._blocked)):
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
        self._count_running(sequence, 1)
        if sequence.num_cached is None:
            sequence.num_cached = sequence.num_computed
        if job.waiting and not job.next_waiting.ticket:
            self._extend_turn(sequence, job.next_waiting)
        self._requeue(job)
        return sequence

    def measure_next(self, job: Job[S]) -> None:
        """Notes how much of the job's next sequence the prefix cache lacks."""
        if job.waiting:
            sequence = job.next_waiting
            job.next_uncomputed = len(sequence.tokens) - self._cache.cached_length(sequence)
            self._requeue(job)

    def _next_step(self, sequence: S, max_step_tokens: int, num_drafted: int = 0) -> Needs:
        end = sequence.num_tokens - len(sequence.draft) if sequence.lookahead else len(sequence.tokens)
        end = max(end + num_drafted, sequence.num_computed + 1)
        return self._cache.needs(sequence, min(end, sequence.num_computed + max_step_tokens))

    def _fit_draft(self, sequence: S, promised: Needs, max_step_tokens: int) -> Needs:
        """Shortens a draft until it fits beside the `promised` memory, and returns what its step then needs."""
        least = max(sequence.num_computed + 1 - len(sequence.tokens), 0)
        while True:
            needs = self._next_step(sequence, max_step_tokens, len(sequence.lookahead))
            if self._cache.has_spare_room(promised.plus(needs)) or len(sequence.lookahead) <= least:
                return needs
            sequence.lookahead.pop()

    def _would_crowd(self, job: Job[S]) -> bool:
        """Returns whether one more sequence would add nothing to the throughput, and may cause preemptions.

        That is accepted for the oldest, and for a job that is much smaller than one that runs.
        """
        if len(self.running) < self._max_num_seqs:
            return False
        if self._cache.could_hold(self._max_running_tokens + job.next_waiting.max_length):
            return False
        return job.next_waiting is not self._oldest and not any(
            self._is_much_smaller(job, other) for other in self.jobs
        )

    def _enqueue(self, sequence: S, *, is_first: bool) -> None:
        job = sequence.job
        job.waiting[sequence] = None
        job.waiting.move_to_end(sequence, last=not is_first)
        self.num_waiting += 1
        if sequence is job.next_waiting:
            self.measure_next(job)
        self._requeue(job)

    def _count_running(self, sequence: S, change: int) -> None:
        self._max_running_tokens += change * sequence.max_length
        tickets = sequence.job.tickets
        tickets[sequence.ticket] += change
        if not tickets[sequence.ticket]:
            del tickets[sequence.ticket]

    def _extend_turn(self, started: S, following: S) -> None:
        """Gives the next sequence the same ticket, if it is paid for by the prefix that the two share."""
        job = started.job
        shared = common_prefix_length(started.tokens, following.tokens)
        credit = job.turn_credits.get(started.ticket, _TURN_FACTOR * shared)
        credit -= min(following.max_length, len(following.tokens) + _FOLLOWER_TOKENS) - shared
        if credit >= 0:
            following.ticket, job.turn_credits = started.ticket, {started.ticket: credit}

    def _requeue(self, job: Job[S]) -> None:
        if job.running:
            self.jobs[job] = None
        else:
            self.jobs.pop(job, None)
        if job.waiting:
            sequence = job.next_waiting
            sequence.ticket = sequence.ticket or next(self._tickets)
            self.queue.put(job, (job.priority, _next_turn(job), sequence.ticket))
            self.shortest_first.put(job, (*self.size_order(job, job.next_uncomputed), sequence.ticket))
            return
        self.queue.discard(job)
        self.shortest_first.discard(job)
        if job is self._blocked:
            self._blocked = None

    def _preempt(self, sequence: S) -> S:
        self.remove(sequence)
        sequence.lookahead = []
        self._enqueue(sequence, is_first=True)
        self.num_preemptions += 1
        return sequence

    def _is_much_smaller(self, job: Job[S], other: Job[S]) -> bool:
        is_as_urgent = job.priority <= other.priority
        return is_as_urgent and self.is_small(job) and _MUCH_SMALLER * job.expected_tokens <= other.expected_tokens

    def _goes_before(self, job: Job[S], other: Job[S]) -> bool:
        """Returns whether one waiting job has a better claim to the next room than another."""

        def claim(one: Job[S], rival: Job[S]) -> tuple[int, ...]:
            is_oldest, is_smaller = one.next_waiting is self._oldest, self._is_much_smaller(one, rival)
            return one.priority, not is_oldest, not is_smaller, _next_turn(one), one.next_waiting.ticket

        return claim(job, other) < claim(other, job)

    def _much_larger_than(self, job: Job[S]) -> list[S]:
        larger = (other for other in self.jobs if self._is_much_smaller(job, other))
        return [sequence for other in larger for sequence in other.running if sequence is not self._oldest]

    def _yielding_to(self, job: Job[S]) -> list[S]:
        """Returns the running sequences that may be preempted for the job's next one."""
        yielding = self._much_larger_than(job)
        for other in self.jobs:
            has_more_turns = len(other.tickets) > _next_turn(job) + 2
            is_outranked = job.next_waiting is self._oldest or has_more_turns
            if other is not job and (
                other.priority > job.priority or (other.priority == job.priority and is_outranked)
            ):
                yielding += other.running
        return yielding

    def _last_of(self, sequences: list[S]) -> S:
        """Returns the one to preempt first: the youngest of the least urgent job with the most turns."""

        def order(sequence: S) -> tuple[int, ...]:
            return sequence.job.priority, sequence is not self._oldest, len(sequence.job.tickets), sequence.ticket

        return max(reversed(sequences), key=order)


def _next_turn(job: Job[S]) -> int:
    """Counts the turns that the job's running sequences have had, but for the one that its next would join."""
    return len(job.tickets) - 1 if job.next_waiting.ticket in job.tickets else len(job.tickets)
