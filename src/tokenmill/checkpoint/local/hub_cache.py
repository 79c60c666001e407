"""Finds the complete models in the Hub's cache, and deletes them."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath

from tokenmill.checkpoint.gguf.pairing import mmproj_of
from tokenmill.checkpoint.hub.cache import find_cached
from tokenmill.checkpoint.hub.names import is_hub_name
from tokenmill.checkpoint.hub.selection import model_path
from tokenmill.checkpoint.local.model import LocalModel
from tokenmill.checkpoint.shards import choose_gguf, gguf_models, has_safetensors
from tokenmill.errors import ModelLoadError

_QUANTIZATION = re.compile(r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d\w*|BF16|F16|F32|MXFP4\w*)(?![a-z0-9])", re.IGNORECASE)


def hub_models(cache: Path) -> Iterator[LocalModel]:
    """Yields each repository's model, or each of its GGUF models under a tag that chooses it."""
    for repository in sorted(cache.glob("models--*")):
        repo_id = repository.name.removeprefix("models--").replace("--", "/", 1)
        with suppress(OSError, ModelLoadError):
            ggufs = gguf_models(_file_names(repository))
            paths = set()
            for tag in (*(_tag_of(name, ggufs) for name in ggufs), ""):
                name = f"{repo_id}:{tag}" if tag else repo_id
                snapshot, names = find_cached(repository, tag)
                if is_hub_name(name) and names and (path := model_path(snapshot, names)) not in paths:
                    paths.add(path)
                    files = tuple(snapshot / file for file in names) + (() if path.is_dir() else mmproj_of(path))
                    yield LocalModel(name, path, "hub", files, repository)


def fills_repository(model: LocalModel, repository: Path) -> bool:
    """Tells whether no revision holds another model, listed or not."""
    names = _file_names(repository)
    if model.path.is_dir():
        return not gguf_models(names)
    return not has_safetensors(names) and gguf_models(names) == [_name_in(repository, model.path)]


def delete_from_hub_cache(model: LocalModel, repository: Path, shared: Collection[Path], *, is_whole: bool) -> None:
    """Deletes the whole repository, or else the model's files but the `shared` ones, through the Hub's client."""
    from huggingface_hub import scan_cache_dir

    cache = scan_cache_dir(repository.parent)
    repos = frozenset(repo for repo in cache.repos if repo.repo_path.name == repository.name)
    if not (revisions := [revision for repo in repos for revision in repo.revisions]):
        raise ModelLoadError(f"{repository} is damaged; delete that folder")
    if is_whole:  # a copy of a repository has the same commits, so the others are kept out of sight
        replace(cache, repos=repos).delete_revisions(*(revision.commit_hash for revision in revisions)).execute()
        return
    names = {_name_in(repository, path) for path in model.files if path not in shared}
    files = [
        file
        for revision in revisions
        for file in revision.files
        if file.file_path.relative_to(revision.snapshot_path).as_posix() in names
    ]
    cache.delete_files(*files).execute()


def _file_names(repository: Path) -> set[str]:
    return {_name_in(repository, path) for path in repository.glob("snapshots/*/**/*")}


def _name_in(repository: Path, path: Path) -> str:
    return "/".join(path.relative_to(repository).parts[2:])


def _tag_of(name: str, models: list[str]) -> str:
    file_name = PurePosixPath(name).name
    tags = _QUANTIZATION.findall(file_name)
    return str(tags[-1]) if tags and choose_gguf("", models, tags[-1]) == name else file_name
