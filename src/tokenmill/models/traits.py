"""Tells what a model is for and how it reads its input, without building it."""

import re

from tokenmill.checkpoint.checkpoint import Checkpoint
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.openvino import gives_hidden_states
from tokenmill.models.families import (
    bert,
)
from tokenmill.models.registry import CLASSIFIER, FAMILIES, architectures_of, find_family, text_config
from tokenmill.models.scope import Scope


def detect_task(checkpoint: Checkpoint) -> str:
    """Returns what a model is for, where neither the options nor its pooling files say."""
    config = checkpoint.config
    if _names_head(config, CLASSIFIER):
        return "score"
    if checkpoint.ir_folder:
        return "embed" if gives_hidden_states(checkpoint.ir_folder) else "generate"
    text = text_config(config)
    family = find_family(text)
    if family.is_encoder or text.values.get("use_bidirectional_attention") is True:
        return "embed"
    if _names_head(config, "(?<!LMHead)Model") and "lm_head.weight" not in checkpoint.tensors:
        return "generate" if family(text, Scope(checkpoint.tensors)).can_tie_head else "embed"
    return "generate"


def attends_both_ways(config: Config) -> bool:
    """Tells whether a model is an encoder. One of no known family is taken for one, unless it has an LM head."""
    config = text_config(config)
    if config.values.get("use_bidirectional_attention") is True or config.values.get("is_causal") is False:
        return True
    known = [FAMILIES[name][1] for name in architectures_of(config) if name in FAMILIES]
    return known[0].is_encoder if known else not _names_head(config, "ForCausalLM")


def count_unused_positions(config: Config) -> int:
    """Returns how many of max_position_embeddings come before the first token's, as they do in RoBERTa."""
    is_roberta = any(
        issubclass(FAMILIES[name][1], bert.XlmRoberta) for name in architectures_of(config) if name in FAMILIES
    )
    return config.count("pad_token_id", 1) + 1 if is_roberta or config.get("model_type") == "mpnet" else 0


def stated_context(config: Config) -> int:
    """Returns the context length that a config gives, without building the model, or 0 if it gives none."""
    values = text_config(config).values
    length = values.get("max_position_embeddings", values.get("n_positions"))
    return length if isinstance(length, int) else 0


def _names_head(config: Config, pattern: str) -> bool:
    """Tells whether the name of the config's class ends as the pattern says."""
    return bool(re.search(rf"{pattern}\b", str(config.get("architectures")), re.IGNORECASE))
