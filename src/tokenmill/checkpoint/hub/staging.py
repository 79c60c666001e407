"""Makes a model's folder appear whole or not at all, whenever its download fails or is killed.

The work on `org/name` is done in `org/.name.pull`, which holds a lock and the staged model, and outlives a failure.
"""

import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from tokenmill.checkpoint.files import read_state
from tokenmill.resources import exchange_paths

logger = logging.getLogger(__name__)

RECEIPT = ".pulled.json"  # maps each model's first file to the revision and commit that it was pulled at
_CLIENT_STATE = ".cache"  # the Hub's client notes here which files are finished
_LOCK_ATTEMPTS = 100


class Staging:
    """Downloads into a work folder beside the target, and then moves the finished model into place."""

    def __init__(self, folder: Path) -> None:
        self.target = Path(os.path.realpath(folder))  # a symlink is kept, and the work is on its target's disk
        self._work = self.target.with_name(f".{self.target.name}.pull")
        self._lock, self._plan = self._work / "lock", self._work / "plan.json"
        self._staged, self._replaced = self._work / "model", self._work / "replaced"

    @contextmanager
    def locked(self, *, wait: bool = True) -> Iterator[None]:
        """Locks out other pulls into this folder.

        The work folder is removed afterwards, unless it has files for a retry.
        """
        is_new_parent = not self._work.parent.exists()
        with self._acquire_lock(wait):
            try:
                self._recover()
                yield
            finally:
                with suppress(OSError):
                    self._tidy()
                    if is_new_parent:
                        self._work.parent.rmdir()

    def clear_leftovers(self) -> None:
        """Recovers from a killed pull, unless another is running. Files that a retry could use are kept."""
        if self._work.exists():
            with suppress(OSError), self.locked(wait=False):  # it may be in use, or read-only
                pass

    def begin(self, request: list[str | None]) -> Path:
        """Returns the folder to download into.

        `request` is the source, the GGUF file name and the revision. If an earlier try had the same ones, its finished
        files are kept.
        """
        staged = self._staged
        if not staged.exists() or read_state(self._plan).get("request") != request:
            _remove(staged)
            staged.mkdir()
            self._plan.write_text(json.dumps({"request": request, "inode": staged.stat().st_ino}))
        for partial_file in (staged / _CLIENT_STATE).rglob("*.incomplete"):  # the client never continues one
            partial_file.unlink()
        return staged

    def keep_only(self, names: list[str]) -> None:
        """Deletes the other files that an earlier try left.

        Subfolders stay, since they may hold a draft model's pull.
        """
        for path in self._staged.iterdir():
            if path.is_file() and path.name not in names:
                path.unlink()

    def publish(self, names: list[str], receipt: dict[str, list[str]], *, merge: bool) -> None:
        """Moves the staged model into the target's place or, if `merge`, beside the files that the target holds."""
        staged = self._staged
        (staged / RECEIPT).write_text(json.dumps(receipt))
        for name in names:  # a power cut could otherwise leave the new names without their data
            with (staged / name).open("rb") as file:
                os.fsync(file.fileno())
        for path in [*staged.glob(".*.pull"), staged / _CLIENT_STATE]:
            _remove(path)
        if merge:
            _add(staged, self.target, names)
        else:
            _replace(staged, self.target, self._replaced)
        _remove(staged)

    def _acquire_lock(self, wait: bool) -> AbstractContextManager[object]:
        """Takes the lock. Without `wait`, a lock that is held raises filelock's `Timeout`, which is an `OSError`."""
        lock = FileLock(self._lock)  # it creates the folder
        for _ in range(_LOCK_ATTEMPTS):
            with suppress(FileNotFoundError, FileExistsError):  # the last holder is removing the folder
                with suppress(Timeout):
                    return lock.acquire(blocking=False)
                if not wait:
                    break
                logger.info("waiting for another pull into %s", self.target)
                return lock.acquire()
        return lock.acquire(blocking=wait)

    def _recover(self) -> None:
        """Clears up after a pull that was killed as it published."""
        if self._replaced.exists() and not self.target.exists():
            self._replaced.rename(self.target)
        _remove(self._replaced)
        # If `_replace` had already swapped the two folders, the staged one holds the old model.
        if self._staged.exists() and read_state(self._plan).get("inode") != self._staged.stat().st_ino:
            _remove(self._staged)

    def _tidy(self) -> None:
        if not any(list_files(self._staged)) and not self._replaced.exists():
            # The lock goes last: from then on, another pull may be here.
            for path in (self._staged, self._plan, self._lock):
                _remove(path)
            self._work.rmdir()


def list_files(folder: Path) -> Iterator[str]:
    """Yields a folder's files. Models that were pulled into its subfolders, such as a draft model, are left out."""
    for parent, subfolders, files in os.walk(folder):
        here = Path(parent)
        subfolders[:] = [name for name in subfolders if name[0] != "." and not (here / name / RECEIPT).exists()]
        yield from ((here / name).relative_to(folder).as_posix() for name in files if name[0] != ".")


def has_entries(folder: Path) -> bool:
    return folder.is_dir() and any(folder.iterdir())


def _add(staged: Path, target: Path, names: list[str]) -> None:
    """Moves a GGUF model in beside the target's files.

    Its first shard goes after the others, since the model counts as present once that one is.
    """
    for path in staged.iterdir():
        is_other = path.is_dir() and not any(name.startswith(f"{path.name}/") for name in names)
        if is_other and not (target / path.name).exists():
            path.rename(target / path.name)
    for name in reversed(names):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (target / name).unlink(missing_ok=True)
        try:
            (target / name).hardlink_to(staged / name)  # still staged, should we be killed before the next
        except OSError:
            (staged / name).rename(target / name)
    for path in staged.iterdir():
        if path.is_file() and path.name not in names:
            path.replace(target / path.name)


def _replace(staged: Path, target: Path, aside: Path) -> None:
    if not has_entries(target):
        staged.replace(target)
    elif not exchange_paths(staged, target):
        target.rename(aside)
        try:
            staged.rename(target)
        except BaseException:
            aside.rename(target)
            raise
        _remove(aside)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
