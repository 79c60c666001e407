"""Several features at once give the answers that each request gets alone."""

import json
import random
import re
from contextlib import contextmanager
from dataclasses import replace
from itertools import cycle

import pytest

from benchmarks.random_model import save_byte_tokenizer
from tests.support.adapters import save_adapter
from tests.support.drafts import add_mtp_head, always_draft
from tests.support.families import save_family
from tests.support.record_gguf import RECORDED
from tests.support.schedules import answers, check_schedules
from tests.support.scripted import assert_settles, scheduler_of
from tests.support.vision import asking, noise, save_vision_model, saved
from tokenmill import LLM, SamplingParams

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
# The words are forced, and the rest is drawn from so few tokens that drafts are often right.
PATTERN = "([xy]{5} and then the [01]{3} of it; ){3}"
SCHEMA = {"type": "object", "properties": {"bits": {"type": "string", "pattern": "^[01]{12}$"}}, "required": ["bits"]}
TOOLS = [{"type": "function", "function": {"name": "note", "parameters": SCHEMA}}]


def drafting_itself(model):
    return {"method": "draft_model", "model": model, "num_speculative_tokens": 3, "weight_format": "stored"}


def prompts(rng, count, vocab_size=1000):
    """They share prefixes, and two of the longest do not fit in the smallest cache of `check_schedules`."""
    stem = rng.choices(range(3, vocab_size), k=230)
    return [stem[: rng.randint(40, 100)] + rng.choices(stem, k=rng.randint(40, 130)) for _ in range(count)]


def mixed_params(rng, **common):
    """Greedy, sampled with penalties, scoring the prompt, and beams."""
    kinds = [{"temperature": 0}, {"n": 2, "frequency_penalty": 0.5}, {"prompt_logprobs": 1}, {"best_of": 3, "n": 2}]
    common = {"max_tokens": 30, "ignore_eos": True, "logprobs": 1} | common
    return [SamplingParams(seed=rng.getrandbits(32), **common, **kind) for kind in kinds]


def guided_params(rng):
    kinds = [{"temperature": 0}, {"logprobs": 1}, {"n": 2, "repetition_penalty": 1.2}, {"prompt_logprobs": 1}]
    return [SamplingParams(seed=rng.getrandbits(32), structured_outputs={"regex": PATTERN}, **kind) for kind in kinds]


def requests_of(rng, params, vocab_size=1000):
    return list(zip(prompts(rng, len(params), vocab_size), params, strict=True))


def alone(model, **options):
    return LLM(model, threads=1, max_num_seqs=1, enable_prefix_caching=False, kv_cache_tokens=2048, **options)


@contextmanager
def crowded(model, **options):
    """An engine that must come to preempt, and to both accept and reject drafts."""
    with LLM(model, threads=1, max_num_seqs=8, max_num_batched_tokens=45, **options) as llm:
        always_draft(llm)
        # A windowed sequence starts with more room than it grows into, so the pool must also seem full now and then.
        cache, is_full = scheduler_of(llm).cache, cycle([False] * 96 + [True])
        has_room = cache.has_room
        cache.has_room = lambda needs: not next(is_full) and has_room(needs)
        yield llm
        assert_settles(llm)
        assert scheduler_of(llm).admission.num_preemptions
        acceptance = llm._model.engine.stats().acceptance
        assert acceptance.drafted_tokens > acceptance.accepted_tokens > 0


def without_call_ids(results):
    return [
        [
            replace(output, tool_calls=[replace(call, id=None) for call in output.tool_calls])
            for output in result.outputs
        ]
        for result in results
    ]


@pytest.mark.parametrize(("family", "method"), [("llama", "ngram"), ("gemma3", "draft_model"), ("qwen3_5", "mtp")])
def test_adapters_speculation_grammars_and_preemption(tmp_path, family, method):
    rng, model = random.Random(family), save_family(tmp_path / "model", family)
    save_adapter(model, tmp_path / "a", spread=0.05)
    save_adapter(model, tmp_path / "b", seed=1, target_modules=["v_proj", "down_proj", "lm_head"])
    adapters = {name: tmp_path / name for name in "ab"}
    if method == "mtp":
        add_mtp_head(model)
    configs = {"ngram": NGRAM, "draft_model": drafting_itself(model), "mtp": {"method": "mtp"}}
    # Each request goes to both adapters and the base, whose cached blocks must not mix.
    requests = [(*request, name) for request in requests_of(rng, guided_params(rng)) for name in (None, "a", "b")]
    with alone(model, lora_modules=adapters) as llm:
        expected = [answers(llm, [request])[0] for request in requests]
    assert all(re.fullmatch(PATTERN, output.text) for outputs, _ in expected for output in outputs)
    base, a, b = expected[-3:]
    assert base != a != b != base

    with crowded(model, lora_modules=adapters, speculative_config=configs[method], kv_cache_tokens=384) as llm:
        order = rng.sample(range(len(requests)), len(requests))
        assert answers(llm, [requests[i] for i in order]) == [expected[i] for i in order]


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4_moe", "deepseek_v3"])
def test_gguf_a_u8_cache_speculation_and_beams(name):
    """On a hybrid, sliding windows and latent attention."""
    rng, model = random.Random(name), RECORDED / f"{name}.gguf"
    requests = requests_of(rng, mixed_params(rng), vocab_size=40)
    acceptance = check_schedules(model, rng, NGRAM, always_draft, requests, kv_cache_dtype="u8")
    assert acceptance.drafted_tokens > acceptance.accepted_tokens > 0
    with alone(model, kv_cache_dtype="u8") as narrow, alone(model) as wide:
        assert answers(narrow, [(*requests[0], None)]) != answers(wide, [(*requests[0], None)])


