"""The samplers that llama.cpp's and vLLM's clients send, through the engine."""

import random
from dataclasses import replace

import pytest
import torch
from transformers import NoBadWordsLogitsProcessor

from tests.backends.test_dry import plain_penalties
from tests.engine.test_running_ahead import run_ahead
from tests.support.checkpoints import edit_json, reference_model
from tests.support.drafts import ScriptedProposer, always_draft
from tests.support.families import save_family
from tests.support.gguf_files import rewrite
from tests.support.record_gguf import RECORDED
from tests.support.schedules import check_schedules
from tokenmill import LLM, InvalidInputError, SamplingParams

SAMPLERS = [
    {"typical_p": 0.5},
    {"top_n_sigma": 0.5},
    {"xtc_probability": 0.5, "xtc_threshold": 0.05},
    {"dry_multiplier": 0.8, "dry_allowed_length": 1, "dry_penalty_last_n": 9},
    {"dry_multiplier": 0.3, "dry_penalty_last_n": -1, "dry_sequence_breakers": ["12", "34"], "temperature": 0},
    {"bad_words": ["123", "21", "00"], "repetition_penalty": 1.02, "repeat_last_n": 2},
]


def tokens_of(llm, prompt, params):
    return llm.generate(prompt, params)[0].outputs[0].token_ids


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny, kv_cache_dtype="f32") as llm:
        yield llm


@pytest.mark.parametrize("drafter", ["script", "draft_model", "script, running ahead"])
def test_whatever_the_schedule(tmp_path, monkeypatch, tokenizer, drafter):
    rng, model, requests = random.Random(drafter), save_family(tmp_path, "llama"), []
    few = tokenizer.encode("012345")  # so that the answers repeat
    plain = SamplingParams(max_tokens=40, seed=5, ignore_eos=True, logit_bias=dict.fromkeys(few, 30))
    with LLM(model) as llm:
        for fields in SAMPLERS:
            prompt = {"prompt_token_ids": rng.choices(few, k=rng.randint(100, 200))}
            params, without = replace(plain, **fields), replace(plain, temperature=fields.get("temperature"))
            assert tokens_of(llm, prompt, params) != tokens_of(llm, prompt, without), fields
            requests.append((prompt["prompt_token_ids"], params))

    def draft_mostly_right(llm, requests, expected):
        answers = {tuple(ids): outputs[0].token_ids for (ids, *_), (outputs, _) in zip(requests, expected, strict=True)}

        def guess(sequence, length):
            rest = answers[tuple(sequence.request.prompt_token_ids)][len(sequence.tokens) - sequence.prompt_length :]
            return [token if rng.random() < 0.8 else rng.choice(few) for token in rest[: rng.randint(0, length)]]

        ScriptedProposer(llm, guess)

    if "ahead" in drafter:
        run_ahead(monkeypatch)
    if drafter == "draft_model":
        config, prepare = {"method": "draft_model", "model": model}, always_draft
    else:
        config, prepare = {"method": "ngram"}, draft_mostly_right
    acceptance = check_schedules(model, rng, config | {"num_speculative_tokens": 4}, prepare, requests)
    assert acceptance.accepted_tokens > 100


def assert_greedy_after(edit, llm, tiny, prompt, params):
    """`edit` changes transformers' logits as the request should, given the tokens so far."""
    tokens = prompt + tokens_of(llm, {"prompt_token_ids": prompt}, params)
    logits = reference_model(tiny)(torch.tensor([tokens])).logits[0].detach()
    for token, bias in (params.logit_bias or {}).items():
        logits[:, token] += bias
    expected = [int(edit(logits[end - 1].clone(), tokens[:end]).argmax()) for end in range(len(prompt), len(tokens))]
    assert tokens[len(prompt) :] == expected != logits[len(prompt) - 1 : -1].argmax(1).tolist()


