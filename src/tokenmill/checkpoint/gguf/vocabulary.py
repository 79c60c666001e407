"""Builds a tokenizer from GGUF's metadata."""

import base64
import json
import logging
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tokenmill import validation
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.gguf import control_tokens
from tokenmill.checkpoint.gguf.merges import merges_of
from tokenmill.checkpoint.gguf.pooling import rerank_template
from tokenmill.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from tokenmill.checkpoint.tokenizer.settings import PairLayout, TokenizerSettings

logger = logging.getLogger(__name__)

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
# For each kind of vocabulary, the ids of the tokens that the file does not name. GGUF spells "seperator" so.
_USUAL_IDS = {
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "bert": {"unknown": 100, "bos": 101, "seperator": 102},
    "t5": {"eos": 1},
}
_NAMED_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_LOWERCASE, _STRIP_ACCENTS = "tokenizer.ggml.normalizer.lowercase", "tokenizer.ggml.normalizer.strip_accents"
_TEMPLATE = "tokenizer.chat_template"
_SPACE_TO_METASPACE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}


class Vocabulary:
    def __init__(self, metadata: Config) -> None:
        self._metadata = metadata
        self._model = metadata.choice("tokenizer.ggml.model", ("gpt2", "llama", "gemma4", "bert", "t5"))
        self._pre_tokenizer = self._find_pre_tokenizer() if self._model in ("gpt2", "gemma4") else None
        if self._model != "bert":
            metadata.refuse_if_set((_LOWERCASE, _STRIP_ACCENTS), "use the model's safetensors")
        self._tokens: list[str] = self._list("tokens", str)
        self._types: list[int] = list(self._list("token_type", int, len(self._tokens), default=_NORMAL))
        self._ids = dict(zip(self._tokens, range(len(self._tokens)), strict=True))
        self._correct_types()

    def ending_ids(self) -> list[int]:
        """Returns the ids of the tokens that end generation.

        Chat and code models use others beside GGUF's one EOS token.
        """
        named = [self._named(key) for key in ("eos", "eot", "eom", *control_tokens.FIM_ENDINGS)]
        tokens = [token for token in (*named, *self._spelled_endings()) if token is not None]
        if control_tokens.has_messages_within_turns(self._ids):
            tokens = [token for token in tokens if token != "<|end|>"]
        return [self._ids[token] for token in dict.fromkeys(tokens)]

    def tokenizer_config(self) -> Config:
        values = {name: self._named(key) for name, key in _NAMED_TOKENS.items()}
        templates = {
            key.removeprefix(_TEMPLATE).removeprefix(".") or "default": text
            for key, text in self._metadata.values.items()
            if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}.")
        }
        if judging := rerank_template(templates):
            templates["default"] = judging
        return Config(self._metadata.source, values | {"chat_template": templates})

    def tokenizer_json(self) -> str:
        splitter = self._pre_tokenizer
        if splitter and splitter.is_byte_level:
            parts = self._byte_level(splitter)
        else:
            parts = {"bert": self._wordpiece, "t5": self._unigram}.get(self._model, self._sentencepiece)()
        parts["added_tokens"] = self._added_tokens()
        return json.dumps(parts, ensure_ascii=False)  # the library is slower to read escapes

    def tokenizer_settings(self) -> TokenizerSettings:
        before, after = self._bos_and_eos()
        is_wordpiece, architecture = self._model == "bert", self._metadata.get("general.architecture")
        # RoBERTa's files have BERT's architecture, and only their vocabulary shows that a pair has two separators.
        pair = PairLayout(after * (2 if architecture == "bert" and not is_wordpiece else 1), int(is_wordpiece))
        joins_bytes = self._model not in ("bert", "t5")
        return TokenizerSettings(
            "its tokenizer", bos_and_eos=(before, after), pair=pair, decodes_as_llama_cpp=joins_bytes
        )

    def _find_pre_tokenizer(self) -> PreTokenizer:
        name = "gemma4" if self._model == "gemma4" else str(self._metadata.get("tokenizer.ggml.pre", ""))
        if not name:
            problem = "tokenizer.ggml.pre is missing, so text may be split unlike in training; convert the model again"
            logger.warning("%s: %s", self._metadata.source, problem)
            name = "default"
        if name not in PRE_TOKENIZERS:
            self._metadata.fail(
                f"tokenizer.ggml.pre is {reprlib.repr(name)}, which is not supported; use the model's safetensors"
            )
        return PRE_TOKENIZERS[name]

    def _spelled_endings(self) -> list[str]:
        endings = self._pre_tokenizer.endings if self._pre_tokenizer else ()
        particular = [token for token in endings if token in self._ids]
        return [*control_tokens.end_of_turn_tokens(self._ids), *particular, *self._spelled(control_tokens.FIM_ENDINGS)]

    def _spelled(self, spellings: Mapping[str, Sequence[str]]) -> list[str]:
        """Returns the vocabulary's tokens among the spellings of each key that the file leaves out."""
        unnamed = [key for key in spellings if self._named(key) is None]
        return [token for key in unnamed for token in spellings[key] if token in self._ids]

    def _correct_types(self) -> None:
        for token in (*self._spelled_endings(), *self._spelled(control_tokens.FIM_MARKERS)):
            self._types[self._ids[token]] = _CONTROL
        for token in control_tokens.HARMONY_MARKERS:
            if token in self._ids and self._types[self._ids[token]] != _USER_DEFINED:
                self._types[self._ids[token]] = _CONTROL
        if "</s>" in self._ids and control_tokens.has_html_end_tag(self._ids):
            self._types[self._ids["</s>"]] = _NORMAL

    def _added_tokens(self) -> list[dict[str, Any]]:
        # The file does not record that Phi-3's markers swallow the white space after them.
        names = f"{self._metadata.get('general.architecture')} {self._metadata.get('general.name')}".lower()
        is_phi3 = self._model == "llama" and ("phi3" in names or "phi-3" in names)
        flags = dict.fromkeys(("single_word", "lstrip", "normalized"), False)
        return [
            {"id": index, "content": token, "special": token_type != _USER_DEFINED, **flags}
            | {"rstrip": is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")}
            for index, (token, token_type) in enumerate(zip(self._tokens, self._types, strict=True))
            if _UNKNOWN <= token_type <= _USER_DEFINED
        ]

    def _byte_level(self, pre_tokenizer: PreTokenizer) -> dict[str, Any]:
        to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        composes = self._metadata.flag("tokenizer.ggml.normalizer.nfc", False)
        model = {"merges": self._list("merges", str), "ignore_merges": pre_tokenizer.ignore_merges}
        return {
            "model": {"type": "BPE", "vocab": self._ids, **model},
            "normalizer": {"type": "NFC"} if composes else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*_splits(pre_tokenizer), to_bytes]},
            "decoder": to_bytes,
        }

    def _sentencepiece(self) -> dict[str, Any]:
        """Builds a SentencePiece-style tokenizer.

        Some BPE vocabularies, such as Gemma 4's, use this style but list their merges.
        """
        is_scored = self._model == "llama"
        merges = merges_of(self._best_first()) if is_scored else self._list("merges", str)
        model = {"merges": merges, "byte_fallback": True, "unk_token": self._named("unknown")}
        decoders = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}]
        parts = {
            "model": {"type": "BPE", "vocab": self._ids, **model},
            "normalizer": _SPACE_TO_METASPACE,
            "decoder": {"type": "Sequence", "decoders": decoders},
        }
        steps = _splits(self._pre_tokenizer) if self._pre_tokenizer else []
        key = "tokenizer.ggml.metaspace.prepend_scheme"
        if key in self._metadata:
            scheme = self._metadata.choice(key, ("always", "first", "never"))
            steps.insert(0, {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False})
        elif is_scored and self._metadata.flag("tokenizer.ggml.add_space_prefix", True):
            prepend = {"type": "Prepend", "prepend": "▁"}
            parts["normalizer"] = {"type": "Sequence", "normalizers": [_SPACE_TO_METASPACE, prepend]}
        return parts | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps} if steps else None}

    def _wordpiece(self) -> dict[str, Any]:
        """Builds BERT's tokenizer. GGUF marks the pieces that start a word, where WordPiece marks the others."""
        vocab = {
            token if token_type in (_UNKNOWN, _CONTROL) else token[1:] if token[:1] == "▁" else f"##{token}": index
            for index, (token, token_type) in enumerate(zip(self._tokens, self._types, strict=True))
        }
        unknown, lowercase = self._require_named("unknown"), self._metadata.flag(_LOWERCASE, True)
        options = {"unk_token": unknown, "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
        cleaning = {"clean_text": True, "handle_chinese_chars": True, "lowercase": lowercase}
        cleaning["strip_accents"] = self._metadata.flag(_STRIP_ACCENTS, lowercase)
        return {
            "model": {"type": "WordPiece", "vocab": vocab, **options},
            "normalizer": {"type": "BertNormalizer", **cleaning},
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        }

    def _unigram(self) -> dict[str, Any]:
        """Builds XLM-RoBERTa's tokenizer."""
        pieces = list(zip(self._tokens, self._list("scores", float, len(self._tokens)), strict=True))
        scheme = "always" if self._metadata.flag("tokenizer.ggml.add_space_prefix", False) else "never"
        metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": True}
        parts = {
            "model": {"type": "Unigram", "vocab": pieces, "unk_id": self._ids[self._require_named("unknown")]},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, metaspace]},
            "decoder": metaspace,
        }
        if self._metadata.get("tokenizer.ggml.precompiled_charsmap"):
            charsmap = base64.b64encode(bytes(byte % 256 for byte in self._list("precompiled_charsmap", int)))
            parts["normalizer"] = {"type": "Precompiled", "precompiled_charsmap": charsmap.decode()}
        return parts

    def _best_first(self) -> list[str]:
        scores = self._metadata.get("tokenizer.ggml.scores")
        item_type = int if isinstance(scores, list) and scores and type(scores[0]) is int else float
        order = np.argsort(np.negative(self._list("scores", item_type, len(self._tokens), default=0.0)), kind="stable")
        return list(dict.fromkeys(map(self._tokens.__getitem__, order.tolist())))

    def _bos_and_eos(self) -> tuple[list[str], list[str]]:
        """Returns the tokens that go before every text, and those that go after it."""

        def wanted(key: str, default: bool) -> list[str]:
            token = self._named(key)
            return [token] if token and self._metadata.flag(f"tokenizer.ggml.add_{key}_token", default) else []

        if self._model == "bert":
            return [self._named("cls") or self._require_named("bos")], [self._require_named("seperator")]
        # An encoder is trained with both tokens.
        is_encoder = str(self._metadata.get("general.architecture")).endswith("bert")
        before = wanted("bos", is_encoder or not self._pre_tokenizer or self._pre_tokenizer.adds_bos)
        after = wanted("eos", is_encoder)
        if self._pre_tokenizer == PRE_TOKENIZERS["gemma4"] and (bos := self._named("bos")):
            before = [bos]  # the model needs it, though its first files say otherwise
        return before, after

    def _require_named(self, key: str) -> str:
        return self._named(key) or self._metadata.fail(
            f"tokenizer.ggml.{key}_token_id is missing; convert the model again"
        )

    def _named(self, key: str) -> str | None:
        index = self._metadata.get(f"tokenizer.ggml.{key}_token_id")
        if index is None and key == "unknown" and self._model == "t5" and _UNKNOWN in self._types:
            index = self._types.index(_UNKNOWN)
        if index is None and (usual := _USUAL_IDS.get(self._model, {}).get(key)) is not None:
            index = usual if self._types[usual : usual + 1] in ([_UNKNOWN], [_CONTROL]) else None
        return self._tokens[index] if type(index) is int and 0 <= index < len(self._tokens) else None

    def _list(self, key: str, item_type: type, length: int | None = None, default: object = None) -> list[Any]:
        """Returns a list from the metadata.

        With a `default`, it may be left out, and every token then has that value.
        """
        key, expected = f"tokenizer.ggml.{key}", f"a list of {length or 'some'} {item_type.__name__}"
        if default is not None and key not in self._metadata:
            return [default] * len(self._tokens)
        values: list[Any] = self._metadata.checked(validation.instance, key, None, list, expected)
        # An array's items all have one type, so the first speaks for a whole vocabulary.
        if (values and type(values[0]) is not item_type) or length not in (None, len(values)):
            self._metadata.fail(f"{key} must be {expected}, not {reprlib.repr(values)}")
        return values


def _splits(pre_tokenizer: PreTokenizer) -> list[dict[str, Any]]:
    return [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in pre_tokenizer.patterns
    ]
