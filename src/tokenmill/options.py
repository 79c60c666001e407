"""The one options type that every front end fills."""

import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from tokenmill import validation
from tokenmill.errors import InvalidInputError

DEVICES = ("auto", "cpu", "cuda")
WEIGHT_FORMATS = ("stored", "int8", "int4")
KV_CACHE_DTYPES = ("auto", "f32", "f16", "u8")
DEFAULT_NUM_SEQS = 256
DEFAULT_GPU_MEMORY_UTILIZATION = 0.92

_COUNT_LIMITS = {
    "threads": 1024,
    "max_model_len": 2**24,
    "max_num_seqs": 2**16,
    "max_num_batched_tokens": 2**24,
    "kv_cache_memory_bytes": 2**50,
    "kv_cache_tokens": 2**40,
}
# Each of these options is refused unless it has one of the values that turn it off.
_NOT_BUILT: dict[str, tuple[object, ...]] = {
    "speculative_config": (None,),
    "lora_modules": (None, {}),
    "tensor_parallel_size": (1,),
    "pipeline_parallel_size": (1,),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """How a model is loaded and scheduled. None leaves a value to the engine."""

    device: str = "auto"
    weight_format: str = "stored"
    threads: int | None = None
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    enable_prefix_caching: bool = True
    enable_chunked_prefill: bool = True
    kv_cache_memory_bytes: int | None = None
    kv_cache_tokens: int | None = None
    kv_cache_dtype: str = "auto"
    gpu_memory_utilization: float | None = None
    tokenizer_config: str | os.PathLike[str] | None = None
    chat_template: str | os.PathLike[str] | None = None
    tool_parser: str = "auto"
    reasoning_parser: str = "auto"
    enable_tool_guided_generation: bool = False
    revision: str | None = None
    download_dir: str | os.PathLike[str] | None = None
    speculative_config: Mapping[str, Any] | None = None
    lora_modules: Mapping[str, Any] | None = None
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        names = [field.name for field in fields(cls)]
        for name in keywords:
            if name not in names:
                likely = difflib.get_close_matches(name, names, n=1)
                hint = f"did you mean {likely[0]}?" if likely else f"they are {', '.join(names)}"
                raise InvalidInputError(name, f"is not an option; {hint}")
        return cls(**keywords)

    @property
    def fixes_kv_cache(self) -> bool:
        return bool(self.kv_cache_memory_bytes or self.kv_cache_tokens)

    def __post_init__(self) -> None:
        validation.one_of("device", self.device, DEVICES)
        validation.one_of("weight_format", self.weight_format, WEIGHT_FORMATS)
        validation.one_of("kv_cache_dtype", self.kv_cache_dtype, KV_CACHE_DTYPES)
        validation.boolean("enable_prefix_caching", self.enable_prefix_caching)
        validation.boolean("enable_chunked_prefill", self.enable_chunked_prefill)
        validation.boolean("enable_tool_guided_generation", self.enable_tool_guided_generation)
        for name, limit in _COUNT_LIMITS.items():
            if (count := getattr(self, name)) is not None:
                object.__setattr__(self, name, validation.integer(name, count, 1, limit))
        if self.gpu_memory_utilization is not None:
            validation.number("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, above=True)
        if self.kv_cache_tokens and self.kv_cache_memory_bytes:
            raise InvalidInputError("kv_cache_tokens", "sizes the KV cache, and so does a size in bytes; give one")
        for name in ("tokenizer_config", "chat_template", "download_dir"):
            if not isinstance(getattr(self, name), str | os.PathLike | None):
                validation.refuse(name, "a path", getattr(self, name))
        if not isinstance(self.revision, str | None):
            validation.refuse("revision", "a branch, a tag or a commit", self.revision)
        for name, off in _NOT_BUILT.items():
            if getattr(self, name) not in off:
                raise InvalidInputError(name, "is not supported in this version; leave it out")
