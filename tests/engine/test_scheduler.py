"""The scheduler against a make-believe cache, in which a place holds the whole prefix that led to it."""

import random

import pytest

from tokenmill.backends.backend import Footprint
from tokenmill.engine.cache.block_pool import BlockPool
from tokenmill.engine.cache.block_tables import GONE, BlockTables
from tokenmill.engine.cache.manager import KVCacheManager
from tokenmill.engine.cache.state_slots import StateSlots
from tokenmill.engine.job import Job
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.sequence import Sequence

BLOCK = 4


def footprint_of(windows):
    return Footprint(0, 0, 0, 0, 0, 1, BLOCK, windows)


def make(capacity=100, idle_limit=100, max_step_tokens=100, max_num_seqs=8, windows=(None,), slots=0, **switches):
    blocks = BlockTables(BlockPool(capacity, idle_limit), footprint_of(windows), max_step_tokens)
    states = StateSlots(BlockPool(slots, slots), BLOCK) if slots else None
    cache = KVCacheManager(blocks, states, prefix_caching=switches.pop("prefix_caching", True))
    switches.setdefault("max_step_outputs", 8)
    return Scheduler(cache, max_step_tokens=max_step_tokens, max_num_seqs=max_num_seqs, **switches)


def add(scheduler, tokens, job=None, answer=10_000, sibling_salt=None):
    sequence = Sequence(list(tokens), job)
    sequence.max_length, sequence.sibling_salt = len(sequence.tokens) + answer, sibling_salt
    scheduler.add(sequence)
    return sequence


def step(scheduler):
    return [work[:3] for work in scheduler.schedule()]


def finish(scheduler, tokens, answer=()):
    """Runs a sequence alone to its end."""
    sequence = add(scheduler, tokens)
    for token in [*answer, None]:
        while sequence.num_computed < len(sequence.tokens):
            scheduler.schedule()
        sequence.tokens += [] if token is None else [token]
    scheduler.remove(sequence)
    return sequence


