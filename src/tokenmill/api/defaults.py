"""Reads the sampling defaults and the end-of-sequence tokens from a model's files."""

import logging
from collections.abc import Mapping
from typing import Any

from tokenmill.checkpoint.checkpoint import Checkpoint
from tokenmill.checkpoint.config import Config
from tokenmill.errors import InvalidInputError, ModelLoadError
from tokenmill.sampling_params import EXTRA_SAMPLERS, SamplingParams
from tokenmill.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_SAMPLING_ONLY = ("temperature", "top_k", "top_p", "min_p", "typical_p", "xtc_probability", "xtc_threshold")
_FIELD_OF_KEY = {"max_new_tokens": "max_tokens"} | {
    key: key for key in (*_SAMPLING_ONLY, "repetition_penalty", "repeat_last_n")
}
# Settings that give no default here, each with the value at which it changes nothing.
_NOT_APPLIED = {
    **dict.fromkeys(("num_beams", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "penalty_alpha"), 0),
    **dict.fromkeys(("stop_strings", "suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias")),
}
# Ollama's options by the field that each stands for, and those that are not built by their neutral values.
OLLAMA_OPTIONS = {"num_predict": "max_tokens", "repeat_penalty": "repetition_penalty"} | {
    key: key
    for key in (
        *(*_SAMPLING_ONLY, "top_n_sigma", "repeat_last_n", "presence_penalty", "frequency_penalty", "seed", "stop"),
        *("dry_multiplier", "dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
    )
}
OLLAMA_UNSUPPORTED = {"tfs_z": 1, "mirostat": 0}
_OLLAMA_WINDOW = 64


def sampling_defaults(generation_config: Config, *, has_extra_samplers: bool = True) -> dict[str, Any]:
    """Returns the defaults by field. A value that cannot be one is named in the log, and never stops a load."""
    is_greedy = str(generation_config.get("do_sample")).lower() in ("false", "0")
    ignored = [key for key, neutral in _NOT_APPLIED.items() if (generation_config.get(key) or neutral) != neutral]
    defaults = {}
    for key, field in _FIELD_OF_KEY.items():
        if key not in generation_config:
            continue
        value = _usable_value(field, generation_config.get(key))
        if value is not None and (has_extra_samplers or value == EXTRA_SAMPLERS.get(field, value)):
            defaults[field] = value
        elif not (is_greedy and key in _SAMPLING_ONLY):
            ignored.append(key)
    if is_greedy:
        defaults["temperature"] = 0
    if ignored:
        logger.warning("%s: these settings are not applied: %s", generation_config.source, ", ".join(ignored))
    return defaults


def modelfile_defaults(source: str, parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the defaults that an Ollama model's parameters give, by field."""
    values = {key: _usable_value(field, parameters[key]) for key, field in OLLAMA_OPTIONS.items() if key in parameters}
    ignored = [key for key, value in values.items() if value is None and parameters[key] not in (None, -1, -2)]
    ignored += [key for key, neutral in OLLAMA_UNSUPPORTED.items() if parameters.get(key, neutral) != neutral]
    if ignored:
        logger.warning("%s: these parameters are not applied: %s", source, ", ".join(ignored))
    return with_ollama_window({OLLAMA_OPTIONS[key]: value for key, value in values.items() if value is not None})


def with_ollama_window(values: dict[str, Any]) -> dict[str, Any]:
    """Adds the window that Ollama gives its penalties, if the sampling fields have a penalty and no window."""
    has_penalty = (
        values.get("repetition_penalty", 1) != 1 or values.get("presence_penalty") or values.get("frequency_penalty")
    )
    return {"repeat_last_n": _OLLAMA_WINDOW} | values if has_penalty else values


def _usable_value(field: str, value: Any) -> Any:
    """Returns the value as a request would have it, or None if it cannot serve as a default."""
    try:
        checked = getattr(SamplingParams(**{field: value}), field)
    except InvalidInputError:
        return None
    return None if field == "max_tokens" and not checked else checked


def eos_token_ids(checkpoint: Checkpoint, tokenizer: Tokenizer) -> frozenset[int]:
    """Returns the generation config's ids, the tokenizer's, and those of config.json that are special tokens.

    config.json often keeps the id of another vocabulary, which is ordinary text in this one.
    """
    ids = _eos_ids_in(checkpoint.generation_config)
    in_config = _eos_ids_in(checkpoint.config) | _eos_ids_in(checkpoint.config.section("text_config"))
    # Some fine-tunes add their end of turn without marking it special, and name it in config.json alone.
    trusted = tokenizer.special_ids if ids else tokenizer.backend.get_added_tokens_decoder().keys()
    ids |= in_config.intersection(trusted)
    if (named := tokenizer.id_of("eos_token")) is not None:
        ids.add(named)
    return frozenset(ids or in_config)


def _eos_ids_in(config: Config) -> set[int]:
    try:
        return set(config.token_ids("eos_token_id"))
    except ModelLoadError as error:
        logger.warning("%s; it is not applied", error)
        return set()
