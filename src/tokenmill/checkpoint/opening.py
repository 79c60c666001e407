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
from tokenmill.checkpoint.openvino import check_ir, is_ir
from tokenmill.checkpoint.quantized.settings import read_settings
from tokenmill.checkpoint.safetensors import read_safetensors
from tokenmill.checkpoint.shards import choose_gguf
from tokenmill.checkpoint.tensors import Tensors
from tokenmill.checkpoint.tokenizer_files import read_tokenizer_config
from tokenmill.errors import InvalidInputError, ModelLoadError
from tokenmill.options import Options


def open_checkpoint(model: str | os.PathLike[str], options: Options | None = None) -> Checkpoint:
    if not isinstance(model, str | os.PathLike) or not model:
        validation.refuse("model", "a path or a Hub id", model)
    options = options or Options()
    overrides = _tokenizer_overrides(options)
    try:
        path = _locate(model, options)
        checkpoint = (_read_folder if path.is_dir() else read_model)(os.fspath(model), path)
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


def _locate(model: str | os.PathLike[str], options: Options) -> Path:
    path = user_path(model)
    if options.revision and path.exists():
        raise InvalidInputError("revision", f"applies to a Hub id, and {path} is on disk; leave it out")
    if path.is_dir() and not (path / "config.json").exists():
        names = [file.name for file in path.iterdir()]
        if any(name.lower().endswith(".gguf") for name in names):
            return path / choose_gguf(str(path), names)
    if path.exists():
        return path
    if isinstance(model, str) and hub.HUB_ID.fullmatch(model):
        return hub.fetch(model, options.revision, user_path(options.download_dir) if options.download_dir else None)
    raise ModelLoadError(f"{path} does not exist; give a folder, a GGUF file or a Hub id such as org/name")


def _read_folder(name: str, folder: Path) -> Checkpoint:
    config = Config.read(folder / "config.json")
    if holds_ir := is_ir(folder):
        check_ir(folder)
    return Checkpoint(
        name=name,
        config=config,
        generation_config=Config.read(folder / "generation_config.json", required=False),
        tokenizer_json=read_text(folder / "tokenizer.json"),
        tokenizer_config=read_tokenizer_config(folder),
        tensors=Tensors(str(folder), {}) if holds_ir else read_safetensors(folder, read_settings(folder, config)),
        ir_folder=folder if holds_ir else None,
        processor_config=_read_processor_config(folder),
    )


def _read_processor_config(folder: Path) -> Config:
    """Newer files keep it within the processor's own."""
    nested = Config.read(folder / "processor_config.json", required=False).section("image_processor")
    return nested if nested.values else Config.read(folder / "preprocessor_config.json", required=False)
