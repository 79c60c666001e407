"""Binds the socket, runs uvicorn on it, and shuts down gracefully."""

import asyncio
import logging
import socket
import ssl
from email.utils import formatdate
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from tokenmill.errors import InvalidInputError
from tokenmill.server.app import create_app
from tokenmill.server.racing import race
from tokenmill.server.service import Service
from tokenmill.server.settings import Settings
from tokenmill.server.signals import FINAL_ERROR_SECONDS

logger = logging.getLogger(__name__)

# Longer than clients keep an idle connection, so that the server never closes one just as a client sends.
IDLE_CONNECTION_SECONDS = 120


class _Connection(H11Protocol):
    """Closes a connection whose headers do not arrive in time, or whose client does not read.

    uvicorn's own timer ends at the headers' first byte, and its close waits for ever for unread bytes.
    """

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._deadline = self.loop.call_later(self.timeout_keep_alive, self._close_if_idle)

    def data_received(self, data: bytes) -> None:
        if self._is_idle():  # uvicorn's main loop, which is left out, would set the date
            self.server_state.default_headers = [(b"date", formatdate(usegmt=True).encode())]
        super().data_received(data)

    def pause_writing(self) -> None:
        self._restart_deadline()
        super().pause_writing()

    def on_response_complete(self) -> None:
        self._restart_deadline()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()
        super().connection_lost(exc)

    def _restart_deadline(self) -> None:
        self._deadline.cancel()
        self._deadline = self.loop.call_later(self.timeout_keep_alive, self._close_if_idle)

    def _is_idle(self) -> bool:
        return not self.cycle or self.cycle.response_complete

    def _close_if_idle(self) -> None:
        if self.flow.write_paused or (self._is_idle() and self.transport.get_write_buffer_size()):
            self.transport.abort()
        elif self._is_idle():
            self.transport.close()


class Listener:
    """Binds its port and reads its certificate at once, so that a mistake shows before a model is loaded."""

    def __init__(self, settings: Settings) -> None:
        self._tls = _tls_context(settings)
        self._socket = _bind(settings.host, settings.port)
        host, port = self._socket.getsockname()[:2]
        self.url = f"{'https' if self._tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
        self._stops: asyncio.Queue[None] = asyncio.Queue()

    def give_up_port(self) -> None:
        """Closes the socket, so that another server can bind the port."""
        self._socket.close()

    def stop(self) -> None:
        """Stops the server, from its event loop. The first call lets requests finish, and a second ends them."""
        self._stops.put_nowait(None)

    async def serve(self, service: Service) -> None:
        tls = self._tls
        config = uvicorn.Config(
            create_app(service),
            http=_Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=IDLE_CONNECTION_SECONDS,
            ssl_context_factory=(lambda *_: tls) if tls else None,
        )
        config.load()
        # Server.serve is not used, since it takes over the signal handlers and wakes ten times a second.
        server = uvicorn.Server(config)
        server.lifespan = config.lifespan_class(config)
        await server.startup([self._socket])
        logger.info("serving %s at %s", ", ".join(model.names[0] for model in service.models) or "HTTP", self.url)
        await self._stops.get()

        logger.info("stopping; requests in progress: %d", len(service.calls))
        closing = asyncio.create_task(server.shutdown([self._socket]))
        await race(asyncio.wait([closing], timeout=service.settings.shutdown_timeout), self._stops.get())
        service.end_calls()
        await asyncio.wait([closing], timeout=FINAL_ERROR_SECONDS)
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        await closing


def _bind(host: str, port: int) -> socket.socket:
    """Returns a socket that does not listen yet, so a client that comes too early is refused and not left hanging."""
    try:
        family, socket_type, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError):
        raise InvalidInputError("host", f"{host!r} is not an address", "use one of this machine's") from None
    bound = socket.socket(family, socket_type, protocol)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        bound.bind(address)
    except OSError as error:
        bound.close()
        cause = f"{port} on {host} cannot be used ({error.strerror})"
        raise InvalidInputError("port", cause, "change it or --host") from None
    return bound


def _tls_context(settings: Settings) -> ssl.SSLContext | None:
    if not settings.ssl_certfile:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile)
    except OSError as error:
        problem = f"and --ssl-keyfile must name a PEM certificate and its key ({error.strerror})"
        raise InvalidInputError("ssl_certfile", problem) from None
    if settings.ssl_ca_certs:
        try:
            context.load_verify_locations(settings.ssl_ca_certs)
        except OSError as error:
            cause = f"must name a file of PEM certificates ({error.strerror})"
            raise InvalidInputError("ssl_ca_certs", cause) from None
        context.verify_mode = ssl.CERT_REQUIRED
    return context
