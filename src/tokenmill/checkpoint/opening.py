"""Finds a model by its path or its name, and reads it."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from tokenmill import validation
from tokenmill.checkpoint.checkpoint import Checkpoint
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.files import read_text, user_path
from tokenmill.checkpoint.folder import read_folder
from tokenmill.checkpoint.gguf.model import read_model
from tokenmill.checkpoint.hub.cache import fetch
from tokenmill.checkpoint.hub.download import Vet, is_hub_id
from tokenmill.checkpoint.quantized.settings import read_settings
from tokenmill.checkpoint.shards import choose_gguf
from tokenmill.errors import InvalidInputError, ModelLoadError
from tokenmill.options import Options


def open_checkpoint(
    model: str | os.PathLike[str], options: Options | None = None, check_config: Callable[[Config], None] | None = None
) -> Checkpoint:
    """`check_config` may refuse a Hub model before its weights are downloaded."""
    if not isinstance(model, str | os.PathLike) or not model:
        validation.refuse("model", "a path or a Hub id", model)
    options = options or Options()
    overrides = _tokenizer_overrides(options)

    def vet(folder: Path) -> None:
        read_settings(folder, config := Config.read(folder / "config.json"))
        if check_config:
            check_config(config)

    try:
        path = _locate(model, options, vet)
        checkpoint = (read_folder if path.is_dir() else read_model)(os.fspath(model), path)
    except OSError as error:
        raise ModelLoadError(f"{model} cannot be read ({error.strerror}); check the path") from None
    own = checkpoint.tokenizer_config
    return replace(
        checkpoint, tokenizer_config=Config(overrides.source or own.source, {**own.values, **overrides.values})
    )


def _tokenizer_overrides(options: Options) -> Config:
    """Keys that replace those of the model's own tokenizer_config.json."""
    given = Config.read(user_path(options.tokenizer_config)) if options.tokenizer_config else Config("", {})
    if not (template := options.chat_template):
        return given
    is_inline = isinstance(template, str) and ("{{" in template or "{%" in template)
    source = template if is_inline else read_text(user_path(template))
    return Config(given.source, {**given.values, "chat_template": source})


def _locate(model: str | os.PathLike[str], options: Options, vet: Vet) -> Path:
    path = user_path(model)
    if options.revision and path.exists():
        raise InvalidInputError("revision", f"applies to a Hub id, and {path} is on disk; leave it out")
    if path.is_dir() and not (path / "config.json").exists():
        names = [file.name for file in path.iterdir()]
        if any(name.lower().endswith(".gguf") for name in names):
            return path / choose_gguf(str(path), names)
    if path.exists():
        return path
    if is_hub_id(model):
        return fetch(str(model), options.revision, options.download_dir, vet)
    raise ModelLoadError(f"{model} does not exist; give a folder, a GGUF file or a Hub id such as org/name")
