"""Gets an image's bytes from a data URL, or from a host or folder that the options allow."""

import base64
import http.client
import reprlib
import socket
import threading
import time
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import quote, unquote, urljoin, urlsplit

from PIL import Image

from tokenmill import validation
from tokenmill.checkpoint.files import user_path
from tokenmill.errors import InvalidInputError
from tokenmill.options import Options

MAX_BYTES = 20_000_000
FETCH_SECONDS = 15  # for all of a request's URLs
_MAX_REDIRECTS = 5
_USE_DATA_URL = "send the image as a base64 data URL"


class ImageFetcher:
    """Fetches the images of one request, whose downloads share one time limit."""

    def __init__(self, options: Options) -> None:
        self._hosts = {host.lower().strip("[]") for host in options.allowed_media_domains or ()}
        self._folder = options.allowed_local_media_path
        self._seconds_left: float = FETCH_SECONDS

    def fetch(self, field: str, source: object) -> bytes | Image.Image:
        """Returns an image's content. Only a URL can come from a client, so only a URL needs to be allowed."""
        match source:
            case str():
                return self._read_url(field, source)
            case Path():
                return _read_file(field, source)
            case bytes():
                return _within_limit(field, source)
            case Image.Image():
                return source
        validation.refuse(field, "a URL, or in Python a Path, bytes or a PIL image", source)

    def _read_url(self, field: str, url: str) -> bytes:
        scheme = url.lstrip()[:8].lower()
        try:
            if scheme.startswith("data:"):
                return _read_data_url(field, url)
            if scheme.startswith(("http://", "https://")):
                return self._download(field, url.strip())
            if scheme.startswith("file://") or "://" not in url:
                return self._read_allowed_file(field, unquote(url[7:]) if scheme.startswith("file://") else url)
        except InvalidInputError:
            raise
        except (OSError, ValueError, RuntimeError, http.client.HTTPException) as error:
            reason = getattr(error, "strerror", None) or str(error)[:100]
            raise InvalidInputError(field, f"cannot be read ({reason})", "check it") from None
        raise InvalidInputError(field, f"is {reprlib.repr(url)}, which is no http, https or file URL", _USE_DATA_URL)

    def _read_allowed_file(self, field: str, name: str) -> bytes:
        if not self._folder:
            raise InvalidInputError(field, "names a local file, which needs `allowed_local_media_path`", _USE_DATA_URL)
        path = Path(name).resolve()
        if not path.is_relative_to(user_path(self._folder).resolve()):
            raise InvalidInputError(field, "leads outside `allowed_local_media_path`", _USE_DATA_URL)
        return _read_file(field, path)

    def _download(self, field: str, url: str) -> bytes:
        for _ in range(1 + _MAX_REDIRECTS):
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname or not {parts.hostname, "all"} & self._hosts:
                host = reprlib.repr(parts.hostname)
                raise InvalidInputError(field, f"leads to {host}, which `allowed_media_domains` lacks", _USE_DATA_URL)
            client = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
            target = quote(parts._replace(scheme="", netloc="", fragment="").geturl(), safe="%/:?&=+,;@!$'()*~[]")
            with closing(client(parts.hostname, parts.port or client.default_port)) as connection:
                status, location, content = self._get(field, connection, target or "/")
            if status == 200:
                return _within_limit(field, content)
            if status not in (301, 302, 303, 307, 308) or not location:
                raise InvalidInputError(field, f"cannot be read (its host answered {status})", "check it")
            url = urljoin(url, location)
        raise InvalidInputError(field, f"redirects more than {_MAX_REDIRECTS} times", "give the image's own URL")

    def _get(self, field: str, connection: http.client.HTTPConnection, target: str) -> tuple[int, str | None, bytes]:
        """Returns a response's status, location and body.

        A socket's timeout applies to each read, so a timer cuts off a host that sends its bytes slowly.
        """
        deadline, connection.timeout = time.monotonic() + self._seconds_left, self._seconds_left
        try:
            connection.connect()
            timer = threading.Timer(deadline - time.monotonic(), _shut_down, [connection.sock])
            timer.start()
            try:
                connection.request("GET", target, headers={"user-agent": "tokenmill", "accept": "image/*"})
                with connection.getresponse() as response:
                    content = response.read(MAX_BYTES + 1) if response.status == 200 else b""
                    return response.status, response.getheader("location"), content
            finally:
                timer.cancel()
        finally:
            self._seconds_left = deadline - time.monotonic()
            if self._seconds_left <= 0:
                raise InvalidInputError(field, f"did not arrive within {FETCH_SECONDS} s", _USE_DATA_URL) from None


def _read_file(field: str, path: Path) -> bytes:
    try:
        if not path.is_file():  # a pipe or a device might never end
            raise InvalidInputError(field, "names no file", "check the path")
        with path.open("rb") as file:
            return _within_limit(field, file.read(MAX_BYTES + 1))
    except OSError as error:
        raise InvalidInputError(field, f"cannot be read ({error.strerror})", "check the path") from None


def _within_limit(field: str, content: bytes) -> bytes:
    if len(content) > MAX_BYTES:
        raise InvalidInputError(field, f"is over {MAX_BYTES} bytes", "send a smaller image")
    return content


def _read_data_url(field: str, url: str) -> bytes:
    head, _, text = url.partition(",")
    if not head.lower().endswith(";base64"):
        raise InvalidInputError(field, "must start as data:image/png;base64, does")
    digits = "".join(text.split()).rstrip("=")
    return _within_limit(field, base64.b64decode(digits + "=" * (-len(digits) % 4), b"-_", validate=True))


def _shut_down(connection: socket.socket) -> None:
    with suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)  # beneath any TLS
