"""Real weights, against transformers in float32."""

import inspect
import textwrap

import numpy as np
import pytest

from tests.support.checkpoints import SMOL, reference_logprobs, reference_model, worst_error
from tokenmill import LLM, SamplingParams

PROMPTS = [
    "The capital of France is",
    "Once upon a time",
    "def fibonacci(n):",
    "Water boils at",
    "Dear hiring manager,",
    "The three laws of motion are",
    "SELECT name FROM",
    "To bake bread, first",
    "In 1969,",
    "Le petit chat",
    "1, 1, 2, 3, 5, 8,",
    "A lighthouse is",
    "#include <stdio.h>\n",
    "Q: Why is the sky blue?\nA:",
    "The stock market today",
    "My favourite animal 🦦 is",
    "Photosynthesis converts",
    '{"name": "',
    "Roses are red,",
    "The difference between a virus and a bacterium",
]


@pytest.fixture(scope="module")
def reference():
    return reference_model(SMOL)


@pytest.fixture(scope="module")
def exact():
    with LLM(SMOL, kv_cache_dtype="f32") as llm:
        yield llm


@pytest.fixture(scope="module")
def long_text(tokenizer):
    ids = tokenizer.encode(inspect.getsource(textwrap))
    assert len(ids) > 2100
    return ids


def test_logprobs_match_past_2000_tokens(exact, reference, long_text):
    params = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True, logprobs=5, prompt_logprobs=5)
    [result] = exact.generate({"prompt_token_ids": long_text[:2100]}, params)
    error = worst_error(result, reference)
    print(f"worst logprob error {error:.2g}")
    assert error < 2e-3


def test_greedy_text_matches(exact, reference):
    near_ties = 0
    for result in exact.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=64, ignore_eos=True)):
        ids = result.outputs[0].token_ids
        rows = reference_logprobs(reference, result.prompt_token_ids + ids[:-1])[-64:]
        shortfall = rows.max(1) - rows[np.arange(64), ids]
        assert shortfall.max() < 2e-3
        near_ties += np.count_nonzero(shortfall)
    print(f"{near_ties} near-ties")


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({}, 1e-4),
        ({"kv_cache_dtype": "u8"}, 0.002),
        ({"weight_format": "int8"}, 0.01),
        ({"weight_format": "int4"}, 0.15),
    ],
    ids=str,
)
def test_rounding_costs_little(reference, long_text, options, limit):
    with LLM(SMOL, **options) as llm:
        params = SamplingParams(max_tokens=0, prompt_logprobs=200)
        [result] = llm.generate({"prompt_token_ids": long_text[:300]}, params)
    expected = reference_logprobs(reference, long_text[:299])
    divergences = []
    for row, truth in zip(result.prompt_logprobs[1:], expected, strict=True):
        ratios = np.array([entry.logprob for entry in row.values()]) - truth[list(row)]
        divergences.append(np.exp(truth[list(row)]) @ (np.expm1(ratios) - ratios))  # KL's terms, each >= 0
    assert np.mean(divergences) < limit
