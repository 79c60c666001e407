"""Defines the sampling parameters of a request, and checks them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from tokenmill import validation
from tokenmill.errors import InvalidInputError
from tokenmill.options import MAX_NGRAM
from tokenmill.workers import paced

MAX_CHOICES = 128
MAX_LOGPROBS = 1000
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_LENGTH = 128
MAX_BREAKERS = 64  # this and their length are llama.cpp's limits
MAX_BREAKER_LENGTH = 40
MAX_DRY_WINDOW = 2**15  # tokens; DRY searches them for each token, on the engine's thread
# The samplers that neither beam search nor OpenVINO has, each with the value at which it is off.
EXTRA_SAMPLERS = {"typical_p": 1, "top_n_sigma": 0, "xtc_probability": 0, "dry_multiplier": 0}
_DRY_BASE = 1.75
_RANDOM_SEED = -1  # as in vLLM and llama.cpp
_MIN_MASS = 1e-9  # the likeliest token always has more


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """Says what the answer must match. Give exactly one of the fields."""

    json: Mapping[str, Any] | str | None = None  # a schema, or its text
    json_object: bool = False
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # GBNF or Lark

    def __post_init__(self) -> None:
        validation.boolean("structured_outputs.json_object", self.json_object)
        constraints = [self.json, self.json_object or None, self.regex, self.choice, self.grammar]
        if sum(value is not None for value in constraints) != 1:
            cause = "must have one of json, json_object, regex, choice and grammar"
            raise InvalidInputError("structured_outputs", cause)
        validation.instance("structured_outputs.regex", self.regex, str | None, "text")
        validation.instance("structured_outputs.grammar", self.grammar, str | None, "text")
        field, expected = "structured_outputs.choice", "a list of at least one text"
        if self.choice is not None and not validation.list_of(field, self.choice, str, expected):
            validation.refuse(field, expected, self.choice)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Says how to generate. A field left as None takes its value from the model's generation_config.json.

    Where that is silent too, tokens are sampled from the model's own distribution, at temperature 1,
    until the model ends its answer or the context is full.
    """

    n: int = 1
    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    top_n_sigma: float | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repeat_last_n: int | None = None  # the penalties see only so many of the latest tokens, or all if it is -1
    dry_multiplier: float = 0.0
    dry_base: float = _DRY_BASE
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = 64  # -1 is the most, which is MAX_DRY_WINDOW
    dry_sequence_breakers: Sequence[str] = ("\n", ":", '"', "*")
    logit_bias: Mapping[int, float] | None = None
    bad_words: Sequence[str] | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    structured_outputs: StructuredOutputsParams | None = None
    best_of: int = 1  # above 1, the width of a beam search, whose best `n` are returned
    length_penalty: float = 1.0
    # These change how speculation drafts, and never the answer.
    num_assistant_tokens: int | None = None
    assistant_confidence_threshold: float | None = None
    max_ngram_size: int | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = validation.plain_number(getattr(self, field.name))
            checked = field.default if value is None else _CHECKS[field.name](field.name, value)
            object.__setattr__(self, field.name, checked)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            cause = f"is {self.min_tokens}, but must not exceed max_tokens, {self.max_tokens}"
            raise InvalidInputError("min_tokens", cause)
        if self.best_of > 1:
            self._check_beam_search()
        elif self.length_penalty != 1:
            raise InvalidInputError("length_penalty", "applies to beam search", "set best_of above 1, or leave it out")

    def _check_beam_search(self) -> None:
        if self.n > self.best_of:
            raise InvalidInputError("n", f"is {self.n}, but must not exceed best_of, {self.best_of}")
        for name in ("logit_bias", "structured_outputs", *extra_samplers_in(self)):
            if getattr(self, name):
                raise InvalidInputError(name, "cannot be used with beam search", "leave it out, or best_of")
        # Beams are chosen from the model's likeliest tokens, which nothing may overtake.
        for name, neutral in (("repetition_penalty", 1), ("presence_penalty", 0), ("frequency_penalty", 0)):
            if (getattr(self, name) or neutral) < neutral:
                raise InvalidInputError(name, f"must be at least {neutral} with beam search")


def extra_samplers_in(params: SamplingParams) -> list[str]:
    """Names the fields of `EXTRA_SAMPLERS` that are on."""
    return [name for name, off in EXTRA_SAMPLERS.items() if getattr(params, name) not in (None, off)]


def _strings(field: str, value: object, max_count: int, max_length: int) -> list[str]:
    texts = [value] if isinstance(value, str) else value
    if not isinstance(texts, Sequence) or len(texts) > max_count:
        validation.refuse(field, f"a string or a list of at most {max_count}", value)
    for text in texts:
        if not isinstance(text, str) or not 0 < len(text) <= max_length:
            validation.refuse(field, f"text of 1 to {max_length} characters", text)
    return list(texts)


