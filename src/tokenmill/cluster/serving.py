"""Checks a plan before Ray starts, which takes seconds, and then deploys it."""

from dataclasses import replace

from tokenmill import validation
from tokenmill.backends.opening import require_device, usable_gpus
from tokenmill.checkpoint.opening import open_checkpoint
from tokenmill.cluster.plan import ClusterPlan
from tokenmill.engine.parallel.ray_cluster import connect
from tokenmill.errors import InvalidInputError
from tokenmill.models.building import check_architecture
from tokenmill.resources import usable_cores

MAX_REPLICAS = 1024


def serve_replicas(plan: ClusterPlan) -> None:
    model, options, count, _, settings, _ = plan
    validation.integer("replicas", count, 1, MAX_REPLICAS)
    if settings.ssl_ca_certs:
        raise InvalidInputError("ssl_ca_certs", "is not enforced by Ray Serve", "check clients in a proxy before it")
    if not options.ray_address:
        require_device(options)
        options = replace(options, device="cuda" if usable_gpus(options.device) else "cpu")
    if open_checkpoint(model, options, check_architecture).ir_folder:
        raise InvalidInputError("replicas", "is not for OpenVINO IR", "give safetensors or GGUF")
    connect(options.ray_address, max(usable_cores(), count * options.num_ranks * (options.threads or 1)))
    from tokenmill.cluster import deployment

    deployment.run(plan._replace(options=options))
