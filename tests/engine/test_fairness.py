"""How long requests wait under loads that would starve them, counted in steps."""

import random
from itertools import count

import pytest

from tests.engine.test_scheduler import BLOCK, add, footprint_of, make
from tokenmill.arithmetic import ceil_div
from tokenmill.engine.job import Job

CONTEXT = 400
# The steps until a small request has a token: one for an older request, one to find no room, and one to make some.
MAX_WAIT = 3
MAX_WAIT_IN_TURNS = 8  # with one or two places, it has a turn in one step of four


class Simulation:
    """Runs a scheduler with no model. Every prompt is new unless it is asked for again."""

    def __init__(self, scheduler):
        self.scheduler, self.unfinished, self.num_steps, self.num_computed = scheduler, {}, 0, 0
        self._prompts = count(1)

    def submit(self, prompt, answer, prompts=1, n=1, priority=0):
        job, sequences = Job(priority), []
        for _ in range(prompts):
            mark = next(self._prompts)
            salt = mark.to_bytes(4) if n > 1 else None
            sequences += [add(self.scheduler, [mark] * prompt, job, answer, salt) for _ in range(n)]
        self.unfinished |= dict.fromkeys(sequences)
        return sequences

    def step(self):
        plan = self.scheduler.schedule()
        self.num_steps += 1
        assert len(plan) <= self.scheduler.max_num_seqs
        for sequence, start, end, _ in plan:
            self.num_computed += end - start
            if end == len(sequence.tokens):
                sequence.tokens.append(id(sequence) % 2**30)
            if len(sequence.tokens) == sequence.max_length:
                self.scheduler.remove(sequence)
                del self.unfinished[sequence]
        return [chunk.sequence for chunk in plan]

    def steps_until(self, condition, limit=100_000):
        for steps in range(limit):
            if condition():
                return steps
            self.step()
        raise AssertionError(f"not within {limit} steps")

    def steps_to_first_token(self, sequence):
        return self.steps_until(lambda: len(sequence.tokens) > sequence.prompt_length, 1000)

    def steps_to_finish(self, sequences=None):
        return self.steps_until(lambda: self.unfinished.keys().isdisjoint(sequences or self.unfinished))


