"""Finds a model by its path or its name, and reads it."""

import json
import logging
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from tokenmill import validation
from tokenmill.checkpoint.checkpoint import Checkpoint
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.files import parse_json, read_text, user_path
from tokenmill.checkpoint.folder import read_folder, with_pooling
from tokenmill.checkpoint.gguf.reader import read_leading_metadata
from tokenmill.checkpoint.hub.cache import fetch
from tokenmill.checkpoint.hub.download import Precheck
from tokenmill.checkpoint.hub.names import is_hub_name
from tokenmill.checkpoint.hub.selection import ADAPTER_WEIGHTS, means_gguf, refuse_adapter
from tokenmill.checkpoint.quantized.settings import read_quantization
from tokenmill.checkpoint.shards import choose_gguf, gguf_models
from tokenmill.checkpoint.tokenizer.reading import read_tokenizer
from tokenmill.errors import InvalidInputError, ModelLoadError
from tokenmill.options import Options

logger = logging.getLogger(__name__)


def open_checkpoint(
    model: str | os.PathLike[str], options: Options | None = None, check_config: Callable[[Config], None] | None = None
) -> Checkpoint:
    """Reads a model from disk or the Hub. `check_config` may refuse a Hub model before its weights are downloaded."""
    if not isinstance(model, str | os.PathLike) or not model:
        validation.refuse("model", "a path or a Hub id", model)
    options = options or Options()
    overrides = _tokenizer_overrides(options)
    try:
        path = _locate(model, options, partial(precheck_model, check_config=check_config))
        if path.is_dir():
            checkpoint = read_folder(os.fspath(model), path)
            if options.task != "generate":
                checkpoint = with_pooling(checkpoint, path)
        else:
            from tokenmill.checkpoint.gguf.loader import read_model  # its tables take 10 ms to import

            checkpoint = read_model(os.fspath(model), path)
    except OSError as error:
        raise ModelLoadError(f"{model} cannot be read ({error.strerror}); check the path") from None
    saved = checkpoint.tokenizer_config
    tokenizer_config = Config(overrides.source or saved.source, {**saved.values, **overrides.values})
    return replace(checkpoint, tokenizer_config=tokenizer_config)


def precheck_model(path: Path, check_config: Callable[[Config], None] | None = None) -> None:
    """Refuses a model that cannot run, from its folder without the weights or from the start of its GGUF file."""
    if path.is_dir():
        config = Config.read(path / "config.json")
        read_quantization(path, config)
        if check_config:
            check_config(config)
        read_tokenizer(path, config)
    elif "general.architecture" in (metadata := read_leading_metadata(path, path.name)):
        from tokenmill.checkpoint.gguf.translation import architecture_name

        architecture_name(Config(path.name, metadata))


def _tokenizer_overrides(options: Options) -> Config:
    """Returns the keys that replace those of the model's own tokenizer_config.json."""
    overrides = Config.read(user_path(options.tokenizer_config)) if options.tokenizer_config else Config("", {})
    if not options.chat_template:
        return overrides
    return Config(overrides.source, {**overrides.values, "chat_template": _read_chat_template(options.chat_template)})


def _read_chat_template(template: str | os.PathLike[str]) -> object:
    """Reads Jinja, or JSON that holds it as chat_template.json and tokenizer_config.json do."""
    is_inline = isinstance(template, str) and ("{{" in template or "{%" in template)
    source = "the chat template" if is_inline else str(user_path(template))
    text = str(template) if is_inline else read_text(user_path(template))
    if source.lower().endswith(".json"):
        values = parse_json(text, source)
    else:
        try:
            values = json.loads(text)
        except (ValueError, RecursionError):
            return text
    if isinstance(values, str):  # copied out of such a file, with its quotes and escapes
        return values
    if not (isinstance(values, dict) and values.get("chat_template")):
        raise ModelLoadError(f"{source} is JSON without a chat_template; give the model's chat_template.jinja")
    return values["chat_template"]


def _locate(model: str | os.PathLike[str], options: Options, precheck: Precheck) -> Path:
    path = user_path(model)
    if options.revision and path.exists():
        raise InvalidInputError("revision", f"applies to a Hub id, and {path} is on disk", "leave it out")
    if path.is_dir():
        return _model_in(path)
    if path.exists():
        return path
    if is_hub_name(model):
        return fetch(str(model), options.revision, options.download_dir, precheck)
    raise ModelLoadError(f"{model} does not exist; give a folder, a GGUF file or a Hub id such as org/name")


def _model_in(folder: Path) -> Path:
    """Returns the folder itself, or the GGUF file that it stands for."""
    names = [path.name for path in folder.iterdir()]
    if not gguf_models(names):  # otherwise a subfolder may hold a draft model
        names += [path.relative_to(folder).as_posix() for path in folder.glob("[!.]*/*.[gG][gG][uU][fF]")]
    if not means_gguf(names):
        refuse_adapter(str(folder), names)
        if ADAPTER_WEIGHTS in names:
            logger.warning(
                "%s is not applied; unless it is merged, give it with `lora_modules`", folder / ADAPTER_WEIGHTS
            )
        return folder
    chosen = choose_gguf(str(folder), names)
    if len(gguf_models(names)) > 1:
        logger.info("%s has several GGUF models, and %s is used", folder, chosen)
    return folder / chosen
