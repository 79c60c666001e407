"""Reads a GGUF model, in one file or several, as a checkpoint."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tokenmill.checkpoint.checkpoint import Checkpoint
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.files import WatchedFile
from tokenmill.checkpoint.gguf import vocabulary
from tokenmill.checkpoint.gguf.mmproj import with_mmproj
from tokenmill.checkpoint.gguf.reader import read_gguf
from tokenmill.checkpoint.gguf.translation import translate, translate_mtp_head
from tokenmill.checkpoint.shards import choose_mtp_file, parts_of, root_folder
from tokenmill.checkpoint.tensors import StoredTensor, Tensors, index_by_name
from tokenmill.errors import ModelLoadError

logger = logging.getLogger(__name__)

_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "xtc_probability": "xtc_probability",
    "xtc_threshold": "xtc_threshold",
    "repetition_penalty": "penalty_repeat",
    "repeat_last_n": "penalty_last_n",
}


def read_model(name: str, path: Path, mmprojs: Sequence[Path] = ()) -> Checkpoint:
    """Returns the model with the first of the mmproj files that can be used. It runs as text without one."""
    parts = [read_gguf(path.with_name(part)) for part in parts_of(path.name)]
    metadata = Config(str(path), parts[0].metadata)
    if (expected := metadata.get("split.count") or 1) != len(parts):
        raise ModelLoadError(
            f"{path} is one of {expected} parts; keep their names, which end as in -00001-of-00002.gguf"
        )
    stored = index_by_name(tensor for part in parts for tensor in part.tensors)
    config, tensors, pooling = translate(metadata, stored)
    head, side_files = _read_mtp_head(path, metadata, stored, config.size("num_hidden_layers"))
    if head:
        config = Config(config.source, {**config.values, "num_nextn_predict_layers": 1})
    generation = {field: metadata.get(f"general.sampling.{key}") for field, key in _SAMPLING_KEYS.items()}
    generation["suppress_tokens"] = metadata.get("tokenizer.ggml.suppress_tokens")
    vocab = vocabulary.Vocabulary(metadata)
    checkpoint = Checkpoint(
        name=name,
        config=config,
        generation_config=Config(f"{path}: general.sampling", generation | {"eos_token_id": vocab.ending_ids()}),
        tokenizer_json=vocab.tokenizer_json(),
        tokenizer_config=vocab.tokenizer_config(),
        tokenizer_settings=vocab.tokenizer_settings(),
        tensors=Tensors(metadata.source, tensors | head),
        files=[part.file for part in parts] + side_files,
        pooling=pooling,
        header={key: value for key, value in metadata.values.items() if key.startswith("general.")},
    )
    problems = []
    for mmproj in mmprojs if pooling.task in (None, "generate") else ():
        try:
            return with_mmproj(checkpoint, tensors | head, metadata, mmproj)
        except ModelLoadError as error:
            problems.append(str(error))
    return replace(checkpoint, mmproj_problem=problems[0]) if problems else checkpoint


def _read_mtp_head(
    path: Path, metadata: Config, stored: Mapping[str, StoredTensor], depth: int
) -> tuple[dict[str, StoredTensor], list[WatchedFile]]:
    """Returns the tensors of the model's MTP head, and any side file that they are in. The model runs without it."""
    try:
        if (head := translate_mtp_head(metadata, stored, depth)) or not (side_path := _mtp_file_beside(path)):
            return head, []
        side = read_gguf(side_path)
        architecture = metadata.get("general.architecture")
        keys = ("general.architecture", f"{architecture}.embedding_length")
        if any(side.metadata.get(key) != metadata.get(key) for key in keys):  # it is another model's
            return {}, []
        head = translate_mtp_head(Config(str(side_path), side.metadata), index_by_name(side.tensors), depth)
        return head, [side.file] if head else []
    except (ModelLoadError, OSError) as error:
        logger.warning("the MTP head is not used: %s", error)
        return {}, []


def _mtp_file_beside(path: Path) -> Path | None:
    root = root_folder(path)
    folders = {root, path.parent, root / "MTP", root / "mtp"}
    names = [file.relative_to(root).as_posix() for folder in folders for file in folder.glob("[mM][tT][pP]-*")]
    return root / name if (name := choose_mtp_file(path.name, names)) else None