class Memory:
    """Does a step as a backend would, and checks all that it reads."""

    def __init__(self, windows):
        self.windows, self.keys, self.states = windows, {}, {}

    def run(self, plan):
        for sequence, start, end, _ in plan:
            for table, blocks in enumerate(sequence.tables):
                for i in range(start, end):
                    self.keys[blocks[i // BLOCK], i % BLOCK] = table, sequence.tokens_between(0, i + 1)
        for sequence, start, end, _ in plan:
            for table, (blocks, window) in enumerate(zip(sequence.tables, self.windows, strict=True)):
                for i in range(max(start - window + 1, 0) if window else 0, end):
                    assert self.keys[blocks[i // BLOCK], i % BLOCK] == (table, sequence.tokens_between(0, i + 1))
                assert GONE not in blocks[start // BLOCK :]
        for work in plan:
            others = {slot for other in plan if other is not work for _, slot in other.states}
            for position, slot in work.states:
                if position == work.start:
                    assert self.states[slot] == work.sequence.tokens_between(0, position)
                else:
                    assert slot not in others
                    self.states[slot] = work.sequence.tokens_between(0, position)
            assert not work.states or (work.states[-1][0], work.states[0][0] * bool(work.start)) == (
                work.end,
                work.start,
            )


@pytest.mark.parametrize("seed", range(400))
def test_every_sequence_reads_its_own_prefix_and_ends(seed):
    rng = random.Random(seed)
    windows = rng.choice([(None,), (None,), (5,), (None, 1), (None, 9, 9)])
    budget, max_num_seqs, drafts = rng.randint(1, 40), rng.randint(1, 6), rng.choice([0, 0, 3])
    capacity = footprint_of(windows).blocks_for(64, budget + drafts) + rng.randint(0, 30)
    idle_limit, chunked = rng.randint(0, capacity), rng.random() < 0.8
    slots = rng.choice([0, max_num_seqs * (rng.randint(0, drafts) + 1) + rng.randint(1, 6)])
    switches = {"prefix_caching": rng.random() < 0.8, "chunked_prefill": chunked}
    scheduler = make(capacity, idle_limit, budget, max_num_seqs, windows, slots, **switches)
    cache, memory, lengths = scheduler.cache, Memory(windows), {}
    pool = cache.blocks.pool
    stems = [rng.choices(range(3), k=44) for _ in range(2)]
    arrivals = [rng.choice(stems)[: rng.randint(1, 44 if chunked else budget)] for _ in range(15)]

    while arrivals or lengths:
        if arrivals and (not lengths or rng.random() < 0.4):
            job = Job(rng.choice([0, 0, 0, -1]))
            for _ in range(min(rng.choice([1, 1, 4]), len(arrivals))):
                sequence = add(scheduler, arrivals.pop(), job, answer=rng.randint(1, 16))
                lengths[sequence] = sequence.max_length
        # An unchunked prompt, or one that must preempt, may have to wait for its turn.
        plan = scheduler.schedule() or scheduler.schedule() or scheduler.schedule()
        assert 0 < sum(work.end - work.start for work in plan) <= budget
        assert len(plan) <= max_num_seqs
        assert all(end > start and (chunked or end >= sequence.prompt_length) for sequence, start, end, _ in plan)
        assert all(bool(work.states) == bool(slots) for work in plan)
        memory.run(plan)
        for sequence, _, end, _ in plan:
            if end == sequence.num_tokens:
                sequence.tokens += sequence.draft[: rng.randint(0, len(sequence.draft))]
                cache.roll_back(sequence, len(sequence.tokens))
                sequence.tokens.append(rng.randrange(2))
                sequence.lookahead = rng.choices(range(2), k=rng.randint(0, drafts))
            elif end >= len(sequence.tokens):  # the step had no room for the whole draft
                cache.roll_back(sequence, len(sequence.tokens))
                sequence.tokens.append(rng.randrange(2))
                sequence.lookahead = []
        for sequence in list(lengths):
            if len(sequence.tokens) >= lengths[sequence] or rng.random() < 0.005:
                scheduler.remove(sequence)
                del lengths[sequence]
        if rng.random() < 0.1:
            cooled = pool.evict_idle(keep=1)
            memory.keys = {place: prefix for place, prefix in memory.keys.items() if place[0] not in cooled}
        held = {block for sequence in scheduler.admission.running for blocks in sequence.tables for block in blocks} - {
            GONE
        }
        assert pool.num_held == len(held)
        assert pool.num_held + pool.num_cached + pool.num_free == capacity
        assert pool.num_cached <= idle_limit
    assert pool.num_held == 0
    assert not slots or cache.states.pool.num_free + cache.states.pool.num_cached == slots


def test_a_window_gives_its_blocks_back_and_still_serves_the_next_turn():
    scheduler = make(capacity=200, idle_limit=200, max_step_tokens=8, windows=(None, 6))
    sequence = add(scheduler, range(100))
    while sequence.num_computed < 100:
        scheduler.schedule()
        assert sum(block != GONE for block in sequence.tables[1]) <= 4
    scheduler.remove(sequence)
    assert finish(scheduler, range(130)).num_cached == 100
    assert finish(make(capacity=5, max_step_tokens=8, windows=(6,)), range(1000)).num_cached == 0


def test_snapshots_serve_the_next_turn_and_a_shared_opening():
    scheduler = make(capacity=1000, idle_limit=1000, slots=20)
    finish(scheduler, range(50), answer=range(50, 90))
    assert scheduler.cache.states.pool.num_cached == 2
    assert finish(scheduler, range(100)).num_cached == 88  # the answer is kept
    assert finish(scheduler, [*range(47), *[0] * 20]).num_cached == 40  # the prompt's end is rewritten
    assert [finish(scheduler, [*range(30), *[fork] * 20]).num_cached for fork in (0, 1)] == [0, 28]


def test_later_choices_wait_a_step_for_the_first_ones_snapshot():
    scheduler = make(slots=8)
    first, second = add(scheduler, range(50)), add(scheduler, range(50))
    assert step(scheduler) == [(first, 0, 50)]
    first.tokens.append(0)
    assert step(scheduler) == [(first, 50, 51), (second, 40, 50)]


def test_one_budget_covers_decoding_first_and_then_a_prompt():
    scheduler = make(max_step_tokens=8)
    first = add(scheduler, range(3))
    scheduler.schedule()
    first.tokens.append(0)
    second = add(scheduler, range(100, 120))
    assert step(scheduler) == [(first, 3, 4), (second, 0, 7)]


def test_sequences_in_one_step_share_their_prefix():
    scheduler = make()
    first, second = add(scheduler, range(10)), add(scheduler, range(10))
    assert step(scheduler) == [(first, 0, 10), (second, 8, 10)]
    assert first.tables[0][:2] == second.tables[0][:2]


def test_the_youngest_is_preempted_and_goes_first_again():
    scheduler = make(capacity=2)
    old, young, queued = add(scheduler, [1] * 4), add(scheduler, [2] * 4), add(scheduler, [3] * 4)
    scheduler.schedule()
    old.tokens.append(0)
    young.tokens.append(0)
    assert step(scheduler) == [(old, 4, 5)]
    assert list(scheduler.admission.queue) == [young.job, queued.job]


@pytest.mark.parametrize(("pools", "kept"), [({"capacity": 3}, [4, 0]), ({"slots": 4}, [2, 0])])
def test_drafts_are_cut_to_the_memory_that_is_left_and_preempt_nobody(pools, kept):
    scheduler = make(prefix_caching=False, **pools)
    sequences = [add(scheduler, [1] * 3), add(scheduler, [2] * 3)]
    scheduler.schedule()
    for sequence in sequences:
        sequence.tokens, sequence.lookahead = [*sequence.tokens, 0], [5] * 6
    assert [end - start - 1 for _, start, end in step(scheduler)] == kept
    assert not scheduler.admission.num_preemptions


def test_a_draft_evicts_no_snapshot():
    scheduler = make(slots=3)
    finish(scheduler, range(14))
    sequence = add(scheduler, [9] * 3)
    scheduler.schedule()
    sequence.tokens, sequence.lookahead = [*sequence.tokens, 0], [5] * 6
    assert step(scheduler) == [(sequence, 3, 5)]
    assert scheduler.cache.states.pool.num_cached == 1


def test_the_end_of_an_idle_prefix_is_evicted_first():
    scheduler = make(idle_limit=2)
    first = add(scheduler, range(17))
    scheduler.schedule()
    scheduler.remove(first)
    again = add(scheduler, range(17))
    assert step(scheduler) == [(again, 8, 17)]


def test_scoring_a_prompt_is_bounded_by_the_rows_of_logits():
    class Scored(Sequence):
        first_output = 0

    scheduler = make()
    plain = add(scheduler, range(50))
    scheduler.add(scored := Scored(list(range(50))))
    assert step(scheduler) == [(plain, 0, 50), (scored, 0, 7)]


def test_a_long_prompt_leaves_room_for_a_short_one_but_not_for_its_like():
    scheduler = make(max_step_tokens=16)
    long, _twin = add(scheduler, range(100)), add(scheduler, range(100))
    assert step(scheduler) == [(long, 0, 16)]
    short = add(scheduler, range(200, 210))
    assert step(scheduler) == [(short, 0, 8), (long, 16, 24)]
    assert step(scheduler) == [(short, 8, 10), (long, 24, 38)]


def test_a_scored_prompt_leaves_rows_of_logits_to_a_short_one():
    class Scored(Sequence):
        first_output = 0

    scheduler = make()
    scheduler.add(scored := Scored(list(range(50))))
    short = add(scheduler, [7, 7])
    assert step(scheduler) == [(short, 0, 2), (scored, 0, 7)]
