"""Joins a Ray cluster, or starts one, and works out what each of a model's processes may take of it."""

import logging
import os
from importlib.util import find_spec
from typing import NamedTuple

from tokenmill.errors import ModelLoadError
from tokenmill.options import Options

_LOOPBACK = ("127.", "localhost:", "[::1]:")


class Allotment(NamedTuple):
    """For each process."""

    device: str
    cpus: int
    neighbours: int  # on its node, with itself

    def resources(self, processes: int = 1) -> dict[str, int]:
        return {"CPU": self.cpus * processes, "GPU": processes * (self.device == "cuda")}


def require_extra(*packages: str) -> None:
    if missing := [name for name in packages if not find_spec(name)]:
        fix = 'in tokenmill\'s folder, run pip install ".[distributed]"'
        raise ModelLoadError(f"ranks and replicas need {missing[0]}, which is not installed; {fix}")


def connect(address: str | None, cpus: int | None = None) -> None:
    """Without an address, to a cluster of our own with so many CPUs. Ray reads its settings as it is imported."""
    require_extra("ray")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if not address or address.startswith(_LOOPBACK):  # despite its name, this keeps Ray to loopback on Linux too
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    import ray

    if ray.is_initialized():
        return
    own = {} if address else {"num_cpus": cpus, "include_dashboard": False}
    try:
        ray.init(address or "local", logging_level=logging.ERROR, log_to_driver=False, **own)
    except (ConnectionError, RuntimeError, ValueError) as error:
        fix = "check --ray-address, and that this machine is one of the cluster's nodes"
        raise ModelLoadError(f"Ray did not start ({error}); {fix if address else 'see its logs'}") from None


def allot(options: Options, count: int) -> Allotment:
    """`count` processes share the cluster's nodes evenly."""
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1]
    with_gpus = [node for node in nodes if node.get("GPU")]
    device = options.device if options.device != "auto" else "cuda" if with_gpus else "cpu"
    kind, nodes = ("GPU", with_gpus) if device == "cuda" else ("CPU", nodes)
    each = options.threads or 1 if device == "cpu" else 1
    if (room := sum(int(node[kind]) // each for node in nodes)) < count:
        raise ModelLoadError(
            f"{count} processes need {each} {kind} each, and the Ray cluster has room for {room}; "
            "add nodes, or lower the parallel sizes, --replicas or --threads"
        )
    if device == "cuda":
        return Allotment(device, 1, 1)
    neighbours = -(-count // len(nodes))
    return Allotment(
        device, options.threads or max(int(min(node["CPU"] for node in nodes)) // neighbours, 1), neighbours
    )
