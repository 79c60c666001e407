"""Writes the commands' messages and logs to stderr and to log files."""

import logging
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tokenmill.errors import ModelLoadError, TokenmillError
from tokenmill.spelling import FLAGS


class CommandError(Exception):
    """Ends the command with this message and exit code 1."""


def report(message: str) -> None:
    print(f"tokenmill: {_one_line(message)}", file=sys.stderr, flush=True)


def _one_line(message: str) -> str:
    """Replaces control characters, so that text from a file or a user cannot break the line."""
    return "".join(character if character.isprintable() else " " for character in message)


def _message(record: logging.LogRecord) -> str:
    """Spells options as flags in a record's own words. Its arguments may be users' text, so they stay as they are."""
    template = FLAGS.options_in(str(record.msg))
    return template % record.args if record.args else template


class _Reporter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # a server outlives the reader of its log
            report(_message(record))
            if record.exc_info and record.levelno == logging.DEBUG:
                traceback.print_exception(record.exc_info[1])


def route_logs(name: str, level: int) -> None:
    logger = logging.getLogger(name)
    logger.handlers = [_Reporter()]
    logger.setLevel(level)


class _LineFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"{self.formatTime(record)} {record.levelname} {_one_line(_message(record))}"


def log_to_file(path: str, *names: str) -> None:
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(_LineFormatter())
    for name in names:
        logging.getLogger(name).addHandler(handler)


@contextmanager
def report_failure(action: str) -> Iterator[None]:
    """Reports a failure as vllm-cli does, with status 1 for an argument, 2 for a load and 3 for a run."""
    try:
        yield
    except TokenmillError as error:
        status = 1 if action in ("model load", "server start") else 3
        if isinstance(error, ModelLoadError):
            status = 2
        raise CommandError(f"{action} failed (status {status}): {FLAGS.explain(error)}") from None
