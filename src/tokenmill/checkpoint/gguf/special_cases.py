"""What the converter does to one architecture alone, and what llama.cpp knows of it that the file does not say."""

from dataclasses import replace

import numpy as np

from tokenmill.checkpoint.dtypes import FLOAT_TYPES
from tokenmill.checkpoint.gguf.draft import Draft

_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_SOFTMAX, _SIGMOID = 1, 2


def llama(draft: Draft) -> None:
    if "num_experts" in draft.config:
        draft.config["architectures"] = ["MixtralForCausalLM"]


def mistral3(draft: Draft) -> None:
    if draft.keys.get(key := "rope.scaling.yarn_log_multiplier"):
        draft.config["rope_parameters"] |= {"mscale": 1, "mscale_all_dim": draft.keys.positive(key)}
    if draft.keys.get(key := "attention.temperature_scale"):
        draft.config["architectures"] = ["Ministral3ForCausalLM"]
        draft.config["rope_parameters"]["llama_4_scaling_beta"] = draft.keys.positive(key)


def smollm3(draft: Draft) -> None:
    if "attention.rope_pattern" in draft.keys:
        draft.config["no_rope_layers"] = draft.flags("attention.rope_pattern")


def granite(draft: Draft) -> None:
    draft.require("rope.scaling.finetuned", True)  # false would switch RoPE off
    draft.config.setdefault("attention_multiplier", draft.head_dim**-0.5)


def olmo2(draft: Draft) -> None:
    if draft.keys.get("attention.sliding_window"):
        draft.config["architectures"] = ["Olmo3ForCausalLM"]
        _windows(draft, period=4)
        _unscaled_sliding_rope(draft, draft.config["rope_parameters"]["rope_theta"])


def glm4(draft: Draft) -> None:
    if draft.keys.get("rope.dimension_sections") in (None, [0, 0, 0, 0]):
        return
    # In a vision model the converter has moved each rotary pair's halves apart, which the family will do again.
    draft.unpair_heads(draft.keys.size("rope.dimension_count", draft.head_dim), undo=True)


def gpt_oss(draft: Draft) -> None:
    _windows(draft, period=2)
    draft.config["intermediate_size"] = draft.uniform("expert_feed_forward_length")
    draft.config["rope_parameters"]["truncate"] = draft.keys.flag("rope.scaling.yarn_truncate", False)


def gemma2(draft: Draft) -> None:
    _windows(draft, period=2)
    _gemma_score_scale(draft, depth_of_27b=46)


def gemma3(draft: Draft) -> None:
    _windows(draft, period=6 if draft.keys.get("attention.sliding_window") else 1)
    _unscaled_sliding_rope(draft, 10000)
    _gemma_score_scale(draft, depth_of_27b=62)


def gemma4(draft: Draft) -> None:
    keys, config = draft.keys, draft.config
    _windows(draft, period=6)
    _unscaled_sliding_rope(draft, 10000)
    sliding_dim = keys.size("attention.key_length_swa")
    draft.require("attention.value_length_swa", sliding_dim)
    draft.require("rope.dimension_count_swa", sliding_dim)
    draft.head_shapes = [
        (heads, sliding_dim if kind == _SLIDING else full_dim)
        for (heads, full_dim), kind in zip(draft.head_shapes, config["layer_types"], strict=True)
    ]
    config["per_layer_config"] = {
        str(layer): {"num_key_value_heads": heads, "head_dim": size}
        for layer, (heads, size) in enumerate(draft.head_shapes)
    }
    config["num_kv_shared_layers"] = keys.count("attention.shared_kv_layers", 0)
    config["hidden_size_per_layer_input"] = keys.count("embedding_length_per_layer_input", 0)
    config["attention_k_eq_v"] = any(
        draft.has(layer, "attn_k.weight") and not draft.has(layer, "attn_v.weight") for layer in range(draft.depth)
    )
    config["use_double_wide_mlp"] = len(set(draft.by_layer("feed_forward_length"))) > 1
    config["enable_moe_block"] = "num_experts" in config
    config["top_k_experts"] = config.get("num_experts_per_tok")


