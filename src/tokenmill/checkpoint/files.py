"""Opens a model's files, and says what is wrong with one that cannot be used."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.cpu import _native
from tokenmill.errors import ModelLoadError

_LFS_POINTER = b"version https://git-lfs"

_CONTENT_NUMBERS = 3  # the first numbers of a file's identity are its inode, size and time of writing


class WatchedFile:
    """Remembers the state of a model's file, so that a load never mixes two versions of it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.absolute = path.absolute()  # the working directory may change
        self.identity = self._current_identity()

    def require_unchanged(self, *, strictly: bool = True) -> None:
        """Raises if the file has changed. Strictly, a new owner, mode or link counts, as it may hide a write."""
        now, count = self._current_identity() or (), None if strictly else _CONTENT_NUMBERS
        if now[:count] != (self.identity or ())[:count]:
            raise ModelLoadError(f"{self.path} changed after its load began; once it is complete, load it again")

    def _current_identity(self) -> tuple[int, ...] | None:
        with suppress(OSError):
            return file_identity(self.absolute.stat())
        return None


class ModelFile(WatchedFile):
    """Reads parts of a binary file, and raises once the file has changed.

    It is never mapped, since reading the mapping of a truncated file kills the process. It is open only during a read,
    so a loaded model keeps no deleted file on the disk.
    """

    is_serving = False  # whether a loaded model reads a table from it

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with self.opened() as file:
            start = file.read(len(_LFS_POINTER))
            self.size = os.fstat(file.fileno()).st_size
        _refuse_placeholder(path, start)

    @contextmanager
    def opened(self) -> Iterator[BufferedReader]:
        """Opens the file. On leaving, it raises unless all that was read is from the first version."""
        try:
            with _explained(self.path), self.absolute.open("rb") as file:
                yield file
        finally:
            self.require_unchanged(strictly=not self.is_serving)

    def read(self, offset: int, nbytes: int) -> bytes:
        """Returns these bytes, or fewer if the file ends first."""
        with self.opened() as file:
            file.seek(offset)
            return file.read(min(nbytes, self.size - offset))

    def require_length(self, length: int) -> None:
        if length > self.size:
            raise ModelLoadError(
                f"{self.path} is truncated: it has {self.size} bytes of at least {length}; download it again"
            )


def read_scattered(
    files: Sequence[ModelFile], which: NDArray[np.int64], offsets: NDArray[np.int64], nbytes: int
) -> NDArray[np.uint8]:
    """Returns a row of bytes for each offset, from the file that `which` numbers for it."""
    out = np.empty((len(offsets), nbytes), np.uint8)
    paths = [os.fsencode(file.absolute) for file in files]
    identities = [(file.identity or (0, 0, 0))[:_CONTENT_NUMBERS] for file in files]
    if not _native.read_scattered(paths, identities, which, offsets, out.reshape(-1)):
        # This opens one file at a time, and raises with the cause if there is one.
        for row, index, offset in zip(out, which.tolist(), offsets.tolist(), strict=True):
            files[index].require_length(offset + nbytes)
            row[:] = np.frombuffer(files[index].read(offset, nbytes), np.uint8)
    return out


def require_unchanged(files: Iterable[WatchedFile]) -> None:
    for file in files:
        file.require_unchanged()


def user_path(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's own raises on an unknown ~name)


def read_text(path: Path, max_size: int | None = None) -> str:
    """Reads any text file that a user saves. It must be UTF-8; a BOM is dropped, and CRLF becomes LF."""
    with _explained(path), path.open(encoding="utf-8-sig") as file:
        text = file.read(max_size + 1 if max_size else None)
        if "\0" in text[:2]:  # UTF-16 without a BOM decodes without an error
            raise UnicodeError
    _refuse_placeholder(path, text[: len(_LFS_POINTER)].encode())
    if max_size and len(text) > max_size:
        raise ModelLoadError(f"{path} is over {max_size} bytes; check that it is the right file")
    return text


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(read_text(path), str(path))


def read_json_list(path: Path) -> list[Any]:
    values = _load_json(read_text(path), str(path))
    if not isinstance(values, list):
        raise ModelLoadError(f"{path} must hold a JSON list; check that it is the right file")
    return values


def read_state(path: Path) -> dict[str, Any]:
    """Reads a JSON file in which we keep notes of our own. One that is missing or damaged counts as empty."""
    with suppress(ModelLoadError):
        return read_json(path)
    return {}


def parse_json(text: str | bytes, source: str, *, unique_keys: bool = False) -> dict[str, Any]:
    """Parses a JSON object. Of a repeated key the last value counts, as in transformers, unless `unique_keys`."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise ModelLoadError(f"{source} repeats the key {key[:80]!r} in one object; keep one, or split them up")
        return dict(pairs)

    values = _load_json(text, source, object_pairs_hook=without_repeats if unique_keys else None)
    if not isinstance(values, dict):
        raise ModelLoadError(f"{source} must hold a JSON object; check that it is the right file")
    return values


def _load_json(text: str | bytes, source: str, **hooks: Any) -> Any:
    try:
        return json.loads(text, **hooks)
    except (ValueError, RecursionError) as error:
        raise ModelLoadError(f"{source} is not valid JSON ({error}); mend or replace it") from None


def file_identity(stat: os.stat_result) -> tuple[int, ...]:
    """Returns numbers that change whenever the file is written or replaced."""
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _refuse_placeholder(path: Path, start: bytes) -> None:
    if not start:
        raise ModelLoadError(f"{path} is empty; replace it")
    if start == _LFS_POINTER:
        raise ModelLoadError(f"{path} is a Git LFS pointer, not the file; run `git lfs pull` in its folder")


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise ModelLoadError(f"{path} is missing; check the path, or put the file there") from None
    except OSError as error:
        raise ModelLoadError(f"{path} cannot be read ({error.strerror}); check it and its permissions") from None
    except UnicodeError:
        raise ModelLoadError(f"{path} is not UTF-8 text; save it as UTF-8") from None
