"""Beam search against transformers', and under any schedule."""

import random

import pytest
import torch

from tests.support.checkpoints import SMOL, edit_json, reference_model
from tests.support.drafts import always_draft
from tests.support.families import save_family
from tests.support.schedules import check_schedules
from tests.support.scripted import assert_settles, scheduler_of
from tokenmill import LLM, InvalidInputError, SamplingParams

_KEYS = {"best_of": "num_beams", "n": "num_return_sequences", "max_tokens": "max_new_tokens"}
_KEYS |= {"min_tokens": "min_new_tokens"}


def assert_matches(llm, reference, prompt, ends, **fields):
    [result] = llm.generate({"prompt_token_ids": prompt}, SamplingParams(**fields))
    settings = {_KEYS.get(name, name): value for name, value in fields.items()}
    rows = reference.generate(torch.tensor([prompt]), do_sample=False, eos_token_id=ends, pad_token_id=-1, **settings)
    expected = [[token for token in row[len(prompt) :] if token >= 0] for row in rows.tolist()]
    assert [output.token_ids for output in result.outputs] == expected
    return result.outputs


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_5"])
def test_beams_match_transformers(tmp_path, family):
    rng, ends = random.Random(family), [2, *range(10, 50)]  # so many that beams end at all lengths
    edit_json(save_family(tmp_path, family) / "generation_config.json", eos_token_id=ends)
    reference, reasons = reference_model(tmp_path), set()
    with LLM(tmp_path, kv_cache_dtype="f32") as llm:
        for penalty in (1.0, 0.0, 2.0, -0.5, 1.0, 0.7):
            width = rng.randint(2, 6)
            fields = {"best_of": width, "n": rng.randint(1, width), "length_penalty": penalty, "max_tokens": 20}
            fields |= rng.choice([{}, {"min_tokens": 6}, {"repetition_penalty": 1.5}])
            outputs = assert_matches(llm, reference, rng.choices(range(50, 1000), k=rng.randint(1, 50)), ends, **fields)
            reasons |= {output.finish_reason for output in outputs}
        assert_settles(llm)
    assert reasons == {"stop", "length"}


def test_on_real_weights(tokenizer):
    prompt = tokenizer.encode("<|im_start|>user\nName a river.<|im_end|>\n<|im_start|>assistant\n")
    with LLM(SMOL, kv_cache_dtype="f32") as llm:
        outputs = assert_matches(llm, reference_model(SMOL), prompt, [2], best_of=4, n=3, max_tokens=24)
    assert [output.text for output in outputs] == [
        tokenizer.decode(output.token_ids).removesuffix("<|im_end|>") for output in outputs
    ]


def beam_requests(rng):
    stem = rng.choices(range(3, 1000), k=300)
    every = [SamplingParams(best_of=width, n=2, max_tokens=24, logprobs=1, prompt_logprobs=0) for width in (2, 3, 7)]
    every += [SamplingParams(best_of=4, max_tokens=30, frequency_penalty=1), SamplingParams(seed=1, max_tokens=70)]
    return [(stem[: rng.randint(200, 300)], params) for params in every]


@pytest.mark.parametrize("family", ["gemma2", "qwen3_5"])
def test_whatever_the_schedule(tmp_path, family):
    rng = random.Random(family)
    speculation = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}
    extras = (speculation, always_draft) if family == "gemma2" else ()
    check_schedules(save_family(tmp_path, family), rng, *extras, requests=beam_requests(rng))


def test_logprobs_are_those_of_the_answer(smol):
    [found] = smol.generate("The sea is", SamplingParams(best_of=3, n=3, max_tokens=9, logprobs=2, stop=[","]))
    for output in found.outputs:
        ids = {"prompt_token_ids": found.prompt_token_ids + output.token_ids}
        [scored] = smol.generate(ids, SamplingParams(max_tokens=0, prompt_logprobs=2))
        assert output.logprobs == scored.prompt_logprobs[len(found.prompt_token_ids) :]
        assert "," not in output.text
    merits = [output.cumulative_logprob / len(output.token_ids) for output in found.outputs]
    assert merits == sorted(merits, reverse=True)


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize("fields", [{"best_of": 6}, {"n": 6}])
def test_the_prompt_is_computed_and_held_once(tiny, fields, caching):
    with LLM(tiny, enable_prefix_caching=caching) as llm:
        backend, pool, steps = llm._model.engine.backend, scheduler_of(llm).cache.blocks.pool, []
        forward = backend.forward
        backend.forward = lambda chunks: (
            steps.append((sum(len(chunk.tokens) for chunk in chunks), pool.num_held)) or forward(chunks)
        )
        params = SamplingParams(**fields, max_tokens=10, ignore_eos=True)
        llm.generate({"prompt_token_ids": [5] * 161}, params)
        assert sum(tokens for tokens, _ in steps) <= 160 + 6 * 10
        assert max(held for _, held in steps) == 10 + 6
        assert bool(llm.generate({"prompt_token_ids": [5] * 161}, params)[0].num_cached_tokens) == caching
        assert_settles(llm)


def test_a_stream_gets_whole_answers_and_can_be_cancelled(smol):
    params = SamplingParams(best_of=3, n=2, max_tokens=5)
    assert [delta.text for delta in smol.stream("Hi", params)] == [
        output.text for output in smol.generate("Hi", params)[0].outputs
    ]
    assert [
        output.token_ids for output in smol.generate("Hi", SamplingParams(best_of=2, n=2, max_tokens=0))[0].outputs
    ] == [[]] * 2
    [endless] = smol._prepare_prompts("Hi", SamplingParams(best_of=3, ignore_eos=True), None)
    smol._model.engine.submit([endless.request], lambda _: None)
    smol.generate("Hi", params)
    smol._model.engine.abort([endless.request.id])
    assert_settles(smol)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"best_of": 21}, "`best_of_limit` is 20"),
        ({"best_of": 2, "n": 3}, "must not exceed best_of"),
        ({"length_penalty": 2}, "applies to beam search"),
        ({"best_of": 2, "logit_bias": {5: 1}}, "logit_bias cannot be used with beam search"),
        ({"best_of": 2, "structured_outputs": {"regex": "a"}}, "structured_outputs cannot be used"),
        ({"best_of": 2, "presence_penalty": -1}, "presence_penalty must be at least 0"),
    ],
)
def test_what_beams_cannot_do_is_refused(smol, fields, message):
    with pytest.raises(InvalidInputError, match=message):
        smol.generate("Hi", SamplingParams(**fields))
