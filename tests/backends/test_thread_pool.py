import subprocess
from pathlib import Path

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"


def test_an_exception_in_a_task_reaches_the_caller(tmp_path):
    """The bindings turn whatever reaches them into a Python exception."""
    sources = [HERE / "thread_pool_failure.cpp", CSRC / "thread_pool.cpp"]
    subprocess.run(["g++", "-std=c++20", "-pthread", "-I", CSRC, *sources, "-o", tmp_path / "check"], check=True)
    assert subprocess.run([tmp_path / "check"], timeout=120, check=False).returncode == 0
