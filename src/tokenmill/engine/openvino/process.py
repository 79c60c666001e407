"""Starts a worker, and carries messages to and from it.

OpenVINO gets a process of its own because its batching step holds the GIL, which would stall a server's every route
and model, and so that a crash in a device's driver costs only the requests in progress.
"""

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

from tokenmill.engine.openvino.messages import Command, Ended, Report, Setup

_STDERR = 2


class WorkerProcess:
    def __init__(self, setup: Setup, listen: Callable[["WorkerProcess", Report], None]) -> None:
        """`listen` is called on a thread of this object's, lastly with `Ended`."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.worker", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,  # what OpenVINO prints must not mix with an answer
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for us to act on
            )
            self._connection = Connection(ours.detach())
        self.pid = self._process.pid
        self._listen = listen
        self._reader = threading.Thread(target=self._read, name="tokenmill-openvino-reader", daemon=True)
        self._reader.start()
        self.send(setup)

    def send(self, message: Setup | Command) -> None:
        with suppress(OSError):  # the reader tells of a worker that has gone
            self._connection.send(message)

    def kill(self) -> None:
        """From any thread. A worker has nothing to save."""
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._reader.join()
        self._connection.close()

    def _read(self) -> None:
        ended = None
        with suppress(EOFError, OSError):
            while not isinstance(report := self._connection.recv(), Ended):
                self._listen(self, report)
            ended = report
            self.kill()
        status = self._process.wait()
        how = f"signal {-status}" if status < 0 else f"status {status}"
        self._listen(self, ended or Ended(f"OpenVINO's process ended with {how}; check that there is enough memory"))
