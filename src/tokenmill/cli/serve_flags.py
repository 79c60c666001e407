"""Defines the flags of `tokenmill serve`, including those that keep vllm-server's command lines working."""

import argparse
import logging
import os
import re
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tokenmill import validation
from tokenmill.checkpoint.files import read_text, user_path
from tokenmill.cli import flags
from tokenmill.errors import InvalidInputError, ModelLoadError
from tokenmill.server.durations import parse_duration
from tokenmill.server.settings import Settings
from tokenmill.spelling import flag_of

logger = logging.getLogger(__name__)

AddArgument = Callable[..., argparse.Action]  # the `add_argument` of a group of flags

_COMMENT = re.compile(r"(^|\s)#.*")
_NOT_BUILT = ("kv_transfer_config", "offload_config")
_WITHOUT_EFFECT = {
    "enable_auto_tool_choice": "has no effect: tools are always on",
    "enable_lora": "has no effect: adapters need only --lora-modules",
    "trust_remote_code": "has no effect: a model's code is never run",
    "enable_jump_forward": "has no effect: forced tokens never take a step of their own",
}


def add_flags(parser: flags.Parser) -> None:
    parser.add_argument("--version", action="version", version=f"tokenmill {version('tokenmill')}")
    _add_everyday_flags(parser.add_argument)
    _add_model_flags(parser.add_argument_group("model").add_argument)
    _add_network_flags(parser.add_argument_group("network").add_argument)
    _add_limit_flags(parser.add_argument_group("limits").add_argument)
    _add_log_flags(parser.add_argument_group("logs and metrics").add_argument)
    _add_vllm_flags(parser.add_argument_group("for vllm-server's command lines").add_argument)


def _add_everyday_flags(add: AddArgument) -> None:
    add("--host", help=f"0.0.0.0 admits other machines (default: {Settings.host})")
    add("--port", type=int, help=f"0 takes a free one (default: {Settings.port})")
    add("--api-key", action="append", metavar="KEY", help="may be repeated (default: $TOKENMILL_API_KEY, or none)")
    add(
        "--keep-alive",
        type=duration,
        metavar="TIME",
        help="unload a model that is idle for so long (default: 5m, or never for models that are named)",
    )


def duration(text: str) -> float:
    return parse_duration(text)


def _add_model_flags(add: AddArgument) -> None:
    add("--max-loaded-models", type=flags.count, metavar="N", help="(default: as many as fit, or 1 on a GPU)")
    add("--allow-model-management", action="store_true", help="let requests pull and delete models")
    add("--config", type=Path, metavar="FILE", help="serve the models of this config.json, and follow its edits")
    add("--replicas", type=int, metavar="N", help="serve this many copies of the model, on Ray Serve")
    add("--served-model-name", action="append", metavar="NAME", help="may be repeated (default: the model's)")
    add("--enable-runtime-lora", action="store_true", help="serve the routes that load and unload adapters")
    add("--default-chat-template-kwargs", type=flags.json_object, metavar="JSON", help="variables for the template")
    add("--enable-thinking", action=argparse.BooleanOptionalAction, help="sets the template's enable_thinking")
    add(
        "--scheduling-policy",
        "--schedule-policy",
        type=str.lower,
        choices=("fcfs", "priority", "lpm"),
        help="priority lets requests set one (default: fcfs)",
    )


def _add_network_flags(add: AddArgument) -> None:
    add("--api-key-file", metavar="FILE", help="holds the key, and # starts a comment")
    add(
        "--allowed-hosts",
        type=flags.names,
        action="extend",
        metavar="LIST",
        help="further names that the server answers to without a key",
    )
    add(
        "--allowed-origins", type=flags.names, metavar="LIST", help="web pages that may call the server (default: none)"
    )
    add("--allowed-methods", type=flags.names, metavar="LIST", help="for those pages (default: *)")
    add("--allowed-headers", type=flags.names, metavar="LIST", help="for those pages (default: *)")
    add("--allow-credentials", action="store_true", help="let those pages send cookies")
    add("--ssl-certfile", metavar="FILE", help="serve HTTPS with this PEM certificate")
    add("--ssl-keyfile", metavar="FILE", help="its key, unless the same file has it")
    add("--ssl-ca-certs", metavar="FILE", help="admit only clients with a certificate that these signed")


