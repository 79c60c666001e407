"""Models and adapters in the Hub's usual cache. Once one is whole and verified, it needs the network no more."""

import json
import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.parse import quote

from tokenmill.checkpoint.files import read_json, user_path
from tokenmill.checkpoint.hub.download import TransferError, Vet, cache_entry, download, verify
from tokenmill.checkpoint.hub.selection import Choice, adapter_files, model_files, model_path, needed_files
from tokenmill.errors import ModelLoadError

CacheFolder = str | os.PathLike[str] | None


def fetch(model: str, revision: str | None = None, cache: CacheFolder = None, vet: Vet = None) -> Path:
    """The folder of `org/repo`, or the GGUF file of `org/repo:QUANT`."""
    repo_id, _, quantization = model.partition(":")
    return _cached(repo_id, partial(model_files, repo_id, quantization), quantization.lower(), revision, cache, vet)


def fetch_adapter(repo_id: str, cache: CacheFolder = None) -> Path:
    """The file of a PEFT adapter's weights, with its config beside it."""
    return _cached(repo_id, partial(adapter_files, repo_id), "+adapter", None, cache, None)


def _cached(repo_id: str, choose: Choice, label: str, revision: str | None, cache: CacheFolder, vet: Vet) -> Path:
    from huggingface_hub import constants

    place = user_path(cache or constants.HF_HUB_CACHE)
    repo = cache_entry(place, repo_id)
    variant = ("-" + label if label else "") + ("@" + quote(revision, "") if revision else "")
    # It lists all the repository's files, so that a release that needs more of them finds out.
    receipt = repo / "tokenmill" / f"verified{variant}.json"
    with suppress(ModelLoadError):
        match read_json(receipt):
            case {"commit": str(commit), "listed": list(listed)}:
                if names := _whole_model(repo / "snapshots" / commit, list(map(str, listed)), choose):
                    return model_path(repo / "snapshots" / commit, names)

    try:
        done = download(repo_id, choose, revision, place, is_cache=True, vet=vet)
    except TransferError:
        if path := _left_by_others(repo, choose, revision or "main"):
            return path
        raise
    with suppress(OSError):  # without a receipt, the next start only checks again
        receipt.parent.mkdir(exist_ok=True)
        receipt.write_text(json.dumps({"commit": done.commit, "listed": done.listed}))
    return model_path(done.folder, done.names)


def _left_by_others(repo: Path, choose: Choice, revision: str) -> Path | None:
    """Another program may have put the whole model in the cache."""
    try:
        branch = repo / "refs" / revision
        snapshot = repo / "snapshots" / (branch.read_text().strip() if branch.exists() else revision)
    except OSError:
        return None
    names = _whole_model(snapshot, [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")], choose)
    for path in (snapshot / name for name in names):
        if path.is_symlink():  # the cache names each file after its ETag
            verify(path, path.readlink().name)
    return model_path(snapshot, names) if names else None


def _whole_model(snapshot: Path, listed: list[str], choose: Choice) -> list[str]:
    """The names of its files, or none unless all are there."""
    try:
        names = needed_files(snapshot, listed, choose)
        return names if all((snapshot / name).exists() for name in names) else []
    except (OSError, ModelLoadError):
        return []
