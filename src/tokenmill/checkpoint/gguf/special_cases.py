"""Undoes what the converter does to single architectures, and adds what llama.cpp hard-codes for them."""

from dataclasses import replace

import numpy as np

from tokenmill.checkpoint.dtypes import FLOAT_TYPES
from tokenmill.checkpoint.gguf.model import GgufModel

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
SOFTMAX, SIGMOID = 1, 2
_CLS_POOLING = 2


def llama(model: GgufModel) -> None:
    if "num_experts" in model.config:
        model.config["architectures"] = ["MixtralForCausalLM"]


def mistral3(model: GgufModel) -> None:
    key = "rope.scaling.yarn_log_multiplier"
    if model.keys.get(key):
        model.config["rope_parameters"] |= {"mscale": 1, "mscale_all_dim": model.keys.positive(key)}
    if model.keys.get("attention.temperature_scale"):
        model.config["architectures"] = ["Ministral3ForCausalLM"]
        model.config["rope_parameters"]["llama_4_scaling_beta"] = model.keys.positive("attention.temperature_scale")


def smollm3(model: GgufModel) -> None:
    if "attention.rope_pattern" in model.keys:
        model.config["no_rope_layers"] = model.flags("attention.rope_pattern")


def granite(model: GgufModel) -> None:
    model.require("rope.scaling.finetuned", True)  # false would switch RoPE off
    model.config.setdefault("attention_multiplier", model.head_dim**-0.5)


def olmo2(model: GgufModel) -> None:
    if model.keys.get("attention.sliding_window"):
        model.config["architectures"] = ["Olmo3ForCausalLM"]
        windows(model, period=4)
        unscaled_sliding_rope(model, model.config["rope_parameters"]["rope_theta"])


def glm4(model: GgufModel) -> None:
    if model.keys.get("rope.dimension_sections") in (None, [0, 0, 0, 0]):
        return
    # In a vision model the converter has moved each rotary pair's halves apart, which the family will do again.
    model.unpair_heads(model.keys.size("rope.dimension_count", model.head_dim), undo=True)


def gpt_oss(model: GgufModel) -> None:
    windows(model, period=2)
    model.config["intermediate_size"] = model.uniform("expert_feed_forward_length")
    model.config["rope_parameters"]["truncate"] = model.keys.flag("rope.scaling.yarn_truncate", False)


def stablelm(model: GgufModel) -> None:
    model.keys.flag("use_parallel_residual", False)  # the converter writes true for a config that leaves it out
    model.config["use_parallel_residual"] = not model.has(0, "ffn_norm.weight")
    model.config["qk_layernorm"] = model.has(0, "attn_q_norm.weight")


