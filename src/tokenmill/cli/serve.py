"""Serve a model over HTTP, with OpenAI's API and a chat page."""

import argparse
import asyncio
import ipaddress
import logging
import resource
import signal
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

from tokenmill import validation
from tokenmill.api.calls import load
from tokenmill.cli import flags, serve_flags
from tokenmill.cli.reporting import doing, report, route_logs
from tokenmill.server.listener import Listener
from tokenmill.server.served_model import ServedModel
from tokenmill.server.service import Service


def main(arguments: Sequence[str]) -> None:
    parser = flags.Parser("serve", "MODEL [flags]", __doc__)
    serve_flags.add_flags(parser)
    args = parser.parse(arguments)
    route_logs("tokenmill", logging.DEBUG if args.verbose else logging.INFO)
    route_logs("uvicorn", logging.WARNING)

    with doing("server start"):
        serve_flags.translate_vllm_flags(args)
        settings = serve_flags.settings(args)
        if args.max_tokens_limit is not None:
            validation.integer("max_tokens_limit", args.max_tokens_limit, 1)
        listener = Listener(settings)
    _raise_open_file_limit()
    report(f"loading model from {args.model}")
    with doing("model load"):
        loaded = load(args.model, flags.options(args))
    if not settings.api_keys and not ipaddress.ip_address(urlsplit(listener.url).hostname or "").is_loopback:
        report("other machines can reach this server, and it has no --api-key")
    with closing(loaded.engine):
        with doing("server start"):
            model = ServedModel(loaded, _names(args), args.max_tokens_limit, _template_variables(args))
        asyncio.run(_serve(listener, Service([model], settings)))


async def _serve(listener: Listener, service: Service) -> None:
    for stop in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(stop, listener.stop)
    await listener.serve(service)


def _raise_open_file_limit() -> None:
    """Each connection is a file, and the usual soft limit of 1,024 is below what the queue admits."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _names(args: argparse.Namespace) -> list[str]:
    """By default a model answers to what it was given as, and a path also to its last part."""
    path = Path(args.model)
    names = args.served_model_name or [*([path.absolute().name] if path.exists() else []), args.model]
    return [name for name in dict.fromkeys(names) if name] or [args.model]


def _template_variables(args: argparse.Namespace) -> dict[str, object]:
    thinking = {} if args.enable_thinking is None else {"enable_thinking": args.enable_thinking}
    return (args.default_chat_template_kwargs or {}) | thinking
