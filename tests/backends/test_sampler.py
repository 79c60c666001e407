import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import TypicalLogitsWarper

from tests.support import llama_samplers
from tests.support.llama_cpp import needs_llama_cpp
from tests.support.native import TIERS, Rig
from tokenmill.backends.backend import SampleRequest
from tokenmill.backends.cpu import _native

NEUTRAL = {
    "temperature": 1.0,
    "top_p": 1.0,
    "min_p": 0.0,
    "top_k": 0,
    "typical_p": 1.0,
    "top_n_sigma": 0.0,
    "xtc_probability": 0.0,
    "xtc_threshold": 0.1,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "logit_bias": [],
    "seed": 0,
    "choice": 0,
}


def sample(logits, count=1, tier=TIERS[0], top_logprobs=-1, banned=(), history=(), prompt_length=0, **settings):
    rig = Rig(tier, max_tokens=1)
    tensor = rig.input(np.array([logits], np.float32))
    rig.run(tensor, [0])
    sampler = _native.Sampling(**NEUTRAL | settings)
    requests = [SampleRequest(0, sampler, 0, i, top_logprobs, banned, history, prompt_length) for i in range(count)]
    return _native.sample(rig.program, tensor, requests)


def tokens(*arguments, **settings):
    return [result[0] for result in sample(*arguments, **settings)]


def distribution(logits, temperature, top_k, top_p, min_p, typical_p, top_n_sigma, xtc_probability, xtc_threshold):
    weights = np.exp((logits - logits.max()).astype(np.float64) / temperature)
    weights[weights < min_p] = 0
    if top_n_sigma:
        weights[logits < logits.max() - top_n_sigma * logits.std()] = 0
    order = np.argsort(-weights, kind="stable")
    weights[order[top_k or len(order) :]] = 0
    information = -np.log(np.maximum(weights / weights.sum(), 1e-300))
    entropy = np.average(information, weights=weights)
    for ranking, mass in ((np.argsort(np.abs(information - entropy)), typical_p), (order, top_p)):
        before = np.cumsum(weights[ranking]) - weights[ranking]
        weights[ranking[before >= mass * weights.sum()]] = 0
    excluded = weights.copy()
    excluded[order[weights[order] >= xtc_threshold * weights.sum()][:-1]] = 0
    return (1 - xtc_probability) * weights / weights.sum() + xtc_probability * excluded / excluded.sum()


@pytest.mark.parametrize("tier", TIERS)
@settings(max_examples=50)
@given(
    size=st.integers(1, 400),
    temperature=st.sampled_from([0.3, 1.0, 2.5]),
    top_k=st.sampled_from([0, 0, 1, 5, 1000]),
    top_p=st.sampled_from([1.0, 0.95, 0.5, 1e-6]),
    min_p=st.sampled_from([0.0, 0.0, 0.1, 1.0]),
    typical_p=st.sampled_from([1.0, 1.0, 0.9, 0.3, 1e-6]),
    top_n_sigma=st.sampled_from([0.0, 0.0, 0.6, 2.5]),
    xtc_probability=st.sampled_from([0.0, 0.0, 0.3, 1.0]),
    xtc_threshold=st.sampled_from([0.01, 0.1, 0.6]),
)
def test_samples_follow_the_filtered_distribution(tier, size, **settings):
    logits = 2 * np.random.default_rng(size).standard_normal(size, np.float32)
    expected = 4000 * distribution(logits, **settings)
    counts = np.bincount(tokens(logits, 4000, tier, seed=size, **settings), minlength=size)
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) <= 5 * np.sqrt(expected) + 3).all()


def assert_keeps_only(kept, logits, **settings):
    """The noise is the same, so the samples are those from the kept tokens alone. Every setting is in `settings`."""
    plain = {"temperature": settings["temperature"], "banned": np.flatnonzero(~kept).tolist()}
    assert tokens(logits, 300, **settings) == tokens(logits, 300, **plain), settings


@pytest.mark.parametrize("typical_p", [0.05, 0.5, 0.95])
def test_typical_p_keeps_what_transformers_keeps(typical_p):
    for seed, temperature in enumerate([0.5, 1.0, 1.7] * 4):
        logits = 3 * np.random.default_rng(seed).standard_normal(500, np.float32)
        kept = TypicalLogitsWarper(typical_p)(None, torch.tensor(logits[None] / temperature))[0].isfinite().numpy()
        assert_keeps_only(kept, logits, temperature=temperature, typical_p=typical_p)


