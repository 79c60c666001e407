"""Ties the deployments to Ray's driver, the command that started them: its folder, its log and its lifetime."""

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
from tokenmill.tracebacks import RemoteError, as_remote_error


class LogLine(NamedTuple):
    level: int
    text: str
    error: RemoteError | None = None


class Mailbox:
    """Carries log lines and errors to the driver. It is an actor that dies with the driver."""

    def __init__(self) -> None:
        self._messages: asyncio.Queue[object] = asyncio.Queue()
        self._has_watchdog = asyncio.Event()

    async def post(self, message: object) -> None:
        self._messages.put_nowait(message)

    async def take(self) -> object:
        return await self._messages.get()

    async def await_watchdog(self) -> None:
        await self._has_watchdog.wait()

    async def await_exit(self) -> None:
        """Waits for ever, so that the call fails when this actor dies with the driver."""
        self._has_watchdog.set()
        await asyncio.Event().wait()


class Watchdog:
    """Takes Serve down if the driver is killed. It is a detached actor."""

    def wait(self, mailbox: Any) -> None:
        with suppress(RayError):
            ray.get(mailbox.await_exit.remote())
        serve.shutdown()
        ray.actor.exit_actor()


class Driver(NamedTuple):
    """Holds what a deployment knows of the driver."""

    mailbox: Any
    folder: str  # relative paths start here
    log_level: int

    @contextmanager
    def starting(self, name: str = "") -> Iterator[None]:
        """Wraps a deployment's start, and posts its logs and errors. Serve would only retry and give a traceback."""
        with suppress(OSError):
            os.chdir(self.folder)
        _listen_at_node_address()
        logger = logging.getLogger("tokenmill")
        logger.handlers, logger.propagate = [_MailboxHandler(self.mailbox, name)], False
        logger.setLevel(self.log_level)
        try:
            yield
        except TokenmillError as error:
            self.mailbox.post.remote(error)
            raise
        except Exception:
            logger.exception("the start failed unexpectedly")
            raise


class _MailboxHandler(logging.Handler):
    def __init__(self, mailbox: Any, name: str) -> None:
        super().__init__()
        self._mailbox, self._prefix = mailbox, f"{name}: " if name else ""

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        remote = as_remote_error(error) if error else None
        self._mailbox.post.remote(LogLine(record.levelno, self._prefix + record.getMessage(), remote))


def _listen_at_node_address() -> None:
    """Binds a replica's gRPC port to the node's address. Serve binds every interface, and has no setting for it."""
    from ray.serve._private import replica

    host, add_port = ray.util.get_node_ip_address(), replica.add_port_to_grpc_server
    address = f"[{host}]:0" if ":" in host else f"{host}:0"
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, address)
