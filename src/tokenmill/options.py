"""Defines the options for loading and scheduling a model, which every front end fills in."""

import difflib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from tokenmill import validation
from tokenmill.errors import InvalidInputError

DEVICES = ("auto", "cpu", "cuda")
WEIGHT_FORMATS = ("stored", "int8", "int4")
KV_CACHE_DTYPES = ("auto", "f32", "f16", "i16", "u8")
TASKS = ("auto", "generate", "embed", "score")
POOLING_TYPES = ("CLS", "MEAN", "LAST")
PIPELINE_TYPES = ("AUTO", "LM", "LM_CB", "VLM", "VLM_CB")
DEFAULT_NUM_SEQS = 256
DEFAULT_DRAFT_TOKENS = 15  # at most, without a speculative config
DEFAULT_PREFIX_CACHE_DISK = 10 * 2**30  # of the commands that run for long
DEFAULT_GPU_MEMORY_UTILIZATION = 0.92
MAX_ADAPTER_NAME = 256
MAX_RANKS = 256  # for tensor parallelism, and for pipeline parallelism
_MAX_IMAGES = 64
_DRAFT_OPTIONS = (
    "target_device",
    "max_num_seqs",
    "max_num_batched_tokens",
    "kv_cache_memory_bytes",
    "enable_chunked_prefill",
)
_DRAFT_TOKENS = 5  # for draft_source_model

_SWITCHES = (
    "enable_prefix_caching",
    "enable_speculation",
    "enable_chunked_prefill",
    "enable_tool_guided_generation",
    "language_model_only",
)
_PATHS = (
    *("tokenizer_config", "chat_template", "download_dir", "draft_source_model"),
    *("mmproj", "allowed_local_media_path"),
)
_DICTS = (
    *("plugin_config", "draft_options", "limit_mm_per_prompt", "mm_processor_kwargs"),
    *("speculative_config", "pooler_config"),
)
_COUNT_LIMITS = {
    "threads": 1024,
    "max_model_len": 2**24,
    "max_prompt_len": 2**24,
    "max_num_seqs": 2**16,
    "max_num_batched_tokens": 2**24,
    "kv_cache_memory_bytes": 2**50,
    "kv_cache_tokens": 2**40,
    "best_of_limit": 128,
    "tensor_parallel_size": MAX_RANKS,
    "pipeline_parallel_size": MAX_RANKS,
}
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


class AdapterSource(NamedTuple):
    path: str | os.PathLike[str]
    alpha: float = 1  # multiplies the adapter's own scale

    @classmethod
    def parse(cls, field: str, name: object, source: object) -> Self:
        if not (isinstance(name, str) and 0 < len(name) <= MAX_ADAPTER_NAME and name.isprintable()):
            validation.refuse(field, f"named by 1 to {MAX_ADAPTER_NAME} printable characters", name)
        values = source if isinstance(source, Mapping) else {"path": source}
        match values:
            case {"path": str() | os.PathLike() as path, **others} if path and others.keys() <= {"alpha"}:
                return cls(path, validation.number(field, others.get("alpha", 1), -1000, 1000))
        validation.refuse(field, "a path, or a dict of path and alpha, for each name", source)


@dataclass(frozen=True)
class SpeculativeConfig:
    """Holds a parsed `speculative_config`. Its keys are vLLM's, apart from a draft model's `weight_format`."""

    method: str
    max_tokens: int  # that are drafted in one step
    lookup_min: int = _LOOKUP_TOKENS
    lookup_max: int = _LOOKUP_TOKENS
    model: str | os.PathLike[str] = ""
    weight_format: str | None = None

    @classmethod
    def parse(cls, config: Mapping[str, object]) -> Self:
        try:
            return cls._parse({key: value for key, value in config.items() if value is not None})
        except InvalidInputError as error:
            raise InvalidInputError("speculative_config", f"is wrong: {error}") from None

    @classmethod
    def _parse(cls, values: Mapping[str, object]) -> Self:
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
            weight_format = validation.one_of("weight_format", values["weight_format"], WEIGHT_FORMATS)
        return cls(method, max_tokens, shortest, longest, model, weight_format)


