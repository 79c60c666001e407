"""Downloads a model's files from the Hub, and checks them."""

import errno
import logging
import shutil
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tokenmill.checkpoint.hub.checksums import is_intact, is_intact_in_cache
from tokenmill.checkpoint.hub.failures import TransferError, explained, retried
from tokenmill.checkpoint.hub.selection import FileSelector, optional_files, shards_beside
from tokenmill.errors import ModelLoadError
from tokenmill.resources import format_bytes

logger = logging.getLogger(__name__)

_METADATA_SECONDS = 30
_ANNOUNCED_BYTES = 2**22
_PREVIEW_BYTES = 2**16
_PREVIEWED_ABOVE_BYTES = 2**24

# It may refuse a model before its weights are downloaded, from the rest of its folder or the start of its GGUF file.
Precheck = Callable[[Path], None] | None

# A server sets these for the work that a request causes. The second gets a file's ETag, its size and its bytes so far.
MAY_DOWNLOAD = ContextVar("may_download", default=True)
ON_PROGRESS: ContextVar[Callable[[str, int, int], None] | None] = ContextVar("on_progress", default=None)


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
    destination: Path,
    *,
    is_cache: bool,
    precheck: Precheck = None,
    waits_for_hub: bool = True,
    with_mmproj: bool = True,
) -> Download:
    """Downloads a model into a cache in the Hub's layout, or into a plain folder. Finished files there are kept."""
    if not MAY_DOWNLOAD.get():
        raise TransferError(f"{repo_id} is not on this machine, and a request starts no download; pull it first")
    from huggingface_hub import HfApi

    with explained(repo_id, revision, destination):
        # Unlike the client's other listings, this one does not retry, so being offline shows at once.
        ask = partial(HfApi().model_info, repo_id, revision=revision, timeout=_METADATA_SECONDS)
        info = retried(ask) if waits_for_hub else ask()
        listed = [file.rfilename for file in info.siblings or () if _stays_inside(file.rfilename)]
    names = _all_listed(repo_id, choose(listed), listed)
    logger.info("downloading %s", repo_id)
    download_file = partial(_download_file, repo_id, destination, is_cache)
    folder, commit = download_file(names[0], revision, precheck)  # this pins the commit
    for name in names[1:]:
        download_file(name, commit)
    shards = _all_listed(repo_id, shards_beside(names, folder, listed), listed)
    if shards and precheck:
        precheck(folder)
    for name in shards:
        download_file(name, commit)
    for name in optional_files(names, folder, listed, with_mmproj=with_mmproj):
        try:
            download_file(name, commit)
            shards.append(name)
        except ModelLoadError as error:
            logger.warning("%s is left out: %s", name, error)
    return Download(folder, names + shards, commit, listed)


def _download_file(
    repo_id: str, destination: Path, is_cache: bool, name: str, revision: str | None, precheck: Precheck = None
) -> tuple[Path, str]:
    """Downloads and verifies one file, and returns the model's folder and the commit."""
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url

    with explained(repo_id, revision, destination):
        url = hf_hub_url(repo_id, name, revision=revision)
        remote = get_hf_file_metadata(url, timeout=_METADATA_SECONDS, retry_on_errors=True)
        size, etag, commit = remote.size or 0, remote.etag or "", remote.commit_hash or ""
        was_there = (cache_entry(destination, repo_id) / "blobs" / etag if is_cache else destination / name).exists()
        if not was_there:
            if precheck and name.lower().endswith(".gguf") and size > _PREVIEWED_ABOVE_BYTES:
                _precheck_gguf(precheck, name, url)
            _require_room(destination, name, size)
            if size >= _ANNOUNCED_BYTES:
                logger.info("downloading %s (%s)", name, format_bytes(size))

    get = partial(hf_hub_download, repo_id, name, cache_dir=destination, revision=revision)
    if report := ON_PROGRESS.get():
        get = partial(get, tqdm_class=_progress_bar(partial(report, etag, size)))
    if not is_cache:  # with the usual cache_dir, a damaged file there would be copied at every retry
        get = partial(get, local_dir=destination, revision=commit or revision)
    verify = is_intact_in_cache if is_cache else is_intact
    uses_xet = remote.xet_file_data is not None and not constants.HF_HUB_DISABLE_XET
    with explained(repo_id, revision, destination, uses_xet=uses_xet):
        path = Path(str(retried(get)))
        is_verified = verify(path, etag)
        if was_there and not is_verified:
            logger.info("%s is damaged, and is downloaded again", path)
            retried(partial(get, force_download=True))
            is_verified = verify(path, etag)
        if not is_verified:
            path.resolve().unlink()
            path.unlink(missing_ok=True)
            raise ModelLoadError(f"{path.name} has the wrong SHA-256 and was discarded; retry the download")
    if report:
        report(etag, size, size)
    folder = path.parents[name.count("/")]
    return folder, folder.name if is_cache else commit


def _progress_bar(report: Callable[[int], None]) -> Any:
    """Returns a class of bar for the Hub's client, which draws nothing and reports the bytes so far."""
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **keywords | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            report(int(self.n))

    return Bar


def _precheck_gguf(precheck: Callable[[Path], None], name: str, url: str) -> None:
    """Shows `precheck` the start of a GGUF file, which names its architecture."""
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
        precheck(path)


def _all_listed(repo_id: str, names: list[str], listed: list[str]) -> list[str]:
    if missing := set(names).difference(listed):
        raise ModelLoadError(f"{repo_id} lacks its file {min(missing)}; choose another revision or model")
    return names


def _stays_inside(name: str) -> bool:
    return name.isprintable() and "\\" not in name and all(part[:1] not in ("", ".") for part in name.split("/"))


def _require_room(destination: Path, name: str, size: int) -> None:
    destination.mkdir(parents=True, exist_ok=True)
    disk = shutil.disk_usage(destination)
    if disk.total and disk.free < size:  # some network file systems report no size at all
        raise OSError(errno.ENOSPC, f"{name} needs {format_bytes(size)}, and {format_bytes(disk.free)} are free")
