"""Starts the kind of engine that a checkpoint needs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tokenmill.checkpoint.adapter import StoredAdapter
from tokenmill.checkpoint.checkpoint import Checkpoint
from tokenmill.engine.loading import start_local_engine
from tokenmill.engine.model_set import open_draft
from tokenmill.engine.protocol import Engine
from tokenmill.errors import ModelLoadError
from tokenmill.openvino.kinds import check_draft_kind, check_kind
from tokenmill.options import Options
from tokenmill.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenmill.vision.processors import Processor


def start_engine(
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    options: Options,
    adapters: Sequence[StoredAdapter] = (),
    processor: "Processor | None" = None,
    tenants: int = 1,
) -> Engine:
    """Returns OpenVINO's engine for an IR folder, and otherwise tokenmill's. `adapters` will be loaded next."""
    check_kind(checkpoint, options)
    if draft := open_draft(options):
        _check_draft(checkpoint, draft, tokenizer)
    if folder := checkpoint.ir_folder:
        from tokenmill.openvino.loading import start_openvino

        draft_folder = draft.ir_folder if draft else None
        return start_openvino(folder, checkpoint.config, draft_folder, tokenizer, options, adapters)
    return start_local_engine(checkpoint, draft, tokenizer, options, processor, tenants)


def _check_draft(checkpoint: Checkpoint, draft: Checkpoint, tokenizer: Tokenizer) -> None:
    check_draft_kind(checkpoint, draft)
    if difference := tokenizer.difference_from(Tokenizer(draft)):
        raise ModelLoadError(
            f"the draft {draft.name} has another vocabulary than {checkpoint.name}: {difference}; "
            "choose a draft of the same family, or use ngram"
        )
