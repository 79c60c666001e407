"""Compiles every kernel for a GPU that need not be there, and prints a line of JSON for each variant.

It takes a process of its own, since Triton decides at import whether to interpret. The arguments are the compute
capability and the shared memory that a program may use.
"""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.support.gpu import HostDevice
from tests.support.kernel_rig import KernelRig
from tests.support.sparse import sparse_inputs
from tokenmill.backends.backend import SampleRequest, Sampling
from tokenmill.backends.ops import Activation, PagedKv, Routing
from tokenmill.backends.torch.kernels.low_rank import add_embedding_updates, add_updates
from tokenmill.backends.torch.kernels.matmul import Hardware
from tokenmill.backends.torch.sampling import sample
from tokenmill.sampling_params import SamplingParams


def compile_instead_of_launching(capability):
    target = GPUTarget("cuda", capability, 32)
    driver = {"get_current_target": lambda: target, "get_current_device": lambda: 0, "get_current_stream": lambda _: 0}
    triton.runtime.driver.set_active(SimpleNamespace(**driver))
    run, seen = triton.JITFunction.run, set()

    def compile_only(self, *arguments, warmup, **keywords):
        kernel = run(self, *arguments, warmup=True, **keywords)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            name = f"{self.fn.__module__.rpartition('.')[2]}.{self.__name__}"
            sizes, ptx = {"shared": kernel.metadata.shared, "bytes": len(kernel.asm["cubin"])}, kernel.asm["ptx"]
            print(json.dumps({"name": name, **sizes, "is_mma": "mma." in ptx, "is_wgmma": "wgmma.mma_async" in ptx}))

    triton.JITFunction.run = compile_only


def launch_everything(device):
    """At the sizes of real models."""
    rig = KernelRig(device)
    for stored, rows in (("bf16", 1), ("bf16", 2048), ("f32", 64), ("q8_0", 1), ("q4_k", 2048), ("mxfp4", 32)):
        layer, _ = rig.layer(stored, 4096, 1024)
        rig.run(lambda ops, x, layer=layer: ops.linear(x, layer)[0], rig.random(rows, 1024))
    narrow, _ = rig.layer("q4_0", 256, 256)
    rig.run(lambda ops, x: ops.linear(x, narrow)[0], rig.random(1, 256))
    rig.run(lambda ops, _: ops.embed(layer), rig.random(1, 1))
    for dtype, cache, heads in (
        ("f16", PagedKv(8, 128), 32),
        ("u8", PagedKv(8, 128), 32),
        ("f32", PagedKv(8, 128), 32),
        ("f16", PagedKv(2, 256, window=512), 8),
        ("f16", PagedKv(1, 576, latent_dim=512), 16),
    ):
        keys = rig.random(20, cache.heads * cache.head_dim)
        rig.attend(cache, dtype, rig.random(20, heads * cache.head_dim), keys, keys, [19, 1], cap=30.0)
    experts, _ = rig.experts("bf16", 8, 256, 256)
    routing = Routing(2, groups=4, top_groups=2)
    rig.run(
        lambda ops, x: ops.experts(x, ops.columns(x, 0, 8), routing, experts, Activation("silu")), rig.random(4, 256)
    )
    rig.run(lambda ops, x: ops.normalize(ops.add(x, x), rig.norm(4096)), rig.random(1, 4096))
    convolution, recurrence = layers = rig.recurrent_layers(2, 128, 4, 128)
    inputs = (rig.random(3, 1024), rig.random(3, 4))
    rig.recur(layers, *inputs, rig.random(3, 4), [3])
    dilated = replace(convolution, bias=rig.floats(1024), dilation=3, applies_silu=False)
    mamba = replace(recurrence, skip=rig.floats(4))
    rig.run(lambda ops, x, dt: ops.recur(mamba, ops.convolve(dilated, x), dt), *inputs)
    sparse = sparse_inputs(rig.rng, 20, 2, 12, 256, 128)
    rig.attend_sparse(PagedKv(2, 256), PagedKv(1, 128, compress_ratio=4), 512, sparse, [20])
    rig.run(
        lambda ops, x: ops.add_to_streams(x, ops.mix_streams(x, x, 4), ops.dot_by_head(x, x, 4)), rig.random(1, 10240)
    )
    add_updates(torch.zeros(1, 4096).bfloat16(), torch.zeros(1, 1024), torch.zeros(1, 4, dtype=torch.int32), 0, 16)
    tokens = torch.zeros(1, dtype=torch.int32)
    add_embedding_updates(tokens, tokens, 151936, torch.zeros(1, 1024), torch.zeros(1, 4, dtype=torch.int32), 0, 16)
    draw = SampleRequest(0, Sampling.of(SamplingParams(), 0, 0), 0, 1, 0)
    sample(device, torch.zeros(1, 151936), [draw], torch.zeros(1, dtype=torch.int32))


if __name__ == "__main__":
    compile_instead_of_launching(int(sys.argv[1]))
    host = HostDevice()
    host.hardware, host.compute_dtype = Hardware(132, int(sys.argv[2])), lambda stored: stored
    launch_everything(host)
