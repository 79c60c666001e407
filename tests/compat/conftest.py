import itertools
import socket
from contextlib import ExitStack

import pytest

from tests.support.scripted import wait_until
from tests.support.serving import Client, server_process


@pytest.fixture
def ovms(tmp_path):
    """Starts `tokenmill ovms` on loopback, and gives a client once it is ready. Its `log` is a path."""
    numbers = itertools.count()

    def start(*arguments, env=None, key=None):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = ["--rest_bind_address", "127.0.0.1", "--rest_port", probe.getsockname()[1]]
        log = tmp_path / f"log{next(numbers)}"
        process, url = stack.enter_context(server_process(log, "ovms", *address, *arguments, env=env))
        client = Client(url, key, "/v3")
        stack.callback(client.close)
        wait_until(lambda: client.http.get("/v2/health/ready").status_code == 200)
        client.process, client.log = process, log
        return client

    with ExitStack() as stack:
        yield start
