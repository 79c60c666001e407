"""Finds a model by its path or its name, and reads it."""

import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from tokenmill import validation
from tokenmill.checkpoint.checkpoint import Checkpoint
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.files import parse_json, read_text, user_path
from tokenmill.checkpoint.folder import read_folder, with_pooling
from tokenmill.checkpoint.gguf.pairing import is_mmproj, mmprojs_beside
from tokenmill.checkpoint.gguf.reader import read_leading_metadata
from tokenmill.checkpoint.hub.cache import fetch, hub_cache
from tokenmill.checkpoint.hub.checksums import is_intact_in_cache
from tokenmill.checkpoint.hub.download import Precheck, cache_entry
from tokenmill.checkpoint.hub.failures import TransferError
from tokenmill.checkpoint.hub.names import is_hub_name, parse_hub_name
from tokenmill.checkpoint.hub.selection import ADAPTER_WEIGHTS, means_gguf, refuse_adapter
from tokenmill.checkpoint.local.catalog import match_model, read_catalog
from tokenmill.checkpoint.local.model import LocalModel, location
from tokenmill.checkpoint.local.names import did_you_mean, split_weight_format
from tokenmill.checkpoint.local.ollama import projector_layer, read_modelfile
from tokenmill.checkpoint.quantized.settings import read_quantization
from tokenmill.checkpoint.shards import choose_gguf, gguf_models
from tokenmill.checkpoint.tokenizer.reading import read_tokenizer
from tokenmill.errors import InvalidInputError, ModelLoadError
from tokenmill.options import Options

logger = logging.getLogger(__name__)

_WHAT_TO_GIVE = "give a folder, a GGUF file or a Hub id such as org/name"


def open_checkpoint(
    model: str | os.PathLike[str], options: Options | None = None, check_config: Callable[[Config], None] | None = None
) -> Checkpoint:
    """Reads a model from disk or the Hub. `check_config` may refuse a Hub model before its weights are downloaded."""
    options = options or Options()
    overrides = _tokenizer_overrides(options)
    found = locate(model, options, partial(precheck_model, check_config=check_config))
    name, path = os.fspath(found) if found.files else found.name, found.path
    with _reading(name):
        if path.is_dir():
            checkpoint = read_folder(name, path)
            if options.task != "generate":
                checkpoint = with_pooling(checkpoint, path)
        else:
            checkpoint = _read_gguf_model(name, found, options)
    if found.source == "ollama" and found.container:
        checkpoint = replace(checkpoint, modelfile=read_modelfile(found.container))
    saved = checkpoint.tokenizer_config
    tokenizer_config = Config(overrides.source or saved.source, {**saved.values, **overrides.values})
    return replace(
        checkpoint, tokenizer_config=tokenizer_config, location=location(path), weight_format=found.weight_format
    )


def locate(model: object, options: Options, precheck: Precheck = None) -> LocalModel:
    """Finds a model by its path or by the name of a local one, or else downloads it."""
    if isinstance(model, LocalModel):
        return model
    if not isinstance(model, str | os.PathLike) or not model:
        validation.refuse("model", "a path or a Hub id", model)
    name = os.fspath(model)
    with _reading(name):
        base, weight_format = (name, None) if user_path(name).exists() else split_weight_format(name)
        if (path := user_path(base)).exists():
            if options.revision:
                raise InvalidInputError("revision", f"applies to a Hub id, and {path} is on disk", "leave it out")
            return LocalModel(base, _model_in(path) if path.is_dir() else path, weight_format=weight_format)
        if isinstance(model, str):
            return _find_by_name(model, options, precheck)
    raise ModelLoadError(f"{name} does not exist; {_WHAT_TO_GIVE}")


def require_intact(model: LocalModel) -> None:
    """Checks the files of a listed model in the Hub's cache, since another program may have put them there."""
    for path in model.files if model.source == "hub" else ():
        with _reading(model.name):
            if not (is_mmproj(path.name) or is_intact_in_cache(path)):  # the model runs without the former
                raise ModelLoadError(f"{path} has the wrong SHA-256; pull {model.name} again")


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


def _read_gguf_model(name: str, model: LocalModel, options: Options) -> Checkpoint:
    from tokenmill.checkpoint.gguf.loader import read_model  # its tables take 10 ms to import

    try:
        mmprojs = _find_mmprojs(model, options) if options.wants_mmproj else []
    except (ModelLoadError, OSError) as error:
        return replace(read_model(name, model.path), mmproj_problem=str(error))
    return read_model(name, model.path, mmprojs)


def _find_mmprojs(model: LocalModel, options: Options) -> list[Path]:
    """Returns the files that a GGUF model's vision encoder may come from, best first."""
    if named := options.mmproj:
        is_on_hub = is_hub_name(named) and is_mmproj(parse_hub_name("mmproj", named).tag)
        if is_on_hub and not user_path(named).exists():
            return [fetch(os.fspath(named), cache=options.download_dir)]
        return [user_path(named)]
    if model.source == "ollama" and model.container:
        return [layer] if (layer := projector_layer(model.container)) else []
    paths = mmprojs_beside(model.path)
    intact = [path for path in paths if model.source != "hub" or is_intact_in_cache(path)]
    if paths and not intact:
        raise ModelLoadError(f"{paths[0]} has the wrong SHA-256; pull {model.name} again")
    return intact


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


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelLoadError(f"{name} cannot be read ({error.strerror}); check the path") from None


def _find_by_name(name: str, options: Options, precheck: Precheck) -> LocalModel:
    repo_id = parse_hub_name("model", name).repo_id if is_hub_name(name) else ""
    is_cached = repo_id and cache_entry(hub_cache(options.download_dir), repo_id).exists()
    catalog = {} if (is_cached or options.revision) and not options.models_dir else read_catalog(options)
    if not options.revision and (found := match_model(name, catalog)):
        if found.name != name:
            logger.info("%s is %s", name, found.name)
        require_intact(found)
        return found
    question = did_you_mean(name, catalog)
    # A whole id may be as close to a local one as two sizes of a model are, so there only the Hub can tell a typo.
    if not repo_id or (question and "/" not in repo_id):
        raise ModelLoadError(f"{name} does not exist; {question or _WHAT_TO_GIVE}")
    with_mmproj = options.wants_mmproj and not options.mmproj
    try:
        path = fetch(name, options.revision, options.download_dir, precheck, with_mmproj=with_mmproj)
    except TransferError as error:
        raise TransferError(f"{error}; or {question}" if question else str(error)) from None
    base, weight_format = split_weight_format(name) if path.is_dir() else (name, None)
    return LocalModel(base, path, "hub", weight_format=weight_format)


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
