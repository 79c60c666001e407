"""Writes the small files that a running server may be watching."""

import os
import shutil
import uuid
from pathlib import Path

from tokenmill.errors import ModelLoadError

MAX_BYTES = 2**20  # this bounds a config or a graph


def write_atomically(path: Path, text: str) -> None:
    """Replaces a file so that a reader sees all of the old or the new one. Links and permissions are kept."""
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("x", encoding="utf-8") as file:
            if path.exists():
                shutil.copymode(path, draft)
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise ModelLoadError(f"{path} cannot be written ({error.strerror}); check its folder") from None
    finally:
        if os.path.lexists(draft):
            draft.unlink()