def _add_limit_flags(add_argument: AddArgument) -> None:
    def add(flag: str, parse: Any, metavar: str, meaning: str) -> None:
        default = getattr(Settings, flag[2:].replace("-", "_"), "none")
        add_argument(flag, type=parse, metavar=metavar, help=f"{meaning} (default: {default})")

    add("--max-tokens-limit", int, "N", "the longest answer: a larger max_tokens is cut to it")
    add("--max-request-bytes", flags.size, "BYTES", "the largest body")
    add("--max-request-memory", flags.size, "BYTES", "the memory for all requests' bodies, images and answers")
    add("--max-pending-seqs", int, "N", "sequences that may run or wait before requests get 429")
    add("--max-logprobs", int, "N", "the most alternatives for a token")
    add("--ping-interval", float, "SECONDS", "of silence before a stream gets a keep-alive")
    add("--stall-timeout", float, "SECONDS", "that a step may take before /health fails")
    add("--shutdown-timeout", float, "SECONDS", "that requests get to finish after SIGTERM")


def _add_log_flags(add: AddArgument) -> None:
    _add_pair(add, "metrics", "enable_metrics", "serve /metrics (the default)")
    _add_pair(add, "log-requests", "log_prompts", "log prompts too; disabled, requests are not logged at all")
    add("--enable-log-outputs", dest="log_outputs", action="store_true", help="log answers too")
    add("--max-log-len", type=int, metavar="N", help=f"characters of either (default: {Settings.max_log_len})")
    add("-v", "--verbose", action="store_true", help="log every route, and where a failure happened")


def _add_vllm_flags(add: AddArgument) -> None:
    add("--num-blocks", type=flags.count, metavar="N", help="fix the KV cache at this many blocks of --block-size")
    add("--block-size", type=flags.count, metavar="N", help="the tokens in each of --num-blocks (default: 32)")
    _add_pair(add, "radix-attention", "enable_prefix_caching", "the same as --enable-prefix-caching")
    add("--enable-force-include-usage", action="store_true", help="end every stream with its usage")
    add("--enable-tokenizer-info-endpoint", action="store_true", help="serve /tokenizer_info")
    add("--enable-server-dev-mode", action="store_true", help="serve /abort_requests")
    _add_pair(add, "jump-forward", "enable_jump_forward", "has no effect")
    for flag in ("--enable-auto-tool-choice", "--enable-lora", "--trust-remote-code"):
        add(flag, action="store_true", help="has no effect")
    for name in _NOT_BUILT:
        add(flag_of(name), metavar="VALUE", help="not supported in this version")


def _add_pair(add: AddArgument, name: str, destination: str, meaning: str) -> None:
    add(f"--enable-{name}", dest=destination, action="store_const", const=True, help=meaning)
    add(f"--disable-{name}", dest=destination, action="store_const", const=False)


def translate_vllm_flags(args: argparse.Namespace) -> None:
    for name in _NOT_BUILT:
        if getattr(args, name) not in (None, ""):
            raise InvalidInputError(name, "is not supported in this version", "leave it out")
    for name, notice in _WITHOUT_EFFECT.items():
        if getattr(args, name):
            logger.warning("%s %s", flag_of(name), notice)
    if args.scheduling_policy == "lpm":
        logger.warning(
            "--scheduling-policy lpm has no effect: requests start in order, and share prefixes all the same"
        )
    block_size = validation.integer("block_size", args.block_size or 32, 1, 2**16)
    if args.num_blocks:  # it outranks a size in bytes
        args.kv_cache_tokens = validation.integer("num_blocks", args.num_blocks, 1, 2**24) * block_size
        args.kv_cache_memory_bytes = None
    elif args.block_size:
        logger.warning("--block-size has no effect without --num-blocks")


def settings(args: argparse.Namespace) -> Settings:
    derived = {
        "api_keys": _api_keys(args),
        "enable_priority": args.scheduling_policy == "priority",
        "log_requests": args.log_prompts is not False,
    }
    if args.log_outputs and args.log_prompts is False:
        raise InvalidInputError("enable_log_outputs", "needs requests to be logged", "drop --disable-log-requests")
    return Settings(**flags.values_for(args, Settings) | derived)


def _api_keys(args: argparse.Namespace) -> list[str]:
    keys = list(args.api_key or ())
    if args.api_key_file is not None:
        keys.append(read_key(args.api_key_file))
    if not keys and "TOKENMILL_API_KEY" in os.environ:
        keys.append(os.environ["TOKENMILL_API_KEY"])
    return keys


def read_key(path: str) -> str:
    """Returns the first line of a key file that is neither blank nor a comment."""
    try:
        text = read_text(user_path(path))
    except ModelLoadError as error:
        raise InvalidInputError("api_key_file", f"cannot be used: {error}") from None
    keys = [key for line in text.splitlines() if (key := _COMMENT.sub("", line).strip())]
    if not keys:
        raise InvalidInputError("api_key_file", "names a file with no key", "put one on a line that has no # before it")
    if len(keys) > 1:
        logger.warning(
            "the key file has %d lines that are not comments, and only the first is admitted as a key", len(keys)
        )
    return keys[0]