def _breakers(field: str, value: object) -> tuple[str, ...]:
    """Checks DRY's breakers. A lone string is refused, since some clients send a list's JSON as one."""
    validation.instance(field, value, list | tuple, "a list of strings")
    return tuple(_strings(field, value, MAX_BREAKERS, MAX_BREAKER_LENGTH))


def _dry_base(field: str, value: object) -> float:
    """Checks DRY's base. As in llama.cpp, one below 1 stands for the default."""
    base = validation.number(field, value, 0, 100)
    return base if base >= 1 else _DRY_BASE


def _dry_window(field: str, value: object) -> int:
    """Checks DRY's window. A longer one is cut and not refused, since clients send their context's length."""
    window = validation.integer(field, value, -1)
    return MAX_DRY_WINDOW if window == -1 else min(window, MAX_DRY_WINDOW)


def _top_n_sigma(field: str, value: object) -> float:
    """Checks top_n_sigma, which llama.cpp's clients turn off with -1."""
    return max(validation.number(field, value, -1, 100), 0.0)


def _logit_bias(field: str, value: object) -> dict[int, float]:
    if isinstance(value, list) and all(_is_bias_pair(pair) for pair in value):
        value = {token: -100 if bias is False else bias for token, bias in value}
    if not isinstance(value, Mapping):
        validation.refuse(field, "a mapping from token id to bias", value)
    keys, biases = [], []
    for key, bias in paced(value.items()):
        # JSON can only spell a key as a string.
        keys.append(int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key)
        biases.append(validation.number(field, bias, -100, 100))
    return dict(zip(validation.token_ids(field, keys), biases, strict=True))


def _is_bias_pair(pair: object) -> bool:
    """Tells whether this is llama.cpp's [token id, bias], in which a bias of false bans the token."""
    return isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], int)


def _mass(field: str, value: object) -> float:
    """Checks top_p or typical_p, and makes 0 keep only one token."""
    return max(validation.number(field, value, 0, 1), _MIN_MASS)


def _seed(field: str, value: object) -> int | None:
    seed = validation.integer(field, value, -(2**63), 2**64 - 1)
    return None if seed == _RANDOM_SEED else seed


def _structured_outputs(field: str, value: object) -> StructuredOutputsParams:
    """Checks structured outputs, which may also be given as a dict of their fields."""
    if isinstance(value, StructuredOutputsParams):
        return value
    if not isinstance(value, Mapping):
        validation.refuse(field, "a StructuredOutputsParams, or a dict of its fields", value)
    constraints = {name: item for name, item in value.items() if item is not None and item is not False}
    for name in constraints:
        validation.one_of(field, name, [known.name for known in fields(StructuredOutputsParams)])
    return StructuredOutputsParams(**constraints)


_CHECKS: dict[str, Callable[[str, Any], object]] = {
    "n": partial(validation.integer, low=1, high=MAX_CHOICES),
    "max_tokens": partial(validation.integer, low=0, high=2**63 - 1),
    "min_tokens": partial(validation.integer, low=0),
    "temperature": partial(validation.number, low=0, high=100),
    "top_k": partial(validation.integer, low=-1),
    "top_p": _mass,
    "min_p": partial(validation.number, low=0, high=1),
    "typical_p": _mass,
    "top_n_sigma": _top_n_sigma,
    "xtc_probability": partial(validation.number, low=0, high=1),
    "xtc_threshold": partial(validation.number, low=0, high=1),
    "repetition_penalty": partial(validation.number, low=0.01, high=100),
    "presence_penalty": partial(validation.number, low=-2, high=2),
    "frequency_penalty": partial(validation.number, low=-2, high=2),
    "repeat_last_n": partial(validation.integer, low=-1),
    "dry_multiplier": partial(validation.number, low=0, high=100),
    "dry_base": _dry_base,
    "dry_allowed_length": partial(validation.integer, low=0),
    "dry_penalty_last_n": _dry_window,
    "dry_sequence_breakers": _breakers,
    "logit_bias": _logit_bias,
    "bad_words": partial(_strings, max_count=MAX_BAD_WORDS, max_length=MAX_BAD_WORD_LENGTH),
    "seed": _seed,
    "stop": partial(_strings, max_count=MAX_STOP_STRINGS, max_length=MAX_STOP_LENGTH),
    "stop_token_ids": validation.token_ids,
    "ignore_eos": validation.boolean,
    "include_stop_str_in_output": validation.boolean,
    "skip_special_tokens": validation.boolean,
    "logprobs": partial(validation.integer, low=0, high=MAX_LOGPROBS),
    "prompt_logprobs": partial(validation.integer, low=0, high=MAX_LOGPROBS),
    "structured_outputs": _structured_outputs,
    "best_of": partial(validation.integer, low=1, high=MAX_CHOICES),
    "length_penalty": partial(validation.number, low=-10, high=10),
    "num_assistant_tokens": partial(validation.integer, low=0),
    "assistant_confidence_threshold": partial(validation.number, low=0, high=1),
    "max_ngram_size": partial(validation.integer, low=1, high=MAX_NGRAM),
}
