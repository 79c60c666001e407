"""Starts a Python child process at the other end of a socket. The child ends when the socket closes."""

import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NoReturn

_STDERR = 2


def start_child(module: str) -> tuple["subprocess.Popen[bytes]", Connection]:
    ours, theirs = socket.socketpair()
    with ours, theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=_STDERR,  # what a library prints must not mix with an answer
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # Ctrl-C is for us to act on
        )
        return process, Connection(ours.detach())


def describe_exit(process: "subprocess.Popen[bytes]") -> str:
    """Waits for the process, and returns how it ended and what to check, as the rest of a sentence."""
    status = process.wait()
    how = f"signal {-status}" if status < 0 else f"status {status}"
    return f"ended with {how}; check that there is enough memory"


def run_as_child(main: Callable[[Connection], None]) -> NoReturn:
    """Runs `main` in the child, with the connection to the parent."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager signals us too, while the server drains
    connection = Connection(int(sys.argv[1]))
    threading.Thread(target=_exit_with_parent, args=[connection], daemon=True).start()
    with suppress(EOFError, OSError):
        main(connection)
    os._exit(0)  # no library's destructors have anything to do for us


def _exit_with_parent(connection: Connection) -> NoReturn:
    """Ends the process once the parent hangs up, even in the middle of a load or a collective."""
    hangup = select.poll()
    hangup.register(connection, select.POLLHUP)
    hangup.poll()
    os._exit(0)