def muse_glimmer(model: GgufModel) -> None:
    windows(model, period=4)
    config = model.config
    theta = model.keys.positive("rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
    config["rope_parameters"]["rope_theta"] = theta
    config["layer_rope_theta"] = [theta if layer_type == SLIDING else 0 for layer_type in config["layer_types"]]
    for stem in ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"):
        subtract_one(model, stem)


def gemma2(model: GgufModel) -> None:
    windows(model, period=2)
    _gemma_score_scale(model, depth_of_27b=46)


def gemma3(model: GgufModel) -> None:
    windows(model, period=6 if model.keys.get("attention.sliding_window") else 1)
    unscaled_sliding_rope(model, 10000)
    _gemma_score_scale(model, depth_of_27b=62)


def gemma4(model: GgufModel) -> None:
    keys, config = model.keys, model.config
    windows(model, period=6)
    unscaled_sliding_rope(model, 10000)
    sliding_dim = keys.size("attention.key_length_swa")
    model.require("attention.value_length_swa", sliding_dim)
    model.require("rope.dimension_count_swa", sliding_dim)
    model.head_shapes = [
        (heads, sliding_dim if layer_type == SLIDING else full_dim)
        for (heads, full_dim), layer_type in zip(model.head_shapes, config["layer_types"], strict=True)
    ]
    config["per_layer_config"] = {
        str(layer): {"num_key_value_heads": heads, "head_dim": size}
        for layer, (heads, size) in enumerate(model.head_shapes)
    }
    config["num_kv_shared_layers"] = keys.count("attention.shared_kv_layers", 0)
    config["hidden_size_per_layer_input"] = keys.count("embedding_length_per_layer_input", 0)
    config["attention_k_eq_v"] = any(
        model.has(layer, "attn_k.weight") and not model.has(layer, "attn_v.weight") for layer in range(model.depth)
    )
    config["use_double_wide_mlp"] = len(set(model.by_layer("feed_forward_length"))) > 1
    config["enable_moe_block"] = "num_experts" in config
    config["top_k_experts"] = config.get("num_experts_per_tok")


def qwen2_moe(model: GgufModel) -> None:
    # The first files lack both sizes, which then follow from that of a dense MLP.
    keys, config, dense = model.keys, model.config, model.uniform("feed_forward_length")
    config["moe_intermediate_size"] = config["moe_intermediate_size"] or dense // keys.size("expert_used_count")
    config["shared_expert_intermediate_size"] = keys.size("expert_shared_feed_forward_length", dense)
    _shared_expert_gates(model)


def qwen3_next(model: GgufModel) -> None:
    keys = model.keys
    heads, values = keys.size("ssm.time_step_rank"), keys.size("ssm.inner_size")
    period = keys.size("full_attention_interval", 4)
    recurrent = [(layer + 1) % period > 0 for layer in range(model.depth)]
    if "attention.recurrent_layers" in keys:
        recurrent = model.flags("attention.recurrent_layers")
    model.config["layer_types"] = [LINEAR if flag else FULL for flag in recurrent]
    model.config["linear_value_head_dim"] = values // heads

    for layer in range(model.depth):
        block = f"blk.{layer}."
        if recurrent[layer]:  # here `attn_qkv` is not attention's
            model.unfuse(block + "attn_qkv.weight", ssm_qkv=None)
            model.unfuse(block + "attn_qkv_gate.weight", ssm_qkv=None, attn_gate=values)
            model.unfuse(block + "ssm_beta_alpha.weight", ssm_beta=heads, ssm_alpha=heads)
    log_decay_rates(model)
    depthwise_kernels(model, "ssm_conv1d")
    _shared_expert_gates(model)


def qwen3_5(model: GgufModel) -> None:
    qwen3_next(model)
    model.config["linear_value_heads_tiled"] = True


def deepseek2(model: GgufModel) -> None:
    _latent_attention(model)
    _deepseek_experts(model)


def glm4_moe(model: GgufModel) -> None:
    model.config["use_qk_norm"] = model.has(0, "attn_q_norm.weight")
    _deepseek_experts(model)


def minicpm3(model: GgufModel) -> None:
    _latent_attention(model, value_dim=model.width // model.heads)


def _latent_attention(model: GgufModel, value_dim: int | None = None) -> None:
    keys, config = model.keys, model.config
    rope_dim, rank = keys.size("rope.dimension_count"), keys.size("attention.kv_lora_rank")
    # Where the latent's sizes have taken the usual keys, those of the heads have moved.
    suffix = "_mla" if "attention.key_length_mla" in keys else ""
    config["kv_lora_rank"], config["qk_rope_head_dim"] = rank, rope_dim
    config["qk_nope_head_dim"] = keys.size("attention.key_length" + suffix, low=rope_dim + 1) - rope_dim
    config["v_head_dim"] = keys.size("attention.value_length" + suffix, value_dim)
    config["q_lora_rank"] = keys.count("attention.q_lora_rank", 0)
    if suffix:
        model.require("attention.value_length", rank)
    config["rope_parameters"]["partial_rotary_factor"] = 1
    key = "rope.scaling.yarn_log_multiplier"
    if keys.get(key):
        config["rope_parameters"] |= dict.fromkeys(("mscale", "mscale_all_dim"), 10 * keys.positive(key))


def _deepseek_experts(model: GgufModel) -> None:
    keys, config = model.keys, model.config
    # Only V3's way of routing has a bias, and not all of its configs name their sigmoid.
    is_biased = bool(model.named("exp_probs_b"))
    scoring = keys.size("expert_gating_func", SIGMOID if is_biased else SOFTMAX, low=0, high=SIGMOID)
    config["scoring_func"] = "sigmoid" if scoring == SIGMOID else "softmax"
    config["topk_method"] = "noaux_tc" if is_biased else "group_limited_greedy"
    config["norm_topk_prob"] = keys.flag("expert_weights_norm", False)
    config["n_shared_experts"] = keys.count("expert_shared_count", 0)
    config["first_k_dense_replace"] = keys.count("leading_dense_block_count", 0)


def bert(model: GgufModel) -> None:
    if types := model.tensors.get("token_types.weight"):
        model.config["type_vocab_size"] = types.shape[0]
    model.config["max_trained_positions"] = model.config["max_position_embeddings"]
    if "cls.output.weight" in model.tensors and "cls.weight" not in model.tensors:
        model.keys.fail(
            "the converter has left out this reranker's pooler, so its scores are wrong; use its safetensors"
        )


def modernbert(model: GgufModel) -> None:
    keys, key = model.keys, "attention.sliding_window_pattern"
    unscaled_sliding_rope(model, 10000)
    if isinstance(keys.get(key), list):
        model.config["layer_types"] = [SLIDING if flag else FULL for flag in model.flags(key)]
    else:
        model.config["global_attn_every_n_layers"] = keys.size(key, 3) if keys.get("attention.sliding_window") else 1
    model.config["hidden_activation"] = keys.get("hidden_activation", "gelu")
    model.config["classifier_activation"] = keys.get("classifier.activation", "gelu")
    model.config["classifier_pooling"] = "cls" if keys.get("classifier.pooling_type") == _CLS_POOLING else "mean"


def _shared_expert_gates(model: GgufModel) -> None:
    """Gives a shared expert's gate the shape of a matrix, where it is stored as a vector."""
    for name in model.named("ffn_gate_inp_shexp"):
        if model.tensors[name].shape == (model.width,):
            model.tensors[name] = model.tensors[name].computed("row", np.asarray, 1, model.width)


def subtract_one(model: GgufModel, stem: str) -> None:
    """Takes back the 1 that the converter has added to a norm's weights."""
    model.tensors |= {name: model.tensors[name].computed("-1+", lambda w: w - 1) for name in model.named(stem)}


def log_decay_rates(model: GgufModel) -> None:
    """Recovers each recurrent layer's A_log, which is stored as -exp(A_log)."""
    for name in (f"blk.{layer}.ssm_a" for layer in range(model.depth)):
        if rate := model.tensors.get(name):
            if rate.dtype not in FLOAT_TYPES or not (rate.to_float32() <= 0).all():
                model.keys.fail(f"{name} must hold negative floats; convert the model again")
            model.tensors[name] = rate.computed("log-", lambda a: np.log(np.maximum(-a, np.finfo(np.float32).tiny)))


def depthwise_kernels(model: GgufModel, stem: str) -> None:
    """Gives a convolution's weights back the dimension of size 1 that the converter drops."""
    for name in model.named(stem):
        if len((kernel := model.tensors[name]).shape) == 2:
            model.tensors[name] = replace(kernel, shape=(kernel.shape[0], 1, kernel.shape[1]))


def windows(model: GgufModel, period: int) -> None:
    """Sets the sliding-window layers.

    Every nth layer has full attention, unless the file has its own n or a flag for each layer.
    """
    model.copy(sliding_window="attention.sliding_window")
    key = "attention.sliding_window_pattern"
    if isinstance(model.keys.get(key), list):
        sliding = model.flags(key)
    else:
        period = model.keys.count(key, period)
        sliding = [not period or (layer + 1) % period > 0 for layer in range(model.depth)]
    model.config["layer_types"] = [SLIDING if flag else FULL for flag in sliding]


def unscaled_sliding_rope(model: GgufModel, theta: float) -> None:
    sliding = {"rope_theta": model.keys.positive("rope.freq_base_swa", theta)}
    model.config["rope_parameters"] = {FULL: model.config["rope_parameters"], SLIDING: sliding}


def _gemma_score_scale(model: GgufModel, depth_of_27b: int) -> None:
    """Sets query_pre_attn_scalar, which GGUF omits.

    It is the head size except in the 27B model, which is known by its depth.
    """
    is_largest = model.depth == depth_of_27b
    model.config["query_pre_attn_scalar"] = model.width // model.heads if is_largest else model.head_dim
