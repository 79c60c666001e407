"""Tokens that a grammar forces take no step of their own, and are like any others in all else."""

import random

import pytest

from tests.support.checkpoints import reference_logprobs, reference_model
from tests.support.drafts import ScriptedProposer
from tests.support.scripted import assert_settles
from tokenmill import LLM, SamplingParams, StructuredOutputsParams

SENTENCE = "The lighthouse keeper climbed the long stairs"
PATTERN = StructuredOutputsParams(regex=f"[ab]: {SENTENCE} [0-9] times, and then slept")


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny, kv_cache_dtype="f32", max_num_batched_tokens=5) as llm:
        yield llm


def generate(llm, **fields):
    return llm.generate("Hi", SamplingParams(**{"seed": 1, "structured_outputs": PATTERN} | fields))[0]


def test_they_take_no_step_each(tiny, monkeypatch):
    with LLM(tiny) as llm:
        backend, steps = llm._model.engine.backend, []
        forward = backend.forward
        monkeypatch.setattr(backend, "forward", lambda chunks: steps.append(chunks) or forward(chunks))
        [output] = generate(llm).outputs
    assert (output.text[3:].startswith(SENTENCE), output.text.endswith("slept"), output.finish_reason) == (
        True,
        True,
        "stop",
    )
    assert len(steps) <= 5 < len(output.token_ids) / 3


def test_they_get_logprobs_and_the_answer_is_the_same(llm, tiny):
    result = generate(llm, logprobs=2)
    [output], expected = (
        result.outputs,
        reference_logprobs(reference_model(tiny), result.prompt_token_ids + result.outputs[0].token_ids),
    )
    assert output.token_ids == generate(llm).outputs[0].token_ids
    for row, token, truth in zip(
        output.logprobs, output.token_ids, expected[len(result.prompt_token_ids) - 1 : -1], strict=True
    ):
        assert row[token].logprob == pytest.approx(truth[token], abs=2e-3)


@pytest.mark.parametrize("logprobs", [None, 0])
def test_limits_and_stops_fall_inside_them(llm, logprobs):
    [whole] = generate(llm).outputs
    for limit in range(1, len(whole.token_ids) + 1):
        [cut] = generate(llm, max_tokens=limit, logprobs=logprobs).outputs
        assert (cut.token_ids, cut.finish_reason == "stop") == (whole.token_ids[:limit], limit == len(whole.token_ids))
    [stopped] = generate(llm, stop=" climbed", logprobs=logprobs).outputs
    assert (stopped.text[3:], stopped.token_ids) == ("The lighthouse keeper", whole.token_ids[:6])
    assert_settles(llm)


def test_an_open_ended_grammar_ends_on_the_end_token_whatever_else_is_asked(llm):
    digits = StructuredOutputsParams(regex="[0-9]+")
    [output] = generate(llm, structured_outputs=digits, logit_bias={2: 100}, ignore_eos=True, min_tokens=5).outputs
    assert (output.text.isdigit(), output.token_ids[1:], output.finish_reason) == (True, [2], "stop")


def test_choices_and_batch_mates_do_not_share_a_grammars_state(llm):
    params = SamplingParams(n=4, seed=3, structured_outputs={"choice": ["red fox", "red hen", "blue jay"]})
    [alone] = llm.generate("Hi", params)
    assert {output.text for output in alone.outputs} <= {"red fox", "red hen", "blue jay"}
    assert llm.generate(["Other", "Hi"], [SamplingParams(max_tokens=9), params])[1].outputs == alone.outputs


@pytest.mark.parametrize("logprobs", [None, 1])
def test_a_draft_is_verified_under_the_masks_that_its_tokens_lead_to(tiny, logprobs):
    rng = random.Random(0)
    pattern = StructuredOutputsParams(regex="([a-c]{1,4}, then the keeper [0-9]{1,3}; ){4}[x-z]+")
    every = [
        SamplingParams(seed=seed, structured_outputs=pattern, logprobs=logprobs, max_tokens=60, frequency_penalty=1)
        for seed in range(8)
    ]
    with LLM(tiny) as llm:
        expected = [result.outputs for result in llm.generate(["Hi"] * 8, every)]

    def guess(sequence, length):
        draft = expected[sequence.seed][0].token_ids[len(sequence.tokens) - sequence.prompt_length :][:length]
        if draft and rng.random() < 0.5:
            draft[rng.randrange(len(draft))] = rng.randrange(1000)
        return draft

    with LLM(tiny, speculative_config={"method": "ngram", "num_speculative_tokens": 12}) as llm:
        ScriptedProposer(llm, guess)
        assert [result.outputs for result in llm.generate(["Hi"] * 8, every)] == expected
        drafts, drafted, accepted = llm._model.engine.stats().acceptance
        assert drafted > accepted > 2 * drafts
        assert_settles(llm)
