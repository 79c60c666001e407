"""Fits the KV pool and the context to the options and the memory."""

import logging
from bisect import bisect_right
from dataclasses import dataclass, replace
from typing import NoReturn

from tokenmill.arithmetic import ceil_div
from tokenmill.backends.backend import Footprint
from tokenmill.engine.cache.memory_budget import USABLE_SHARE
from tokenmill.errors import InvalidInputError, ModelLoadError
from tokenmill.options import DEFAULT_NUM_SEQS, Options
from tokenmill.resources import format_bytes

logger = logging.getLogger(__name__)

# On a CPU the pool is address space, which takes memory as blocks are used. On a GPU it is allocated at once. Pools
# leave a tenth of the memory alone. Idle blocks, which only the prefix cache holds, fill a quarter, up to 4 GiB.
_IDLE_SHARE = 0.25
_IDLE_BYTES = 4 * 2**30
_STEP_SHARE = 0.25  # what a step of unchunked prompts may take
_SPARE_BYTES = 32 * 2**20
# Running sequences' recurrent states take up to a quarter of the memory by default. Snapshots, which are the states in
# the prefix cache, take a tenth, up to 4 GiB.
_STATE_SHARE = 0.25
_SNAPSHOT_SHARE = 0.1


@dataclass(frozen=True)
class Capacity:
    """Holds the sizes of the pools and of a step."""

    num_blocks: int
    idle_blocks: int  # how many may stay cached with no request holding them
    spare_blocks: int  # how many empty blocks keep their memory while the engine is idle
    max_model_len: int
    max_step_tokens: int
    max_step_outputs: int
    max_num_seqs: int
    num_slots: int  # for recurrent states
    idle_slots: int
    activation_bytes: int


