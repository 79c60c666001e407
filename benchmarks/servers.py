"""Starts a server on loopback, and talks to it with as little work as a client can do."""

import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from typing import Any

TOKENMILL_SERVE = [sys.executable, "-m", "tokenmill", "serve", "--prefix-cache-disk", "0"]  # no run may help another


@contextmanager
def running(command: Sequence[object]) -> Iterator[int]:
    """Yields the port, once /health is green."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not _is_healthy(port):
                if process.poll() is not None:
                    raise SystemExit(f"this did not start: {' '.join(words)}")
                time.sleep(0.02)
            yield port
        finally:
            process.terminate()


def send(port: int, path: str, body: Any = None) -> HTTPConnection:
    """A GET without a body. Bytes go as they are, and anything else as JSON."""
    connection = HTTPConnection("127.0.0.1", port, timeout=3600)
    content = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    connection.request("GET" if body is None else "POST", path, content, {"content-type": "application/json"})
    return connection


def fetch(port: int, path: str, body: Any = None) -> tuple[int, str]:
    with closing(send(port, path, body)) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


def chunks_of(stream: str) -> list[dict[str, Any]]:
    return [json.loads(line[6:]) for line in stream.split("\n") if line.startswith("data: {")]


def _is_healthy(port: int) -> bool:
    with suppress(OSError):
        return fetch(port, "/health")[0] == 200
    return False
