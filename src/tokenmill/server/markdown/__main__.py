"""Runs the process that renders Markdown."""

import json
from multiprocessing.connection import Connection

from tokenmill.engine.child import run_as_child
from tokenmill.server.markdown.tree import render


def _serve(connection: Connection) -> None:
    connection.send_bytes(b"")  # it has started
    while True:
        texts, is_unfinished = connection.recv()
        rendered = [render(text, is_unfinished=is_unfinished) for text in texts]
        connection.send_bytes(json.dumps({"rendered": rendered}, separators=(",", ":")).encode())


run_as_child(_serve)
