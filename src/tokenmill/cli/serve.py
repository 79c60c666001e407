"""Serve a model over HTTP, with OpenAI's API and a chat page."""

import argparse
import logging
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from tokenmill import validation
from tokenmill.api.client import load
from tokenmill.cli import flags, serve_flags
from tokenmill.cli.reporting import report_failure, route_server_logs
from tokenmill.cli.serving import open_listener, serve
from tokenmill.options import DEFAULT_PREFIX_CACHE_DISK, Options
from tokenmill.resources import cap_library_threads
from tokenmill.server.model_manager import ModelManager
from tokenmill.server.served_model import ServedModel

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1


def main(arguments: Sequence[str]) -> None:
    parser = flags.Parser("serve", "MODEL [flags]", __doc__)
    serve_flags.add_flags(parser)
    parser.set_defaults(prefix_cache_disk=DEFAULT_PREFIX_CACHE_DISK)
    args = parser.parse(arguments)
    if args.config and (args.model or args.served_model_name):
        parser.error("--config names the models; leave out the model and --served-model-name")
    if args.config and args.replicas is not None:
        parser.error("--replicas serves one model; name it in place of --config")
    route_server_logs(logging.DEBUG if args.verbose else logging.INFO)

    with report_failure("server start"):
        serve_flags.translate_vllm_flags(args)
        if args.max_tokens_limit is not None:
            validation.integer("max_tokens_limit", args.max_tokens_limit, 1)
        if args.config:
            _serve_config(args)
        else:
            _serve_model(args)


def _serve_model(args: argparse.Namespace) -> None:
    settings = serve_flags.settings(args)
    listener = open_listener(settings, "--api-key")
    present = partial(
        ServedModel,
        names=_names(args),
        max_tokens_limit=args.max_tokens_limit,
        caps_max_tokens=True,
        template_variables=_template_variables(args),
    )
    logger.info("loading model from %s", args.model)
    if args.replicas is not None:
        cap_library_threads()
        from tokenmill.cluster.plan import Plan
        from tokenmill.cluster.serving import serve_replicas

        listener.give_up_port()
        serve_replicas(Plan(args.model, flags.options(args), args.replicas, present, settings, listener.url))
        return
    with report_failure("model load"):
        loaded = load(args.model, flags.options(args))
    with closing(loaded.engine):
        serve(listener, settings, ModelManager.of(present(loaded)))


def _serve_config(args: argparse.Namespace) -> None:
    from tokenmill.compat.ovms.servable import ServerOptions
    from tokenmill.compat.ovms.server_config import read_config, read_plans

    flags.options(args)  # checks them
    if args.enable_metrics is None:
        args.enable_metrics = read_config(args.config).enable_metrics
    settings = serve_flags.settings(args)
    server = ServerOptions(flags.values_for(args, Options), args.max_tokens_limit, _template_variables(args))
    models = ModelManager(partial(read_plans, args.config, server))
    serve(open_listener(settings, "--api-key"), settings, models, _POLL_SECONDS)


def _names(args: argparse.Namespace) -> list[str]:
    """Returns the names that the model is served under: by default its id, or its path and the path's last part."""
    path = Path(args.model)
    names = args.served_model_name or [*([path.absolute().name] if path.exists() else []), args.model]
    return [name for name in dict.fromkeys(names) if name] or [args.model]


def _template_variables(args: argparse.Namespace) -> dict[str, object]:
    thinking = {} if args.enable_thinking is None else {"enable_thinking": args.enable_thinking}
    return (args.default_chat_template_kwargs or {}) | thinking
