"""The interpreter accepts code that the compiler refuses, so every kernel is also compiled, with no GPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.gpu import ON_GPU
from tokenmill.backends.torch import kernels


@pytest.mark.skipif(ON_GPU, reason="the other tests compile them")
@pytest.mark.parametrize(("capability", "shared_bytes"), [(90, 227 * 1024), (86, 99 * 1024)], ids=["sm_90", "sm_86"])
def test_every_kernel_compiles_and_fits(request, capability, shared_bytes):
    command = [sys.executable, "-m", "tests.support.compile_kernels", str(capability), str(shared_bytes)]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(command, env=environment, cwd=request.config.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    compiled = [json.loads(line) for line in done.stdout.splitlines()]
    launched = {
        f"{path.stem}.{name}"
        for path in Path(kernels.__file__).parent.glob("*.py")
        for name in re.findall(r"\blaunch\(\s*(_\w+)", path.read_text())
    }
    assert {kernel["name"] for kernel in compiled} == launched
    assert [kernel for kernel in compiled if not kernel["bytes"] or kernel["shared"] > shared_bytes] == []
    # Tiles that differ in their instructions would differ in their order of adding.
    products = [kernel["is_wgmma"] for kernel in compiled if kernel["name"] == "matmul._multiply" and kernel["is_mma"]]
    assert set(products) == {capability == 90}
