"""Downloads a model's files from the Hub, and checks them."""

import errno
import logging
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tokenmill.checkpoint.hub.checksums import is_intact, is_intact_in_cache
from tokenmill.checkpoint.hub.failures import explained, retried
from tokenmill.checkpoint.hub.selection import FileSelector, shards_beside
from tokenmill.errors import ModelLoadError
from tokenmill.resources import format_bytes

logger = logging.getLogger(__name__)

_METADATA_SECONDS = 30
_ANNOUNCED_BYTES = 2**22
_PREVIEW_BYTES = 2**16
_PREVIEWED_ABOVE_BYTES = 2**24

# May refuse a model before its weights come. It gets a folder that lacks only its safetensors, or a GGUF file's start.
Vet = Callable[[Path], None] | None


class Download(NamedTuple):
    folder: Path
    names: list[str]
    commit: str
    listed: list[str]  # with the files that were not needed


def cache_entry(cache: Path, repo_id: str) -> Path:
    return cache / f"models--{repo_id.replace('/', '--')}"


def download(
    repo_id: str,
    choose: FileSelector,
    revision: str | None,
    place: Path,
    *,
    is_cache: bool,
    vet: Vet = None,
    waits_for_hub: bool = True,
) -> Download:
    """`place` is a cache in the Hub's layout, or a folder for the files themselves. Finished files there are kept."""
    from huggingface_hub import HfApi

    with explained(repo_id, revision, place):
        # Unlike the client's other listings, this one does not retry, so being offline shows at once.
        ask = partial(HfApi().model_info, repo_id, revision=revision, timeout=_METADATA_SECONDS)
        info = retried(ask) if waits_for_hub else ask()
        listed = [file.rfilename for file in info.siblings or () if _stays_inside(file.rfilename)]
    names = _all_listed(repo_id, choose(listed), listed)
    logger.info("downloading %s", repo_id)
    download_file = partial(_download_file, repo_id, place, is_cache)
    folder, commit = download_file(names[0], revision, vet)  # this pins the commit
    for name in names[1:]:
        download_file(name, commit)
    shards = _all_listed(repo_id, shards_beside(names, folder, listed), listed)
    if shards and vet:
        vet(folder)
    for name in shards:
        download_file(name, commit)
    return Download(folder, names + shards, commit, listed)


def _download_file(
    repo_id: str, place: Path, is_cache: bool, name: str, revision: str | None, vet: Vet = None
) -> tuple[Path, str]:
    """Returns the model's folder and the commit. On a terminal, the Hub's client draws the bar."""
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url

    with explained(repo_id, revision, place):
        url = hf_hub_url(repo_id, name, revision=revision)
        remote = get_hf_file_metadata(url, timeout=_METADATA_SECONDS, retry_on_errors=True)
        size, etag, commit = remote.size or 0, remote.etag or "", remote.commit_hash or ""
        was_there = (cache_entry(place, repo_id) / "blobs" / etag if is_cache else place / name).exists()
        if not was_there:
            if vet and name.lower().endswith(".gguf") and size > _PREVIEWED_ABOVE_BYTES:
                _vet_start(vet, name, url)
            _require_room(place, name, size)
            if size >= _ANNOUNCED_BYTES:
                logger.info("downloading %s (%s)", name, format_bytes(size))

    get = partial(hf_hub_download, repo_id, name, cache_dir=place, revision=revision)
    if not is_cache:  # with the usual cache_dir, a damaged file there would be copied at every retry
        get = partial(get, local_dir=place, revision=commit or revision)
    is_sound = is_intact_in_cache if is_cache else is_intact
    uses_xet = remote.xet_file_data is not None and not constants.HF_HUB_DISABLE_XET
    with explained(repo_id, revision, place, uses_xet=uses_xet):
        path = Path(str(retried(get)))
        is_whole = is_sound(path, etag)
        if was_there and not is_whole:
            logger.info("%s is damaged, and is downloaded again", path)
            retried(partial(get, force_download=True))
            is_whole = is_sound(path, etag)
        if not is_whole:
            path.resolve().unlink()
            path.unlink(missing_ok=True)
            raise ModelLoadError(f"{path.name} has the wrong SHA-256 and was discarded; retry the download")
    folder = path.parents[name.count("/")]
    return folder, folder.name if is_cache else commit


def _vet_start(vet: Callable[[Path], None], name: str, url: str) -> None:
    """Shows `vet` the start of a GGUF file, which names its architecture."""
    import tempfile

    from huggingface_hub import get_session
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    headers = build_hf_headers() | {"Range": f"bytes=0-{_PREVIEW_BYTES - 1}"}
    with get_session().stream("GET", url, headers=headers, timeout=_METADATA_SECONDS, follow_redirects=True) as reply:
        if not reply.is_success:  # the download itself retries, or names the cause
            return
        start = next(reply.iter_bytes(_PREVIEW_BYTES))
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, Path(name).name)
        path.write_bytes(start)
        vet(path)


def _all_listed(repo_id: str, names: list[str], listed: list[str]) -> list[str]:
    if missing := set(names).difference(listed):
        raise ModelLoadError(f"{repo_id} lacks its file {min(missing)}; choose another revision or model")
    return names


def _stays_inside(name: str) -> bool:
    return name.isprintable() and "\\" not in name and all(part[:1] not in ("", ".") for part in name.split("/"))


def _require_room(place: Path, name: str, size: int) -> None:
    place.mkdir(parents=True, exist_ok=True)
    disk = shutil.disk_usage(place)
    if disk.total and disk.free < size:  # some network file systems report no size at all
        raise OSError(errno.ENOSPC, f"{name} needs {format_bytes(size)}, and {format_bytes(disk.free)} are free")
