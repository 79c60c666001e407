"""Serve models over HTTP, with the APIs of OpenAI, Anthropic and Ollama. With no model, serve every local one."""

import argparse
import logging
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from tokenmill import validation
from tokenmill.api.client import load
from tokenmill.checkpoint.adapter import locate_adapter
from tokenmill.checkpoint.opening import locate
from tokenmill.cli import flags, serve_flags
from tokenmill.cli.reporting import report_failure, route_server_logs
from tokenmill.cli.serving import open_listener, serve
from tokenmill.models.building import check_runnable
from tokenmill.options import DEFAULT_PREFIX_CACHE_DISK, Options
from tokenmill.resources import cap_library_threads
from tokenmill.server.model_manager import ModelManager
from tokenmill.server.model_plans import LocalPlans, ModelPlan
from tokenmill.server.on_demand import DEFAULT_KEEP_ALIVE, OnDemandManager
from tokenmill.server.served_model import ServedModel

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1


def main(arguments: Sequence[str]) -> None:
    parser = flags.Parser("serve", "[MODEL ...] [flags]", __doc__)
    serve_flags.add_flags(parser)
    parser.set_defaults(prefix_cache_disk=DEFAULT_PREFIX_CACHE_DISK)
    args = parser.parse(arguments, max_words=sys.maxsize, needs_model=False)
    _check_mode(parser, args)
    route_server_logs(logging.DEBUG if args.verbose else logging.INFO)

    with report_failure("server start"):
        serve_flags.translate_vllm_flags(args)
        if args.max_tokens_limit is not None:
            validation.integer("max_tokens_limit", args.max_tokens_limit, 1)
        if args.config:
            _serve_config(args)
        elif _is_on_demand(args):
            _serve_on_demand(args)
        else:
            _serve_model(args)


def _is_on_demand(args: argparse.Namespace) -> bool:
    is_asked_for = args.keep_alive is not None or args.max_loaded_models is not None
    return is_asked_for or bool(args.words) or not (args.model or args.config)


def _check_mode(parser: flags.Parser, args: argparse.Namespace) -> None:
    has_one_model = args.model and not args.words
    if args.config and (args.model or args.served_model_name):
        parser.error("--config names the models; leave out the model and --served-model-name")
    if args.replicas is not None and (args.config or _is_on_demand(args)):
        parser.error("--replicas serves one model that stays loaded; name it, without --config or --keep-alive")
    if args.served_model_name and not has_one_model:
        parser.error("--served-model-name is for one model; name only that")
    if args.revision and not (has_one_model or args.config):
        parser.error("--revision is for one model; name only that")
    if args.enable_runtime_lora and _is_on_demand(args):
        parser.error("--enable-runtime-lora needs models that stay loaded; name one, or use --config")
    if args.allow_model_management and (args.model or args.config):
        parser.error("--allow-model-management is for serving every local model; name none")


def _on_demand(
    args: argparse.Namespace,
    read_plans: Callable[[], Sequence[ModelPlan]],
    keep_alive: float,
    *,
    preloads: bool = False,
) -> OnDemandManager:
    from tokenmill.backends.opening import usable_gpus

    options = flags.options(args)
    if args.max_loaded_models is not None:
        validation.integer("max_loaded_models", args.max_loaded_models, 1)
    # A model takes all of a GPU's memory, unless it is told to take less.
    fills_gpu = not (options.fixes_kv_cache or options.gpu_memory_utilization) and usable_gpus(options.device)
    return OnDemandManager(
        read_plans,
        options,
        keep_alive=keep_alive if args.keep_alive is None else args.keep_alive,
        max_loaded=args.max_loaded_models or (1 if fills_gpu else None),
        preloads=preloads,
    )


def _serve_on_demand(args: argparse.Namespace) -> None:
    settings, options = serve_flags.settings(args), flags.options(args)
    listener = open_listener(settings, "--api-key")
    plans = LocalPlans(flags.values_for(args, Options), _presenter(args), bool(args.model) and not args.words)
    _fetch_companions(options)
    if not args.model:
        serve(listener, settings, _on_demand(args, plans.for_catalog, DEFAULT_KEEP_ALIVE))
        return
    names = {model: args.served_model_name or _default_names(model) for model in [args.model, *args.words]}
    firsts = [aliases[0] for aliases in names.values()]
    named = [
        plans.for_model(locate(model, options, check_runnable), aliases if firsts.count(aliases[0]) == 1 else [model])
        for model, aliases in names.items()
    ]
    serve(listener, settings, _on_demand(args, lambda: named, math.inf, preloads=True))


def _fetch_companions(options: Options) -> None:
    """Finds any draft model and adapters now. A request may not download them, and a typo must not pass as a misfit."""
    if draft := options.speculation and options.speculation.model:
        locate(draft, replace(options, revision=None), check_runnable)
    for source in options.adapters.values():
        locate_adapter(source, options.download_dir)


def _presenter(args: argparse.Namespace) -> Callable[..., ServedModel]:
    variables = _template_variables(args)
    return partial(
        ServedModel, max_tokens_limit=args.max_tokens_limit, caps_max_tokens=True, template_variables=variables
    )


def _serve_model(args: argparse.Namespace) -> None:
    settings = serve_flags.settings(args)
    listener = open_listener(settings, "--api-key")
    present = partial(_presenter(args), names=args.served_model_name or _default_names(args.model))
    logger.info("loading model from %s", args.model)
    if args.replicas is not None:
        cap_library_threads()
        from tokenmill.cluster.plan import ClusterPlan
        from tokenmill.cluster.serving import serve_replicas

        listener.give_up_port()
        serve_replicas(ClusterPlan(args.model, flags.options(args), args.replicas, present, settings, listener.url))
        return
    with report_failure("model load"):
        loaded = load(args.model, flags.options(args))
    with closing(loaded.engine):
        serve(listener, settings, ModelManager.of(present(loaded)))


def _serve_config(args: argparse.Namespace) -> None:
    from tokenmill.compat.ovms.servable import ServerOptions
    from tokenmill.compat.ovms.server_config import read_config, read_plans

    _fetch_companions(flags.options(args))
    if args.enable_metrics is None:
        args.enable_metrics = read_config(args.config).enable_metrics
    settings = serve_flags.settings(args)
    server = ServerOptions(
        flags.values_for(args, Options), args.max_tokens_limit, _template_variables(args), finds_names=True
    )
    plans = partial(read_plans, args.config, server)
    models = _on_demand(args, plans, math.inf) if _is_on_demand(args) else ModelManager(plans)
    serve(open_listener(settings, "--api-key"), settings, models, _POLL_SECONDS)


def _default_names(model: str) -> list[str]:
    """Returns the names that a model is served under: its id, or its path and the path's last part."""
    path = Path(model)
    names = [*([path.absolute().name] if path.exists() else []), model]
    return [name for name in dict.fromkeys(names) if name] or [model]


def _template_variables(args: argparse.Namespace) -> dict[str, object]:
    thinking = {} if args.enable_thinking is None else {"enable_thinking": args.enable_thinking}
    return (args.default_chat_template_kwargs or {}) | thinking
