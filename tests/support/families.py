"""A tiny config for each family. No size is a multiple of a tile, and windows are shorter than the test's prompt."""

from tests.support.checkpoints import TINY, save_random

_BASE = TINY | {"vocab_size": 1003, "pad_token_id": 0, "num_hidden_layers": 3}
_NO_HEAD_DIM = {key: value for key, value in _BASE.items() if key != "head_dim"}
_UNTIED = _BASE | {"tie_word_embeddings": False}
_WINDOW = {"sliding_window": 37}
_MIXED = _WINDOW | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64, "rope_theta": 5000.0}
_GROWING = {"mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.3}
_ROPE_BY_KIND = {"full_attention": _YARN, "sliding_attention": {"rope_type": "default", "rope_theta": 300.0}}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0, 3.0, 4.0, 5.0]}
_EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 42}
_DELTA_NET = _UNTIED | {"num_hidden_layers": 5, "head_dim": 24, "linear_num_key_heads": 2, "linear_key_head_dim": 12}
_DELTA_NET |= {"linear_num_value_heads": 6, "linear_value_head_dim": 42}
_SHARED_EXPERT = _EXPERTS | {"num_experts": 7, "shared_expert_intermediate_size": 50}
_LATENT = _NO_HEAD_DIM | _EXPERTS | {"num_key_value_heads": 6, "kv_lora_rank": 44, "qk_nope_head_dim": 18}
_LATENT |= {"qk_rope_head_dim": 10, "v_head_dim": 22, "n_routed_experts": 12, "first_k_dense_replace": 1}
_LATENT |= {"routed_scaling_factor": 1.5, "rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}}
_GEMMA4 = _BASE | _WINDOW | {"num_hidden_layers": 5, "global_head_dim": 40, "final_logit_softcapping": 6.0}
_GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2 + ["full_attention"]}
_OPT = {key: _BASE[key] for key in ("vocab_size", "hidden_size", "num_attention_heads", "max_position_embeddings")}
_OPT |= {"num_hidden_layers": 2, "ffn_dim": 100}
_GPT2 = {"vocab_size": 1003, "n_embd": 72, "n_head": 6, "n_layer": 2, "n_positions": 512, "eos_token_id": 2}
_GRANITE = {"embedding_multiplier": 3, "residual_multiplier": 0.6, "attention_multiplier": 0.3, "logits_scaling": 2}
_GRANITE_MOE = _BASE | _GRANITE | {"num_local_experts": 5, "num_experts_per_tok": 3, "intermediate_size": 42}
_GLM_MOE = _UNTIED | _EXPERTS | {"n_routed_experts": 12, "routed_scaling_factor": 1.5, "attention_bias": True}
_MINICPM3 = _NO_HEAD_DIM | {"num_key_value_heads": 6, "kv_lora_rank": 44, "q_lora_rank": 30, "qk_nope_head_dim": 18}
_MINICPM3 |= {"qk_rope_head_dim": 8, "rope_parameters": _LONGROPE | {"original_max_position_embeddings": 64}}
_MUSE = _UNTIED | _MIXED | {"qk_scale_factor": 1.7, "output_multiplier": 0.8, "final_logit_softcapping": 6.0}
_MUSE |= {"post_norm_eps": 0.3, "layer_rope_theta": [1e4, 1e4, 0]}
_MUSE_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_MUSE_VISION |= {"patch_size": 2, "pos_emb_height": 2, "pos_emb_width": 2}
_STABLELM = _NO_HEAD_DIM | {"tie_word_embeddings": False, "partial_rotary_factor": 0.5}
_QWEN4 = _DELTA_NET | {"hc_count": 3, "hc_lowrank": 14, "indexer_n_heads": 12, "indexer_kv_heads": 1}
_QWEN4 |= {"indexer_head_dim": 18, "indexer_budget": 44, "indexer_compress_ratio": 4}
_QWEN4 |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}}
_QWEN4 |= {"layer_types": ["linear_attention", "full_attention"] * 2 + ["linear_attention"]}
_NGRAMS = {"ple_embed_dim": 60, "heads_per_ngram": 3, "ngram_vocab_size_base": 90, "split_ngram_parts": 4}
_LFM = _NO_HEAD_DIM | {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention", "conv", "conv"]}
_LFM3 = (
    _BASE | _WINDOW | {"num_hidden_layers": 4, "layer_types": ["conv", "sliding_attention", "full_attention", "conv"]}
)
_GRANITE4 = _NO_HEAD_DIM | {"layer_types": ["mamba", "attention", "mamba"], "mamba_n_heads": 4, "mamba_d_state": 10}
_GRANITE4 |= {"shared_intermediate_size": 50, "residual_multiplier": 0.6, "attention_multiplier": 0.3}
_NEMOTRON = _UNTIED | {"num_experts_per_tok": 1}
_NEMOTRON |= {"mamba_num_heads": 6, "mamba_head_dim": 42, "n_groups": 2, "ssm_state_size": 10}
_NEMOTRON_MOE = _EXPERTS | {"n_routed_experts": 12, "moe_shared_expert_intermediate_size": 50, "n_group": 4}

# By name: the model_type, and the config.
FAMILIES = {
    "llama": ("llama", _BASE | {"hidden_act": "gelu"}),
    "mistral": ("mistral", _UNTIED | _WINDOW),
    "ministral": ("ministral", _BASE | _MIXED),
    "ministral3": ("ministral3", _BASE | {"rope_parameters": _YARN | _GROWING}),
    "qwen2": ("qwen2", _BASE | _WINDOW | {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": ("qwen3", _BASE),
    "smollm3": ("smollm3", _BASE | _WINDOW | {"no_rope_layer_interval": 2, "use_sliding_window": True}),
    "seed_oss": ("seed_oss", _UNTIED | {"attention_out_bias": True}),
    "gemma": ("gemma", _BASE),
    "gemma2": ("gemma2", _BASE | _WINDOW | {"attn_logit_softcapping": 3.0, "query_pre_attn_scalar": 9}),
    "gemma3": ("gemma3_text", _BASE | _MIXED | {"rope_parameters": _ROPE_BY_KIND, "query_pre_attn_scalar": 90}),
    "gemma4": (
        "gemma4_text",
        _GEMMA4
        | {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": 1003}
        | {"num_kv_shared_layers": 3, "use_double_wide_mlp": True},
    ),
    "gemma4_moe": (
        "gemma4_text",
        _GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 42},
    ),
    "gemma4_unified": ("gemma4_unified_text", _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    "muse_glimmer": (
        "muse_glimmer",
        {"text_config": _MUSE, "vision_config": _MUSE_VISION, "out_hidden_size": 32, "projector_hidden_size": 8},
    ),
    "phi": ("phi", _NO_HEAD_DIM | {"qk_layernorm": True}),
    "stablelm": ("stablelm", _STABLELM | {"use_qkv_bias": True}),
    "stablelm_12b": ("stablelm", _STABLELM | {"qk_layernorm": True, "use_parallel_residual": True}),
    "phi3": ("phi3", _NO_HEAD_DIM | _WINDOW | {"original_max_position_embeddings": 512}),
    "phi4_mini": (
        "phi3",
        _NO_HEAD_DIM
        | {"original_max_position_embeddings": 64, "partial_rotary_factor": 0.7, "rope_parameters": _LONGROPE},
    ),
    "granite": ("granite", _BASE | _GRANITE),
    "granitemoe": ("granitemoe", _GRANITE_MOE),
    "granitemoeshared": ("granitemoeshared", _GRANITE_MOE | {"shared_intermediate_size": 50}),
    "olmo2": ("olmo2", _UNTIED),
    "olmo3": ("olmo3", _UNTIED | _MIXED | {"rope_parameters": _ROPE_BY_KIND}),
    "glm": ("glm", _UNTIED),
    "glm4": ("glm4", _UNTIED),
    "gpt2": ("gpt2", _GPT2 | {"bos_token_id": 1, "scale_attn_by_inverse_layer_idx": True}),
    "opt": ("opt", _OPT),
    "opt_350m": ("opt", _OPT | {"do_layer_norm_before": False, "word_embed_proj_dim": 40}),
    "qwen3_moe": ("qwen3_moe", _UNTIED | _EXPERTS | {"num_experts": 7, "mlp_only_layers": [1], "norm_topk_prob": True}),
    "qwen2_moe": (
        "qwen2_moe",
        _UNTIED | _SHARED_EXPERT | _WINDOW | {"use_sliding_window": True, "max_window_layers": 2},
    ),
    "olmoe": ("olmoe", _NO_HEAD_DIM | {"num_experts": 7, "num_experts_per_tok": 3, "intermediate_size": 42}),
    "mixtral": ("mixtral", _UNTIED | {"num_local_experts": 5}),
    "gpt_oss": ("gpt_oss", _UNTIED | _WINDOW | {"num_local_experts": 7, "swiglu_limit": 2.0, "rope_parameters": _YARN}),
    "deepseek_v2_lite": ("deepseek_v2", _LATENT | {"q_lora_rank": None}),
    "deepseek_v2": (
        "deepseek_v2",
        _LATENT | {"q_lora_rank": 30, "topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2},
    ),
    "deepseek_v3": ("deepseek_v3", _LATENT | {"q_lora_rank": 30, "n_group": 4, "topk_group": 2}),
    "glm4_moe": ("glm4_moe", _GLM_MOE | {"use_qk_norm": True}),
    "glm4_moe_lite": ("glm4_moe_lite", _LATENT | {"q_lora_rank": 30, "mlp_layer_types": ["sparse", "dense", "sparse"]}),
    "minicpm3": ("minicpm3", _MINICPM3 | {"scale_emb": 3, "scale_depth": 1.1, "dim_model_base": 48}),
    "qwen3_5": ("qwen3_5_text", _DELTA_NET),
    "qwen3_5_moe": ("qwen3_5_moe_text", _DELTA_NET | _SHARED_EXPERT),
    "qwen3_next": ("qwen3_next", _DELTA_NET | _SHARED_EXPERT | {"norm_topk_prob": False, "decoder_sparse_step": 2}),
    "qwen4": ("qwen4_text", _QWEN4 | {"indexer_budget": 136, "indexer_compress_ratio": 2}),
    "qwen4_moe": (
        "qwen4_moe_text",
        _QWEN4 | _SHARED_EXPERT | _NGRAMS | {"ple_layer_ids": [3], "output_gate_type": "sigmoid"},
    ),
    "qwen4_exp": (
        "qwen4_exp_text",
        _QWEN4
        | _SHARED_EXPERT
        | _NGRAMS
        | {"ple_layer_ids": [1, 5], "ngram_size": 5, "indexer_budget": 48, "indexer_compress_ratio": 16},
    ),
    "lfm2": ("lfm2", _LFM | {"block_multiple_of": 14, "conv_bias": True}),
    "lfm2_moe": ("lfm2_moe", _LFM | _EXPERTS | {"num_experts": 7, "num_dense_layers": 1, "routed_scaling_factor": 1.5}),
    "lfm3": ("lfm3", _LFM3),
    "granite4": (
        "granitemoehybrid",
        _GRANITE4 | {"num_local_experts": 7, "num_experts_per_tok": 3, "intermediate_size": 42},
    ),
    "granite4_dense": (
        "granitemoehybrid",
        _GRANITE4 | {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope"},
    ),
    "nemotron_h": (
        "nemotron_h",
        _NEMOTRON | {"num_hidden_layers": 5, "hybrid_override_pattern": "M-*M-", "time_step_limit": [0.2, 1.5]},
    ),
    "nemotron_h_moe": (
        "nemotron_h",
        _NEMOTRON
        | _NEMOTRON_MOE
        | {"num_hidden_layers": 4, "hybrid_override_pattern": "ME*E", "topk_group": 2, "moe_latent_size": 40},
    ),
}


def save_family(folder, name, **changes):
    model_type, config = FAMILIES[name]
    return save_random(folder, model_type, config | changes)
