import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.support.checkpoints import SMOL, VOCAB_SIZE, edit_json, reference_logprobs, reference_model
from tokenmill import LLM, ContextLengthError, InvalidInputError, ModelLoadError, SamplingParams

GREEDY = SamplingParams(temperature=0, max_tokens=8)
HI = [{"role": "user", "content": "Hi"}]


def ids_of(llm, prompt="Once", **fields):
    return llm.generate(prompt, SamplingParams(**fields))[0].outputs[0].token_ids


def test_generate_takes_text_and_ids(smol):
    text, ids, array = smol.generate(
        [
            "The capital of France is",
            {"prompt_token_ids": [504, 3575, 282, 4649, 314]},
            {"prompt_token_ids": np.arange(1, 4)},
        ],
        GREEDY,
    )
    assert text.outputs[0].text.startswith(" Paris")
    assert (text.prompt, ids.prompt) == ("The capital of France is", None)
    assert (text.prompt_token_ids, text.outputs) == (ids.prompt_token_ids, ids.outputs)
    assert json.dumps(array.prompt_token_ids) == "[1, 2, 3]"
    assert smol.generate([]) == []


def test_chat_and_its_stream_agree(smol):
    [result] = smol.chat(HI, GREEDY)
    assert result.prompt.endswith("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n")
    assert "".join(delta.text for delta in smol.stream(HI, GREEDY)) == result.outputs[0].text


def test_threads_share_an_engine(smol):
    prompts = [f"Count to {number}:" for number in range(8)]
    with ThreadPoolExecutor(8) as threads:
        outputs = list(threads.map(lambda prompt: smol.generate(prompt, GREEDY)[0].outputs, prompts))
    assert outputs == [result.outputs for result in smol.generate(prompts, GREEDY)]


def test_choices_differ_yet_repeat(smol):
    params = SamplingParams(n=3, seed=9, temperature=1.2, max_tokens=12, logprobs=0)
    outputs = smol.generate("Once upon a time", params)[0].outputs
    assert [output.index for output in outputs] == [0, 1, 2]
    assert len({output.text for output in outputs}) == 3
    deltas = list(smol.stream("Once upon a time", params))
    for output in outputs:
        of_choice = [delta for delta in deltas if delta.index == output.index]
        assert "".join(delta.text for delta in of_choice) == output.text
        assert [delta.finish_reason for delta in of_choice if delta.finish_reason] == [output.finish_reason]
        chosen = [row[token].logprob for token, row in zip(output.token_ids, output.logprobs, strict=True)]
        assert output.cumulative_logprob == sum(chosen)
    assert ids_of(smol, temperature=5, max_tokens=8) != ids_of(smol, temperature=5, max_tokens=8)


def test_a_choice_that_ends_first_leaves_the_others_intact(scripted):
    llm, _ = scripted([2], [100, 101, 2], [200, 201, 202, 2])
    outputs = llm.generate("Go", SamplingParams(n=3))[0].outputs
    assert [output.token_ids for output in outputs] == [[2], [100, 101, 2], [200, 201, 202, 2]]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_scoring_is_the_same_cold_and_cached(tiny, max_tokens):
    shared = random.Random(0).choices(range(100, 9000), k=48)
    prompts = [[*shared, 11, 12, 13], [*shared, 21, 22]]
    reference = reference_model(tiny)
    params = SamplingParams(max_tokens=max_tokens, prompt_logprobs=1, n=2)
    with LLM(tiny, kv_cache_dtype="f32") as llm:
        for ids in prompts + prompts[::-1]:
            [result] = llm.generate({"prompt_token_ids": ids}, params)
            first, *rows = result.prompt_logprobs
            expected = reference_logprobs(reference, ids)[:-1]
            assert first is None
            assert [len(output.token_ids) for output in result.outputs] == [max_tokens] * 2
            for token, row, truth in zip(ids[1:], rows, expected, strict=True):
                assert list(row) == list(dict.fromkeys([token, truth.argmax()]))
                assert row[token].logprob == pytest.approx(truth[token], abs=2e-3)
                assert row[truth.argmax()].rank == 1
        assert llm.generate({"prompt_token_ids": [5]}, params)[0].prompt_logprobs == [None]


