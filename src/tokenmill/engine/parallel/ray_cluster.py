"""Joins a Ray cluster, or starts one, and works out what each of a model's processes may take of it."""

import logging
import os
import socket
from importlib.util import find_spec
from typing import NamedTuple
from urllib.parse import urlsplit

from tokenmill.arithmetic import ceil_div
from tokenmill.errors import InvalidInputError, ModelLoadError, how_to_install
from tokenmill.options import Options

_PROBE_SECONDS = 10
_LOOPBACK = ("127.", "localhost:", "[::1]:")


class WorkerResources(NamedTuple):
    """Says what each worker process gets of the cluster."""

    device: str
    cpus: int
    workers_per_node: int  # on its node, with itself

    def resources(self, processes: int = 1) -> dict[str, int]:
        return {"CPU": self.cpus * processes, "GPU": processes if self.device == "cuda" else 0}


def require_extra(*packages: str) -> None:
    if missing := [name for name in packages if not find_spec(name)]:
        fix = how_to_install("distributed")
        raise ModelLoadError(f"ranks and replicas need {missing[0]}, which is not installed; {fix}")


def connect(address: str | None, cpus: int | None = None) -> None:
    """Joins the cluster at `address`. Without one, it starts a local cluster with `cpus` CPUs."""
    require_extra("ray")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray
    from ray._private import ray_constants, worker  # these have no public switch, so pyproject.toml bounds Ray

    if ray.is_initialized():
        return
    address = address and _find_head(address)
    if not address or address.startswith(_LOOPBACK):  # despite its name, this keeps Ray to loopback on Linux too
        os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR], ray_constants.ENABLE_RAY_CLUSTER = "0", False
    worker._worker_logs_enabled = False  # or it tells of each actor's death on stdout, amid an answer
    local_options = {} if address else {"num_cpus": cpus, "include_dashboard": False}
    try:
        ray.init(address or "local", logging_level=logging.ERROR, log_to_driver=False, **local_options)
    except (ConnectionError, RuntimeError, ValueError) as error:
        fix = "check that this machine is one of the cluster's nodes" if address else "see its logs"
        raise ModelLoadError(f"Ray did not start ({error}); {fix}") from None


def _find_head(address: str) -> str:
    """Returns the head's address once it answers. Ray itself would try a wrong address for many minutes."""
    from ray._private.services import get_ray_address_from_environment

    try:
        found: str = get_ray_address_from_environment(address, None) if address == "auto" else address
        parts = urlsplit(f"//{found}")
        socket.create_connection((parts.hostname, parts.port or 0), _PROBE_SECONDS).close()
    except (OSError, ValueError) as error:
        cause = f"is {address}, where no cluster answers ({error})"
        raise InvalidInputError("ray_address", cause, "give its head's HOST:PORT") from None
    return found


def plan_worker_resources(options: Options, count: int) -> WorkerResources:
    """Divides the cluster's nodes evenly among `count` processes."""
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1]
    with_gpus = [node for node in nodes if node.get("GPU")]
    device = options.device if options.device != "auto" else "cuda" if with_gpus else "cpu"
    resource, nodes = ("GPU", with_gpus) if device == "cuda" else ("CPU", nodes)
    each = (options.threads or 1) if device == "cpu" else 1
    if (room := sum(int(node[resource]) // each for node in nodes)) < count:
        raise ModelLoadError(
            f"{count} processes need {each} {resource} each, and the Ray cluster has room for {room}; "
            "add nodes, or lower the parallel sizes, the replicas or `threads`"
        )
    if device == "cuda":
        return WorkerResources(device, 1, 1)
    workers_per_node = ceil_div(count, len(nodes))
    fewest_cpus = int(min(node["CPU"] for node in nodes))
    return WorkerResources(device, options.threads or max(fewest_cpus // workers_per_node, 1), workers_per_node)
