"""Deploys the ingress and the replicas, stays with them, and takes them down again."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.config import RequestRouterConfig

from tokenmill.cluster.home import Heir, Home, Line, Mailbox
from tokenmill.cluster.ingress import Ingress
from tokenmill.cluster.plan import Plan
from tokenmill.cluster.replica import Replica
from tokenmill.cluster.router import PrefixRouter
from tokenmill.engine.parallel.ray_cluster import plan_worker_resources
from tokenmill.errors import InvalidInputError, ModelLoadError
from tokenmill.server.listener import IDLE_CONNECTION_SECONDS
from tokenmill.server.settings import Settings

logger = logging.getLogger(__name__)

_APPLICATION = "tokenmill"
_HEAD = "node:__internal_head__"
_ON_HEAD = {"num_cpus": 0, "resources": {_HEAD: 0.001}}
# Images and prompts' logprobs outgrow its 4 MiB.
_LARGE_MESSAGES = {"runtime_env": {"env_vars": {"RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**31 - 1)}}}
# On busy cores its proxy outlasts three checks of 5 s, and the start fails. Serve still gives up after a minute.
_PATIENT = {"runtime_env": {"env_vars": {"RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60"}}}
_QUIET = {"log_level": "ERROR", "enable_access_log": False}
_COMMON = {
    "max_ongoing_requests": 2**20,  # by default Serve holds back all but 5; the application has its own queue and limit
    "graceful_shutdown_timeout_s": 2,  # the ingress has drained by then
    "graceful_shutdown_wait_loop_s": 0.2,
    "logging_config": _QUIET,
}
_READY = "ready"


def run(plan: Plan) -> None:
    """Until SIGTERM or Ctrl-C."""
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    _check_cluster()
    mailbox = ray.remote(Mailbox).options(**_ON_HEAD).remote()
    home = Home(mailbox, str(Path.cwd()), logger.getEffectiveLevel())
    deploy_ingress = serve.deployment(name="ingress", ray_actor_options=_ON_HEAD | _LARGE_MESSAGES, **_COMMON)
    application = deploy_ingress(serve.ingress()(Ingress)).bind(home, plan, _bind_replicas(home, plan))

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with _running_serve(plan, mailbox):
            threading.Thread(target=_deploy, args=(application, mailbox), daemon=True).start()
            _follow(mailbox, plan)
    except RayError as error:
        raise ModelLoadError(f"Ray failed ({type(error).__name__}); its logs have the cause") from None


@contextmanager
def _running_serve(plan: Plan, mailbox: Any) -> Iterator[None]:
    heir = ray.remote(Heir).options(lifetime="detached", **_ON_HEAD).remote()
    try:
        heir.wait.remote(mailbox)
        ray.get(mailbox.await_heir.remote())
        http = _http_options(plan.settings, plan.url)
        serve.start("HeadOnly", http, logging_config=_QUIET, controller_options=_PATIENT)
        yield
    finally:
        with suppress(Exception):
            serve.shutdown()
            ray.kill(heir)


def _check_cluster() -> None:
    here = ray.get_runtime_context().get_node_id()
    if not any(node["NodeID"] == here and _HEAD in node["Resources"] for node in ray.nodes()):
        raise InvalidInputError("replicas", "must be served from the cluster's head node", "run the command there")
    if (status := serve.status()).proxies or status.applications:
        problem = "names a cluster where Ray Serve has its address already; end that with `serve shutdown`"
        raise InvalidInputError("ray_address", problem)


def _bind_replicas(home: Home, plan: Plan) -> Any:
    model, options, count, _, settings, _ = plan
    ranks = options.num_ranks
    allotment = plan_worker_resources(options, count * ranks)
    tenants = -(-allotment.workers_per_node // plan_worker_resources(options, ranks).workers_per_node)
    has_actors = ranks > 1 and options.ray_address  # which reserve their own resources
    needs = allotment.resources(0 if has_actors else ranks)
    own = replace(options, device=allotment.device, lora_modules=None, chat_template=None, tokenizer_config=None)
    return serve.deployment(
        Replica,
        name="replica",
        num_replicas=count,
        ray_actor_options={"num_cpus": needs["CPU"], "num_gpus": needs["GPU"]} | _LARGE_MESSAGES,
        request_router_config=RequestRouterConfig(request_router_class=PrefixRouter),
        health_check_period_s=1,
        health_check_timeout_s=10,
        **_COMMON,
    ).bind(
        home, model, own if has_actors else replace(own, ray_address=None), allotment, tenants, settings.stall_timeout
    )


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


def _follow(mailbox: Any, plan: Plan) -> None:
    """Once it serves, a replica that fails to start is only logged, and Serve tries again."""
    if (letter := _next_letter(mailbox)) != _READY:
        raise letter
    logger.info("serving %s at %s", plan.model, plan.url)
    with suppress(KeyboardInterrupt):
        while True:
            logger.error("%s", _next_letter(mailbox))
    logger.info("stopping")
    drain = serve.get_app_handle(_APPLICATION).drain
    try:
        drain.remote(plan.settings.shutdown_timeout).result()
    except KeyboardInterrupt:
        drain.remote(0).result()


def _next_letter(mailbox: Any) -> Any:
    while isinstance(letter := ray.get(mailbox.take.remote()), Line):
        logger.log(letter.level, "%s", letter.message)
    return letter
