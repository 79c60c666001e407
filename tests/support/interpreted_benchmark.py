"""Runs benchmarks/gpu.py on a tiny model in Triton's interpreter, to show that it works. Its figures mean nothing."""

import os
import sys

os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}  # before anything imports Triton
sys.path.insert(0, "benchmarks")

import gpu

from tests.support.gpu import HostDevice
from tests.support.interpreter import quicken
from tokenmill.backends.torch import availability, device

if __name__ == "__main__":
    availability.count_gpus, availability.why_unavailable, device.Device = lambda: 1, lambda: None, HostDevice
    quicken(setattr)
    sizes = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "num_hidden_layers": 1}
    gpu.SHAPES["tiny"] = "qwen3", sizes | {"num_attention_heads": 1, "num_key_value_heads": 1}
    gpu.DEVICE, gpu.ROUNDS, gpu.COPIED_FLOATS = "cpu", 1, 2**10
    gpu.FEW_STREAMS, gpu.STREAMS, gpu.PROMPT_TOKENS, gpu.LONG_PROMPT_TOKENS, gpu.NEW_TOKENS = 2, 3, 4, 8, 4
    sys.argv[1:] = "--shape", "tiny", "--weight-formats", "int4"
    gpu.main()
