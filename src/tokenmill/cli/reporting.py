"""What the commands write to stderr."""

import logging
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tokenmill.errors import InvalidInputError, ModelLoadError, TokenmillError


class CommandError(Exception):
    """Ends the command with this message and exit code 1."""


def report(message: str) -> None:
    """One line, whatever a file or a user put in the message."""
    line = "".join(character if character.isprintable() else " " for character in message)
    print(f"tokenmill: {line}", file=sys.stderr, flush=True)


class _Reporter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # a server outlives the reader of its log
            report(record.getMessage())
            if record.exc_info and record.levelno == logging.DEBUG:
                traceback.print_exception(record.exc_info[1])


def route_logs(name: str, level: int) -> None:
    logger = logging.getLogger(name)
    logger.handlers = [_Reporter()]
    logger.setLevel(level)


def flag_of(field: str) -> str:
    return "--" + field.replace("memory_bytes", "memory").replace("_", "-")


def explain(error: TokenmillError) -> str:
    if isinstance(error, InvalidInputError) and error.field != "messages":
        return f"{flag_of(error.field)} {error.problem}"
    return str(error)


@contextmanager
def doing(action: str) -> Iterator[None]:
    """Report a failure as vllm-cli does. Its statuses are 1 for an argument, 2 for a load and 3 for a run."""
    try:
        yield
    except TokenmillError as error:
        status = 2 if isinstance(error, ModelLoadError) else 1 if action in ("model load", "server start") else 3
        raise CommandError(f"{action} failed (status {status}): {explain(error)}") from None
