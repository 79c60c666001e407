"""Both of OpenVINO's pipelines, against our own engine on the same weights."""

import os
import re
import signal
from contextlib import closing
from dataclasses import replace

import pytest

from tests.support import dialects
from tests.support.adapters import save_adapter
from tests.support.scripted import wait_until
from tests.support.serving import ThreadedServer, pieces, refusal, text_of
from tokenmill import LLM, GenerationError, InvalidInputError, ModelLoadError, SamplingParams
from tokenmill.openvino import dispatcher
from tokenmill.options import AdapterSource

PROMPT = "The mill by the river, the mill by the"
GREEDY = SamplingParams(temperature=0, max_tokens=12)
ENDLESS = SamplingParams(temperature=0, ignore_eos=True)
TOOL = {"type": "function", "function": {"name": "grind", "parameters": {"type": "object", "const": {}}}}


def answers(llm, prompts=PROMPT, lora=None, **fields):
    results = llm.generate(prompts, replace(GREEDY, **fields), lora=lora)
    return [
        (output.token_ids, output.text, output.finish_reason, output.stop_reason)
        for each in results
        for output in each.outputs
    ]


def worker_of(llm):
    return llm._model.engine._dispatcher.worker.pid


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"n": 2},
        {"max_tokens": 0},
        {"ignore_eos": True},
        {"repetition_penalty": 3},
        {"presence_penalty": -2},
        {"frequency_penalty": -1},
        {"temperature": 1, "top_k": 1},
        {"temperature": 1, "top_p": 1e-6},
        {"temperature": 1, "min_p": 0.9999},
        {"best_of": 3, "n": 2},
    ],
    ids=str,
)
def test_answers_are_those_of_our_engine(llm, ours, fields):
    prompts = [PROMPT, "One", "A longer prompt than a step holds. " * 40]
    assert answers(llm, prompts, **fields) == answers(ours, prompts, **fields)


def test_it_stops_as_our_engine_does(llm, ours):
    [(tokens, text, *_)] = answers(ours)
    [(beam, *_)] = answers(ours, best_of=3)
    for fields in (
        {"stop": text[8:14]},
        {"stop": text[8:14], "include_stop_str_in_output": True},
        {"stop_token_ids": [tokens[3]]},
        {"stop_token_ids": [tokens[3]], "ignore_eos": True},
        {"stop_token_ids": [tokens[3]], "min_tokens": 6},
        {"stop_token_ids": [beam[2]], "best_of": 3, "n": 2, "length_penalty": 0},
    ):
        assert answers(llm, **fields) == answers(ours, **fields), fields


def test_a_stream_is_the_whole_answer_in_pieces(llm):
    deltas = list(llm.stream(PROMPT, GREEDY))
    assert len(deltas) == 12
    assert "".join(delta.text for delta in deltas) == answers(llm)[0][1]


def test_a_seed_repeats_and_choices_differ(llm):
    first, second = answers(llm, temperature=1, seed=-7, n=2)
    assert first != second
    assert answers(llm, temperature=1, seed=-7, n=2) == [first, second]
    assert answers(llm, temperature=1) != answers(llm, temperature=1)


@pytest.mark.parametrize(
    ("field", "fields", "options"),
    [
        ("logprobs", {"logprobs": 2}, {}),
        ("prompt_logprobs", {"prompt_logprobs": 1}, {}),
        ("logit_bias", {"logit_bias": {5: 1}}, {}),
        ("bad_words", {"bad_words": ["a"]}, {}),
        *((name, {name: 0.5}, {}) for name in ("typical_p", "top_n_sigma", "xtc_probability", "dry_multiplier")),
        ("structured_outputs.grammar", {"structured_outputs": {"grammar": 'start: "a"'}}, {}),
        ("stop", {"best_of": 2, "stop": "a"}, {}),
        ("presence_penalty", {"best_of": 2, "presence_penalty": 1}, {}),
    ],
)
def test_what_the_runtime_lacks_is_refused_by_name(llm, field, fields, options):
    with pytest.raises(InvalidInputError, match="OpenVINO IR") as caught:
        llm.chat([{"role": "user", "content": "Hi"}], replace(GREEDY, **fields), **options)
    assert caught.value.field == field


