"""Turns OpenVINO's errors into single lines, and sends the tracebacks of unexpected ones to the log."""

import re
from multiprocessing.connection import Connection

from tokenmill.openvino.messages import Count, Counted, Notice, Output, Progress, Start
from tokenmill.tracebacks import as_remote_error

_SOURCE_LOCATION = re.compile(r"^(Exception from|Check '.*?' failed at) \S+:\d+:?", re.MULTILINE | re.DOTALL)
_MAX_CHARACTERS = 400


def explain(error: Exception) -> str:
    return " ".join((_SOURCE_LOCATION.sub("", str(error)).strip() or repr(error)).split())[:_MAX_CHARACTERS]


def send_traceback(connection: Connection, error: Exception) -> None:
    connection.send(Notice("OpenVINO's process failed unexpectedly", as_remote_error(error)))


def failure(connection: Connection, command: Start | Count, error: Exception) -> Progress | Counted:
    """Returns the report of a command that failed. A failed count is a refused image, so it logs no traceback."""
    if isinstance(command, Count):
        return Counted(command.job, 0, explain(error))
    send_traceback(connection, error)
    return Progress([Output(command.job, [], fault=f"OpenVINO failed: {explain(error)}")])
