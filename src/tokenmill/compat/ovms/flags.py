"""Parses OVMS's command line, checks that its flags suit the mode that it asks for, and builds a graph from them."""

import argparse
import json
import os
from collections.abc import Callable, Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from tokenmill import validation
from tokenmill.checkpoint.hub.repository import model_folder
from tokenmill.compat.ovms.graph import (
    EMBEDDINGS,
    GENERATION,
    INITIAL_QUEUE_SIZE,
    QUEUE_MAX_SIZE,
    RERANK,
    TASKS,
    WEIGHT_FORMAT,
    Graph,
    find_graph,
)
from tokenmill.compat.ovms.plugin_config import parse_plugin_config
from tokenmill.errors import InvalidInputError
from tokenmill.options import DEFAULT_NUM_SEQS, DEFAULT_PREFIX_CACHE_DISK, PIPELINE_TYPES, POOLING_TYPES
from tokenmill.resources import parse_bytes
from tokenmill.server.served_model import MAX_CHUNKS

AddArgument = Callable[..., argparse.Action]  # the `add_argument` of a group of flags

MODES = ("pull", "configure", "list_models", "add_to_config", "remove_from_config")
# For each task: the flags that are its graph's options, each with any value that a written graph has by default.
_GRAPH_FLAGS: dict[str, dict[str, object]] = {
    GENERATION: {
        "max_num_seqs": DEFAULT_NUM_SEQS,
        "enable_prefix_caching": True,
        "cache_size": 0,
        **dict.fromkeys(("pipeline_type", "max_num_batched_tokens", "dynamic_split_fuse", "tool_parser")),
        **dict.fromkeys(("reasoning_parser", "enable_tool_guided_generation", "cache_interval_multiplier")),
    },
    EMBEDDINGS: {"normalize": True, "truncate": None, "pooling": None},
    RERANK: {"max_allowed_chunks": MAX_CHUNKS},
}
_OPTION_OF_FLAG = {"normalize": "normalize_embeddings"}
_GENERATION_PLUGIN_FLAGS = ("max_prompt_len", "kv_cache_precision", "model_distribution_policy")
_PLUGIN_FLAGS = (*_GENERATION_PLUGIN_FLAGS, "num_streams")
_FLAGS_OF_TASK = {
    GENERATION: (*_GRAPH_FLAGS[GENERATION], *_GENERATION_PLUGIN_FLAGS, "draft_source_model"),
    **{task: (*_GRAPH_FLAGS[task], "num_streams") for task in (EMBEDDINGS, RERANK)},
}
_TASK_ONLY_FLAGS = tuple(dict.fromkeys(name for names in _FLAGS_OF_TASK.values() for name in names))
_NOTE_FLAGS = {"graph_queue_max_size": QUEUE_MAX_SIZE, "graph_initial_queue_size": INITIAL_QUEUE_SIZE}
_OTHER_TASK_FLAGS = ("task", "plugin_config", "weight_format")
# With any of these, the flags and not a file say what the graph is.
TASK_FLAGS = (*_TASK_ONLY_FLAGS, *_NOTE_FLAGS, *_OTHER_TASK_FLAGS)
_WEIGHT_FORMATS = {"int8": "int8", "int4": "int4", "fp16": "stored", "fp32": "stored", "stored": "stored"}
_IGNORED_COUNTS = (
    *("rest_workers", "grpc_workers", "grpc_max_threads", "grpc_memory_quota", "port"),
    *("custom_node_resources_cleaner_interval_seconds", "sequence_cleaner_poll_wait_minutes"),
)
WITHOUT_EFFECT = (*_IGNORED_COUNTS, "grpc_bind_address", "grpc_channel_arguments", "trace_path")
NOT_BUILT = (
    *("extra_quantization_params", "source_loras", "cpu_extension", "batch_size", "shape", "layout", "mean", "scale"),
    *("color_format", "precision", "model_version_policy", "nireq"),
)
_SOURCE_FLAGS = ("source_model", "overwrite_models")
_LOADING_FLAGS = (*_SOURCE_FLAGS, *TASK_FLAGS, "target_device", "gguf_filename")
# For each mode: the flags that it needs, and those that it refuses.
_RULES = {
    "pull": (("source_model", "model_repository_path"), ("model_path", "config_path")),
    "configure": (("model_path",), ("model_name", "config_path", *_SOURCE_FLAGS)),
    "list_models": (("model_repository_path",), ("model_name", "model_path", "config_path", *_LOADING_FLAGS)),
    "add_to_config": (("model_name",), _LOADING_FLAGS),
    "remove_from_config": (("model_name",), ("model_path", *_LOADING_FLAGS)),
    "config_path": ((), ("model_name", "model_path", *_LOADING_FLAGS)),
    "source_model": (("model_repository_path",), ("model_path",)),
    "model_path": (("model_name",), ("overwrite_models",)),
}


