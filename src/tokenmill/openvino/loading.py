"""Loads an IR folder, and builds the engine around it."""

import logging
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from tokenmill.checkpoint.adapter import StoredAdapter
from tokenmill.checkpoint.config import Config
from tokenmill.errors import ModelLoadError, how_to_install
from tokenmill.openvino.adapters import AdaptableLayers
from tokenmill.openvino.engine import OpenVinoEngine
from tokenmill.openvino.plan import make_plan
from tokenmill.options import Options
from tokenmill.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


def start_openvino(
    folder: Path,
    config: Config,
    draft_folder: Path | None,
    tokenizer: Tokenizer,
    options: Options,
    adapters: Sequence[StoredAdapter],
) -> OpenVinoEngine:
    if not find_spec("openvino_genai"):
        raise ModelLoadError(f"{folder} is OpenVINO IR, which needs openvino-genai; {how_to_install('openvino')}")
    plan = make_plan(folder.absolute(), config, draft_folder and draft_folder.absolute(), options)
    engine = OpenVinoEngine(plan, config, tokenizer, AdaptableLayers(folder, adapters))
    logger.info(
        "OpenVINO GenAI %s on %s, %s, %s, context %d",
        engine.version,
        plan.model.device,
        "continuous batching" if plan.model.scheduler else "stateful pipeline",
        "one request at a time" if plan.max_num_seqs == 1 else f"up to {plan.max_num_seqs} sequences",
        plan.limits.max_model_len,
    )
    if plan.speculation:
        logger.info("speculating by %s, up to %d tokens ahead", plan.speculation.method, plan.speculation.max_tokens)
    return engine
