"""Renders Markdown in a child process, where it holds no lock that an engine needs, and can be stopped.

A lexer's regular expression can take minutes over some texts, and cannot be interrupted in a thread.
"""

import asyncio
import subprocess
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

from tokenmill.engine.child import start_child
from tokenmill.server.errors import HttpError

_START_SECONDS, _RENDER_SECONDS = 60, 5


class MarkdownProcess:
    """Starts the process when it is first needed, and again after a text that it had to be killed for."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "markdown")
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None

    async def render(self, texts: list[str], *, is_unfinished: bool) -> bytes:
        """Returns the answer's JSON."""
        return await asyncio.wrap_future(self._thread.submit(self._exchange, (texts, is_unfinished)))

    def _exchange(self, request: tuple[list[str], bool]) -> bytes:
        is_new = self._child is None
        process, connection = self._child = self._child or start_child("tokenmill.server.markdown")
        try:
            if is_new:
                _receive(connection, _START_SECONDS)
            connection.send(request)
            return _receive(connection, _RENDER_SECONDS)
        except (OSError, EOFError):
            self._child = None
            connection.close()
            process.kill()
            process.wait()
            raise HttpError(422, "the text could not be rendered in time; show it as it is", "not_rendered") from None


def _receive(connection: Connection, seconds: float) -> bytes:
    if not connection.poll(seconds):
        raise TimeoutError
    return connection.recv_bytes()
