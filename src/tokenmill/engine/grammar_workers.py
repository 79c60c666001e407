"""Follows grammars on other threads, so that a costly one delays only its own job."""

import math
import threading
import time
from collections import Counter
from collections.abc import Sequence
from itertools import count
from queue import PriorityQueue
from weakref import WeakKeyDictionary

from tokenmill.engine.generating_sequence import GeneratingSequence
from tokenmill.engine.job import Job
from tokenmill.resources import lower_priority, usable_cores

_MAX_THREADS = 8
_SLOW_NICENESS = 10
_SMOOTHING = 0.5
# The engine waits for the workers for a quarter of a step's time, or 5 ms if that is more.
_STEP_SHARE, _MIN_PATIENCE_SECONDS = 0.25, 0.005

_Task = tuple[float, int, GeneratingSequence | None]  # a turn, a tie-breaker and the sequence; None ends a thread


class GrammarWorkers:
    """Calls `follow_grammar` for sequences in parallel, and keeps each out of the steps until it is taken back.

    A job is slow if its calls take over 5 ms, and more than their share of the time that the engine waits. Slow jobs
    take turns on one thread of low priority.
    """

    def __init__(self) -> None:
        self._quick: PriorityQueue[_Task] = PriorityQueue()
        self._slow: PriorityQueue[_Task] = PriorityQueue()
        self._queues: list[PriorityQueue[_Task]] = []  # one for each thread
        self._slow_turns: WeakKeyDictionary[Job[GeneratingSequence], float] = WeakKeyDictionary()  # the latest of each
        self._slow_turn = 0.0
        self._costs: WeakKeyDictionary[Job[GeneratingSequence], float] = WeakKeyDictionary()  # in seconds, smoothed
        # A new job gets one thread until its cost is known, and its other tasks wait here.
        self._unmeasured: dict[Job[GeneratingSequence], list[_Task]] = {}
        self._tickets = count()
        self._slow_above_seconds = _MIN_PATIENCE_SECONDS
        self._awaited: set[GeneratingSequence] = set()
        self._done: dict[GeneratingSequence, Exception | None] = {}
        self._changed = threading.Condition()

    def is_slow(self, sequence: GeneratingSequence) -> bool:
        return bool(self._slow_turns) and sequence.job in self._slow_turns

    def run(self, sequences: Sequence[GeneratingSequence], step_seconds: float, step_size: int) -> None:
        """Starts the work after a step of `step_size` sequences, and waits a while for the jobs that are not slow."""
        if not sequences:
            return
        if not self._queues:
            self._start_threads()
        turns: Counter[object] = Counter()
        with self._changed:
            self._slow_above_seconds = max(step_seconds * _STEP_SHARE / step_size, _MIN_PATIENCE_SECONDS)
            for sequence in sequences:
                sequence.awaits_grammar = True
                if self.is_slow(sequence):
                    self._put_slow(sequence)
                else:
                    turns[sequence.job] += 1
                    self._awaited.add(sequence)
                    self._put_quick(sequence.job, (turns[sequence.job], next(self._tickets), sequence))
            self._changed.wait_for(lambda: not self._awaited, max(step_seconds * _STEP_SHARE, _MIN_PATIENCE_SECONDS))
            self._awaited.clear()

    def wait_for(self, sequence: GeneratingSequence) -> None:
        with self._changed:
            self._changed.wait_for(lambda: sequence in self._done)

    def wait_for_any(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._done, seconds)

    def take_done(self) -> dict[GeneratingSequence, Exception | None]:
        """Returns the sequences whose work has ended, each with any error."""
        if not self._done:
            return {}
        with self._changed:
            done, self._done = self._done, {}
        for sequence in done:
            sequence.awaits_grammar = False
        return done

    def close(self) -> None:
        for queue in self._queues:
            queue.put((-math.inf, next(self._tickets), None))

    def _start_threads(self) -> None:
        self._queues = [self._slow, *[self._quick] * min(usable_cores(), _MAX_THREADS)]
        for queue in self._queues:
            threading.Thread(target=self._work, args=[queue], name="tokenmill-grammar", daemon=True).start()

    def _put_quick(self, job: Job[GeneratingSequence], task: _Task) -> None:
        if job in self._unmeasured:
            self._unmeasured[job].append(task)
            return
        if job not in self._costs:
            self._unmeasured[job] = []
        self._quick.put(task)

    def _put_slow(self, sequence: GeneratingSequence) -> None:
        turn = self._slow_turns[sequence.job] = max(self._slow_turns[sequence.job], self._slow_turn) + 1
        self._slow.put((turn, next(self._tickets), sequence))

    def _work(self, queue: PriorityQueue[_Task]) -> None:
        if queue is self._slow:
            lower_priority(threading.get_native_id(), _SLOW_NICENESS)
        while self._run_next(queue):
            pass

    def _run_next(self, queue: PriorityQueue[_Task]) -> bool:
        """Does one task, and returns whether the thread should go on."""
        turn, _, sequence = queue.get()
        if sequence is None:
            return False
        with self._changed:
            if sequence.is_finished:
                self._finish(sequence, None)
                return True
            if queue is self._slow:
                self._slow_turn = turn
            elif self.is_slow(sequence):  # a sibling has shown that since this was queued
                self._put_slow(sequence)
                self._stop_awaiting(sequence)
                return True
        started_at, failure = time.thread_time(), None
        try:
            sequence.follow_grammar()
        except Exception as error:
            failure = error
        with self._changed:
            cost = self._costs.get(sequence.job, 0)
            cost = self._costs[sequence.job] = cost + (time.thread_time() - started_at - cost) * _SMOOTHING
            if cost > self._slow_above_seconds:
                self._slow_turns.setdefault(sequence.job, self._slow_turn)
            else:
                self._slow_turns.pop(sequence.job, None)
            self._finish(sequence, failure)
        return True

    def _finish(self, sequence: GeneratingSequence, failure: Exception | None) -> None:
        for task in self._unmeasured.pop(sequence.job, ()):
            self._put_quick(sequence.job, task)
        self._done[sequence] = failure
        self._stop_awaiting(sequence)

    def _stop_awaiting(self, sequence: GeneratingSequence) -> None:
        self._awaited.discard(sequence)
        if not self._awaited:
            self._changed.notify()
