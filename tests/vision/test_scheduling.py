"""Images among other work: the same answers, no freeze, and no encoding twice."""

import random
from dataclasses import replace

import pytest

from tests.support.drafts import always_draft
from tests.support.scripted import assert_settles, scheduler_of, wait_until
from tests.support.vision import asking, noise, saved
from tokenmill import LLM, GenerationError, SamplingParams

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=1)
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}


def encoding_of(llm):
    return llm._model.engine.core.runner.image_encoder


def answers(llm, requests):
    return [(result.outputs, result.prompt_logprobs) for result in llm.chat(*map(list, zip(*requests, strict=True)))]


@pytest.mark.parametrize("kind", ["idefics3", "gemma3", "qwen3_vl", "qwen3_5"])
def test_the_same_answer_under_any_schedule(vision_model, kind):
    rng = random.Random(kind)
    images = [saved(noise(*size, seed)) for seed, size in enumerate([(40, 20), (40, 20), (70, 30), (30, 9)])]
    requests = []
    for _ in range(9):
        messages = asking("word " * rng.randint(0, 12), *rng.choices(images, k=rng.randint(0, 2)))
        extras = rng.choice([{}, {"prompt_logprobs": 1}, {"temperature": 1, "seed": 3, "n": 2}, {"best_of": 2}])
        requests.append((messages, replace(GREEDY, max_tokens=rng.randint(20, 60), **extras)))
    with LLM(vision_model(kind), threads=1, max_num_seqs=1, enable_prefix_caching=False) as llm:
        expected = [answers(llm, [request])[0] for request in requests]
        footprint = llm._model.engine.backend.footprint

    preemptions = 0
    for step_tokens, room, speculation in ((5, 1, None), (37, 1, NGRAM), (300, 1, None), (20, 9, NGRAM)):
        blocks = room * footprint.blocks_for(352, step_tokens + 36)
        options = {"max_num_batched_tokens": step_tokens, "kv_cache_memory_bytes": blocks * footprint.block_bytes}
        with LLM(vision_model(kind), threads=rng.randint(1, 3), speculative_config=speculation, **options) as llm:
            encoding_of(llm)._encoder.max_rows = rng.choice([7, 50, 1024])
            encoding_of(llm)._cache.max_bytes = rng.choice([1, 2**30]) if room > 1 else 2**30
            if speculation:
                always_draft(llm)
            for _ in range(2):
                order = rng.sample(range(len(requests)), len(requests))
                assert answers(llm, [requests[i] for i in order]) == [expected[i] for i in order], options
                assert_settles(llm)
            preemptions += scheduler_of(llm).admission.num_preemptions
    assert preemptions


def test_images_are_known_by_their_content(vision_model):
    with LLM(vision_model("qwen3_vl")) as llm:
        [first] = llm.chat(asking("What is it?", noise(64, 64)), GREEDY)
        [again] = llm.chat(asking("What colour is it?", noise(64, 64)), GREEDY)
        [moved] = llm.chat([{"role": "system", "content": "Be brief."}, *asking("And?", noise(64, 64))], GREEDY)
        assert (encoding_of(llm).num_encoded, again.num_cached_tokens, moved.num_cached_tokens) == (1, 64, 0)
        [other] = llm.chat(asking("What is it?", noise(64, 64, seed=1)), GREEDY)
        assert other.prompt_token_ids == first.prompt_token_ids
        assert (encoding_of(llm).num_encoded, other.num_cached_tokens) == (2, 0)
        assert other.outputs != first.outputs
        assert llm.generate({"prompt_token_ids": first.prompt_token_ids}, GREEDY)[0].num_cached_tokens == 0


def test_features_stay_within_their_limit(vision_model):
    with LLM(vision_model("gemma3")) as llm:
        llm.chat(asking("Hi", noise(9, 9)), GREEDY)
        encoding = encoding_of(llm)
        encoding._cache.max_bytes = 2 * sum(rows.nbytes for rows in encoding._cache.features.values())
        llm.chat([asking("Hi", noise(9, 9, seed)) for seed in range(1, 7)], GREEDY)
        assert len(encoding._cache.features) == 2
        llm._model.engine.reset_prefix_cache()
        wait_until(lambda: not encoding._cache.features)


def test_other_streams_go_on_between_pieces(vision_model, monkeypatch):
    with LLM(vision_model("idefics3")) as llm:
        encoder, backend, events = encoding_of(llm)._encoder, llm._model.engine.backend, []
        for owner, name in ((encoder, "run"), (backend, "forward")):
            real = getattr(owner, name)
            monkeypatch.setattr(owner, name, lambda *given, name=name, real=real: events.append(name) or real(*given))
        llm.chat([asking("Hi", noise(50, 50)), asking("Hi")], [GREEDY, replace(GREEDY, max_tokens=400)])
    assert events.count("run") == 5 * 5
    assert "run run" not in " ".join(events)


def test_a_request_may_leave_or_fail_while_it_is_encoded(vision_model, monkeypatch):
    with LLM(vision_model("idefics3")) as llm:
        engine, encoding = llm._model.engine, encoding_of(llm)
        expected = llm.chat(asking("Hi", noise(50, 50)), GREEDY)[0].outputs
        engine.reset_prefix_cache()
        [prepared], waiting = llm._prepare_chats(asking("Hi", noise(50, 50)), GREEDY, None, {}), []
        with monkeypatch.context() as patch:
            real = encoding._encoder.run

            def leave(*given):
                waiting.append(engine.stats().num_waiting)
                engine.abort([prepared.request.id])
                return real(*given)

            patch.setattr(encoding._encoder, "run", leave)
            engine.submit([prepared.request], pytest.fail)
            wait_until(lambda: waiting and not engine.stats().num_waiting)
            assert waiting == [1]
            patch.setattr(encoding._encoder, "run", lambda *_: 1 / 0)
            other = llm.stream("Hi", replace(GREEDY, max_tokens=300))
            next(other)
            with pytest.raises(GenerationError, match="division"):
                llm.chat(asking("Hi", noise(50, 50)), GREEDY)
            assert list(other)[-1].finish_reason == "length"
        assert llm.chat(asking("Hi", noise(50, 50)), GREEDY)[0].outputs == expected
