"""Fetches models and adapters into the Hub's usual cache. Once one is complete and verified, it opens offline."""

import json
import logging
import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.parse import quote

from tokenmill.checkpoint.files import read_state, user_path
from tokenmill.checkpoint.gguf.pairing import is_mmproj
from tokenmill.checkpoint.hub.checksums import is_intact_in_cache
from tokenmill.checkpoint.hub.download import MAY_DOWNLOAD, Precheck, cache_entry, download
from tokenmill.checkpoint.hub.failures import TransferError
from tokenmill.checkpoint.hub.names import NAMED_FORMATS, parse_hub_name
from tokenmill.checkpoint.hub.selection import (
    FileSelector,
    adapter_files,
    model_files,
    model_path,
    needed_files,
    optional_files,
)
from tokenmill.errors import ModelLoadError

logger = logging.getLogger(__name__)

CacheFolder = str | os.PathLike[str] | None


def fetch(
    model: str,
    revision: str | None = None,
    cache: CacheFolder = None,
    precheck: Precheck = None,
    *,
    with_mmproj: bool = True,
) -> Path:
    """Returns the model's folder, or its first GGUF file."""
    repo_id, tag, revision = parse_hub_name("model", model, revision)
    select, label = partial(model_files, repo_id, tag), tag.lower()
    if label in NAMED_FORMATS:  # it may only ask for a weight format of a model that is here
        snapshot, names = find_cached(cache_entry(hub_cache(cache), repo_id), "")
        label = "" if names and model_path(snapshot, names).is_dir() else label
    return _cached(repo_id, select, label, revision, cache, precheck, with_mmproj=with_mmproj)


def fetch_adapter(name: str, cache: CacheFolder = None) -> Path:
    """Returns the file of an adapter's weights. A PEFT adapter has its config beside it."""
    repo_id, tag, revision = parse_hub_name("lora_modules", name)
    return _cached(
        repo_id,
        partial(adapter_files, repo_id, tag),
        f"+adapter{tag.lower()}",
        revision,
        cache,
        None,
        with_mmproj=False,
    )


def hub_cache(cache: CacheFolder = None) -> Path:
    from huggingface_hub import constants

    return user_path(cache or constants.HF_HUB_CACHE)


def find_cached(repo: Path, tag: str) -> tuple[Path, list[str]]:
    """Returns the snapshot and the files that `fetch` would use offline, which are none unless all are there."""
    select = partial(model_files, repo.name, tag)
    snapshot, names = _find_verified(_receipt(repo, tag.lower(), None), select)
    return (snapshot, names) if snapshot and names else _find_existing_snapshot(repo, select, "main")


def _receipt(repo: Path, label: str, revision: str | None) -> Path:
    """Returns the file that lists all the repository's files, so that a release that needs more of them finds out."""
    variant = ("-" + quote(label, "+") if label else "") + ("@" + quote(revision, "") if revision else "")
    return repo / "tokenmill" / f"verified{variant}.json"


def _find_verified(receipt: Path, select: FileSelector) -> tuple[Path | None, list[str]]:
    """Returns any snapshot that the receipt names, and the model's files if they are all still there."""
    match values := read_state(receipt):
        case {"commit": str(commit), "listed": list(listed)}:
            if (snapshot := receipt.parents[1] / "snapshots" / commit).is_dir():
                names = _complete_files(snapshot, list(map(str, listed)), select)
                return snapshot, [] if _has_resized_file(snapshot, names, values.get("sizes")) else names
    return None, []


def _cached(
    repo_id: str,
    select: FileSelector,
    label: str,
    revision: str | None,
    cache: CacheFolder,
    precheck: Precheck,
    *,
    with_mmproj: bool,
) -> Path:
    cache_dir = hub_cache(cache)
    repo = cache_entry(cache_dir, repo_id)
    receipt, untagged = (_receipt(repo, tag, revision) for tag in (label, ""))
    verified, names = _find_verified(receipt, select)
    if verified and names:
        if with_mmproj and MAY_DOWNLOAD.get():
            _add_mmproj(repo_id, verified, names, list(map(str, read_state(receipt).get("listed", ()))), cache_dir)
        return model_path(verified, names)
    if verified:
        revision = verified.name  # what it lacks must come from the commit that the rest came from

    snapshot, names = _find_existing_snapshot(repo, select, revision or "main")
    try:
        done = download(
            repo_id,
            select,
            revision,
            cache_dir,
            is_cache=True,
            precheck=precheck,
            waits_for_hub=not names,
            with_mmproj=with_mmproj,
        )
    except TransferError as error:
        if not names:
            raise
        if damaged := [name for name in names if not is_intact_in_cache(snapshot / name)]:
            raise ModelLoadError(f"{snapshot / damaged[0]} has the wrong SHA-256, and {error}") from None
        return model_path(snapshot, names)
    path = model_path(done.folder, done.names)
    with suppress(OSError):  # without a receipt, the next start only checks again
        sizes = {name: (done.folder / name).stat().st_size for name in done.names}
        receipt.parent.mkdir(exist_ok=True)
        # If the tag only named a weight format, the next start looks for the model without it.
        for file in [receipt, untagged] if label in NAMED_FORMATS and path.is_dir() else [receipt]:
            file.write_text(json.dumps({"commit": done.commit, "listed": done.listed, "sizes": sizes}))
    return path


def _add_mmproj(repo_id: str, snapshot: Path, names: list[str], listed: list[str], cache_dir: Path) -> None:
    """Downloads the vision encoder of a model that came without it, or whose copy of it is damaged."""
    name = next(filter(is_mmproj, optional_files(names, snapshot, listed, with_mmproj=True)), None)
    if name and not ((snapshot / name).exists() and is_intact_in_cache(snapshot / name)):
        try:
            download(repo_id, lambda _: [name], snapshot.name, cache_dir, is_cache=True, waits_for_hub=False)
        except ModelLoadError as error:
            logger.warning("%s is left out: %s", name, error)


def _has_resized_file(snapshot: Path, names: list[str], sizes: object) -> bool:
    """Tells whether a file of weights was cut since it was verified. Users edit the others on purpose."""
    if not isinstance(sizes, dict):
        return False
    weights = [name for name in names if name in sizes and name.lower().endswith((".safetensors", ".gguf", ".bin"))]
    return any((snapshot / name).stat().st_size != sizes[name] for name in weights)


def _find_existing_snapshot(repo: Path, select: FileSelector, revision: str) -> tuple[Path, list[str]]:
    """Returns the snapshot and the model's files in it, if another program has put them all in the cache."""
    with suppress(OSError, ValueError):
        revision = (repo / "refs" / revision).read_text().strip()
    snapshot = repo / "snapshots" / revision
    with suppress(OSError, ValueError):
        listed = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")]
        return snapshot, _complete_files(snapshot, listed, select)
    return snapshot, []


def _complete_files(snapshot: Path, listed: list[str], select: FileSelector) -> list[str]:
    """Returns the names of the model's files, or none unless all are there."""
    try:
        names = needed_files(snapshot, listed, select)
        return names if all((snapshot / name).exists() for name in names) else []
    except (OSError, ModelLoadError):
        return []
