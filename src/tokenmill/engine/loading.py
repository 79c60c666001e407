"""From a checkpoint to a running engine."""

import logging

from tokenmill.backends.backend import Backend
from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.backends.ops import Model
from tokenmill.backends.torch import availability
from tokenmill.checkpoint.checkpoint import Checkpoint
from tokenmill.engine.block_pool import BlockPool
from tokenmill.engine.block_tables import BlockTables
from tokenmill.engine.capacity import plan_capacity
from tokenmill.engine.choice import Choice
from tokenmill.engine.local_engine import LocalEngine
from tokenmill.engine.protocol import Limits
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.sequence_cache import SequenceCache
from tokenmill.engine.state_slots import StateSlots
from tokenmill.errors import ModelLoadError
from tokenmill.models.registry import build_model
from tokenmill.options import Options
from tokenmill.resources import format_bytes
from tokenmill.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


def require_device(options: Options) -> None:
    if options.device == "cuda" and (obstacle := availability.obstacle()):
        raise ModelLoadError(f"device cuda is not available: {obstacle}, or use --device cpu")


def open_backend(model: Model, options: Options) -> Backend:
    if options.device == "cpu" or not availability.has_gpu():
        return CpuBackend(model, options)
    if obstacle := availability.obstacle():
        logger.warning("running on the CPU, though there is a GPU: %s", obstacle)
        return CpuBackend(model, options)
    from tokenmill.backends.torch.backend import TorchBackend
    from tokenmill.backends.torch.device import Device

    return TorchBackend(model, options, Device())


def start_engine(checkpoint: Checkpoint, tokenizer: Tokenizer, options: Options) -> LocalEngine:
    model = build_model(checkpoint)
    backend = open_backend(model, options)
    footprint = backend.footprint
    capacity = plan_capacity(options, footprint, model.default_context, model.longest_context)
    context, step_tokens = capacity.max_model_len, capacity.max_step_tokens
    try:
        backend.load(capacity.num_blocks, capacity.num_slots, context, step_tokens)
    except MemoryError:
        raise ModelLoadError(
            f"there is not enough memory for steps of {step_tokens} tokens; lower --max-num-batched-tokens"
        ) from None
    logger.info(
        "%s %s %s (%d tokens), context %d",
        backend.describe(),
        "fixed at" if options.fixes_kv_cache or not footprint.pages_on_demand else "up to",
        format_bytes(capacity.num_blocks * footprint.block_bytes),
        capacity.num_blocks * footprint.block_size // len(footprint.windows),
        context,
    )
    blocks = BlockTables(BlockPool(capacity.num_blocks, capacity.idle_blocks), footprint, step_tokens)
    states = StateSlots(BlockPool(capacity.num_slots, capacity.idle_slots), footprint.block_size)
    scheduler: Scheduler[Choice] = Scheduler(
        SequenceCache(blocks, states if footprint.state_bytes else None, prefix_caching=options.enable_prefix_caching),
        max_step_tokens=step_tokens,
        max_step_outputs=capacity.max_step_outputs,
        max_num_seqs=capacity.max_num_seqs,
        chunked_prefill=options.enable_chunked_prefill,
    )
    max_prompt_tokens = context if options.enable_chunked_prefill else min(context, step_tokens)
    limits = Limits(model.vocab_size, context, max_prompt_tokens)
    return LocalEngine(backend, scheduler, tokenizer, limits, capacity.spare_blocks)
