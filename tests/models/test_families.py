import json
import random

import pytest
import safetensors.torch

from tests.support import checkpoints
from tests.support.checkpoints import edit_json, reference_model, worst_error
from tests.support.families import FAMILIES, save_family
from tests.support.native import TIERS
from tests.support.pooling import POOLING_FAMILIES
from tokenmill import LLM, ModelLoadError, SamplingParams
from tokenmill.models import registry

PROMPT = {"prompt_token_ids": random.Random(0).choices(range(3, 1000), k=170)}
PROMPT["prompt_token_ids"][72] = 2  # n-grams start again after an end of text, here just before a step's end
PARAMS = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=3, prompt_logprobs=3)


def score(folder, prompt=PROMPT, params=PARAMS, **options):
    with LLM(folder, **{"kv_cache_dtype": "f32", "max_num_batched_tokens": 37} | options) as llm:
        return llm.generate(prompt, params)[0]


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def mistakes(config):
    """Changes to a config that a sound comparison must notice."""
    if text := config.get("text_config"):
        yield from ({"text_config": text | mistake} for mistake in mistakes(text))
    rope = config.get("rope_parameters") if config.get("position_embedding_type", "rope") == "rope" else None
    if "layer_rope_theta" in config:
        yield {"layer_rope_theta": config["layer_rope_theta"][::-1]}
    elif rope and "rope_theta" in rope:
        yield {"rope_parameters": rope | {"rope_theta": rope["rope_theta"] * 2}}
    elif rope:
        yield from (
            {"rope_parameters": rope | {kind: settings | {"rope_theta": 900}}} for kind, settings in rope.items()
        )
    if rope and "llama_4_scaling_beta" in rope:
        yield {"rope_parameters": rope | {"llama_4_scaling_beta": 0}}
    if config.get("sliding_window"):
        yield {"sliding_window": config["sliding_window"] + 1}
    if "indexer_budget" in config:
        yield {"indexer_budget": config["indexer_budget"] - config["indexer_compress_ratio"]}
        yield {"output_gate_type": "silu" if config["output_gate_type"] == "sigmoid" else "sigmoid"}
    if config.get("ple_layer_ids"):
        yield {"eos_token_id": 1}
    if "time_step_limit" in config:
        yield {"time_step_limit": [0.5, 1.0]}
    counts = ("num_experts_per_tok", "top_k_experts", "topk_group")
    yield from ({key: config[key] - 1} for key in counts if (config.get(key) or 0) > 1)


def test_every_family_has_a_case():
    text_types = {wrapper.model_type: wrapper.text_type for wrapper in registry.WRAPPERS.values()}
    cases = {text_types.get(name, name) for name, _ in (*FAMILIES.values(), *POOLING_FAMILIES.values())}
    assert cases == {row[0] for row in registry.FAMILIES.values()}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_random_checkpoint_matches_transformers(tmp_path, monkeypatch, caplog, family):
    reference = reference_model(save_family(tmp_path, family))
    for tier in TIERS:
        monkeypatch.setenv("TOKENMILL_ISA", tier)
        exact = score(tmp_path)
        assert worst_error(exact, reference) < 2e-3
    assert not [record for record in caplog.records if record.name.startswith("tokenmill")]
    monkeypatch.delenv("TOKENMILL_ISA")

    # Rounding sends a few tokens to other experts, so it is the median that must stay close.
    # With int8 weights, every tier but avx2 rounds activations to 8 bits too.
    for weight_format, most in (("int8", 0.2 if TIERS[0] == "avx2" else 0.25), ("int4", 1.5)):
        rounded = score(tmp_path, weight_format=weight_format, kv_cache_dtype="auto")
        assert checkpoints.median_difference(exact, rounded) < most

    config = config_of(tmp_path)
    for mistake in mistakes(config):
        (tmp_path / "config.json").write_text(json.dumps(config | mistake))
        assert worst_error(score(tmp_path), reference) > 0.02, mistake


