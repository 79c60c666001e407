"""Pulls Hub models into a model repository: plain folders, each of which appears whole or not at all.

The work on `org/name` is done in `org/.name.pull`, which holds a lock and the staged model, and outlives a failure.
"""

import ctypes
import fcntl
import json
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from tokenmill import validation
from tokenmill.checkpoint import hub
from tokenmill.checkpoint.files import map_file, read_json
from tokenmill.checkpoint.gguf.reader import read_gguf
from tokenmill.checkpoint.safetensors import read_file
from tokenmill.checkpoint.shards import parts_of
from tokenmill.errors import InvalidInputError, ModelLoadError

logger = logging.getLogger(__name__)

_RECEIPT = ".pulled.json"  # from each model's first file to its revision and commit
_CLIENT_STATE = ".cache"  # where the Hub's client notes which files are finished
_LOCK, _PLAN, _STAGED, _REPLACED = "lock", "plan.json", "model", "replaced"
_OVERWRITE = "pass --overwrite (to `tokenmill ovms`, --overwrite_models)"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def model_folder(repository: Path, source: str) -> Path:
    return repository / _split(source)[0]


def pull(
    source: str,
    folder: Path,
    *,
    gguf_filename: str | None = None,
    overwrite: bool = False,
    revision: str | None = None,
    finish: Callable[[Path], None] | None = None,
) -> Path:
    """Put the model's files in `folder`, and return that or the model's first GGUF file.

    `finish` gets the path of a new download while it is staged. What it writes beside the files is published with them.
    """
    repo_id, quantization = _split(source)
    if gguf_filename and quantization:
        raise InvalidInputError("gguf_filename", f"and :{quantization} both choose a file; leave out one of them")

    def choice(place: str) -> hub.Choice:
        return partial(_named_gguf, place, gguf_filename) if gguf_filename else hub.model_choice(place, quantization)

    def present() -> Path | None:
        names_gguf = bool(gguf_filename or quantization)
        return None if overwrite else _present(folder, choice(str(folder)), revision, may_add=names_gguf)

    def choose(listed: list[str]) -> list[str]:
        names = choice(repo_id)(listed)
        if not overwrite and (folder / names[0]).exists():
            raise ModelLoadError(f"{folder / names[0]} is damaged or lacks a part; move it away, or {_OVERWRITE}")
        return names

    try:
        target = Path(os.path.realpath(folder))  # a link stays one, and the staging is on its target's disk
        work = target.with_name(f".{target.name}.pull")
        if target.exists() and not target.is_dir():
            raise ModelLoadError(f"{folder} is not a folder; move it away")
        if path := present():
            if work.exists():
                with suppress(OSError), _locked(work, source, wait=False):  # it may be in use, or read-only
                    _recover(work, target)
            return path
        with _locked(work, source):
            _recover(work, target)
            if path := present():
                return path
            staged = _stage(work, [source, gguf_filename, revision])
            _, names, commit = hub.download(repo_id, choose, revision, staged, is_cache=False)
            _drop_other_files(staged, names)
            if finish:
                finish(hub.model_path(staged, names))
            is_added = not overwrite and _has_entries(target)
            receipt = (_receipt(target) if is_added else {}) | {names[0]: [revision or "main", commit]}
            _seal(staged, names, receipt)
            if is_added:
                _add(staged, target, names)
            else:
                _replace(staged, target, work / _REPLACED)
            _remove(staged)
            return hub.model_path(folder, names)
    except OSError as error:
        raise ModelLoadError(hub.write_problem(folder, error)) from None


def _split(source: str) -> tuple[str, str]:
    if not hub.HUB_ID.fullmatch(source) or ".." in source:
        validation.refuse("source_model", "a Hub id such as org/name", source)
    repo_id, _, quantization = source.partition(":")
    return repo_id, quantization


def _named_gguf(place: str, name: str, listed: list[str]) -> list[str]:
    ggufs = sorted(file for file in listed if file.lower().endswith(".gguf"))
    if name not in ggufs:
        fix = f"name one of {', '.join(ggufs)}" if ggufs else "choose a GGUF repository"
        raise ModelLoadError(f"{place} has no GGUF file named {name}; {fix}")
    return parts_of(name)


def _present(folder: Path, choose: hub.Choice, revision: str | None, may_add: bool) -> Path | None:
    """The model if it is there, None if it may be downloaded, and an error if something is in its way."""
    if not _has_entries(folder):
        return None
    try:
        names = hub.needed_files(folder, list(_own_files(folder)), choose)
        for name in names:
            _require_whole(folder / name)
    except ModelLoadError as error:
        if may_add:
            return None
        cause, _, fix = str(error).partition("; ")
        if fix.startswith("name one of"):
            raise
        raise ModelLoadError(f"{folder} holds no whole model ({cause}); move it away, or {_OVERWRITE}") from None
    if revision and revision not in _receipt(folder).get(names[0], ()):
        raise ModelLoadError(f"{folder} was not pulled at revision {revision}; to replace it, {_OVERWRITE}")
    logger.info("%s is already there", hub.model_path(folder, names))
    return hub.model_path(folder, names)


