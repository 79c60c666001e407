import subprocess
import sys
from pathlib import Path

SOAK = Path(__file__).parents[2] / "benchmarks/soak.py"


def test_a_short_soak(tiny):
    command = [sys.executable, SOAK, "--only", "mixed", "--model", tiny, "--requests", "300", "--distinct", "30"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(outcome in done.stdout for outcome in ("same as alone", "left", "refused"))