@pytest.mark.parametrize(
    ("family", "removed", "added"),
    [
        ("qwen2", ["layer_types"], {}),
        ("qwen3_moe", [], {"use_qk_norm": True, "qkv_bias": False, "shared_expert_intermediate_size": 0}),
        ("qwen3_5_moe", [], {"output_gate_type": "swish"}),
        ("qwen2_moe", ["layer_types"], {}),
        ("gemma", [], {"hidden_act": "gelu"}),
        ("glm4_moe_lite", [], {"partial_rotary_factor": 1.0, "topk_method": "noaux_tc"}),
        ("deepseek_v3", ["architectures"], {"model_type": "kimi_k2"}),
        ("smollm3", ["layer_types", "no_rope_layers"], {}),
        ("gemma2", ["layer_types", "tie_word_embeddings", "hidden_activation"], {}),
        (
            "gemma3",
            ["layer_types", "rope_parameters"],
            {"sliding_window_pattern": 2, "rope_theta": 5000.0, "rope_local_base_freq": 300.0}
            | {"rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}},
        ),
        (
            "qwen4_moe",
            [],
            {"layer_types": FAMILIES["qwen4_moe"][1]["layer_types"], "full_attention_interval": 4}
            | {"mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1},
        ),
        (
            "lfm2",
            ["layer_types", "intermediate_size", "rope_parameters", "tie_word_embeddings"],
            {"full_attn_idxs": [1], "block_ff_dim": 100, "rope_theta": 1e6, "tie_embedding": True, "use_pos_enc": True},
        ),
        ("granite4", [], {"layer_types": ["mamba", "attention", "mamba"], "position_embedding_type": "nope"}),
        (
            "nemotron_h",
            ["layers_block_type", "head_dim"],
            {"hybrid_override_pattern": "M-*M-", "attention_head_dim": 20, "sliding_window": None},
        ),
        (
            "nemotron_h_moe",
            [],
            {"layers_block_type": ["mamba", "moe", "attention", "moe"], "time_step_limit": [0.0, float("inf")]}
            | {"num_nextn_predict_layers": 1, "mtp_hybrid_override_pattern": "*E", "partial_rotary_factor": 1.0},
        ),
        ("gemma4_moe", ["per_layer_config"], {"global_head_dim": 40, "num_global_key_value_heads": 1}),
        ("qwen3_5", ["layer_types", "partial_rotary_factor"], {"full_attention_interval": 4, "attn_output_gate": True}),
        (
            "deepseek_v3",
            ["rope_interleave"],
            {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1},
        ),
    ],
)
def test_the_spellings_of_published_configs(tmp_path, family, removed, added):
    expected = score(save_family(tmp_path, family)).prompt_logprobs
    edit_json(tmp_path / "config.json", remove=removed, **added)
    assert score(tmp_path).prompt_logprobs == expected


@pytest.mark.parametrize(
    ("family", "defaults"),
    [
        ("qwen3_5", {"num_key_value_heads": 4}),
        ("qwen3_next", {"num_experts_per_tok": 10}),
    ],
)
def test_a_key_that_is_left_out_has_the_default_of_transformers(tmp_path, family, defaults):
    expected = score(save_family(tmp_path, family, num_attention_heads=8, num_experts=12, **defaults)).prompt_logprobs
    edit_json(tmp_path / "config.json", remove=defaults)
    assert score(tmp_path).prompt_logprobs == expected


def test_experts_that_are_stored_stacked(tmp_path):
    expected = score(save_family(tmp_path, "qwen3_moe")).prompt_logprobs
    tensors = {name: value.bfloat16() for name, value in reference_model(tmp_path).state_dict().items()}
    assert (
        "model.layers.0.mlp.experts.gate_up_proj"
        in tensors.keys() - safetensors.torch.load_file(tmp_path / "model.safetensors").keys()
    )
    (tmp_path / "model.safetensors").unlink()
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    assert score(tmp_path).prompt_logprobs == expected


@pytest.mark.parametrize(
    ("family", "wrapper", "vision"),
    [
        (
            "gemma3",
            "gemma3",
            {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1},
        ),
        ("gemma4", "gemma4", None),
        ("gemma4_unified", "gemma4_unified", None),
        ("qwen3_5", "qwen3_5", {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1}),
        ("qwen3_5_moe", "qwen3_5_moe", {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1}),
        (
            "mistral",
            "mistral3",
            {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1},
        ),
        (
            "deepseek_v3",
            "kimi_k25",
            {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1},
        ),
        ("qwen3", "qwen3_vl", {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1}),
        ("qwen2", "qwen2_5_vl", {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1}),
    ],
)
def test_the_text_model_inside_a_multimodal_checkpoint(tmp_path, caplog, family, wrapper, vision):
    model_type, text = FAMILIES[family]
    if wrapper.endswith("_vl"):
        text = text | {"head_dim": 12, "rope_parameters": {"rope_theta": 1e4, "mrope_section": [2, 2, 2]}}
    config = {
        "text_config": text | ({"model_type": model_type} if wrapper == "mistral3" else {}),
        "vision_config": vision,
    }
    config["tie_word_embeddings"] = text["tie_word_embeddings"]
    checkpoints.save_random(tmp_path, wrapper, config, kind="AutoModelForImageTextToText")
    assert worst_error(score(tmp_path), reference_model(tmp_path, "AutoModelForImageTextToText")) < 2e-3
    assert not [record for record in caplog.records if record.name.startswith("tokenmill")]


@pytest.mark.parametrize(
    ("model", "kind"),
    [
        ("openai-community/gpt2", "AutoModelForCausalLM"),
        ("HuggingFaceTB/SmolVLM-256M-Instruct", "AutoModelForImageTextToText"),
    ],
)
def test_real_weights(caplog, model, kind):
    result = score(model, "The lighthouse keeper climbed the stairs every evening, and lit the lamp. " * 4)
    assert worst_error(result, reference_model(model, kind)) < 2e-3
    assert not [record for record in caplog.records if record.name.startswith("tokenmill")]


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"architectures": ["MambaForCausalLM"]}, "'MambaForCausalLM' is not supported"),
        ("llama", {"sliding_window": 16}, "sliding_window is not supported"),
        ("llama", {"final_logit_softcapping": 30}, "final_logit_softcapping is not supported"),
        ("llama", {"layer_types": ["chunked_attention"] * 3}, "chunked_attention"),
        ("llama", {"hidden_act": "xielu"}, "xielu"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention is not supported"),
        ("gemma4", {"num_kv_shared_layers": 4, "use_double_wide_mlp": False}, "num_kv_shared_layers"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention is not supported"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv is not supported"),
        ("qwen2_moe", {"use_qk_norm": True}, "use_qk_norm is not supported"),
        ("mixtral", {"num_experts_per_tok": 6}, "only 5 experts"),
        ("deepseek_v3", {"n_group": 5}, "n_group"),
        ("deepseek_v3", {"index_topk": 2048}, "index_topk is not supported"),
        ("qwen3_5", {"linear_num_key_heads": 4}, "linear_num_value_heads"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type is not supported"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, family, changes, message):
    edit_json(save_family(tmp_path, family) / "config.json", **changes)
    with pytest.raises(ModelLoadError, match=message):
        LLM(tmp_path)
