"""Reads a tokenizer.model of SentencePiece, which is a protobuf message."""

import json
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers

from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.gguf.merges import merges_of
from tokenmill.checkpoint.protobuf import describe_field
from tokenmill.checkpoint.tokenizer.classes import TokenizerClass, sentencepiece_decoder
from tokenmill.checkpoint.tokenizer.settings import Pipeline
from tokenmill.errors import ModelLoadError

_NORMAL, _CONTROL, _USER_DEFINED = 1, 3, 4
_UNIGRAM = 1
# The fields of sentencepiece_model.proto that are read here, each with its number, its type and its default.
_MESSAGES: Mapping[str, Mapping[str, tuple[int, str, str]]] = {
    "Piece": {"piece": (1, "string", ""), "score": (2, "float", ""), "type": (3, "int32", "1")},
    "TrainerSpec": {
        "model_type": (3, "int32", "1"),
        "byte_fallback": (35, "bool", ""),
        "unk_id": (40, "int32", "0"),
        "bos_id": (41, "int32", "1"),
        "eos_id": (42, "int32", "2"),
        "unk_piece": (45, "string", "<unk>"),
        "bos_piece": (46, "string", "<s>"),
        "eos_piece": (47, "string", "</s>"),
    },
    "NormalizerSpec": {
        "precompiled_charsmap": (2, "bytes", ""),
        "add_dummy_prefix": (3, "bool", "true"),
        "remove_extra_whitespaces": (4, "bool", "true"),
        "escape_whitespaces": (5, "bool", "true"),
    },
    "Model": {
        "pieces": (1, "*Piece", ""),
        "trainer_spec": (2, "TrainerSpec", ""),
        "normalizer_spec": (3, "NormalizerSpec", ""),
    },
}


class SentencePieceModel:
    def __init__(self, path: Path, data: bytes) -> None:
        damaged = ModelLoadError(f"{path} is not a whole SentencePiece or tiktoken file; download it again")
        try:
            model = _model_class().FromString(data)
        except message.DecodeError:
            raise damaged from None
        self._pieces: list[str] = [piece.piece for piece in model.pieces]
        # The specs come last, so a file that is cut between two pieces parses, and lacks them.
        if not model.HasField("trainer_spec") or {type(piece) for piece in self._pieces} != {str}:
            raise damaged
        self._scores: list[float] = [piece.score for piece in model.pieces]
        self._types: list[int] = [piece.type for piece in model.pieces]
        self._trainer, self._normalizer = model.trainer_spec, model.normalizer_spec
        self._charsmap = None
        if charsmap := self._normalizer.precompiled_charsmap:
            try:
                self._charsmap = normalizers.Precompiled(charsmap)
            except Exception:  # the library raises nothing narrower
                raise damaged from None
        self.adds_dummy_prefix: bool = self._normalizer.add_dummy_prefix

    def named_tokens(self) -> dict[str, str]:
        names = [name for name in ("bos", "eos", "unk") if getattr(self._trainer, f"{name}_id") >= 0]
        return {f"{name}_token": getattr(self._trainer, f"{name}_piece") for name in names}

    def added_tokens(self, *, with_user_defined: bool) -> list[AddedToken]:
        wanted = (_CONTROL, _USER_DEFINED) if with_user_defined else (_CONTROL,)
        typed = zip(self._pieces, self._types, strict=True)
        return [
            AddedToken(text, normalized=False, special=piece_type == _CONTROL)
            for text, piece_type in typed
            if piece_type in wanted
        ]

    def convert_for(self, tokenizer_class: TokenizerClass, config: Config) -> dict[str, Any]:
        """Returns the parts of a tokenizer.json that a class makes of the pieces. In BPE, a lower id merges first."""
        if tokenizer_class.unigram:
            model = tokenizer_class.unigram(list(zip(self._pieces, self._scores, strict=True)), config)
            return {"model": model, "normalizer": json.loads(self._charsmap.__getstate__()) if self._charsmap else None}
        vocab = {piece: index for index, piece in enumerate(self._pieces)}
        return {"model": {"type": "BPE", "vocab": vocab, "merges": merges_of(list(vocab))}}

    def convert(self, added: Mapping[int, AddedToken], *, legacy: bool) -> tuple[dict[str, Any], Pipeline]:
        """Returns the model and the pipeline that the file itself describes."""
        is_unigram = self._trainer.model_type == _UNIGRAM
        pieces = self._pieces if is_unigram else self._renamed(added)
        user_defined = [piece for piece, code in zip(pieces, self._types, strict=True) if code == _USER_DEFINED]
        model: dict[str, Any] = {"byte_fallback": self._trainer.byte_fallback}
        if is_unigram:
            vocab = list(zip(pieces, self._scores, strict=True))
            model |= {"type": "Unigram", "vocab": vocab, "unk_id": self._trainer.unk_id}
        else:
            normal = [index for index, piece_type in enumerate(self._types) if piece_type == _NORMAL]
            best_first = [pieces[index] for index in sorted(normal, key=lambda index: -self._scores[index])]
            model |= {"type": "BPE", "vocab": {piece: index for index, piece in enumerate(pieces)}}
            model |= {"merges": merges_of(best_first), "ignore_merges": bool(user_defined)}
            model |= {"unk_token": self._trainer.unk_piece, "fuse_unk": True}
        decoder = sentencepiece_decoder(strips_space=self.adds_dummy_prefix, byte_fallback=self._trainer.byte_fallback)
        return model, Pipeline(self._normalizers(legacy), self._pre_tokenizers(legacy, user_defined), decoder)

    def _renamed(self, added: Mapping[int, AddedToken]) -> list[str]:
        """Returns the pieces, after a fine-tune's added tokens have renamed placeholders such as <unused0>."""
        kept = {piece for index, piece in enumerate(self._pieces) if index not in added}
        names = {index: token.content for index, token in added.items() if token.content not in kept}
        return [names.get(index, piece) for index, piece in enumerate(self._pieces)]

    def _normalizers(self, legacy: bool) -> Any:
        steps: list[Any] = [] if self._charsmap is None else [self._charsmap]
        if self._normalizer.remove_extra_whitespaces:
            steps += [normalizers.Replace(Regex(" {2,}"), " "), normalizers.Replace(Regex(r"\A | \z"), "")]
        if self._normalizer.escape_whitespaces:
            steps.append(normalizers.Replace(" ", "▁"))
        if self.adds_dummy_prefix and legacy:  # Metaspace adds no prefix to a text that starts with a space
            steps.append(normalizers.Replace(Regex(r"\A▁"), "▁▁"))
        return normalizers.Sequence(steps)

    def _pre_tokenizers(self, legacy: bool, user_defined: list[str]) -> Any:
        steps: list[Any] = []
        if self.adds_dummy_prefix:
            steps.append(pre_tokenizers.Metaspace(prepend_scheme="always" if legacy else "first", split=False))
        if user_defined:
            longest_first = sorted(user_defined, key=len, reverse=True)
            steps.append(pre_tokenizers.Split(Regex("|".join(map(re.escape, longest_first))), "isolated"))
        return pre_tokenizers.Sequence(steps) if steps else None


@cache
def _model_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="sentencepiece")
    for message_name, fields in _MESSAGES.items():
        message_type = file.message_type.add(name=message_name)
        for name, (number, type_name, default) in fields.items():
            message_type.field.append(describe_field(name, number, type_name, default_value=default or None))
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model"))
