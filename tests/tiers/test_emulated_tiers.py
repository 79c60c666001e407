"""Tiers that this processor lacks, against the portable one: x86 through SIMDe, and NEON under qemu-user.

Those that it has are tested natively, in tests/backends.
"""

import hashlib
import io
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
SOURCES = [
    HERE / "driver.cpp",
    *(
        CSRC / f"{name}.cpp"
        for name in ("adapters", "experts", "mixers", "operations", "program", "thread_pool", "workspace")
    ),
]
FLAGS = ["-std=c++20", "-O0", "-ffp-contract=off", "-Wall", "-Wextra", "-Werror", "-Wno-psabi", "-pthread"]
SIMDE = ["g++", "-isystem", HERE / "simde"]
# The compiler with its flags, and what runs the result.
BUILDS = {
    "portable": (["g++", "-fsanitize=address"], []),
    "avx_vnni": (SIMDE, []),
    "avx512_vnni": (SIMDE, []),
    "neon_dotprod": (["aarch64-linux-gnu-g++", "-march=armv8.2-a+dotprod", "-static"], ["qemu-aarch64", "-cpu", "max"]),
}
INTEGER_ATTENTION = ("attend2", "attend3")
HAS_TOOLS = (
    all(map(shutil.which, ["g++", "aarch64-linux-gnu-g++", "qemu-aarch64"])) and Path("/usr/include/simde").exists()
)

pytestmark = pytest.mark.skipif(
    not HAS_TOOLS and not os.environ.get("CI"), reason="needs libsimde-dev, g++-aarch64-linux-gnu and qemu-user"
)


def build(tier):
    """A program is kept in build/ for as long as its sources and its command stay the same."""
    compiler, _ = BUILDS[tier]
    defines = [f'-DTIER_HEADER="isa/{tier}.h"', "-DTIER_KERNELS=kernels_under_test"]
    command = [*compiler, *FLAGS, *defines, *SOURCES, CSRC / "kernels/tier.cpp"]
    inputs = sorted([*CSRC.rglob("*.cpp"), *CSRC.rglob("*.h"), *HERE.rglob("*.cpp"), *HERE.rglob("*.h")])
    digest = hashlib.sha256(b"".join([repr(command).encode(), *map(Path.read_bytes, inputs)])).hexdigest()
    program = HERE.parents[1] / "build/emulated" / tier / digest
    if not program.exists():
        shutil.rmtree(program.parent, ignore_errors=True)
        program.parent.mkdir(parents=True)
        subprocess.run([*command, "-o", program.with_suffix(".new")], check=True)
        program.with_suffix(".new").rename(program)
    return program


def build_and_run(tier):
    _, runner = BUILDS[tier]
    output = io.BytesIO(subprocess.check_output([*runner, build(tier)], timeout=600))
    lines = (line.decode().split() for line in iter(output.readline, b""))
    return {name: np.frombuffer(output.read(4 * int(count)), np.float32) for name, count in lines}


@pytest.fixture(scope="module")
def results():
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        return dict(zip(BUILDS, threads.map(build_and_run, BUILDS), strict=True))


@pytest.mark.parametrize("tier", [tier for tier in BUILDS if tier != "portable"])
def test_a_tier_agrees_with_the_portable_one_and_with_itself(results, tier):
    assert len(results["portable"]) == 94
    for name, expected in results["portable"].items():
        actual = results[tier][name]
        assert np.isfinite(expected).all(), name
        if name.startswith("exact/"):
            assert (actual == expected).all(), name
        elif name.startswith("pieces/"):
            assert (actual == results[tier][name.removeprefix("pieces/")]).all(), name
        else:
            errors = np.abs(actual - expected) / np.abs(expected).max()
            if name.startswith(INTEGER_ATTENTION):  # a weight on the edge between two 16-bit steps may round either way
                assert errors.max() <= 4 / 2**15, name
                assert np.mean(errors > 1e-5) < 0.02, name
            else:
                assert errors.max() <= 1e-5, name
