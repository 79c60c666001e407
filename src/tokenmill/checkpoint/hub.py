"""Downloads from the Hugging Face Hub the files that a model needs, by default into its usual cache."""

import contextlib
import errno
import hashlib
import json
import logging
import re
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from tokenmill.checkpoint.openvino import IR_FILES
from tokenmill.checkpoint.quantized.settings import SIDE_FILES
from tokenmill.checkpoint.shards import INDEX_FILE, choose_gguf, parts_of, weight_files
from tokenmill.errors import ModelLoadError
from tokenmill.resources import format_bytes

logger = logging.getLogger(__name__)

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(:\w[\w.-]*)?", re.ASCII)
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_config.json")
_METADATA_SECONDS = 30
_ANNOUNCED_BYTES = 2**22
_NAMED_TEMPLATE = re.compile(r"additional_chat_templates/[\w-]+\.jinja")
_IR_PART = re.compile(r"(openvino_\w+)\.xml")
_CONFIG = "config.json"
_REQUIRED_FILES = (_CONFIG, "tokenizer.json")
_OPTIONAL_FILES = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
_IR_SIDE_FILES = (
    "openvino_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

# From the names of a repository's files to those wanted, less any safetensors shards. The first says what they are.
Choice = Callable[[list[str]], list[str]]


class Download(NamedTuple):
    folder: Path
    names: list[str]
    commit: str


class _TransferError(ModelLoadError):
    """Says nothing against the model itself, so a copy that is already here will do."""


def fetch(model: str, revision: str | None = None, cache: Path | None = None) -> Path:
    """The folder of `org/repo`, or the GGUF file of `org/repo:QUANT`.

    Once a model is whole and verified, the network is not used for it again.
    """
    repo_id, _, quantization = model.partition(":")
    return _cached(repo_id, model_choice(repo_id, quantization), quantization.lower(), revision, cache)


def fetch_adapter(repo_id: str, cache: Path | None = None) -> Path:
    """The file of a PEFT adapter's weights, with its config beside it."""
    return _cached(repo_id, partial(_adapter_files, repo_id), "+adapter", None, cache)


def _cached(repo_id: str, choose: Choice, label: str, revision: str | None, cache: Path | None) -> Path:
    from huggingface_hub import constants

    cache = cache or Path(constants.HF_HUB_CACHE)
    repo = _cache_entry(cache, repo_id)
    variant = ("-" + label if label else "") + ("@" + quote(revision, "") if revision else "")
    receipt = repo / "tokenmill" / f"verified{variant}.json"
    with contextlib.suppress(OSError, ValueError, TypeError):
        commit, names = json.loads(receipt.read_text())
        if names and _has_all(repo / "snapshots" / commit, names):
            return model_path(repo / "snapshots" / commit, names)

    try:
        snapshot, names, commit = download(repo_id, choose, revision, cache, is_cache=True)
    except _TransferError:
        if path := _left_by_others(repo, choose, revision or "main"):
            return path
        raise
    with contextlib.suppress(OSError):  # without a receipt, the next start only checks again
        receipt.parent.mkdir(exist_ok=True)
        receipt.write_text(json.dumps([commit, names]))
    return model_path(snapshot, names)


def _cache_entry(cache: Path, repo_id: str) -> Path:
    return cache / f"models--{repo_id.replace('/', '--')}"


def _left_by_others(repo: Path, choose: Choice, revision: str) -> Path | None:
    """Another program may have put the whole model in the cache."""
    try:
        branch = repo / "refs" / revision
        snapshot = repo / "snapshots" / (branch.read_text().strip() if branch.exists() else revision)
        names = needed_files(snapshot, [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")], choose)
    except (OSError, ModelLoadError):
        return None
    if not _has_all(snapshot, names):
        return None
    for path in (snapshot / name for name in names):
        if path.is_symlink():  # the cache names each file after its ETag
            _verify(path, path.readlink().name)
    return model_path(snapshot, names)


def _has_all(snapshot: Path, names: list[str]) -> bool:
    return all((snapshot / name).exists() for name in names)


def download(repo_id: str, choose: Choice, revision: str | None, place: Path, *, is_cache: bool) -> Download:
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
        shards = _all_listed(repo_id, _last_files(folder, listed, names), listed)
        for name in shards:
            _download_file(repo_id, name, commit, place, is_cache)
    return Download(folder, names + shards, commit)


def _download_file(repo_id: str, name: str, revision: str | None, place: Path, is_cache: bool) -> tuple[Path, str]:
    """Returns the model's folder and the commit. On a terminal, the Hub's client draws the bar."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

    url = hf_hub_url(repo_id, name, revision=revision)
    remote = get_hf_file_metadata(url, timeout=_METADATA_SECONDS, retry_on_errors=True)
    size, etag, commit = remote.size or 0, remote.etag or "", remote.commit_hash or ""
    if not (_cache_entry(place, repo_id) / "blobs" / etag if is_cache else place / name).exists():
        _require_room(place, name, size)
        if size >= _ANNOUNCED_BYTES:
            logger.info("downloading %s (%s)", name, format_bytes(size))
    if is_cache:
        path = Path(hf_hub_download(repo_id, name, revision=revision, cache_dir=place))
    else:  # the client would copy from the usual cache, and a damaged file there would fail every retry
        path = Path(hf_hub_download(repo_id, name, revision=commit or revision, local_dir=place, cache_dir=place))
    _verify(path, etag)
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


def _verify(path: Path, etag: str) -> None:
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
    raise _TransferError(problem) from None


def write_problem(place: Path, error: OSError) -> str:
    if error.errno in _NO_ROOM:
        return f"there is no room in {place} ({error.strerror}); free some space and retry"
    return f"{place} cannot be written ({error.strerror or error}); check the path and its permissions"


def model_choice(place: str, quantization: str) -> Choice:
    """`place` is what an error calls the repository."""
    return lambda listed: _first_files(place, listed, quantization)


def needed_files(folder: Path, listed: list[str], choose: Choice) -> list[str]:
    """All that the model in `folder` needs, whether or not it is there."""
    names = choose(listed)
    return names + _last_files(folder, listed, names)


def model_path(folder: Path, names: list[str]) -> Path:
    return folder if names[0] == _CONFIG else folder / names[0]


def _first_files(place: str, listed: list[str], quantization: str) -> list[str]:
    def present(*names: str) -> list[str]:
        return [name for name in names if name in listed]

    common = present(*_REQUIRED_FILES, *_OPTIONAL_FILES) + [name for name in listed if _NAMED_TEMPLATE.fullmatch(name)]
    if not quantization and _CONFIG in listed and present(*IR_FILES) and not present("model.safetensors", INDEX_FILE):
        stems = [match[1] for name in listed if (match := _IR_PART.fullmatch(name))]
        return common + present(*_IR_SIDE_FILES) + [stem + suffix for stem in stems for suffix in (".xml", ".bin")]
    missing = [name for name in _REQUIRED_FILES if name not in listed]
    has_safetensors = not missing and any(name.endswith(".safetensors") for name in listed)
    if quantization or (not has_safetensors and any(name.lower().endswith(".gguf") for name in listed)):
        return parts_of(choose_gguf(place, listed, quantization))
    if missing:
        raise ModelLoadError(f"{place} has no {missing[0]}; choose a model in the Hugging Face format or GGUF")
    return common + present(INDEX_FILE, *SIDE_FILES)


def _last_files(folder: Path, listed: list[str], first_files: list[str]) -> list[str]:
    """Safetensors shards can only be named once their index is there."""
    is_safetensors = first_files[0] == _CONFIG and not any(name in first_files for name in IR_FILES)
    return weight_files(folder, listed) if is_safetensors else []


def _adapter_files(repo_id: str, listed: list[str]) -> list[str]:
    if missing := [name for name in ADAPTER_FILES if name not in listed]:
        raise ModelLoadError(f"{repo_id} has no {missing[0]}; choose a PEFT adapter that is in safetensors")
    return list(ADAPTER_FILES)
