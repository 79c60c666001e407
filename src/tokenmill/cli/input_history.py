"""Keeps what has been typed into `chat`, in a file that only its owner can read."""

import os
from contextlib import suppress

from prompt_toolkit.history import FileHistory, History, InMemoryHistory

from tokenmill.checkpoint.private_cache import cache_folder, create_private_folder

_MAX_BYTES = 2**20


class _LastingHistory(FileHistory):
    def store_string(self, string: str) -> None:
        with suppress(OSError):  # a full disk must not end the chat
            super().store_string(string)


def open_history() -> History:
    """Returns the history of earlier chats, cut to its newest part, or an empty one if it cannot or may not be kept."""
    if os.environ.get("TOKENMILL_NO_HISTORY"):
        return InMemoryHistory()
    path = cache_folder("chat") / "history"
    try:
        create_private_folder(path.parent)
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
        if path.stat().st_size > _MAX_BYTES:  # an empty line starts each entry
            path.write_bytes(path.read_bytes()[-_MAX_BYTES // 2 :].partition(b"\n\n")[2])
    except OSError:
        return InMemoryHistory()
    return _LastingHistory(path)
