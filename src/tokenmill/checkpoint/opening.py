"""Finds a model by its path or its name, and reads it."""

import os
from dataclasses import replace
from pathlib import Path

from tokenmill import validation
from tokenmill.checkpoint import hub
from tokenmill.checkpoint.checkpoint import Checkpoint
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.files import read_text, user_path
from tokenmill.checkpoint.gguf.model import read_model
from tokenmill.checkpoint.safetensors import read_safetensors
from tokenmill.checkpoint.shards import choose_gguf
from tokenmill.errors import ModelLoadError


def open_checkpoint(
    model: str | os.PathLike[str], tokenizer_config: str | os.PathLike[str] | None = None
) -> Checkpoint:
    """The keys of a `tokenizer_config` file replace the model's own."""
    if not isinstance(model, str | os.PathLike) or not model:
        validation.refuse("model", "a path or a Hub id", model)
    overrides = Config.read(user_path(tokenizer_config)) if tokenizer_config else Config("", {})
    try:
        path = _locate(model)
        checkpoint = (_read_folder if path.is_dir() else read_model)(os.fspath(model), path)
    except OSError as error:
        raise ModelLoadError(f"{model} cannot be read ({error.strerror}); check the path") from None
    if overrides.values:
        own = checkpoint.tokenizer_config.values
        return replace(checkpoint, tokenizer_config=Config(overrides.source, {**own, **overrides.values}))
    return checkpoint


def _locate(model: str | os.PathLike[str]) -> Path:
    path = user_path(model)
    if path.is_dir() and not (path / "config.json").exists():
        names = [file.name for file in path.iterdir()]
        if any(name.lower().endswith(".gguf") for name in names):
            return path / choose_gguf(str(path), names)
    if path.exists():
        return path
    if isinstance(model, str) and hub.HUB_ID.fullmatch(model):
        return hub.fetch(model)
    raise ModelLoadError(f"{path} does not exist; give a folder, a GGUF file or a Hub id such as org/name")


def _read_folder(name: str, folder: Path) -> Checkpoint:
    config = Config.read(folder / "config.json")
    own = Config.read(folder / "tokenizer_config.json", required=False)
    tokenizer_values = dict(Config.read(folder / "special_tokens_map.json", required=False).values)
    tokenizer_values |= {key: value for key, value in own.values.items() if value is not None}
    if (template := folder / "chat_template.jinja").exists():
        tokenizer_values["chat_template"] = read_text(template)
    return Checkpoint(
        name=name,
        config=config,
        generation_config=Config.read(folder / "generation_config.json", required=False),
        tokenizer_json=read_text(folder / "tokenizer.json"),
        tokenizer_config=Config(own.source, tokenizer_values),
        tensors=read_safetensors(folder),
    )
