"""Reads a LoRA adapter: a PEFT folder, a Hub id, a GGUF file or a bare safetensors file."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tokenmill import validation
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.dtypes import FLOAT_TYPES
from tokenmill.checkpoint.files import user_path
from tokenmill.checkpoint.gguf.adapter import read_gguf_adapter
from tokenmill.checkpoint.hub.cache import CacheFolder, fetch_adapter
from tokenmill.checkpoint.hub.names import is_hub_name
from tokenmill.checkpoint.hub.selection import ADAPTER_CONFIG, ADAPTER_WEIGHTS, adapter_files
from tokenmill.checkpoint.safetensors import read_file, without_torch_wrappers
from tokenmill.checkpoint.shards import PICKLE_SUFFIXES, gguf_models
from tokenmill.checkpoint.tensors import StoredTensor
from tokenmill.errors import ModelLoadError
from tokenmill.options import AdapterSource

logger = logging.getLogger(__name__)

MAX_RANK = 1024
_NAME = re.compile(
    r"(?:base_model\.model\.)?(.{1,256}?)\.(lora_(?:A|B|down|up)|alpha|base_layer)(?:\.default)?(\.weight)?"
)
# With save_embedding_layers, PEFT saves the embedding and the head whole, though it does not train them.
_SAVED_EMBEDDING = re.compile(r"(?:base_model\.model\.)?((?:.{1,256}\.)?(?:embed_tokens|wte|lm_head))\.weight")
_OTHER_SPELLINGS = {"lora_down": "lora_A", "lora_up": "lora_B"}
_READ_KEYS = {"peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights"}
# These bear only on training, or say which tensors there are.
_HARMLESS_KEYS = {
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying", "bias"),
    *("lora_dropout", "fan_in_fan_out", "eva_config", "qalora_group_size", "megatron_core", "runtime_config"),
    *("loftq_config", "corda_config", "astra_config", "lora_ga_config", "velora_config", "merge_weights"),
}
# These make an adapter more than a low-rank update of linear layers.
_UNSUPPORTED_KEYS = (
    *("use_dora", "modules_to_save", "lora_bias", "target_parameters", "layer_replication", "trainable_token_indices"),
    *("alora_invocation_tokens", "use_qalora", "use_bdlora", "arrow_config", "kasa_config", "monteclora_config"),
    *("megatron_config", "enable_lora"),
)
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_MOST_REPEATS = 4  # in a pattern, or matching it could take for ever


class LowRank(NamedTuple):
    """A layer's output gains scale * expansion @ reduction @ input."""

    reduction: StoredTensor  # [rank, inputs]
    expansion: StoredTensor  # [outputs, rank]
    scale: float


@dataclass(frozen=True)
class StoredAdapter:
    path: Path
    updates: dict[str, LowRank]  # by module
    base_weights: dict[str, StoredTensor]  # those that PEFT saves whole, which must be the model's

    def in_memory(self) -> "StoredAdapter":
        """One that needs its file no longer."""

        def held(tensor: StoredTensor) -> StoredTensor:
            return StoredTensor.holding(tensor.to_float32(), tensor.name)

        updates = {module: LowRank(held(a), held(b), scale) for module, (a, b, scale) in self.updates.items()}
        return StoredAdapter(self.path, updates, {module: held(own) for module, own in self.base_weights.items()})


def open_adapter(source: AdapterSource, model: Config, download_dir: CacheFolder = None) -> StoredAdapter:
    try:
        path = _locate(source, download_dir)
        is_peft = path.name == ADAPTER_WEIGHTS and path.with_name(ADAPTER_CONFIG).exists()
    except (OSError, ValueError) as error:
        raise ModelLoadError(f"the adapter {source.path} cannot be read ({error}); check the path") from None
    scale_of = _peft_scales(Config.read(path.with_name(ADAPTER_CONFIG))) if is_peft else None
    modules, lora_alpha = read_gguf_adapter(path, model) if path.suffix.lower() == ".gguf" else (_by_module(path), 0.0)
    updates, base_weights = {}, {}
    for module, parts in modules.items():
        if "base_layer" in parts:
            base_weights[module] = parts.pop("base_layer")
        if not parts:
            continue
        reduction, expansion = _pair(path, module, parts)
        if scale_of:
            scale = scale_of(module, reduction)
        elif "alpha" in parts:
            scale = float(parts["alpha"].to_float32().item()) / reduction.shape[0]
        else:
            scale = lora_alpha / reduction.shape[0] if lora_alpha else 1.0
        updates[module] = LowRank(reduction, expansion, scale * source.alpha)
    if not updates:
        raise ModelLoadError(f"{path} has no lora_A and lora_B tensors; give a LoRA adapter")
    return StoredAdapter(path, updates, base_weights)


