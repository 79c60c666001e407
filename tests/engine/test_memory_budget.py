"""Several models, and their requests, in one process's memory."""

import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.engine.test_fairness import Simulation
from tests.engine.test_scheduler import BLOCK, make
from tests.support.scripted import assert_settles, scheduler_of, wait_until
from tokenmill import LLM, SamplingParams
from tokenmill.backends.cpu import backend
from tokenmill.engine.cache import memory_budget, opening
from tokenmill.engine.cache.memory_budget import USABLE_SHARE, MemoryBudget

BLOCKS = 200  # of one byte each


@pytest.fixture
def requests(monkeypatch):
    monkeypatch.setattr(memory_budget, "REQUEST_MEMORY", memory := SimpleNamespace(limit=0, held_bytes=0))
    return memory


class Model(Simulation):
    """Could fill the whole budget by itself."""

    def __init__(self, budget):
        super().__init__(make(BLOCKS, BLOCKS, 32, 8))
        self.cache = self.scheduler.cache
        self.cache.claim = budget.join(round(BLOCKS / USABLE_SHARE) + 1, 0, BLOCKS // 2)
        self.pool = self.cache.blocks.pool

    def step(self):
        plan = super().step()
        self.cache.evict_over_budget()
        return plan


@pytest.mark.parametrize("seed", range(40))
def test_models_stay_within_the_budget_and_all_their_requests_end(seed, requests):
    rng, budget = random.Random(seed), MemoryBudget()
    models = [Model(budget) for _ in range(rng.randint(2, 4))]
    for model in models:
        for _ in range(rng.randint(1, 5)):
            model.submit(rng.choice([4, 100, BLOCKS * BLOCK // 2 - 50]), 50, prompts=rng.randint(1, 3))
    for _ in range(30_000):
        rng.choice(models).step()
        assert sum(model.pool.num_resident for model in models) <= BLOCKS
        if not any(model.unfinished for model in models):
            return
    pytest.fail("a request never ended")


def test_a_busy_model_makes_way_for_another(requests):
    budget = MemoryBudget()
    busy, other = Model(budget), Model(budget)
    busy.submit(80, 200, prompts=50)
    busy.steps_until(lambda: busy.scheduler.admission.num_preemptions)
    [small] = other.submit(20, 4)
    for model in (other, busy, other, busy, other):
        model.step()
    assert len(small.tokens) > 20


def test_sequences_are_preempted_as_requests_take_memory_but_one_context_stays(requests):
    model = Model(MemoryBudget())
    model.submit(80, 200, prompts=8)
    model.steps_until(lambda: model.pool.num_held > 0.8 * BLOCKS)
    requests.held_bytes = 10 * BLOCKS
    model.step()
    assert 0 < model.pool.num_resident <= BLOCKS // 2
    model.steps_to_finish()


def test_an_idle_engine_gives_up_its_cached_blocks_and_answers_do_not_change(tiny, requests, monkeypatch):
    prompts = [{"prompt_token_ids": [3 + number] * 200} for number in range(12)]
    params = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
    options = {"max_model_len": 256, "max_num_seqs": 16, "threads": 1}
    with LLM(tiny, **options) as llm:
        expected = [result.outputs for result in llm.generate(prompts, params)]
        claim, footprint = scheduler_of(llm).cache.claim, llm._model.engine.backend.footprint
    room = 80 * footprint.padded_block_bytes
    monkeypatch.setattr(opening, "MEMORY_BUDGET", budget := MemoryBudget())
    monkeypatch.setattr(backend, "available_memory", lambda: 2 * claim.fixed_bytes + room)
    with LLM(tiny, **options) as first, LLM(tiny, **options) as second, ThreadPoolExecutor() as threads:
        for llms in ([first], [second], [first, second]):
            for results in threads.map(lambda llm: llm.generate(prompts, params), llms):
                assert [result.outputs for result in results] == expected
            wait_until(lambda: budget.cache_bytes <= room)
        assert_settles(first)
    assert not budget._claims


def test_the_padding_of_blocks_is_budgeted(tiny, monkeypatch):
    monkeypatch.setattr(backend, "available_memory", lambda: 2**26)
    with LLM(tiny) as llm:
        kv_pool = llm._model.engine.backend._kv_pool
        assert kv_pool.stride > kv_pool.block_bytes
        assert len(kv_pool._pages) <= USABLE_SHARE * 2**26
