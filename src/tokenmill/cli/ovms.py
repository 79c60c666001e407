"""Take the place of OpenVINO Model Server, for text generation, embeddings and reranking."""

import argparse
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from tokenmill.cli.flags import names
from tokenmill.cli.reporting import CommandError, report, route_logs, route_server_logs
from tokenmill.cli.serve_flags import read_key
from tokenmill.cli.serving import open_listener, serve
from tokenmill.compat.ovms import flags, repository, server_config
from tokenmill.compat.ovms.graph import GRAPH_FILE, find_graph
from tokenmill.compat.ovms.modes import check_mode
from tokenmill.compat.ovms.profile import ovms_profile
from tokenmill.compat.ovms.servable import ServerOptions, load_servable
from tokenmill.compat.ovms.task_flags import has_task_flags
from tokenmill.errors import InvalidInputError, TokenmillError
from tokenmill.server.model_manager import ModelManager
from tokenmill.server.model_plans import ModelPlan
from tokenmill.server.settings import Settings
from tokenmill.spelling import Spelling

logger = logging.getLogger(__name__)

_USAGE_ERROR = 64
_SPELLING = Spelling(
    {
        "host": "--rest_bind_address",
        "port": "--rest_port",
        "api_key": "--api_key_file",
        "overwrite": "--overwrite_models",
    },
    default="--{}".format,
)


def main(arguments: Sequence[str]) -> None:
    parser = flags.Parser()
    if not arguments:
        parser.print_help()
        return
    try:
        args = parser.parse_args(arguments)
        mode = check_mode(args)
    except (argparse.ArgumentError, InvalidInputError) as error:
        report(_SPELLING.explain(error))
        raise SystemExit(_USAGE_ERROR) from None
    level = logging.getLevelNamesMapping().get(args.log_level, logging.DEBUG)
    if mode == "serve" or args.log_path:
        route_server_logs(level, args.log_path)
    else:
        route_logs(level)
    if unused := [f"--{name}" for name in flags.WITHOUT_EFFECT if getattr(args, name)]:
        logger.info("these have no effect here: %s", ", ".join(unused))
    try:
        _MODES[mode](args)
    except TokenmillError as error:
        raise CommandError(_SPELLING.explain(error)) from None


def _pull(args: argparse.Namespace) -> Path:
    folder = repository.pull_model(args)
    print(f"Model: {args.source_model} downloaded to: {folder}\nGraph: {GRAPH_FILE} created in: {folder}", flush=True)
    return folder


def _configure(args: argparse.Namespace) -> None:
    graph = repository.local_graph(args)
    repository.save(graph)
    print(f"Graph: {GRAPH_FILE} created in: {graph.folder}")


def _list_models(args: argparse.Namespace) -> None:
    models = list(repository.list_models(args.model_repository_path))
    print(f"Models in {args.model_repository_path}:", "-" * 16, *models, sep="\n")


def _edit_config(args: argparse.Namespace) -> None:
    path = args.config_path or args.model_repository_path
    path = path / "config.json" if path.is_dir() or not args.config_path else path
    if args.add_to_config:
        server_config.add_model(path, args.model_name, args.model_path or args.model_repository_path / args.model_name)
    else:
        server_config.remove_model(path, args.model_name)
    print(f"Config updated: {path}")


def _serve(args: argparse.Namespace) -> None:
    config = server_config.read_config(args.config_path) if args.config_path else None
    settings = _settings(args, config)
    listener = open_listener(settings, "--api_key_file")
    options = {
        "prefix_cache_disk": args.prefix_cache_disk,
        "allowed_media_domains": names(args.allowed_media_domains),
        "allowed_local_media_path": args.allowed_local_media_path,
    }
    server = ServerOptions(options, has_ovms_defaults=True, cache_dir=args.cache_dir)
    if config:
        read_plans = partial(server_config.read_plans, args.config_path, server)
        serve(listener, settings, ModelManager(read_plans), args.file_system_poll_wait_seconds)
    else:
        plan = _only_model(args, server)
        serve(listener, settings, ModelManager(lambda: [plan]))


def _settings(args: argparse.Namespace, config: server_config.ServerConfig | None) -> Settings:
    key = read_key(args.api_key_file) if args.api_key_file else os.environ.get("API_KEY", "").strip()
    if not key and not args.rest_bind_address:
        logger.info("only this machine is served; set an API key or --rest_bind_address to serve others")
    settings = Settings(
        host=args.rest_bind_address or ("0.0.0.0" if key else Settings.host),
        port=args.rest_port,
        api_keys=[key] if key else [],
        allowed_hosts=names(args.allowed_hosts),
        allowed_origins=names(args.allowed_origins),
        enable_metrics=bool(args.metrics_enable or (config and config.enable_metrics)),
        profile=ovms_profile(names(args.metrics_list) or (config.metrics_list if config else [])),
        verbose_response=bool(args.verbose_response),
    )
    methods, headers = names(args.allowed_methods), names(args.allowed_headers)
    credentials = bool(args.allow_credentials)
    if settings.allowed_origins:
        return replace(settings, allowed_methods=methods, allowed_headers=headers, allow_credentials=credentials)
    if credentials or methods != ["*"] or headers != ["*"]:
        logger.warning("no web page is admitted, so the CORS flags have no effect; name pages with --allowed_origins")
    return settings


def _only_model(args: argparse.Namespace, server: ServerOptions) -> ModelPlan:
    if args.source_model:
        return server_config.Entry(args.model_name or args.source_model, _pull(args)).plan(server)
    if not has_task_flags(args) and find_graph(args.model_path):
        return server_config.Entry(args.model_name, args.model_path).plan(server)
    graph = repository.local_graph(args)
    return ModelPlan(args.model_name, None, partial(load_servable, args.model_name, graph, server))


_MODES = {
    "pull": _pull,
    "configure": _configure,
    "list_models": _list_models,
    "add_to_config": _edit_config,
    "remove_from_config": _edit_config,
    "serve": _serve,
}
