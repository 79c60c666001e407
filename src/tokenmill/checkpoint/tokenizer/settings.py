"""Builds a tokenizer from tokenizer.json and the changes that a folder's other files make to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers, processors

from tokenmill.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from tokenmill.checkpoint.tokenizer.added_tokens import TokenLists, add_tokens

_MISTRAL_MIN_VOCAB_SIZE = 100_001  # Mistral's smaller vocabularies are SentencePiece's, and have no regex
_PLAIN_BPE: Mapping[str, Any] = {
    **dict.fromkeys(("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix")),
    **dict.fromkeys(("fuse_unk", "byte_fallback", "ignore_merges"), False),
}


@dataclass(frozen=True)
class Pipeline:
    """Holds the steps around a tokenizer's model, as objects of the tokenizers library."""

    normalizer: Any
    pre_tokenizer: Any
    decoder: Any
    bpe_options: Mapping[str, Any] | None = None  # None keeps the saved model and its added tokens
    keeps_charsmap: bool = False  # whether SentencePiece's saved table of characters is the normalizer


@dataclass(frozen=True)
class PairLayout:
    """Says how two texts are joined. By default, each has all the special tokens of a single one."""

    between: Sequence[str] | None = None
    second_type: int = 1  # the token type of the second text, and of what follows it


@dataclass(frozen=True)
class TokenizerSettings:
    """Holds the changes to make to a tokenizer.json. The defaults change nothing."""

    source: str = "tokenizer.json"  # the file that the vocabulary came from
    pipeline: Pipeline | None = None
    tokens: TokenLists = field(default_factory=TokenLists)
    bos_and_eos: tuple[Sequence[str], Sequence[str]] | None = None  # the tokens before and after every text
    pair: PairLayout = field(default_factory=PairLayout)  # with `bos_and_eos`
    split_special_tokens: bool = False
    fix_mistral_regex: bool = False
    clean_up_spaces: bool = False
    clean_up_spaces_for_bpe: bool = False
    decodes_as_llama_cpp: bool = False  # llama.cpp joins the tokens' bytes, and strips no space


def build_tokenizer(tokenizer_json: str, settings: TokenizerSettings) -> tokenizers.Tokenizer:
    """Parses the JSON once, in the library, and applies the settings to the result."""
    tokenizer = tokenizers.Tokenizer.from_str(tokenizer_json)
    saved: dict[int, AddedToken] = tokenizer.get_added_tokens_decoder()
    if settings.pipeline:
        tokenizer = _with_pipeline(tokenizer, settings.pipeline)
    add_tokens(tokenizer, saved, settings.tokens)
    if settings.bos_and_eos is not None:
        before, after = settings.bos_and_eos
        tokenizer.post_processor = _post_processor(tokenizer, before, after, settings.pair)
    if settings.fix_mistral_regex and tokenizer.pre_tokenizer and tokenizer.get_vocab_size() >= _MISTRAL_MIN_VOCAB_SIZE:
        _fix_mistral_regex(tokenizer)
    tokenizer.encode_special_tokens = settings.split_special_tokens
    # Files saved after training often carry these, and they would change a prompt without a word.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _with_pipeline(saved: tokenizers.Tokenizer, pipeline: Pipeline) -> tokenizers.Tokenizer:
    tokenizer = saved if pipeline.bpe_options is None else _rebuilt(saved, pipeline.bpe_options)
    tokenizer.normalizer = _find_charsmap(saved.normalizer) if pipeline.keeps_charsmap else pipeline.normalizer
    tokenizer.pre_tokenizer = pipeline.pre_tokenizer
    tokenizer.decoder = pipeline.decoder
    return tokenizer


def _find_charsmap(normalizer: Any) -> Any:
    steps: Any = normalizer if isinstance(normalizer, normalizers.Sequence) else [normalizer]
    return next((step for step in steps if isinstance(step, normalizers.Precompiled)), None)


def _rebuilt(saved: tokenizers.Tokenizer, bpe_options: Mapping[str, Any]) -> tokenizers.Tokenizer:
    """Returns a tokenizer without added tokens. It shares the saved one's BPE model, so no vocabulary is copied."""
    model = saved.model
    if not isinstance(model, models.BPE):
        model = models.BPE(saved.get_vocab(with_added_tokens=False), [])
    for name, value in {**_PLAIN_BPE, **bpe_options}.items():
        setattr(model, name, value)
    if model.unk_token is not None and model.token_to_id(model.unk_token) is None:
        model.unk_token = None  # the first unknown character would otherwise raise
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.post_processor = saved.post_processor
    return tokenizer


def _post_processor(
    tokenizer: tokenizers.Tokenizer, before: Sequence[str], after: Sequence[str], layout: PairLayout
) -> Any:
    between = [*after, *before] if layout.between is None else layout.between
    # The template names each token by its place, since a spelling with a colon or a dollar would be misread.
    names = {token: f"token{place}" for place, token in enumerate([*before, *between, *after])}
    special_tokens = [
        {"id": name, "ids": [tokenizer.token_to_id(text)], "tokens": [text]} for text, name in names.items()
    ]
    first, middle, last = ([names[token] for token in tokens] for tokens in (before, between, after))
    pair = [*first, "$A", *middle, *(f"{name}:{layout.second_type}" for name in ("$B", *last))]
    return processors.TemplateProcessing(single=[*first, "$A", *last], pair=pair, special_tokens=special_tokens)


def _fix_mistral_regex(tokenizer: tokenizers.Tokenizer) -> None:
    """Puts Tekken's pattern in place of the one that early conversions of Mistral's models carry."""
    [pattern] = PRE_TOKENIZERS["tekken"].patterns
    split, current = pre_tokenizers.Split(Regex(pattern), "isolated"), tokenizer.pre_tokenizer
    if isinstance(current, pre_tokenizers.Sequence):
        current[0] = split
        return
    if isinstance(current, pre_tokenizers.Metaspace):
        current = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, current])
