"""From GGUF's keys and tensors to those of the Hugging Face format, so that no family needs to know of GGUF."""

import re
from collections.abc import Iterator, Mapping

from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.dtypes import FLOAT_TYPES
from tokenmill.checkpoint.gguf.architectures import ARCHITECTURES, Architecture
from tokenmill.checkpoint.gguf.draft import Draft
from tokenmill.checkpoint.gguf.rope import rope_parameters
from tokenmill.checkpoint.tensors import StoredTensor, Tensors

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


def translate(metadata: Config, stored: Mapping[str, StoredTensor]) -> tuple[Config, Tensors]:
    name = architecture_name(metadata)
    architecture, draft = ARCHITECTURES[name], Draft(metadata, name, stored)
    for tensor_name, tensor in draft.tensors.items():
        if 0 in tensor.shape or (len(tensor.shape) == 1 and tensor.dtype not in FLOAT_TYPES):
            metadata.fail(f"{tensor_name} is empty, or is a vector that is not in floats; convert the model again")

    _read_common_keys(draft, architecture)
    if architecture.special_case:
        architecture.special_case(draft)
    _refuse_unread_keys(draft, architecture)
    _undo_conversion(draft, architecture)
    tensors = dict(entry for tensor_name in draft.tensors for entry in _renamed(draft, architecture.names, tensor_name))
    return Config(metadata.source, draft.config), Tensors(metadata.source, tensors)


def _read_common_keys(draft: Draft, architecture: Architecture) -> None:
    embedding = draft.tensors.get("token_embd.weight")
    draft.config |= {
        "architectures": [architecture.family],
        "vocab_size": embedding.shape[0] if embedding else 1,
        "tie_word_embeddings": "output.weight" not in draft.tensors,
        "num_hidden_layers": draft.depth,
        "hidden_size": draft.width,
        "num_attention_heads": draft.heads,
        "num_key_value_heads": draft.head_shapes[0][0],
        "head_dim": draft.head_dim,
        "intermediate_size": draft.by_layer("feed_forward_length", 0, low=0)[0] or None,
        "max_position_embeddings": draft.keys.size("context_length"),
        **architecture.config,
    }
    draft.copy(**architecture.keys)
    if "position_embd" not in architecture.names:
        draft.config["rms_norm_eps"] = draft.keys.positive("attention.layer_norm_rms_epsilon")
        draft.config["rope_parameters"] = rope_parameters(draft)
    if "ffn_exps" in architecture.names:
        draft.config["moe_intermediate_size"] = draft.uniform("expert_feed_forward_length", 0, low=0) or None
        draft.copy(num_experts_per_tok="expert_used_count")
        if count := draft.keys.size("expert_count", 0, low=0, high=_MAX_EXPERTS):
            draft.config["num_experts"] = count


def _refuse_unread_keys(draft: Draft, architecture: Architecture) -> None:
    draft.require("attention.causal", True)
    if "attention.value_length" not in draft.keys.asked:
        draft.require("attention.value_length", draft.head_dim)
    for key, value in draft.keys.values.items():
        is_on = any(value) if isinstance(value, list) else bool(value)
        if is_on and key not in draft.keys.asked and not key.startswith(_INFORMATIVE_KEYS + architecture.ignored):
            draft.refuse(key)


def _undo_conversion(draft: Draft, architecture: Architecture) -> None:
    if "attn_qkv" not in architecture.names:
        for name in draft.named("attn_qkv"):
            heads, head_dim = draft.head_shapes[int(name.split(".")[1])]
            draft.unfuse(name, attn_q=None, attn_k=heads * head_dim, attn_v=heads * head_dim)
    if architecture.pairs_rotary_rows:
        draft.require("rope.dimension_count", draft.head_dim)
        draft.unpair_heads(draft.head_dim)
    if architecture.adds_one_to_norms:
        for name, tensor in draft.tensors.items():
            if name.endswith("norm.weight") and not name.endswith("ssm_norm.weight"):
                draft.tensors[name] = tensor.computed("-1+", lambda weight: weight - 1)


def _renamed(draft: Draft, names: Mapping[str, str], name: str) -> Iterator[tuple[str, StoredTensor]]:
    in_block = _IN_BLOCK.fullmatch(name)
    prefix, own = (f"{names['blk']}.{in_block[1]}.", in_block[2]) if in_block else ("", name)
    stem, _, kind = own.rpartition(".")
    tensor = draft.tensors[name]
    if own in names:
        yield prefix + names[own], tensor
    elif kind in ("weight", "bias") and stem in names:
        yield f"{prefix}{names[stem]}.{kind}", tensor
    elif kind in ("weight", "bias") and "ffn_exps" in names and (stacked := _STACKED.fullmatch(stem)):
        parts = stacked[1].split("_")
        dimensions, count = 3 if kind == "weight" else 2, draft.config.get("num_experts")
        if len(tensor.shape) != dimensions or tensor.shape[0] != count or tensor.shape[1] % len(parts):
            draft.misshapen(name)
        for index, expert in enumerate(tensor.unstack()):
            pieces = expert.split(*[tensor.shape[1] // 2] * 2) if len(parts) == 2 else [expert]
            for part, piece in zip(parts, pieces, strict=True):
                yield f"{prefix}{names['ffn_exps']}.{index}.{part}_proj.{kind}", piece
    else:  # such as a scale for a whole matrix, without which the answers would be wrong
        draft.keys.fail(f"the tensor {name!r} is not supported for this architecture")
