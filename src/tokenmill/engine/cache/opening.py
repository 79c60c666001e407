"""Gives a model its share of the memory, and loads it with the pools that its capacity allows."""

from contextlib import ExitStack, closing
from dataclasses import replace

from tokenmill.backends.backend import Footprint, ForwardBackend
from tokenmill.engine.cache.block_pool import BlockPool
from tokenmill.engine.cache.block_tables import BlockTables
from tokenmill.engine.cache.capacity import Capacity
from tokenmill.engine.cache.manager import KVCacheManager
from tokenmill.engine.cache.memory_budget import MEMORY_BUDGET, Claim
from tokenmill.engine.cache.state_slots import StateSlots
from tokenmill.errors import ModelLoadError
from tokenmill.options import Options
from tokenmill.resources import available_memory

_LONG_PROMPT_TOKENS = 16384  # a whole context may need more than the machine has, and would keep every other model out


def make_room(footprint: Footprint, context: int, options: Options) -> Footprint:
    """Has other models make way for this one and for a long prompt, and returns its footprint after that."""
    step_tokens = options.max_num_batched_tokens or footprint.step_tokens
    fixed_bytes = footprint.weight_bytes + (footprint.bytes_per_token + footprint.bytes_per_output) * step_tokens
    tokens = options.kv_cache_tokens or options.max_model_len or min(context, _LONG_PROMPT_TOKENS)
    kv_bytes = options.kv_cache_memory_bytes or footprint.blocks_for(tokens, step_tokens) * footprint.padded_block_bytes
    if footprint.pages_on_demand and MEMORY_BUDGET.make_room(fixed_bytes, kv_bytes + 2 * footprint.state_bytes):
        return replace(footprint, free_bytes=available_memory())
    return footprint


def share_memory(footprint: Footprint, tenants: int, is_in_budget: bool) -> Footprint:
    """Returns the footprint with the free memory of one of `tenants`. Other models' growing caches count as free."""
    free_bytes = footprint.free_bytes + (MEMORY_BUDGET.cache_bytes if is_in_budget else 0)
    if (room := free_bytes - footprint.weight_bytes) > 0:
        free_bytes = footprint.weight_bytes + room // tenants
    return replace(footprint, free_bytes=free_bytes)


def join_budget(footprint: Footprint, capacity: Capacity, options: Options, on_failure: ExitStack) -> Claim:
    def size(num_blocks: int, num_slots: int) -> int:
        return num_blocks * footprint.padded_block_bytes + num_slots * footprint.state_bytes

    fixed_bytes, context_bytes = footprint.weight_bytes + capacity.activation_bytes, 0
    if options.fixes_kv_cache:
        fixed_bytes += size(capacity.num_blocks, capacity.num_slots)
    else:
        context_blocks = footprint.blocks_for(capacity.max_model_len, capacity.max_step_tokens)
        context_bytes = size(context_blocks, 2 + options.max_draft_tokens)
    return on_failure.enter_context(closing(MEMORY_BUDGET.join(footprint.free_bytes, fixed_bytes, context_bytes)))


def load_cache(
    backend: ForwardBackend, footprint: Footprint, capacity: Capacity, options: Options, claim: Claim | None = None
) -> KVCacheManager:
    """Loads the weights and allocates the pools, and returns the pools' manager.

    The model's `footprint` includes any drafter's, whose cache grows with it.
    """
    step_tokens = capacity.max_step_tokens
    try:
        backend.load(capacity.num_blocks, capacity.num_slots, capacity.max_model_len, step_tokens)
    except MemoryError:
        raise ModelLoadError(
            f"there is not enough memory for steps of {step_tokens} tokens; lower `max_num_batched_tokens`"
        ) from None
    blocks = BlockTables(BlockPool(capacity.num_blocks, capacity.idle_blocks), footprint, step_tokens)
    states = StateSlots(BlockPool(capacity.num_slots, capacity.idle_slots), footprint.block_size)
    return KVCacheManager(
        blocks,
        states if backend.footprint.state_bytes else None,
        prefix_caching=options.enable_prefix_caching,
        claim=claim,
    )
