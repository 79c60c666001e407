"""Loads a checkpoint onto a backend, and builds the engine around it."""

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from threading import Event
from typing import TYPE_CHECKING

from tokenmill.backends.backend import Backend, DeviceBackend
from tokenmill.backends.opening import open_backend
from tokenmill.backends.ops import Model
from tokenmill.checkpoint.checkpoint import Checkpoint
from tokenmill.engine.cache.capacity import plan_capacity
from tokenmill.engine.cache.manager import KVCacheManager
from tokenmill.engine.cache.opening import join_budget, load_cache, make_room, share_memory
from tokenmill.engine.core import EngineCore
from tokenmill.engine.generating_sequence import GeneratingSequence
from tokenmill.engine.local_engine import LocalEngine
from tokenmill.engine.model_runner import ModelRunner
from tokenmill.engine.model_set import ModelSet
from tokenmill.engine.protocol import Limits
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.speculation.loading import (
    Drafting,
    draft_options,
    fit_default_head,
    load_proposers,
    mirror_capacity,
)
from tokenmill.engine.speculation.speculator import Speculator
from tokenmill.models.blocks import layers_of
from tokenmill.models.decoder import Decoder
from tokenmill.models.vision.tower import Tower
from tokenmill.options import DEFAULT_DRAFT_TOKENS, Options
from tokenmill.resources import available_memory, format_bytes
from tokenmill.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenmill.engine.cache.disk.tier import DiskTier
    from tokenmill.engine.images.encoding import ImageEncoder
    from tokenmill.vision.processors import Processor

logger = logging.getLogger(__name__)

# Encoded images take up to a twentieth of the memory, and at most 4 GiB.
_FEATURE_SHARE, _FEATURE_BYTES = 0.05, 4 * 2**30


def start_local_engine(
    checkpoint: Checkpoint,
    draft: Checkpoint | None,
    tokenizer: Tokenizer,
    options: Options,
    processor: "Processor | None",
    tenants: int,
) -> LocalEngine:
    """Returns a running engine.

    With a `processor` it reads images. `tenants` such engines share the memory that the weights leave.
    """
    if options.pipeline_type in ("LM", "VLM"):
        options = replace(options, max_num_seqs=1)
    if options.target_device:
        options = replace(options, device="cpu")
    models = ModelSet.build(checkpoint, draft, options, has_vision=bool(processor))
    with ExitStack() as on_failure:
        if options.num_ranks == 1 and not options.ray_address:
            backend = open_backend(models.model, options)
            open_disk = partial(_open_disk, checkpoint, models.model, backend, options)
            engine = _start_local(backend, models, tokenizer, options, processor, tenants, on_failure, open_disk)
        else:
            from tokenmill.engine.parallel.starting import starting_ranks

            if options.prefix_cache_disk:
                logger.info("`prefix_cache_disk` has no effect on a model that runs in ranks")
            with starting_ranks(checkpoint, models, options) as ranks:
                failed = ranks.workers.has_failed
                engine = _start_local(ranks, models, tokenizer, options, processor, tenants, on_failure, None, failed)
        on_failure.pop_all()
    return engine


