"""Chooses the device, and opens its backend."""

import logging

from tokenmill.backends.backend import DeviceBackend
from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.backends.ops import Model
from tokenmill.backends.torch import availability
from tokenmill.errors import ModelLoadError
from tokenmill.options import Options

logger = logging.getLogger(__name__)


def require_device(options: Options) -> None:
    if options.device == "cuda" and (reason := availability.why_unavailable()):
        raise ModelLoadError(f"device cuda is not available: {reason}, or use `device` cpu")


def usable_gpus(device: str) -> int:
    """Returns how many of this machine's GPUs can be used. With none, the model runs on the CPU."""
    if device == "cpu" or not (count := availability.count_gpus()):
        return 0
    if reason := availability.why_unavailable():
        logger.warning("running on the CPU, though there is a GPU: %s", reason)
        return 0
    return count


def open_backend(model: Model, options: Options, whole: Model | None = None) -> DeviceBackend:
    """Returns a backend for the model. If that is a pipeline stage, `whole` is the model that it was cut from."""
    if not usable_gpus(options.device):
        return CpuBackend(model, options, whole=whole)
    from tokenmill.backends.torch.backend import TorchBackend
    from tokenmill.backends.torch.device import Device

    return TorchBackend(model, options, Device())
