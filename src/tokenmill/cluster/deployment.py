"""Deploys the ingress and the replicas, relays their logs, and takes them down again."""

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

from tokenmill.arithmetic import ceil_div
from tokenmill.cluster.driver import Driver, LogLine, Mailbox, Watchdog
from tokenmill.cluster.ingress import Ingress
from tokenmill.cluster.plan import ClusterPlan
from tokenmill.cluster.replica import Replica
from tokenmill.cluster.router import PrefixRouter
from tokenmill.engine.parallel.ray_cluster import plan_worker_resources
from tokenmill.errors import InvalidInputError, ModelLoadError
from tokenmill.server.listener import IDLE_CONNECTION_SECONDS
from tokenmill.server.signals import FINAL_ERROR_SECONDS, handle_stop_signals

logger = logging.getLogger(__name__)

_APPLICATION = "tokenmill"
_HEAD = "node:__internal_head__"
_ON_HEAD = {"num_cpus": 0, "resources": {_HEAD: 0.001}}
# Images and prompts' logprobs outgrow Serve's limit of 4 MiB.
_LARGE_MESSAGES = {"runtime_env": {"env_vars": {"RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**31 - 1)}}}
# On busy cores Serve's proxy outlasts three checks of 5 s, and the start fails. A minute is the limit.
_SLOW_START = {"runtime_env": {"env_vars": {"RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60"}}}
_QUIET = {"log_level": "ERROR", "enable_access_log": False}
_COMMON = {
    "max_ongoing_requests": 2**20,  # by default Serve holds back all but 5; the application has its own queue and limit
    "graceful_shutdown_timeout_s": 2,  # the ingress has drained by then
    "graceful_shutdown_wait_loop_s": 0.2,
    "logging_config": _QUIET,
}
_READY = "ready"
_TEARDOWN_SECONDS = 10  # if it takes longer, the command exits, and the watchdog takes Serve down


def run(plan: ClusterPlan) -> None:
    """Serves the plan until SIGTERM or Ctrl-C."""
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    _check_cluster()
    mailbox = ray.remote(Mailbox).options(**_ON_HEAD).remote()
    driver = Driver(mailbox, str(Path.cwd()), logger.getEffectiveLevel())
    deploy_ingress = serve.deployment(name="ingress", ray_actor_options=_ON_HEAD | _LARGE_MESSAGES, **_COMMON)
    application = deploy_ingress(serve.ingress()(Ingress)).bind(driver, plan, _bind_replicas(driver, plan))

    handle_stop_signals(signal.default_int_handler, plan.settings.shutdown_timeout, _TEARDOWN_SECONDS)
    deploying = threading.Thread(target=_deploy, args=(application, mailbox), daemon=True)
    try:
        with _running_serve(plan, mailbox):
            deploying.start()
            _relay_until_stopped(mailbox, plan)
    except RayError as error:
        raise ModelLoadError(f"Ray failed ({type(error).__name__}); its logs have the cause") from None
    finally:
        if deploying.is_alive():  # Ray aborts the process if a thread calls it during the exit
            deploying.join(_TEARDOWN_SECONDS)


@contextmanager
def _running_serve(plan: ClusterPlan, mailbox: Any) -> Iterator[None]:
    watchdog = ray.remote(Watchdog).options(lifetime="detached", **_ON_HEAD).remote()
    try:
        watchdog.wait.remote(mailbox)
        ray.get(mailbox.await_watchdog.remote())
        serve.start("HeadOnly", _http_options(plan), logging_config=_QUIET, controller_options=_SLOW_START)
        yield
    finally:
        with suppress(Exception):
            serve.shutdown()
            ray.kill(watchdog)


def _check_cluster() -> None:
    here = ray.get_runtime_context().get_node_id()
    if not any(node["NodeID"] == here and _HEAD in node["Resources"] for node in ray.nodes()):
        raise InvalidInputError("replicas", "must be served from the cluster's head node", "run the command there")
    status = serve.status()
    if status.proxies or status.applications:
        cause = "names a cluster where Ray Serve has its address already"
        raise InvalidInputError("ray_address", cause, "end that with `serve shutdown`")


def _bind_replicas(driver: Driver, plan: ClusterPlan) -> Any:
    model, options, count, _, settings, _ = plan
    ranks = options.num_ranks
    worker = plan_worker_resources(options, count * ranks)
    tenants = ceil_div(worker.workers_per_node, plan_worker_resources(options, ranks).workers_per_node)
    ranks_are_actors = ranks > 1 and bool(options.ray_address)  # the ranks then reserve their own resources
    needs = worker.resources(0 if ranks_are_actors else ranks)
    options = replace(options, device=worker.device, lora_modules=None, chat_template=None, tokenizer_config=None)
    if not ranks_are_actors:
        options = replace(options, ray_address=None)
    return serve.deployment(
        Replica,
        name="replica",
        num_replicas=count,
        ray_actor_options={"num_cpus": needs["CPU"], "num_gpus": needs["GPU"]} | _LARGE_MESSAGES,
        request_router_config=RequestRouterConfig(request_router_class=PrefixRouter),
        health_check_period_s=1,
        health_check_timeout_s=10,
        **_COMMON,
    ).bind(driver, model, options, worker, tenants, settings.stall_timeout)


def _http_options(plan: ClusterPlan) -> dict[str, Any]:
    url, certificate = urlsplit(plan.url), plan.settings.ssl_certfile
    files = {"ssl_certfile": certificate, "ssl_keyfile": plan.settings.ssl_keyfile or certificate}
    tls = {name: os.path.realpath(path) for name, path in files.items() if path}
    return {"host": url.hostname, "port": url.port, "keep_alive_timeout_s": IDLE_CONNECTION_SECONDS, **tls}


def _deploy(application: Any, mailbox: Any) -> None:
    try:
        serve.run(application, name=_APPLICATION, logging_config=_QUIET)
        mailbox.post.remote(_READY)
    except Exception as error:
        mailbox.post.remote(ModelLoadError(f"the replicas did not start: {str(error).strip().splitlines()[-1]}"))


def _relay_until_stopped(mailbox: Any, plan: ClusterPlan) -> None:
    """Relays logs until Ctrl-C, then drains. After the start, a replica that fails is logged, and Serve retries."""
    if (message := _next_message(mailbox)) != _READY:
        raise message
    logger.info("serving %s at %s", plan.model, plan.url)
    with suppress(KeyboardInterrupt):
        while True:
            logger.error("%s", _next_message(mailbox))
    logger.info("stopping")
    try:
        _drain(plan.settings.shutdown_timeout)
    except KeyboardInterrupt:
        _drain(0)


def _drain(seconds: float) -> None:
    with suppress(TimeoutError):  # the ingress is stuck
        serve.get_app_handle(_APPLICATION).drain.remote(seconds).result(timeout_s=seconds + FINAL_ERROR_SECONDS)


def _next_message(mailbox: Any) -> Any:
    """Logs the lines that the deployments post, and returns the first message that is not one."""
    while isinstance(message := ray.get(mailbox.take.remote()), LogLine):
        logger.log(message.level, "%s", message.text, exc_info=message.error)
    return message
