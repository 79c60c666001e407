"""Starts the kind of engine that a checkpoint needs, and refuses options that are for the other kind."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from tokenmill.checkpoint.adapter import StoredAdapter
from tokenmill.checkpoint.checkpoint import Checkpoint
from tokenmill.checkpoint.files import WatchedFile, require_unchanged
from tokenmill.checkpoint.openvino import export_command, has_vision
from tokenmill.engine.cache.memory_budget import MEMORY_BUDGET
from tokenmill.engine.loading import start_local_engine
from tokenmill.engine.model_set import open_draft
from tokenmill.engine.protocol import Engine
from tokenmill.errors import InvalidInputError, ModelLoadError
from tokenmill.options import Options
from tokenmill.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenmill.vision.processors import Processor

logger = logging.getLogger(__name__)


def start_engine(
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    options: Options,
    adapters: Sequence[StoredAdapter] = (),
    processor: "Processor | None" = None,
    tenants: int = 1,
) -> Engine:
    """Returns OpenVINO's engine for IR that generates, and otherwise tokenmill's. `adapters` will be loaded next."""
    _check_options(checkpoint, options)
    if checkpoint.ir_folder:  # OpenVINO plans its own memory, so only the weights are known
        MEMORY_BUDGET.make_room(sum(path.stat().st_size for path in checkpoint.ir_folder.glob("*.bin")), 0)
    if checkpoint.pooling.task in ("embed", "score"):
        return _unless_changed(checkpoint.files, _start_pooling(checkpoint, options, tenants))
    if draft := open_draft(options):
        _check_draft(checkpoint, draft, tokenizer)
        options = options.with_draft_format(draft.weight_format) if draft.weight_format else options
    files = [*checkpoint.files, *(draft.files if draft else ())]
    if folder := checkpoint.ir_folder:
        from tokenmill.openvino.engine import start_openvino

        if options.prefix_cache_disk:
            logger.info("`prefix_cache_disk` has no effect on OpenVINO IR")
        draft_folder = draft.ir_folder if draft else None
        return start_openvino(folder, checkpoint.config, draft_folder, tokenizer, options, adapters, files)
    return _unless_changed(files, start_local_engine(checkpoint, draft, tokenizer, options, processor, tenants))


def _start_pooling(checkpoint: Checkpoint, options: Options, tenants: int) -> Engine:
    from tokenmill.engine.pooling.loading import open_pooling_model, start_pooling_engine

    if folder := checkpoint.ir_folder:
        from tokenmill.openvino.pooling import open_ir_pooling_model

        model = open_ir_pooling_model(checkpoint, folder, options)
    else:
        model = open_pooling_model(checkpoint, replace(options, device="cpu") if options.target_device else options)
    return start_pooling_engine(model, checkpoint.pooling.max_length, options, tenants)


def _unless_changed(files: Sequence[WatchedFile], engine: Engine) -> Engine:
    try:
        require_unchanged(files)  # the config and the weights, or two ranks' shards, must be of one version
    except ModelLoadError:
        engine.close()
        raise
    return engine


def _check_options(checkpoint: Checkpoint, options: Options) -> None:
    if checkpoint.ir_folder:
        for name in ("tensor_parallel_size", "pipeline_parallel_size", "ray_address"):
            if getattr(options, name) != getattr(Options, name):
                fix = "give safetensors or GGUF, or set MODEL_DISTRIBUTION_POLICY in `plugin_config`"
                raise InvalidInputError(name, "is not for OpenVINO IR", fix)
        return
    if options.ray_address and checkpoint.pooling.task in ("embed", "score"):
        raise InvalidInputError("ray_address", "cannot split a model that embeds or scores", "serve replicas of it")
    if options.target_device not in (None, "", "CPU"):
        source = checkpoint.name if ".gguf" not in checkpoint.name.lower() and ":" not in checkpoint.name else "MODEL"
        raise InvalidInputError(
            "target_device",
            f"is {options.target_device}, which runs only OpenVINO IR",
            f"make that from safetensors with `{export_command(source)}`",
        )
    if options.target_device and options.device == "cuda":
        raise InvalidInputError("target_device", "is CPU, and `device` is cuda", "give one")
    for name in ("plugin_config", "draft_options"):
        if getattr(options, name):
            raise InvalidInputError(name, f"is for OpenVINO IR, which {checkpoint.name} is not", "leave it out")


def _check_draft(checkpoint: Checkpoint, draft: Checkpoint, tokenizer: Tokenizer) -> None:
    if draft.ir_folder and has_vision(draft.ir_folder):
        raise ModelLoadError(f"the draft {draft.name} is a vision model's IR, which cannot draft; give a text model")
    if checkpoint.ir_folder and not draft.ir_folder:
        raise ModelLoadError(
            f"{checkpoint.name} is OpenVINO IR and its draft {draft.name} is not; "
            f"export the draft with `{export_command()}`"
        )
    if draft.ir_folder and not checkpoint.ir_folder:
        raise ModelLoadError(
            f"the draft {draft.name} is OpenVINO IR and {checkpoint.name} is not; "
            f"give the draft as safetensors or GGUF, or export the model with `{export_command()}`"
        )
    if difference := tokenizer.difference_from(Tokenizer(draft)):
        raise ModelLoadError(
            f"the draft {draft.name} has another vocabulary than {checkpoint.name}: {difference}; "
            "choose a draft of the same family, or use ngram"
        )
