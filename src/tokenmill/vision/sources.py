"""Gets an image's bytes from a data URL, a download, or a folder that the options allow."""

import binascii
import reprlib
import string
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import unquote

from PIL import Image

from tokenmill import validation
from tokenmill.checkpoint.files import user_path
from tokenmill.errors import InvalidInputError, TokenmillError
from tokenmill.options import Options
from tokenmill.request_memory import REQUEST_MEMORY, check_cancelled, hold

MAX_BYTES = 20_000_000
USE_DATA_URL = "send the image as a base64 data URL"
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_DATA_URL_COPIES = 3
_DIGITS_AT_ONCE = 2**20  # decoding holds the GIL


def urls_to_download(sources: Mapping[str, object], options: Options) -> dict[str, str]:
    """Returns the sources that are http or https URLs, by their fields. It first refuses too many images."""
    if len(sources) > options.max_images:
        cause = f"have {len(sources)} images, and `limit_mm_per_prompt` allows {options.max_images}"
        raise InvalidInputError("messages", cause)
    texts = {field: source for field, source in sources.items() if isinstance(source, str)}
    return {field: text for field, text in texts.items() if _scheme(text).startswith(("http://", "https://"))}


def read_source(field: str, source: object, options: Options, downloads: Mapping[str, bytes]) -> bytes | Image.Image:
    """Returns an image's content. Only a URL can come from a client, so only a URL needs to be allowed."""
    match source:
        case str():
            return downloads[source] if source in downloads else _read_url(field, source, options)
        case Path():
            return _read_file(field, source)
        case bytes():
            check_size(field, len(source))
            return source
        case Image.Image():
            return source
    validation.refuse(field, "a URL, or in Python a Path, bytes or a PIL image", source)


def check_size(field: str, num_bytes: int) -> None:
    if num_bytes > MAX_BYTES:
        raise InvalidInputError(field, f"is over {MAX_BYTES} bytes", "send a smaller image")


def _scheme(url: str) -> str:
    return url.lstrip()[:8].lower()


def _read_url(field: str, url: str, options: Options) -> bytes:
    scheme = _scheme(url)
    try:
        if scheme.startswith("data:"):
            with REQUEST_MEMORY.borrow(field, _DATA_URL_COPIES * len(url)):
                return _read_data_url(field, url)
        if scheme.startswith("file://") or "://" not in url:
            return _read_allowed_file(field, unquote(url[7:]) if scheme.startswith("file://") else url, options)
    except TokenmillError:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or str(error)[:100]
        raise InvalidInputError(field, f"cannot be read ({reason})", "check it") from None
    raise InvalidInputError(field, f"is {reprlib.repr(url)}, which is no http, https or file URL", USE_DATA_URL)


def _read_allowed_file(field: str, name: str, options: Options) -> bytes:
    if not (folder := options.allowed_local_media_path):
        raise InvalidInputError(field, "names a local file, which needs `allowed_local_media_path`", USE_DATA_URL)
    path = Path(name).resolve()
    if not path.is_relative_to(user_path(folder).resolve()):
        raise InvalidInputError(field, "leads outside `allowed_local_media_path`", USE_DATA_URL)
    return _read_file(field, path)


def _read_file(field: str, path: Path) -> bytes:
    try:
        if not path.is_file():  # a pipe or a device might never end
            raise InvalidInputError(field, "names no file", "check the path")
        check_size(field, size := path.stat().st_size)
        hold(field, size)
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise InvalidInputError(field, f"cannot be read ({error.strerror})", "check the path") from None


def _read_data_url(field: str, url: str) -> bytes:
    head, _, text = url.partition(",")
    if not head.lower().endswith(";base64"):
        raise InvalidInputError(field, "must start as data:image/png;base64, does")
    digits = text.encode("ascii").translate(_FROM_URL_SAFE, string.whitespace.encode()).rstrip(b"=")
    check_size(field, size := len(digits) * 3 // 4)
    hold(field, size)
    pieces = []
    for start in range(0, len(digits), _DIGITS_AT_ONCE):
        check_cancelled()
        piece = digits[start : start + _DIGITS_AT_ONCE]
        pieces.append(binascii.a2b_base64(piece + b"=" * (-len(piece) % 4), strict_mode=True))
    return b"".join(pieces)
