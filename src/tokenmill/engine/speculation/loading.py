"""Fits a draft model or an MTP head into the memory, and loads the proposers."""

import logging
import sys
from dataclasses import replace
from typing import NamedTuple

from tokenmill.arithmetic import ceil_div
from tokenmill.backends.backend import Backend, Footprint
from tokenmill.backends.ops import Model
from tokenmill.engine.cache.capacity import Capacity, leave_room
from tokenmill.engine.cache.opening import load_cache
from tokenmill.engine.speculation.draft_model import DraftLimits, DraftModelProposer
from tokenmill.engine.speculation.mtp import MtpProposer
from tokenmill.engine.speculation.ngram import NgramProposer
from tokenmill.engine.speculation.proposer import Proposer
from tokenmill.engine.speculation.speculator import MAX_DEFAULT_BATCH
from tokenmill.engine.speculation.suffix import SuffixProposer
from tokenmill.errors import ModelLoadError
from tokenmill.options import DEFAULT_DRAFT_TOKENS, Options
from tokenmill.resources import format_bytes

logger = logging.getLogger(__name__)

# An MTP head that nobody asked for has a cache of this many tokens, and reads only the end of a long prompt.
_HEAD_CACHE_TOKENS, _HEAD_PROMPT_TOKENS, _HEAD_DRAFT_TOKENS = 2**15, 1024, 4


def draft_options(options: Options) -> Options:
    """Quantizes a draft model unless told otherwise, since its rounding cannot change the answer."""
    if not options.speculation or options.speculation.method == "mtp":
        return options
    asked = options.speculation.weight_format
    return replace(options, weight_format=asked or ("int4" if options.weight_format == "int4" else "int8"))


class Drafting(NamedTuple):
    """Holds a draft model or an MTP head that has its share of the memory, and is yet to be loaded."""

    model: Model
    backend: Backend
    capacity: Capacity


def mirror_capacity(capacity: Capacity, backend: Backend, drafter: Model, draft_backend: Backend) -> Capacity:
    """Returns the capacity of a drafter whose cache holds as many tokens as the model's."""
    tables, draft_tables = len(backend.footprint.windows), len(draft_backend.footprint.windows)
    return replace(
        capacity,
        num_blocks=max(capacity.num_blocks * draft_tables // tables, draft_tables),
        idle_blocks=capacity.idle_blocks * draft_tables // tables,
        max_model_len=min(capacity.max_model_len, drafter.longest_context),
    )


def fit_default_head(
    head: Model, backend: Backend, footprint: Footprint, capacity: Capacity, options: Options
) -> tuple[Drafting, Footprint, Capacity] | None:
    """Opens an MTP head that nobody asked for, if the model keeps its context and its concurrency beside it.

    It also returns the model's footprint and capacity from then on.
    """
    try:
        head_backend = backend.companion(head, replace(options, max_num_seqs=MAX_DEFAULT_BATCH))
    except ModelLoadError as error:
        logger.info("the MTP head is not used: %s", error)
        return None
    head_footprint, step_tokens = head_backend.footprint, capacity.max_step_tokens
    num_blocks = min(head_footprint.blocks_for(_HEAD_CACHE_TOKENS, step_tokens), capacity.num_blocks)
    size = head_footprint.weight_bytes + num_blocks * head_footprint.padded_block_bytes
    size += head_footprint.bytes_per_token * step_tokens + head_footprint.bytes_per_output * MAX_DEFAULT_BATCH
    if not (fitted := leave_room(size, capacity, options, footprint)):
        logger.info("the MTP head is not used, since the KV cache needs its %s", format_bytes(size))
        head_backend.close()
        return None
    context = min(capacity.max_model_len, num_blocks * head_footprint.block_size)
    head_capacity = replace(capacity, num_blocks=num_blocks, idle_blocks=num_blocks // 2, max_model_len=context)
    with_head = replace(footprint, weight_bytes=footprint.weight_bytes + size)
    return Drafting(head, head_backend, head_capacity), with_head, fitted


def load_proposers(model: Model, backend: Backend, drafting: Drafting | None, options: Options) -> list[Proposer]:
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
