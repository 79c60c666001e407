"""Translates the fields of vllm.h's structs to options and sampling parameters."""

import logging
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tokenmill import validation
from tokenmill.errors import InvalidInputError
from tokenmill.options import DEFAULT_GPU_MEMORY_UTILIZATION, DEVICES, Options
from tokenmill.sampling_params import SamplingParams
from tokenmill.spelling import Spelling
from tokenmill.text.output.parsers import check_names

logger = logging.getLogger(__name__)

_Value = TypeVar("_Value")
_BLOCK_SIZE = 32
_COUNTS = ("max_model_len", "max_num_seqs", "max_num_batched_tokens")
_REALS = ("top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")
# The names of the fields in vllm.h.
C_NAMES = Spelling(
    {"tokenizer_config": "tokenizer_config_path", "prompt_token_ids": "prompt_tokens", "kv_cache_tokens": "num_blocks"},
    default=str,
)
STRUCTURED_NAMES = {"structured_outputs.": "structured_", "structured_outputs": "structured_*"}


class Struct:
    """Holds a C struct that was sent as alternating names and values.

    A NULL string is absent, and a list repeats its name.
    """

    def __init__(self, parts: Sequence[bytes]) -> None:
        self._values: dict[str, list[bytes]] = {}
        for name, value in zip(parts[::2], parts[1::2], strict=True):
            self._values.setdefault(name.decode(), []).append(value)

    def texts(self, name: str) -> list[str]:
        return [value.decode(errors="replace") for value in self._values.get(name, ())]

    def text(self, name: str) -> str:
        return "".join(self.texts(name))

    def path(self, name: str) -> str:
        return os.fsdecode(b"".join(self._values.get(name, ())))

    def count(self, name: str) -> int | None:
        return max(int(self.text(name)), 0) or None

    def pick(self, name: str, meanings: Sequence[_Value]) -> _Value:
        return meanings[validation.integer(name, int(self.text(name)), 0, len(meanings) - 1)]


@dataclass(frozen=True)
class ModelParams:
    path: str
    options: Options
    has_priorities: bool
    parser_error: InvalidInputError | None  # vllm.cpp raises it from chat calls, and still completes prompts


def model_params(struct: Struct) -> ModelParams:
    if not (path := struct.path("model_path")):
        raise InvalidInputError("model_path", "is empty", "name a folder, a GGUF file or a Hub id")
    if struct.text("kv_transfer_config"):
        raise InvalidInputError("kv_transfer_config", "is not supported", "leave it NULL")
    policy = struct.text("scheduling_policy").lower() or "fcfs"
    if validation.one_of("scheduling_policy", policy, ("fcfs", "priority", "lpm")) == "lpm":
        logger.warning("scheduling_policy lpm has no effect: requests start in order, and share prefixes all the same")
    if struct.pick("enable_jump_forward", (False, False, True)):
        logger.warning("enable_jump_forward has no effect: forced tokens never take a step of their own")
    values: dict[str, Any] = {name: struct.count(name) for name in _COUNTS}
    parsers = {name: struct.text(name).lower() or "auto" for name in ("tool_parser", "reasoning_parser")}
    parser_error = None
    try:
        check_names(**parsers)
        values |= parsers
    except InvalidInputError as error:
        parser_error = error
    utilization = float(struct.text("gpu_memory_utilization"))
    options = Options(
        device=struct.pick("device", DEVICES),
        tokenizer_config=struct.path("tokenizer_config_path") or None,
        speculative_config=validation.json_object("speculative_config", struct.text("speculative_config")),
        enable_prefix_caching=struct.pick("enable_prefix_caching", (True, True, False)),
        enable_tool_guided_generation=True,
        gpu_memory_utilization=None if utilization in (0, DEFAULT_GPU_MEMORY_UTILIZATION) else utilization,
        **values | _cache_size(struct),
    )
    return ModelParams(path, options, policy == "priority", parser_error)


def sampling_params(struct: Struct) -> SamplingParams:
    structured = {name: struct.text(f"structured_{name}") or None for name in ("json", "regex", "grammar")} | {
        "choice": struct.texts("structured_choice") or None,
        "json_object": struct.text("structured_json_object") != "0",
    }
    values: dict[str, Any] = {name: float(struct.text(name)) for name in _REALS}
    values["structured_outputs"] = structured if any(structured.values()) else None
    return SamplingParams(
        temperature=max(float(struct.text("temperature")), 0),
        top_k=int(struct.text("top_k")),
        max_tokens=struct.count("max_tokens") or sys.maxsize,
        min_tokens=int(struct.text("min_tokens")),
        seed=int(seed) if (seed := struct.text("seed")) else None,
        ignore_eos=struct.text("ignore_eos") != "0",
        stop=struct.texts("stop"),
        **values,
    )


def _cache_size(struct: Struct) -> dict[str, Any]:
    if blocks := struct.count("num_blocks"):
        return {"kv_cache_tokens": blocks * (struct.count("block_size") or _BLOCK_SIZE)}
    return {"kv_cache_memory_bytes": struct.count("kv_cache_memory_bytes")}