@pytest.mark.parametrize("window", [7, -1])
def test_dry_sees_the_prompt_and_the_answer_within_its_window(llm, tiny, tokenizer, window):
    few = [tokenizer.encode(text)[0] for text in "abc:"]

    def edit(logits, tokens):
        for token, penalty in plain_penalties(
            tokens[-window:] if window > 0 else tokens, [few[3:]], 3, 1.75, 2
        ).items():
            logits[token] -= penalty
        return logits

    fields = {"dry_multiplier": 3, "dry_penalty_last_n": window, "logit_bias": dict.fromkeys(few[:3], 30)}
    prompt = random.Random(0).choices(few, k=30)
    assert_greedy_after(edit, llm, tiny, prompt, SamplingParams(temperature=0, max_tokens=40, **fields))


def test_bad_words_are_banned_as_transformers_bans_their_tokens(llm, tiny, tokenizer):
    words = ["cat cat", " dog"]
    ids = [tokenizer.encode(text) for text in ("cat cat", " cat cat", "dog", " dog")]
    processor, prompt = NoBadWordsLogitsProcessor(ids), tokenizer.encode("A cat")
    bias = {tokenizer.encode(text)[0]: bias for text, bias in ((" dog", 99), ("dog", 80), (" cat", 60), (" dogs", 40))}

    def edit(logits, tokens):  # as in vLLM, a word does not start in the prompt
        return processor(torch.tensor([[0, *tokens[len(prompt) :]]]), logits[None])[0]

    params = SamplingParams(temperature=0, max_tokens=6, logit_bias=bias, bad_words=words)
    assert_greedy_after(edit, llm, tiny, prompt, params)
    assert llm.generate("A cat", params)[0].outputs[0].text == " cat dogs" * 3


def test_beam_search_avoids_bad_words(smol):
    params = SamplingParams(best_of=2, max_tokens=2)
    for words, has_paris in ((None, True), (["Paris"], False)):
        [result] = smol.generate("The capital of France is", replace(params, bad_words=words))
        assert ("Paris" in result.outputs[0].text) == has_paris


@pytest.mark.parametrize(
    "fields",
    [
        {"typical_p": 1.5},
        {"top_n_sigma": float("nan")},
        {"xtc_probability": -0.1},
        {"dry_multiplier": -1},
        {"dry_allowed_length": -1},
        {"dry_penalty_last_n": -2},
        {"dry_sequence_breakers": ["x"] * 65},
        {"dry_sequence_breakers": ["x" * 41]},
        {"dry_sequence_breakers": '["x"]'},
        {"bad_words": [""]},
        {"bad_words": ["x"] * 1025},
        {"bad_words": ["x"], "structured_outputs": {"regex": "x"}},
        *({name: 0.5, "best_of": 2} for name in ("typical_p", "top_n_sigma", "xtc_probability", "dry_multiplier")),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(llm, fields):
    with pytest.raises(InvalidInputError) as caught:
        llm.generate("Hi", SamplingParams(max_tokens=1, **fields))
    assert caught.value.field == next(iter(fields))


def test_a_model_gives_defaults_that_beam_search_does_without(folder, tmp_path):
    def edit(metadata, _):
        given = {"xtc_probability": 0.5, "xtc_threshold": 0.25, "penalty_last_n": 8}
        metadata.update({f"general.sampling.{key}": value for key, value in given.items()})

    edit_json(folder / "generation_config.json", typical_p=0.5)
    for model, expected in (
        (folder, {"typical_p": 0.5}),
        (
            rewrite(RECORDED / "qwen3.gguf", tmp_path / "m.gguf", edit),
            {"xtc_probability": 0.5, "xtc_threshold": 0.25, "repeat_last_n": 8},
        ),
    ):
        with LLM(model) as llm:
            params = llm._model.prepare_prompt("a", None).request.params
            assert {name: getattr(params, name) for name in expected} == expected
            assert len(tokens_of(llm, "a", SamplingParams(best_of=2, max_tokens=2, ignore_eos=True))) == 2
