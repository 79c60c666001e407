"""Builds a tokenizer from GGUF's metadata."""

import json
from typing import Any

import numpy as np

from tokenmill import validation
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.gguf.merges import merges_of
from tokenmill.checkpoint.gguf.splittings import SPLITTINGS, Splitting

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4
# GGUF has one key for the end of a sequence, and chat models often use another token as well.
_ENDINGS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|im_end|>", "<|end|>"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<end_of_utterance>"),
    *("<|return|>", "<|call|>", "<\uff5cend▁of▁sentence\uff5c>"),
)
_NAMED_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_UNSUPPORTED_FLAGS = ("normalizer.lowercase", "normalizer.strip_accents", "remove_extra_whitespaces")
_TEMPLATE = "tokenizer.chat_template"
_SPACE_TO_MARK = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}


class Vocabulary:
    def __init__(self, metadata: Config) -> None:
        self._metadata = metadata
        self._model = metadata.choice("tokenizer.ggml.model", ("gpt2", "llama", "gemma4"))
        self._splitting: Splitting | None = None
        if self._model == "gpt2":  # as GGUF calls any byte-level vocabulary
            self._splitting = SPLITTINGS[metadata.choice("tokenizer.ggml.pre", tuple(SPLITTINGS))]
        for key in _UNSUPPORTED_FLAGS:
            if metadata.get(f"tokenizer.ggml.{key}"):
                metadata.fail(f"tokenizer.ggml.{key} is not supported")
        self._tokens: list[str] = self._list("tokens", str)
        self._kinds: list[int] = self._list("token_type", int, len(self._tokens))
        self._ids = dict(zip(self._tokens, range(len(self._tokens)), strict=True))

    def ending_ids(self) -> list[int]:
        named = [i for key in ("eos", "eot", "eom") for i in self._metadata.token_ids(f"tokenizer.ggml.{key}_token_id")]
        known = _ENDINGS + (self._splitting.endings if self._splitting else ())
        spelled = [t for t in known if t in self._ids and self._kinds[self._ids[t]] in (_CONTROL, _USER_DEFINED)]
        if "<|return|>" in spelled:  # gpt-oss ends each message with <|end|>, and a turn has several
            spelled = [token for token in spelled if token != "<|end|>"]
        return list(dict.fromkeys(named + [self._ids[token] for token in spelled]))

    def tokenizer_config(self) -> Config:
        values = {name: self._named(key) for name, key in _NAMED_TOKENS.items()}
        templates = {
            key.removeprefix(_TEMPLATE).removeprefix(".") or "default": text
            for key, text in self._metadata.values.items()
            if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}.")
        }
        return Config(self._metadata.source, values | {"chat_template": templates})

    def tokenizer_json(self) -> str:
        parts = self._byte_level(self._splitting) if self._splitting else self._sentencepiece()
        adds_bos = self._splitting.adds_bos if self._splitting else True
        parts |= {"added_tokens": self._added_tokens(), "post_processor": self._framing(adds_bos)}
        return json.dumps(parts, ensure_ascii=False)  # the library is slower to read escapes

    def _added_tokens(self) -> list[dict[str, Any]]:
        # The file does not record that Phi-3's markers swallow the white space after them.
        is_phi3 = self._metadata.get("general.architecture") == "phi3" and self._model == "llama"
        flags = dict.fromkeys(("single_word", "lstrip", "normalized"), False)
        return [
            {"id": index, "content": token, "special": kind != _USER_DEFINED, **flags}
            | {"rstrip": is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")}
            for index, (token, kind) in enumerate(zip(self._tokens, self._kinds, strict=True))
            if _UNKNOWN <= kind <= _USER_DEFINED
        ]

    def _byte_level(self, splitting: Splitting) -> dict[str, Any]:
        to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in splitting.patterns
        ]
        composes = self._metadata.flag("tokenizer.ggml.normalizer.nfc", splitting.composes)
        model = {"merges": self._list("merges", str), "ignore_merges": splitting.whole_words}
        return {
            "model": {"type": "BPE", "vocab": self._ids, **model},
            "normalizer": {"type": "NFC"} if composes else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
            "decoder": to_bytes,
        }

    def _sentencepiece(self) -> dict[str, Any]:
        """Gemma 4's is of this kind too, but lists its merges."""
        is_scored = self._model == "llama"
        merges = merges_of(self._best_first()) if is_scored else self._list("merges", str)
        model = {"merges": merges, "byte_fallback": True, "unk_token": self._named("unknown")}
        decoders = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}]
        parts = {
            "model": {"type": "BPE", "vocab": self._ids, **model},
            "normalizer": _SPACE_TO_MARK,
            "decoder": {"type": "Sequence", "decoders": decoders},
        }
        if (key := "tokenizer.ggml.metaspace.prepend_scheme") in self._metadata:
            scheme = self._metadata.choice(key, ("always", "first", "never"))
            parts["pre_tokenizer"] = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
        elif self._metadata.flag("tokenizer.ggml.add_space_prefix", is_scored):
            prepend = {"type": "Prepend", "prepend": "▁"}
            parts["normalizer"] = {"type": "Sequence", "normalizers": [_SPACE_TO_MARK, prepend]}
        return parts

    def _best_first(self) -> list[str]:
        order = np.argsort(np.negative(self._list("scores", float, len(self._tokens))), kind="stable")
        return list(dict.fromkeys(map(self._tokens.__getitem__, order.tolist())))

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