def random_simulation(rng):
    budget, places = rng.choice([32, 64, 256]), rng.choice([1, 2, 5, 32])
    windows = rng.choice([(None,), (None, 40)])
    capacity = footprint_of(windows).blocks_for(CONTEXT, budget) * rng.choice([2, 4, 100])
    switches = {"prefix_caching": rng.random() < 0.7, "max_step_outputs": 32}
    return Simulation(make(capacity, capacity // 4, budget, places, windows, rng.choice([0, places + 2]), **switches))


def submit_greedy_load(simulation, rng):
    for _ in range(rng.randint(1, 3)):
        match rng.randrange(5):
            case 0:
                simulation.submit(rng.choice([1, 100]), 100, n=40)
            case 1:
                simulation.submit(rng.choice([1, 20]), rng.choice([1, 8]), prompts=200)
            case 2:
                simulation.submit(CONTEXT - 10, 10, prompts=rng.randint(1, 6))
            case 3:
                [simulation.submit(rng.randint(200, 300), 20) for _ in range(10)]
            case 4:
                [simulation.submit(rng.randint(1, 8), 100) for _ in range(40)]


@pytest.mark.parametrize("seed", range(30))
def test_a_small_request_starts_within_a_few_steps_and_large_ones_finish(seed):
    rng = random.Random(seed)
    simulation = random_simulation(rng)
    submit_greedy_load(simulation, rng)
    large, bound = list(simulation.unfinished), MAX_WAIT if simulation.scheduler.max_num_seqs > 2 else MAX_WAIT_IN_TURNS
    while not simulation.unfinished.keys().isdisjoint(large):  # with no end to the small ones
        for _ in range(rng.choice([0, 1, 30])):
            simulation.step()
        [small] = simulation.submit(rng.randint(1, 6), 3)
        assert simulation.steps_to_first_token(small) <= bound
        simulation.steps_to_finish([small])
        assert simulation.num_steps < 100_000


@pytest.mark.parametrize("seed", range(30))
def test_requests_that_outnumber_the_places_take_turns(seed):
    rng = random.Random(seed)
    places, num_requests = rng.randint(1, 6), rng.randint(7, 20)
    simulation = Simulation(make(10_000, 1000, 32, places))
    jobs = [simulation.submit(2, 500, n=rng.choice([1, 1, 9])) for _ in range(num_requests)]
    simulation.steps_until(lambda: all(len(sequences[0].tokens) > 2 for sequences in jobs), 3 * num_requests)
    last_turns = {sequences[0].job: simulation.num_steps for sequences in jobs}
    for _ in range(100):
        last_turns |= {sequence.job: simulation.num_steps for sequence in simulation.step()}
        assert simulation.num_steps - min(last_turns.values()) < ceil_div(num_requests, places)


def test_two_batches_share_the_places_equally():
    simulation = Simulation(make(10_000, 1000, 64, 8))
    first = simulation.submit(2, 300, prompts=100)
    simulation.steps_to_first_token(first[7])
    second = simulation.submit(2, 300, n=100)
    simulation.steps_to_first_token(second[3])
    assert sorted(sequence in first for sequence in simulation.step()) == [False] * 4 + [True] * 4


def test_a_long_prompt_is_not_starved_by_a_batch_of_short_ones():
    simulation = Simulation(make(10_000, 1000, 32, 8))
    simulation.submit(4, 1, prompts=4096)
    simulation.step()
    assert simulation.steps_to_first_token(simulation.submit(320, 10)[0]) <= 320 // 16 + MAX_WAIT


def test_a_request_as_large_as_the_cache_gets_past_endless_shorter_ones():
    simulation = Simulation(make(CONTEXT // BLOCK, 0, 32, 8))
    simulation.submit(20, 60)
    simulation.step()
    [large] = simulation.submit(CONTEXT - 4, 4)
    while large in simulation.unfinished:
        simulation.submit(4, 4), simulation.submit(20, 60)
        simulation.step()
        assert simulation.num_steps < 200


@pytest.mark.parametrize(("capacity", "places", "n"), [(10_000, 8, 1), (10_000, 8, 4), (130, 8, 1), (400, 4, 1)])
def test_an_even_load_keeps_the_steps_full_and_wastes_little(capacity, places, n):
    simulation = Simulation(make(capacity, capacity // 4, 32, places))
    for _ in range(64 // n):
        simulation.submit(48, 16, n=n)
    steps = simulation.steps_to_finish()
    least_tokens = 64 // n * 44 + 64 * (4 + 15)
    assert simulation.num_computed <= 1.05 * least_tokens
    assert steps <= 1.2 * max(least_tokens / 32, 64 * 18 / places)


def test_batches_keep_their_own_prefixes_in_a_tight_cache():
    simulation = Simulation(make(250, 250, 32, 32))
    for stem in range(1, 7):
        job = Job()
        for ending in range(16):
            simulation.unfinished[add(simulation.scheduler, [-stem] * 400 + [ending] * 4, job, answer=4)] = None
    simulation.steps_to_finish()
    assert simulation.num_computed == 6 * (400 + 16 * 7)


def test_a_short_chat_without_max_tokens_goes_before_long_prompts_in_a_full_cache():
    simulation = Simulation(make(4096, 0, 256, 64))
    for _ in range(30):
        simulation.submit(3000, 100_000)
    simulation.steps_until(lambda: simulation.num_steps == 100)
    assert simulation.steps_to_first_token(simulation.submit(20, 100_000)[0]) <= MAX_WAIT


def test_the_lowest_priority_number_starts_first_and_the_highest_waits_for_a_place():
    simulation = Simulation(make(10_000, 1000, 32, 1))
    [running] = simulation.submit(4, 20)
    simulation.step()
    [later], [sooner], [urgent] = (simulation.submit(4, 4, priority=priority) for priority in (5, 1, -1))
    order = []
    while simulation.unfinished:
        before = set(simulation.unfinished)
        simulation.step()
        order += before - simulation.unfinished.keys()
    assert order == [urgent, running, sooner, later]