@pytest.mark.parametrize(("kind", "share"), [("idefics3", 1), ("gemma3", 0.55), ("qwen3_5", 1)])
def test_images_tools_speculation_and_the_prefix_cache(tmp_path, kind, share):
    """The cache holds one conversation, which with sliding windows takes a `share` of its length."""
    model = save_vision_model(tmp_path, kind, max_position_embeddings=2048)
    first, second = (saved(noise(40, 20, seed)) for seed in range(2))
    params = SamplingParams(seed=1, max_tokens=150, logprobs=1)
    call = {"id": "call_0", "type": "function", "function": {"name": "note", "arguments": '{"bits": "0"}'}}
    called, result = {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "call_0"}
    # The first two differ only in the pixels that the tool returned, and the third goes on from the first.
    chats = [[*asking("Note it.", first), called, asking("Again.", image)[0] | result] for image in (first, second)]
    chats.append([*chats[0], called, result | {"content": "Done."}])
    chats += [asking("Note it.", image) for image in (first, second)]

    def ask(llm, chats):
        return llm.chat(chats, params, tools=TOOLS, tool_choice="required", parallel_tool_calls=False)

    with alone(model) as llm:
        solo = [ask(llm, [chat])[0] for chat in chats]
    expected = without_call_ids(solo)
    for [output] in expected:
        [made] = output.tool_calls
        assert (output.finish_reason, made.name, len(json.loads(made.arguments)["bits"])) == ("tool_calls", "note", 12)
    assert solo[0].prompt.startswith(solo[3].prompt)  # a call leaves the turns before it as they were
    for one, other in (solo[:2], solo[3:]):
        assert one.prompt_token_ids == other.prompt_token_ids
        assert one.outputs[0].logprobs != other.outputs[0].logprobs

    room = int(share * (len(solo[2].prompt_token_ids) + params.max_tokens))
    with crowded(model, speculative_config=NGRAM, kv_cache_tokens=room) as llm:
        turns = ask(llm, chats[:1]) + ask(llm, chats[2:3])
        assert without_call_ids(turns) == [expected[0], expected[2]]
        assert turns[1].num_cached_tokens > len(turns[0].prompt_token_ids) - 24
        assert without_call_ids(ask(llm, chats[::-1] * 2)) == expected[::-1] * 2


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_thinking_budget_a_grammar_speculation_and_preemption(tmp_path, family):
    rng, model = random.Random(family), save_family(tmp_path, family)
    save_byte_tokenizer(model)
    template = "{% for message in messages %}{{ message.content }}{% endfor %}<think>"
    options = {"chat_template": template, "reasoning_parser": "qwen3"}
    chats = [[{"role": "user", "content": "a b c " * count}] for count in (3, 9, 15)]
    params = [replace(guided, logit_bias={70: 9, 71: 9}) for guided in guided_params(rng)[:3]]
    with alone(model, **options) as llm:
        expected = [
            llm.chat(*asked, reasoning_effort="minimal")[0].outputs for asked in zip(chats, params, strict=True)
        ]
    for output in (output for outputs in expected for output in outputs):
        assert output.reasoning
        assert len(output.token_ids) > 128
        assert re.fullmatch(PATTERN, output.text)
    with crowded(model, **options, speculative_config=NGRAM, kv_cache_tokens=384) as llm:
        assert [result.outputs for result in llm.chat(chats, params, reasoning_effort="minimal")] == expected


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_cancelling_among_drafts_beams_adapters_and_preemption(tmp_path, family):
    rng, model = random.Random(family), save_family(tmp_path / "model", family)
    save_adapter(model, tmp_path / "a", target_modules=["v_proj", "o_proj"])
    options = {"lora_modules": {"a": tmp_path / "a"}}
    requests = [
        (*request, name) for request, name in zip(requests_of(rng, mixed_params(rng)), ["a", None] * 2, strict=True)
    ]
    with alone(model, **options) as llm:
        expected = [answers(llm, [request])[0] for request in requests]

    with crowded(model, **options, speculative_config=drafting_itself(model), kv_cache_tokens=384) as llm:
        engine, cancelled = llm._model.engine, []
        forward, submit = engine.backend.forward, engine.submit

        def with_doomed_twins(requests, deliver):
            twins = [replace(original, id=f"twin {original.id}") for original in requests]
            submit([*twins, *requests], lambda delta: delta.request_id.startswith("twin") or deliver(delta))

        def cancelling(chunks):
            """From within a step, so that where it falls does not depend on the clock."""
            twins = [group for group in engine.core.groups if group.startswith("twin")]
            if twins and rng.random() < 0.1:
                cancelled.append(rng.choice(twins))
                engine.abort(cancelled[-1:])
            forward(chunks)

        engine.backend.forward, engine.submit = cancelling, with_doomed_twins
        assert answers(llm, requests) == expected
        assert len(cancelled) > 2
