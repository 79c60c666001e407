"""From a checkpoint to a running engine."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from tokenmill.backends.backend import Backend
from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.backends.ops import Model
from tokenmill.backends.torch import availability
from tokenmill.checkpoint.adapter import StoredAdapter
from tokenmill.checkpoint.checkpoint import Checkpoint
from tokenmill.checkpoint.opening import open_checkpoint
from tokenmill.engine.block_pool import BlockPool
from tokenmill.engine.block_tables import BlockTables
from tokenmill.engine.capacity import Capacity, plan_capacity
from tokenmill.engine.choice import Choice
from tokenmill.engine.local_engine import LocalEngine
from tokenmill.engine.openvino.kinds import check_draft_kind, check_kind
from tokenmill.engine.protocol import Engine, Limits
from tokenmill.engine.runner import Runner
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.sequence_cache import SequenceCache
from tokenmill.engine.speculation.draft_model import DraftLimits, DraftModelProposer
from tokenmill.engine.speculation.mtp import MtpProposer
from tokenmill.engine.speculation.ngram import NgramProposer
from tokenmill.engine.speculation.proposer import Proposer
from tokenmill.engine.speculation.speculator import Speculator
from tokenmill.engine.state_slots import StateSlots
from tokenmill.errors import ModelLoadError
from tokenmill.models.family import ImageInput
from tokenmill.models.registry import build_model, build_model_with_mtp, build_tower
from tokenmill.models.vision.tower import Tower
from tokenmill.options import Options
from tokenmill.resources import available_memory, format_bytes
from tokenmill.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenmill.engine.images.encoding import ImageEncoding
    from tokenmill.vision.processors import Processor

logger = logging.getLogger(__name__)

# Encoded pictures take up to a twentieth of the memory, and at most 4 GiB.
_FEATURE_SHARE, _FEATURE_BYTES = 0.05, 4 * 2**30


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


def start_engine(
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    options: Options,
    adapters: Sequence[StoredAdapter] = (),
    processor: "Processor | None" = None,
) -> Engine:
    """`adapters` are those that will be loaded at once. With a `processor`, the model sees."""
    check_kind(checkpoint, options)
    draft = _open_draft(checkpoint, tokenizer, options)
    if folder := checkpoint.ir_folder:
        from tokenmill.engine.openvino.loading import start_openvino

        return start_openvino(
            folder, checkpoint.config, draft.ir_folder if draft else None, tokenizer, options, adapters
        )
    if options.pipeline_type in ("LM", "VLM"):
        options = replace(options, max_num_seqs=1)
    if options.target_device:
        options = replace(options, device="cpu")
    return _start_local(checkpoint, draft, tokenizer, options, processor)


def _start_local(
    checkpoint: Checkpoint,
    draft: Checkpoint | None,
    tokenizer: Tokenizer,
    options: Options,
    processor: "Processor | None",
) -> LocalEngine:
    tower = _build_tower(checkpoint) if processor else None
    model, drafter = _build_models(checkpoint, draft, options, tower.text_input if tower else None)
    backend = open_backend(model, options)
    companion = drafter and backend.companion(drafter, _draft_options(options))
    footprint = backend.footprint.with_companion(companion.footprint) if companion else backend.footprint
    images, longest_span = None, 0
    if tower and processor:
        images = _open_encoder(tower, processor, backend, options.max_model_len or model.default_context, options)
        footprint = replace(footprint, weight_bytes=footprint.weight_bytes + images.device_bytes)
        longest_span = processor.most_tokens if tower.text_input.attends_both_ways else 0
    capacity = plan_capacity(options, footprint, model.default_context, model.longest_context, longest_span)
    context, step_tokens = capacity.max_model_len, capacity.max_step_tokens
    scheduler: Scheduler[Choice] = Scheduler(
        _load(backend, capacity, options),
        max_step_tokens=step_tokens,
        max_step_outputs=capacity.max_step_outputs,
        max_num_seqs=capacity.max_num_seqs,
        chunked_prefill=options.enable_chunked_prefill,
        longest_span=longest_span,
    )
    logger.info(
        "%s %s %s (%d tokens), context %d",
        backend.describe(),
        "fixed at" if options.fixes_kv_cache or not footprint.pages_on_demand else "up to",
        format_bytes(capacity.num_blocks * footprint.block_bytes),
        capacity.num_blocks * footprint.block_size // len(footprint.windows),
        context,
    )
    speculator = None
    if config := options.speculation:
        proposer: Proposer = NgramProposer(config.lookup_min, config.lookup_max)
        if drafter and companion:
            proposer = _load_drafter(model, backend, drafter, companion, capacity, options)
        speculator = Speculator(proposer, config.max_tokens, capacity.max_step_outputs - longest_span)
        logger.info("speculating by %s, up to %d tokens ahead", config.method, config.max_tokens)
    max_prompt_tokens = context if options.enable_chunked_prefill else min(context, step_tokens - longest_span)
    runner = Runner(backend, scheduler, tokenizer, context, speculator, images)
    return LocalEngine(runner, Limits(model.vocab_size, context, max_prompt_tokens), capacity.spare_blocks)


def _open_draft(checkpoint: Checkpoint, tokenizer: Tokenizer, options: Options) -> Checkpoint | None:
    config = options.speculation
    if not config or config.method != "draft_model":
        return None
    draft = open_checkpoint(config.model, Options(download_dir=options.download_dir))
    check_draft_kind(checkpoint, draft)
    if difference := tokenizer.difference_from(Tokenizer(draft)):
        raise ModelLoadError(
            f"the draft {draft.name} has another vocabulary than {checkpoint.name}: {difference}; "
            "choose a draft of the same family, or use ngram"
        )
    return draft


def _build_models(
    checkpoint: Checkpoint, draft: Checkpoint | None, options: Options, images: ImageInput | None
) -> tuple[Model, Model | None]:
    """The model, and any that drafts for it."""
    if options.speculation and options.speculation.method == "mtp":
        return build_model_with_mtp(checkpoint, images)
    return build_model(checkpoint, images), build_model(draft) if draft else None


def _build_tower(checkpoint: Checkpoint) -> Tower:
    try:
        return build_tower(checkpoint)
    except ModelLoadError as error:
        raise ModelLoadError(f"{error}, or use --language-model-only") from None


def _open_encoder(
    tower: Tower, processor: "Processor", backend: Backend, context: int, options: Options
) -> "ImageEncoding":
    from tokenmill.engine.images.encoding import ImageEncoding

    # Its keys last for one layer, and 4 bits would cost it more accuracy than they save memory.
    own = replace(
        options,
        weight_format="stored" if options.weight_format == "stored" else "int8",
        kv_cache_dtype="f32" if options.kv_cache_dtype == "f32" else "f16",
    )
    encoder = backend.encoder(tower.stages, min(processor.most_tokens, context) * tower.merge**2, own)
    return ImageEncoding(tower, processor, encoder, min(int(available_memory() * _FEATURE_SHARE), _FEATURE_BYTES))


def _draft_options(options: Options) -> Options:
    """A draft model's rounding cannot reach the answer, so it is narrow unless told otherwise."""
    if not options.speculation or options.speculation.method == "mtp":
        return options
    asked = options.speculation.weight_format
    return replace(options, weight_format=asked or ("int4" if options.weight_format == "int4" else "int8"))


