"""Translates GGUF's keys and tensors to those of the Hugging Face format, so that no model needs to know of GGUF."""

import re
from collections.abc import Iterator, Mapping

from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.gguf.architectures import ARCHITECTURES, LAYER_NORM_KEY, Architecture
from tokenmill.checkpoint.gguf.model import GgufModel, check_tensors
from tokenmill.checkpoint.gguf.pooling import take_pooling
from tokenmill.checkpoint.gguf.rope import rope_parameters
from tokenmill.checkpoint.pooling import PoolingConfig
from tokenmill.checkpoint.tensors import StoredTensor

_INFORMATIVE_KEYS = ("vocab_size", "rope.scaling.finetuned", "tensor_data_layout")
_MAX_EXPERTS = 2**14
_IN_BLOCK = re.compile(r"blk\.(\d+)\.(.*)")
_STACKED = re.compile(r"ffn_(gate|up|down|gate_up)_exps")


def architecture_name(metadata: Config) -> str:
    """Returns the file's architecture, or raises if it is not a model of one that runs here."""
    if metadata.get("general.type") == "adapter":
        metadata.fail("its general.type is adapter; give its base model as the model, and this with `lora_modules`")
    if metadata.get("general.type") in ("mmproj", "imatrix"):
        metadata.fail(f"its general.type is {metadata.get('general.type')}; give the model's own file")
    if any(key.startswith("prism.hadamard.") for key in metadata.values):
        metadata.fail("prism.hadamard is not supported; use a file whose weights are not rotated")
    return metadata.choice("general.architecture", ARCHITECTURES)


def translate(
    metadata: Config, stored: Mapping[str, StoredTensor]
) -> tuple[Config, dict[str, StoredTensor], PoolingConfig]:
    """Returns the config, the tensors and the pooling settings of the model, without any MTP head."""
    name = architecture_name(metadata)
    architecture, model = ARCHITECTURES[name], GgufModel(metadata, name, stored)
    check_tensors(metadata, model.tensors)

    pooling = take_pooling(model)
    _read_common_keys(model, architecture)
    for special_case in (architecture.special_case, architecture.extension):
        if special_case:
            special_case(model)
    _refuse_unread_keys(model, architecture)
    _undo_conversion(model, architecture)
    tensors = dict(entry for tensor_name in model.tensors for entry in _renamed(model, architecture.names, tensor_name))
    return Config(metadata.source, model.config), tensors, pooling


def translate_mtp_head(metadata: Config, stored: Mapping[str, StoredTensor], depth: int) -> dict[str, StoredTensor]:
    """Returns the tensors of the MTP head in the block after the model's `depth` layers, if there is one.

    The block is translated in the place of the last layer, which is of its kind.
    """
    names = ARCHITECTURES[architecture_name(metadata)].names
    if "nextn.eh_proj" not in names or f"blk.{depth}.nextn.eh_proj.weight" not in stored:
        return {}
    block = {
        name.replace(f"blk.{depth}.", f"blk.{depth - 1}.", 1): tensor
        for name, tensor in stored.items()
        if name.startswith(f"blk.{depth}.")
    }
    _, tensors, _ = translate(metadata, block)
    layers = names["blk"]
    return {name.replace(f"{layers}.{depth - 1}.", f"{layers}.{depth}.", 1): tensor for name, tensor in tensors.items()}


def _read_common_keys(model: GgufModel, architecture: Architecture) -> None:
    embedding = model.tensors.get("token_embd.weight")
    model.config |= {
        "architectures": [architecture.family],
        "vocab_size": embedding.shape[0] if embedding else 1,
        "tie_word_embeddings": "output.weight" not in model.tensors,
        "num_hidden_layers": model.depth,
        "hidden_size": model.width,
        "num_attention_heads": model.heads,
        "num_key_value_heads": next((heads for heads, _ in model.head_shapes if heads), 0),
        "head_dim": model.head_dim,
        "intermediate_size": model.by_layer("feed_forward_length", 0, low=0)[0] or None,
        "max_position_embeddings": model.keys.size("context_length"),
        **architecture.config,
    }
    model.copy(**architecture.keys)
    if LAYER_NORM_KEY not in architecture.keys.values():
        model.config["rms_norm_eps"] = model.keys.positive("attention.layer_norm_rms_epsilon")
    if architecture.has_rope and "position_embd" not in architecture.names:
        model.config["rope_parameters"] = rope_parameters(model)
    if "ffn_exps" in architecture.names:
        model.config["moe_intermediate_size"] = model.uniform("expert_feed_forward_length", 0, low=0) or None
        model.copy(num_experts_per_tok="expert_used_count")
        if count := model.keys.size("expert_count", 0, low=0, high=_MAX_EXPERTS):
            model.config["num_experts"] = count


def _refuse_unread_keys(model: GgufModel, architecture: Architecture) -> None:
    model.require("attention.causal", architecture.is_causal)
    if "attention.value_length" not in model.keys.asked:
        model.require("attention.value_length", model.head_dim)
    for key, value in model.keys.values.items():
        is_on = any(value) if isinstance(value, list) else bool(value)
        if is_on and key not in model.keys.asked and not key.startswith(_INFORMATIVE_KEYS + architecture.ignored):
            model.refuse(key)


def _undo_conversion(model: GgufModel, architecture: Architecture) -> None:
    if "attn_qkv" not in architecture.names:
        for name in model.named("attn_qkv"):
            heads, head_dim = model.head_shapes[int(name.split(".")[1])]
            model.unfuse(name, attn_q=None, attn_k=heads * head_dim, attn_v=heads * head_dim)
    if architecture.pairs_rotary_rows:
        if architecture.has_rope:
            model.require("rope.dimension_count", model.head_dim)
        model.unpair_heads(model.head_dim)
    if architecture.adds_one_to_norms:
        for name, tensor in model.tensors.items():
            if name.endswith("norm.weight") and not name.endswith("ssm_norm.weight"):
                model.tensors[name] = tensor.computed("-1+", lambda weight: weight - 1)


def _renamed(model: GgufModel, names: Mapping[str, str], name: str) -> Iterator[tuple[str, StoredTensor]]:
    in_block = _IN_BLOCK.fullmatch(name)
    prefix, local_name = (f"{names['blk']}.{in_block[1]}.", in_block[2]) if in_block else ("", name)
    stem, _, suffix = local_name.rpartition(".")
    tensor = model.tensors[name]
    if local_name in names:
        yield prefix + names[local_name], tensor
    elif suffix in ("weight", "bias") and stem in names:
        yield f"{prefix}{names[stem]}.{suffix}", tensor
    elif suffix in ("weight", "bias") and "ffn_exps" in names and (stacked := _STACKED.fullmatch(stem)):
        parts = stacked[1].split("_")
        dimensions, count = 3 if suffix == "weight" else 2, model.config.get("num_experts")
        if len(tensor.shape) != dimensions or tensor.shape[0] != count or tensor.shape[1] % len(parts):
            model.misshapen(name)
        for index, expert in enumerate(tensor.unstack()):
            pieces = expert.split(*[tensor.shape[1] // 2] * 2) if len(parts) == 2 else [expert]
            for part, piece in zip(parts, pieces, strict=True):
                yield f"{prefix}{names['ffn_exps']}.{index}.{part}_proj.{suffix}", piece
    else:  # such as a scale for a whole matrix, without which the answers would be wrong
        model.keys.fail(f"the tensor {name!r} is not supported for this architecture")
