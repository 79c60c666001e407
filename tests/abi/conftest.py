import os
import subprocess
from pathlib import Path

import pytest

from tests.support.commands import tokenmill


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """Compiles against the installed library, as the docs say to."""
    flags = tokenmill("c-config", "--cflags", "--libs").stdout.split()

    def build(compiler, *arguments):
        program = tmp_path_factory.mktemp("abi") / "program"
        subprocess.run([compiler, "-Wall", "-Werror", *arguments, *flags, "-o", program], check=True)
        return program

    return build


@pytest.fixture(scope="session")
def run():
    """With no path to any Python, and outside the checkout."""

    def run(program, *arguments, **variables):
        kept = {name: value for name, value in os.environ.items() if name.startswith(("HF_", "HOME", "TOKENMILL_"))}
        command = [program, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, env=kept | variables, cwd="/", timeout=300)
        assert "Traceback" not in done.stderr, done.stderr
        return done

    return run


@pytest.fixture(scope="session")
def library():
    return Path(tokenmill("c-config", "--library").stdout.strip())