def qwen3_next(draft: Draft) -> None:
    keys, tensors = draft.keys, draft.tensors
    heads, values = keys.size("ssm.time_step_rank"), keys.size("ssm.inner_size")
    period = keys.size("full_attention_interval", 4)
    recurrent = [(layer + 1) % period > 0 for layer in range(draft.depth)]
    if "attention.recurrent_layers" in keys:
        recurrent = draft.flags("attention.recurrent_layers")
    draft.config["layer_types"] = [_LINEAR if flag else _FULL for flag in recurrent]
    draft.config["linear_value_head_dim"] = values // heads

    for layer in range(draft.depth):
        block = f"blk.{layer}."
        if recurrent[layer]:  # where `attn_qkv` is not attention's
            draft.unfuse(block + "attn_qkv.weight", ssm_qkv=None)
            draft.unfuse(block + "attn_qkv_gate.weight", ssm_qkv=None, attn_gate=values)
            draft.unfuse(block + "ssm_beta_alpha.weight", ssm_beta=heads, ssm_alpha=heads)
        if rate := tensors.get(name := block + "ssm_a"):
            if rate.dtype not in FLOAT_TYPES or not (rate.to_float32() <= 0).all():
                keys.fail(f"{name} must hold negative floats; convert the model again")
            tensors[name] = rate.computed("log-", lambda a: np.log(np.maximum(-a, np.finfo(np.float32).tiny)))
        if (taps := tensors.get(name := block + "ssm_conv1d.weight")) and len(taps.shape) == 2:
            tensors[name] = replace(taps, shape=(taps.shape[0], 1, taps.shape[1]))
        if (share := tensors.get(name := block + "ffn_gate_inp_shexp.weight")) and share.shape == (draft.width,):
            tensors[name] = share.computed("row", np.asarray, 1, draft.width)


def qwen3_5(draft: Draft) -> None:
    qwen3_next(draft)
    draft.config["linear_value_heads_tiled"] = True


def deepseek2(draft: Draft) -> None:
    keys, config = draft.keys, draft.config
    turning, rank = keys.size("rope.dimension_count"), keys.size("attention.kv_lora_rank")
    # Where the latent's sizes have taken the usual keys, those of the heads have moved.
    suffix = "_mla" if "attention.key_length_mla" in keys else ""
    config["kv_lora_rank"], config["qk_rope_head_dim"] = rank, turning
    config["qk_nope_head_dim"] = keys.size("attention.key_length" + suffix, low=turning + 1) - turning
    config["v_head_dim"] = keys.size("attention.value_length" + suffix)
    config["q_lora_rank"] = keys.count("attention.q_lora_rank", 0)
    if suffix:
        draft.require("attention.value_length", rank)
    config["rope_parameters"]["partial_rotary_factor"] = 1
    if keys.get(key := "rope.scaling.yarn_log_multiplier"):
        config["rope_parameters"] |= dict.fromkeys(("mscale", "mscale_all_dim"), 10 * keys.positive(key))

    # Only V3's way of routing has a bias, and not all of its configs name their sigmoid.
    is_biased = bool(draft.named("exp_probs_b"))
    scoring = keys.size("expert_gating_func", _SIGMOID if is_biased else _SOFTMAX, low=0, high=_SIGMOID)
    config["scoring_func"] = "sigmoid" if scoring == _SIGMOID else "softmax"
    config["topk_method"] = "noaux_tc" if is_biased else "group_limited_greedy"
    config["norm_topk_prob"] = keys.flag("expert_weights_norm", False)
    config["n_shared_experts"] = keys.count("expert_shared_count", 0)
    config["first_k_dense_replace"] = keys.count("leading_dense_block_count", 0)


def _windows(draft: Draft, period: int) -> None:
    """Every nth layer is full, unless the file has its own n, or a flag for each layer."""
    draft.copy(sliding_window="attention.sliding_window")
    if isinstance(draft.keys.get(key := "attention.sliding_window_pattern"), list):
        sliding = draft.flags(key)
    else:
        period = draft.keys.count(key, period)
        sliding = [not period or (layer + 1) % period > 0 for layer in range(draft.depth)]
    draft.config["layer_types"] = [_SLIDING if flag else _FULL for flag in sliding]


def _unscaled_sliding_rope(draft: Draft, theta: float) -> None:
    sliding = {"rope_theta": draft.keys.positive("rope.freq_base_swa", theta)}
    draft.config["rope_parameters"] = {_FULL: draft.config["rope_parameters"], _SLIDING: sliding}


def _gemma_score_scale(draft: Draft, depth_of_27b: int) -> None:
    """The file does not record it. Only the largest model's is not the head size, and its depth gives it away."""
    is_largest = draft.depth == depth_of_27b
    draft.config["query_pre_attn_scalar"] = draft.width // draft.heads if is_largest else draft.head_dim
