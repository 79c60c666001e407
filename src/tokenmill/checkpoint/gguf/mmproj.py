"""Joins an mmproj file to its GGUF model, so that they read as one multimodal checkpoint in Hugging Face's format."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from tokenmill.checkpoint.checkpoint import Checkpoint
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.gguf.architectures import ARCHITECTURES
from tokenmill.checkpoint.gguf.model import check_tensors, keys_under
from tokenmill.checkpoint.gguf.projectors import PROJECTORS, Mmproj, Projector, misfit, projector_type
from tokenmill.checkpoint.gguf.reader import read_gguf
from tokenmill.checkpoint.tensors import StoredTensor, Tensors, index_by_name

_FOR_AUDIO = ("a.", "mm.a.")
_LAYER_NUMBER = re.compile(r"^(v\.(?:blk|merger)\.)(\d+)")


def with_mmproj(checkpoint: Checkpoint, tensors: Mapping[str, StoredTensor], model: Config, path: Path) -> Checkpoint:
    """Returns the checkpoint with the file's vision encoder. `tensors` and `model` are the text model's own."""
    file = read_gguf(path)
    metadata, architecture = Config(str(path), file.metadata), model.get("general.architecture")
    projector = _projector_for(checkpoint.config, model, metadata)
    stored = index_by_name(tensor for tensor in file.tensors if not tensor.name.startswith(_FOR_AUDIO))
    check_tensors(metadata, stored)

    keys = keys_under(metadata, "clip.vision")
    mmproj = Mmproj(keys, keys_under(model, architecture), stored, dict(checkpoint.config.values))
    mmproj.vision |= {"hidden_size": keys.size("embedding_length"), "patch_size": keys.size("patch_size")}
    mmproj.processor |= {"image_mean": keys.numbers("image_mean", 3), "image_std": keys.positives("image_std", 3)}
    projector.read(mmproj)

    values = mmproj.config | _token_ids(projector, model.get("tokenizer.ggml.tokens"), metadata)
    values |= {"architectures": [projector.wrappers[architecture]]}
    values |= {"text_config": mmproj.text, "vision_config": mmproj.vision}
    renamed = {_renamed(projector.names, name, metadata): tensor for name, tensor in mmproj.tensors.items()}
    source = f"{model.source} with {path.name}"
    return replace(
        checkpoint,
        config=Config(source, values),
        processor_config=Config(metadata.source, mmproj.processor),
        tensors=Tensors(source, {**tensors, **renamed}),
        files=[*checkpoint.files, file.file],
        mmproj=path,
    )


def _projector_for(text: Config, model: Config, metadata: Config) -> Projector:
    if not metadata.get("clip.has_vision_encoder"):
        metadata.fail("it has no vision encoder")
    if (kind := projector_type(metadata.values)) not in PROJECTORS:
        metadata.fail(f"its projector type {kind[:80]} is not among {', '.join(PROJECTORS)}")
    if metadata.get("clip.use_silu"):
        metadata.fail("clip.use_silu is not supported")
    if problem := misfit(model.values, metadata.values):
        metadata.fail(problem)
    if text.get("architectures") != [family := ARCHITECTURES[model.get("general.architecture")].family]:
        metadata.fail(f"it is for {family}, and the model is {text.get('architectures')[0]}")
    return PROJECTORS[kind]


def _token_ids(projector: Projector, vocabulary: list[str], metadata: Config) -> dict[str, int]:
    ids = {}
    for key, spellings in projector.tokens.items():
        if not (token := next((spelling for spelling in spellings if spelling in vocabulary), None)):
            metadata.fail(f"it is for a model with the token {spellings[0]}, which this one lacks")
        ids[key] = vocabulary.index(token)
    return ids


def _renamed(names: Mapping[str, str], name: str, metadata: Config) -> str:
    in_layer = _LAYER_NUMBER.match(name)
    pattern, number = _LAYER_NUMBER.sub(r"\1{}", name), in_layer[2] if in_layer else ""
    stem, _, suffix = pattern.rpartition(".")
    if pattern in names:
        return names[pattern].format(number)
    if stem not in names:  # without it, the features would be wrong
        metadata.fail(f"the tensor {name!r} is not supported for this projector type")
    return f"{names[stem].format(number)}.{suffix}"
