"""Translates a graph to our options by OVMS's rules, and loads its model."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tokenmill import validation
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.openvino import is_ir
from tokenmill.checkpoint.sentence_transformers import has_pooling_files
from tokenmill.compat.ovms import plugin_config
from tokenmill.compat.ovms.graph import EMBEDDINGS, RERANK, TASKS, WEIGHT_FORMAT, Graph
from tokenmill.errors import InvalidInputError, ModelLoadError
from tokenmill.models.traits import attends_both_ways
from tokenmill.options import DEFAULT_NUM_SEQS, Options
from tokenmill.server.model_plans import load_where_suited
from tokenmill.server.served_model import ServedModel
from tokenmill.spelling import Spelling

logger = logging.getLogger(__name__)

_Values = dict[str, Any]

_STEP_TOKENS = 256
_TOP_K = 40
_DRAFT = {"num_speculative_tokens": 5}
_LOOKUP = _DRAFT | {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3}
_SAME_NAMES = ("pipeline_type", "best_of_limit", "enable_tool_guided_generation")
_SCHEDULING = {
    "max_num_seqs": "max_num_seqs",
    "max_num_batched_tokens": "max_num_batched_tokens",
    "dynamic_split_fuse": "enable_chunked_prefill",
    "cache_size": "kv_cache_memory_bytes",
}
_WITHOUT_EFFECT = ("cache_interval_multiplier", "chat_template_mode", "draft_block_size")
_GRAPH_NAMES = Spelling(
    {ours: theirs for theirs, ours in _SCHEDULING.items()}
    | {"kv_cache_dtype": "KV_CACHE_PRECISION", "lora_modules": "lora_adapter", "target_device": "device"}
    | dict.fromkeys(("tensor_parallel_size", "pipeline_parallel_size"), "MODEL_DISTRIBUTION_POLICY's device count")
)


@dataclass(frozen=True)
class ServerOptions:
    """Holds what the command line sets for every model."""

    options: Mapping[str, Any] = field(default_factory=dict)  # these outrank a graph's
    max_tokens_limit: int | None = None
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    has_ovms_defaults: bool = False
    cache_dir: str | None = None
    finds_names: bool = False  # a base_path that is no folder may be a Hub id or a local model's name


def load_servable(name: str, graph: Graph, server: ServerOptions) -> ServedModel:
    path, _, notices = translate(graph, server)
    if notices:
        logger.info("%s: these have no effect here: %s", graph.source, ", ".join(notices))
    try:
        loaded = load_where_suited(
            path, lambda shared: translate(graph, replace(server, options=shared))[1], server.options
        )
    except (InvalidInputError, ModelLoadError) as error:
        graph.fail(_GRAPH_NAMES.explain(error))
    if server.has_ovms_defaults:  # OVMS ignores do_sample
        temperature = loaded.generation_config.get("temperature")
        defaults = {"top_k": _TOP_K, **loaded.sampling_defaults, "temperature": temperature}
        loaded.sampling_defaults = {key: value for key, value in defaults.items() if value is not None}
    limit = server.max_tokens_limit or graph.options.get("max_tokens_limit")
    try:
        # The flag caps a request, as it does for one model. A graph's own limit refuses it, as in OVMS.
        caps = server.max_tokens_limit is not None
        served = ServedModel(loaded, [name], limit, server.template_variables, caps_max_tokens=caps)
        max_chunks = graph.options.get("max_allowed_chunks", served.max_chunks)
        return replace(served, truncates=graph.options.get("truncate", False), max_chunks=max_chunks)
    except InvalidInputError as error:
        loaded.engine.close()
        graph.fail(_GRAPH_NAMES.explain(error))


def translate(graph: Graph, server: ServerOptions) -> tuple[Path | str, Options, list[str]]:
    """Returns the model's path or name, its options, and the names of the settings that have no effect."""
    settings = graph.options
    named = settings.get("models_path")
    path = Path(named or "") if graph.model_name else _existing(graph, "models_path", named)
    notices = [name for name in _WITHOUT_EFFECT if name in settings]
    notices += [name for name, value in graph.notes.items() if name != WEIGHT_FORMAT and value != "AUTO"]
    try:
        for name in ("max_tokens_limit", "max_allowed_chunks"):
            validation.integer(name, settings.get(name, 1), 1, 2**32)
        plugin = plugin_config.parse_plugin_config(settings.get("plugin_config", ""))
        if graph.task in (EMBEDDINGS, RERANK):
            values, settings = _for_pooling(graph, path), {"device": settings.get("target_device", "")}
        else:
            values = _for_generation(graph, plugin, notices)
        values["task"] = TASKS[graph.task].ours if graph.task else "auto"
        values["weight_format"] = graph.notes.get(WEIGHT_FORMAT, "stored")
        engine_options = _for_openvino if is_ir(path) else _for_native_engine
        values |= engine_options(settings, plugin, server, notices)
        return graph.model_name or path, Options(**values | dict(server.options)), notices
    except InvalidInputError as error:
        graph.fail(_GRAPH_NAMES.explain(error))


