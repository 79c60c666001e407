"""Turns every failure into an HTTP status and OpenAI's error object."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenmill.api.submission import UnavailableError
from tokenmill.errors import ContextLengthError, GenerationError, InvalidInputError, OverloadedError
from tokenmill.spelling import FLAGS

logger = logging.getLogger(__name__)

RETRY_SOON = {"retry-after": "1"}
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_TEXT, _NULLABLE = {"type": "string"}, {"type": ["string", "null"]}
_OBJECT = {"type": "object", "properties": {"message": _TEXT, "type": _TEXT, "param": _NULLABLE, "code": _NULLABLE}}
ERROR_SCHEMA = {"title": "Error", "type": "object", "required": ["error"], "properties": {"error": _OBJECT}}


@dataclass(eq=False)
class HttpError(Exception):
    status: int
    message: str
    code: str | None = None
    param: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    token_counts: tuple[int, int] | None = None  # for a prompt that is too long: its length, and the limit

    def body(self) -> dict[str, Any]:
        error_type = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": self.message, "type": error_type, "param": self.param, "code": self.code}}


def as_http_error(error: Exception) -> HttpError:
    """Returns the HTTP error for any exception, and logs one that is not the fault of the request."""
    match error:
        case HttpError():
            return error
        case InvalidInputError():
            name, message = error.field, f"{error.field} {FLAGS.options_in(error.problem)}"
            if not isinstance(error, ContextLengthError):
                return HttpError(400, message, "invalid_value", name)
            counts = (error.num_tokens, error.limit) if error.num_tokens else None
            return HttpError(400, message, "context_length_exceeded", name, token_counts=counts)
        case OverloadedError():
            return HttpError(429, f"{error}; retry, or raise --max-request-memory", "queue_full", headers=RETRY_SOON)
        case UnavailableError():
            return HttpError(503, str(error), "model_not_ready", headers=RETRY_SOON)
        case GenerationError():  # the engine has logged the traceback of a cause that was unexpected
            logger.error("generation failed: %s", FLAGS.explain(error))
            return HttpError(500, FLAGS.explain(error), "generation_failed")
    logger.error("a request failed unexpectedly", exc_info=error)
    return HttpError(500, "the server failed; its log has the cause", "internal_error")
