"""Finds which of the tokenizer layouts a folder has, and reads it."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import AddedToken

from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.files import ModelFile, read_text
from tokenmill.checkpoint.tokenizer import added_tokens, byte_level
from tokenmill.checkpoint.tokenizer.added_tokens import TokenLists, spelling_of, with_flags
from tokenmill.checkpoint.tokenizer.classes import BERT, GENERIC, TokenizerClass, choose_class, choose_class_for_merges
from tokenmill.checkpoint.tokenizer.settings import PairLayout, Pipeline, TokenizerSettings
from tokenmill.errors import ModelLoadError

# A folder needs one of these, and the first that it has is read.
VOCABULARY_FILES = (
    *("tokenizer.json", "tekken.json", "tokenizer.model", "tiktoken.model", "vocab.json"),
    *("spiece.model", "sentencepiece.bpe.model", "vocab.txt"),
)
_TIKTOKEN_LINE = re.compile(rb"(\xef\xbb\xbf)?[A-Za-z0-9+/=]+ \d+\r?\n")
_CLEAN_UP_FOR_BPE = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
_MISTRAL_TYPES = ("mistral", "mistral3", "ministral", None)


class TokenizerFiles(NamedTuple):
    tokenizer_json: str
    default_tokens: dict[str, str]  # bos_token and the like, for where tokenizer_config.json leaves them out
    settings: TokenizerSettings


@dataclass(frozen=True)
class _Vocabulary:
    """Holds what was read from the vocabulary files of one layout."""

    tokenizer_json: str
    tokenizer_class: TokenizerClass
    added: dict[int, AddedToken]
    pipeline: Pipeline | None = None  # None leaves it to the class
    named: dict[str, str] = field(default_factory=dict)
    extra: list[AddedToken] | None = None


def read_configs(folder: Path) -> tuple[Config, Config]:
    """Returns tokenizer_config.json and special_tokens_map.json, whose keys win if it is read at all."""
    saved = Config.read(folder / "tokenizer_config.json", required=False)
    if "added_tokens_decoder" in saved:  # a config that holds the tokens itself
        return saved, Config("", {})
    return saved, Config.read(folder / "special_tokens_map.json", required=False)


def read_tokenizer(folder: Path, model_config: Config) -> TokenizerFiles:
    path = _find_vocabulary(folder)
    saved, token_map = read_configs(folder)
    config = Config(saved.source, {**saved.values, **token_map.values})
    extra = added_tokens.extra_tokens(saved)
    if isinstance(token_map.get("extra_special_tokens"), list):
        extra = [*(extra or []), *(added_tokens.extra_tokens(token_map) or [])]
    added = added_tokens.tokens_by_id(folder, config, extra or [])

    vocabulary = _read_vocabulary(path, model_config, config, added, extra or [])
    tokenizer_class = vocabulary.tokenizer_class
    has_json = path.name == "tokenizer.json"
    if has_json:  # its post-processor decides on BOS and EOS
        values = {key: value for key, value in config.values.items() if key not in ("add_bos_token", "add_eos_token")}
        config = replace(config, values=values)
    defaults = {**vocabulary.named, **tokenizer_class.defaults}
    config = config.with_defaults(defaults)
    if extra is None:
        extra = vocabulary.extra if vocabulary.extra is not None else added_tokens.extra_tokens(token_map)
        if tokenizer_class.extra_tokens:
            extra = [*(extra or []), *(AddedToken(text, special=True) for text in tokenizer_class.extra_tokens(config))]
    pipeline = vocabulary.pipeline
    if pipeline is None and tokenizer_class.pipeline:
        pipeline = tokenizer_class.pipeline(config)
    tokens = TokenLists(
        by_id=vocabulary.added,
        is_complete="added_tokens_decoder" in saved or not has_json,
        named=list(added_tokens.named_tokens(config).values()),
        extra=extra or (),
        resets_special=tokenizer_class.resets_special,
    )
    keeps_post_processor = has_json and not tokenizer_class.sets_post_processor
    between = tokenizer_class.between
    settings = TokenizerSettings(
        source=path.name,
        pipeline=pipeline,
        tokens=tokens,
        bos_and_eos=None if keeps_post_processor else _bos_and_eos(tokenizer_class, config),
        pair=PairLayout(between and _spelled(config, between), int(tokenizer_class.has_token_types)),
        split_special_tokens=bool(config.get("split_special_tokens")),
        fix_mistral_regex=bool(config.get("fix_mistral_regex")) and _may_have_wrong_regex(model_config),
        clean_up_spaces=bool(config.get("clean_up_tokenization_spaces")),
        clean_up_spaces_for_bpe=bool(config.get(_CLEAN_UP_FOR_BPE)),
    )
    default_tokens = {key: value for key, value in defaults.items() if isinstance(value, str)}
    return TokenizerFiles(vocabulary.tokenizer_json, default_tokens, settings)


def _find_vocabulary(folder: Path) -> Path:
    for name in VOCABULARY_FILES:
        if (folder / name).exists():
            return folder / name
    raise ModelLoadError(
        f"{folder / 'tokenizer.json'} is missing, and so are {', '.join(VOCABULARY_FILES[1:])}; "
        "copy the tokenizer's files from the model that this one was made from"
    )


def _read_vocabulary(
    path: Path, model_config: Config, config: Config, added: dict[int, AddedToken], extra: list[AddedToken]
) -> _Vocabulary:
    if path.name == "tokenizer.json":
        text = read_text(path)
        return _Vocabulary(text, choose_class(model_config, config, text), added)
    if path.name == "vocab.json":
        parts = byte_level.read_vocab_and_merges(path.parent)
        return _Vocabulary(_to_json(parts), choose_class_for_merges(model_config, config), added)
    if path.name == "vocab.txt":
        return _Vocabulary(_to_json({"model": _read_wordpiece(path, config)}), BERT, added)
    tokenizer_class = choose_class(model_config, config)
    if path.name == "tekken.json":
        parts, pipeline = byte_level.read_tekken(path)
        return _Vocabulary(_to_json(parts), tokenizer_class, added, pipeline)
    with ModelFile(path).opened() as file:
        data = file.read()
    if path.name == "tiktoken.model" or _TIKTOKEN_LINE.match(data):  # Llama 3 calls its tiktoken file tokenizer.model
        is_kimi = config.get("tokenizer_class") == "TikTokenTokenizer"
        parts, pipeline = byte_level.read_tiktoken(path, added, [token.content for token in extra], is_kimi=is_kimi)
        return _Vocabulary(_to_json(parts), tokenizer_class, added, pipeline)
    return _read_sentencepiece(path, data, tokenizer_class, config, added)


def _read_wordpiece(path: Path, config: Config) -> dict[str, Any]:
    """Reads BERT's vocabulary, in which a token's id is the number of its line."""
    vocab = {token: index for index, token in enumerate(read_text(path).removesuffix("\n").split("\n"))}
    unknown = spelling_of(config, "unk_token") or BERT.defaults["unk_token"]
    if unknown not in vocab:
        raise ModelLoadError(f"{path} lacks the unk_token {unknown!r}; name one that it has in tokenizer_config.json")
    options = {"unk_token": unknown, "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    return {"type": "WordPiece", "vocab": vocab, **options}


def _read_sentencepiece(
    path: Path, data: bytes, tokenizer_class: TokenizerClass, config: Config, added: dict[int, AddedToken]
) -> _Vocabulary:
    from tokenmill.checkpoint.tokenizer.sentencepiece import SentencePieceModel  # protobuf is slow to import

    saved = SentencePieceModel(path, data)
    if tokenizer_class is not GENERIC:
        extra = saved.added_tokens(with_user_defined=tokenizer_class.unigram is None)
        return _Vocabulary(_to_json(saved.convert_for(tokenizer_class, config)), tokenizer_class, added, extra=extra)
    model, pipeline = saved.convert(added, legacy=bool(config.values.get("legacy", True)))
    if saved.adds_dummy_prefix:  # so that the text after each added token gets a prefix of its own
        added = {index: with_flags(token, normalized=False) for index, token in added.items()}
    extra = saved.added_tokens(with_user_defined=False)
    return _Vocabulary(_to_json({"model": model}), GENERIC, added, pipeline, saved.named_tokens(), extra)


def _to_json(parts: dict[str, Any]) -> str:
    return json.dumps(parts, ensure_ascii=False)  # the library is slower to read escapes


def _bos_and_eos(tokenizer_class: TokenizerClass, config: Config) -> tuple[list[str], list[str]]:
    """Returns the tokens that go before every text, and those that go after it."""
    before, after = tokenizer_class.bos_and_eos or (
        ["bos_token"] if config.get("add_bos_token") else [],
        ["eos_token"] if config.get("add_eos_token") else [],
    )
    return _spelled(config, before), _spelled(config, after)


def _spelled(config: Config, names: Sequence[str]) -> list[str]:
    return [text for name in names if (text := spelling_of(config, name))]


def _may_have_wrong_regex(model_config: Config) -> bool:
    """Tells whether this is a Mistral model that was saved before transformers 5, which fixed its tokenizer's regex."""
    major = str(model_config.get("transformers_version", "")).partition(".")[0]
    return model_config.get("model_type") in _MISTRAL_TYPES and not (major.isdecimal() and int(major) >= 5)
