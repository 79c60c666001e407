"""The scheduler against a make-believe cache, in which a slot holds the whole prefix that led to it."""

import random
from collections import Counter

import pytest

from tokenmill.engine.block_pool import BlockPool
from tokenmill.engine.scheduler import Scheduler, Sequence

BLOCK = 4


def make(capacity=100, idle_limit=100, max_step_tokens=100, max_num_seqs=8, **switches):
    pool = BlockPool(capacity, idle_limit)
    return Scheduler(
        pool,
        block_size=BLOCK,
        max_step_tokens=max_step_tokens,
        max_step_outputs=8,
        max_num_seqs=max_num_seqs,
        **switches,
    )


def add(scheduler, tokens):
    scheduler.add(sequence := Sequence(list(tokens)))
    return sequence


@pytest.mark.parametrize("seed", range(150))
def test_every_sequence_reads_its_own_prefix_and_ends(seed):
    rng = random.Random(seed)
    capacity, budget, max_num_seqs = rng.randint(10, 40), rng.randint(1, 40), rng.randint(1, 6)
    idle_limit, chunked = rng.randint(0, capacity), rng.random() < 0.8
    scheduler = make(
        capacity, idle_limit, budget, max_num_seqs, prefix_caching=rng.random() < 0.8, chunked_prefill=chunked
    )
    pool, cache, lengths = scheduler.pool, {}, {}
    stems = [rng.choices(range(3), k=24) for _ in range(2)]
    arrivals = [rng.choice(stems)[: rng.randint(1, 24 if chunked else min(24, budget))] for _ in range(15)]

    while arrivals or lengths:
        if arrivals and (not lengths or rng.random() < 0.4):
            sequence = add(scheduler, arrivals.pop())
            lengths[sequence] = len(sequence.tokens) + rng.randint(1, 16)
        slots = scheduler.schedule()
        assert 0 < sum(end - start for _, start, end in slots) <= budget
        assert len(scheduler.running) <= max_num_seqs
        for sequence, start, end in slots:
            assert end > start
            assert chunked or end >= sequence.prompt_length
            for i in range(start, end):
                cache[sequence.blocks[i // BLOCK], i % BLOCK] = sequence.tokens[: i + 1]
        for sequence, _, end in slots:
            for i in range(end):
                assert cache[sequence.blocks[i // BLOCK], i % BLOCK] == sequence.tokens[: i + 1]
            if end == len(sequence.tokens):
                sequence.tokens.append(rng.randrange(2))
        for sequence in list(lengths):
            if len(sequence.tokens) == lengths[sequence] or rng.random() < 0.005:
                scheduler.remove(sequence)
                del lengths[sequence]
        if rng.random() < 0.1:
            cooled = pool.cool(keep=1)
            cache = {slot: prefix for slot, prefix in cache.items() if slot[0] not in cooled}
        held = Counter(block for sequence in scheduler.running for block in sequence.blocks)
        assert pool.num_held == len(held)
        assert pool.num_held + pool.num_cached + pool.num_free == capacity
        assert pool.num_cached <= idle_limit
    assert pool.num_held == 0


def test_one_budget_covers_decoding_first_and_then_a_prompt():
    scheduler = make(max_step_tokens=8)
    first = add(scheduler, range(3))
    scheduler.schedule()
    first.tokens.append(0)
    second = add(scheduler, range(100, 120))
    assert scheduler.schedule() == [(first, 3, 4), (second, 0, 7)]


def test_sequences_in_one_step_share_their_prefix():
    scheduler = make()
    first, second = add(scheduler, range(10)), add(scheduler, range(10))
    assert scheduler.schedule() == [(first, 0, 10), (second, 8, 10)]
    assert first.blocks[:2] == second.blocks[:2]


def test_the_youngest_is_preempted_and_goes_first_again():
    scheduler = make(capacity=2)
    old, young, queued = add(scheduler, [1] * 4), add(scheduler, [2] * 4), add(scheduler, [3])
    scheduler.schedule()
    old.tokens.append(0)
    young.tokens.append(0)
    assert scheduler.schedule() == [(old, 4, 5)]
    assert list(scheduler.waiting) == [young, queued]


def test_the_end_of_an_idle_prefix_is_evicted_first():
    scheduler = make(idle_limit=2)
    first = add(scheduler, range(17))
    scheduler.schedule()
    scheduler.remove(first)
    again = add(scheduler, range(17))
    assert scheduler.schedule() == [(again, 8, 17)]


def test_scoring_a_prompt_is_bounded_by_the_rows_of_logits():
    class Scored(Sequence):
        first_output = 0

    scheduler = make()
    plain = add(scheduler, range(50))
    scheduler.add(scored := Scored(list(range(50))))
    assert scheduler.schedule() == [(plain, 0, 50), (scored, 0, 7)]


def test_a_long_prompt_leaves_room_for_a_short_one_but_not_for_its_like():
    scheduler = make(max_step_tokens=16)
    long, twin = add(scheduler, range(100)), add(scheduler, range(100))
    assert scheduler.schedule() == [(long, 0, 16)]
    scheduler.remove(twin)
    short = add(scheduler, range(200, 210))
    assert scheduler.schedule() == [(long, 16, 24), (short, 0, 8)]
    assert scheduler.schedule() == [(long, 24, 38), (short, 8, 10)]
