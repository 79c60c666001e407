import os
import subprocess
import sys
import tempfile

import pytest

from tests.support import two_nodes


@pytest.fixture(scope="module")
def ray_environment():
    """Ray's sockets need a short path, and its token and its state must not be the user's."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield os.environ | {"RAY_TMPDIR": folder, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "only-for-a-test"}


@pytest.fixture(scope="module")
def cluster(ray_environment):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-P", two_nodes.__file__], env=ray_environment, **pipes) as nodes:
        address = nodes.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        yield address
