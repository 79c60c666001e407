"""Retries a call to the Hub where that may help, and otherwise says in one line why it failed."""

import contextlib
import errno
import logging
import os
from collections.abc import Callable, Iterator
from http import HTTPStatus
from pathlib import Path
from time import sleep
from typing import TYPE_CHECKING, TypeVar

from tokenmill.errors import ModelLoadError, TokenmillError

if TYPE_CHECKING:
    from huggingface_hub.errors import HfHubHTTPError

logger = logging.getLogger(__name__)

_RETRY_SECONDS = (1, 2, 4, 8)
_LONGEST_WAIT_SECONDS = 300  # the Hub counts requests in windows of five minutes
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PROXY_VARIABLES = ("HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy")

T = TypeVar("T")


class TransferError(ModelLoadError):
    """Says that a download failed for a cause other than the model itself, so a local copy may be used instead."""


def retried(call: Callable[[], T]) -> T:
    """Calls again while the Hub answers 429 or 5xx. A failed connection is not retried, as it may mean offline."""
    from huggingface_hub.errors import HfHubHTTPError

    for seconds in _RETRY_SECONDS:
        try:
            return call()
        except HfHubHTTPError as error:
            asked = error.response.headers.get("Retry-After", "")
            wait = max(seconds, int(asked)) if asked.isdecimal() else seconds
            if not _is_busy(error.response.status_code) or wait > _LONGEST_WAIT_SECONDS:
                raise
            logger.info("the Hub answered %d; trying again in %d s", error.response.status_code, wait)
        sleep(wait)
    return call()


@contextlib.contextmanager
def explained(repo_id: str, revision: str | None, folder: Path, *, uses_xet: bool = False) -> Iterator[None]:
    """Turns any failure of the Hub's client into a TransferError."""
    from huggingface_hub import errors  # slow to import, like the rest of the Hub's client

    try:
        yield
    except TokenmillError:
        raise
    except errors.HfHubHTTPError as error:
        problem = _http_problem(repo_id, revision, error)
    except errors.HFValidationError:
        problem = f"{repo_id} is not a folder or a model on the Hub; check the name"
    except errors.OfflineModeIsEnabled:
        problem = f"{repo_id} is not in {folder}, and HF_HUB_OFFLINE is set; check the name, or unset that to download"
    except Exception as error:  # Xet raises RuntimeError, a SOCKS proxy ImportError, and an odd reply almost anything
        if isinstance(error, OSError) and (error.filename or error.errno in _NO_ROOM):
            problem = write_problem(folder, error)
        else:
            reason = str(error).strip().partition("\n")[0][:300] or type(error).__name__
            problem = f"{repo_id} could not be downloaded ({reason}); {_connection_fix(uses_xet)}"
    else:
        return
    raise TransferError(problem) from None


def write_problem(folder: Path, error: OSError) -> str:
    if error.errno in _NO_ROOM:
        return f"there is no room in {folder} ({error.strerror}); free some space and retry"
    return f"{folder} cannot be written ({error.strerror or error}); check the path and its permissions"


def _is_busy(status: int) -> bool:
    return status == HTTPStatus.TOO_MANY_REQUESTS or status >= HTTPStatus.INTERNAL_SERVER_ERROR


def _http_problem(repo_id: str, revision: str | None, error: "HfHubHTTPError") -> str:
    from huggingface_hub import errors

    status, has_token = error.response.status_code, "Authorization" in error.response.request.headers
    answer = f"{status}: {error.server_message[:300]}" if error.server_message else str(status)
    is_gated = isinstance(error, errors.GatedRepoError)
    if status == HTTPStatus.UNAUTHORIZED and has_token:  # a valid token gets 403 or 404
        what = f"{repo_id} is gated, and the Hub refused the token" if is_gated else "the Hub refused the token"
        return f"{what} ({answer}); set HF_TOKEN to a valid one, or run `hf auth login`"
    if is_gated and has_token:
        return f"{repo_id} is gated, and the token gives no access; accept its terms on the Hub, or check HF_TOKEN"
    if is_gated:
        return f"{repo_id} is gated; accept its terms on the Hub, then set HF_TOKEN"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo_id} has no revision {revision or 'main'}; name a branch, a tag or a commit"
    if isinstance(error, errors.RepositoryNotFoundError) or status == HTTPStatus.UNAUTHORIZED:
        return f"{repo_id} is not a folder or a model on the Hub; check the name, or set HF_TOKEN if private"
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        fix = "retry in a few minutes" + ("" if has_token else ", or set HF_TOKEN for a higher limit")
        return f"{repo_id} could not be downloaded, since the Hub's rate limit was reached ({answer}); {fix}"
    fix = "retry later" if _is_busy(status) else "check the name, HF_ENDPOINT and what HF_TOKEN may read"
    return f"{repo_id} could not be downloaded (the Hub answered {answer}); {fix}"


def _connection_fix(uses_xet: bool) -> str:
    if uses_xet:
        return "retry, or set HF_HUB_DISABLE_XET=1 to download over plain HTTP"
    proxy = next((name for name in _PROXY_VARIABLES if os.environ.get(name)), None)
    if proxy:
        return f"check the name, the connection and the proxy in {proxy}"
    return "check the name and the connection, and retry"
