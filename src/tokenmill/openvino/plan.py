"""Turns options into OpenVINO's settings, and refuses those that it cannot follow."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenmill import validation
from tokenmill.arithmetic import ceil_div
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.openvino import attends_both_ways, has_vision
from tokenmill.engine.protocol import Limits
from tokenmill.errors import InvalidInputError
from tokenmill.openvino.messages import CompileConfig
from tokenmill.options import DEFAULT_NUM_SEQS, Options, SpeculativeConfig
from tokenmill.resources import format_bytes, usable_cores

logger = logging.getLogger(__name__)

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "seq_len", "seq_length", "n_ctx", "sliding_window")
_SCHEDULER_OPTIONS = ("max_num_seqs", "max_num_batched_tokens", "kv_cache_memory_bytes", "kv_cache_tokens")
_STATEFUL = ("LM", "VLM")
_STEP_TOKENS = 256
_NPU_PREFIX_CACHING = "NPUW_LLM_ENABLE_PREFIX_CACHING"
_GIB = 2**30
_NPU_PROMPT_TOKENS, _NPU_ANSWER_TOKENS = 1024, 128  # its plugin's defaults
_PLAIN_LOOKUP = SpeculativeConfig("ngram", 5, 1, 3)  # for prompt_lookup in plugin_config


@dataclass(frozen=True)
class Plan:
    """Holds all that was decided about how OpenVINO will run a model."""

    model: CompileConfig
    draft: CompileConfig | None
    speculation: SpeculativeConfig | None
    limits: Limits
    max_num_seqs: int
    npu_prompt_tokens: int | None  # its shapes are fixed when it compiles

    @property
    def caches_prefixes(self) -> bool:
        scheduler, properties = self.model.scheduler or {}, self.model.properties
        return bool(scheduler.get("enable_prefix_caching") or properties.get(_NPU_PREFIX_CACHING))


def make_plan(folder: Path, config: Config, draft_folder: Path | None, options: Options) -> Plan:
    _refuse_what_is_lacking(options)
    if is_vlm := has_vision(folder):
        _refuse_what_vision_lacks(options)
        config = _text_config(config)
    speculation = options.speculation
    if (options.plugin_config or {}).get("prompt_lookup") is True:
        if draft_folder:
            raise InvalidInputError("plugin_config", "has prompt_lookup, which excludes a draft model", "give one")
        speculation = speculation or _PLAIN_LOOKUP
    is_batching = _is_batching(options, speculation)
    if is_vlm and is_batching and options.enable_chunked_prefill and attends_both_ways(folder):
        logger.info("chunked prefill is off, since OpenVINO would cut through images that must be seen whole")
        options = replace(options, enable_chunked_prefill=False)
    if is_batching and options.enable_prefix_caching and not options.enable_chunked_prefill:
        logger.info("prefix caching is off, since OpenVINO answers wrongly with it unless prefill is chunked")
    context = _context(config, options)
    properties = _properties(options)
    if speculation and speculation.method == "ngram":
        properties["prompt_lookup"] = True

    npu_prompt_tokens = None
    if _is_on(options, "NPU"):
        npu_prompt_tokens, context = _fix_npu_shapes(properties, options, context)
    elif not is_batching:
        properties.setdefault("ATTENTION_BACKEND", "SDPA")  # or genai would batch after all
    if not is_batching and (unused := [name for name in _SCHEDULER_OPTIONS if getattr(options, name)]):
        logger.info("the stateful pipeline has no scheduler, so these have no effect: %s", ", ".join(unused))
    if is_batching:
        context = _fit_context(context, options)

    scheduler = _scheduler(options, context) if is_batching else None
    max_prompt_tokens = context
    if scheduler and not options.enable_chunked_prefill:
        max_prompt_tokens = min(context, scheduler["max_num_batched_tokens"])
    draft = None
    if draft_folder:
        draft_options = replace(options, draft_options=None, **options.draft_options or {})
        if _device(draft_options) != _device(options):
            draft_options = replace(draft_options, plugin_config=None)  # it is for the model's device
        draft_scheduler = _scheduler(draft_options, context) if is_batching else None
        draft = CompileConfig(str(draft_folder), _device(draft_options), _properties(draft_options), draft_scheduler)
        if draft_scheduler and not draft_options.enable_chunked_prefill:
            max_prompt_tokens = min(max_prompt_tokens, draft_scheduler["max_num_batched_tokens"])
    return Plan(
        model=CompileConfig(str(folder), _device(options), properties, scheduler, is_vlm),
        draft=draft,
        speculation=speculation,
        limits=Limits(config.size("vocab_size"), context, max_prompt_tokens),
        max_num_seqs=scheduler["max_num_seqs"] if scheduler and options.pipeline_type not in _STATEFUL else 1,
        npu_prompt_tokens=npu_prompt_tokens,
    )


def plan_pooling(folder: Path, config: Config, options: Options) -> tuple[CompileConfig, int]:
    """Returns how to compile a model that embeds or scores, and how many positions it has."""
    options = replace(options, speculative_config=None, draft_source_model=None, draft_options=None)
    _refuse_what_is_lacking(options)
    positions = _context(config, replace(options, max_model_len=None) if _CONTEXT_KEYS[0] in config else options)
    return CompileConfig(str(folder), _device(options), _properties(options), None), positions


def _device(options: Options) -> str:
    return options.target_device or "CPU"


def _is_on(options: Options, kind: str) -> bool:
    return _device(options).partition(".")[0] == kind


def _refuse_what_is_lacking(options: Options) -> None:
    if options.device == "cuda":
        raise InvalidInputError("device", "is cuda, which cannot run OpenVINO IR", "leave it out, or use safetensors")
    if options.device == "cpu" and not _is_on(options, "CPU"):
        raise InvalidInputError("device", f"is cpu, and `target_device` is {_device(options)}", "give one")
    if options.weight_format != "stored":
        raise InvalidInputError("weight_format", "is fixed when IR is exported", "give it to optimum-cli instead")
    if options.gpu_memory_utilization is not None:
        raise InvalidInputError(
            "gpu_memory_utilization", "is not supported with OpenVINO IR", "use `kv_cache_memory_bytes`"
        )
    speculation = options.speculation
    if speculation and speculation.method == "mtp":
        raise InvalidInputError("speculative_config", "has mtp, which OpenVINO IR lacks", "use ngram or draft_model")
    if speculation and speculation.weight_format not in (None, "stored"):
        raise InvalidInputError("speculative_config", "has weight_format, which is fixed in IR", "leave it out")
    if options.draft_options and not (speculation and speculation.method == "draft_model"):
        raise InvalidInputError("draft_options", "needs a draft model", "give `draft_source_model`, or leave it out")


def _refuse_what_vision_lacks(options: Options) -> None:
    asked = {
        "lora_modules": options.adapters,
        "draft_source_model": options.draft_source_model,
        "speculative_config": options.speculation,
        "mm_processor_kwargs": options.mm_processor_kwargs,
    }
    for name in filter(asked.get, asked):
        raise InvalidInputError(name, "is not supported with a vision model's IR", "leave it out, or use safetensors")
    if (options.plugin_config or {}).get("prompt_lookup"):
        raise InvalidInputError("plugin_config", "has prompt_lookup, which a vision model's IR lacks", "leave it out")


def _text_config(config: Config) -> Config:
    """Returns a vision model's text config, which families keep under either of two names, or at the top."""
    return next((config.section(key) for key in ("text_config", "llm_config") if key in config), config)


