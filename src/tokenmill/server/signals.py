"""Hears the signals that stop a server, and makes sure that the process then ends, whatever its threads are doing."""

import math
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tokenmill.backends.cpu import _native

FINAL_ERROR_SECONDS = 2  # for the requests that are ended to send their errors
_CLEANUP_SECONDS = 1


def exit_on_stop_signals() -> None:
    """Makes SIGTERM and Ctrl-C end a server that is still starting, even in the middle of a native call."""
    _handle(signal.SIGTERM, lambda *_: sys.exit(0), 0, _CLEANUP_SECONDS)
    _handle(signal.SIGINT, signal.default_int_handler, 0, _CLEANUP_SECONDS, status=128 + signal.SIGINT)


def handle_stop_signals(handler: Callable[..., object], timeout: float, grace_seconds: int) -> None:
    """Sets the handler of SIGTERM and Ctrl-C.

    The process exits with code 0 no later than `grace_seconds` after the timeout has passed, or a second signal came.
    """
    for number in (signal.SIGTERM, signal.SIGINT):
        _handle(number, handler, timeout, grace_seconds)


@contextmanager
def stop_signals(timeout: float) -> Iterator[socket.socket]:
    """Yields a socket that gets a byte for each SIGTERM or Ctrl-C.

    asyncio's own handlers share a socket with every thread that wakes the loop, and lose a signal if that is full.
    """
    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        handle_stop_signals(lambda *_: None, timeout, FINAL_ERROR_SECONDS)
        try:
            yield reader
        finally:
            signal.set_wakeup_fd(-1)


def exit_soon() -> None:
    """Brings the exit forward after a stop signal, once no request is left to wait for."""
    signal.alarm(_CLEANUP_SECONDS)


def _handle(number: int, handler: Callable[..., object], timeout: float, grace_seconds: int, status: int = 0) -> None:
    signal.signal(number, handler)
    _native.exit_after_signal(number, math.ceil(timeout) + grace_seconds, grace_seconds, status)
