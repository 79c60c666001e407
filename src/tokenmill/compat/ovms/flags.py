"""Parses OVMS's command line."""

import argparse
import os
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from tokenmill import validation
from tokenmill.compat.ovms.graph import (
    INITIAL_QUEUE_SIZE,
    QUEUE_MAX_SIZE,
    TASKS,
)
from tokenmill.options import DEFAULT_PREFIX_CACHE_DISK, PIPELINE_TYPES, POOLING_TYPES
from tokenmill.resources import parse_bytes

AddArgument = Callable[..., argparse.Action]  # the `add_argument` of a group of flags

NOTE_FLAGS = {"graph_queue_max_size": QUEUE_MAX_SIZE, "graph_initial_queue_size": INITIAL_QUEUE_SIZE}
WEIGHT_FORMATS = {"int8": "int8", "int4": "int4", "fp16": "stored", "fp32": "stored", "stored": "stored"}
_IGNORED_COUNTS = (
    *("rest_workers", "grpc_workers", "grpc_max_threads", "grpc_memory_quota", "port"),
    *("custom_node_resources_cleaner_interval_seconds", "sequence_cleaner_poll_wait_minutes"),
)
WITHOUT_EFFECT = (*_IGNORED_COUNTS, "grpc_bind_address", "grpc_channel_arguments", "trace_path")
NOT_BUILT = (
    *("extra_quantization_params", "source_loras", "cpu_extension", "batch_size", "shape", "layout", "mean", "scale"),
    *("color_format", "precision", "model_version_policy", "nireq"),
)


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
    add("--weight-format", type=str.lower, choices=WEIGHT_FORMATS, help="(default: int8 for what is pulled)")
    for name in NOTE_FLAGS:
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
