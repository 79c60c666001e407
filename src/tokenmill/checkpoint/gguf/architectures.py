"""From GGUF's keys and tensor names to those of the Hugging Face format."""

from collections.abc import Mapping
from typing import Any

from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.tensors import StoredTensor, Tensors, unpair

_ARCHITECTURES = {"llama": "LlamaForCausalLM"}
_CONFIG_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
}
_SCALING_KEYS = {
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scale_linear": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
_HEAD_DIM_KEYS = ("attention.value_length", "rope.dimension_count")
_INFORMATIVE_KEYS = ("vocab_size", "rope.scaling.finetuned", "tensor_data_layout")
_TENSOR_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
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


def translate(metadata: Config, stored: Mapping[str, StoredTensor]) -> tuple[Config, Tensors]:
    architecture = metadata.choice("general.architecture", tuple(_ARCHITECTURES))
    prefix = f"{architecture}."
    own = {key.removeprefix(prefix): value for key, value in metadata.values.items() if key.startswith(prefix)}
    head_dim = metadata.size(prefix + "embedding_length") // metadata.size(prefix + "attention.head_count")
    head_dim = metadata.size(prefix + "attention.key_length", head_dim)
    if head_dim % 2:
        metadata.fail(f"heads of {head_dim} dimensions cannot be rotated in pairs")
    for key, value in own.items():
        known = key in _CONFIG_KEYS or key in _SCALING_KEYS or key in _INFORMATIVE_KEYS
        if value and not known and not (key in _HEAD_DIM_KEYS and value == head_dim):
            metadata.fail(f"{prefix}{key} is not supported for this architecture")

    renamed = {}
    for name, tensor in stored.items():
        parts = name.split(".")
        if "attn_q" in parts or "attn_k" in parts:
            tensor = unpair(tensor, head_dim)
        renamed[".".join(_TENSOR_NAMES.get(part, part) for part in parts)] = tensor
    tensors = Tensors(metadata.source, renamed)

    config = {ours: own.get(theirs) for theirs, ours in _CONFIG_KEYS.items()} | {
        "architectures": [_ARCHITECTURES[architecture]],
        "vocab_size": stored["token_embd.weight"].shape[0] if "token_embd.weight" in stored else 1,
        "tie_word_embeddings": "output.weight" not in stored,
        "attention_bias": "blk.0.attn_q.bias" in stored,
        "mlp_bias": "blk.0.ffn_up.bias" in stored,
        "rope_scaling": _rope_scaling(metadata, own, tensors, head_dim),
    }
    return Config(metadata.source, config), tensors


def _rope_scaling(metadata: Config, own: Mapping[str, Any], tensors: Tensors, head_dim: int) -> dict[str, Any]:
    scaling = {ours: own[theirs] for theirs, ours in _SCALING_KEYS.items() if own.get(theirs)}
    if scaling.get("rope_type") == "none" or "factor" not in scaling:
        scaling = {}
    else:
        scaling.setdefault("rope_type", "linear")
    if "rope_factors_long.weight" in tensors:
        metadata.fail("rope_factors_long is not supported for this architecture")
    if "rope_freqs.weight" not in tensors:
        return scaling
    if scaling:
        metadata.fail("rope_freqs together with rope.scaling is not supported")
    # Llama 3's scaling arrives worked out, as a divisor for each frequency.
    factors = tensors.take("rope_freqs.weight", head_dim // 2).to_float32().tolist()
    return {"rope_type": "longrope", "short_factor": factors, "long_factor": factors, "attention_factor": 1}
