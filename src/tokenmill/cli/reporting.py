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
    print(f"tokenmill: {_one_line(message)}", file=sys.stderr, flush=True)


def _one_line(message: str) -> str:
    """Whatever a file or a user put in it."""
    return "".join(character if character.isprintable() else " " for character in message)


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


class _LineFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"{self.formatTime(record)} {record.levelname} {_one_line(record.getMessage())}"


def log_to_file(path: str, *names: str) -> None:
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(_LineFormatter())
    for name in names:
        logging.getLogger(name).addHandler(handler)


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
