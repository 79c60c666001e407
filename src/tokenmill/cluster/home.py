"""What ties a deployment to the command that started it: its folder, its log, and its life."""

import asyncio
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import ray
from ray import serve
from ray.exceptions import RayError

from tokenmill.errors import TokenmillError


class Line(NamedTuple):
    level: int
    message: str


class Mailbox:
    """An actor that dies with the command."""

    def __init__(self) -> None:
        self._letters: asyncio.Queue[object] = asyncio.Queue()
        self._has_heir = asyncio.Event()

    async def post(self, letter: object) -> None:
        self._letters.put_nowait(letter)

    async def take(self) -> object:
        return await self._letters.get()

    async def await_heir(self) -> None:
        await self._has_heir.wait()

    async def outlast(self) -> None:
        """It only ever fails."""
        self._has_heir.set()
        await asyncio.Event().wait()


class Heir:
    """A detached actor that takes Serve down if the command is killed."""

    def wait(self, mailbox: Any) -> None:
        with suppress(RayError):
            ray.get(mailbox.outlast.remote())
        serve.shutdown()
        ray.actor.exit_actor()


class Home(NamedTuple):
    """The command, as a deployment knows it."""

    mailbox: Any
    folder: str  # where relative paths start
    log_level: int

    @contextmanager
    def settling(self, name: str = "") -> Iterator[None]:
        """Around a deployment's start. Serve itself would only try again, and then give a traceback."""
        with suppress(OSError):
            os.chdir(self.folder)
        _listen_at_node_address()
        logger = logging.getLogger("tokenmill")
        logger.handlers, logger.propagate = [_Poster(self.mailbox, name)], False
        logger.setLevel(self.log_level)
        try:
            yield
        except TokenmillError as error:
            self.mailbox.post.remote(error)
            raise


class _Poster(logging.Handler):
    def __init__(self, mailbox: Any, name: str) -> None:
        super().__init__()
        self._mailbox, self._prefix = mailbox, f"{name}: " if name else ""

    def emit(self, record: logging.LogRecord) -> None:
        self._mailbox.post.remote(Line(record.levelno, self._prefix + record.getMessage()))


def _listen_at_node_address() -> None:
    """Serve opens a port on every interface for each replica, and has no setting for that."""
    from ray.serve._private import replica

    host, add_port = ray.util.get_node_ip_address(), replica.add_port_to_grpc_server
    address = f"[{host}]:0" if ":" in host else f"{host}:0"
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, address)
