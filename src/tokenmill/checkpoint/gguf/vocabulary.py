"""Builds a tokenizer from GGUF's metadata."""

import json
from typing import Any, NamedTuple

from tokenmill import validation
from tokenmill.checkpoint.config import Config

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4
# GGUF has one key for the end of a sequence, and chat models often use another token as well.
_ENDINGS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
)
_NAMED_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}

_SPACES = r"\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"'s|'t|'re|'ve|'m|'ll|'d"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = rf"{_CONTRACTION}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"


def _pattern(words: str, digits: int, after_marks: str = r"\r\n") -> str:
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[{after_marks}]*|\s*[\r\n]+|{_SPACES}"


class _Splitting(NamedTuple):
    """How a byte-level vocabulary cuts text into words. GGUF stores only a name for it."""

    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is in the vocabulary skips the merges
    adds_bos: bool = False


_PLAIN_WORDS = rf"(?i:{_CONTRACTION})|{_LEAD}\p{{L}}+"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_SPLITTINGS = {
    **dict.fromkeys(("gpt-2", "mpt", "olmo"), _Splitting((_GPT2,))),
    **dict.fromkeys(("smollm", "starcoder", "refact", "command-r"), _Splitting((r"\p{N}", _GPT2))),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _Splitting((_pattern(_PLAIN_WORDS, 3),), True, True)),
    **dict.fromkeys(("smaug-bpe", "dbrx"), _Splitting((_pattern(_PLAIN_WORDS, 3),))),
    "qwen2": _Splitting((_pattern(_PLAIN_WORDS, 1),)),
    "tekken": _Splitting((_pattern(_CASED_WORDS, 1, r"\r\n/"),), True, True),
}


class Vocabulary:
    def __init__(self, metadata: Config) -> None:
        self._metadata = metadata
        self._tokens: list[str] = self._list("tokens", str)
        self._kinds: list[int] = self._list("token_type", int, len(self._tokens))
        self._ids = {token: index for index, token in enumerate(self._tokens)}

    def ending_ids(self) -> list[int]:
        named = [i for key in ("eos", "eot", "eom") for i in self._metadata.token_ids(f"tokenizer.ggml.{key}_token_id")]
        spelled = [self._ids[token] for token in _ENDINGS if token in self._ids]
        return named + [index for index in spelled if self._kinds[index] == _CONTROL]

    def tokenizer_config(self) -> Config:
        values = {name: self._named(key) for name, key in _NAMED_TOKENS.items()}
        return Config(self._metadata.source, values | {"chat_template": self._metadata.get("tokenizer.chat_template")})

    def tokenizer_json(self) -> str:
        byte_level = self._metadata.choice("tokenizer.ggml.model", ("gpt2", "llama")) == "gpt2"
        parts, adds_bos = self._byte_level() if byte_level else (self._sentencepiece(), True)
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        added = [
            {"id": index, "content": self._tokens[index], "special": kind != _USER_DEFINED, **flags}
            for index, kind in enumerate(self._kinds)
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
        return json.dumps({**parts, "added_tokens": added, "post_processor": self._framing(adds_bos)})

    def _byte_level(self) -> tuple[dict[str, Any], bool]:
        splitting = _SPLITTINGS[self._metadata.choice("tokenizer.ggml.pre", tuple(_SPLITTINGS))]
        to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in splitting.patterns
        ]
        model = {"merges": self._list("merges", str), "ignore_merges": splitting.whole_words}
        return {
            "model": {"type": "BPE", "vocab": self._ids, **model},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
            "decoder": to_bytes,
        }, splitting.adds_bos

    def _sentencepiece(self) -> dict[str, Any]:
        # SentencePiece joins the neighbours whose union scores best, which is BPE with these merges.
        scores, ids = self._list("scores", float, len(self._tokens)), self._ids
        merges = [
            (token[:cut], token[cut:])
            for token in sorted(ids, key=lambda token: -scores[ids[token]])
            for cut in range(1, len(token))
            if token[:cut] in ids and token[cut:] in ids
        ]
        normalizers: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
        if self._metadata.flag("tokenizer.ggml.add_space_prefix", True):
            normalizers.append({"type": "Prepend", "prepend": "▁"})
        decoders = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}]
        model = {"merges": merges, "byte_fallback": True, "unk_token": self._named("unknown")}
        return {
            "model": {"type": "BPE", "vocab": ids, **model},
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "decoder": {"type": "Sequence", "decoders": decoders},
        }

    def _framing(self, adds_bos: bool) -> dict[str, Any]:
        def piece(kind: str, name: str) -> dict[str, Any]:
            return {kind: {"id": name, "type_id": 0}}

        def wanted(key: str, default: bool) -> list[str]:
            token = self._named(key)
            return [token] if token and self._metadata.flag(f"tokenizer.ggml.add_{key}_token", default) else []

        before, after = wanted("bos", adds_bos), wanted("eos", False)
        single = [piece("SpecialToken", token) for token in before + after]
        single.insert(len(before), piece("Sequence", "A"))
        return {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, piece("Sequence", "B")],
            "special_tokens": {t: {"id": t, "ids": [self._ids[t]], "tokens": [t]} for t in before + after},
        }

    def _named(self, key: str) -> str | None:
        index = self._metadata.get(f"tokenizer.ggml.{key}_token_id")
        return self._tokens[index] if type(index) is int and 0 <= index < len(self._tokens) else None

    def _list(self, key: str, kind: type, length: int | None = None) -> list[Any]:
        values = self._metadata.get(f"tokenizer.ggml.{key}")
        # An array's items all have one type.
        if (
            not isinstance(values, list)
            or (values and type(values[0]) is not kind)
            or length not in (None, len(values))
        ):
            with self._metadata.blamed():
                validation.refuse(f"tokenizer.ggml.{key}", f"a list of {length or 'some'} {kind.__name__}", values)
        return values