class Parser(argparse.ArgumentParser):
    def __init__(self) -> None:
        description = "Take the place of OpenVINO Model Server, for text generation, embeddings and reranking."
        super().__init__("tokenmill ovms", "%(prog)s [OVMS's flags]", description, allow_abbrev=False)
        self.add_argument("--version", action="version", version=f"tokenmill {version('tokenmill')}")
        _add_mode_flags(self.add_argument_group("modes").add_argument)
        _add_server_flags(self.add_argument_group("server").add_argument)
        _add_model_flags(self.add_argument_group("model").add_argument)
        _add_generation_flags(self.add_argument_group("text generation").add_argument)
        _add_pooling_flags(self.add_argument_group("embeddings and rerank").add_argument)
        for name in (*WITHOUT_EFFECT, *NOT_BUILT):
            self.add_argument(f"--{name}", type=count if name in _IGNORED_COUNTS else str, help=argparse.SUPPRESS)

    def error(self, message: str) -> NoReturn:
        raise argparse.ArgumentError(None, message)


def _add_switch(add: AddArgument, name: str, meaning: str) -> None:
    add(f"--{name}", type=boolean, nargs="?", const=True, metavar="true|false", help=meaning)


def _add_mode_flags(add: AddArgument) -> None:
    _add_switch(add, "pull", "download --source_model, write its graph, and exit")
    _add_switch(add, "configure", "write the graph of --model_path, and exit")
    _add_switch(add, "list_models", "list the repository's models, and exit")
    _add_switch(add, "add_to_config", "add --model_name to --config_path, and exit")
    _add_switch(add, "remove_from_config", "remove --model_name from --config_path, and exit")
    add("--source_model", metavar="ID", help="a Hub model to pull and, without --pull, to serve")
    add("--gguf_filename", metavar="NAME", help="which of its GGUF files")
    _add_switch(add, "overwrite_models", "pull it even if it is there")
    repository = os.environ.get("OVMS_MODEL_REPOSITORY_PATH") or None
    add(
        "--model_repository_path",
        type=Path,
        default=repository,
        metavar="DIR",
        help="(default: $OVMS_MODEL_REPOSITORY_PATH)",
    )
    add("--model_path", type=Path, metavar="DIR", help="serve this folder")
    add("--model_name", metavar="NAME", help="(default: --source_model)")
    add("--config_path", type=Path, metavar="FILE", help="serve the models of this config.json")


def _add_server_flags(add: AddArgument) -> None:
    add("--rest_port", type=count, metavar="N", help="needed to serve")
    add("--rest_bind_address", metavar="HOST", help="(default: 127.0.0.1, or 0.0.0.0 with an API key)")
    add("--api_key_file", metavar="FILE", help="holds the key, and # starts a comment (default: $API_KEY, or none)")
    add("--log_level", type=str.upper, default="INFO", choices=("TRACE", "DEBUG", "INFO", "WARNING", "ERROR"))
    add("--log_path", metavar="FILE", help="also append the log to this")
    add("--file_system_poll_wait_seconds", type=count, default=1, metavar="N", help="0 is never (default: 1)")
    _add_switch(add, "metrics_enable", "serve /metrics")
    add("--metrics_list", default="", metavar="LIST", help="which of the ovms_ metrics (default: all)")
    add("--cache_dir", metavar="DIR", help="for OpenVINO's compiled models")
    add(
        "--prefix_cache_disk",
        "--prefix-cache-disk",
        type=size,
        default=DEFAULT_PREFIX_CACHE_DISK,
        metavar="SIZE",
        help="keep prefixes on disk too, up to this; 0 is off (default: 10GiB)",
    )
    _add_switch(add, "verbose_response", "add the prompt and the raw output to each answer")
    add("--allowed_hosts", "--allowed-hosts", default="", metavar="LIST", help="further names to answer to with no key")
    add(
        "--allowed_origins",
        "--allowed-origins",
        default="",
        metavar="LIST",
        help="web pages that may call the server (default: none)",
    )
    for name in ("methods", "headers"):
        add(f"--allowed_{name}", default="*", metavar="LIST", help="for those pages (default: *)")
    _add_switch(add, "allow_credentials", "let those pages send cookies")
    add("--allowed_media_domains", default="", metavar="LIST", help="hosts to fetch images from, or all")
    add("--allowed_local_media_path", metavar="DIR", help="a folder whose images requests may name")