def _locate(source: AdapterSource, download_dir: CacheFolder) -> Path:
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
    if is_hub_name(source.path) and (path.suffix.lower() not in (".safetensors", ".gguf") or ":" in str(path)):
        return fetch_adapter(str(source.path), download_dir)
    raise ModelLoadError(
        f"the adapter {path} does not exist; give a PEFT folder, a safetensors or GGUF file, or a Hub id"
    )


def _by_module(path: Path) -> dict[str, dict[str, StoredTensor]]:
    modules: defaultdict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for tensor in read_file(path):
        name = without_torch_wrappers(tensor.name)
        if match := _NAME.fullmatch(name):
            part = _OTHER_SPELLINGS.get(match[2], match[2])
        elif match := _SAVED_EMBEDDING.fullmatch(name):
            part = "base_layer"
        else:
            raise ModelLoadError(
                f"{path}: the tensor {tensor.name} is not supported, since it is no low-rank update of a linear "
                "layer; merge this adapter into the model"
            )
        is_sound = math.prod(tensor.shape) == 1 if part == "alpha" else len(tensor.shape) == 2 and all(tensor.shape)
        if not (is_sound and tensor.dtype in FLOAT_TYPES and np.isfinite(tensor.to_float32()).all()):
            raise ModelLoadError(f"{path}: {tensor.name} is misshapen, or not all finite floats; save it again")
        modules[match[1]][part] = tensor
    return modules


def _pair(path: Path, module: str, parts: Mapping[str, StoredTensor]) -> tuple[StoredTensor, StoredTensor]:
    for name in ("lora_A", "lora_B"):
        if name not in parts:
            raise ModelLoadError(f"{path} lacks the tensor {module}.{name}.weight; save the adapter again")
    reduction, expansion = parts["lora_A"], parts["lora_B"]
    if not reduction.shape[0] == expansion.shape[1] <= MAX_RANK:
        raise ModelLoadError(
            f"{path}: {reduction.name} has rank {reduction.shape[0]} and its lora_B has {expansion.shape[1]}; "
            f"they must be equal, and at most {MAX_RANK}"
        )
    return reduction, expansion


def _peft_scales(config: Config) -> Callable[[str, StoredTensor], float]:
    config.choice("peft_type", ("LORA",), "LORA")
    refused = [key for key in _UNSUPPORTED_KEYS if config.get(key)]
    start = config.get("init_lora_weights", True)
    if (start.lower() if isinstance(start, str) else start) not in _STARTS_THAT_KEEP_THE_BASE:
        refused.append("init_lora_weights")
    if refused:
        config.fail(f"{refused[0]} is not supported as it is set; merge this adapter into the model")
    if unknown := [key for key, value in config.values.items() if value and key not in _READ_KEYS | _HARMLESS_KEYS]:
        logger.warning(
            "%s: these keys are not known, and are ignored as in PEFT: %s", config.source, ", ".join(unknown)
        )
    rank_of, alpha_of = _by_pattern(config, "r", "rank_pattern"), _by_pattern(config, "lora_alpha", "alpha_pattern")
    power = 0.5 if config.flag("use_rslora", False) else 1

    def scale_of(module: str, reduction: StoredTensor) -> float:
        if (rank := rank_of(module)) != reduction.shape[0]:
            config.fail(f"it gives rank {rank:g} to {reduction.name}, which has {reduction.shape[0]}; mend it")
        return alpha_of(module) / math.pow(rank, power)

    return scale_of


def _by_pattern(config: Config, key: str, patterns_key: str) -> Callable[[str], float]:
    """The first pattern that matches the end of a module's name overrides the common value."""

    def compiled(pattern: str) -> re.Pattern[str]:
        if re.search(r"\)[*+{]", pattern) or len(re.findall(r"[*+?{]", pattern)) > _MOST_REPEATS:
            config.fail(f"{patterns_key} has {pattern[:80]!r}, which repeats too much; name the modules plainly")
        try:
            return re.compile(rf"(?:^|\.)(?:{pattern})$")
        except (re.error, RecursionError, OverflowError) as error:
            config.fail(f"{patterns_key} has {pattern[:80]!r}, which is no regular expression ({error})")

    with config.blamed():
        common = validation.number(key, config.get(key, 8), 0, 1e9)
        given = config.section(patterns_key).values.items()
        patterns = [(compiled(pattern), validation.number(patterns_key, value, 0, 1e9)) for pattern, value in given]
    return lambda module: next((value for pattern, value in patterns if pattern.search(module)), common)
