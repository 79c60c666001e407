"""Finds out whether the CUDA backend can run here, without importing torch on a machine that has no GPU."""

import ctypes
import os
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path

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
    if reason := _why_triton_cannot_compile():
        return reason
    import torch

    if not torch.cuda.is_available():
        return f"PyTorch {torch.__version__} cannot use the GPU; install a CUDA build of it that suits the driver"
    if (capability := torch.cuda.get_device_capability()) < _MIN_CAPABILITY:
        return "the GPU has compute capability {}.{}; use one with {}.{} or more".format(*capability, *_MIN_CAPABILITY)
    try:
        import triton

        triton.runtime.driver.active.get_current_target()  # builds and loads a module, with no CUDA context yet
    except Exception as error:  # it has no class of its own for these
        return f"Triton cannot build its launcher ({str(error).strip()}); check the C compiler and TRITON_CACHE_DIR"
    return None


def _why_triton_cannot_compile() -> str | None:
    """Looks for what Triton needs for its launchers. Some may be in its cache, so a trial alone would prove nothing."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"Triton needs a C compiler, and found no {' or '.join(compilers)}; install one, or name it in CC"
    header = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    if not header.exists():
        return f"Triton needs {header}; install Python's headers, such as Debian's python3-dev"
    return None
