"""Starts a worker, and carries messages to and from it.

OpenVINO gets a process of its own because its batching step holds the GIL, which would stall a server's every route
and model, and so that a crash in a device's driver costs only the requests in progress.
"""

import threading
from collections.abc import Callable
from contextlib import suppress

from tokenmill.engine.child import describe_exit, start_child
from tokenmill.openvino.messages import Command, Ended, Report, Setup


class WorkerProcess:
    def __init__(self, setup: Setup, listen: Callable[["WorkerProcess", Report], None]) -> None:
        """Starts the process. `listen` gets each report on this object's thread, and the last is `Ended`."""
        self._process, self._connection = start_child(f"{__package__}.worker")
        self.pid = self._process.pid
        self._listen = listen
        self._reader = threading.Thread(target=self._read, name="tokenmill-openvino-reader", daemon=True)
        self._reader.start()
        self.send(setup)

    def send(self, message: Setup | Command) -> None:
        with suppress(OSError):  # the reader tells of a worker that has gone
            self._connection.send(message)

    def kill(self) -> None:
        """Kills the worker, which has nothing to save. Any thread may call this."""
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
        how = describe_exit(self._process)
        self._listen(self, ended or Ended(f"OpenVINO's process {how}"))
