"""Fetches models and adapters into the Hub's usual cache. Once one is complete and verified, it opens offline."""

import json
import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.parse import quote

from tokenmill.checkpoint.files import read_state, user_path
from tokenmill.checkpoint.hub.checksums import is_intact_in_cache
from tokenmill.checkpoint.hub.download import Precheck, cache_entry, download
from tokenmill.checkpoint.hub.failures import TransferError
from tokenmill.checkpoint.hub.names import parse_hub_name
from tokenmill.checkpoint.hub.selection import FileSelector, adapter_files, model_files, model_path, needed_files
from tokenmill.errors import ModelLoadError

CacheFolder = str | os.PathLike[str] | None


def fetch(model: str, revision: str | None = None, cache: CacheFolder = None, precheck: Precheck = None) -> Path:
    """Returns the model's folder, or its first GGUF file."""
    repo_id, tag, revision = parse_hub_name("model", model, revision)
    return _cached(repo_id, partial(model_files, repo_id, tag), tag.lower(), revision, cache, precheck)


def fetch_adapter(name: str, cache: CacheFolder = None) -> Path:
    """Returns the file of an adapter's weights. A PEFT adapter has its config beside it."""
    repo_id, tag, revision = parse_hub_name("lora_modules", name)
    return _cached(repo_id, partial(adapter_files, repo_id, tag), f"+adapter{tag.lower()}", revision, cache, None)


def _cached(
    repo_id: str, select: FileSelector, label: str, revision: str | None, cache: CacheFolder, precheck: Precheck
) -> Path:
    from huggingface_hub import constants

    cache_dir = user_path(cache or constants.HF_HUB_CACHE)
    repo = cache_entry(cache_dir, repo_id)
    variant = ("-" + quote(label, "+") if label else "") + ("@" + quote(revision, "") if revision else "")
    # It lists all the repository's files, so that a release that needs more of them finds out.
    receipt = repo / "tokenmill" / f"verified{variant}.json"
    match values := read_state(receipt):
        case {"commit": str(commit), "listed": list(listed)} if (repo / "snapshots" / commit).is_dir():
            snapshot = repo / "snapshots" / commit
            names = _complete_files(snapshot, list(map(str, listed)), select)
            if names and not _has_resized_file(snapshot, names, values.get("sizes")):
                return model_path(snapshot, names)
            revision = commit  # what it lacks must come from the commit that the rest came from

    snapshot, names = _find_existing_snapshot(repo, select, revision or "main")
    try:
        done = download(repo_id, select, revision, cache_dir, is_cache=True, precheck=precheck, waits_for_hub=not names)
    except TransferError as error:
        if not names:
            raise
        if damaged := [name for name in names if not is_intact_in_cache(snapshot / name)]:
            raise ModelLoadError(f"{snapshot / damaged[0]} has the wrong SHA-256, and {error}") from None
        return model_path(snapshot, names)
    with suppress(OSError):  # without a receipt, the next start only checks again
        sizes = {name: (done.folder / name).stat().st_size for name in done.names}
        receipt.parent.mkdir(exist_ok=True)
        receipt.write_text(json.dumps({"commit": done.commit, "listed": done.listed, "sizes": sizes}))
    return model_path(done.folder, done.names)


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