def _is_batching(options: Options, speculation: SpeculativeConfig | None) -> bool:
    """Returns whether to use continuous batching.

    Only the stateful pipeline switches adapters, and except on an NPU only the batching one speculates.
    """
    if options.adapters and speculation:
        raise InvalidInputError("lora_modules", "cannot be used with speculation on OpenVINO IR", "leave one out")
    if _is_on(options, "NPU"):
        if (kind := options.pipeline_type).endswith("_CB"):
            raise InvalidInputError(
                "pipeline_type", f"is {kind}, and an NPU does not batch", f"use {kind[:-3]} or AUTO"
            )
        if speculation and speculation.method == "ngram":
            raise InvalidInputError("speculative_config", "has ngram, which an NPU lacks", "use draft_model")
        return False
    if not options.adapters:
        return options.pipeline_type not in _STATEFUL or speculation is not None
    if options.pipeline_type == "LM_CB":
        raise InvalidInputError("lora_modules", "cannot be switched in OpenVINO's LM_CB", "use `pipeline_type` LM")
    return False


def _context(config: Config, options: Options) -> int:
    key = next((key for key in _CONTEXT_KEYS if key in config), None)
    if key is None and not options.max_model_len:
        config.fail(f"{_CONTEXT_KEYS[0]} is missing; add it, or give `max_model_len`")
    longest = config.size(key) if key else options.max_model_len or 0
    if (context := options.max_model_len or longest) > longest:
        raise InvalidInputError("max_model_len", f"is {context}, but this model's limit is {longest}")
    return context


def _properties(options: Options) -> dict[str, Any]:
    properties = dict(options.plugin_config or {})
    if options.kv_cache_dtype != "auto":
        if _is_on(options, "NPU"):
            raise InvalidInputError("kv_cache_dtype", "cannot be chosen on an NPU", "leave it out")
        if options.kv_cache_dtype == "i16":
            raise InvalidInputError("kv_cache_dtype", "is i16, which OpenVINO does not have", "leave it out")
        _set_once(properties, "KV_CACHE_PRECISION", "kv_cache_dtype", options.kv_cache_dtype)
    if _is_on(options, "CPU"):
        if options.threads:
            _set_once(properties, "INFERENCE_NUM_THREADS", "threads", options.threads)
        properties.setdefault("INFERENCE_NUM_THREADS", usable_cores())  # OpenVINO does not see a cgroup's quota
    elif options.threads:
        logger.info("threads has no effect on %s", _device(options))
    return properties


def _set_once(properties: dict[str, Any], key: str, option: str, value: object) -> None:
    if str(properties.setdefault(key, value)) != str(value):
        raise InvalidInputError(option, f"is {value}, and {key} in `plugin_config` is {properties[key]}", "give one")


def _fix_npu_shapes(properties: dict[str, Any], options: Options, context: int) -> tuple[int, int]:
    """Fixes an NPU's compiled shapes, and returns the longest prompt and the context that they leave."""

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


def without_prefix_cache(placement: CompileConfig) -> CompileConfig:
    scheduler = placement.scheduler and {**placement.scheduler, "enable_prefix_caching": False}
    properties = {key: value for key, value in placement.properties.items() if key != _NPU_PREFIX_CACHING}
    return replace(placement, scheduler=scheduler, properties=properties)


def _block_tokens(options: Options) -> int:
    return 16 if "GPU" in _device(options) else 32


def _fit_context(context: int, options: Options) -> int:
    if not (held := options.kv_cache_tokens) or context <= held:
        return context
    if options.max_model_len:
        raise InvalidInputError("max_model_len", f"is {context}, and the KV cache holds {held} tokens", "lower it")
    logger.warning("the KV cache holds %d tokens, so the context is %d and not %d", held, held, context)
    return held


def _scheduler(options: Options, context: int) -> dict[str, int | bool]:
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
