"""Builds a graph from the flags that stand for its options."""

import argparse
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokenmill.compat.ovms.flags import NOTE_FLAGS, WEIGHT_FORMATS
from tokenmill.compat.ovms.graph import (
    EMBEDDINGS,
    GENERATION,
    QUEUE_MAX_SIZE,
    RERANK,
    WEIGHT_FORMAT,
    Graph,
)
from tokenmill.compat.ovms.plugin_config import parse_plugin_config
from tokenmill.errors import InvalidInputError
from tokenmill.options import DEFAULT_NUM_SEQS
from tokenmill.server.served_model import MAX_CHUNKS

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
_OTHER_TASK_FLAGS = ("task", "plugin_config", "weight_format")
# With any of these, the flags and not a file say what the graph is.
TASK_FLAGS = (*_TASK_ONLY_FLAGS, *NOTE_FLAGS, *_OTHER_TASK_FLAGS)


def flags_set(args: argparse.Namespace, names: Iterable[str]) -> list[str]:
    return [name for name in names if getattr(args, name) is not None]


def check_task_flags(args: argparse.Namespace, task: str) -> None:
    for name in flags_set(args, (name for name in _TASK_ONLY_FLAGS if name not in _FLAGS_OF_TASK[task])):
        raise InvalidInputError(name, f"does not apply to the task {task}", "leave it out, or give another --task")


def has_task_flags(args: argparse.Namespace) -> bool:
    return any(getattr(args, name) is not None for name in TASK_FLAGS)


def graph_of(args: argparse.Namespace, task: str, folder: Path, model: Path, draft: Path | None = None) -> Graph:
    """Builds the graph that the flags describe for a model. Its paths are relative to `folder`."""

    def relative(path: Path) -> str:
        if not path.is_relative_to(folder):
            return str(path.resolve())
        return "./" if path == folder else f"./{path.relative_to(folder)}"

    check_task_flags(args, task)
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
    notes |= {note: size for name, note in NOTE_FLAGS.items() if (size := getattr(args, name))}
    notes |= {WEIGHT_FORMAT: WEIGHT_FORMATS[args.weight_format]} if args.weight_format else {}
    return Graph("the flags", folder, options, notes, task)


def plugin_config_of(args: argparse.Namespace) -> dict[str, Any]:
    plugin = parse_plugin_config(args.plugin_config or "")
    for name in (*_PLUGIN_FLAGS, "cache_dir"):
        if (value := getattr(args, name)) is not None:
            if name.upper() in plugin:
                raise InvalidInputError(name, f"is also set as {name.upper()} in --plugin_config", "leave one out")
            plugin[name.upper()] = value
    return plugin
