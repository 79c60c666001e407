import random

import pytest
import safetensors.torch

from tests.support.checkpoints import edit_json, reference_model, save_random_llama, worst_error
from tests.support.native import TIERS
from tokenmill import LLM, InvalidInputError, ModelLoadError, SamplingParams

PROMPT = {"prompt_token_ids": random.Random(0).choices(range(3, 1000), k=150)}
PARAMS = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=3, prompt_logprobs=3)
ORIGINAL = {"original_max_position_embeddings": 64}
LONGROPE = {"short_factor": [1 + i / 9 for i in range(10)], "long_factor": [2.0 + i for i in range(10)]}


def score(folder, **options):
    with LLM(folder, kv_cache_dtype="f32", max_num_batched_tokens=37, **options) as llm:
        return llm.generate(PROMPT, PARAMS)[0]


def set_rope(folder, **keys):
    edit_json(folder / "config.json", remove=("rope_parameters", "rope_scaling", "rope_theta"), **keys)


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"dtype": "float16", "tie_word_embeddings": False, "max_shard_size": "30KB"},
        {"dtype": "float32", "attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01},
        {"num_key_value_heads": 6, "head_dim": 12, "num_hidden_layers": 1},
        {"num_key_value_heads": 1, "head_dim": 64},
    ],
    ids=str,
)
def test_random_checkpoints_match_transformers(tmp_path, monkeypatch, tier, variant):
    monkeypatch.setenv("TOKENMILL_ISA", tier)
    save_random_llama(tmp_path, vocab_size=1003, **variant)
    assert worst_error(score(tmp_path), reference_model(tmp_path)) < 2e-3


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
        {"rope_type": "yarn", "factor": 8.0, **ORIGINAL},
        {"rope_type": "yarn", "factor": 8.0, "beta_fast": 4, "beta_slow": 0.5, "truncate": False, **ORIGINAL},
        {"rope_type": "yarn", "factor": 8.0, "mscale": 2.0, "mscale_all_dim": 0.5, **ORIGINAL},
        {"rope_type": "yarn", "factor": 2.0, "attention_factor": 1.3},
        {"rope_type": "longrope", **LONGROPE, **ORIGINAL},
        {"rope_type": "proportional", "factor": 2.0, "partial_rotary_factor": 0.5},
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_rope_scalings_match_transformers(folder, scaling):
    unscaled = score(folder)
    set_rope(folder, rope_theta=10000.0, rope_scaling=scaling)
    reference = reference_model(folder)
    assert worst_error(score(folder), reference) < 2e-3
    assert worst_error(unscaled, reference) > 0.1


def test_rope_that_depends_on_length_is_fixed_by_max_model_len(folder):
    set_rope(folder, max_position_embeddings=64, rope_scaling={"type": "dynamic", "factor": 4.0})
    assert worst_error(score(folder, max_model_len=158), reference_model(folder)) < 2e-3
    with pytest.raises(InvalidInputError, match=r"max_model_len is 257.* 256"):
        LLM(folder, max_model_len=257)

    longrope = {"type": "longrope", "original_max_position_embeddings": 200, **LONGROPE}
    set_rope(folder, max_position_embeddings=512, rope_scaling=longrope)
    assert worst_error(score(folder, max_model_len=200), reference_model(folder)) < 2e-3


def test_rope_spellings_agree(folder):
    def logprobs(**keys):
        set_rope(folder, **keys)
        return score(folder).prompt_logprobs

    plain = logprobs(rope_theta=100000)
    assert plain == logprobs(rope_parameters={"rope_type": "default", "rope_theta": 100000})
    assert plain == logprobs(rope_theta=100000, rope_scaling=None, rope_parameters={"rope_type": "default"})
    assert plain != logprobs()
    linear = logprobs(rope_theta=100000, rope_scaling={"type": "linear", "factor": 2})
    assert linear == logprobs(rope_theta=100000, rope_scaling={"rope_type": "linear", "factor": 2})
    assert linear == logprobs(rope_parameters={"rope_type": "linear", "factor": 2, "rope_theta": 100000})
    assert linear == logprobs(rope_parameters={"rope_theta": 1e5}, rope_scaling={"type": "linear", "factor": 2})
    assert linear != plain


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rope_scaling": {"type": "spiral"}}, "spiral"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "spiral"),
        ({"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [1]}}, "short_factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "full_attention"),
        ({"rope_scaling": {"factor": 4}}, "add its rope_type"),
        ({"rope_theta": "big"}, "rope_theta"),
        ({"rope_interleaved": True}, "rope_interleaved"),
    ],
)
def test_rope_that_cannot_be_honoured_is_refused(folder, keys, message):
    set_rope(folder, **keys)
    with pytest.raises(ModelLoadError, match=message):
        LLM(folder)


@pytest.mark.parametrize("change", [0, 1])
def test_a_saved_head_is_used_if_it_differs_at_all_though_the_config_ties_it(folder, change):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["lm_head.weight"][-1] += change
    tied = score(folder)
    (folder / "model.safetensors").unlink()
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    assert (score(folder).prompt_logprobs == tied.prompt_logprobs) == (not change)
