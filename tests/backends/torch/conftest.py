import pytest
from triton.runtime import interpreter

from tests.support.gpu import ON_GPU, open_device
from tests.support.interpreter import quicken
from tokenmill import LLM
from tokenmill.backends.torch import availability
from tokenmill.backends.torch import device as device_module


@pytest.fixture(autouse=True)
def quicker_interpreter(monkeypatch):
    quicken(monkeypatch.setattr)


@pytest.fixture(autouse=True)
def ordered_products(monkeypatch):
    """The interpreter leaves the order of a product's sums to BLAS. Tensor cores add 16 inputs at a time, in order."""

    def dot(self, a, b, sums, *_):
        total = sums.data
        for first in range(0, len(b.data), 16):
            total = (total + a.data[:, first : first + 16].astype("f8") @ b.data[first : first + 16]).astype("f4")
        return interpreter.TensorHandle(total, sums.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)


@pytest.fixture
def device():
    return open_device()


@pytest.fixture
def on_cuda(monkeypatch):
    """Loads a model with `device="cuda"`."""
    if not ON_GPU:
        monkeypatch.setattr(availability, "count_gpus", lambda: 1)
        monkeypatch.setattr(availability, "why_unavailable", lambda: None)
        monkeypatch.setattr(device_module, "Device", open_device)
    small = {"device": "cuda", "kv_cache_memory_bytes": 2**25, "max_num_seqs": 4}
    return lambda model, **options: LLM(model, **small | options)