def plan_capacity(
    options: Options, footprint: Footprint, default_context: int, longest_context: int, longest_span: int = 0
) -> Capacity:
    """Divides the free memory, or raises if the model does not fit.

    `longest_span` is the longest image tile that must not be split between steps, so a step has that much extra room.
    """
    context = options.max_model_len or default_context
    if context > longest_context:
        raise InvalidInputError("max_model_len", f"is {context}, but this model's limit is {longest_context}")
    room = footprint.free_bytes - footprint.weight_bytes
    requested_bytes = _requested_kv_bytes(options, footprint)
    max_num_seqs = options.max_num_seqs or _default_num_seqs(options, footprint, room - requested_bytes)
    step_tokens, step_outputs = max(footprint.step_tokens, max_num_seqs), max(DEFAULT_NUM_SEQS, max_num_seqs)
    if not options.enable_chunked_prefill:
        step_tokens = max(step_tokens, min(context, int(room * _STEP_SHARE) // footprint.bytes_per_token))
    step_tokens = options.max_num_batched_tokens or step_tokens
    step_outputs = min(step_outputs, step_tokens) + longest_span
    step_tokens += longest_span

    activations = footprint.bytes_per_token * step_tokens + footprint.bytes_per_output * step_outputs
    room -= activations
    if room * USABLE_SHARE < len(footprint.windows) * footprint.padded_block_bytes:
        _refuse_for_memory(options, footprint, activations)

    fixed_blocks = _fixed_blocks(options, footprint, room) if requested_bytes else 0
    num_slots, idle_slots = _plan_slots(options, footprint, max_num_seqs, room - requested_bytes)
    room -= num_slots * footprint.state_bytes
    if not footprint.pages_on_demand:
        fixed_blocks = fixed_blocks or room // footprint.block_bytes
    if not fixed_blocks:
        num_blocks = int(room * USABLE_SHARE) // footprint.padded_block_bytes
        idle_blocks = min(int(num_blocks * _IDLE_SHARE), _IDLE_BYTES // footprint.padded_block_bytes)
        num_blocks = min(num_blocks, max_num_seqs * footprint.blocks_for(context, step_tokens) + idle_blocks)
        spare_blocks = _SPARE_BYTES // footprint.block_bytes
    else:
        num_blocks = idle_blocks = spare_blocks = fixed_blocks
    if not options.enable_prefix_caching:
        idle_blocks = 0
    context = _fit_context(context, num_blocks, step_tokens, options, footprint)
    return Capacity(
        num_blocks,
        idle_blocks,
        spare_blocks,
        context,
        step_tokens,
        step_outputs,
        max_num_seqs,
        num_slots,
        idle_slots,
        activations,
    )


def leave_room(size: int, capacity: Capacity, options: Options, footprint: Footprint) -> Capacity | None:
    """Returns a capacity that leaves `size` more bytes free, or None if that would cost any of the context.

    Of the memory that a CPU's pools leave alone, half may go.
    """
    pools = capacity.num_blocks * footprint.padded_block_bytes + capacity.num_slots * footprint.state_bytes
    unused = max(footprint.free_bytes - footprint.weight_bytes - capacity.activation_bytes - pools, 0)
    missing = size - (unused // 2 if footprint.pages_on_demand else unused)
    if missing <= 0:
        return capacity
    num_blocks = capacity.num_blocks - ceil_div(missing, footprint.padded_block_bytes)
    if options.fixes_kv_cache or num_blocks < footprint.blocks_for(capacity.max_model_len, capacity.max_step_tokens):
        return None
    return replace(capacity, num_blocks=num_blocks, idle_blocks=min(capacity.idle_blocks, num_blocks))


def _default_num_seqs(options: Options, footprint: Footprint, room: int) -> int:
    size = footprint.state_bytes * (1 + options.max_draft_tokens)
    fitting = max(int(room * _STATE_SHARE) // max(size, 1), 1)
    if size and fitting < DEFAULT_NUM_SEQS:
        logger.info("each sequence keeps %s of recurrent state, so `max_num_seqs` is %d", format_bytes(size), fitting)
        return fitting
    return DEFAULT_NUM_SEQS


def _plan_slots(options: Options, footprint: Footprint, max_num_seqs: int, room: int) -> tuple[int, int]:
    """Returns how many recurrent states there is room for, and how many of those are for snapshots."""
    if not (size := footprint.state_bytes):
        return 0, 0
    least = 1 if options.enable_prefix_caching else 0  # starting from a snapshot takes a slot beside it
    running = max_num_seqs * (1 + options.max_draft_tokens)  # a draft may be rolled back to any of its tokens
    left = int(room * USABLE_SHARE) - _smallest_pool_bytes(footprint) - running * size
    if left < least * size:
        drafts = f", in {running} slots with their drafts," if options.max_draft_tokens else ""
        raise ModelLoadError(
            f"the recurrent state of {max_num_seqs} sequences{drafts} needs {format_bytes((running + least) * size)}, "
            f"and {format_bytes(max(left + running * size, 0))} is available for it; "
            + ("lower `max_num_seqs`" if max_num_seqs > 1 else "free some memory")
            + (", or lower num_speculative_tokens" if drafts else "")
            + (", or make the KV cache smaller" if options.fixes_kv_cache else "")
        )
    snapshot_bytes = min(int(room * _SNAPSHOT_SHARE), _IDLE_BYTES, left // 2)
    snapshots = max(snapshot_bytes // size, 1) if options.enable_prefix_caching else 0
    return running + snapshots, snapshots


def _refuse_for_memory(options: Options, footprint: Footprint, activations: int) -> NoReturn:
    if footprint.weight_bytes < footprint.free_bytes * USABLE_SHARE:
        fix = "lower `max_num_batched_tokens`"
    else:
        fix = "use a smaller model" if options.weight_format == "int4" else "use a smaller `weight_format` or model"
    raise ModelLoadError(
        f"the model needs {format_bytes(footprint.weight_bytes + activations)} of memory before its KV cache, "
        f"and {format_bytes(footprint.free_bytes)} is available; free some, or {fix}"
    )


def _smallest_pool_bytes(footprint: Footprint) -> int:
    """Returns the size of one block for each block table."""
    return len(footprint.windows) * footprint.block_bytes


def _requested_kv_bytes(options: Options, footprint: Footprint) -> int:
    """Returns the size that the user gave for the KV cache, or 0."""
    tokens = options.kv_cache_tokens or 0
    return options.kv_cache_memory_bytes or footprint.blocks_for(tokens, tokens) * footprint.block_bytes


def _fixed_blocks(options: Options, footprint: Footprint, room: int) -> int:
    budget = _requested_kv_bytes(options, footprint)
    subject = (
        f"a KV cache of {options.kv_cache_tokens} tokens" if options.kv_cache_tokens else "`kv_cache_memory_bytes`"
    )
    if budget < (least := _smallest_pool_bytes(footprint)):
        raise ModelLoadError(
            f"`kv_cache_memory_bytes` is {budget} bytes, too little for {footprint.block_size} tokens; "
            f"raise it to at least {least}"
        )
    if (padded := budget + budget // footprint.block_bytes * footprint.block_padding) > room:
        raise ModelLoadError(
            f"{subject} is {format_bytes(padded)}, but only {format_bytes(room)} is left beside the weights; lower it"
        )
    return budget // footprint.block_bytes


def _fit_context(context: int, num_blocks: int, step_tokens: int, options: Options, footprint: Footprint) -> int:
    """Shrinks the context to what the pool holds, unless the user has set it."""
    held = bisect_right(range(1, context + 1), num_blocks, key=lambda tokens: footprint.blocks_for(tokens, step_tokens))
    if context <= held:
        return context
    if options.max_model_len is None:
        logger.warning("the KV cache holds %d tokens, so the context is %d and not %d", held, held, context)
        return held
    needed = footprint.blocks_for(context, step_tokens) * footprint.block_bytes
    more = f"raise `kv_cache_memory_bytes` to {needed}" if options.kv_cache_memory_bytes else "free some memory"
    more = "give the pool more" if options.kv_cache_tokens else more
    raise ModelLoadError(
        f"`max_model_len` {context} needs {format_bytes(needed)} of KV cache, and the pool holds only "
        f"{held} tokens; lower it, or {more}"
    )
