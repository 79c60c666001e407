"""Undoes what the converter does to LFM and to the Mamba-2 hybrids. A layer without KV heads has no attention."""

import math

import numpy as np

from tokenmill.checkpoint.gguf import special_cases
from tokenmill.checkpoint.gguf.model import GgufModel
from tokenmill.checkpoint.gguf.special_cases import FULL, LINEAR, SIGMOID

_CONV = "conv"


def lfm2(model: GgufModel) -> None:
    model.config["block_auto_adjust_ff_dim"] = False  # the converter has already adjusted the MLP's width
    _short_convolutions(model)


def lfm2_moe(model: GgufModel) -> None:
    keys, config = model.keys, model.config
    model.require("expert_gating_func", SIGMOID)
    config["num_dense_layers"] = keys.count("leading_dense_block_count", 0)
    config["norm_topk_prob"] = keys.flag("expert_weights_norm", True)
    config["use_expert_bias"] = bool(model.named("exp_probs_b"))
    _short_convolutions(model)


def lfm3(model: GgufModel) -> None:
    special_cases.windows(model, period=1)
    special_cases.unscaled_sliding_rope(model, 10000)
    model.config["use_sandwich_norm"] = model.has(0, "post_attention_norm.weight")
    model.config["use_attention_gate"] = bool(model.named("attn_gate"))
    _short_convolutions(model)


def granite_hybrid(model: GgufModel) -> None:
    keys, config = model.keys, model.config
    _mamba2(model)
    config["layer_types"] = [FULL if heads else LINEAR for heads, _ in model.head_shapes]
    config["position_embedding_type"] = "rope" if keys.flag("rope.scaling.finetuned", True) else "nope"
    config.setdefault("attention_multiplier", model.head_dim**-0.5)
    config["num_local_experts"] = config.get("num_experts", 0)
    # Without experts, the shared MLP is the only one.
    width = 0 if config["num_local_experts"] else config["intermediate_size"]
    config["shared_intermediate_size"] = keys.count("expert_shared_feed_forward_length", width)


def nemotron_h(model: GgufModel) -> None:
    config, widths = model.config, model.by_layer("feed_forward_length", low=0)
    _mamba2(model)
    feed_forward = "moe" if "num_experts" in config else "mlp"
    config["layer_types"] = [
        feed_forward if width else FULL if heads else LINEAR
        for width, (heads, _) in zip(widths, model.head_shapes, strict=True)
    ]
    config["intermediate_size"] = max(widths)
    if "num_experts" in config:
        model.require("expert_gating_func", SIGMOID)
        config["n_routed_experts"] = config["num_experts"]
        config["norm_topk_prob"] = model.keys.flag("expert_weights_norm", False)


def _short_convolutions(model: GgufModel) -> None:
    config = model.config
    config["norm_eps"] = config.pop("rms_norm_eps")
    config["conv_L_cache"] = model.keys.size("shortconv.l_cache")
    layers = zip(model.head_shapes, config.get("layer_types", [FULL] * model.depth), strict=True)
    config["layer_types"] = [attention if heads else _CONV for (heads, _), attention in layers]
    special_cases.depthwise_kernels(model, "shortconv.conv")


def _mamba2(model: GgufModel) -> None:
    keys, config = model.keys, model.config
    heads, inner = keys.size("ssm.time_step_rank"), keys.size("ssm.inner_size")
    config |= {"mamba_n_heads": heads, "mamba_d_head": inner // heads, "mamba_n_groups": keys.size("ssm.group_count")}
    config |= {"mamba_d_state": keys.size("ssm.state_size"), "mamba_d_conv": keys.size("ssm.conv_kernel")}
    for layer in range(model.depth):
        for local_name in ("ssm_a", "ssm_d", "ssm_norm.weight"):  # vectors, stored with a row for each head or group
            name = f"blk.{layer}.{local_name}"
            if tensor := model.tensors.get(name):
                model.tensors[name] = tensor.computed("flat", np.ravel, math.prod(tensor.shape))
    special_cases.log_decay_rates(model)
    special_cases.depthwise_kernels(model, "ssm_conv1d")
