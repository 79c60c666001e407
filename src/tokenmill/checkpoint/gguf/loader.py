"""Reads a GGUF model, in one file or several, as a checkpoint."""

from pathlib import Path

from tokenmill.checkpoint.checkpoint import Checkpoint
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.gguf import vocabulary
from tokenmill.checkpoint.gguf.reader import read_gguf
from tokenmill.checkpoint.gguf.translation import translate
from tokenmill.checkpoint.shards import parts_of
from tokenmill.checkpoint.tensors import index_by_name
from tokenmill.errors import ModelLoadError

_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def read_model(name: str, path: Path) -> Checkpoint:
    parts = [read_gguf(path.with_name(part)) for part in parts_of(path.name)]
    metadata = Config(str(path), parts[0].metadata)
    if (expected := metadata.get("split.count") or 1) != len(parts):
        raise ModelLoadError(
            f"{path} is one of {expected} parts; keep their names, which end as in -00001-of-00002.gguf"
        )
    config, tensors = translate(metadata, index_by_name(tensor for part in parts for tensor in part.tensors))
    generation = {field: metadata.get(f"general.sampling.{key}") for field, key in _SAMPLING_KEYS.items()}
    generation["suppress_tokens"] = metadata.get("tokenizer.ggml.suppress_tokens")
    vocab = vocabulary.Vocabulary(metadata)
    return Checkpoint(
        name=name,
        config=config,
        generation_config=Config(f"{path}: general.sampling", generation | {"eos_token_id": vocab.ending_ids()}),
        tokenizer_json=vocab.tokenizer_json(),
        tokenizer_config=vocab.tokenizer_config(),
        tokenizer_settings=vocab.tokenizer_settings(),
        tensors=tensors,
        files=[part.file for part in parts],
    )
