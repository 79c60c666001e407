"""Runs random requests under random schedules, and requires the answers that they get alone."""

from tests.support.drafts import steady_clock
from tests.support.scripted import assert_settles, scheduler_of
from tokenmill import LLM, SamplingParams
from tokenmill.engine.protocol import Acceptance


def answers(llm, requests):
    prompts, params, names = zip(*requests, strict=True)
    results = llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, lora=names)
    return [(result.outputs, result.prompt_logprobs) for result in results]


def random_requests(rng):
    stems = [rng.choices(range(3, 1000), k=280) for _ in range(2)]
    requests = []
    for _ in range(8):
        ids = rng.choice(stems)[: rng.randint(0, 280)] + rng.choices(range(3, 1000), k=rng.randint(1, 20))
        sampling = {"seed": rng.getrandbits(64), "top_p": rng.choice([1, 0.9]), "n": rng.randint(1, 2)}
        params = SamplingParams(
            **rng.choice([{"temperature": 0}, sampling]),
            max_tokens=rng.randint(20, 80),
            ignore_eos=True,
            frequency_penalty=rng.choice([0, 0.5]),
            logprobs=2,
            prompt_logprobs=rng.choice([None, None, 1]),
        )
        requests.append((ids, params))
    return requests


def check_schedules(model, rng, speculation=None, prepare=None, requests=None, **common):
    """The runs alone draft nothing, and the others draft by default or as `speculation` says.

    `prepare` gets each of those engines, the requests and their answers.
    """
    names = [None, *common.get("lora_modules", ())]
    requests = [(*own, names[i % len(names)]) for i, own in enumerate(requests or random_requests(rng))]
    alone = {"threads": 1, "max_num_seqs": 1, "enable_prefix_caching": False, "enable_chunked_prefill": False}
    with LLM(model, **common, **alone, kv_cache_tokens=512, enable_speculation=False) as llm:
        expected = [answers(llm, [request])[0] for request in requests]
        footprint = llm._model.engine.backend.footprint
    block_bytes, common = footprint.block_bytes, common | {"speculative_config": speculation}
    if speculation:  # a draft's cache is part of the size
        with LLM(model, **common, max_num_seqs=1, kv_cache_memory_bytes=2**26) as llm:
            block_bytes = 2**26 // scheduler_of(llm).cache.blocks.pool.capacity

    preemptions = cache_hits = 0
    acceptances = []
    for room in (1, 1, 1.3, 16):
        step_tokens = rng.choice([3, 7, 33, 130, 700])
        options = {
            "threads": rng.randint(1, 5),
            "max_num_batched_tokens": step_tokens,
            "max_num_seqs": rng.randint(3, 16),
            "kv_cache_memory_bytes": int(room * footprint.blocks_for(384, step_tokens)) * block_bytes,
        }
        with LLM(model, **common, **options) as llm:
            if not speculation:
                steady_clock(llm)
            if prepare:
                prepare(llm, requests, expected)
            for _ in range(2):
                order = rng.sample(range(len(requests)), len(requests))
                assert answers(llm, [requests[i] for i in order]) == [expected[i] for i in order], options
                assert_settles(llm)
            preemptions += llm._model.engine.stats().num_preemptions
            acceptances.append(llm._model.engine.stats().acceptance)
            again = [{"prompt_token_ids": ids} for ids, *_ in requests]
            cache_hits += sum(r.num_cached_tokens for r in llm.generate(again, SamplingParams(max_tokens=1)))
    assert preemptions
    assert cache_hits
    acceptance = Acceptance(*map(sum, zip(*acceptances, strict=True)))
    if not speculation and any(params.best_of == 1 for _, params, _ in requests):
        assert acceptance.drafted_tokens > acceptance.accepted_tokens > 0
    return acceptance
