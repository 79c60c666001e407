"""Lists the supported architectures, and finds the family and the text model that a config names."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from tokenmill.checkpoint.config import Config
from tokenmill.models.families import (
    bert,
    deepseek,
    dense,
    gemma,
    gemma4,
    glm_moe,
    gpt2,
    gpt_oss,
    granite,
    lfm,
    llama,
    mamba,
    minicpm,
    mixtral,
    modernbert,
    muse,
    opt,
    phi,
    qwen,
    qwen4,
    qwen_hybrid,
)
from tokenmill.models.family import Family

# Families are found by `architectures`, or by the `model_type` listed here if a config lacks that.
FAMILIES: dict[str, tuple[str, type[Family]]] = {
    "BertModel": ("bert", bert.Bert),
    "CamembertModel": ("camembert", bert.XlmRoberta),
    "DeepseekV2ForCausalLM": ("deepseek_v2", deepseek.DeepseekV2),
    "DeepseekV3ForCausalLM": ("deepseek_v3", deepseek.DeepseekV3),
    "GemmaForCausalLM": ("gemma", gemma.Gemma),
    "Gemma2ForCausalLM": ("gemma2", gemma.Gemma2),
    "Gemma3ForCausalLM": ("gemma3_text", gemma.Gemma3),
    "Gemma4ForCausalLM": ("gemma4_text", gemma4.Gemma4),
    "Gemma4UnifiedForCausalLM": ("gemma4_unified_text", gemma4.Gemma4Unified),
    "GlmForCausalLM": ("glm", dense.Glm),
    "Glm4ForCausalLM": ("glm4", dense.Glm4),
    "Glm4MoeForCausalLM": ("glm4_moe", glm_moe.Glm4Moe),
    "Glm4MoeLiteForCausalLM": ("glm4_moe_lite", glm_moe.Glm4MoeLite),
    "GPT2LMHeadModel": ("gpt2", gpt2.Gpt2),
    "GptOssForCausalLM": ("gpt_oss", gpt_oss.GptOss),
    "GraniteForCausalLM": ("granite", dense.Granite),
    "GraniteMoeForCausalLM": ("granitemoe", granite.GraniteMoe),
    "GraniteMoeHybridForCausalLM": ("granitemoehybrid", mamba.GraniteHybrid),
    "GraniteMoeSharedForCausalLM": ("granitemoeshared", granite.GraniteMoeShared),
    "Lfm2ForCausalLM": ("lfm2", lfm.Lfm2),
    "Lfm2MoeForCausalLM": ("lfm2_moe", lfm.Lfm2Moe),
    "Lfm3ForCausalLM": ("lfm3", lfm.Lfm3),
    "LlamaForCausalLM": ("llama", llama.Llama),
    "MiniCPM3ForCausalLM": ("minicpm3", minicpm.MiniCpm3),
    "Ministral3ForCausalLM": ("ministral3", dense.Ministral3),
    "MinistralForCausalLM": ("ministral", dense.Mistral),
    "MistralForCausalLM": ("mistral", dense.Mistral),
    "MixtralForCausalLM": ("mixtral", mixtral.Mixtral),
    "ModernBertModel": ("modernbert", modernbert.ModernBert),
    "MuseGlimmerForCausalLM": ("muse_glimmer_text", muse.MuseGlimmer),
    "NemotronHForCausalLM": ("nemotron_h", mamba.NemotronH),
    "NomicBertModel": ("nomic_bert", bert.NomicBert),
    "Olmo2ForCausalLM": ("olmo2", dense.Olmo2),
    "Olmo3ForCausalLM": ("olmo3", dense.Olmo3),
    "OlmoeForCausalLM": ("olmoe", mixtral.Olmoe),
    "OPTForCausalLM": ("opt", opt.Opt),
    "PhiForCausalLM": ("phi", phi.Phi),
    "Phi3ForCausalLM": ("phi3", dense.Phi3),
    "Qwen2ForCausalLM": ("qwen2", qwen.Qwen2),
    "Qwen2MoeForCausalLM": ("qwen2_moe", qwen.Qwen2Moe),
    "Qwen3ForCausalLM": ("qwen3", qwen.Qwen3),
    "Qwen3MoeForCausalLM": ("qwen3_moe", qwen.Qwen3Moe),
    "Qwen3NextForCausalLM": ("qwen3_next", qwen_hybrid.Qwen3Next),
    "Qwen3_5ForCausalLM": ("qwen3_5_text", qwen_hybrid.Qwen35),
    "Qwen3_5MoeForCausalLM": ("qwen3_5_moe_text", qwen_hybrid.Qwen35Moe),
    "Qwen4ForCausalLM": ("qwen4_text", qwen4.Qwen4),
    "Qwen4ExpForCausalLM": ("qwen4_exp_text", qwen4.Qwen4Exp),
    "Qwen4MoeForCausalLM": ("qwen4_moe_text", qwen4.Qwen4Moe),
    "RobertaModel": ("roberta", bert.Roberta),
    "SeedOssForCausalLM": ("seed_oss", dense.SeedOss),
    "SmolLM3ForCausalLM": ("smollm3", dense.SmolLm3),
    "StableLmForCausalLM": ("stablelm", phi.StableLm),
    "XLMRobertaModel": ("xlm-roberta", bert.XlmRoberta),
}


class _Wrapper(NamedTuple):
    """Describes a multimodal architecture that treats plain text as its text model does."""

    model_type: str
    text_type: str
    takes_any_text_model: bool = False  # its text_config may name another type than `text_type`
    text_defaults: Mapping[str, Any] = {}  # where transformers' differ from those of `text_type`


_QWEN2_VL = {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_window_layers": 80, "num_hidden_layers": 80}
_QWEN2_VL |= {"vocab_size": 152064, "hidden_size": 8192, "intermediate_size": 29568}
_QWEN2_VL |= {"num_attention_heads": 64, "num_key_value_heads": 8}
_QWEN3_VL = {"max_position_embeddings": 128000, "rope_theta": 500000}
_QWEN3_VL_MOE = {"intermediate_size": 5632, "num_attention_heads": 16, "num_key_value_heads": 16}
_QWEN3_VL_MOE |= {"moe_intermediate_size": 1408, "num_experts": 60, "num_experts_per_tok": 4, **_QWEN3_VL}
_QWEN3_VL_MOE |= {"norm_topk_prob": True}  # transformers always does so, and saves no such key
WRAPPERS = {
    "Gemma3ForConditionalGeneration": _Wrapper("gemma3", "gemma3_text"),
    "Gemma4ForConditionalGeneration": _Wrapper("gemma4", "gemma4_text"),
    "Gemma4UnifiedForConditionalGeneration": _Wrapper("gemma4_unified", "gemma4_unified_text"),
    "Idefics3ForConditionalGeneration": _Wrapper("idefics3", "llama", True),
    "Kimi_K25ForConditionalGeneration": _Wrapper("kimi_k25", "deepseek_v3", False, {"tie_word_embeddings": True}),
    "Lfm2VlForConditionalGeneration": _Wrapper("lfm2_vl", "lfm2"),
    "Lfm3VlForConditionalGeneration": _Wrapper("lfm3_vl", "lfm3"),
    "LlavaForConditionalGeneration": _Wrapper("llava", "llama", True),
    "Mistral3ForConditionalGeneration": _Wrapper("mistral3", "mistral", True, {"tie_word_embeddings": True}),
    "MuseGlimmerForConditionalGeneration": _Wrapper("muse_glimmer", "muse_glimmer_text"),
    "Qwen2VLForConditionalGeneration": _Wrapper("qwen2_vl", "qwen2", text_defaults=_QWEN2_VL),
    "Qwen2_5_VLForConditionalGeneration": _Wrapper("qwen2_5_vl", "qwen2", text_defaults=_QWEN2_VL),
    "Qwen3VLForConditionalGeneration": _Wrapper("qwen3_vl", "qwen3", text_defaults=_QWEN3_VL),
    "Qwen3VLMoeForConditionalGeneration": _Wrapper("qwen3_vl_moe", "qwen3_moe", text_defaults=_QWEN3_VL_MOE),
    "Qwen3_5ForConditionalGeneration": _Wrapper("qwen3_5", "qwen3_5_text"),
    "Qwen3_5MoeForConditionalGeneration": _Wrapper("qwen3_5_moe", "qwen3_5_moe_text"),
    "Qwen4ForConditionalGeneration": _Wrapper("qwen4", "qwen4_text"),
    "Qwen4ExpForConditionalGeneration": _Wrapper("qwen4_exp", "qwen4_exp_text"),
    "Qwen4MoeForConditionalGeneration": _Wrapper("qwen4_moe", "qwen4_moe_text"),
    "SmolVLMForConditionalGeneration": _Wrapper("smolvlm", "llama", True),
}
_MODEL_TYPES = {name: row[0] for name, row in FAMILIES.items()} | {name: row[0] for name, row in WRAPPERS.items()}
CLASSIFIER = "ForSequenceClassification"
# An architecture may be spelled by its name in any case, by its model_type, or by its class with another head or none.
_SPELLINGS = {
    spelling.lower(): name
    for name, model_type in _MODEL_TYPES.items()
    for head in ("Model", "TextModel", "ForMaskedLM", "ForPreTraining", CLASSIFIER, f"Text{CLASSIFIER}")
    for spelling in (name, model_type, re.sub("(ForCausalLM|LMHeadModel|Model)$", head, name))
}
# Kimi's published configs have names of their own.
_SPELLINGS |= {"kimi_k2": "DeepseekV3ForCausalLM", "kimik25forconditionalgeneration": _SPELLINGS["kimi_k25"]}


def architectures_of(config: Config) -> list[str]:
    """Returns the architectures that a config names, spelt as in the tables above where they are known."""
    named = config.get("architectures") or config.get("model_type")
    if named is None:
        config.fail("architectures and model_type are both missing; check that this is a model's config")
    # FSDP puts its own name before the class's when it saves a model.
    names = [str(name).removeprefix("FSDP") for name in (named if isinstance(named, list) else [named])]
    by_type = _SPELLINGS.get(str(config.get("model_type")))
    if by_type and not config.get("auto_map"):  # a trainer's subclass, with no code of its own, runs as its parent
        names = [by_type if name.endswith(by_type) else name for name in names]
    return [_SPELLINGS.get(name.lower(), name) for name in names]


def _wrapper_of(config: Config) -> _Wrapper | None:
    names = architectures_of(config)
    if "text_config" in config and any(name in FAMILIES for name in names):  # a multimodal model, tuned as text only
        names = [_SPELLINGS.get(str(config.get("model_type")), "")]
    return next((WRAPPERS[name] for name in names if name in WRAPPERS), None)


def text_config(config: Config) -> Config:
    wrapper = _wrapper_of(config)
    if wrapper is None:
        return config
    text = config.section("text_config") if "text_config" in config else config
    named_type = text.get("model_type") if wrapper.takes_any_text_model and text is not config else None
    values = {**wrapper.text_defaults, **text.values}
    values |= {"architectures": None, "model_type": named_type or wrapper.text_type}
    parts = (config.with_defaults(wrapper.text_defaults), text)
    if tied := [part.get("tie_word_embeddings") for part in parts if "tie_word_embeddings" in part]:
        values["tie_word_embeddings"] = any(tied)
    return replace(text, values=values)


def find_family(config: Config) -> type[Family]:
    names = architectures_of(config)
    for name in names:
        if name in FAMILIES:
            return FAMILIES[name][1]
    config.fail(f"the architecture {names[0]!r} is not supported; use one of: {', '.join(FAMILIES)}")
