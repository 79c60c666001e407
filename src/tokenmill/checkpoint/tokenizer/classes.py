"""Mirrors transformers' tokenizer classes.

Each takes only the vocabulary from the files, and brings its own pipeline.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tokenizers import Regex, decoders, normalizers, pre_tokenizers

from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from tokenmill.checkpoint.tokenizer.added_tokens import spelling_of
from tokenmill.checkpoint.tokenizer.settings import Pipeline

ScoredPieces = list[tuple[str, float]]


@dataclass(frozen=True)
class TokenizerClass:
    pipeline: Callable[[Config], Pipeline] | None = None  # None keeps the pipeline that the files have
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for keys that tokenizer_config.json leaves out
    is_byte_level: bool = False
    sets_post_processor: bool = False  # whether it replaces the post-processor of tokenizer.json
    resets_special: bool = False
    # The named tokens before and after every text. None leaves them to add_bos_token and add_eos_token.
    bos_and_eos: tuple[Sequence[str], Sequence[str]] | None = None
    between: Sequence[str] | None = None  # the named tokens between the texts of a pair, as in `PairLayout`
    has_token_types: bool = False
    extra_tokens: Callable[[Config], list[str]] | None = None  # special tokens that it has without being told
    unigram: Callable[[ScoredPieces, Config], dict[str, Any]] | None = None  # its model, if that is not BPE


def byte_level_pipeline(pattern: str, *, add_prefix_space: bool = False, normalizer: Any = None) -> Pipeline:
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=False)
    return Pipeline(normalizer, pre_tokenizers.Sequence([split, to_bytes]), decoders.ByteLevel())


def sentencepiece_decoder(*, strips_space: bool, byte_fallback: bool = True) -> Any:
    steps = [decoders.Replace("▁", " "), *([decoders.ByteFallback()] if byte_fallback else []), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if strips_space else steps)


def _gpt2(config: Config, *, composes: bool = False) -> Pipeline:
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(config.get("add_prefix_space")))
    return Pipeline(normalizers.NFC() if composes else None, to_bytes, decoders.ByteLevel(), {})


def _qwen(pre_tokenizer: str, config: Config) -> Pipeline:
    [pattern] = PRE_TOKENIZERS[pre_tokenizer].patterns
    steps = byte_level_pipeline(pattern, add_prefix_space=bool(config.get("add_prefix_space")))
    return Pipeline(normalizers.NFC(), steps.pre_tokenizer, steps.decoder, {})


def _llama(config: Config) -> Pipeline:
    adds_space = bool(config.get("add_prefix_space", True))
    scheme = "always" if config.get("legacy") else "first"
    metaspace = pre_tokenizers.Metaspace(prepend_scheme=scheme if adds_space else "never", split=False)
    decoder = sentencepiece_decoder(strips_space=adds_space)
    return Pipeline(None, metaspace, decoder, {"fuse_unk": True, "byte_fallback": True})


def _code_llama(config: Config) -> Pipeline:
    scheme = "first" if config.get("add_prefix_space", True) else "never"
    metaspace = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    return Pipeline(None, metaspace, sentencepiece_decoder(strips_space=True), _fallback_options(config))


def _gemma(config: Config) -> Pipeline:
    decoder = sentencepiece_decoder(strips_space=False)
    return Pipeline(normalizers.Replace(" ", "▁"), None, decoder, _fallback_options(config))


def _fallback_options(config: Config) -> dict[str, Any]:
    return {"fuse_unk": True, "byte_fallback": True, "unk_token": spelling_of(config, "unk_token")}


def _bert(config: Config) -> Pipeline:
    normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=bool(config.get("tokenize_chinese_chars", True)),
        strip_accents=bool(config.get("strip_accents")) if "strip_accents" in config else None,
        lowercase=bool(config.get("do_lower_case", True)),
    )
    return Pipeline(normalizer, pre_tokenizers.BertPreTokenizer(), decoders.WordPiece())


def _t5(config: Config, *, adds_space: bool = True) -> Pipeline:
    scheme = "always" if adds_space else "never"
    words = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)])
    return Pipeline(None, words, decoders.Metaspace(prepend_scheme=scheme), keeps_charsmap=True)


def _t5_sentinels(config: Config) -> list[str]:
    return [f"<extra_id_{index}>" for index in range(config.size("extra_ids", 100, low=0, high=_MAX_SENTINELS))]


def _t5_unigram(pieces: ScoredPieces, config: Config) -> dict[str, Any]:
    sentinels = [(token, 0.0) for token in reversed(_t5_sentinels(config))]
    return {"type": "Unigram", "vocab": pieces + sentinels, "unk_id": 2}


def _xlm_roberta(config: Config) -> Pipeline:
    return _t5(config, adds_space=bool(config.get("add_prefix_space", True)))


def _xlm_roberta_unigram(pieces: ScoredPieces, config: Config) -> dict[str, Any]:
    """Puts fairseq's four tokens in place of SentencePiece's first three, and the mask at the end."""
    names = ("bos_token", "pad_token", "eos_token", "unk_token", "mask_token")
    *first, mask = ((spelling_of(config, name) or _ROBERTA_TOKENS[name], 0.0) for name in names)
    return {"type": "Unigram", "vocab": [*first, *pieces[3:], mask], "unk_id": 3}


_MAX_SENTINELS = 100_000
_END = "<|endoftext|>"
_GPT2_TOKENS = {"unk_token": _END, "bos_token": _END, "eos_token": _END}
_QWEN_TOKENS = {"unk_token": _END, "eos_token": _END, "pad_token": _END}
_LLAMA_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
_CODE_LLAMA_TOKENS = {
    "prefix_token": "▁<PRE>",
    "middle_token": "▁<MID>",
    "suffix_token": "▁<SUF>",
    "eot_token": "▁<EOT>",
    "fill_token": "<FILL_ME>",
}
_GEMMA_TOKENS = {f"{name}_token": f"<{name}>" for name in ("unk", "bos", "eos", "pad", "mask")}
_BERT_TOKENS = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")}
_T5_TOKENS = {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
_ROBERTA_TOKENS = {**_T5_TOKENS, "bos_token": "<s>", "cls_token": "<s>", "sep_token": "</s>", "mask_token": "<mask>"}
_CLS_AND_SEP = (["cls_token"], ["sep_token"])

GENERIC = TokenizerClass()
BERT = TokenizerClass(
    _bert, _BERT_TOKENS, sets_post_processor=True, bos_and_eos=_CLS_AND_SEP, between=["sep_token"], has_token_types=True
)
_CLASSES = {
    "BertTokenizer": BERT,
    "CodeLlamaTokenizer": TokenizerClass(
        _code_llama, {**_LLAMA_TOKENS, **_CODE_LLAMA_TOKENS, "add_bos_token": True}, sets_post_processor=True
    ),
    "GemmaTokenizer": TokenizerClass(_gemma, _GEMMA_TOKENS),
    "GPT2Tokenizer": TokenizerClass(_gpt2, _GPT2_TOKENS, is_byte_level=True),
    "GPTNeoXTokenizer": TokenizerClass(
        partial(_gpt2, composes=True),
        {**_GPT2_TOKENS, "pad_token": "<|padding|>"},
        is_byte_level=True,
        sets_post_processor=True,
    ),
    "LlamaTokenizer": TokenizerClass(_llama, _LLAMA_TOKENS),
    "Qwen2Tokenizer": TokenizerClass(partial(_qwen, "qwen2"), _QWEN_TOKENS, is_byte_level=True, resets_special=True),
    "Qwen3_5Tokenizer": TokenizerClass(partial(_qwen, "qwen35"), _QWEN_TOKENS, is_byte_level=True),
    "RobertaTokenizer": TokenizerClass(
        _gpt2,
        _ROBERTA_TOKENS,
        is_byte_level=True,
        sets_post_processor=True,
        bos_and_eos=_CLS_AND_SEP,
        between=["sep_token"] * 2,
    ),
    "T5Tokenizer": TokenizerClass(
        _t5,
        _T5_TOKENS,
        sets_post_processor=True,
        bos_and_eos=([], ["eos_token"]),
        extra_tokens=_t5_sentinels,
        unigram=_t5_unigram,
    ),
    "XLMRobertaTokenizer": TokenizerClass(
        _xlm_roberta,
        _ROBERTA_TOKENS,
        sets_post_processor=True,
        bos_and_eos=(["bos_token"], ["eos_token"]),
        between=["eos_token"] * 2,
        unigram=_xlm_roberta_unigram,
    ),
}
# The class of a model type whose files name none.
_DEFAULT_CLASSES = {
    **dict.fromkeys(("gemma", "gemma2", "gemma3", "gemma3_text"), "GemmaTokenizer"),
    **dict.fromkeys(("gpt2", "opt", "phi"), "GPT2Tokenizer"),
    **dict.fromkeys(("qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next"), "Qwen2Tokenizer"),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"), "Qwen2Tokenizer"),
    **dict.fromkeys(("qwen3_5_text", "qwen4", "qwen4_text", "qwen4_moe", "qwen4_moe_text"), "Qwen3_5Tokenizer"),
    **dict.fromkeys(("bert", "nomic_bert"), "BertTokenizer"),
    "olmoe": "GPTNeoXTokenizer",
    "roberta": "RobertaTokenizer",
    "t5": "T5Tokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}
# The class of a model type whatever its files name, since published ones often name a wrong one.
_FORCED_CLASSES = {
    **dict.fromkeys(("glm", "glm4", "granite", "llava", "olmo2", "olmo3", "phi3", "smolvlm"), "TokenizersBackend"),
    **dict.fromkeys(("glm4_moe", "glm4_moe_lite", "granitemoe", "granitemoeshared"), "TokenizersBackend"),
    **dict.fromkeys(("granitemoehybrid", "kimi_k25", "minicpm3", "modernbert", "stablelm"), "TokenizersBackend"),
    **dict.fromkeys(("ministral", "ministral3", "mistral", "mistral3", "mixtral"), "TokenizersBackend"),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen4_exp"), "Qwen3_5Tokenizer"),
    "qwen2": "Qwen2Tokenizer",
}


def choose_class(model_config: Config, tokenizer_config: Config, tokenizer_json: str = "") -> TokenizerClass:
    """Returns the class that AutoTokenizer would use."""
    model_type, name = str(model_config.get("model_type")), _declared_name(model_config, tokenizer_config)
    auto_map = tokenizer_config.get("auto_map")
    names_remote_code = "AutoTokenizer" in auto_map if isinstance(auto_map, dict) else bool(auto_map)
    if model_type in _FORCED_CLASSES and not (name and names_remote_code):
        name = _FORCED_CLASSES[model_type]
    elif name == "LlamaTokenizer" and '"ByteLevel"' in tokenizer_json:  # as DeepSeek's files have it
        return GENERIC
    elif not name and _DEFAULT_CLASSES.get(model_type) == "GemmaTokenizer" and '"ByteLevel"' in tokenizer_json:
        return GENERIC  # since Gemma's class would lose every space of a byte-level vocabulary
    return _CLASSES.get(name or _DEFAULT_CLASSES.get(model_type, ""), GENERIC)


def choose_class_for_merges(model_config: Config, tokenizer_config: Config) -> TokenizerClass:
    """Returns the class for vocab.json and merges.txt, which are byte-level and hold no pipeline."""
    declared = _CLASSES.get(_declared_name(model_config, tokenizer_config), GENERIC)
    candidates = (choose_class(model_config, tokenizer_config), declared, _CLASSES["GPT2Tokenizer"])
    return next(candidate for candidate in candidates if candidate.is_byte_level)


def _declared_name(model_config: Config, tokenizer_config: Config) -> str:
    name = tokenizer_config.get("tokenizer_class") or model_config.get("tokenizer_class") or ""
    return str(name).removesuffix("Fast")
