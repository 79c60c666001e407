"""Imports OpenVINO privately, and checks its devices."""

import os
import sys
from typing import Any

from tokenmill.errors import ModelLoadError

# OpenVINO would otherwise run on a mapping of the files, and die or answer wrongly once they were overwritten.
UNMAPPED = {"ENABLE_MMAP": False}
_VIRTUAL_DEVICES = ("AUTO", "HETERO", "MULTI", "BATCH")


def import_openvino() -> Any:
    """Returns the package. A worker must call this before anything else imports it."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # or importing OpenVINO reports to Intel
    os.umask(0o077)  # the compiled models that OpenVINO caches hold the weights
    import openvino

    return openvino


def require_device(name: str) -> None:
    """Raises if a named device is absent. OpenVINO itself would skip one that is listed, as in AUTO:GPU,CPU."""
    first, _, listed = name.partition(":")
    present = import_openvino().Core().available_devices
    for device in filter(None, listed.split(",")) if first in _VIRTUAL_DEVICES else [name]:
        device = device.partition("(")[0].removesuffix(".0")
        if not device.startswith("-") and device not in (known.removesuffix(".0") for known in present):
            raise ModelLoadError(f"the device {device} is absent; set `target_device` to {' or '.join(present)}")
