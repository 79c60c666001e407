import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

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
    draws = [SampleRequest(0, sampler, 0, i, top_logprobs, banned, history, prompt_length) for i in range(count)]
    return _native.sample(rig.program, tensor, draws)


def tokens(*arguments, **settings):
    return [drawn[0] for drawn in sample(*arguments, **settings)]


def distribution(logits, temperature, top_k, top_p, min_p):
    weights = np.exp((logits - logits.max()).astype(np.float64) / temperature)
    weights[weights < min_p] = 0
    order = np.argsort(-weights, kind="stable")
    weights[order[top_k or len(order) :]] = 0
    before = np.cumsum(weights[order]) - weights[order]
    weights[order[before >= top_p * weights.sum()]] = 0
    return weights / weights.sum()


@pytest.mark.parametrize("tier", TIERS)
@settings(max_examples=30)
@given(
    size=st.integers(1, 400),
    temperature=st.sampled_from([0.3, 1.0, 2.5]),
    top_k=st.sampled_from([0, 0, 1, 5, 1000]),
    top_p=st.sampled_from([1.0, 0.95, 0.5, 1e-6]),
    min_p=st.sampled_from([0.0, 0.0, 0.1, 1.0]),
)
def test_draws_follow_the_filtered_distribution(tier, size, **settings):
    logits = 2 * np.random.default_rng(size).standard_normal(size, np.float32)
    expected = 4000 * distribution(logits, **settings)
    counts = np.bincount(tokens(logits, 4000, tier, seed=size, **settings), minlength=size)
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) <= 5 * np.sqrt(expected) + 3).all()


def test_noise_depends_on_the_seed_the_choice_and_nothing_else():
    flat = np.zeros(1000)
    drawn = tokens(flat, 50, seed=7)
    assert drawn == tokens(flat, 50, seed=7)
    assert drawn != tokens(flat, 50, seed=8)
    assert drawn != tokens(flat, 50, seed=7, choice=1)
    assert drawn == tokens(flat, 50, seed=7, banned=sorted(set(range(500)) - set(drawn)))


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
