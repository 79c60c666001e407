"""Reads a LoRA adapter: a PEFT folder, a Hub id, a GGUF file or a bare safetensors file."""

import logging
import math
import re
import reprlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tokenmill import validation
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.dtypes import FLOAT_TYPES
from tokenmill.checkpoint.files import user_path
from tokenmill.checkpoint.hub.cache import CacheFolder, fetch_adapter
from tokenmill.checkpoint.hub.names import is_hub_name, parse_hub_name
from tokenmill.checkpoint.hub.selection import ADAPTER_CONFIG, ADAPTER_WEIGHTS, adapter_files
from tokenmill.checkpoint.safetensors import read_file, without_torch_wrappers
from tokenmill.checkpoint.shards import PICKLE_SUFFIXES, gguf_models
from tokenmill.checkpoint.tensors import Floats, StoredTensor
from tokenmill.errors import ModelLoadError
from tokenmill.options import AdapterSource

logger = logging.getLogger(__name__)

MAX_RANK = 1024
# What may follow a module's name, and which part of the module that tensor is.
_PARTS = {
    **{f"lora_{half}": f"lora_{half}" for half in "AB"},
    **{f"lora_embedding_{half}": f"lora_{half}" for half in "AB"},
    "lora_down": "lora_A",
    "lora_up": "lora_B",
    "alpha": "alpha",
    "lora_magnitude_vector": "lora_magnitude_vector",
    "lora_B.bias": "lora_B.bias",
    "base_layer.bias": "bias",
    "bias": "bias",
    "base_layer": "base_layer",
    "original_module": "base_layer",
}
_VECTORS = ("lora_magnitude_vector", "lora_B.bias", "bias")
_NAME = re.compile(rf"(.{{1,256}}?)\.({'|'.join(map(re.escape, _PARTS))})(?:\.default)?(?:\.weight)?")
# PEFT saves the embedding and the head whole: with modules_to_save trained, and with save_embedding_layers not.
_SAVED_WHOLE = re.compile(r"((?:.{1,256}\.)?(?:embed_tokens|wte|lm_head))(?:\.modules_to_save)?\.weight")
_KNOWN_KEYS = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights"),
    *("use_dora", "lora_bias", "modules_to_save", "ensure_weight_tying"),
    # The rest bear only on training, or say which tensors there are.
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("lora_dropout", "fan_in_fan_out", "eva_config", "qalora_group_size", "megatron_core", "runtime_config"),
    *("loftq_config", "corda_config", "astra_config", "lora_ga_config", "velora_config", "merge_weights"),
}
# These make an adapter more than a low-rank update of linear layers.
_UNSUPPORTED_KEYS = (
    *("target_parameters", "layer_replication", "trainable_token_indices"),
    *("alora_invocation_tokens", "use_qalora", "use_bdlora", "arrow_config", "kasa_config", "monteclora_config"),
    *("megatron_config", "enable_lora"),
)
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_REPEATABLE_INITS = ("pissa", "olora")
_MAX_REPEATS = 4  # in a pattern, or matching it could take for ever


class Rescale(NamedTuple):
    """Turns each of a layer's outputs into output * gain + shift. This is how DoRA and trained biases are run."""

    gain: Floats
    shift: Floats


class LowRank(NamedTuple):
    """Holds a LoRA update.

    A layer's output is first rescaled, if at all, and then gains scale * lora_b @ lora_a @ input.
    """

    lora_a: StoredTensor  # [rank, inputs]
    lora_b: StoredTensor  # [outputs, rank]
    scale: float
    rescale: Rescale | None = None


@dataclass(frozen=True)
class StoredAdapter:
    """Holds an adapter's tensors, each under the name of its module."""

    path: Path
    alpha: float
    initialization: str | None = None  # PiSSA or OLoRA
    updates: dict[str, LowRank] = field(default_factory=dict)
    magnitudes: dict[str, StoredTensor] = field(default_factory=dict)  # DoRA's
    lora_biases: dict[str, StoredTensor] = field(default_factory=dict)  # added to the update, before its scale
    biases: dict[str, StoredTensor] = field(default_factory=dict)  # in place of the model's
    replacements: dict[str, StoredTensor] = field(default_factory=dict)  # an embedding or a head, trained whole
    base_weights: dict[str, StoredTensor] = field(default_factory=dict)  # saved whole, and must be the model's

    @property
    def rescaled_modules(self) -> dict[str, StoredTensor]:
        """Returns the modules that have more than a low-rank update, each with a tensor that makes it so."""
        return self.biases | self.lora_biases | self.magnitudes | self.replacements

    def in_memory(self) -> "StoredAdapter":
        """Returns a copy that needs its file no longer."""

        def copied(tensor: StoredTensor) -> StoredTensor:
            return StoredTensor.holding(tensor.to_float32(), tensor.name)

        updates = {module: LowRank(copied(a), copied(b), scale) for module, (a, b, scale, _) in self.updates.items()}
        copies: dict[str, Any] = {"updates": updates}
        for name in ("magnitudes", "lora_biases", "biases", "replacements", "base_weights"):
            copies[name] = {module: copied(tensor) for module, tensor in getattr(self, name).items()}
        return replace(self, **copies)


