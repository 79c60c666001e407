"""Downloads a model's files and checks them, or says in one line why it could not."""

import contextlib
import errno
import hashlib
import logging
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from tokenmill.checkpoint.hub.selection import Choice, shards_beside
from tokenmill.errors import ModelLoadError
from tokenmill.resources import format_bytes

logger = logging.getLogger(__name__)

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(:\w[\w.-]*)?", re.ASCII)
_METADATA_SECONDS = 30
_ANNOUNCED_BYTES = 2**22
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

# Sees a folder that lacks only its safetensors, and may refuse the model before they are downloaded.
Vet = Callable[[Path], None] | None


class Download(NamedTuple):
    folder: Path
    names: list[str]
    commit: str
    listed: list[str]  # with the files that were not needed


class TransferError(ModelLoadError):
    """Says nothing against the model itself, so a copy that is already here will do."""


def is_hub_id(name: object) -> bool:
    return isinstance(name, str) and bool(_HUB_ID.fullmatch(name)) and ".." not in name


def cache_entry(cache: Path, repo_id: str) -> Path:
    return cache / f"models--{repo_id.replace('/', '--')}"


def download(
    repo_id: str, choose: Choice, revision: str | None, place: Path, *, is_cache: bool, vet: Vet = None
) -> Download:
    """`place` is a cache in the Hub's layout, or a folder for the files themselves. Finished files there are kept."""
    from huggingface_hub import HfApi

    with _explained(repo_id, revision, place):
        # Unlike the client's other listings, this one does not retry, so being offline shows at once.
        info = HfApi().model_info(repo_id, revision=revision, timeout=_METADATA_SECONDS)
        listed = [file.rfilename for file in info.siblings or () if _stays_inside(file.rfilename)]
        names = _all_listed(repo_id, choose(listed), listed)
        logger.info("downloading %s", repo_id)
        folder, commit = _download_file(repo_id, names[0], revision, place, is_cache)  # this pins the commit
        for name in names[1:]:
            _download_file(repo_id, name, commit, place, is_cache)
        shards = _all_listed(repo_id, shards_beside(names, folder, listed), listed)
        if shards and vet:
            vet(folder)
        for name in shards:
            _download_file(repo_id, name, commit, place, is_cache)
    return Download(folder, names + shards, commit, listed)


def _download_file(repo_id: str, name: str, revision: str | None, place: Path, is_cache: bool) -> tuple[Path, str]:
    """Returns the model's folder and the commit. On a terminal, the Hub's client draws the bar."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

    url = hf_hub_url(repo_id, name, revision=revision)
    remote = get_hf_file_metadata(url, timeout=_METADATA_SECONDS, retry_on_errors=True)
    size, etag, commit = remote.size or 0, remote.etag or "", remote.commit_hash or ""
    if not (cache_entry(place, repo_id) / "blobs" / etag if is_cache else place / name).exists():
        _require_room(place, name, size)
        if size >= _ANNOUNCED_BYTES:
            logger.info("downloading %s (%s)", name, format_bytes(size))
    if is_cache:
        path = Path(hf_hub_download(repo_id, name, revision=revision, cache_dir=place))
    else:  # the client would copy from the usual cache, and a damaged file there would fail every retry
        path = Path(hf_hub_download(repo_id, name, revision=commit or revision, local_dir=place, cache_dir=place))
    verify(path, etag)
    folder = path.parents[name.count("/")]
    return folder, folder.name if is_cache else commit


def _stays_inside(name: str) -> bool:
    return name.isprintable() and "\\" not in name and all(part[:1] not in ("", ".") for part in name.split("/"))


def _all_listed(repo_id: str, names: list[str], listed: list[str]) -> list[str]:
    if missing := [name for name in names if name not in listed]:
        raise ModelLoadError(f"{repo_id} lacks its file {missing[0]}; choose another revision or model")
    return names


def _require_room(place: Path, name: str, size: int) -> None:
    place.mkdir(parents=True, exist_ok=True)
    disk = shutil.disk_usage(place)
    if disk.total and disk.free < size:  # some network file systems report no size at all
        raise OSError(errno.ENOSPC, f"{name} needs {format_bytes(size)}, and {format_bytes(disk.free)} are free")


def verify(path: Path, etag: str) -> None:
    """The Hub's client checks only sizes. The ETag of a large file is its SHA-256."""
    if not re.fullmatch("[0-9a-f]{64}", etag):
        return
    with path.open("rb") as file:
        actual = hashlib.file_digest(file, "sha256").hexdigest()
    if actual != etag:
        path.resolve().unlink()
        path.unlink(missing_ok=True)
        raise ModelLoadError(f"{path.name} has the wrong SHA-256 and was discarded; retry the download")


@contextlib.contextmanager
def _explained(repo_id: str, revision: str | None, place: Path) -> Iterator[None]:
    import httpx2  # slow to import, like the rest of the Hub's client
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        problem = f"{repo_id} is gated; accept its terms on the Hub, then set HF_TOKEN"
    except errors.RevisionNotFoundError:
        problem = f"{repo_id} has no revision {revision}; name a branch, a tag or a commit"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = f"{repo_id} is not a folder or a model on the Hub; check the name, or set HF_TOKEN if private"
    except (OSError, ValueError, httpx2.HTTPError, httpx2.InvalidURL) as error:
        if isinstance(error, OSError) and (error.filename or error.errno in _NO_ROOM):
            problem = write_problem(place, error)
        else:
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            problem = f"{repo_id} could not be downloaded ({reason}); check the name and the connection, and retry"
    else:
        return
    raise TransferError(problem) from None


def write_problem(place: Path, error: OSError) -> str:
    if error.errno in _NO_ROOM:
        return f"there is no room in {place} ({error.strerror}); free some space and retry"
    return f"{place} cannot be written ({error.strerror or error}); check the path and its permissions"
