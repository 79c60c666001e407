"""What a model's own files say about generation."""

import logging
from typing import Any

from tokenmill.checkpoint.checkpoint import Checkpoint
from tokenmill.checkpoint.config import Config
from tokenmill.sampling_params import SamplingParams
from tokenmill.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_FIELD_OF_KEY = {
    "max_new_tokens": "max_tokens",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
}
# Settings that give no default here, each with the value at which it changes nothing.
_NOT_APPLIED = {
    **dict.fromkeys(("num_beams", "typical_p", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "penalty_alpha"), 0),
    **dict.fromkeys(("stop_strings", "suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias")),
}


def sampling_defaults(generation_config: Config) -> dict[str, Any]:
    defaults = {field: generation_config.get(key) for key, field in _FIELD_OF_KEY.items()}
    if not generation_config.flag("do_sample", True):
        defaults["temperature"] = 0
    if ignored := [key for key, neutral in _NOT_APPLIED.items() if (generation_config.get(key) or neutral) != neutral]:
        logger.warning("%s: these settings are not applied: %s", generation_config.source, ", ".join(ignored))
    with generation_config.blamed():
        SamplingParams(**defaults)
    return {field: value for field, value in defaults.items() if value is not None}


def eos_token_ids(checkpoint: Checkpoint, tokenizer: Tokenizer) -> frozenset[int]:
    """The files often disagree, and a model may use any id that one of them names."""
    configs = (checkpoint.config, checkpoint.config.section("text_config"), checkpoint.generation_config)
    ids = {token for config in configs for token in config.token_ids("eos_token_id")}
    if (own := tokenizer.id_of("eos_token")) is not None:
        ids.add(own)
    return frozenset(ids)
