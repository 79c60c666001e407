"""Decides whether a model's vision encoder is loaded, and opens its image processor."""

import logging
from typing import TYPE_CHECKING

from tokenmill.checkpoint.checkpoint import Checkpoint
from tokenmill.checkpoint.files import user_path
from tokenmill.checkpoint.openvino import has_vision
from tokenmill.errors import InvalidInputError
from tokenmill.models.registry import name_of_processor
from tokenmill.options import Options
from tokenmill.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenmill.vision.processors import Processor

logger = logging.getLogger(__name__)


def should_load_vision(checkpoint: Checkpoint, options: Options) -> bool:
    """Says whether the model will take images, and raises if an option contradicts that."""
    if (folder := options.allowed_local_media_path) and not user_path(folder).is_dir():
        raise InvalidInputError("allowed_local_media_path", f"is {folder}, which is no folder", "check the path")
    pipeline, reason = options.pipeline_type, why_no_vision(checkpoint, options)
    if reason and pipeline.startswith("VLM"):
        raise InvalidInputError("pipeline_type", f"is {pipeline}, but {reason}", f"use {pipeline[1:]} or AUTO")
    if reason:
        if options.mm_processor_kwargs:
            raise InvalidInputError("mm_processor_kwargs", f"is for images, and {reason}", "leave it out")
        if "vision_config" in checkpoint.config:
            logger.info("only the text model is %s, since %s", "used" if checkpoint.ir_folder else "loaded", reason)
        return False
    if pipeline.startswith("LM"):
        fix = f"use V{pipeline}, AUTO or `language_model_only`"
        raise InvalidInputError("pipeline_type", f"is {pipeline}, but the model has vision", fix)
    return True


def open_processor(checkpoint: Checkpoint, tokenizer: Tokenizer, options: Options) -> "Processor":
    from tokenmill.vision.processors import PROCESSORS

    processor_class = PROCESSORS[name_of_processor(checkpoint.config) or ""]
    return processor_class(checkpoint, tokenizer, options.mm_processor_kwargs or {})


def why_no_vision(checkpoint: Checkpoint, options: Options) -> str | None:
    """Returns the reason why the model cannot take images, or None if it can."""
    folder = checkpoint.ir_folder
    if not (has_vision(folder) if folder else "vision_config" in checkpoint.config):
        return "the model's files have no vision"
    if options.language_model_only or not options.max_images:
        return "images are turned off"
    if not (folder or name_of_processor(checkpoint.config)):  # OpenVINO has its own list of families
        return "this family's images are not supported"
    return None if checkpoint.processor_config.values else "the model lacks its preprocessor_config.json"
