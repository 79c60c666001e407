"""Lists each GGUF architecture, with the model class that runs it and the names of its keys and tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tokenmill.checkpoint.gguf import hybrids, qwen4, special_cases
from tokenmill.checkpoint.gguf.model import GgufModel

_LLAMA_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "cls.output": "score",
    "blk": "model.layers",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_QUERY_KEY_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_FUSED_MLP = {"ffn_up": "mlp.gate_up_proj"}
_EXPERTS = {"ffn_gate_inp": "mlp.gate", "ffn_exps": "mlp.experts"}
_AFTER_ATTENTION = {"post_attention_norm": "post_attention_layernorm"}
_OUTPUT_NORMS = _AFTER_ATTENTION | {"post_ffw_norm": "post_feedforward_layernorm"}
_GEMMA_NAMES = _LLAMA_NAMES | _OUTPUT_NORMS | _QUERY_KEY_NORMS | {"ffn_norm": "pre_feedforward_layernorm"}
_GEMMA4_NAMES = _GEMMA_NAMES | {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_exps": "experts",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
}
_MTP_NAMES = {
    **{f"nextn.{name}": name for name in ("eh_proj", "enorm", "hnorm", "embed_tokens")},
    **{f"nextn.shared_head_{name}": f"shared_head.{name}" for name in ("norm", "head")},
}
_QWEN2_MOE_NAMES = {
    **_LLAMA_NAMES | _EXPERTS,
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
_HYBRID_NAMES = {
    **_QWEN2_MOE_NAMES | _MTP_NAMES | _QUERY_KEY_NORMS | _AFTER_ATTENTION,
    "ssm_in": "linear_attn.in_proj_qkvz",
    "ssm_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_STREAM_MIXER = {"norm": "hc_norm", "down": "input_mix_weight_down", "up": "input_mix_weight_up"}
_QWEN4_NAMES = {
    **_HYBRID_NAMES,
    **{
        f"{stem}_{part}": f"{module}.{name}"
        for stem, module in (
            ("hc_attn", "attn_hyper_connection"),
            ("hc_ffn", "mlp_hyper_connection"),
            ("output_hc", "model.hyper_connection_mixer"),
            ("nextn.hc_head", "hyper_connection_mixer"),
        )
        for part, name in (_STREAM_MIXER | {"inject": "block_inject_weight"}).items()
    },
    **{f"indexer.{part}_proj": f"self_attn.indexer.{part}_proj" for part in "qk"},
    **{f"indexer.{part}_norm": f"self_attn.indexer.{part}_layernorm" for part in "qk"},
    **{f"ple_{part}": f"ple.{part}_proj" for part in ("key", "value")},
    **{f"ple_{part}": f"ple.{part}" for part in ("norm_key", "norm_query", "norm_conv", "conv1d")},
    **{f"ple_head_{part}": f"ple.ple_embedding.ngram_heads_{part}" for part in ("offsets", "vocab_sizes")},
    "ple_layer_multipliers": "ple.ple_embedding.layer_multipliers",
    "ple_table": "ple.ple_embedding.ngram_embedding",
}
_LFM_NAMES = {
    **_LLAMA_NAMES | _QUERY_KEY_NORMS,
    **dict.fromkeys(("output_norm", "token_embd_norm"), "model.embedding_norm"),  # LFM2's last norm is misnamed
    **{f"shortconv.{part}": f"conv.{part}" for part in ("in_proj", "conv", "out_proj")},
    "attn_norm": "operator_norm",
    "ffn_norm": "ffn_norm",
    "ffn_gate": "feed_forward.w1",
    "ffn_up": "feed_forward.w3",
    "ffn_down": "feed_forward.w2",
}
_LFM2_NAMES = {
    **_LFM_NAMES,
    **{f"attn_{part}_norm": f"self_attn.{part}_layernorm" for part in "qk"},
    "attn_output": "self_attn.out_proj",
}
_LFM2_MOE_NAMES = _LFM2_NAMES | {
    "ffn_gate_inp": "feed_forward.gate",
    "ffn_exps": "feed_forward.experts",
    "exp_probs_b.bias": "feed_forward.expert_bias",
}
_LFM3_NAMES = _LFM_NAMES | {
    "attn_gate": "self_attn.g_proj",
    "post_attention_norm": "post_operator_norm",
    "post_ffw_norm": "post_ffn_norm",
}
_LATENT_ATTENTION = {
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q_a", "q_b", "kv_b", "k_b", "v_b")},
    **{f"attn_{part}_norm": f"self_attn.{part}_layernorm" for part in ("q_a", "kv_a")},
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
}
_DEEPSEEK_EXPERTS = {
    **_EXPERTS,
    **{f"ffn_{part}_shexp": f"mlp.shared_experts.{part}_proj" for part in ("gate", "up", "down")},
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
}
_DEEPSEEK_NAMES = _LLAMA_NAMES | _LATENT_ATTENTION | _DEEPSEEK_EXPERTS | _MTP_NAMES
_GLM4_MOE_NAMES = _LLAMA_NAMES | _QUERY_KEY_NORMS | _AFTER_ATTENTION | _DEEPSEEK_EXPERTS | _MTP_NAMES
_GRANITE_MOE_NAMES = {
    **_LLAMA_NAMES,
    "ffn_gate_inp": "block_sparse_moe.router.layer",
    "ffn_exps": "block_sparse_moe.experts",
    **{f"ffn_{part}_shexp": f"shared_mlp.{part}_proj" for part in ("gate", "up")},
    "ffn_down_shexp": "shared_mlp.output_linear",
}
_MAMBA2 = {"ssm_in": "in_proj", "ssm_conv1d": "conv1d", "ssm_norm": "norm", "ssm_out": "out_proj"}
_MAMBA2 |= {"ssm_a": "A_log", "ssm_d": "D", "ssm_dt.bias": "dt_bias"}
_GRANITE_HYBRID_NAMES = {
    **_GRANITE_MOE_NAMES,
    **{stem: f"mamba.{name}" for stem, name in _MAMBA2.items()},
    **{f"ffn_{part}": _GRANITE_MOE_NAMES[f"ffn_{part}_shexp"] for part in ("gate", "up", "down")},
}
_NEMOTRON_H_NAMES = {
    "token_embd": "backbone.embeddings",
    "output_norm": "backbone.norm_f",
    "output": "lm_head",
    "blk": "backbone.layers",
    "attn_norm": "norm",
    **{stem: f"mixer.{name}" for stem, name in _MAMBA2.items()},
    **{f"attn_{part}": f"mixer.{part[0]}_proj" for part in ("q", "k", "v", "output")},
    **{f"ffn_{part}": f"mixer.{part}_proj" for part in ("up", "down")},
}
_NEMOTRON_H_MOE_NAMES = {
    **_NEMOTRON_H_NAMES,
    **{f"ffn_{part}_shexp": f"mixer.shared_experts.{part}_proj" for part in ("up", "down")},
    "ffn_gate_inp": "mixer.gate",
    "ffn_exps": "mixer.experts",
    "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
}
_PHI2_NAMES = {
    **_LLAMA_NAMES,
    "output_norm": "model.final_layernorm",
    "attn_output": "self_attn.dense",
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}
_STABLELM_NAMES = _LLAMA_NAMES | {f"attn_{part}_norm": f"self_attn.{part}_layernorm" for part in "qk"}
_GLM4_NAMES = {
    **_LLAMA_NAMES | _FUSED_MLP,
    "post_attention_norm": "post_self_attn_layernorm",
    "post_ffw_norm": "post_mlp_layernorm",
}
_GPT_OSS_NAMES = {
    **_LLAMA_NAMES | _AFTER_ATTENTION | _EXPERTS,
    "ffn_gate_inp": "mlp.router",
    "attn_sinks.weight": "self_attn.sinks",
}
_GPT2_NAMES = {
    "token_embd": "wte",
    "position_embd": "wpe",
    "output_norm": "ln_f",
    "output": "lm_head",
    "blk": "h",
    "attn_norm": "ln_1",
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}
_BERT_EMBEDDINGS = {
    "token_embd": "embeddings.word_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "token_embd_norm": "embeddings.LayerNorm",
}
_BERT_NAMES = {
    **_BERT_EMBEDDINGS,
    "position_embd": "embeddings.position_embeddings",
    "cls": "pooler.dense",
    "cls.output": "classifier",
    "blk": "encoder.layer",
    **{f"attn_{name[0]}": f"attention.self.{name}" for name in ("query", "key", "value")},
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
}
_NOMIC_NAMES = {
    **_LLAMA_NAMES | _BERT_EMBEDDINGS,
    "blk": "layers",
    "attn_output_norm": "post_attention_layernorm",
    "layer_output_norm": "post_mlp_layernorm",
}
_MODERNBERT_NAMES = {
    "token_embd": "embeddings.tok_embeddings",
    "token_embd_norm": "embeddings.norm",
    "output_norm": "final_norm",
    "cls": "head.dense",
    "cls.norm": "head.norm",
    "cls.output": "classifier",
    "blk": "layers",
    "attn_norm": "attn_norm",
    "attn_qkv": "attn.Wqkv",
    "attn_output": "attn.Wo",
    "ffn_norm": "mlp_norm",
    "ffn_up": "mlp.Wi",
    "ffn_down": "mlp.Wo",
}

LAYER_NORM_KEY = "attention.layer_norm_epsilon"
_LAYER_NORM = {"layer_norm_eps": LAYER_NORM_KEY}
_FINAL_CAP = {"final_logit_softcapping": "final_logit_softcapping"}
_GRANITE_KEYS = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_HYBRID_KEYS = {
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_num_key_heads": "ssm.group_count",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_value_heads": "ssm.time_step_rank",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
}
_DEEPSEEK_KEYS = {
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "routed_scaling_factor": "expert_weights_scale",
}
_NEMOTRON_H_KEYS = _DEEPSEEK_KEYS | {
    "layer_norm_epsilon": LAYER_NORM_KEY,
    "moe_shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "moe_latent_size": "moe_latent_size",
}
_GPT2_KEYS = {
    "n_layer": "block_count",
    "n_positions": "context_length",
    "n_embd": "embedding_length",
    "n_inner": "feed_forward_length",
    "n_head": "attention.head_count",
    "layer_norm_epsilon": LAYER_NORM_KEY,
}
# In text, the axes of a multimodal RoPE all count the same positions, and no layer is given image features.
_FOR_IMAGES = ("rope.dimension_sections", "n_deepstack_layers", "deepstack_mapping")
# Granite 4's dense models are written by the converter for its hybrids, with sizes for layers that they lack.
_FOR_GRANITE_HYBRIDS = ("ssm.", "expert_shared_feed_forward_length")


@dataclass(frozen=True)
class Architecture:
    family: str
    # By a tensor's whole name within its block, or else by the stem before .weight or .bias. "blk" names the list of
    # layers, and "ffn_exps" the list of a layer's experts.
    names: Mapping[str, str] = field(default_factory=lambda: _LLAMA_NAMES)
    special_case: Callable[[GgufModel], None] | None = None
    keys: Mapping[str, str] = field(default_factory=dict)  # from config keys to GGUF keys with positive numbers
    config: Mapping[str, Any] = field(default_factory=dict)
    ignored: tuple[str, ...] = ()  # the prefixes of keys that have no effect
    pairs_rotary_rows: bool = False  # the converter has permuted Q and K to RoPE's interleaved layout
    adds_one_to_norms: bool = False  # the converter has added 1 to norm weights, which the model does again
    is_causal: bool = True
    has_rope: bool = True
    extension: Callable[[GgufModel], None] | None = None  # runs after the special case of the family that it extends


_LLAMA = Architecture("LlamaForCausalLM", pairs_rotary_rows=True)
_QWEN2 = Architecture("Qwen2ForCausalLM", ignored=_FOR_IMAGES)
_QWEN3 = replace(_QWEN2, family="Qwen3ForCausalLM", names=_LLAMA_NAMES | _QUERY_KEY_NORMS)
_QWEN3_MOE = Architecture(
    "Qwen3MoeForCausalLM", {**_QWEN3.names, **_EXPERTS}, config={"norm_topk_prob": True}, ignored=_FOR_IMAGES
)
_QWEN3_5 = Architecture(
    "Qwen3_5ForCausalLM",
    _HYBRID_NAMES,
    special_cases.qwen3_5,
    _HYBRID_KEYS,
    ignored=_FOR_IMAGES,
    adds_one_to_norms=True,
)
_NEMOTRON_H = Architecture(
    "NemotronHForCausalLM",
    _NEMOTRON_H_NAMES,
    hybrids.nemotron_h,
    _NEMOTRON_H_KEYS,
    # The converter copies these from the config, where the model has no use for them either.
    ignored=("rope.", "attention.layer_norm_rms_epsilon", "expert_shared_count"),
    pairs_rotary_rows=True,
    has_rope=False,
)
_GEMMA3 = Architecture("Gemma3ForCausalLM", _GEMMA_NAMES, special_cases.gemma3, _FINAL_CAP, adds_one_to_norms=True)
_BERT = Architecture("BertModel", _BERT_NAMES, special_cases.bert, _LAYER_NORM, is_causal=False)

ARCHITECTURES = {
    "bert": _BERT,
    "chatglm": Architecture("GlmForCausalLM", _LLAMA_NAMES | _FUSED_MLP),
    "deepseek2": Architecture("DeepseekV2ForCausalLM", _DEEPSEEK_NAMES, special_cases.deepseek2, _DEEPSEEK_KEYS),
    "gemma": Architecture("GemmaForCausalLM", adds_one_to_norms=True),
    "gemma-embedding": replace(
        _GEMMA3, config={"use_bidirectional_attention": True}, ignored=("dense_2_", "dense_3_"), is_causal=False
    ),
    "gemma2": Architecture(
        "Gemma2ForCausalLM",
        _GEMMA_NAMES,
        special_cases.gemma2,
        _FINAL_CAP | {"attn_logit_softcapping": "attn_logit_softcapping"},
        adds_one_to_norms=True,
    ),
    "gemma3": _GEMMA3,
    "gemma4": Architecture("Gemma4ForCausalLM", _GEMMA4_NAMES, special_cases.gemma4, _FINAL_CAP),
    "glm4": Architecture("Glm4ForCausalLM", _GLM4_NAMES, special_cases.glm4),
    "glm4moe": Architecture("Glm4MoeForCausalLM", _GLM4_MOE_NAMES, special_cases.glm4_moe, _DEEPSEEK_KEYS),
    "gpt-oss": Architecture("GptOssForCausalLM", _GPT_OSS_NAMES, special_cases.gpt_oss),
    "gpt2": Architecture("GPT2LMHeadModel", _GPT2_NAMES, keys=_GPT2_KEYS, config={"matrices_outputs_first": True}),
    "granite": replace(
        _LLAMA,
        family="GraniteForCausalLM",
        special_case=special_cases.granite,
        keys=_GRANITE_KEYS,
        ignored=_FOR_IMAGES + _FOR_GRANITE_HYBRIDS,
    ),
    "granitehybrid": Architecture(
        "GraniteMoeHybridForCausalLM",
        _GRANITE_HYBRID_NAMES,
        hybrids.granite_hybrid,
        _GRANITE_KEYS,
        pairs_rotary_rows=True,
    ),
    "granitemoe": Architecture(
        "GraniteMoeSharedForCausalLM",
        _GRANITE_MOE_NAMES,
        special_cases.granite,
        _GRANITE_KEYS | {"shared_intermediate_size": "expert_shared_feed_forward_length"},
        ignored=_FOR_GRANITE_HYBRIDS,
        pairs_rotary_rows=True,
    ),
    "lfm2": Architecture("Lfm2ForCausalLM", _LFM2_NAMES, hybrids.lfm2),
    "lfm2moe": Architecture(
        "Lfm2MoeForCausalLM", _LFM2_MOE_NAMES, hybrids.lfm2_moe, {"routed_scaling_factor": "expert_weights_scale"}
    ),
    "lfm3": Architecture("Lfm3ForCausalLM", _LFM3_NAMES, hybrids.lfm3),
    "llama": replace(_LLAMA, names=_LLAMA_NAMES | _EXPERTS, special_case=special_cases.llama),
    "minicpm3": Architecture("MiniCPM3ForCausalLM", _LLAMA_NAMES | _LATENT_ATTENTION, special_cases.minicpm3),
    "mistral3": replace(_LLAMA, special_case=special_cases.mistral3),
    "modern-bert": Architecture(
        "ModernBertModel",
        _MODERNBERT_NAMES,
        special_cases.modernbert,
        {"norm_eps": LAYER_NORM_KEY, "local_attention": "attention.sliding_window"},
        ignored=("attention.layer_norm_rms_epsilon",),  # the converter writes the one epsilon under both names
        is_causal=False,
    ),
    "muse-glimmer": Architecture(
        "MuseGlimmerForCausalLM",
        _GEMMA_NAMES | {"attn_gate": "self_attn.gate_proj"},
        special_cases.muse_glimmer,
        _FINAL_CAP | {"output_multiplier": "logit_scale"},
        {"qk_scale_factor": 1, "final_logit_softcapping": None},  # the factor is in the weights of the queries' norm
        pairs_rotary_rows=True,
    ),
    "nemotron_h": _NEMOTRON_H,
    "nemotron_h_moe": replace(_NEMOTRON_H, names=_NEMOTRON_H_MOE_NAMES),
    "nomic-bert": replace(_BERT, family="NomicBertModel", names=_NOMIC_NAMES),
    "olmo2": Architecture("Olmo2ForCausalLM", _LLAMA_NAMES | _QUERY_KEY_NORMS | _OUTPUT_NORMS, special_cases.olmo2),
    "olmoe": Architecture("OlmoeForCausalLM", _LLAMA_NAMES | _QUERY_KEY_NORMS | _EXPERTS),
    "phi2": Architecture("PhiForCausalLM", _PHI2_NAMES, keys=_LAYER_NORM),
    "phi3": Architecture(
        "Phi3ForCausalLM", _LLAMA_NAMES | _FUSED_MLP, keys={"sliding_window": "attention.sliding_window"}
    ),
    "qwen2": _QWEN2,
    "qwen2moe": Architecture("Qwen2MoeForCausalLM", _QWEN2_MOE_NAMES, special_cases.qwen2_moe),
    "qwen2vl": _QWEN2,
    "qwen3": _QWEN3,
    "qwen35": _QWEN3_5,
    "qwen35moe": replace(_QWEN3_5, family="Qwen3_5MoeForCausalLM"),
    "qwen3moe": _QWEN3_MOE,
    "qwen3next": replace(_QWEN3_5, family="Qwen3NextForCausalLM", special_case=special_cases.qwen3_next),
    "qwen3vl": _QWEN3,
    "qwen3vlmoe": _QWEN3_MOE,
    "qwen4exp": replace(
        _QWEN3_5,
        family="Qwen4ExpForCausalLM",
        names=_QWEN4_NAMES,
        extension=qwen4.qwen4,
        ignored=(*_FOR_IMAGES, "ple.image_token_id"),
    ),
    "seed_oss": Architecture("SeedOssForCausalLM", _LLAMA_NAMES | _AFTER_ATTENTION),
    "smollm3": replace(_LLAMA, family="SmolLM3ForCausalLM", special_case=special_cases.smollm3),
    "stablelm": Architecture("StableLmForCausalLM", _STABLELM_NAMES, special_cases.stablelm, _LAYER_NORM),
}