def _load_drafter(
    model: Model, backend: Backend, drafter: Model, companion: Backend, capacity: Capacity, options: Options
) -> Proposer:
    tables, own_tables = len(backend.footprint.windows), len(companion.footprint.windows)
    own = replace(
        capacity,
        num_blocks=max(capacity.num_blocks * own_tables // tables, own_tables),
        idle_blocks=capacity.idle_blocks * own_tables // tables,
        max_model_len=min(capacity.max_model_len, drafter.longest_context),
    )
    cache, vocab_size = _load(companion, own, options), min(model.vocab_size, drafter.vocab_size)
    limits = DraftLimits(vocab_size, -(-drafter.vocab_size // 8), own.max_model_len, own.max_step_tokens)
    if options.speculation and options.speculation.method == "mtp":
        return MtpProposer(backend, companion, cache, limits)
    return DraftModelProposer(companion, cache, limits)


def _load(backend: Backend, capacity: Capacity, options: Options) -> SequenceCache:
    footprint, step_tokens = backend.footprint, capacity.max_step_tokens
    try:
        backend.load(capacity.num_blocks, capacity.num_slots, capacity.max_model_len, step_tokens)
    except MemoryError:
        raise ModelLoadError(
            f"there is not enough memory for steps of {step_tokens} tokens; lower --max-num-batched-tokens"
        ) from None
    blocks = BlockTables(BlockPool(capacity.num_blocks, capacity.idle_blocks), footprint, step_tokens)
    states = StateSlots(BlockPool(capacity.num_slots, capacity.idle_slots), footprint.block_size)
    return SequenceCache(
        blocks, states if footprint.state_bytes else None, prefix_caching=options.enable_prefix_caching
    )
