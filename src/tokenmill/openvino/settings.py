"""Turns options into OpenVINO's settings: a device's properties, and the fields of genai's SchedulerConfig."""

import logging
from dataclasses import replace
from typing import Any

from tokenmill import validation
from tokenmill.arithmetic import ceil_div
from tokenmill.errors import InvalidInputError
from tokenmill.openvino.messages import CompileConfig
from tokenmill.options import DEFAULT_NUM_SEQS, Options
from tokenmill.resources import format_bytes, usable_cores

logger = logging.getLogger(__name__)

_STEP_TOKENS = 256
_GIB = 2**30
_NPU_PREFIX_CACHING = "NPUW_LLM_ENABLE_PREFIX_CACHING"
_NPU_PROMPT_TOKENS, _NPU_ANSWER_TOKENS = 1024, 128  # its plugin's defaults


def target_device(options: Options) -> str:
    return options.target_device or "CPU"


def is_on(options: Options, kind: str) -> bool:
    return target_device(options).partition(".")[0] == kind


def device_properties(options: Options) -> dict[str, Any]:
    properties = dict(options.plugin_config or {})
    if options.kv_cache_dtype != "auto":
        if is_on(options, "NPU"):
            raise InvalidInputError("kv_cache_dtype", "cannot be chosen on an NPU", "leave it out")
        if options.kv_cache_dtype == "i16":
            raise InvalidInputError("kv_cache_dtype", "is i16, which OpenVINO does not have", "leave it out")
        _set_once(properties, "KV_CACHE_PRECISION", "kv_cache_dtype", options.kv_cache_dtype)
    if is_on(options, "CPU"):
        if options.threads:
            _set_once(properties, "INFERENCE_NUM_THREADS", "threads", options.threads)
        properties.setdefault("INFERENCE_NUM_THREADS", usable_cores())  # OpenVINO does not see a cgroup's quota
    elif options.threads:
        logger.info("threads has no effect on %s", target_device(options))
    return properties


def _set_once(properties: dict[str, Any], key: str, option: str, value: object) -> None:
    if str(properties.setdefault(key, value)) != str(value):
        raise InvalidInputError(option, f"is {value}, and {key} in `plugin_config` is {properties[key]}", "give one")


def set_npu_shapes(properties: dict[str, Any], options: Options, context: int) -> tuple[int, int]:
    """Puts an NPU's compiled shapes in `properties`, and returns the longest prompt and the context that they leave."""

    def length(key: str, default: int) -> int:
        value = properties.get(key, default)
        value = int(value) if isinstance(value, str) and value.isdecimal() else value
        return validation.integer("plugin_config", value, 1)

    if options.max_prompt_len:
        _set_once(properties, "MAX_PROMPT_LEN", "max_prompt_len", options.max_prompt_len)
    prompt = length("MAX_PROMPT_LEN", _NPU_PROMPT_TOKENS)
    if options.max_model_len and context > prompt + _NPU_ANSWER_TOKENS:
        properties.setdefault("MIN_RESPONSE_LEN", context - prompt)
    room = prompt + length("MIN_RESPONSE_LEN", _NPU_ANSWER_TOKENS)
    if options.max_model_len and context > room:
        raise InvalidInputError("max_model_len", f"is {context}, and MIN_RESPONSE_LEN leaves {room}", "give one")
    if options.enable_prefix_caching and not options.adapters:  # its cache does not tell adapters apart
        properties.setdefault(_NPU_PREFIX_CACHING, True)
    return prompt, min(context, room)


def _block_tokens(options: Options) -> int:
    return 16 if "GPU" in target_device(options) else 32


def scheduler_settings(options: Options, context: int) -> dict[str, int | bool]:
    max_num_seqs = options.max_num_seqs or DEFAULT_NUM_SEQS
    default_tokens = max(_STEP_TOKENS, max_num_seqs, 0 if options.enable_chunked_prefill else context)
    step_tokens = options.max_num_batched_tokens or default_tokens
    scheduler = {
        "max_num_seqs": min(max_num_seqs, step_tokens),
        "max_num_batched_tokens": step_tokens,
        "dynamic_split_fuse": options.enable_chunked_prefill,
        "enable_prefix_caching": options.enable_prefix_caching and options.enable_chunked_prefill,
    }
    if options.kv_cache_tokens:
        scheduler["num_kv_blocks"] = ceil_div(options.kv_cache_tokens, _block_tokens(options))
    if size := options.kv_cache_memory_bytes:
        if not (gibs := round(size / _GIB)):
            raise InvalidInputError(
                "kv_cache_memory_bytes",
                f"is {format_bytes(size)}, and OpenVINO counts in whole GiB",
                "raise it, or use `kv_cache_tokens`",
            )
        if size % _GIB:
            logger.warning("OpenVINO counts in whole GiB, so the KV cache takes %d GiB", gibs)
        scheduler["cache_size"] = gibs
    return scheduler


def has_prefix_cache(model: CompileConfig) -> bool:
    return bool((model.scheduler or {}).get("enable_prefix_caching") or model.properties.get(_NPU_PREFIX_CACHING))


def without_prefix_cache(model: CompileConfig) -> CompileConfig:
    scheduler = model.scheduler and {**model.scheduler, "enable_prefix_caching": False}
    properties = {key: value for key, value in model.properties.items() if key != _NPU_PREFIX_CACHING}
    return replace(model, scheduler=scheduler, properties=properties)