def test_the_context_is_never_cut_silently(tiny):
    with LLM(tiny, max_model_len=128) as llm:
        for call in (llm.generate, llm.stream):
            with pytest.raises(ContextLengthError, match=r"129 tokens.* 128"):
                call({"prompt_token_ids": [5] * 129})
        for max_tokens in (30000, None):
            params = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
            [output] = llm.generate({"prompt_token_ids": [5] * 120}, params)[0].outputs
            assert (len(output.token_ids), output.finish_reason) == (8, "length")
        full = {"prompt_token_ids": [5] * 128}
        assert len(llm.generate(full, SamplingParams(max_tokens=0, prompt_logprobs=0))[0].prompt_logprobs) == 128
        with pytest.raises(ContextLengthError):
            llm.generate(full)


@pytest.mark.parametrize(
    ("prompt", "fields", "field"),
    [
        ({"prompt_token_ids": [VOCAB_SIZE]}, {}, "prompt_token_ids"),
        ({"prompt_token_ids": [-1]}, {}, "prompt_token_ids"),
        ({"prompt_token_ids": [1.5]}, {}, "prompt_token_ids"),
        ({"prompt_token_ids": []}, {}, "prompt_token_ids"),
        ({"prompt_token_ids": [1], "multi_modal_data": {}}, {}, "prompt"),
        ("", {}, "prompt"),
        (None, {}, "prompt"),
        ("Hi", {"logit_bias": {VOCAB_SIZE: 1}}, "logit_bias"),
        ("Hi", {"logit_bias": {"-1": 1}}, "logit_bias"),
        ("Hi", {"logit_bias": {1: float("nan")}}, "logit_bias"),
        ("Hi", {"stop_token_ids": [VOCAB_SIZE]}, "stop_token_ids"),
        ("Hi", {"stop_token_ids": [-1]}, "stop_token_ids"),
        ("Hi", {"stop": [""]}, "stop"),
        ("Hi", {"seed": 10**30}, "seed"),
        ("Hi", {"temperature": -1}, "temperature"),
        ("Hi", {"temperature": 10**400}, "temperature"),
        ("Hi", {"top_p": -0.1}, "top_p"),
        ("Hi", {"n": 0}, "n"),
        ("Hi", {"logprobs": True}, "logprobs"),
        ("Hi", {"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
    ],
)
def test_bad_input_names_its_field_and_leaves_other_streams_alone(smol, prompt, fields, field):
    stream = smol.stream("Once", GREEDY)
    tokens = next(stream).token_ids
    with pytest.raises(InvalidInputError) as caught:
        ids_of(smol, prompt, **fields)
    assert caught.value.field == field
    tokens += [token for delta in stream for token in delta.token_ids]
    assert tokens == ids_of(smol, temperature=0, max_tokens=8)


@pytest.mark.parametrize("fields", [{"temperature": 1e-9}, {"top_k": 1}, {"top_p": 1e-9}, {"top_p": 0}, {"min_p": 1}])
def test_extreme_settings_are_greedy(smol, fields):
    assert ids_of(smol, max_tokens=8, **fields) == ids_of(smol, max_tokens=8, temperature=0)


@pytest.mark.parametrize("penalty", [{"repetition_penalty": 5}, {"presence_penalty": 2}, {"frequency_penalty": 2}])
def test_penalties_break_a_loop(smol, penalty):
    fields = {"prompt": "tick tock " * 2 + "tick", "temperature": 0, "max_tokens": 40, "ignore_eos": True}
    assert len(set(ids_of(smol, **fields, **penalty))) > len(set(ids_of(smol, **fields)))


@pytest.mark.parametrize("window", [0, 1, 6, 99, -1])
def test_penalties_see_only_their_window(smol, window):
    penalties = {"repetition_penalty": 1.6, "frequency_penalty": 1.5, "repeat_last_n": window}
    params = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True, **penalties)
    [result] = smol.generate("tick tock " * 2 + "tick", params)
    reference, tokens = reference_model(SMOL), result.prompt_token_ids + result.outputs[0].token_ids
    logits = reference(torch.tensor([tokens])).logits[0].detach().numpy()
    for position in range(start := len(result.prompt_token_ids), len(tokens)):
        first, row = 0 if window < 0 else max(position - window, 0), logits[position - 1]
        for token in set(tokens[first:position]):
            row[token] = row[token] / 1.6 if row[token] > 0 else row[token] * 1.6
            row[token] -= 1.5 * tokens[max(first, start) : position].count(token)
        assert row.argmax() == tokens[position]


def test_an_error_in_a_list_names_the_item(smol):
    for call, inputs in ((smol.generate, ["a", "b", ""]), (smol.chat, [HI, HI, [{"role": 1}]])):
        with pytest.raises(InvalidInputError, match=r"^item 2 of the list: ") as caught:
            call(inputs)
        assert caught.value.index == 2


def test_generation_config_fills_only_what_is_unset(folder):
    with LLM(folder) as llm:
        plain = ids_of(llm, seed=1, max_tokens=5)
        tuned = ids_of(llm, seed=1, max_tokens=5, temperature=0.3, top_k=4, repetition_penalty=1.5)
    edit_json(folder / "generation_config.json", temperature=0.3, top_k=4, repetition_penalty=1.5, max_new_tokens=5)
    with LLM(folder) as llm:
        assert ids_of(llm, seed=1) == tuned != plain
        assert ids_of(llm, seed=1, temperature=1, top_k=0, repetition_penalty=1) == plain


def test_generation_config_may_turn_sampling_off_and_the_rest_is_reported(folder, caplog):
    edit_json(folder / "generation_config.json", do_sample=False, temperature=2, num_beams=1, no_repeat_ngram_size=3)
    with LLM(folder) as llm:
        assert ids_of(llm, max_tokens=5) == ids_of(llm, max_tokens=5, temperature=0)
    assert caplog.messages[0].endswith("not applied: no_repeat_ngram_size")


def test_there_is_exactly_one_bos(folder):
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )
    tokenizer.enable_truncation(3)
    tokenizer.save(str(folder / "tokenizer.json"))
    with LLM(folder) as llm:
        prompts = ["Hi there, you", "<|im_start|>Hi there, you"]
        for result in llm.chat(HI, GREEDY) + llm.generate(prompts, GREEDY):
            assert result.prompt_token_ids[0] == 1 != result.prompt_token_ids[1]
            assert len(result.prompt_token_ids) > 3
        for ids in ([5, 6], [1, 1]):
            assert llm.generate({"prompt_token_ids": ids}, GREEDY)[0].prompt_token_ids == ids


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"thread": 2}, "did you mean threads"),
        ({"threads": 0}, "threads must be"),
        ({"weight_format": "int3"}, "weight_format must be one of"),
        ({"speculative_config": {"method": "ngram"}}, "speculative_config is wrong: num_speculative_tokens"),
        ({"tensor_parallel_size": 0}, "tensor_parallel_size must be"),
    ],
)
def test_bad_options_are_refused_by_name(tiny, options, message):
    with pytest.raises(InvalidInputError, match=message):
        LLM(tiny, **options)


def test_a_named_device_or_tier_is_never_replaced(tiny, monkeypatch):
    with pytest.raises(ModelLoadError, match="cuda"):
        LLM(tiny, device="cuda")
    monkeypatch.setenv("TOKENMILL_ISA", "mmx")
    with pytest.raises(ModelLoadError, match=r"mmx.*portable"):
        LLM(tiny)


def test_a_program_needs_no_torch_and_no_close():
    program = f"""
import sys, tokenmill
llm = tokenmill.LLM({SMOL!r})
stream = llm.stream([{{"role": "user", "content": "Hi"}}], tokenmill.SamplingParams(ignore_eos=True))
next(stream)
print({{"asyncio", "filelock", "ml_dtypes", "ray", "torch", "transformers"}} & set(sys.modules))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "set()\n", "")
