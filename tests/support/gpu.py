"""The CUDA backend's device: a GPU under scripts/test-gpu, and otherwise Triton's interpreter on CPU tensors."""

import os

import torch

from benchmarks.random_model import save_byte_tokenizer
from tests.support.checkpoints import save_weights
from tests.support.families import FAMILIES
from tokenmill.backends.torch.device import Device
from tokenmill.backends.torch.kernels.matmul import Hardware

ON_GPU = bool(os.environ.get("TOKENMILL_TEST_GPU"))


class HostDevice:
    """Its graphs run their work again, on the same buffers, as a replay would."""

    name = "interpreted"
    torch_device = torch.device("cpu")
    hardware = Hardware(processors=4, shared_bytes=2**17)
    total_bytes = 2**30

    def select(self):
        pass

    def compute_dtype(self, stored):
        return torch.float32 if stored == torch.bfloat16 else stored  # the interpreter gets bf16 wrong

    def memory(self):
        return self.total_bytes, self.total_bytes

    def empty_cache(self):
        pass

    def peak_memory_of(self, work):
        """Too slow to interpret in every test."""
        return 2**20

    def upload(self, values, into=None):
        if into is None:
            return torch.tensor(values)
        into[: len(values)] = torch.tensor(values)
        return into

    def download(self, tensors):
        values = [tensor.tolist() for tensor in tensors]
        return lambda: values

    def measure_bandwidth(self):
        return 1e9

    def capture(self, work, warm_up):
        return work


def open_device():
    return Device() if ON_GPU else HostDevice()


def save_offline(folder, family, dtype="float32", **changes):
    model_type, config = FAMILIES[family]
    save_weights(folder, model_type, config | changes, dtype)
    save_byte_tokenizer(folder)
    return folder
