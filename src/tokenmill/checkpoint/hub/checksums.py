"""Checks a downloaded file against its ETag, since the Hub's client checks only sizes."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

from tokenmill.checkpoint.files import file_identity
from tokenmill.checkpoint.private_cache import cache_folder, create_private_folder

_SHA256 = re.compile("[0-9a-f]{64}")


def is_intact(path: Path, etag: str) -> bool:
    """Checks a file against its ETag. One of 64 digits is a large file's SHA-256, or a small file's blob id in git."""
    if not _SHA256.fullmatch(etag):
        return True
    return etag == _digest(path, b"") or etag == _digest(path, b"blob %d\0" % path.stat().st_size)


def is_intact_in_cache(path: Path, etag: str = "") -> bool:
    """Checks a file of the Hub's cache once, for as long as it is untouched."""
    if path.is_symlink():  # it leads to a blob that is named after its ETag
        etag = path.readlink().name
    if not _SHA256.fullmatch(etag):
        return True
    # The note is not kept in the Hub's cache, which may be read-only.
    key = hashlib.sha256(repr((etag, file_identity(path.stat()))).encode()).hexdigest()
    note = cache_folder("verified-files") / key
    with suppress(OSError):
        if note.exists():
            return True
    if not is_intact(path, etag):
        return False
    with suppress(OSError):  # without the note, the next start only checks again
        create_private_folder(note.parent)
        note.touch(0o600)
    return True


def _digest(path: Path, header: bytes) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.sha256(header)).hexdigest()
