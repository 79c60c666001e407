"""What a model's own files say about generation."""

from typing import Any

from tokenmill.checkpoint.checkpoint import Checkpoint
from tokenmill.checkpoint.config import Config
from tokenmill.sampling_params import SamplingParams
from tokenmill.text.tokenizer import Tokenizer

_FIELD_OF_KEY = {
    "max_new_tokens": "max_tokens",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
}


def sampling_defaults(generation_config: Config) -> dict[str, Any]:
    defaults = {field: generation_config.get(key) for key, field in _FIELD_OF_KEY.items()}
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
