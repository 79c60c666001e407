"""Finds the family that a checkpoint belongs to, and checks that it has used all that the checkpoint says."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from tokenmill.checkpoint.checkpoint import Checkpoint
from tokenmill.checkpoint.config import Config
from tokenmill.models.decoder import Decoder
from tokenmill.models.families import (
    deepseek,
    dense,
    gemma,
    gemma4,
    gpt2,
    gpt_oss,
    llama,
    mixtral,
    opt,
    qwen,
    qwen_hybrid,
)
from tokenmill.models.family import Family, ImageInput
from tokenmill.models.scope import Scope
from tokenmill.models.vision import qwen as qwen_vision
from tokenmill.models.vision import siglip
from tokenmill.models.vision.tower import Tower

logger = logging.getLogger(__name__)

# By `architectures`, with the `model_type` that stands in where that is absent.
_FAMILIES: dict[str, tuple[str, type[Family]]] = {
    "DeepseekV2ForCausalLM": ("deepseek_v2", deepseek.DeepseekV2),
    "DeepseekV3ForCausalLM": ("deepseek_v3", deepseek.DeepseekV3),
    "Gemma2ForCausalLM": ("gemma2", gemma.Gemma2),
    "Gemma3ForCausalLM": ("gemma3_text", gemma.Gemma3),
    "Gemma4ForCausalLM": ("gemma4_text", gemma4.Gemma4),
    "Gemma4UnifiedForCausalLM": ("gemma4_unified_text", gemma4.Gemma4Unified),
    "GlmForCausalLM": ("glm", dense.Glm),
    "Glm4ForCausalLM": ("glm4", dense.Glm4),
    "GPT2LMHeadModel": ("gpt2", gpt2.Gpt2),
    "GptOssForCausalLM": ("gpt_oss", gpt_oss.GptOss),
    "GraniteForCausalLM": ("granite", dense.Granite),
    "LlamaForCausalLM": ("llama", llama.Llama),
    "Ministral3ForCausalLM": ("ministral3", dense.Ministral3),
    "MinistralForCausalLM": ("ministral", dense.Mistral),
    "MistralForCausalLM": ("mistral", dense.Mistral),
    "MixtralForCausalLM": ("mixtral", mixtral.Mixtral),
    "Olmo2ForCausalLM": ("olmo2", dense.Olmo2),
    "Olmo3ForCausalLM": ("olmo3", dense.Olmo3),
    "OPTForCausalLM": ("opt", opt.Opt),
    "Phi3ForCausalLM": ("phi3", dense.Phi3),
    "Qwen2ForCausalLM": ("qwen2", qwen.Qwen2),
    "Qwen3ForCausalLM": ("qwen3", qwen.Qwen3),
    "Qwen3MoeForCausalLM": ("qwen3_moe", qwen.Qwen3Moe),
    "Qwen3NextForCausalLM": ("qwen3_next", qwen_hybrid.Qwen3Next),
    "Qwen3_5ForCausalLM": ("qwen3_5_text", qwen_hybrid.Qwen35),
    "Qwen3_5MoeForCausalLM": ("qwen3_5_moe_text", qwen_hybrid.Qwen35Moe),
    "SmolLM3ForCausalLM": ("smollm3", dense.SmolLm3),
}
# Multimodal models that treat plain text as their text model does, with that one's type. None leaves it to them.
_WRAPPERS = {
    "Gemma3ForConditionalGeneration": "gemma3_text",
    "Gemma4ForConditionalGeneration": "gemma4_text",
    "Gemma4UnifiedForConditionalGeneration": "gemma4_unified_text",
    "Idefics3ForConditionalGeneration": None,
    "LlavaForConditionalGeneration": None,
    "Mistral3ForConditionalGeneration": None,
    "Qwen2VLForConditionalGeneration": "qwen2",
    "Qwen2_5_VLForConditionalGeneration": "qwen2",
    "Qwen3VLForConditionalGeneration": "qwen3",
    "Qwen3VLMoeForConditionalGeneration": "qwen3_moe",
    "Qwen3_5ForConditionalGeneration": "qwen3_5_text",
    "Qwen3_5MoeForConditionalGeneration": "qwen3_5_moe_text",
    "SmolVLMForConditionalGeneration": None,
}
# Those that see here, with the name of their image processor.
_TOWERS: dict[str, tuple[str, type[Tower]]] = {
    "Gemma3ForConditionalGeneration": ("gemma3", siglip.Gemma3),
    "Idefics3ForConditionalGeneration": ("idefics3", siglip.Idefics3),
    "Qwen3VLForConditionalGeneration": ("qwen", qwen_vision.Qwen3Vl),
    "Qwen3VLMoeForConditionalGeneration": ("qwen", qwen_vision.Qwen3Vl),
    "Qwen3_5ForConditionalGeneration": ("qwen", qwen_vision.Qwen35),
    "Qwen3_5MoeForConditionalGeneration": ("qwen", qwen_vision.Qwen35),
    "SmolVLMForConditionalGeneration": ("idefics3", siglip.Idefics3),
}
# Keys that change the maths in some family, each with the values at which it changes nothing. A family that has not
# read one of these does not implement it.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("sliding_window", "attention_chunk_size", "dual_chunk_attention_config", "index_topk"), (0,)),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv", "num_kv_shared_layers"), (0,)),
    **dict.fromkeys(("alibi", "use_qk_norm", "qk_layernorm", "qk_layer_norms", "rope_interleaved"), (False,)),
    **dict.fromkeys(("add_cross_attention", "use_parallel_residual", "parallel_attn"), (False,)),
    **dict.fromkeys(
        ("embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale", "scale_emb"), (1,)
    ),
    **dict.fromkeys(("attention_multiplier", "scale_depth", "no_rope_layers", "per_layer_config"), ({},)),
    "use_bidirectional_attention": (False, "vision"),
    "attn_output_gate": (True,),
    "output_gate_type": ("swish", "silu"),
    "is_causal": (True,),
}
# What a text model has no use for: cached frequencies, other modalities, and heads that predict further tokens.
NOT_FOR_TEXT = re.compile(r"\.inv_freq$|vis(ion|ual)|audio|projector|connector|image_newline|(^|\.)mtp\.")


def build_model(checkpoint: Checkpoint, images: ImageInput | None = None) -> Decoder:
    with _family_of(checkpoint, images) as family:
        return family.build()


def build_model_with_mtp(checkpoint: Checkpoint, images: ImageInput | None = None) -> tuple[Decoder, Decoder]:
    with _family_of(checkpoint, images) as family:
        return family.build_with_mtp()


def check_architecture(config: Config) -> None:
    _find_family(_text_config(config))


def name_of_processor(config: Config) -> str | None:
    """None where its pictures are not supported."""
    return next((_TOWERS[name][0] for name in _names(config) if name in _TOWERS), None)


def build_tower(checkpoint: Checkpoint) -> Tower:
    config, weights = _text_config(checkpoint.config), Scope(checkpoint.tensors)
    kind = next(_TOWERS[name][1] for name in _names(checkpoint.config) if name in _TOWERS)
    return kind(checkpoint.config, weights, _find_family(config)(config, weights).config.size("hidden_size"))


@contextmanager
def _family_of(checkpoint: Checkpoint, images: ImageInput | None) -> Iterator[Family]:
    config = _text_config(checkpoint.config)
    family = _find_family(config)(config, Scope(checkpoint.tensors))
    family.images = images
    if images and not isinstance(family, llama.Llama):
        config.fail("this text model cannot read pictures; use --language-model-only")
    yield family
    for key, neutral in _NEUTRAL_VALUES.items():
        if key not in config.asked and key in config and config.get(key) not in neutral:
            config.fail(f"{key} is not supported for this architecture")
    further_heads = f"model.layers.{config.get('num_hidden_layers')}." if config.get("num_nextn_predict_layers") else ()
    unused = [
        name for name in checkpoint.tensors.unused if not (NOT_FOR_TEXT.search(name) or name.startswith(further_heads))
    ]
    if unused:
        logger.warning("the config gives no use to %d of the tensors, such as %r", len(unused), min(unused))


def _names(config: Config) -> list[str]:
    named = config.get("architectures") or config.get("model_type")
    if named is None:
        config.fail("architectures and model_type are both missing; check that this is a model's config")
    return [str(name) for name in (named if isinstance(named, list) else [named])]


def _text_config(config: Config) -> Config:
    wrapper = next((name for name in _names(config) if name in _WRAPPERS), None)
    if wrapper is None:
        return config
    text = config.section("text_config") if "text_config" in config else config
    own = {"architectures": None, "model_type": _WRAPPERS[wrapper] or text.get("model_type", "llama")}
    tied = [part.get("tie_word_embeddings") for part in (config, text) if "tie_word_embeddings" in part]
    return replace(text, values={**text.values, **own, **({"tie_word_embeddings": any(tied)} if tied else {})})


def _find_family(config: Config) -> type[Family]:
    names = _names(config)
    for architecture, (model_type, family) in _FAMILIES.items():
        if {architecture.lower(), model_type} & {name.lower() for name in names}:
            return family
    config.fail(f"the architecture {names[0]!r} is not supported; use one of: {', '.join(_FAMILIES)}")
