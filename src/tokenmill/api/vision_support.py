"""Decides whether a model's vision encoder is loaded, and opens its image processor."""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING

from tokenmill.checkpoint.checkpoint import Checkpoint
from tokenmill.checkpoint.files import user_path
from tokenmill.checkpoint.openvino import has_vision
from tokenmill.errors import InvalidInputError, ModelLoadError
from tokenmill.models.building import build_tower, name_of_processor
from tokenmill.options import Options
from tokenmill.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenmill.vision.processors import Processor

logger = logging.getLogger(__name__)


def with_mmproj_checked(checkpoint: Checkpoint, tokenizer: Tokenizer, options: Options) -> Checkpoint:
    """Notes why an mmproj file's encoder or processor cannot be built, so that its model can still run as text."""
    if checkpoint.mmproj:
        try:
            build_tower(checkpoint)
            if not options.mm_processor_kwargs:  # a fault in these must stop the load, so it is not caught here
                open_processor(checkpoint, tokenizer, options)
        except ModelLoadError as error:
            return replace(checkpoint, mmproj_problem=str(error))
    return checkpoint


def should_load_vision(checkpoint: Checkpoint, options: Options) -> bool:
    """Says whether the model will take images, and raises if an option contradicts that."""
    if (folder := options.allowed_local_media_path) and not user_path(folder).is_dir():
        raise InvalidInputError("allowed_local_media_path", f"is {folder}, which is no folder", "check the path")
    pipeline, reason = options.pipeline_type, why_no_vision(checkpoint, options)
    if options.mmproj and not checkpoint.header:
        raise InvalidInputError("mmproj", f"is for a GGUF model, which {checkpoint.name} is not", "leave it out")
    if options.mmproj and checkpoint.mmproj_problem:
        raise InvalidInputError("mmproj", f"cannot be used: {checkpoint.mmproj_problem}")
    if reason and pipeline.startswith("VLM"):
        raise InvalidInputError("pipeline_type", f"is {pipeline}, but {reason}", f"use {pipeline[1:]} or AUTO")
    if reason:
        if options.mm_processor_kwargs:
            raise InvalidInputError("mm_processor_kwargs", f"is for images, and {reason}", "leave it out")
        if checkpoint.mmproj_problem:
            logger.warning("only the text model is loaded, since %s", reason)
        elif "vision_config" in checkpoint.config or options.mmproj:
            logger.info("only the text model is %s, since %s", "used" if checkpoint.ir_folder else "loaded", reason)
        return False
    if pipeline.startswith("LM"):
        fix = f"use V{pipeline}, AUTO or `language_model_only`"
        raise InvalidInputError("pipeline_type", f"is {pipeline}, but the model has vision", fix)
    if checkpoint.mmproj:
        logger.info("the vision encoder is %s", checkpoint.mmproj)
    return True


def open_processor(checkpoint: Checkpoint, tokenizer: Tokenizer, options: Options) -> "Processor":
    from tokenmill.vision.processors import PROCESSORS

    processor_class = PROCESSORS[name_of_processor(checkpoint.config) or ""]
    return processor_class(checkpoint, tokenizer, options.mm_processor_kwargs or {})


def why_no_vision(checkpoint: Checkpoint, options: Options) -> str | None:
    """Returns the reason why the model cannot take images, or None if it can."""
    folder = checkpoint.ir_folder
    if options.language_model_only or not options.max_images:
        return "images are turned off"
    if checkpoint.mmproj_problem:
        return f"its mmproj file cannot be used ({checkpoint.mmproj_problem})"
    if not (has_vision(folder) if folder else "vision_config" in checkpoint.config):
        return "the model's files have no vision"
    if not (folder or name_of_processor(checkpoint.config)):  # OpenVINO has its own list of families
        return "this family's images are not supported"
    return None if checkpoint.processor_config.values else "the model lacks its preprocessor_config.json"
