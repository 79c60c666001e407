"""Models from the Hugging Face Hub, kept in its usual cache."""

import contextlib
import hashlib
import json
import logging
import re
from collections.abc import Iterable
from pathlib import Path

from tokenmill.checkpoint.shards import INDEX_FILE, weight_files
from tokenmill.errors import ModelLoadError

logger = logging.getLogger(__name__)

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_LISTING_SECONDS = 30
_REQUIRED_FILES = ("config.json", "tokenizer.json")
_OPTIONAL_FILES = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    INDEX_FILE,
)


def fetch(repo_id: str) -> Path:
    """The folder that holds the model. Once it is whole and verified, the network is not used again."""
    from huggingface_hub import constants, errors

    repo = Path(constants.HF_HUB_CACHE) / f"models--{repo_id.replace('/', '--')}"
    cached = _main_snapshot(repo)
    if cached and _is_verified(cached):
        return cached

    import httpx2  # slow to import, like the rest of the Hub's client

    try:
        return _download(repo_id)
    except errors.GatedRepoError:
        problem = f"{repo_id} is gated; accept its terms on the Hub, then set HF_TOKEN"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = (
            f"{repo_id} is not a folder or a model on the Hub; check the name, or set HF_TOKEN if private"
        )
    except (OSError, httpx2.HTTPError) as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        problem = (
            f"{repo_id} could not be downloaded ({reason}); check the name and the connection, and retry"
        )
    # Another program may have left the whole model in the cache.
    if cached and (names := _whole_model(cached)):
        _verify(cached / name for name in names)
        return cached
    raise ModelLoadError(problem)


def _download(repo_id: str) -> Path:
    from huggingface_hub import hf_hub_download, model_info

    # Unlike the client's other listings, this one does not retry, so being offline shows at once.
    listed = [file.rfilename for file in model_info(repo_id, timeout=_LISTING_SECONDS).siblings or ()]
    for name in _REQUIRED_FILES:
        if name not in listed:
            raise ModelLoadError(f"{repo_id} has no {name}; choose a model in the Hugging Face format")
    logger.info("downloading %s", repo_id)

    # The first file pins the commit. The weights come last: when they are whole, so is the model.
    snapshot = Path(hf_hub_download(repo_id, _REQUIRED_FILES[0])).parent

    def download(names: list[str]) -> list[str]:
        _verify(Path(hf_hub_download(repo_id, name, revision=snapshot.name)) for name in names)
        return names

    names = download([name for name in _REQUIRED_FILES + _OPTIONAL_FILES if name in listed])
    names += download(weight_files(snapshot, listed))
    with contextlib.suppress(OSError):  # without a receipt, the next start only checks again
        _receipt(snapshot).parent.mkdir(exist_ok=True)
        _receipt(snapshot).write_text(json.dumps(names))
    return snapshot


def _verify(paths: Iterable[Path]) -> None:
    """The Hub's client checks only sizes. Its cache names each large file after the right SHA-256."""
    for path in paths:
        if not path.is_symlink() or not re.fullmatch("[0-9a-f]{64}", expected := path.readlink().name):
            continue
        with path.open("rb") as file:
            actual = hashlib.file_digest(file, "sha256").hexdigest()
        if actual != expected:
            path.resolve().unlink()
            path.unlink()
            raise ModelLoadError(f"{path.name} has the wrong SHA-256 and was discarded; retry the download")


def _main_snapshot(repo: Path) -> Path | None:
    try:
        return repo / "snapshots" / (repo / "refs/main").read_text().strip()
    except OSError:
        return None


def _receipt(snapshot: Path) -> Path:
    return snapshot.parents[1] / "tokenmill" / f"{snapshot.name}.json"


def _is_verified(snapshot: Path) -> bool:
    try:
        return all((snapshot / name).exists() for name in json.loads(_receipt(snapshot).read_text()))
    except (OSError, ValueError):
        return False


def _whole_model(snapshot: Path) -> list[str]:
    """The files that make the model, or none if any is absent."""
    try:
        names = [*_REQUIRED_FILES, *weight_files(snapshot)]
    except (OSError, ModelLoadError):
        return []
    return names if all((snapshot / name).exists() for name in names) else []
