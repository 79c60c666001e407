"""Parses `speculative_config`. Its keys are vLLM's, apart from a draft model's `weight_format`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from tokenmill import validation
from tokenmill.errors import InvalidInputError

MAX_DRAFT_TOKENS = 64
MAX_NGRAM = 64
_LOOKUP_TOKENS = 5

_KEYS_BY_METHOD = {
    "ngram": ("prompt_lookup_min", "prompt_lookup_max"),
    "draft_model": ("model", "weight_format"),
    "mtp": (),
}
# Only vLLM's defaults are accepted for these, since our answer is always the same as without speculation.
_FIXED_KEYS = {"draft_sample_method": "greedy", "rejection_sample_method": "standard"}


@dataclass(frozen=True)
class SpeculativeConfig:
    method: str
    max_tokens: int  # that are drafted in one step
    lookup_min: int = _LOOKUP_TOKENS
    lookup_max: int = _LOOKUP_TOKENS
    model: str | os.PathLike[str] = ""
    weight_format: str | None = None

    @classmethod
    def parse(cls, config: Mapping[str, object], weight_formats: tuple[str, ...]) -> Self:
        try:
            return cls._parse({key: value for key, value in config.items() if value is not None}, weight_formats)
        except InvalidInputError as error:
            raise InvalidInputError("speculative_config", f"is wrong: {error}") from None

    @classmethod
    def _parse(cls, values: Mapping[str, object], weight_formats: tuple[str, ...]) -> Self:
        implied_method = "draft_model" if values.get("model") else None
        method = validation.one_of("method", values.get("method", implied_method), _KEYS_BY_METHOD)
        keys = ("method", "num_speculative_tokens", *_KEYS_BY_METHOD[method])
        for key, value in values.items():
            if key in _FIXED_KEYS:
                validation.one_of(key, value, [_FIXED_KEYS[key]])
            elif key not in keys:
                raise InvalidInputError(str(key), f"is not supported with {method}", f"its keys are {', '.join(keys)}")

        def count(key: str, default: object, high: int) -> int:
            return validation.integer(key, values.get(key, default), 1, high)

        max_tokens = count("num_speculative_tokens", 1 if method == "mtp" else None, MAX_DRAFT_TOKENS)
        longest = count("prompt_lookup_max", count("prompt_lookup_min", _LOOKUP_TOKENS, MAX_NGRAM), MAX_NGRAM)
        shortest = count("prompt_lookup_min", longest, longest)
        model = values.get("model", "")
        if not isinstance(model, str | os.PathLike) or (method == "draft_model" and not model):
            validation.refuse("model", "the draft's path or Hub id", values.get("model"))
        weight_format = None
        if "weight_format" in values:
            weight_format = validation.one_of("weight_format", values["weight_format"], weight_formats)
        return cls(method, max_tokens, shortest, longest, model, weight_format)
