"""Writes the commands' messages and logs to stderr and to log files."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tokenmill.errors import ModelLoadError, TokenmillError
from tokenmill.spelling import FLAGS
from tokenmill.tracebacks import format_traceback

logger = logging.getLogger(__name__)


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


def _lines(record: logging.LogRecord) -> list[str]:
    """Returns a record's message, and then the lines of its traceback if it has one."""
    lines = [_message(record)]
    if record.exc_info and (error := record.exc_info[1]):
        lines += [f"  {line}" for line in format_traceback(error).splitlines()]
    return [_one_line(line) for line in lines]


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return "\n".join(_lines(record))


class _TimedFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return "\n".join(f"{self.formatTime(record)} {record.levelname} {line}" for line in _lines(record))


class _Reporter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # a server outlives the reader of its log
            for line in self.format(record).splitlines():
                report(line)


def route_logs(level: int) -> None:
    """Writes the log to stderr, without times."""
    _route("tokenmill", level, _PlainFormatter())


def route_server_logs(level: int, path: str | None = None) -> None:
    """Writes a server's log to stderr and to any file, with a time and a level on each line."""
    _route("tokenmill", level, _TimedFormatter(), path)
    for library in ("uvicorn", "asyncio"):  # asyncio logs the failure of a task that nothing awaits
        _route(library, max(level, logging.WARNING), _TimedFormatter(), path)
    threading.excepthook = _log_thread_failure


def _route(name: str, level: int, formatter: logging.Formatter, path: str | None = None) -> None:
    routed = logging.getLogger(name)
    routed.handlers = [_Reporter()]
    if path:
        routed.addHandler(logging.FileHandler(path, encoding="utf-8"))
    for handler in routed.handlers:
        handler.setFormatter(formatter)
    routed.setLevel(level)


def _log_thread_failure(failure: threading.ExceptHookArgs) -> None:
    logger.error("a thread failed", exc_info=failure.exc_value)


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
