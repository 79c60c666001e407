"""Runs random requests under random schedules, and requires the answers that they get alone."""

from queue import SimpleQueue

from tests.support.disk import CAP, disk_stats, flush
from tests.support.drafts import steady_clock
from tests.support.scripted import assert_settles, scheduler_of
from tokenmill import LLM, SamplingParams
from tokenmill.engine.protocol import Acceptance


def answers(llm, requests):
    prompts, params, names = zip(*requests, strict=True)
    results = llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, lora=names)
    return [(result.outputs, result.prompt_logprobs) for result in results]


def random_requests(rng, least_shared=0):
    stems = [rng.choices(range(3, 1000), k=280) for _ in range(2)]
    requests = []
    for _ in range(8):
        ids = rng.choice(stems)[: rng.randint(least_shared, 280)] + rng.choices(range(3, 1000), k=rng.randint(1, 20))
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


def check_schedules(model, rng, speculation=None, prepare=None, requests=None, rooms=(1, 1, 1.3, 16), **common):
    """The runs alone draft nothing, and the others draft by default or as `speculation` says.

    `prepare` gets each of those engines, the requests and their answers. Each has one of `rooms`, in longest sequences.
    """
    names = [None, *common.get("lora_modules", ())]
    requests = [(*request, names[i % len(names)]) for i, request in enumerate(requests or random_requests(rng))]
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
    for room in rooms:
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


def check_restarts(model, rng, **common):
    """Engines that share a disk stop at random points, and have too little memory to keep more than one prompt."""
    requests = [(*request, None) for request in random_requests(rng, least_shared=250)]
    with LLM(model, **common, threads=1, max_num_seqs=1, enable_prefix_caching=False, enable_speculation=False) as llm:
        expected = [answers(llm, [request])[0] for request in requests]
        for (ids, params, _), (outputs, _) in list(zip(requests, expected, strict=True))[:4]:  # next turns
            requests.append((ids + outputs[0].token_ids + [7, 8], params, None))
            expected += answers(llm, requests[-1:])
        footprint = llm._model.engine.backend.footprint

    hits_after_restart = hits_after_eviction = 0
    for _ in range(6):
        step_tokens = rng.choice([7, 33, 130, 700])
        options = {
            "threads": rng.randint(1, 3),
            "max_num_batched_tokens": step_tokens,
            "max_num_seqs": rng.randint(3, 16),
            "kv_cache_memory_bytes": int(rng.choice([1, 1.3]) * footprint.blocks_for(480, step_tokens))
            * footprint.block_bytes,
        }
        with LLM(model, **common, **options, prefix_cache_disk=CAP) as llm:
            steady_clock(llm)
            order = rng.sample(range(len(requests)), rng.randint(2, 6))
            assert answers(llm, [requests[i] for i in order]) == [expected[i] for i in order], options
            hits_after_restart += (hit_tokens := disk_stats(llm).hit_tokens)
            flush(llm)
            for _ in range(6):  # which also pushes out the blocks of windows
                llm.generate({"prompt_token_ids": rng.choices(range(3, 1000), k=250)}, SamplingParams(max_tokens=1))
            assert answers(llm, [requests[i] for i in order[:2]]) == [expected[i] for i in order[:2]], options
            hits_after_eviction += disk_stats(llm).hit_tokens - hit_tokens
            assert_settles(llm)

            updates, unfinished = SimpleQueue(), rng.sample(requests, 3)
            for ids, params, _ in unfinished:
                prepared = llm._model.prepare_prompt({"prompt_token_ids": ids}, params, streamed=True)
                llm._model.engine.submit([prepared.request], updates.put)
            for _ in range(rng.choice([0, 1, 50])):
                updates.get(timeout=60)
    assert hits_after_restart
    assert hits_after_eviction
