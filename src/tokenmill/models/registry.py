"""Finds the family that a checkpoint belongs to."""

import logging
from collections.abc import Callable

from tokenmill.backends.ops import Model
from tokenmill.checkpoint.checkpoint import Checkpoint
from tokenmill.checkpoint.config import Config
from tokenmill.models import llama
from tokenmill.models.blocks import Scope

logger = logging.getLogger(__name__)

# By `architectures`, with the `model_type` that stands in where that is absent.
_FAMILIES: dict[str, tuple[str, Callable[[Config, Scope], Model]]] = {
    "LlamaForCausalLM": ("llama", llama.build),
}


def build_model(checkpoint: Checkpoint) -> Model:
    config = checkpoint.config
    if "quantization_config" in config:
        config.fail("quantization_config is not supported; use the model's BF16, F16 or F32 checkpoint")
    model = _find_family(config)(config, Scope(checkpoint.tensors))
    if unused := sorted(name for name in checkpoint.tensors.unused if not name.endswith(".inv_freq")):
        logger.warning("the config gives no use to %d of the tensors, such as %r", len(unused), unused[0])
    return model


def _find_family(config: Config) -> Callable[[Config, Scope], Model]:
    named = config.get("architectures") or config.get("model_type")
    names = [str(name) for name in (named if isinstance(named, list) else [named])]
    for architecture, (model_type, build) in _FAMILIES.items():
        if {architecture.lower(), model_type} & {name.lower() for name in names}:
            return build
    if named is None:
        config.fail("architectures and model_type are both missing; check that this is a model's config")
    config.fail(f"the architecture {names[0]!r} is not supported; use one of: {', '.join(_FAMILIES)}")