def open_adapter(source: AdapterSource, model: Config, download_dir: CacheFolder = None) -> StoredAdapter:
    try:
        path = locate_adapter(source, download_dir)
        is_peft = path.name == ADAPTER_WEIGHTS and path.with_name(ADAPTER_CONFIG).exists()
    except (OSError, ValueError) as error:
        raise ModelLoadError(f"the adapter {source.path} cannot be read ({error}); check the path") from None
    config = Config.read(path.with_name(ADAPTER_CONFIG)) if is_peft else Config(str(path), {})
    scale_of = _peft_scales(config) if is_peft else None
    adapter, trained_whole = StoredAdapter(path, source.alpha, _initialization(config)), _trained_whole(config)
    from tokenmill.checkpoint.gguf.adapter import read_gguf_adapter  # a start without adapters need not load this

    modules, lora_alpha = read_gguf_adapter(path, model) if path.suffix.lower() == ".gguf" else (_by_module(path), 0.0)
    for module, parts in modules.items():
        whole = adapter.replacements if module.endswith(trained_whole) else adapter.base_weights
        for part, tensors in (("base_layer", adapter.base_weights), ("weight", whole), ("bias", adapter.biases)):
            if part in parts:
                tensors[module] = parts.pop(part)
        if not parts:
            continue
        if module in adapter.replacements:
            config.fail(f"modules_to_save has {module}, which has a low-rank update too; merge the adapter")
        lora_a, lora_b = _pair(path, module, parts)
        if scale_of:
            scale = scale_of(module, lora_a)
            _check_vectors(path, config, module, parts)
        elif "alpha" in parts:
            scale = float(parts["alpha"].to_float32().item()) / lora_a.shape[0]
        else:
            scale = lora_alpha / lora_a.shape[0] if lora_alpha else 1.0
        adapter.updates[module] = LowRank(lora_a, lora_b, scale)
        for part, tensors in (("lora_magnitude_vector", adapter.magnitudes), ("lora_B.bias", adapter.lora_biases)):
            if part in parts:
                tensors[module] = parts[part]
    if not adapter.updates:
        raise ModelLoadError(f"{path} has no lora_A and lora_B tensors; give a LoRA adapter")
    return adapter


def locate_adapter(source: AdapterSource, download_dir: CacheFolder) -> Path:
    path = user_path(source.path)
    if path.is_dir():
        names = [file.relative_to(path).as_posix() for file in (*path.glob("*"), *path.glob("*/adapter_*"))]
        if not (gguf_models(names) or any(name.endswith(ADAPTER_CONFIG) for name in names)):
            Config.read(path / ADAPTER_CONFIG)  # without it, the scale would be a guess
        return path / adapter_files(str(path), "", names)[0]
    if path.exists():
        if path.suffix.lower() in PICKLE_SUFFIXES:
            raise ModelLoadError(f"{path} holds pickled weights, which are never read; save them as safetensors")
        return path.with_name(ADAPTER_WEIGHTS) if path.name == ADAPTER_CONFIG else path
    if is_hub_name(source.path):
        looks_like_a_file = path.suffix.lower() in (".safetensors", ".gguf")
        if not looks_like_a_file or parse_hub_name("lora_modules", source.path).tag:
            return fetch_adapter(str(source.path), download_dir)
    raise ModelLoadError(
        f"the adapter {path} does not exist; give a PEFT folder, a safetensors or GGUF file, or a Hub id"
    )


def _by_module(path: Path) -> dict[str, dict[str, StoredTensor]]:
    modules: defaultdict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for tensor in read_file(path):
        name = without_torch_wrappers(tensor.name).removeprefix("base_model.model.")
        if match := _NAME.fullmatch(name):
            part = _PARTS[match[2]]
        elif match := _SAVED_WHOLE.fullmatch(name):
            part = "weight"
        else:
            raise ModelLoadError(
                f"{path}: the tensor {tensor.name} is not supported, since an adapter can replace only the "
                "embedding, the head and biases; merge this adapter into the model"
            )
        dimensions = 1 if part in _VECTORS else 2
        has_dimensions = len(tensor.shape) == dimensions and all(tensor.shape)
        is_valid = math.prod(tensor.shape) == 1 if part == "alpha" else has_dimensions
        if not (is_valid and tensor.dtype in FLOAT_TYPES and np.isfinite(tensor.to_float32()).all()):
            raise ModelLoadError(f"{path}: {tensor.name} is misshapen, or not all finite floats; save it again")
        modules[match[1]][part] = tensor
    return modules