class PoolerConfig(NamedTuple):
    """Holds a parsed `pooler_config`, which outranks a model's files. Its keys are vLLM's."""

    pooling_type: str | None = None
    use_activation: bool | None = None  # an embedding is normalized, or a score goes through a sigmoid

    @classmethod
    def parse(cls, config: Mapping[str, object]) -> Self:
        values = {"use_activation" if key == "normalize" else key: value for key, value in config.items()}
        for key in values:
            validation.one_of("pooler_config's key", key, (*cls._fields, "normalize"))
        name, use = values.get("pooling_type"), values.get("use_activation")
        name = name.upper() if isinstance(name, str) else name
        return cls(
            None if name is None else validation.one_of("pooler_config's pooling_type", name, POOLING_TYPES),
            None if use is None else validation.boolean("pooler_config's use_activation", use),
        )


@dataclass(frozen=True, kw_only=True)
class Options:
    """Says how a model is loaded and scheduled. None leaves a value to the engine."""

    task: str = "auto"
    pooler_config: Mapping[str, Any] | None = None
    device: str = "auto"
    weight_format: str = "stored"
    threads: int | None = None
    max_model_len: int | None = None
    max_prompt_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    enable_prefix_caching: bool = True
    prefix_cache_disk: int = 0  # the cap in bytes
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
    models_dir: Sequence[str | os.PathLike[str]] | None = None
    enable_speculation: bool = True
    speculative_config: Mapping[str, Any] | None = None
    draft_source_model: str | os.PathLike[str] | None = None
    lora_modules: Mapping[str, Any] | None = None
    best_of_limit: int = 20
    pipeline_type: str = "AUTO"
    language_model_only: bool = False
    mmproj: str | os.PathLike[str] | None = None
    limit_mm_per_prompt: Mapping[str, int] | None = None
    mm_processor_kwargs: Mapping[str, Any] | None = None
    allowed_media_domains: Sequence[str] | None = None
    allowed_local_media_path: str | os.PathLike[str] | None = None
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    ray_address: str | None = None
    # For models that OpenVINO runs.
    target_device: str | None = None
    plugin_config: Mapping[str, Any] | None = None
    draft_options: Mapping[str, Any] | None = None  # the draft model's options, where they differ

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        names = [field.name for field in fields(cls)]
        for name in keywords:
            if name not in names:
                likely = difflib.get_close_matches(name, names, n=1)
                hint = f"did you mean {likely[0]}?" if likely else f"they are {', '.join(names)}"
                raise InvalidInputError(name, "is not an option", hint)
        return cls(**keywords)

    @property
    def fixes_kv_cache(self) -> bool:
        return bool(self.kv_cache_memory_bytes or self.kv_cache_tokens)

    @property
    def num_ranks(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @cached_property
    def speculation(self) -> SpeculativeConfig | None:
        if self.draft_source_model and self.speculative_config is not None:
            raise InvalidInputError("draft_source_model", "is the short form of a speculative config", "give one")
        if self.draft_source_model:
            return SpeculativeConfig("draft_model", _DRAFT_TOKENS, model=self.draft_source_model)
        config = self.speculative_config
        return None if config is None else SpeculativeConfig.parse(config)

    def with_draft_format(self, weight_format: str) -> Self:
        config = self.speculative_config or {"model": self.draft_source_model, "num_speculative_tokens": _DRAFT_TOKENS}
        return replace(self, draft_source_model=None, speculative_config={**config, "weight_format": weight_format})

    @property
    def speculates_by_default(self) -> bool:
        """Tells whether the engine is to choose its own ways of drafting, which take only what is spare."""
        return self.enable_speculation and not self.speculation

    @property
    def max_draft_tokens(self) -> int:
        """Returns how many drafted tokens each sequence must have room for."""
        return self.speculation.max_tokens if self.speculation else 0

    @cached_property
    def pooler(self) -> PoolerConfig:
        return PoolerConfig.parse(self.pooler_config or {})

    @cached_property
    def max_images(self) -> int:
        limits = dict(self.limit_mm_per_prompt or {})
        max_images = validation.integer("limit_mm_per_prompt", limits.pop("image", _MAX_IMAGES), 0, 4096)
        if any(limits.values()):
            validation.refuse("limit_mm_per_prompt", "0 for all but image", limits)
        return max_images

    @property
    def wants_mmproj(self) -> bool:
        """Tells whether a GGUF model is to have a vision encoder, if there is one for it."""
        if self.language_model_only or not self.max_images or self.task in ("embed", "score"):
            return False
        return bool(self.mmproj) or not self.pipeline_type.startswith("LM")

    @cached_property
    def adapters(self) -> dict[str, AdapterSource]:
        sources = validation.instance("lora_modules", self.lora_modules, Mapping | None, "a dict from names to paths")
        return {name: AdapterSource.parse("lora_modules", name, source) for name, source in (sources or {}).items()}

    def __post_init__(self) -> None:
        validation.one_of("task", self.task, TASKS)
        validation.one_of("device", self.device, DEVICES)
        validation.one_of("weight_format", self.weight_format, WEIGHT_FORMATS)
        validation.one_of("kv_cache_dtype", self.kv_cache_dtype, KV_CACHE_DTYPES)
        validation.one_of("pipeline_type", self.pipeline_type, PIPELINE_TYPES)
        for name in _SWITCHES:
            validation.boolean(name, getattr(self, name))
        for name in _PATHS:
            validation.instance(name, getattr(self, name), str | os.PathLike | None, "a path")
        for name in _DICTS:
            validation.instance(name, getattr(self, name), Mapping | None, "a dict, or a JSON object")
        if isinstance(self.models_dir, str | os.PathLike):
            object.__setattr__(self, "models_dir", [self.models_dir])
        for folder in validation.instance("models_dir", self.models_dir or (), list | tuple, "a list of folders"):
            validation.instance("models_dir", folder, str | os.PathLike, "a list of folders")
        validation.instance("revision", self.revision, str | None, "a branch, a tag or a commit")
        validation.instance("target_device", self.target_device, str | None, "a name such as CPU, GPU.1 or NPU")
        for name, limit in _COUNT_LIMITS.items():
            count, default = getattr(self, name), getattr(Options, name)
            if count is not None or default is not None:
                object.__setattr__(self, name, validation.integer(name, count, 1, limit))
        disk_bytes = validation.integer("prefix_cache_disk", self.prefix_cache_disk, 0, 2**50)
        object.__setattr__(self, "prefix_cache_disk", disk_bytes)
        if self.gpu_memory_utilization is not None:
            validation.number("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, above=True)
        if self.kv_cache_tokens and self.kv_cache_memory_bytes:
            raise InvalidInputError("kv_cache_tokens", "sizes the KV cache, and so does a size in bytes", "give one")
        if not isinstance(self.ray_address, str | None) or "://" in (self.ray_address or ""):
            validation.refuse("ray_address", "auto, or the HOST:PORT of a Ray cluster's head", self.ray_address)
        expected = "a list of host names, or of `all`"
        hosts = validation.list_of("allowed_media_domains", self.allowed_media_domains or (), str, expected)
        if any("/" in host for host in hosts):
            validation.refuse("allowed_media_domains", expected, hosts)
        for name in self.draft_options or ():
            validation.one_of("draft_options", name, _DRAFT_OPTIONS)
        if self.draft_options:
            replace(self, draft_options=None, **self.draft_options)
        _ = self.speculation, self.adapters, self.max_images, self.pooler
