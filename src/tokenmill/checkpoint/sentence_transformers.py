"""Reads the files that sentence-transformers saves beside a model."""

import re
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tokenmill import validation
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.files import read_json_list
from tokenmill.checkpoint.pooling import MODES, HeadModule, PoolingConfig
from tokenmill.checkpoint.safetensors import read_safetensors

_MODULES, _TRANSFORMER, _MODEL = FILES = (
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
MODULE_FILE = re.compile(r"\d+_\w+/(config\.json|model\.safetensors)")
_USUAL_POOLING = "1_Pooling"  # exports often keep this folder alone
_ORDER = re.compile(r"Transformer(( Pooling( Dense| LayerNorm)*( Normalize)?)?| LogitScore)")
_MODE_FLAGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
_MAX_LENGTH = 2**24  # a tokenizer that has no limit gives a far larger one


class _Module(NamedTuple):
    kind: str
    folder: Path

    def read_config(self) -> Config:
        return Config.read(self.folder / "config.json")


def pooling_paths(folder: Path) -> list[Path]:
    """Returns the files that `read_pooling` may read, whether or not they are there."""
    return [*(folder / name for name in FILES), *folder.glob("[0-9]*_*/config.json")]


def has_pooling_files(folder: Path) -> bool:
    return (folder / _MODULES).exists() or (folder / _USUAL_POOLING / "config.json").exists()


def read_pooling(folder: Path, config: Config, tokenizer_config: Config) -> PoolingConfig:
    transformer, model = (Config.read(folder / name, required=False) for name in (_TRANSFORMER, _MODEL))
    modules = list(_read_modules(folder))
    by_kind = {module.kind: module for module in modules}
    values: dict[str, Any] = {}
    if pooling := by_kind.get("Pooling"):
        values |= _read_pooling_module(pooling.read_config())
        values["normalizes"] = "Normalize" in by_kind or "Transformer" not in by_kind
    if judge := by_kind.get("LogitScore"):
        values |= {"task": "score", "label_tokens": _read_label_tokens(judge.read_config())}
    if model.choice("model_type", ("SentenceTransformer", "CrossEncoder"), "SentenceTransformer") == "CrossEncoder":
        values["task"] = "score"
    head = [module for module in modules if module.kind in ("Dense", "LayerNorm")]
    prompts = _read_prompts(model)
    return PoolingConfig(
        **values,
        modules=tuple(
            HeadModule(module.kind, module.read_config(), read_safetensors(module.folder)) for module in head
        ),
        applies_sigmoid=_applies_sigmoid(model, config),
        max_length=_read_max_length(transformer, tokenizer_config),
        lowercases=transformer.flag("do_lower_case", False),
        prompts=prompts,
        default_prompt=prompts[model.choice("default_prompt_name", prompts)] if "default_prompt_name" in model else "",
        uses_template="message" in transformer.section("modality_config"),
        template_variables=transformer.section("processing_kwargs").section("chat_template").values,
    )


def class_name(path: object) -> str:
    """Returns the last part of a Python class's path, since the packages before it differ between versions."""
    return str(path).rpartition(".")[2]


def _read_modules(folder: Path) -> Iterator[_Module]:
    path = folder / _MODULES
    if not path.exists():
        if has_pooling_files(folder):
            yield _Module("Pooling", folder / _USUAL_POOLING)
        return
    listing, kinds = Config(str(path), {}), []
    for entry in read_json_list(path):
        if not (isinstance(entry, dict) and isinstance(entry.get("type"), str) and isinstance(entry.get("path"), str)):
            listing.fail(f"each module must have a type and a path, unlike {reprlib.repr(entry)}; mend it")
        kind, place = class_name(entry["type"]), Path(entry["path"])
        if place.is_absolute() or ".." in place.parts or not entry["path"].isprintable():
            listing.fail(f"the path {reprlib.repr(entry['path'])} is not within the model's folder; mend it")
        if not entry["type"].startswith("sentence_transformers."):
            listing.fail(f"the module {reprlib.repr(entry['type'])} is the model's own code, which is never run")
        if kind != "Dropout":
            kinds.append(kind)
            yield _Module(kind, folder / place)
    if not _ORDER.fullmatch(" ".join(kinds)):
        listing.fail(
            f"the modules {reprlib.repr(kinds)} are not supported; they must be a Transformer and then either a "
            "LogitScore, or a Pooling with any Dense, LayerNorm and Normalize"
        )


def _read_pooling_module(config: Config) -> dict[str, Any]:
    if isinstance(listed := config.get("pooling_mode"), list):
        modes = config.choices("pooling_mode", MODES, max(len(listed), 1))
    elif listed is not None:
        modes = [config.choice("pooling_mode", MODES)]
    else:
        flags = (config.flag(f"pooling_mode_{flag}", False) for flag in _MODE_FLAGS)
        modes = [mode for mode, is_set in zip(MODES, flags, strict=True) if is_set] or ["mean"]
    return {"task": "embed", "modes": tuple(modes), "includes_prompt": config.flag("include_prompt", True)}


def _read_label_tokens(config: Config) -> tuple[int, ...]:
    keys = ["true_token_id", *(["false_token_id"] if "false_token_id" in config else [])]
    return tuple(config.size(key, low=0) for key in keys)


def _read_prompts(model: Config) -> dict[str, str]:
    prompts = model.section("prompts")
    return {name: prompts.checked(validation.instance, name, "", str, "text") for name in prompts.values}


def _read_max_length(transformer: Config, tokenizer_config: Config) -> int | None:
    if "max_seq_length" in transformer:
        return transformer.size("max_seq_length")
    length = validation.plain_number(tokenizer_config.get("model_max_length"))
    return length if isinstance(length, int) and 0 < length <= _MAX_LENGTH else None


def _applies_sigmoid(model: Config, config: Config) -> bool:
    """Reads a cross-encoder's activation, from the newest of the three places where it has been saved."""
    places = ((model, "activation_fn"), (config.section("sentence_transformers"), "activation_fn"))
    for source, key in (*places, (config, "sbert_ce_default_activation_function")):
        if key in source:
            if (name := class_name(source.get(key))) not in ("Sigmoid", "Identity"):
                source.fail(f"{key} must be torch's Sigmoid or Identity, not {reprlib.repr(source.get(key))}")
            return name == "Sigmoid"
    return True