def test_logprobs_are_those_of_our_engine(llm, ours):
    def logprobs(side):
        [output] = side.generate(PROMPT, replace(GREEDY, logprobs=0, repetition_penalty=3))[0].outputs
        return [row[token].logprob for token, row in zip(output.token_ids, output.logprobs, strict=True)]

    if llm._model.options.pipeline_type == "LM":
        with pytest.raises(InvalidInputError, match="needs continuous batching"):
            logprobs(llm)
    else:
        assert logprobs(llm) == pytest.approx(logprobs(ours), abs=2e-3)


@pytest.mark.parametrize(
    ("structured", "pattern"),
    [
        ({"regex": "a[0-9]{3}"}, "a[0-9]{3}"),
        ({"choice": ["rye", "spelt"]}, "rye|spelt"),
        ({"grammar": 'root ::= "x" [0-9] "y"'}, "x[0-9]y"),
        ({"json": '{"enum": ["oats", 7]}'}, '"oats"|7'),
    ],
)
def test_structured_output_is_enforced(llm, structured, pattern):
    [(_, text, reason, _)] = answers(llm, structured_outputs=structured, ignore_eos=True)
    assert re.fullmatch(pattern, text)
    assert reason == "stop"


def test_a_grammar_that_only_openvino_refuses_fails_alone(llm):
    other = llm.stream(PROMPT, replace(GREEDY, max_tokens=200, ignore_eos=True))
    next(other)
    with pytest.raises(GenerationError, match="Regex parsing error"):
        answers(llm, structured_outputs={"regex": r"\p{L}"})
    assert list(other)[-1].finish_reason == "length"


def test_a_required_call_is_enforced(llm):
    params = replace(GREEDY, max_tokens=400)
    [result] = llm.chat([{"role": "user", "content": "Hi"}], params, tools=[TOOL], tool_choice=TOOL)
    assert [call.name for call in result.outputs[0].tool_calls] == ["grind"]


def test_requests_queue_and_are_cancelled(llm):
    engine, expected = llm._model.engine, answers(llm)
    most = 1 if llm._model.options.pipeline_type == "LM" else 4
    stream = llm.stream(PROMPT, replace(ENDLESS, n=6))
    next(stream)
    stats = engine.stats()
    assert (stats.num_running, stats.num_waiting) == (most, 6 - most)
    assert 0 < stats.kv_tokens_held < stats.kv_tokens
    stream.close()
    assert answers(llm) == expected
    wait_until(lambda: not engine.stats().num_running)
    assert (engine.stats().num_waiting, engine.stats().step_seconds) == (0, 0)


def test_a_fault_fails_its_request_alone(llm, monkeypatch):
    other = llm.stream(PROMPT, replace(GREEDY, max_tokens=200, ignore_eos=True))
    next(other)
    monkeypatch.setattr(dispatcher, "generation_config", lambda *_: {"max_new_tokens": 0})
    with pytest.raises(GenerationError, match=r"OpenVINO failed: 'max_new_tokens' must be"):
        answers(llm)
    assert list(other)[-1].finish_reason == "length"


def test_it_serves_chat(llm):
    server = ThreadedServer(llm)
    try:
        assert "".join(pieces(server.chat("Hi", max_tokens=8, stream=True))) == text_of(server.chat("Hi", max_tokens=8))
        assert refusal(server.chat("Hi", logprobs=True, top_logprobs=2, stream=True))["param"] == "logprobs"
        assert [server.http.get(path).status_code for path in ("/health", "/metrics")] == [200, 200]
    finally:
        server.close()


def test_adaptive_thinking_is_served_and_a_budget_is_refused_by_its_own_name(open_ir):
    with open_ir(**dialects.OPTIONS) as llm, closing(ThreadedServer(llm)) as server:

        def ask(thinking):
            messages = [{"role": "user", "content": "Hi"}]
            return server.http.post("/v1/messages", json={"messages": messages, "max_tokens": 2, "thinking": thinking})

        assert ask({"type": "adaptive"}).status_code == 200
        refused = ask({"type": "enabled", "budget_tokens": 1})
        assert refused.json()["error"]["message"].startswith("thinking.budget_tokens ")


