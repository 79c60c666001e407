"""Downloads a request's images from the hosts that the options allow, without holding a thread."""

import asyncio
import io
import reprlib
import ssl
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from functools import cache

import httpx2

from tokenmill.errors import InvalidInputError, TokenmillError
from tokenmill.options import Options
from tokenmill.request_memory import hold
from tokenmill.vision.sources import USE_DATA_URL, check_size

FETCH_SECONDS = 15  # for all of a request's URLs
_MAX_REDIRECTS = 5
_HEADERS = {"user-agent": "tokenmill", "accept": "image/*", "accept-encoding": "identity"}


async def download(urls: Mapping[str, str], options: Options) -> dict[str, bytes]:
    """Returns the content at each URL. `urls` has them by their fields in the request."""
    hosts = {host.lower().strip("[]") for host in options.allowed_media_domains or ()}
    deadline = asyncio.get_running_loop().time() + FETCH_SECONDS
    contents: dict[str, bytes] = {}
    for field, url in urls.items():
        try:
            if url not in contents:
                async with asyncio.timeout_at(deadline):
                    contents[url] = await _get(field, httpx2.URL(url.strip()), hosts)
        except TokenmillError:
            raise
        except TimeoutError:
            raise InvalidInputError(field, f"did not arrive within {FETCH_SECONDS} s", USE_DATA_URL) from None
        except (httpx2.TransportError, httpx2.InvalidURL, OSError, ValueError) as error:
            reason = str(error)[:100] or type(error).__name__
            raise InvalidInputError(field, f"cannot be read ({reason})", "check it") from None
    return contents


def download_blocking(urls: Mapping[str, str], options: Options) -> dict[str, bytes]:
    """Runs `download` on a thread of its own, since the caller's may have an event loop already, as in a notebook."""
    executor = ThreadPoolExecutor(1, "tokenmill-download")
    contents = executor.submit(asyncio.run, download(urls, options))
    executor.shutdown(wait=False)
    return contents.result()


async def _get(field: str, url: httpx2.URL, hosts: Collection[str]) -> bytes:
    for _ in range(1 + _MAX_REDIRECTS):
        _check_url(field, url, hosts)
        # Unlike a client, a bare transport uses no proxy, keeps no cookies, follows no redirect and logs no URL.
        async with httpx2.AsyncHTTPTransport(verify=_tls_context()) as transport:
            request = httpx2.Request("GET", url, headers=_HEADERS)
            async with aclosing(await transport.handle_async_request(request)) as response:
                if response.status_code == 200:
                    return await _read(field, response)
        if not response.has_redirect_location:
            raise InvalidInputError(field, f"cannot be read (its host answered {response.status_code})", "check it")
        url = url.join(response.headers["location"])
    raise InvalidInputError(field, f"redirects more than {_MAX_REDIRECTS} times", "give the image's own URL")


def _check_url(field: str, url: httpx2.URL, hosts: Collection[str]) -> None:
    is_allowed = url.host and any(name in hosts for name in (url.host, url.raw_host.decode(), "all"))
    if url.scheme not in ("http", "https") or not is_allowed:
        cause = f"leads to {reprlib.repr(url.host)}, which `allowed_media_domains` lacks"
        raise InvalidInputError(field, cause, USE_DATA_URL)
    if not 0 <= (url.port or 0) < 2**16:
        raise ValueError("its port is out of range")


async def _read(field: str, response: httpx2.Response) -> bytes:
    check_size(field, int(response.headers.get("content-length", 0)))
    content = io.BytesIO()
    async for chunk in response.aiter_raw():
        check_size(field, content.tell() + len(chunk))
        hold(field, len(chunk))
        content.write(chunk)
    return content.getvalue()


@cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()
