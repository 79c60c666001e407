"""Checks what it can before Ray starts, which takes seconds."""

from collections.abc import Callable
from dataclasses import replace

from tokenmill import validation
from tokenmill.api.loaded_model import LoadedModel
from tokenmill.backends.opening import require_device, usable_gpus
from tokenmill.checkpoint.opening import open_checkpoint
from tokenmill.engine.ray_cluster import connect
from tokenmill.errors import InvalidInputError
from tokenmill.options import Options
from tokenmill.resources import usable_cores
from tokenmill.server.served_model import ServedModel
from tokenmill.server.settings import Settings

MAX_REPLICAS = 1024


def serve_replicas(
    model: str,
    options: Options,
    count: int,
    present: Callable[[LoadedModel], ServedModel],
    settings: Settings,
    url: str,
) -> None:
    """`present` gives the model its names and limits."""
    validation.integer("replicas", count, 1, MAX_REPLICAS)
    if settings.ssl_ca_certs:
        raise InvalidInputError("ssl_ca_certs", "is not enforced by Ray Serve; check clients in a proxy before it")
    if not options.ray_address:
        require_device(options)
        options = replace(options, device="cuda" if usable_gpus(options.device) else "cpu")
    if open_checkpoint(model, options).ir_folder:
        raise InvalidInputError("replicas", "is not for OpenVINO IR; give safetensors or GGUF")
    connect(options.ray_address, max(usable_cores(), count * options.num_ranks * (options.threads or 1)))
    from tokenmill.cluster import deployment

    deployment.run(model, options, count, present, settings, url)
