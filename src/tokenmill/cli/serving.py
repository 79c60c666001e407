"""Runs a server until it is told to stop."""

import asyncio
import ipaddress
import logging
from contextlib import closing
from urllib.parse import urlsplit

from tokenmill.resources import raise_open_file_limit
from tokenmill.server.listener import Listener
from tokenmill.server.model_manager import ModelManager
from tokenmill.server.service import Service
from tokenmill.server.settings import Settings
from tokenmill.server.signals import exit_on_stop_signals, exit_soon, stop_signals

logger = logging.getLogger(__name__)


def open_listener(settings: Settings, key_flag: str) -> Listener:
    listener = Listener(settings)
    exit_on_stop_signals()
    if not settings.api_keys and not ipaddress.ip_address(urlsplit(listener.url).hostname or "").is_loopback:
        logger.warning("other machines can reach this server, and it has no %s", key_flag)
    if settings.api_keys and settings.allowed_hosts:
        logger.warning("--allowed-hosts has no effect: a server with a key answers to any name")
    # Each connection is a file, and the usual soft limit of 1,024 is below what the queue admits.
    raise_open_file_limit()
    return listener


def serve(listener: Listener, settings: Settings, models: ModelManager, poll_seconds: float | None = None) -> None:
    """Serves while the models load. Without `poll_seconds` they are fixed, and a failure to load ends the server."""

    async def manage_models() -> bool:
        try:
            await models.start()
        except Exception:
            listener.stop()
            raise
        if models.faults and poll_seconds is None and models.preloads:
            listener.stop()
            return False
        if poll_seconds:
            await models.watch(poll_seconds)
        return True

    def on_signal() -> None:
        signals.recv(1)
        listener.stop()

    async def run() -> None:
        asyncio.get_running_loop().add_reader(signals, on_signal)
        managing = asyncio.create_task(manage_models())
        await listener.serve(Service(models, settings))
        if not managing.cancel() and not managing.result():
            raise SystemExit(1)
        exit_soon()

    with stop_signals(settings.shutdown_timeout) as signals, closing(models):
        asyncio.run(run())
