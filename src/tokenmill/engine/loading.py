"""Loads a checkpoint onto a backend, and builds the engine around it."""

import logging
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from threading import Event
from typing import TYPE_CHECKING, NamedTuple

from tokenmill.arithmetic import ceil_div
from tokenmill.backends.backend import Backend, DeviceBackend, Footprint
from tokenmill.backends.opening import open_backend
from tokenmill.backends.ops import Model
from tokenmill.checkpoint.checkpoint import Checkpoint
from tokenmill.engine.cache.capacity import Capacity, leave_room, plan_capacity
from tokenmill.engine.cache.manager import KVCacheManager
from tokenmill.engine.cache.opening import join_budget, load_cache, make_room, share_memory
from tokenmill.engine.core import EngineCore
from tokenmill.engine.generating_sequence import GeneratingSequence
from tokenmill.engine.local_engine import LocalEngine
from tokenmill.engine.model_runner import ModelRunner
from tokenmill.engine.model_set import ModelSet
from tokenmill.engine.protocol import Limits
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.speculation.draft_model import DraftLimits, DraftModelProposer
from tokenmill.engine.speculation.mtp import MtpProposer
from tokenmill.engine.speculation.ngram import NgramProposer
from tokenmill.engine.speculation.proposer import Proposer
from tokenmill.engine.speculation.speculator import MAX_DEFAULT_BATCH, Speculator
from tokenmill.engine.speculation.suffix import SuffixProposer
from tokenmill.errors import ModelLoadError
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
# An MTP head that nobody asked for has a cache of this many tokens, and reads only the end of a long prompt.
_HEAD_CACHE_TOKENS, _HEAD_PROMPT_TOKENS, _HEAD_DRAFT_TOKENS = 2**15, 1024, 4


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
    draft_backend = backend.companion(drafter, _draft_options(options)) if drafter and config else None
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
        drafting = _Drafting(drafter, draft_backend, _mirror_capacity(capacity, backend, drafter, draft_backend))
    elif drafter and (fitted := _fit_default_head(drafter, backend, footprint, capacity, options)):
        drafting, footprint, capacity = fitted
    if options.speculates_by_default and is_in_budget and footprint.state_bytes:  # only the budget can fill these
        capacity = replace(capacity, num_slots=capacity.num_slots + DEFAULT_DRAFT_TOKENS)
    claim = join_budget(footprint, capacity, options) if is_in_budget else None
    if claim:
        on_failure.callback(claim.close)
    cache = load_cache(backend, footprint, capacity, options)
    cache.claim = claim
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
    if proposers := _load_proposers(model, backend, drafting, options):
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


def _draft_options(options: Options) -> Options:
    """Quantizes a draft model unless told otherwise, since its rounding cannot change the answer."""
    if not options.speculation or options.speculation.method == "mtp":
        return options
    asked = options.speculation.weight_format
    return replace(options, weight_format=asked or ("int4" if options.weight_format == "int4" else "int8"))


class _Drafting(NamedTuple):
    """Holds a draft model or an MTP head that has its share of the memory, and is yet to be loaded."""

    model: Model
    backend: Backend
    capacity: Capacity


def _mirror_capacity(capacity: Capacity, backend: Backend, drafter: Model, draft_backend: Backend) -> Capacity:
    """Returns the capacity of a drafter whose cache holds as many tokens as the model's."""
    tables, draft_tables = len(backend.footprint.windows), len(draft_backend.footprint.windows)
    return replace(
        capacity,
        num_blocks=max(capacity.num_blocks * draft_tables // tables, draft_tables),
        idle_blocks=capacity.idle_blocks * draft_tables // tables,
        max_model_len=min(capacity.max_model_len, drafter.longest_context),
    )


def _fit_default_head(
    head: Model, backend: Backend, footprint: Footprint, capacity: Capacity, options: Options
) -> tuple[_Drafting, Footprint, Capacity] | None:
    """Opens an MTP head that nobody asked for, if the model keeps its context and its concurrency beside it.

    It also returns the model's footprint and capacity from then on.
    """
    try:
        head_backend = backend.companion(head, replace(options, max_num_seqs=MAX_DEFAULT_BATCH))
    except ModelLoadError as error:
        logger.info("the MTP head is not used: %s", error)
        return None
    own, step_tokens = head_backend.footprint, capacity.max_step_tokens
    num_blocks = min(own.blocks_for(_HEAD_CACHE_TOKENS, step_tokens), capacity.num_blocks)
    size = own.weight_bytes + num_blocks * own.padded_block_bytes
    size += own.bytes_per_token * step_tokens + own.bytes_per_output * MAX_DEFAULT_BATCH
    if not (fitted := leave_room(size, capacity, options, footprint)):
        logger.info("the MTP head is not used, since the KV cache needs its %s", format_bytes(size))
        head_backend.close()
        return None
    context = min(capacity.max_model_len, num_blocks * own.block_size)
    head_capacity = replace(capacity, num_blocks=num_blocks, idle_blocks=num_blocks // 2, max_model_len=context)
    with_head = replace(footprint, weight_bytes=footprint.weight_bytes + size)
    return _Drafting(head, head_backend, head_capacity), with_head, fitted


def _load_proposers(model: Model, backend: Backend, drafting: _Drafting | None, options: Options) -> list[Proposer]:
    proposers: list[Proposer] = []
    if config := options.speculation:
        logger.info("speculating by %s, up to %d tokens ahead", config.method, config.max_tokens)
        if config.method == "ngram":
            return [NgramProposer(config.max_tokens, config.lookup_min, config.lookup_max)]
    elif options.enable_speculation:
        # Without a prefix cache, no request's speed may depend on an earlier one's text.
        proposers.append(SuffixProposer(DEFAULT_DRAFT_TOKENS, keeps_answers=options.enable_prefix_caching))
    if not drafting:
        return proposers
    drafter, draft_backend, capacity = drafting
    cache = load_cache(draft_backend, draft_backend.footprint, capacity, options)
    limits = DraftLimits(
        min(model.vocab_size, drafter.vocab_size),
        ceil_div(drafter.vocab_size, 8),
        capacity.max_model_len,
        capacity.max_step_tokens,
        config.max_tokens if config else _HEAD_DRAFT_TOKENS,
    )
    if config and config.method == "draft_model":
        return [DraftModelProposer(draft_backend, cache, limits)]
    if not config:
        logger.info("speculating with the model's MTP head")
    prompt_tokens = sys.maxsize if config else _HEAD_PROMPT_TOKENS
    return [*proposers, MtpProposer(backend, draft_backend, cache, limits, prompt_tokens)]