def _start_local(
    backend: Backend,
    models: ModelSet,
    tokenizer: Tokenizer,
    options: Options,
    processor: "Processor | None",
    tenants: int,
    on_failure: ExitStack,
    open_disk: Callable[[KVCacheManager, int], "DiskTier | None"] | None,
    has_failed: Event | None = None,
) -> LocalEngine:
    """`has_failed` is for ranks, whose memory is in other processes."""
    model, drafter, tower = models
    config = options.speculation
    draft_backend = backend.companion(drafter, draft_options(options)) if drafter and config else None
    footprint = backend.footprint.with_companion(draft_backend.footprint) if draft_backend else backend.footprint
    images, longest_span = None, 0
    if tower and processor:
        images = _open_encoder(tower, processor, backend, options.max_model_len or model.default_context, options)
        footprint = replace(footprint, weight_bytes=footprint.weight_bytes + images.device_bytes)
        longest_span = processor.max_tile_tokens if tower.image_settings.is_bidirectional else 0
    is_in_budget = footprint.pages_on_demand and not has_failed
    footprint = share_memory(make_room(footprint, model.default_context, options), tenants, is_in_budget)
    capacity = plan_capacity(options, footprint, model.default_context, model.longest_context, longest_span)
    context, step_tokens = capacity.max_model_len, capacity.max_step_tokens
    drafting = None
    if drafter and draft_backend:
        drafting = Drafting(drafter, draft_backend, mirror_capacity(capacity, backend, drafter, draft_backend))
    elif drafter and (fitted := fit_default_head(drafter, backend, footprint, capacity, options)):
        drafting, footprint, capacity = fitted
    if options.speculates_by_default and is_in_budget and footprint.state_bytes:  # only the budget can fill these
        capacity = replace(capacity, num_slots=capacity.num_slots + DEFAULT_DRAFT_TOKENS)
    claim = join_budget(footprint, capacity, options, on_failure) if is_in_budget else None
    cache = load_cache(backend, footprint, capacity, options, claim)
    # An MTP head reads each step's hidden states before the next step replaces them.
    steps_in_flight = 1 if config and config.method == "mtp" else options.pipeline_parallel_size
    scheduler: Scheduler[GeneratingSequence] = Scheduler(
        cache,
        max_step_tokens=step_tokens,
        max_step_outputs=capacity.max_step_outputs,
        max_num_seqs=capacity.max_num_seqs,
        chunked_prefill=options.enable_chunked_prefill,
        longest_span=longest_span,
        steps_in_flight=steps_in_flight,
    )
    logger.info(
        "%s %s %s (%d tokens), context %d",
        backend.describe(),
        "fixed at" if options.fixes_kv_cache or not footprint.pages_on_demand else "up to",
        format_bytes(capacity.num_blocks * footprint.block_bytes),
        capacity.num_blocks * footprint.block_size // len(footprint.windows),
        context,
    )
    if footprint.pages_on_demand and options.weight_format == "stored" and _has_16_bit_weights(model):
        logger.info("these weights have 16 bits; with `weight_format` int8, a CPU generates about twice as fast")
    speculator = None
    if proposers := load_proposers(model, backend, drafting, options):
        speculator = Speculator(proposers, capacity.max_step_outputs - longest_span, is_default=not config)
    max_prompt_tokens = context if options.enable_chunked_prefill else min(context, step_tokens - longest_span)
    cache.disk = open_disk(cache, context) if open_disk else None
    if images and cache.disk:
        images.use_disk(cache.disk)
    runner = ModelRunner(
        backend,
        cache,
        tokenizer,
        max_model_len=context,
        steps_in_flight=steps_in_flight,
        spare_blocks=capacity.spare_blocks,
        speculator=speculator,
        image_encoder=images,
    )
    return LocalEngine(EngineCore(scheduler, runner), Limits(model.vocab_size, context, max_prompt_tokens), has_failed)


def _has_16_bit_weights(model: Decoder) -> bool:
    types = Counter(layer.weight.dtype for layer in layers_of(model.blocks))
    return max(types, key=types.__getitem__, default=None) in ("bf16", "f16")


def _open_disk(
    checkpoint: Checkpoint, model: Model, backend: DeviceBackend, options: Options, cache: KVCacheManager, context: int
) -> "DiskTier | None":
    if not options.prefix_cache_disk:
        return None
    if not options.enable_prefix_caching:
        logger.info("`prefix_cache_disk` has no effect without `enable_prefix_caching`")
        return None
    from tokenmill.engine.cache.disk.opening import open_disk_tier

    return open_disk_tier(checkpoint, model, backend, cache, options, context)


def _open_encoder(
    tower: Tower, processor: "Processor", backend: Backend, context: int, options: Options
) -> "ImageEncoder":
    from tokenmill.engine.images.encoding import ImageEncoder, plan_lanes

    # The encoder's keys last for one layer, and 4 bits would cost it more accuracy than they save memory.
    encoder_options = replace(
        options,
        weight_format="stored" if options.weight_format == "stored" else "int8",
        kv_cache_dtype="auto" if options.kv_cache_dtype == "u8" else options.kv_cache_dtype,
    )
    lanes = plan_lanes(min(processor.max_tile_tokens, context) * tower.merge**2)
    encoder = backend.encoder(tower.stages, lanes[-1].stop, encoder_options)
    return ImageEncoder(tower, processor, encoder, lanes, min(int(available_memory() * _FEATURE_SHARE), _FEATURE_BYTES))
