"""Chooses the device."""

import logging

from tokenmill.backends.backend import Backend
from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.backends.ops import Model
from tokenmill.backends.torch import availability
from tokenmill.errors import ModelLoadError
from tokenmill.options import Options

logger = logging.getLogger(__name__)


def require_device(options: Options) -> None:
    if options.device == "cuda" and (obstacle := availability.obstacle()):
        raise ModelLoadError(f"device cuda is not available: {obstacle}, or use `device` cpu")


def usable_gpus(device: str) -> int:
    """On this machine. With none, the model runs on the CPU."""
    if device == "cpu" or not (count := availability.count_gpus()):
        return 0
    if obstacle := availability.obstacle():
        logger.warning("running on the CPU, though there is a GPU: %s", obstacle)
        return 0
    return count


def open_backend(model: Model, options: Options, whole: Model | None = None) -> Backend:
    """`whole` is the model that this one is a stage of."""
    if not usable_gpus(options.device):
        return CpuBackend(model, options, whole=whole)
    from tokenmill.backends.torch.backend import TorchBackend
    from tokenmill.backends.torch.device import Device

    return TorchBackend(model, options, Device())
