"""Finds out whether the CUDA backend can run here, without importing torch on a machine that has no GPU."""

import ctypes
from importlib.util import find_spec

from tokenmill.errors import how_to_install

_MIN_CAPABILITY = (8, 0)


def count_gpus() -> int:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    return count.value if driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 else 0


def why_unavailable() -> str | None:
    """Returns why the CUDA backend cannot run, with the fix, or None if it can."""
    if not count_gpus():
        return "no NVIDIA GPU was found; check the driver and CUDA_VISIBLE_DEVICES"
    if not (find_spec("torch") and find_spec("triton")):
        return f"PyTorch and Triton are not installed; {how_to_install('cuda')}"
    import torch

    if not torch.cuda.is_available():
        return f"PyTorch {torch.__version__} cannot use the GPU; install a CUDA build of it that suits the driver"
    if (capability := torch.cuda.get_device_capability()) < _MIN_CAPABILITY:
        return "the GPU has compute capability {}.{}; use one with {}.{} or more".format(*capability, *_MIN_CAPABILITY)
    return None
