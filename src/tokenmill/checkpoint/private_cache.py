"""Finds and creates the folders under TOKENMILL_CACHE, which only their owner may read."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from tokenmill.checkpoint.files import user_path

_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def cache_folder(name: str) -> Path:
    """Returns the path of a folder in the cache. Nothing else under TOKENMILL_CACHE is ever written or cleared."""
    import platformdirs

    # platformdirs would ignore an XDG_CACHE_HOME that is relative or starts with ~, as the Hub's client does not.
    default = Path(os.environ.get("XDG_CACHE_HOME") or platformdirs.user_cache_dir(), "tokenmill")
    return user_path(os.environ.get("TOKENMILL_CACHE") or default) / name


def create_private_folder(folder: Path) -> None:
    """Creates a cache folder for its owner alone. A parent that exists keeps its mode, since it may be /tmp."""
    folder.parent.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
    folder.mkdir(stat.S_IRWXU, exist_ok=True)
    make_private(folder)


def make_private(folder: Path) -> None:
    """Takes other users' permissions from a folder and its files. Raises OSError if the folder is another user's."""
    _drop_others(folder)
    for path in folder.iterdir():
        with suppress(OSError):  # the folder already hides it, and another process may have evicted it
            if not path.is_symlink():
                _drop_others(path)


def private_opener(path: str, flags: int) -> int:
    """Serves as the `opener` of `open`, so that a new file is private from its first byte."""
    return os.open(path, flags, stat.S_IRUSR | stat.S_IWUSR)


def _drop_others(path: Path) -> None:
    mode = stat.S_IMODE(path.stat().st_mode)
    if mode & _OTHERS:
        path.chmod(mode & ~_OTHERS)
