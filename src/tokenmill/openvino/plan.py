"""Decides how OpenVINO will run a model: on which pipeline, with what context and what speculation."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.openvino import has_bidirectional_images, has_vision
from tokenmill.engine.protocol import Limits
from tokenmill.errors import InvalidInputError
from tokenmill.openvino.messages import CompileConfig
from tokenmill.openvino.settings import (
    device_properties,
    has_prefix_cache,
    is_on,
    scheduler_settings,
    set_npu_shapes,
    target_device,
)
from tokenmill.openvino.unsupported import refuse_unsupported, refuse_unsupported_with_vision
from tokenmill.options import Options, SpeculativeConfig

logger = logging.getLogger(__name__)

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "seq_len", "seq_length", "n_ctx", "sliding_window")
_SCHEDULER_OPTIONS = ("max_num_seqs", "max_num_batched_tokens", "kv_cache_memory_bytes", "kv_cache_tokens")
_STATEFUL = ("LM", "VLM")
_PLAIN_LOOKUP = SpeculativeConfig("ngram", 5, 1, 3)  # for prompt_lookup in plugin_config


@dataclass(frozen=True)
class Plan:
    """Holds all that was decided about how OpenVINO will run a model."""

    model: CompileConfig
    draft: CompileConfig | None
    speculation: SpeculativeConfig | None
    limits: Limits
    max_num_seqs: int
    npu_prompt_tokens: int | None  # the longest prompt on an NPU, whose shapes are fixed when it compiles

    @property
    def caches_prefixes(self) -> bool:
        return has_prefix_cache(self.model)


def make_plan(folder: Path, config: Config, draft_folder: Path | None, options: Options) -> Plan:
    refuse_unsupported(options)
    if is_vlm := has_vision(folder):
        refuse_unsupported_with_vision(options)
        config = _text_config(config)
    speculation = options.speculation
    if (options.plugin_config or {}).get("prompt_lookup") is True:
        if draft_folder:
            raise InvalidInputError("plugin_config", "has prompt_lookup, which excludes a draft model", "give one")
        speculation = speculation or _PLAIN_LOOKUP
    is_batching = _is_batching(options, speculation)
    if is_vlm and is_batching and options.enable_chunked_prefill and has_bidirectional_images(folder):
        logger.info("chunked prefill is off, since OpenVINO would cut through images that must be seen whole")
        options = replace(options, enable_chunked_prefill=False)
    if is_batching and options.enable_prefix_caching and not options.enable_chunked_prefill:
        logger.info("prefix caching is off, since OpenVINO answers wrongly with it unless prefill is chunked")
    context = _context(config, options)
    properties = device_properties(options)
    if speculation and speculation.method == "ngram":
        properties["prompt_lookup"] = True

    npu_prompt_tokens = None
    if is_on(options, "NPU"):
        npu_prompt_tokens, context = set_npu_shapes(properties, options, context)
    elif not is_batching:
        properties.setdefault("ATTENTION_BACKEND", "SDPA")  # or genai would batch after all
    if not is_batching and (unused := [name for name in _SCHEDULER_OPTIONS if getattr(options, name)]):
        logger.info("the stateful pipeline has no scheduler, so these have no effect: %s", ", ".join(unused))
    if is_batching:
        context = _fit_context(context, options)

    scheduler = scheduler_settings(options, context) if is_batching else None
    max_prompt_tokens = context
    if scheduler and not options.enable_chunked_prefill:
        max_prompt_tokens = min(context, scheduler["max_num_batched_tokens"])
    draft = None
    if draft_folder:
        draft_options = replace(options, draft_options=None, **options.draft_options or {})
        if target_device(draft_options) != target_device(options):
            draft_options = replace(draft_options, plugin_config=None)  # it is for the model's device
        draft_scheduler = scheduler_settings(draft_options, context) if is_batching else None
        draft = CompileConfig(
            str(draft_folder), target_device(draft_options), device_properties(draft_options), draft_scheduler
        )
        if draft_scheduler and not draft_options.enable_chunked_prefill:
            max_prompt_tokens = min(max_prompt_tokens, draft_scheduler["max_num_batched_tokens"])
    return Plan(
        model=CompileConfig(str(folder), target_device(options), properties, scheduler, is_vlm),
        draft=draft,
        speculation=speculation,
        limits=Limits(config.size("vocab_size"), context, max_prompt_tokens),
        max_num_seqs=scheduler["max_num_seqs"] if scheduler and options.pipeline_type not in _STATEFUL else 1,
        npu_prompt_tokens=npu_prompt_tokens,
    )


def plan_pooling(folder: Path, config: Config, options: Options) -> tuple[CompileConfig, int]:
    """Returns how to compile a model that embeds or scores, and how many positions it has."""
    options = replace(options, speculative_config=None, draft_source_model=None, draft_options=None)
    refuse_unsupported(options)
    positions = _context(config, replace(options, max_model_len=None) if _CONTEXT_KEYS[0] in config else options)
    return CompileConfig(str(folder), target_device(options), device_properties(options), None), positions


def _text_config(config: Config) -> Config:
    """Returns a vision model's text config, which families keep under either of two names, or at the top."""
    return next((config.section(key) for key in ("text_config", "llm_config") if key in config), config)


def _is_batching(options: Options, speculation: SpeculativeConfig | None) -> bool:
    """Returns whether to use continuous batching.

    Only the stateful pipeline switches adapters, and except on an NPU only the batching one speculates.
    """
    if options.adapters and speculation:
        raise InvalidInputError("lora_modules", "cannot be used with speculation on OpenVINO IR", "leave one out")
    if is_on(options, "NPU"):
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


def _fit_context(context: int, options: Options) -> int:
    if not (held := options.kv_cache_tokens) or context <= held:
        return context
    if options.max_model_len:
        raise InvalidInputError("max_model_len", f"is {context}, and the KV cache holds {held} tokens", "lower it")
    logger.warning("the KV cache holds %d tokens, so the context is %d and not %d", held, held, context)
    return held
