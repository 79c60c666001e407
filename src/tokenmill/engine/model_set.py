"""Builds the models that an engine runs. That reads no weights, so every rank builds them all."""

import logging
from dataclasses import replace
from typing import NamedTuple, Self

from tokenmill.checkpoint.checkpoint import Checkpoint
from tokenmill.checkpoint.opening import open_checkpoint
from tokenmill.errors import ModelLoadError
from tokenmill.models.building import build_model, build_model_with_mtp, build_tower, check_architecture, has_mtp_head
from tokenmill.models.decoder import Decoder
from tokenmill.models.vision.tower import Tower
from tokenmill.options import Options

logger = logging.getLogger(__name__)


class ModelSet(NamedTuple):
    """Holds the main model, its draft model or MTP head, and its vision tower."""

    model: Decoder
    drafter: Decoder | None
    tower: Tower | None

    @classmethod
    def build(cls, checkpoint: Checkpoint, draft: Checkpoint | None, options: Options, *, has_vision: bool) -> Self:
        tower = _build_tower(checkpoint) if has_vision else None
        images = tower.image_settings if tower else None
        if options.speculation and options.speculation.method == "mtp":
            return cls(*build_model_with_mtp(checkpoint, images), tower)
        # Over ranks, a head would keep a pipeline's steps from overlapping.
        if options.speculates_by_default and options.num_ranks == 1 and has_mtp_head(checkpoint):
            try:
                return cls(*build_model_with_mtp(checkpoint, images), tower)
            except ModelLoadError as error:
                logger.info("the MTP head is not used: %s", error)
        return cls(build_model(checkpoint, images), build_model(draft) if draft else None, tower)


def open_draft(options: Options) -> Checkpoint | None:
    config = options.speculation
    if not config or config.method != "draft_model":
        return None
    places = Options(download_dir=options.download_dir, models_dir=options.models_dir, task="generate")
    return open_checkpoint(config.model, replace(places, language_model_only=True), check_architecture)


def _build_tower(checkpoint: Checkpoint) -> Tower:
    try:
        return build_tower(checkpoint)
    except ModelLoadError as error:
        raise ModelLoadError(f"{error}, or use `language_model_only`") from None
