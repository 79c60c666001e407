"""Loads a model that embeds or scores, and builds the engine around it."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from tokenmill.backends.backend import ForwardBackend
from tokenmill.backends.opening import open_backend
from tokenmill.checkpoint.checkpoint import Checkpoint
from tokenmill.engine.cache.capacity import plan_capacity
from tokenmill.engine.cache.opening import join_budget, load_cache, make_room, share_memory
from tokenmill.engine.core import EngineCore
from tokenmill.engine.local_engine import LocalEngine
from tokenmill.engine.pooling.runner import PoolingRunner
from tokenmill.engine.pooling.sequence import PoolingSequence
from tokenmill.engine.protocol import Limits
from tokenmill.engine.scheduler import Scheduler
from tokenmill.models.building import build_pooling_model
from tokenmill.models.pooling import Pooler
from tokenmill.options import DEFAULT_NUM_SEQS, Options

logger = logging.getLogger(__name__)

_SMALL_MODEL_BYTES = 2**27  # its steps are so short that longer ones save Python's share, and hold up nobody


class PoolingModel(NamedTuple):
    """Holds a trunk on its backend, and what the engine must know of it."""

    backend: ForwardBackend
    pooler: Pooler
    vocab_size: int
    default_context: int
    longest_context: int


def open_pooling_model(checkpoint: Checkpoint, options: Options) -> PoolingModel:
    trunk, pooler = build_pooling_model(checkpoint, checkpoint.pooling)
    backend = open_backend(trunk, replace(options, enable_speculation=False, speculative_config=None))
    return PoolingModel(backend, pooler, trunk.vocab_size, trunk.default_context, trunk.longest_context)


def start_pooling_engine(model: PoolingModel, max_length: int | None, options: Options, tenants: int) -> LocalEngine:
    """Returns a running engine. `max_length` is the longest input that the model's files give."""
    backend, pooler = model.backend, model.pooler
    default_context = min(max_length or model.default_context, model.default_context)
    context = min(options.max_model_len or default_context, model.longest_context)
    longest_span = 0 if pooler.is_causal else context
    is_in_budget = backend.footprint.pages_on_demand
    footprint = share_memory(make_room(backend.footprint, context, options), tenants, is_in_budget)
    if is_in_budget and footprint.weight_bytes_per_step < _SMALL_MODEL_BYTES:
        footprint = replace(footprint, step_tokens=2 * footprint.step_tokens)
    shares_prefixes = options.enable_prefix_caching
    # Nothing stays cached, and an input that attends both ways is never split in any case.
    is_chunked = options.enable_chunked_prefill or not pooler.is_causal
    options = replace(options, enable_prefix_caching=False, enable_chunked_prefill=is_chunked)
    if not (is_in_budget or options.fixes_kv_cache):  # only a step's inputs hold blocks, so most of a GPU stays free
        partly_filled = footprint.block_size * (options.max_num_seqs or DEFAULT_NUM_SEQS)
        step_tokens = options.max_num_batched_tokens or footprint.step_tokens
        options = replace(options, kv_cache_tokens=2 * context + step_tokens + partly_filled)
    with ExitStack() as on_failure:
        on_failure.callback(backend.close)
        capacity = plan_capacity(options, footprint, default_context, model.longest_context, longest_span)
        claim = join_budget(footprint, capacity, options, on_failure) if is_in_budget else None
        cache = load_cache(backend, footprint, capacity, options, claim)
        runner = PoolingRunner(
            backend, cache, pooler, spare_blocks=capacity.spare_blocks, shares_prefixes=shares_prefixes
        )
        on_failure.pop_all()
    scheduler: Scheduler[PoolingSequence] = Scheduler(
        cache,
        max_step_tokens=capacity.max_step_tokens,
        max_step_outputs=capacity.max_step_outputs,
        max_num_seqs=capacity.max_num_seqs,
        chunked_prefill=is_chunked,
        longest_span=longest_span,
    )
    context = capacity.max_model_len
    logger.info("%s, pooling %s, context %d", backend.describe(), " and ".join(pooler.modes), context)
    longest = context if is_chunked else min(context, capacity.max_step_tokens)
    return LocalEngine(EngineCore(scheduler, runner), Limits(model.vocab_size, context, longest, pooler.dimensions))
