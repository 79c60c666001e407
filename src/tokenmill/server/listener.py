"""The socket, and the life of the server that listens on it."""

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
from tokenmill.server.reply import race
from tokenmill.server.service import Service
from tokenmill.server.settings import Settings

logger = logging.getLogger(__name__)

# Longer than clients keep an idle connection, so that it is they who close it, and never as they send.
IDLE_CONNECTION_SECONDS = 120
_LAST_WORDS_SECONDS = 2


class _Connection(H11Protocol):
    """uvicorn's own timer starts only after an answer, and ends at the next byte, so headers could take for ever."""

    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._await_headers()

    def data_received(self, data: bytes) -> None:
        if self._is_idle():  # the date is its main loop's job
            self.server_state.default_headers = [(b"date", formatdate(usegmt=True).encode())]
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._await_headers()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._deadline:
            self._deadline.cancel()
        super().connection_lost(exc)

    def _await_headers(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = self.loop.call_later(self.timeout_keep_alive, self._close_if_idle)

    def _is_idle(self) -> bool:
        return not self.cycle or self.cycle.response_complete

    def _close_if_idle(self) -> None:
        if self._is_idle():
            self.transport.close()


class Listener:
    """Takes its port and reads its certificate at once, so that a mistake shows before a model is loaded."""

    def __init__(self, settings: Settings) -> None:
        self._tls = _tls_context(settings)
        self._socket = _bind(settings.host, settings.port)
        host, port = self._socket.getsockname()[:2]
        self.url = f"{'https' if self._tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
        self._stops: asyncio.Queue[None] = asyncio.Queue()

    def give_up_port(self) -> None:
        """To another server."""
        self._socket.close()

    def stop(self) -> None:
        """On the event loop. The first call lets requests in progress finish, and a second ends them."""
        self._stops.put_nowait(None)

    async def serve(self, service: Service) -> None:
        config = uvicorn.Config(
            create_app(service),
            http=_Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=IDLE_CONNECTION_SECONDS,
        )
        config.load()
        config.ssl = self._tls
        # Its own main loop is left out, which would wake ten times a second to look for a signal.
        server = uvicorn.Server(config)
        server.lifespan = config.lifespan_class(config)
        await server.startup([self._socket])
        logger.info("serving %s at %s", ", ".join(model.names[0] for model in service.models) or "HTTP", self.url)
        await self._stops.get()

        logger.info("stopping; requests in progress: %d", len(service.calls))
        closing = asyncio.create_task(server.shutdown([self._socket]))
        await race(_wait(closing, service.settings.shutdown_timeout), self._stops.get())
        service.end_calls()
        await _wait(closing, _LAST_WORDS_SECONDS)
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        await closing


async def _wait(task: asyncio.Task[None], seconds: float) -> None:
    await asyncio.wait([task], timeout=seconds)


def _bind(host: str, port: int) -> socket.socket:
    """It listens only once the model is loaded, so a client that waits for it is refused and not left hanging."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError):
        raise InvalidInputError("host", f"{host!r} is not an address", "use one of this machine's") from None
    bound = socket.socket(family, kind, protocol)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        bound.bind(address)
    except OSError as error:
        bound.close()
        raise InvalidInputError(
            "port", f"{port} on {host} cannot be used ({error.strerror})", "change it or --host"
        ) from None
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
            raise InvalidInputError(
                "ssl_ca_certs", f"must name a file of PEM certificates ({error.strerror})"
            ) from None
        context.verify_mode = ssl.CERT_REQUIRED
    return context
