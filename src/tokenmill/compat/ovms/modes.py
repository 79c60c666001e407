"""Finds the mode that OVMS's flags ask for, and checks that the other flags suit it."""

import argparse

from tokenmill.checkpoint.hub.repository import model_folder
from tokenmill.compat.ovms.flags import NOT_BUILT
from tokenmill.compat.ovms.graph import (
    find_graph,
)
from tokenmill.compat.ovms.task_flags import TASK_FLAGS, check_task_flags, flags_set, has_task_flags, plugin_config_of
from tokenmill.errors import InvalidInputError

MODES = ("pull", "configure", "list_models", "add_to_config", "remove_from_config")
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


def check_mode(args: argparse.Namespace) -> str:
    """Checks the flags, and returns their mode: one of `MODES`, or "serve"."""
    for name in flags_set(args, NOT_BUILT):
        raise InvalidInputError(name, "is not supported", "leave it out")
    mode = next((name for name in _RULES if getattr(args, name)), None)
    if mode is None:
        raise InvalidInputError("model_path", "with --model_name, --source_model or --config_path is required")
    needed, refused = _RULES[mode]
    other_modes = [name for name in MODES if name != mode and getattr(args, name)]
    for name in other_modes + flags_set(args, refused):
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
        check_task_flags(args, args.task)
    if mode in MODES:
        return mode
    _check_serving(args)
    return "serve"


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
        for name in flags_set(args, ("target_device", "gguf_filename")):
            raise InvalidInputError(name, "is for the model's graph to say", "edit that, or add --task to set it aside")
