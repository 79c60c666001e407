"""Adapters, speculation and beams on the CUDA backend."""

import random

import pytest

from tests.support import vision
from tests.support.adapters import save_adapter
from tests.support.checkpoints import reference_model, worst_error
from tests.support.drafts import add_mtp_head, always_draft, record_drafts
from tests.support.gpu import ON_GPU, save_offline
from tests.support.schedules import check_schedules
from tokenmill import LLM, SamplingParams
from tokenmill.backends.torch.hidden_states import DeviceStates

PROMPT = {"prompt_token_ids": random.Random(0).choices(range(3, 1000), k=35 if ON_GPU else 18)}
SMALL = {"num_hidden_layers": 1, "intermediate_size": 530}
HYBRID = {"num_hidden_layers": 2, "full_attention_interval": 2, "linear_num_value_heads": 2, "linear_value_head_dim": 8}


@pytest.fixture
def downloads(monkeypatch):
    """The shapes of the hidden states that came to the host."""
    shapes, download = [], DeviceStates.__array__
    monkeypatch.setattr(DeviceStates, "__array__", lambda rows, **_: shapes.append(rows.tensor.shape) or download(rows))
    return shapes


def test_adapters_match_peft_and_share_a_batch(tmp_path, on_cuda):
    model = save_offline(tmp_path / "model", "llama", **SMALL)
    references = [
        save_adapter(model, tmp_path / "a"),
        save_adapter(model, tmp_path / "b", seed=1, r=18, target_modules=["k_proj", "down_proj", "lm_head"]),
    ]
    params = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True, logprobs=2, prompt_logprobs=2)
    with on_cuda(model, lora_modules={name: tmp_path / name for name in "ab"}, kv_cache_dtype="f32") as llm:
        *adapted, base = llm.generate([PROMPT] * 3, params, lora=["a", "b", None])
        assert base.outputs == llm.generate(PROMPT, params)[0].outputs
        assert adapted[0].outputs == llm.generate(PROMPT, params, lora="a")[0].outputs
    assert max(map(worst_error, adapted, references)) < 2e-3


def test_variants_of_lora_match_peft_and_share_a_batch(tmp_path, on_cuda):
    model = save_offline(tmp_path / "model", "qwen2", **SMALL)
    references = [
        save_adapter(model, tmp_path / "a", use_dora=True, bias="all", target_modules=["embed_tokens", "k_proj"]),
        save_adapter(model, tmp_path / "b", target_modules=["k_proj"], modules_to_save=["embed_tokens", "lm_head"]),
    ]
    params = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=2, prompt_logprobs=2)
    with on_cuda(model, lora_modules={name: tmp_path / name for name in "ab"}, kv_cache_dtype="f32") as llm:
        *adapted, base = llm.generate([PROMPT] * 3, params, lora=["a", "b", None])
        assert base.outputs == llm.generate(PROMPT, params)[0].outputs
        assert adapted[0].outputs == llm.generate(PROMPT, params, lora="a")[0].outputs
    assert max(map(worst_error, adapted, references)) < 2e-3


def test_the_mtp_head_drafts_what_it_does_on_the_cpu(tmp_path, on_cuda, downloads):
    add_mtp_head(save_offline(tmp_path, "qwen3_5", **HYBRID), like_layer=1)
    options = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}, "kv_cache_dtype": "f32"}
    seen = []
    for llm in (on_cuda(tmp_path, **options), LLM(tmp_path, device="cpu", **options)):
        with llm:
            seen.append(record_drafts(llm))
            llm.generate(PROMPT, SamplingParams(seed=1, max_tokens=4, ignore_eos=True))
    assert seen[0] == seen[1] != []
    assert not downloads


def test_a_draft_model_changes_no_bit(tmp_path, on_cuda):
    save_offline(tmp_path, "qwen3_5", **HYBRID)
    config = {"method": "draft_model", "model": tmp_path, "num_speculative_tokens": 2, "weight_format": "stored"}
    params = SamplingParams(seed=1, max_tokens=4, ignore_eos=True, logprobs=1)
    with on_cuda(tmp_path, speculative_config=config) as llm, on_cuda(tmp_path) as plain:
        always_draft(llm)
        assert llm.generate(PROMPT, params)[0].outputs == plain.generate(PROMPT, params)[0].outputs
        assert llm._model.engine.stats().acceptance == (1, 2, 2)


def test_beams_are_the_cpus(tmp_path, on_cuda):
    save_offline(tmp_path, "llama", num_hidden_layers=1)
    params = SamplingParams(best_of=3, n=3, max_tokens=4)
    with on_cuda(tmp_path, kv_cache_dtype="f32") as llm, LLM(tmp_path, device="cpu", kv_cache_dtype="f32") as cpu:
        assert llm.generate(PROMPT, params)[0].outputs == cpu.generate(PROMPT, params)[0].outputs


@pytest.mark.skipif(not ON_GPU, reason="it would take the interpreter an hour")
@pytest.mark.parametrize(("family", "method"), [("qwen3", "draft_model"), ("qwen3_5", "mtp"), ("gemma4", "ngram")])
def test_the_same_answer_with_adapters_and_drafts(tmp_path, family, method):
    model = save_offline(tmp_path / "model", family, "bfloat16")
    save_adapter(model, tmp_path / "a")
    keys = {"draft_model": {"model": model}, "ngram": {"prompt_lookup_min": 1}, "mtp": {}}[method]
    if method == "mtp":
        add_mtp_head(model)
    config = {"method": method, "num_speculative_tokens": 3} | keys
    options = {"device": "cuda", "lora_modules": {"a": tmp_path / "a"}}
    assert check_schedules(model, random.Random(family), config, always_draft, **options).drafted_tokens


_GEMMA4 = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "num_kv_shared_layers": 0}
_GEMMA4 |= {"use_bidirectional_attention": "vision", "num_attention_heads": 2, "num_key_value_heads": 1}
_GEMMA4["vision_changes"] = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
_GEMMA4["vision_changes"] |= {"pooling_kernel_size": 2}


@pytest.mark.parametrize(
    ("kind", "changes"), [("qwen3_vl", {"num_hidden_layers": 2}), ("gemma3", {}), ("gemma4", _GEMMA4)]
)
def test_images_match_transformers(tmp_path, on_cuda, downloads, kind, changes):
    model, messages = vision.save_vision_model(tmp_path, kind, **changes), vision.asking("Hi", vision.noise(24, 16))
    params = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=2, prompt_logprobs=1)
    with on_cuda(model, kv_cache_dtype="f32", max_num_batched_tokens=20) as llm:
        encoding = llm._model.engine.core.runner.image_encoder
        encoding._encoder.max_rows = 100
        [result] = llm.chat(messages, params)
        features = list(encoding._cache.features.values())
    # Only the input and the output of each head came to the host.
    tower, tokens = encoding._tower, sum(len(rows) for rows in features)
    assert sum(rows for rows, _ in downloads) == len(tower.heads) * tokens * (tower.merge**2 + 1)
    reference = reference_model(model, "AutoModelForImageTextToText")
    assert vision.worst_error(result, reference, vision.tiny_inputs(model, kind, messages)) < 2e-3


def test_a_logits_processor_edits_the_row_on_the_device(tmp_path, on_cuda):
    def count_up(generated, logits):
        logits[7 + len(generated)] = 1e9

    with on_cuda(save_offline(tmp_path, "llama", **SMALL)) as llm:
        prepared = llm._model.prepare_prompt(PROMPT, SamplingParams(max_tokens=3), logits_processor=count_up)
        assert llm._complete([prepared])[0].outputs[0].token_ids == [7, 8, 9]