def _add_model_flags(add: AddArgument) -> None:
    add("--task", type=str.lower, choices=TASKS, help="(default: from the model)")
    add("--target_device", metavar="NAME", help="CPU, CUDA or, for OpenVINO IR, GPU, NPU... (default: AUTO)")
    add("--plugin_config", metavar="JSON", help="OpenVINO's properties")
    add("--weight-format", type=str.lower, choices=_WEIGHT_FORMATS, help="(default: int8 for what is pulled)")
    for name in _NOTE_FLAGS:
        add(f"--{name}", type=queue_size, metavar="N|AUTO", help="has no effect")


def _add_pooling_flags(add: AddArgument) -> None:
    add("--pooling", type=str.upper, choices=POOLING_TYPES, help="(default: the model's, or CLS)")
    _add_switch(add, "normalize", "give embeddings unit length (default: true)")
    _add_switch(add, "truncate", "cut a text that is too long to embed (default: false)")
    add("--max_allowed_chunks", type=count, metavar="N", help="of the documents to rerank (default: 10000)")
    add("--num_streams", type=count, metavar="N", help="inputs that OpenVINO runs at once (default: 1)")


def _add_generation_flags(add: AddArgument) -> None:
    add("--pipeline_type", type=str.upper, choices=PIPELINE_TYPES, help="(default: AUTO)")
    add("--max_num_seqs", type=count, metavar="N", help="(default: 256)")
    add("--max_num_batched_tokens", type=count, metavar="N", help="tokens in a step")
    add("--cache_size", type=count, metavar="GB", help="of the KV cache (default: 0, which grows)")
    _add_switch(add, "enable_prefix_caching", "(default: true)")
    _add_switch(add, "dynamic_split_fuse", "spread long prompts over steps (default: true)")
    add("--draft_source_model", metavar="ID", help="speculate with this smaller model")
    add("--tool_parser", metavar="NAME", help="or none (default: from the template)")
    add("--reasoning_parser", metavar="NAME", help="or none (default: from the template)")
    _add_switch(add, "enable_tool_guided_generation", "hold every call to its tool's schema")
    add("--max_prompt_len", type=count, metavar="N", help="refuse longer prompts")
    add("--kv_cache_precision", type=str.lower, metavar="TYPE", help="such as u8")
    add("--model_distribution_policy", type=str.upper, choices=("TENSOR_PARALLEL", "PIPELINE_PARALLEL"))
    add("--cache_interval_multiplier", type=count, metavar="N", help="has no effect")


def check_mode(args: argparse.Namespace) -> str:
    """Checks the flags, and returns their mode: one of `MODES`, or "serve"."""
    for name in _flags_set(args, NOT_BUILT):
        raise InvalidInputError(name, "is not supported", "leave it out")
    mode = next((name for name in _RULES if getattr(args, name)), None)
    if mode is None:
        raise InvalidInputError("model_path", "with --model_name, --source_model or --config_path is required")
    needed, refused = _RULES[mode]
    other_modes = [name for name in MODES if name != mode and getattr(args, name)]
    for name in other_modes + _flags_set(args, refused):
        raise InvalidInputError(name, f"cannot be used with --{mode}")
    for name in needed:
        if not getattr(args, name):
            raise InvalidInputError(name, f"is required with --{mode}")
    if mode in ("add_to_config", "remove_from_config"):
        _check_config_edit(args)
    if args.source_model:
        _check_source(args)
    plugin_config_of(args)
    if args.task:
        _check_task_flags(args, args.task)
    if mode in MODES:
        return mode
    _check_serving(args)
    return "serve"


