"""Puts the reason for a failed request in the log, without its prompt unless the server is told to log prompts."""

import logging
import re

from tokenmill.server.errors import HttpError
from tokenmill.server.settings import Settings

logger = logging.getLogger(__name__)

_MAX_CHARACTERS = 500
# Matches the fields that hold users' text. The type or role of a message or a part is not private.
_PRIVATE_FIELD = re.compile(
    r"(prompt|suffix|messages|input|instructions|system|text|tokens|documents|prediction|chat_template_kwargs|cache_salt"
    r"|query|queries|instruction|texts|items|text_[12]|data_[12]|images|context)"
    r"\b(?!.*\.(type|role)$)"
)


def describe_failure(error: HttpError, settings: Settings) -> str:
    """Returns the end of a request's log line, which says why it failed."""
    reason = error.message
    if not settings.log_prompts and _PRIVATE_FIELD.match(error.param or ""):
        reason = reason.partition(", not ")[0]  # what follows is the value that was refused
    return f" error: {reason[:_MAX_CHARACTERS]}"


def log_refusal(method: str, path: str, error: HttpError, settings: Settings) -> None:
    """Logs a request that was refused before it came to a route."""
    level = logging.INFO if settings.log_requests else logging.DEBUG
    request_line = f"{method} {path}"[:_MAX_CHARACTERS]
    logger.log(level, "%s %d%s", request_line, error.status, describe_failure(error, settings))
