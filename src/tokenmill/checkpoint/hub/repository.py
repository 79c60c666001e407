"""Pulls Hub models into a model repository: plain folders, as OVMS keeps them."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tokenmill.checkpoint.files import ModelFile, read_state
from tokenmill.checkpoint.folder import REQUIRED_FILES, TOKENIZER_FILES
from tokenmill.checkpoint.gguf.reader import read_gguf
from tokenmill.checkpoint.hub.download import Precheck, download
from tokenmill.checkpoint.hub.failures import write_problem
from tokenmill.checkpoint.hub.names import parse_hub_name
from tokenmill.checkpoint.hub.selection import FileSelector, model_files, model_path, named_gguf_files, needed_files
from tokenmill.checkpoint.hub.staging import RECEIPT, Staging, has_entries, list_files
from tokenmill.checkpoint.safetensors import read_file
from tokenmill.errors import InvalidInputError, ModelLoadError

logger = logging.getLogger(__name__)

_OVERWRITE = "pass `overwrite`"


def model_folder(repository: Path, source: str) -> Path:
    return repository / parse_hub_name("source_model", source).repo_id


def pull(
    source: str,
    folder: Path,
    *,
    gguf_filename: str | None = None,
    overwrite: bool = False,
    revision: str | None = None,
    finish: Callable[[Path], None] | None = None,
    precheck: Precheck = None,
) -> Path:
    """Puts the model's files in `folder`, and returns the folder or the model's first GGUF file.

    `finish` gets the path of a new download while it is staged. What it writes beside the files is published with them.
    """
    repo_id, tag, revision = parse_hub_name("source_model", source, revision)
    if gguf_filename and tag:
        raise InvalidInputError("gguf_filename", f"and :{tag} both choose a file", "leave out one of them")

    def selector_for(label: str) -> FileSelector:
        if gguf_filename:
            return partial(named_gguf_files, label, gguf_filename)
        return partial(model_files, label, tag)

    def find_present() -> Path | None:
        names_gguf = bool(gguf_filename or tag)
        return None if overwrite else _find_present(folder, selector_for(str(folder)), revision, may_add=names_gguf)

    def choose(listed: list[str]) -> list[str]:
        names = selector_for(repo_id)(listed)
        if not overwrite and (folder / names[0]).exists():
            raise ModelLoadError(f"{folder / names[0]} is damaged or lacks a part; move it away, or {_OVERWRITE}")
        return names

    try:
        staging = Staging(folder)
        if staging.target.exists() and not staging.target.is_dir():
            raise ModelLoadError(f"{folder} is not a folder; move it away")
        if path := find_present():
            staging.clear_leftovers()
            return path
        with staging.locked():
            if path := find_present():
                return path
            staged = staging.begin([source, gguf_filename, revision])
            _, names, commit, _ = download(repo_id, choose, revision, staged, is_cache=False, precheck=precheck)
            staging.keep_only(names)
            if finish:
                finish(model_path(staged, names))
            merge = not overwrite and has_entries(folder)
            receipt = (_receipt(folder) if merge else {}) | {names[0]: [revision or "main", commit]}
            staging.publish(names, receipt, merge=merge)
            return model_path(folder, names)
    except OSError as error:
        raise ModelLoadError(write_problem(folder, error)) from None


def _find_present(folder: Path, choose: FileSelector, revision: str | None, may_add: bool) -> Path | None:
    """Returns the model's path if it is there, and None if it may be downloaded.

    Raises if other files are in the way.
    """
    if not has_entries(folder):
        return None
    try:
        names = needed_files(folder, list(list_files(folder)), choose)
        for name in names:
            _require_whole(folder / name)
    except ModelLoadError as error:
        if may_add:
            return None
        cause = str(error).partition("; ")[0]
        raise ModelLoadError(f"{folder} holds no whole model ({cause}); move it away, or {_OVERWRITE}") from None
    if revision and revision not in _receipt(folder).get(names[0], ()):
        raise ModelLoadError(f"{folder} was not pulled at revision {revision}; to replace it, {_OVERWRITE}")
    logger.info("%s is already there", model_path(folder, names))
    return model_path(folder, names)


def _require_whole(path: Path) -> None:
    """Raises if a file is truncated or a Git LFS pointer, as another program's interrupted download may leave it."""
    if path.suffix == ".safetensors":
        list(read_file(path))
    elif path.suffix.lower() == ".gguf":
        read_gguf(path)
    elif path.suffix in (".xml", ".bin") or path.name in (*REQUIRED_FILES, *TOKENIZER_FILES):
        ModelFile(path)


def _receipt(folder: Path) -> dict[str, list[str]]:
    return {name: value for name, value in read_state(folder / RECEIPT).items() if isinstance(value, list)}
