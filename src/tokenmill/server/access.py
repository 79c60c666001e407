"""Decides which `Host` and `Origin` headers a server without an API key answers to.

Any web page can make its visitor's browser send requests to a local port. `Origin` gives such a request away. After
DNS rebinding the page's own name leads to this machine, so the origin looks right, and only `Host` gives it away.
"""

import asyncio
import ipaddress
import re
import socket
from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenmill.server.errors import HttpError
from tokenmill.server.request_log import log_refusal
from tokenmill.server.settings import Settings, host_pattern

# Nobody can register a name under these.
_RESERVED_HOSTS = ("localhost", "*.localhost", "*.internal")
_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)(?:%[\w.-]+)?\]|([a-z0-9_.-]{1,254}))(?::([0-9]{0,5}))?", re.ASCII)
_DEFAULT_PORTS = {"http": 80, "https": 443}
_full_hostname = cache(socket.getfqdn)


class _Authority(NamedTuple):
    name: str
    port: int | None


class AccessMiddleware:
    """Checks each request before any route sees it, and adds the CORS headers for the origins that are admitted."""

    def __init__(self, app: ASGIApp, settings: Settings, refuse: Callable[[Request, HttpError], Response]) -> None:
        self._refuse = refuse
        self._has_keys = bool(settings.api_keys)
        self._allowed_hosts = [host_pattern(entry) for entry in settings.allowed_hosts]
        self._proxy_names = _wildcards(self._allowed_hosts)
        hostname = socket.gethostname()
        self._short_hostname = hostname.partition(".")[0].lower()
        machine_names = (hostname, self._short_hostname, f"{self._short_hostname}.local", settings.host)
        self._machine_names = {name.lower().removesuffix(".") for name in machine_names}
        self._hosts = _wildcards([*_RESERVED_HOSTS, *self._allowed_hosts])
        self._origins = _wildcards(settings.allowed_origins)
        self._app = _Cors(app, settings, self._origins) if settings.allowed_origins else app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            request = Request(scope)
            try:
                await self._check(request)
            except HttpError as error:
                app = self._refuse(request, error)
        await app(scope, receive, send)

    async def _check(self, request: Request) -> None:
        """Raises a 403 for a request that a foreign web page may have sent."""
        headers = request.headers
        host, origin = headers.get("host"), headers.get("origin")
        # Browsers always send a Host, while the health checks of some load balancers do not.
        if host and not self._has_keys and not await self._is_known_host(host):
            problem = f"the Host {host[:100]!r} is not one of this server's names; add it to --allowed-hosts"
            raise HttpError(403, f"{problem}, or set an API key", "host_not_allowed")
        # A page can send a key only once its preflight has been answered.
        if origin is None or (self._has_keys and request.method != "OPTIONS"):
            return
        if not self._origins.fullmatch(origin) and not self._is_same_origin(origin, request):
            problem = f"the Origin {origin[:100]!r} is not admitted; add it to --allowed-origins"
            raise HttpError(403, problem, "origin_not_allowed")

    async def _is_known_host(self, host: str) -> bool:
        if (authority := _parse_authority(host)) is None:
            return False
        name = authority.name
        if name in self._machine_names or self._hosts.fullmatch(name) or _is_ip_address(name):
            return True
        # Finding the full name may wait for a DNS server, so it is done only when needed.
        may_be_full_name = name.startswith(f"{self._short_hostname}.")
        return may_be_full_name and name == (await asyncio.to_thread(_full_hostname)).lower()

    def _is_same_origin(self, origin: str, request: Request) -> bool:
        scheme, _, address = origin.lower().partition("://")
        default_port = _DEFAULT_PORTS.get(scheme)
        page = _parse_authority(address, default_port)
        if default_port is None or page is None:
            return False
        # The scheme is not compared, since a proxy may have ended TLS.
        if page == _parse_authority(request.headers.get("host", ""), default_port):
            return True
        # A proxy may also have replaced Host, or cut off its port. Browsers send Sec-Fetch-Site only over HTTPS.
        if site := request.headers.get("sec-fetch-site"):
            return site == "same-origin" and self._proxy_names.fullmatch(page.name) is not None
        return page.name in self._allowed_hosts and page.port == default_port


class _Cors(CORSMiddleware):
    """Adds the CORS headers as Starlette does, and logs why a preflight was refused."""

    def __init__(self, app: ASGIApp, settings: Settings, origins: re.Pattern[str]) -> None:
        methods = [method.upper() for method in settings.allowed_methods]
        headers, credentials = settings.allowed_headers, settings.allow_credentials
        super().__init__(app, settings.allowed_origins, methods, headers, credentials, origins.pattern)
        self._settings = settings

    def preflight_response(self, request_headers: Headers) -> Response:
        response = super().preflight_response(request_headers)
        if response.status_code != 200:
            problem = f"{bytes(response.body).decode()}; see --allowed-methods and --allowed-headers"
            log_refusal("OPTIONS", "(preflight)", HttpError(response.status_code, problem), self._settings)
        return response


def _parse_authority(text: str, default_port: int | None = None) -> _Authority | None:
    if not (match := _AUTHORITY.fullmatch(text.lower())):
        return None
    address, name, port = match.groups()
    return _Authority(address or name.removesuffix("."), int(port) if port else default_port)


def _is_ip_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _wildcards(patterns: Iterable[str]) -> re.Pattern[str]:
    """Returns a regex for any of the patterns, in either letter case. In a pattern, `*` stands for any text."""
    # Trailing slashes are optional, since they are stripped from the flags, even from the origin file://.
    options = (re.escape(pattern).replace(r"\*", ".*") + "/*" for pattern in patterns)
    return re.compile(f"(?i:{'|'.join(options) or '(?!)'})")
