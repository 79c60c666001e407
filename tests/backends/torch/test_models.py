"""Whole models on the CUDA backend, against the CPU's."""

import random

import pytest

from tests.support.checkpoints import median_difference
from tests.support.families import FAMILIES
from tests.support.gpu import ON_GPU, save_offline
from tests.support.schedules import check_schedules
from tokenmill import LLM, SamplingParams

# The interpreter is slow. Between them, these use every operation and every option of one.
VARIED = ["gemma2", "gemma4", "gemma4_moe", "phi4_mini", "olmo2", "opt_350m", "gpt_oss", "deepseek_v3"]
VARIED += ["qwen4_moe", "lfm3", "nemotron_h_moe"]
# In the interpreter, a prompt must be short and still reach past the budget of sparse attention.
CHANGES = {"qwen4_moe": {"indexer_budget": 24, "num_hidden_layers": 2, "ple_layer_ids": [1]}}
CHANGES["qwen4_moe"] |= {"layer_types": ["linear_attention", "full_attention"]}
LENGTHS = (300, 45, 9) if ON_GPU else (41, 5)
PROMPTS = [{"prompt_token_ids": random.Random(length).choices(range(3, 1000), k=length)} for length in LENGTHS]
SCORED = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=3, prompt_logprobs=3)


def logprobs(result):
    return result.prompt_logprobs[1:] + result.outputs[0].logprobs


def worst_difference(results, expected):
    assert [result.outputs[0].token_ids for result in results] == [other.outputs[0].token_ids for other in expected]
    rows = [pair for a, b in zip(results, expected, strict=True) for pair in zip(logprobs(a), logprobs(b), strict=True)]
    return max(abs(a[token].logprob - b[token].logprob) for a, b in rows for token in a.keys() & b.keys())


def on_cpu(model, params=SCORED, **options):
    with LLM(model, device="cpu", threads=1, kv_cache_dtype="f32", **options) as llm:
        return llm.generate(PROMPTS, params)


@pytest.mark.parametrize("family", FAMILIES if ON_GPU else VARIED)
def test_a_family_matches_the_cpu(tmp_path, on_cuda, family):
    save_offline(tmp_path, family, **CHANGES.get(family, {}))
    with on_cuda(tmp_path, kv_cache_dtype="f32", max_num_batched_tokens=37) as llm:
        assert worst_difference(llm.generate(PROMPTS, SCORED), on_cpu(tmp_path)) < 2e-3


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v2", "qwen3_5_moe"] if ON_GPU else ["qwen3"])
@pytest.mark.parametrize(
    ("dtype", "weight_format", "kv_cache_dtype", "tolerance"),
    [
        ("float16", "stored", "f16", 0.02),
        ("bfloat16", "stored", "f16", 0.1),
        ("bfloat16", "int8", "u8", 0.2),
        ("bfloat16", "int4", "f16", 1.5),
    ],
)
def test_narrow_formats_stay_close(tmp_path, on_cuda, family, dtype, weight_format, kv_cache_dtype, tolerance):
    """The bounds for int8 and int4 are those that the CPU's formats are held to."""
    save_offline(tmp_path, family, dtype)
    with on_cuda(tmp_path, weight_format=weight_format, kv_cache_dtype=kv_cache_dtype) as llm:
        [result] = llm.generate(PROMPTS[0], SCORED)
    assert 0 < median_difference(result, on_cpu(tmp_path)[0]) < tolerance


@pytest.mark.skipif(not ON_GPU, reason="it would take the interpreter an hour")
@pytest.mark.parametrize(
    ("family", "weight_format", "kv_cache_dtype"),
    [
        ("qwen3", "stored", "f16"),
        ("mistral", "int8", "u8"),
        ("gemma4", "int4", "f32"),
        ("gpt_oss", "int4", "u8"),
        ("deepseek_v3", "int8", "f16"),
        ("qwen3_next", "stored", "f16"),
        ("qwen4_moe", "int8", "f16"),
        ("nemotron_h_moe", "int4", "f16"),
    ],
)
def test_the_same_answer_whatever_the_schedule(tmp_path, family, weight_format, kv_cache_dtype):
    save_offline(tmp_path, family, "bfloat16")
    formats = {"weight_format": weight_format, "kv_cache_dtype": kv_cache_dtype}
    check_schedules(tmp_path, random.Random(family), device="cuda", **formats)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gpt_oss"])
def test_no_step_reads_the_models_file(on_cuda, tmp_path, family):
    with on_cuda(save_offline(tmp_path, family)) as llm:
        (tmp_path / "model.safetensors").unlink()
        assert llm.generate({"prompt_token_ids": [5]}, SamplingParams(max_tokens=1))[0].outputs[0].token_ids