def test_a_worker_is_replaced_and_ends_with_the_engine(open_ir):
    with open_ir(kv_cache_tokens=4096) as llm:
        expected, stream = answers(llm), llm.stream(PROMPT, ENDLESS)
        assert llm._model.engine.limits.max_model_len == 4096
        next(stream)
        os.kill(worker_of(llm), signal.SIGKILL)
        with pytest.raises(GenerationError, match="ended with signal 9"):
            list(stream)
        assert llm._model.engine.stats().last_step_failed
        assert answers(llm) == expected
        assert not llm._model.engine.stats().last_step_failed

        before = worker_of(llm)
        llm._model.engine.reset_prefix_cache()
        next(stream := llm.stream(PROMPT, ENDLESS))
        last = worker_of(llm)
        assert last != before
    with pytest.raises(GenerationError, match="closed"):
        list(stream)
    with pytest.raises(ProcessLookupError):
        os.kill(last, 0)


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_speculation_keeps_the_answer(open_ir, ir, ours, method):
    config = {"method": method, "num_speculative_tokens": 3} | ({"model": ir} if method == "draft_model" else {})
    with open_ir(speculative_config=config) as llm:
        stream = llm.stream(PROMPT, ENDLESS)
        lengths = [len(next(stream).token_ids) for _ in range(4)]
        stream.close()
        assert method == "ngram" or max(lengths) > 1
        for fields in ({}, {"num_assistant_tokens": 0}, {"max_tokens": 1}):
            assert answers(llm, [PROMPT, "One"], **fields) == answers(ours, [PROMPT, "One"], **fields)


def test_adapters_are_chosen_by_request(open_ir, source, tiny, tmp_path):
    save_adapter(source, tmp_path / "a", target_modules=["q_proj", "down_proj"], spread=0.3)
    save_adapter(source, tmp_path / "b", seed=1, r=3, use_rslora=True, target_modules=["v_proj"], spread=0.3)
    save_adapter(source, tmp_path / "c", target_modules=["up_proj"])
    save_adapter(tiny, tmp_path / "foreign", target_modules=["q_proj"])
    modules = {"a": tmp_path / "a", "b": {"path": tmp_path / "b", "alpha": 0.5}}
    names = ["a", None, "b", "late", None]
    with open_ir(lora_modules=modules) as llm, LLM(source, kv_cache_dtype="f32", lora_modules=modules) as ours:
        for side in (llm, ours):
            side._model.adapters["late"] = side._model.load_adapter(AdapterSource(tmp_path / "a", -1))
        found = answers(llm, [PROMPT] * 5, names)
        assert found == answers(ours, [PROMPT] * 5, names)
        assert len({text for _, text, *_ in found}) == 4
        with pytest.raises(ModelLoadError, match="give this one to `lora_modules`"):
            llm._model.load_adapter(AdapterSource(tmp_path / "c"))
        with pytest.raises(ModelLoadError, match="fits no single layer"):
            llm._model.load_adapter(AdapterSource(tmp_path / "foreign"))
        for config, cause in (({"use_dora": True}, "magnitude_vector"), ({"init_lora_weights": "olora"}, "olora")):
            save_adapter(source, tmp_path / "variant", target_modules=["q_proj"], **config)
            with pytest.raises(ModelLoadError, match=f"{cause}.* not supported with OpenVINO IR; merge"):
                llm._model.load_adapter(AdapterSource(tmp_path / "variant"))


def test_the_prefix_cache_goes_once_a_second_salt_would_share_it(open_ir):
    llm = open_ir()

    def worker_after(salt):
        prepared = llm._model.prepare_prompt(PROMPT, GREEDY)
        list(llm._complete([replace(prepared, request=replace(prepared.request, cache_salt=salt))]))
        return worker_of(llm), llm._model.engine._plan.caches_prefixes

    first, second = worker_after(b"one"), worker_after(b"two")
    assert (first[1], second[1]) == (True, False)
    assert first[0] != second[0] == worker_after(b"three")[0]
