"""Reads a graph's `plugin_config`. It holds OpenVINO's properties, some of which apply to our own engine too."""

import logging
from typing import Any

from tokenmill import validation
from tokenmill.backends.opening import usable_gpus
from tokenmill.errors import InvalidInputError
from tokenmill.resources import count_sockets

logger = logging.getLogger(__name__)

_OPTION_OF_KEY = {"KV_CACHE_PRECISION": "kv_cache_dtype", "INFERENCE_NUM_THREADS": "threads"}
_POLICY = "MODEL_DISTRIBUTION_POLICY"
_SIZE_OF_POLICY = {"TENSOR_PARALLEL": "tensor_parallel_size", "PIPELINE_PARALLEL": "pipeline_parallel_size"}
_TUNING_KEYS = (
    *("CACHE_DIR", "CACHE_MODE", "ENABLE_MMAP", "PERFORMANCE_HINT", "NUM_STREAMS", "EXECUTION_MODE_HINT"),
    *("ENABLE_CPU_PINNING", "ENABLE_HYPER_THREADING", "SCHEDULING_CORE_TYPE"),
    *("INFERENCE_PRECISION_HINT", "DYNAMIC_QUANTIZATION_GROUP_SIZE", "KV_CACHE_GROUP_SIZE", "ATTENTION_BACKEND"),
    *("DEVICE_PROPERTIES", "GENERATE_HINT", "PREFILL_HINT", "MIN_RESPONSE_LEN", "NPUW_"),
)


def parse_plugin_config(text: str) -> dict[str, Any]:
    return validation.json_object("plugin_config", text) or {}


def take_prompt_limit(config: dict[str, Any]) -> int | None:
    limit = config.pop("MAX_PROMPT_LEN", None)
    match config:
        case {"DEVICE_PROPERTIES": {"NPU": {"MAX_PROMPT_LEN": nested}}} if limit is None:
            limit = nested
    return None if limit is None else validation.integer("plugin_config's MAX_PROMPT_LEN", _typed(limit), 1)


def take_prompt_lookup(config: dict[str, Any]) -> bool:
    return validation.boolean("plugin_config's prompt_lookup", _typed(config.pop("prompt_lookup", False)))


def take_distribution(config: dict[str, Any], device: str) -> dict[str, int]:
    """Pops the distribution policy, and returns the parallel size that gives each GPU, or each socket, a rank."""
    policy = str(config.pop(_POLICY, None) or "").strip().upper()
    if not policy:
        return {}
    validation.one_of("model_distribution_policy", policy, _SIZE_OF_POLICY)
    gpus = usable_gpus(device)
    if (count := gpus or count_sockets()) == 1:
        logger.warning("%s: there is only one %s, so the model runs unsplit", policy, "GPU" if gpus else "socket")
    return {_SIZE_OF_POLICY[policy]: count}


def for_native_engine(config: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Returns the options that the config sets for our own engine, and its keys that only tune OpenVINO."""
    for key in config:
        if key not in _OPTION_OF_KEY and not key.startswith(_TUNING_KEYS):
            cause = f"has {key[:80]!r}, which only an OpenVINO IR model takes"
            raise InvalidInputError("plugin_config", cause, "remove it")
    options = {option: _typed(config[key]) or None for key, option in _OPTION_OF_KEY.items() if key in config}
    return options, [key for key in config if key not in _OPTION_OF_KEY]


def _typed(value: object) -> object:
    """Converts text to the integer or boolean that it spells, since OpenVINO takes any property as text too."""
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    return int(text) if text.isdecimal() and len(text) < 20 else {"true": True, "false": False}.get(text, text)
