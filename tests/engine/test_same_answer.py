"""The same request gives the same answer, to the bit."""

import random
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import pytest

from tests.support.checkpoints import SMOL, save_random_llama
from tests.support.disk import use_own_disk
from tests.support.families import save_family
from tests.support.native import TIERS
from tests.support.schedules import check_restarts, check_schedules
from tests.support.scripted import assert_settles, scheduler_of
from tokenmill import LLM, ContextLengthError, SamplingParams
from tokenmill.options import KV_CACHE_DTYPES, WEIGHT_FORMATS

SMOL_BYTES_PER_TOKEN = 30 * 2 * 3 * 64 * 2


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_random_llama(tmp_path_factory.mktemp("small"), vocab_size=1003, intermediate_size=300)


# Products and attention are separate kernels, so each tier gets each format once.
FORMATS = list(zip(cycle(WEIGHT_FORMATS), [dtype for dtype in KV_CACHE_DTYPES if dtype != "auto"]))


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize(("weight_format", "kv_cache_dtype"), FORMATS)
def test_whatever_the_schedule(model, monkeypatch, tier, weight_format, kv_cache_dtype):
    monkeypatch.setenv("TOKENMILL_ISA", tier)
    rng = random.Random(f"{tier} {weight_format} {kv_cache_dtype}")
    check_schedules(model, rng, weight_format=weight_format, kv_cache_dtype=kv_cache_dtype)


@pytest.mark.parametrize(
    ("family", "weight_format", "kv_cache_dtype"),
    [
        ("mistral", "stored", "u8"),
        ("gemma2", "int8", "f16"),
        ("gemma4", "int4", "f32"),
        ("gpt_oss", "int4", "u8"),
        ("qwen3_moe", "int8", "f16"),
        ("deepseek_v3", "int8", "u8"),
        ("deepseek_v2", "stored", "f16"),
        ("qwen3_5", "stored", "f16"),
        ("qwen3_next", "int4", "f16"),
        ("qwen4_moe", "int8", "i16"),
        ("qwen4", "stored", "u8"),
        ("lfm3", "int4", "f16"),
        ("nemotron_h_moe", "int8", "i16"),
    ],
)
def test_with_windows_experts_latents_and_recurrent_states(tmp_path, family, weight_format, kv_cache_dtype):
    save_family(tmp_path, family)
    check_schedules(tmp_path, random.Random(family), weight_format=weight_format, kv_cache_dtype=kv_cache_dtype)


@pytest.mark.parametrize(
    ("family", "weight_format", "kv_cache_dtype"),
    [
        ("llama", "int4", "i16"),
        ("mistral", "stored", "u8"),
        ("gemma4", "int8", "f16"),
        ("deepseek_v3", "int8", "i16"),
        ("qwen3_5", "stored", "f32"),
        ("qwen4_moe", "stored", "i16"),
        ("lfm2", "int8", "f16"),
        ("granite4", "stored", "f16"),
    ],
)
def test_from_disk_after_restarts_and_evictions(tmp_path, monkeypatch, family, weight_format, kv_cache_dtype):
    use_own_disk(monkeypatch, tmp_path / "cache")
    model = save_family(tmp_path / "model", family)
    check_restarts(model, random.Random(family), weight_format=weight_format, kv_cache_dtype=kv_cache_dtype)


def test_a_hybrids_second_turn_starts_from_the_cache(tmp_path):
    save_family(tmp_path, "qwen3_5", vocab_size=49152)
    params = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True, logprobs=1)
    chat = [{"role": "user", "content": "Describe a lighthouse. " * 20}]
    with LLM(tmp_path) as llm, LLM(tmp_path, enable_prefix_caching=False) as cold:
        [first] = llm.chat(chat, params)
        chat += [{"role": "assistant", "content": first.outputs[0].text}, {"role": "user", "content": "And at night?"}]
        [second] = llm.chat(chat, params)
        assert second.num_cached_tokens > len(first.prompt_token_ids) - 24
        assert second.outputs == cold.chat(chat, params)[0].outputs


@pytest.mark.parametrize("weight_format", WEIGHT_FORMATS)
def test_on_real_weights(weight_format):
    params = SamplingParams(temperature=0, max_tokens=48, logprobs=1, ignore_eos=True)
    lighthouse = [{"role": "user", "content": "Describe a lighthouse."}]
    others = [[{"role": "user", "content": f"Name {count} rivers. " * count}] for count in range(1, 6)]
    with LLM(SMOL, weight_format=weight_format) as llm:
        [alone] = llm.chat(lighthouse, params)
        [warm] = llm.chat(lighthouse, params)
    with LLM(SMOL, weight_format=weight_format, max_num_batched_tokens=7, threads=3) as llm:
        among = llm.chat([*others[:3], lighthouse, *others[3:]], params)[3]
    assert (alone.num_cached_tokens, warm.num_cached_tokens) == (0, 32)
    assert alone.outputs == warm.outputs == among.outputs


def test_when_the_cache_runs_out(smol):
    rng = random.Random(0)
    params = SamplingParams(temperature=0, max_tokens=100, ignore_eos=True)
    prompts = [{"prompt_token_ids": rng.choices(range(100, 9000), k=60)} for _ in range(6)]
    expected = [result.outputs[0].text for result in smol.generate(prompts, params)]
    with LLM(SMOL, kv_cache_memory_bytes=256 * SMOL_BYTES_PER_TOKEN) as llm, ThreadPoolExecutor(6) as threads:
        texts = threads.map(lambda prompt: "".join(delta.text for delta in llm.stream(prompt, params)), prompts)
        assert list(texts) == expected
        assert scheduler_of(llm).admission.num_preemptions
        with pytest.raises(ContextLengthError, match=r"300 tokens.* 256"):
            llm.generate({"prompt_token_ids": [5] * 300})
        assert llm.generate("Hi", SamplingParams(max_tokens=1))[0].outputs[0].token_ids
        assert_settles(llm)