def _own_files(folder: Path) -> Iterator[str]:
    """Leaves out what was pulled into a subfolder, or a draft would pass for the model."""
    for parent, subfolders, files in os.walk(folder):
        here = Path(parent)
        subfolders[:] = [name for name in subfolders if name[0] != "." and not (here / name / _RECEIPT).exists()]
        yield from ((here / name).relative_to(folder).as_posix() for name in files if name[0] != ".")


def _require_whole(path: Path) -> None:
    """Another program's interrupted download leaves cut files, or Git LFS pointers."""
    if path.suffix == ".safetensors":
        list(read_file(path))
    elif path.suffix.lower() == ".gguf":
        read_gguf(path)
    elif path.suffix in (".xml", ".bin") or path.name in ("config.json", "tokenizer.json"):
        map_file(path).close()


def _receipt(folder: Path) -> dict[str, list[str]]:
    try:
        return {name: value for name, value in read_json(folder / _RECEIPT).items() if isinstance(value, list)}
    except ModelLoadError:
        return {}


@contextmanager
def _locked(work: Path, source: str, wait: bool = True) -> Iterator[None]:
    """Holds `work`, and removes it afterwards unless it has files for a retry."""
    is_new_parent = not work.parent.exists()
    while True:
        work.mkdir(parents=True, exist_ok=True)
        try:
            lock = (work / _LOCK).open("a")
        except FileNotFoundError:  # its last holder has just removed the folder
            continue
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if not wait:
                    raise
                logger.info("waiting for another pull of %s", source)
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not _is_at(lock.fileno(), work / _LOCK):
                continue
            try:
                yield
            finally:
                with suppress(OSError):
                    _tidy(work)
                    if is_new_parent:
                        work.parent.rmdir()
            return


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def _tidy(work: Path) -> None:
    if not any(_own_files(work / _STAGED)) and not (work / _REPLACED).exists():
        for name in (_STAGED, _PLAN, _LOCK):  # the lock goes last: from then on, another pull may be here
            _remove(work / name)
        work.rmdir()


def _recover(work: Path, target: Path) -> None:
    """Clears up after a pull that was killed as it published."""
    if (work / _REPLACED).exists() and not target.exists():
        (work / _REPLACED).rename(target)
    _remove(work / _REPLACED)
    # After an exchange, it is the old model that has the staged one's name.
    if (work / _STAGED).exists() and _plan(work).get("inode") != (work / _STAGED).stat().st_ino:
        _remove(work / _STAGED)


def _plan(work: Path) -> dict[str, object]:
    try:
        return read_json(work / _PLAN)
    except ModelLoadError:
        return {}


def _stage(work: Path, request: list[str | None]) -> Path:
    """The folder to download into, with what an earlier try of the same request finished."""
    staged = work / _STAGED
    if not staged.exists() or _plan(work).get("request") != request:
        _remove(staged)
        staged.mkdir()
        (work / _PLAN).write_text(json.dumps({"request": request, "inode": staged.stat().st_ino}))
    for cut in (staged / _CLIENT_STATE).rglob("*.incomplete"):  # the client never continues one
        cut.unlink()
    return staged


def _drop_other_files(staged: Path, names: list[str]) -> None:
    """An earlier try may have met another commit, or begun to finish. Subfolders may be its nested pulls."""
    for path in staged.iterdir():
        if path.is_file() and path.name not in names:
            path.unlink()


def _seal(staged: Path, names: list[str], receipt: dict[str, list[str]]) -> None:
    (staged / _RECEIPT).write_text(json.dumps(receipt))
    for name in names:  # or a power cut could leave the new names without their data
        with (staged / name).open("rb") as file:
            os.fsync(file.fileno())
    for path in [*staged.glob(".*.pull"), staged / _CLIENT_STATE]:
        _remove(path)


def _add(staged: Path, target: Path, names: list[str]) -> None:
    """Puts a GGUF model beside what is there: subfolders, then its parts with the first last, then the rest."""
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
    if not _has_entries(target):
        staged.replace(target)
    elif not _exchange(staged, target):
        target.rename(aside)
        try:
            staged.rename(target)
        except BaseException:
            aside.rename(target)
            raise
        _remove(aside)


def _exchange(one: Path, other: Path) -> bool:
    """Swaps two folders in one step, where the system and the file system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and not rename(_AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other), _RENAME_EXCHANGE)


def _has_entries(folder: Path) -> bool:
    return folder.is_dir() and any(folder.iterdir())


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