def _flags_set(args: argparse.Namespace, names: Iterable[str]) -> list[str]:
    return [name for name in names if getattr(args, name) is not None]


def _check_task_flags(args: argparse.Namespace, task: str) -> None:
    for name in _flags_set(args, (name for name in _TASK_ONLY_FLAGS if name not in _FLAGS_OF_TASK[task])):
        raise InvalidInputError(name, f"does not apply to the task {task}", "leave it out, or give another --task")


def _check_config_edit(args: argparse.Namespace) -> None:
    if not (args.config_path or args.model_repository_path):
        raise InvalidInputError("config_path", "is required, unless OVMS_MODEL_REPOSITORY_PATH is set")
    if args.add_to_config and not (args.model_path or args.model_repository_path):
        raise InvalidInputError("model_path", "or --model_repository_path is required with --add_to_config")


def _check_source(args: argparse.Namespace) -> None:
    model_folder(args.model_repository_path, args.source_model)
    if args.weight_format and (args.gguf_filename or args.source_model.lower().startswith("openvino/")):
        raise InvalidInputError("weight-format", "does not apply to GGUF or OpenVINO IR")


def _check_serving(args: argparse.Namespace) -> None:
    if not args.rest_port:
        raise InvalidInputError("rest_port", "is required" + (", since gRPC is not supported" if args.port else ""))
    if args.rest_port > 65535 or args.rest_port == args.port:
        raise InvalidInputError("rest_port", "must be at most 65535, and differ from --port")
    if args.metrics_list and not args.metrics_enable:
        raise InvalidInputError("metrics_list", "needs --metrics_enable")
    if args.model_path and not has_task_flags(args) and find_graph(args.model_path):
        for name in _flags_set(args, ("target_device", "gguf_filename")):
            raise InvalidInputError(name, "is for the model's graph to say", "edit that, or add --task to set it aside")


def has_task_flags(args: argparse.Namespace) -> bool:
    return any(getattr(args, name) is not None for name in TASK_FLAGS)


def graph_of(args: argparse.Namespace, task: str, folder: Path, model: Path, draft: Path | None = None) -> Graph:
    """Builds the graph that the flags describe for a model. Its paths are relative to `folder`."""

    def relative(path: Path) -> str:
        if not path.is_relative_to(folder):
            return str(path.resolve())
        return "./" if path == folder else f"./{path.relative_to(folder)}"

    _check_task_flags(args, task)
    options: dict[str, Any] = {"models_path": relative(model)}
    for name, default in _GRAPH_FLAGS[task].items():
        if (value := default if getattr(args, name) is None else getattr(args, name)) is not None:
            options[_OPTION_OF_FLAG.get(name, name)] = value
    plugin = plugin_config_of(args)
    if args.target_device:
        options["device" if task == GENERATION else "target_device"] = args.target_device
    if plugin:
        options["plugin_config"] = json.dumps(plugin)
    if draft:
        options["draft_models_path"] = relative(draft)
    notes = {QUEUE_MAX_SIZE: "AUTO"}
    notes |= {note: size for name, note in _NOTE_FLAGS.items() if (size := getattr(args, name))}
    notes |= {WEIGHT_FORMAT: _WEIGHT_FORMATS[args.weight_format]} if args.weight_format else {}
    return Graph("the flags", folder, options, notes, task)


def plugin_config_of(args: argparse.Namespace) -> dict[str, Any]:
    plugin = parse_plugin_config(args.plugin_config or "")
    for name in (*_PLUGIN_FLAGS, "cache_dir"):
        if (value := getattr(args, name)) is not None:
            if name.upper() in plugin:
                raise InvalidInputError(name, f"is also set as {name.upper()} in --plugin_config", "leave one out")
            plugin[name.upper()] = value
    return plugin


# argparse names these functions in its messages: "invalid count value".


def boolean(text: str) -> bool:
    return validation.one_of("switch", text.strip().lower(), ("true", "false", "1", "0")) in ("true", "1")


def count(text: str) -> int:
    if not 0 <= int(text) < 2**32:
        raise ValueError(text)
    return int(text)


def size(text: str) -> int:
    return parse_bytes(text)


def queue_size(text: str) -> str:
    if text.upper() != "AUTO" and not 0 < int(text) < 10**9:
        raise ValueError(text)
    return "AUTO" if text.upper() == "AUTO" else str(int(text))