def _for_generation(graph: Graph, plugin: _Values, notices: list[str]) -> _Values:
    settings = graph.options
    values = {name: settings[name] for name in _SAME_NAMES if name in settings}
    values |= {
        name: settings[name].strip().lower() for name in ("tool_parser", "reasoning_parser") if settings.get(name)
    }
    values |= {
        "enable_prefix_caching": settings.get("enable_prefix_caching", False),
        "max_prompt_len": plugin_config.take_prompt_limit(plugin),
        "speculative_config": _speculation(graph, plugin_config.take_prompt_lookup(plugin)),
        "lora_modules": _adapters(graph),
    }
    return values | _scheduling(settings, notices)


def _for_pooling(graph: Graph, path: Path) -> _Values:
    settings = graph.options
    if graph.task == RERANK:
        return {"max_model_len": settings.get("max_position_embeddings")}
    pooling_type = settings.get("pooling")
    if not pooling_type and path.is_dir() and not has_pooling_files(path) and (path / "config.json").exists():
        pooling_type = "CLS" if attends_both_ways(Config.read(path / "config.json")) else None
    return {"pooler_config": {"pooling_type": pooling_type, "normalize": settings.get("normalize_embeddings", True)}}


def _existing(graph: Graph, option: str, path: str | None) -> Path:
    if not path:
        graph.fail(f"{option} is missing; add it")
    try:
        return (graph.folder / path).resolve(strict=True)
    except (OSError, ValueError, RuntimeError):
        graph.fail(f"{option} is {path!r}, and {graph.folder / path} does not exist; paths are relative to the graph")


def _speculation(graph: Graph, prompt_lookup: bool) -> Mapping[str, object] | None:
    settings = graph.options
    if settings.get("draft_eagle3_mode"):
        graph.fail("draft_eagle3_mode is not supported; use an ordinary draft model, or prompt_lookup")
    if not settings.get("draft_models_path"):
        if stray := settings.keys() & {f"draft_{name}" for name in (*_SCHEDULING, "device", "block_size")}:
            graph.fail(f"{min(stray)} is set without draft_models_path; add the draft, or remove it")
        return _LOOKUP if prompt_lookup else None
    if prompt_lookup:
        graph.fail("draft_models_path and plugin_config's prompt_lookup exclude each other; remove one")
    path = _existing(graph, "draft_models_path", settings["draft_models_path"])
    return {**_DRAFT, "method": "draft_model", "model": path}


def _adapters(graph: Graph) -> dict[str, object]:
    adapters: dict[str, object] = {}
    for adapter in graph.options.get("lora_adapter", ()):
        path = _existing(graph, "lora_adapter's model_path", adapter.get("model_path"))
        name = adapter.get("name") or Path(adapter["model_path"]).name.removesuffix(".safetensors")
        if name in adapters:
            logger.warning("%s: two adapters are named %r, and the first is used", graph.source, name)
        adapters.setdefault(name, {"path": path, "alpha": adapter.get("alpha", 1)})
    return adapters


def _scheduling(settings: _Values, notices: list[str], prefix: str = "") -> _Values:
    values = {ours: settings[prefix + theirs] for theirs, ours in _SCHEDULING.items() if prefix + theirs in settings}
    if settings.get("pipeline_type") in ("LM", "VLM"):  # these run one request at a time, with no scheduler
        notices += [prefix + theirs for theirs, ours in _SCHEDULING.items() if ours in values]
        return {}
    if "kv_cache_memory_bytes" in values:
        values["kv_cache_memory_bytes"] = values["kv_cache_memory_bytes"] * 2**30 or None
    if values.get("max_num_seqs") == DEFAULT_NUM_SEQS:  # every written graph has it, and a hybrid model may need fewer
        del values["max_num_seqs"]
    if values.get("enable_chunked_prefill") is False:
        values.setdefault("max_num_batched_tokens", _STEP_TOKENS)
    return values


def _for_openvino(settings: _Values, plugin: _Values, server: ServerOptions, notices: list[str]) -> _Values:
    draft = _scheduling(settings, notices, "draft_")
    draft |= {"target_device": settings["draft_device"]} if settings.get("draft_device") else {}
    plugin = ({"CACHE_DIR": server.cache_dir} if server.cache_dir else {}) | plugin
    return {
        "target_device": settings.get("device") or None,
        "plugin_config": plugin or None,
        "draft_options": draft or None,
    }


def _for_native_engine(settings: _Values, plugin: _Values, server: ServerOptions, notices: list[str]) -> _Values:
    device = settings.get("device", "").strip().upper() or "AUTO"
    if settings.get("draft_device", "").strip().upper() not in ("", device, "CPU" if device == "AUTO" else device):
        raise InvalidInputError("draft_device", "must be the model's device, unless both are OpenVINO IR")
    is_ours = device in ("CPU", "CUDA") or device.startswith("AUTO")
    placement = {"device": device.partition(":")[0].lower()} if is_ours else {"target_device": device}
    ranks = plugin_config.take_distribution(plugin, server.options.get("device") or placement.get("device", "cpu"))
    values, tuning = plugin_config.for_native_engine(plugin)
    notices += [*tuning, *(f"draft_{name}" for name in _SCHEDULING if f"draft_{name}" in settings)]
    notices += ["cache_dir"] if server.cache_dir and "CACHE_DIR" not in plugin else []
    return values | placement | ranks
