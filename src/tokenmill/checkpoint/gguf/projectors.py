"""Lists each kind of mmproj file, with the models that it serves and the names of its keys, tensors and tokens."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.tensors import StoredTensor

_MAX_LAYERS = 4096
_EPSILON_KEY, _MERGE_KEY = "attention.layer_norm_epsilon", "projector.scale_factor"


@dataclass
class Mmproj:
    """Holds an mmproj file while its keys and tensors are translated to Hugging Face's."""

    keys: Config  # these are the keys under clip.vision
    model_keys: Config  # these are the keys under the model's architecture
    tensors: dict[str, StoredTensor]  # under their GGUF names
    text: dict[str, Any]  # the text model's config
    vision: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)  # the keys beside those two sections
    processor: dict[str, Any] = field(default_factory=dict)

    @property
    def depth(self) -> int:
        return self.keys.size("block_count", high=_MAX_LAYERS)

    def tensor(self, name: str, dimensions: int) -> StoredTensor:
        if name not in self.tensors or len(self.tensors[name].shape) != dimensions:
            self.keys.fail(f"the tensor {name} is missing or misshapen; convert the model again")
        return self.tensors[name]


class Projector(NamedTuple):
    wrappers: Mapping[str, str]  # the multimodal architecture, by the GGUF architecture of its text model
    # By a tensor's whole name, or else by the stem before its last dot. Braces stand for the number of a layer.
    names: Mapping[str, str]
    tokens: Mapping[str, tuple[str, ...]]  # for each config key, the spellings of its token, best first
    read: Callable[[Mmproj], None]  # fills in the configs, and undoes what the converter does to the tensors


def _in_layers(prefix: str, **names: str) -> dict[str, str]:
    return {f"v.blk.{{}}.{stem}": f"{prefix}.{{}}.{name}" for stem, name in names.items()}