@needs_llama_cpp
def test_the_filters_keep_what_those_of_llama_cpp_keep_in_the_documented_order():
    rng = np.random.default_rng(0)
    for _ in range(150):
        chain = {
            "top_n_sigma": ("top_n_sigma", rng.choice([0, 0, 1, 2.5])),
            "temperature": ("temp", rng.choice([0.6, 1, 1.8])),
            "min_p": ("min_p", rng.choice([0, 0, 0.02]), 0),
            "top_k": ("top_k", int(rng.choice([0, 0, 40]))),
            "typical_p": ("typical", rng.choice([1, 0.9, 0.4]), 0),
            "top_p": ("top_p", rng.choice([1, 0.9]), 0),
            "xtc_threshold": ("xtc", 1, rng.choice([0.02, 0.1, 0.6]), 0, 0),
        }
        filtered = logits = np.where(rng.random(500) < 0.1, -np.inf, 3 * rng.standard_normal(500)).astype(np.float32)
        for arguments in chain.values():
            with llama_samplers.sampler(*arguments) as apply:
                filtered = apply(filtered)
        settings = {field: values[name == "xtc"] for field, (name, *values) in chain.items()}
        assert_keeps_only(np.isfinite(filtered), logits, xtc_probability=1, **settings)


@needs_llama_cpp
@pytest.mark.parametrize("window", [1, 8, 64])
def test_the_penalties_rank_an_answer_as_those_of_llama_cpp_do(window):
    rng = np.random.default_rng(window)
    logits, history = rng.standard_normal(12, np.float32), rng.integers(12, size=30).tolist()
    with llama_samplers.sampler("penalties", window, 1.3, 0.2, 0.5) as apply:
        expected = np.argsort(-apply(logits, history)).tolist()
    order, penalties = [], {"repetition_penalty": 1.3, "frequency_penalty": 0.2, "presence_penalty": 0.5}
    for _ in range(12):
        order += tokens(logits, temperature=0, banned=order, history=history[-window:], **penalties)
    assert order == expected


@pytest.mark.parametrize("tier", TIERS)
def test_xtc_never_leaves_only_a_banned_token(tier):
    assert tokens([3, 2, 1, 0], 1, tier, banned=[3], xtc_probability=1, xtc_threshold=0) == [2]


def test_noise_depends_on_the_seed_the_choice_and_nothing_else():
    flat = np.zeros(1000)
    sampled = tokens(flat, 50, seed=7)
    assert sampled == tokens(flat, 50, seed=7)
    assert sampled != tokens(flat, 50, seed=8)
    assert sampled != tokens(flat, 50, seed=7, choice=1)
    assert sampled == tokens(flat, 50, seed=7, banned=sorted(set(range(500)) - set(sampled)))


def test_ties_go_to_the_lowest_id():
    assert tokens([1, 3, 3, 2], temperature=0) == [1]
    assert set(tokens(np.zeros(500), 200, top_k=3)) == {0, 1, 2}


@settings(max_examples=60)
@given(
    history=st.lists(st.integers(0, 11), min_size=1, max_size=30),
    prompt_length=st.integers(0, 30),
    repetition_penalty=st.sampled_from([1.0, 0.7, 1.9]),
    presence_penalty=st.sampled_from([0.0, -0.6, 1.3]),
    frequency_penalty=st.sampled_from([0.0, -0.2, 0.45]),
)
def test_bias_comes_before_the_penalties(history, prompt_length, **penalties):
    logits = np.random.default_rng(history).standard_normal(12, np.float32)
    expected = logits.astype(np.float64)
    expected[4] += 0.8
    seen, factor = np.isin(range(12), history), penalties["repetition_penalty"]
    expected[seen] = np.where(expected > 0, expected / factor, expected * factor)[seen]
    counts = np.bincount(history[prompt_length:], minlength=12)
    expected -= penalties["presence_penalty"] * (counts > 0) + penalties["frequency_penalty"] * counts

    order = []  # banning each winner in turn reveals the whole ranking
    context = {"history": history, "prompt_length": prompt_length, "logit_bias": [(4, 0.8)]}
    for _ in range(12):
        order += tokens(logits, temperature=0, banned=order, **context, **penalties)
    assert order == np.argsort(-expected).tolist()


@pytest.mark.parametrize("tier", TIERS)
def test_logprobs_describe_the_unadjusted_distribution(tier):
    logits = 4 * np.random.default_rng(0).standard_normal(50_001, np.float32)
    expected = logits - np.log(np.exp(logits.astype(np.float64)).sum())
    [(token, logprob, rank, top)] = sample(logits, 1, tier, 5, temperature=0.5, logit_bias=[(9, 100.0)])
    assert (token, rank) == (9, 1 + (logits > logits[9]).sum())
    assert logprob == pytest.approx(expected[9], abs=3e-6)
    assert top == [(i, pytest.approx(expected[i], abs=3e-6)) for i in np.argsort(-logits)[:5]]


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_logits_that_are_not_finite_give_no_token(tier, bad):
    assert tokens([0.0] * 20 + [bad] + [1.0] * 20, 1, tier) == [-1]


@pytest.mark.parametrize("settings", [{"banned": [4]}, {"history": [-1]}, {"logit_bias": [(4, 1.0)]}])
def test_ids_out_of_range_are_refused(settings):
    with pytest.raises(ValueError, match="out of range"):
        sample(np.zeros(4), **settings)
