"""Runs a server until it is told to stop."""

import asyncio
import ipaddress
import resource
import signal
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from urllib.parse import urlsplit

from tokenmill.cli.reporting import report
from tokenmill.server.listener import Listener
from tokenmill.server.model_manager import ModelManager, ModelPlan
from tokenmill.server.service import Service
from tokenmill.server.settings import Settings


def open_listener(settings: Settings, key_flag: str) -> Listener:
    listener = Listener(settings)
    if not settings.api_keys and not ipaddress.ip_address(urlsplit(listener.url).hostname or "").is_loopback:
        report(f"other machines can reach this server, and it has no {key_flag}")
    if settings.api_keys and settings.allowed_hosts:
        report("--allowed-hosts has no effect: a server with a key answers to any name")
    # Each connection is a file, and the usual soft limit of 1,024 is below what the queue admits.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return listener


async def serve(listener: Listener, service: Service) -> None:
    for stop in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(stop, listener.stop)
    await listener.serve(service)


def serve_fleet(
    listener: Listener, settings: Settings, read_plans: Callable[[], Sequence[ModelPlan]], poll_seconds: float | None
) -> None:
    """It listens while it loads. Without `poll_seconds` there is one fixed model, whose failure ends the server."""
    service = Service([], settings)
    fleet = ModelManager(service, read_plans)

    async def keep_models() -> bool:
        try:
            if await fleet.start() and poll_seconds is None:
                listener.stop()
                return False
        except Exception:
            listener.stop()
            raise
        if poll_seconds:
            await fleet.watch(poll_seconds)
        return True

    async def run() -> None:
        keeping = asyncio.create_task(keep_models())
        await serve(listener, service)
        if not keeping.cancel() and not keeping.result():
            raise SystemExit(1)

    with closing(fleet):
        asyncio.run(run())