def _siglip_names(body: str) -> dict[str, str]:
    attention = {f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")}
    others = {"ln1": "layer_norm1", "ln2": "layer_norm2", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}
    return _in_layers(f"{body}.encoder.layers", **attention, **others) | {
        "v.patch_embd": f"{body}.embeddings.patch_embedding",
        "v.position_embd": f"{body}.embeddings.position_embedding",
        "v.post_ln": f"{body}.post_layernorm",
    }


def _siglip(mmproj: Mmproj) -> None:
    keys, tensors = mmproj.keys, mmproj.tensors
    outputs, inputs = mmproj.tensor("v.blk.0.ffn_up.weight", 2).shape
    if outputs == keys.size("embedding_length") != inputs:  # older files have the two names exchanged
        exchanged = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
        mmproj.tensors = {
            ".".join(exchanged.get(word, word) for word in name.split(".")): tensor for name, tensor in tensors.items()
        }
    mmproj.vision |= {
        "intermediate_size": mmproj.tensor("v.blk.0.ffn_up.weight", 2).shape[0],  # the key may hold a wrong default
        "num_hidden_layers": mmproj.depth,
        "num_attention_heads": keys.size("attention.head_count"),
        "image_size": keys.size("image_size"),
        "layer_norm_eps": keys.positive(_EPSILON_KEY),
    }


def _idefics3(mmproj: Mmproj) -> None:
    _siglip(mmproj)
    side = mmproj.keys.size("image_size")
    mmproj.config["scale_factor"] = mmproj.keys.size(_MERGE_KEY)
    # Older files lack the key. The published models have up to four tiles along a side.
    mmproj.processor["size"] = {"longest_edge": mmproj.keys.size("preproc_image_size", 4 * side)}
    mmproj.processor["max_image_size"] = {"longest_edge": side}


def _gemma3(mmproj: Mmproj) -> None:
    _siglip(mmproj)
    keys, name = mmproj.keys, "mm.soft_emb_norm.weight"
    side = keys.size("image_size")
    mmproj.config["mm_tokens_per_image"] = (side // keys.size("patch_size") // keys.size(_MERGE_KEY, 4)) ** 2
    mmproj.processor["size"] = {"height": side, "width": side}
    mmproj.tensors[name] = mmproj.tensor(name, 1).computed("-1+", lambda weight: weight - 1)


def _qwen3_vl(mmproj: Mmproj) -> None:
    keys, tensors, merge = mmproj.keys, mmproj.tensors, mmproj.keys.size("spatial_merge_size", 2)
    flags = keys.choices("is_deepstack_layers", (False, True), mmproj.depth) if "is_deepstack_layers" in keys else []
    deepstack = [layer for layer, flag in enumerate(flags) if flag]
    mmproj.vision |= {
        "intermediate_size": keys.size("feed_forward_length"),
        "depth": mmproj.depth,
        "num_heads": keys.size("attention.head_count"),
        "spatial_merge_size": merge,
        "num_position_embeddings": mmproj.tensor("v.position_embd.weight", 2).shape[0],
        "deepstack_visual_indexes": deepstack,
    }
    # The converter seldom records the limits. These defaults are those of the published models.
    token_pixels = (keys.size("patch_size") * merge) ** 2
    mmproj.processor["size"] = {
        "shortest_edge": keys.size("image_min_pixels", 64 * token_pixels, high=2**26),
        "longest_edge": keys.size("image_max_pixels", 16384 * token_pixels, high=2**26),
    }
    sections = mmproj.model_keys.numbers("rope.dimension_sections", 4)[:3]
    mmproj.text["rope_parameters"] = mmproj.text["rope_parameters"] | {"mrope_section": sections}

    # The converter splits the convolution into its two frames, and numbers each merger by its layer.
    first, second = (mmproj.tensor(f"v.patch_embd.weight{suffix}", 4) for suffix in ("", ".1"))
    if first.shape != second.shape:
        keys.fail("the two parts of v.patch_embd.weight differ in shape; convert the model again")
    del tensors["v.patch_embd.weight.1"]
    shape = (*first.shape[:2], 2, *first.shape[2:])
    tensors["v.patch_embd.weight"] = first.computed("frames", lambda w: np.stack([w, second.to_float32()], 2), *shape)
    for index, layer in enumerate(deepstack):
        prefix = f"v.deepstack.{layer}."
        for name in [name for name in tensors if name.startswith(prefix)]:
            tensors[f"v.merger.{index}.{name.removeprefix(prefix)}"] = tensors.pop(name)


def _gemma4_common(mmproj: Mmproj, patch_dimensions: int) -> None:
    keys, name = mmproj.keys, "v.patch_embd.weight"
    mmproj.vision |= {"pooling_kernel_size": keys.size(_MERGE_KEY, 3), "rms_norm_eps": keys.positive(_EPSILON_KEY)}
    mmproj.vision["patch_channels_first"] = True  # as the converter has reordered the weights
    mmproj.tensors[name] = mmproj.tensor(name, patch_dimensions).flattened()
    mmproj.processor["do_normalize"] = True
    # GGUF does not record this. Of the published models, those with per-layer embeddings are causal throughout.
    mmproj.text["use_bidirectional_attention"] = None if mmproj.text["hidden_size_per_layer_input"] else "vision"


def _gemma4(mmproj: Mmproj) -> None:
    _gemma4_common(mmproj, patch_dimensions=4)
    [head_dim] = mmproj.tensor("v.blk.0.attn_q_norm.weight", 1).shape
    mmproj.vision |= {
        "intermediate_size": mmproj.keys.size("feed_forward_length"),
        "num_hidden_layers": mmproj.depth,
        "num_attention_heads": mmproj.keys.size("attention.head_count"),
        "num_key_value_heads": mmproj.tensor("v.blk.0.attn_k.weight", 2).shape[0] // head_dim,
        "head_dim": head_dim,
        "position_embedding_size": mmproj.tensor("v.position_embd.weight", 3).shape[1],
        "use_clipped_linears": any(name.endswith(".input_max") for name in mmproj.tensors),
        "standardize": "v.std_bias" in mmproj.tensors,
    }


def _gemma4_unified(mmproj: Mmproj) -> None:
    _gemma4_common(mmproj, patch_dimensions=2)
    table = mmproj.tensor("v.position_embd.weight", 3)
    axes, positions, width = table.shape
    mmproj.vision |= {"mm_embed_dim": width, "mm_posemb_size": positions}
    mmproj.tensors[table.name] = table.computed("swapped", lambda w: w.swapaxes(0, 1), positions, axes, width)


_QWEN_MERGER = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}
_QWEN_NAMES = {
    **_in_layers("visual.blocks", ln1="norm1", ln2="norm2", attn_qkv="attn.qkv", attn_out="attn.proj"),
    **_in_layers("visual.blocks", ffn_up="mlp.linear_fc1", ffn_down="mlp.linear_fc2"),
    **{f"v.merger.{{}}.{stem}": f"visual.deepstack_merger_list.{{}}.{name}" for stem, name in _QWEN_MERGER.items()},
    "v.patch_embd": "visual.patch_embed.proj",
    "v.position_embd": "visual.pos_embed",
    "v.post_ln": "visual.merger.norm",
    "mm.0": "visual.merger.linear_fc1",
    "mm.2": "visual.merger.linear_fc2",
}
_QWEN_WRAPPERS = {
    "qwen3vl": "Qwen3VLForConditionalGeneration",
    "qwen3vlmoe": "Qwen3VLMoeForConditionalGeneration",
    "qwen35": "Qwen3_5ForConditionalGeneration",
    "qwen35moe": "Qwen3_5MoeForConditionalGeneration",
    "qwen4exp": "Qwen4ExpForConditionalGeneration",
}
_QWEN_TOKENS = {
    "image_token_id": ("<|image_pad|>",),
    "vision_start_token_id": ("<|vision_start|>",),
    "vision_end_token_id": ("<|vision_end|>",),
}
_GEMMA3_NAMES = _siglip_names("vision_tower") | {
    "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
    "mm.input_projection.weight": "multi_modal_projector.mm_input_projection_weight",
}
_GEMMA3_TOKENS = {
    # The converter often cuts the vocabulary off before the placeholder. Any token will do, as its row is replaced.
    "image_token_index": ("<image_soft_token>", "<pad>"),
    "boi_token_index": ("<start_of_image>",),
    "eoi_token_index": ("<end_of_image>",),
}
_GEMMA4_LAYERS = "model.vision_tower.encoder.layers"
_GEMMA4_LINEARS = {f"attn_{name}": f"self_attn.{name[0]}_proj" for name in ("q", "k", "v", "out")}
_GEMMA4_LINEARS |= {f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")}
_GEMMA4_PROJECTION = {"mm.input_projection": "model.embed_vision.embedding_projection"}
_GEMMA4_NAMES = {
    **_in_layers(_GEMMA4_LAYERS, **_GEMMA4_LINEARS),  # for the bounds of their inputs and outputs
    **_in_layers(
        _GEMMA4_LAYERS, **{f"{stem}.weight": f"{layer}.linear.weight" for stem, layer in _GEMMA4_LINEARS.items()}
    ),
    **_in_layers(_GEMMA4_LAYERS, ln1="input_layernorm", attn_post_norm="post_attention_layernorm"),
    **_in_layers(_GEMMA4_LAYERS, ln2="pre_feedforward_layernorm", ffn_post_norm="post_feedforward_layernorm"),
    **_in_layers(_GEMMA4_LAYERS, attn_q_norm="self_attn.q_norm", attn_k_norm="self_attn.k_norm"),
    **{f"v.std_{name}": f"model.vision_tower.std_{name}" for name in ("bias", "scale")},
    **_GEMMA4_PROJECTION,
    "v.patch_embd": "model.vision_tower.patch_embedder.input_proj",
    "v.position_embd.weight": "model.vision_tower.patch_embedder.position_embedding_table",
}
_GEMMA4_UNIFIED_NAMES = _GEMMA4_PROJECTION | {
    "v.patch_norm.1": "model.vision_embedder.patch_ln1",
    "v.patch_embd": "model.vision_embedder.patch_dense",
    "v.patch_norm.2": "model.vision_embedder.patch_ln2",
    "v.position_embd.weight": "model.vision_embedder.pos_embedding",
    "v.patch_norm.3": "model.vision_embedder.pos_norm",
}
_GEMMA4_TOKENS = {"image_token_id": ("<|image|>",), "boi_token_id": ("<|image>",), "eoi_token_id": ("<image|>",)}

# By the file's projector_type.
PROJECTORS = {
    "gemma3": Projector({"gemma3": "Gemma3ForConditionalGeneration"}, _GEMMA3_NAMES, _GEMMA3_TOKENS, _gemma3),
    "gemma4uv": Projector(
        {"gemma4": "Gemma4UnifiedForConditionalGeneration"}, _GEMMA4_UNIFIED_NAMES, _GEMMA4_TOKENS, _gemma4_unified
    ),
    "gemma4v": Projector({"gemma4": "Gemma4ForConditionalGeneration"}, _GEMMA4_NAMES, _GEMMA4_TOKENS, _gemma4),
    "idefics3": Projector(
        {"llama": "Idefics3ForConditionalGeneration"},
        _siglip_names("model.vision_model") | {"mm.model.fc": "model.connector.modality_projection.proj"},
        {"image_token_id": ("<image>",), "fake_image_token_id": ("<fake_token_around_image>",)},
        _idefics3,
    ),
    "qwen3vl_merger": Projector(_QWEN_WRAPPERS, _QWEN_NAMES, _QWEN_TOKENS, _qwen3_vl),
}


def projector_type(metadata: Mapping[str, Any]) -> str:
    """Returns the kind of a file's vision encoder. A file that also has an audio encoder names a kind for each."""
    return str(metadata.get("clip.vision.projector_type") or metadata.get("clip.projector_type") or "unnamed")


def misfit(model: Mapping[str, Any], metadata: Mapping[str, Any]) -> str | None:
    """Returns how the keys of a model and an mmproj file show that they do not belong together, if they do."""
    kind, architecture = projector_type(metadata), str(model.get("general.architecture"))
    if kind not in PROJECTORS:  # some older kinds give another width than the model's
        return None
    if architecture not in PROJECTORS[kind].wrappers:
        return f"it is for {' or '.join(PROJECTORS[kind].wrappers)}, and the model is {architecture}"
    given, width = metadata.get("clip.vision.projection_dim"), model.get(f"{architecture}.embedding_length")
    if given != width:
        return f"it is for a model of width {given}, and this one's is {width}"
    flags, taken = metadata.get("clip.vision.is_deepstack_layers"), model.get(f"{architecture}.n_deepstack_layers", 0)
    if (count := flags.count(True) if isinstance(flags, list) else 0) != taken:
        return f"it has {count} DeepStack layers, and the model takes {taken}"
    return None
