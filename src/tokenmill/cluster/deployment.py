"""Deploys the ingress and the replicas, stays with them, and takes them down again."""

import logging
import os
import signal
import threading
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.config import RequestRouterConfig

from tokenmill.api.loaded_model import LoadedModel
from tokenmill.cluster.home import Home, Line, Mailbox
from tokenmill.cluster.ingress import Ingress
from tokenmill.cluster.replica import Replica
from tokenmill.cluster.router import PrefixRouter
from tokenmill.engine.ray_cluster import allot
from tokenmill.errors import InvalidInputError, ModelLoadError, TokenmillError
from tokenmill.options import Options
from tokenmill.server.listener import IDLE_CONNECTION_SECONDS
from tokenmill.server.served_model import ServedModel
from tokenmill.server.settings import Settings

logger = logging.getLogger(__name__)

_APPLICATION = "tokenmill"
_HEAD = "node:__internal_head__"
_UNLIMITED = 2**20  # Serve holds back all but 5 requests by default; the application has its own queue and limit
_QUIET = {"log_level": "ERROR", "enable_access_log": False}
_READY = "ready"


def run(
    model: str,
    options: Options,
    count: int,
    present: Callable[[LoadedModel], ServedModel],
    settings: Settings,
    url: str,
) -> None:
    """Until SIGTERM or Ctrl-C."""
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    _check_cluster()
    mailbox = ray.remote(num_cpus=0)(Mailbox).remote()
    home = Home(mailbox, str(Path.cwd()), logger.getEffectiveLevel())
    replicas = _bind_replicas(home, model, options, count, settings)
    ingress = serve.deployment(
        serve.ingress()(Ingress),
        name="ingress",
        ray_actor_options={"num_cpus": 0, "resources": {_HEAD: 0.001}},
        **_common(settings),
    ).bind(home, replicas, model, options, present, settings)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        serve.start("HeadOnly", _http_options(settings, url), logging_config=_QUIET)
        threading.Thread(target=_deploy, args=(ingress, mailbox), daemon=True).start()
        _follow(mailbox, f"serving {count} replicas of {model} at {url}")
    except KeyboardInterrupt:
        logger.info("stopping")
        with suppress(KeyboardInterrupt):  # a second one ends the requests in progress
            serve.delete(_APPLICATION)
    except RayError as error:
        raise ModelLoadError(f"Ray failed ({type(error).__name__}); its logs have the cause") from None
    finally:
        with suppress(Exception), redirect_stdout(None), redirect_stderr(None):  # Ray tells of each actor's end
            serve.shutdown()
            ray.shutdown()


def _check_cluster() -> None:
    here = ray.get_runtime_context().get_node_id()
    if not any(node["NodeID"] == here and _HEAD in node["Resources"] for node in ray.nodes()):
        raise InvalidInputError("replicas", "must be served from the cluster's head node; run the command there")
    if (status := serve.status()).proxies or status.applications:
        problem = "names a cluster where Ray Serve has its address already; end that with `serve shutdown`"
        raise InvalidInputError("ray_address", problem)


def _bind_replicas(home: Home, model: str, options: Options, count: int, settings: Settings) -> Any:
    ranks = options.num_ranks
    allotment = allot(options, count * ranks)
    tenants = -(-allotment.neighbours // allot(options, ranks).neighbours)
    has_actors = ranks > 1 and options.ray_address  # which reserve their own resources
    needs = allotment.resources(0 if has_actors else ranks)
    own = replace(options, device=allotment.device, lora_modules=None, chat_template=None, tokenizer_config=None)
    return serve.deployment(
        Replica,
        name="replica",
        num_replicas=count,
        ray_actor_options={"num_cpus": needs["CPU"], "num_gpus": needs["GPU"]},
        request_router_config=RequestRouterConfig(request_router_class=PrefixRouter),
        health_check_period_s=1,
        health_check_timeout_s=10,
        **_common(settings),
    ).bind(
        home, model, own if has_actors else replace(own, ray_address=None), allotment, tenants, settings.stall_timeout
    )


def _common(settings: Settings) -> dict[str, Any]:
    return {
        "max_ongoing_requests": _UNLIMITED,
        "graceful_shutdown_timeout_s": settings.shutdown_timeout,
        "graceful_shutdown_wait_loop_s": 0.2,
        "logging_config": _QUIET,
    }


def _http_options(settings: Settings, url: str) -> dict[str, Any]:
    return {
        "host": urlsplit(url).hostname,
        "port": urlsplit(url).port,
        "keep_alive_timeout_s": IDLE_CONNECTION_SECONDS,
        "ssl_certfile": settings.ssl_certfile and os.path.realpath(settings.ssl_certfile),
        "ssl_keyfile": settings.ssl_certfile and os.path.realpath(settings.ssl_keyfile or settings.ssl_certfile),
    }


def _deploy(application: Any, mailbox: Any) -> None:
    try:
        serve.run(application, name=_APPLICATION, logging_config=_QUIET)
        mailbox.post.remote(_READY)
    except Exception as error:
        mailbox.post.remote(ModelLoadError(f"the replicas did not start: {str(error).strip().splitlines()[-1]}"))


def _follow(mailbox: Any, announcement: str) -> None:
    """Once it serves, a replica that fails to start is only logged, and Serve tries again."""
    is_serving = False
    while True:
        match ray.get(mailbox.take.remote()):
            case Line(level, message):
                logger.log(level, "%s", message)
            case TokenmillError() as error if is_serving:
                logger.error("%s", error)
            case TokenmillError() as error:
                raise error
            case _:
                is_serving = True
                logger.info("%s", announcement)