def _pair(path: Path, module: str, parts: Mapping[str, StoredTensor]) -> tuple[StoredTensor, StoredTensor]:
    for name in ("lora_A", "lora_B"):
        if name not in parts:
            raise ModelLoadError(f"{path} lacks the tensor {module}.{name}.weight; save the adapter again")
    lora_a, lora_b = parts["lora_A"], parts["lora_B"]
    if not lora_a.shape[0] == lora_b.shape[1] <= MAX_RANK:
        raise ModelLoadError(
            f"{path}: {lora_a.name} has rank {lora_a.shape[0]} and its lora_B has {lora_b.shape[1]}; "
            f"they must be equal, and at most {MAX_RANK}"
        )
    return lora_a, lora_b


def _initialization(config: Config) -> str | None:
    """Returns the initialization if it changed the model's weights, as PEFT does again at each load."""
    value = config.get("init_lora_weights", True)
    method = value.lower() if isinstance(value, str) else value
    if method in _INITS_THAT_KEEP_THE_BASE:
        return None
    if method not in _REPEATABLE_INITS:
        config.fail(
            f"init_lora_weights is {reprlib.repr(value)}, whose change to the model's weights cannot be repeated here; "
            "merge this adapter into the model"
        )
    return str(method)


def _check_vectors(path: Path, config: Config, module: str, parts: Mapping[str, StoredTensor]) -> None:
    for key, part in (("use_dora", "lora_magnitude_vector"), ("lora_bias", "lora_B.bias")):
        if config.flag(key, False) and part not in parts:
            config.fail(f"{key} is set, but {path.name} lacks the tensor {module}.{part}; save the adapter again")
        if part in parts and not config.flag(key, False):
            config.fail(f"{key} is not set, but {path.name} has the tensor {parts[part].name}; mend it")


def _trained_whole(config: Config) -> tuple[str, ...]:
    """Returns the name suffixes of the modules that were trained in full, without LoRA."""
    endings = config.names("modules_to_save")
    has_embedding = any(name.endswith(("embed_tokens", "wte")) for name in endings)
    is_tied = config.flag("ensure_weight_tying", False) and has_embedding
    return (*endings, "lm_head") if is_tied else tuple(endings)


def _peft_scales(config: Config) -> Callable[[str, StoredTensor], float]:
    config.choice("peft_type", ("LORA",), "LORA")
    config.refuse_if_set(_UNSUPPORTED_KEYS, "merge this adapter into the model")
    if unknown := ", ".join(key for key, value in config.values.items() if value and key not in _KNOWN_KEYS):
        logger.warning("%s: these keys are not known, and are ignored as in PEFT: %s", config.source, unknown)
    rank_of, alpha_of = _by_pattern(config, "r", "rank_pattern"), _by_pattern(config, "lora_alpha", "alpha_pattern")
    power = 0.5 if config.flag("use_rslora", False) else 1

    def scale_of(module: str, lora_a: StoredTensor) -> float:
        if (rank := rank_of(module)) != lora_a.shape[0]:
            config.fail(f"it gives rank {rank:g} to {lora_a.name}, which has {lora_a.shape[0]}; mend it")
        return alpha_of(module) / math.pow(rank, power)

    return scale_of


def _by_pattern(config: Config, key: str, patterns_key: str) -> Callable[[str], float]:
    """Returns a function that gives a module's rank or alpha.

    The first pattern that matches its name overrides the common value.
    """

    def compiled(pattern: str) -> re.Pattern[str]:
        if re.search(r"\)[*+{]", pattern) or len(re.findall(r"[*+?{]", pattern)) > _MAX_REPEATS:
            config.fail(f"{patterns_key} has {pattern[:80]!r}, which repeats too much; name the modules plainly")
        try:
            return re.compile(rf"(?:^|\.)(?:{pattern})$")
        except (re.error, RecursionError, OverflowError) as error:
            config.fail(f"{patterns_key} has {pattern[:80]!r}, which is no regular expression ({error})")

    with config.blamed():
        common = validation.number(key, config.get(key, 8), 0, 1e9)
        overrides = config.section(patterns_key).values.items()
        patterns = [(compiled(pattern), validation.number(patterns_key, value, 0, 1e9)) for pattern, value in overrides]
    return lambda module: next((value for pattern, value in patterns if pattern.search(module)), common)
