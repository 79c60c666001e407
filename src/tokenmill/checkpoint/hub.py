"""Models from the Hugging Face Hub, kept in its usual cache."""

import contextlib
import hashlib
import json
import logging
import re
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

from tokenmill.checkpoint.quantized.settings import SIDE_FILES
from tokenmill.checkpoint.shards import INDEX_FILE, choose_gguf, parts_of, weight_files
from tokenmill.errors import ModelLoadError

logger = logging.getLogger(__name__)

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(:\w[\w.-]*)?", re.ASCII)
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_config.json")
_ADAPTER = "+adapter"  # in place of a quantization, which cannot be spelled so
_LISTING_SECONDS = 30
_NAMED_TEMPLATE = re.compile(r"additional_chat_templates/[\w-]+\.jinja")
_REQUIRED_FILES = ("config.json", "tokenizer.json")
_OPTIONAL_FILES = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    INDEX_FILE,
    *SIDE_FILES,
)


def fetch(model: str, revision: str | None = None, cache: Path | None = None) -> Path:
    """The folder of `org/repo`, or the GGUF file of `org/repo:QUANT`.

    Once a model is whole and verified, the network is not used for it again.
    """
    from huggingface_hub import constants, errors

    repo_id, _, quantization = model.partition(":")
    cache = cache or Path(constants.HF_HUB_CACHE)
    repo = cache / f"models--{repo_id.replace('/', '--')}"
    variant = ("-" + quantization.lower() if quantization else "") + ("@" + quote(revision, "") if revision else "")
    receipt = repo / "tokenmill" / f"verified{variant}.json"
    with contextlib.suppress(OSError, ValueError, TypeError):
        commit, names = json.loads(receipt.read_text())
        if names and _has_all(repo / "snapshots" / commit, names):
            return _model_path(repo / "snapshots" / commit, names)

    import httpx2  # slow to import, like the rest of the Hub's client

    try:
        snapshot, names = _download(repo_id, quantization, revision, cache)
    except errors.GatedRepoError:
        problem = f"{repo_id} is gated; accept its terms on the Hub, then set HF_TOKEN"
    except errors.RevisionNotFoundError:
        problem = f"{repo_id} has no revision {revision}; name a branch, a tag or a commit"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = f"{repo_id} is not a folder or a model on the Hub; check the name, or set HF_TOKEN if private"
    except (OSError, httpx2.HTTPError) as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        problem = f"{repo_id} could not be downloaded ({reason}); check the name and the connection, and retry"
    else:
        with contextlib.suppress(OSError):  # without a receipt, the next start only checks again
            receipt.parent.mkdir(exist_ok=True)
            receipt.write_text(json.dumps([snapshot.name, names]))
        return _model_path(snapshot, names)
    if path := _left_by_others(repo, quantization, revision or "main"):
        return path
    raise ModelLoadError(problem)


def fetch_adapter(repo_id: str, cache: Path | None = None) -> Path:
    """The file of a PEFT adapter's weights, with its config beside it."""
    return fetch(f"{repo_id}:{_ADAPTER}", None, cache)


def _download(repo_id: str, quantization: str, revision: str | None, cache: Path) -> tuple[Path, list[str]]:
    from huggingface_hub import hf_hub_download, model_info

    # Unlike the client's other listings, this one does not retry, so being offline shows at once.
    info = model_info(repo_id, revision=revision, timeout=_LISTING_SECONDS)
    listed = [file.rfilename for file in info.siblings or ()]
    names = _first_files(repo_id, listed, quantization)
    logger.info("downloading %s", repo_id)
    # The first file pins the commit.
    snapshot = Path(hf_hub_download(repo_id, names[0], revision=revision, cache_dir=cache)).parents[names[0].count("/")]

    def download(files: list[str]) -> list[str]:
        _verify(Path(hf_hub_download(repo_id, name, revision=snapshot.name, cache_dir=cache)) for name in files)
        return files

    # The weights come last: when they are whole, so is the model.
    return snapshot, download(names) + download(_last_files(snapshot, listed, names))


def _first_files(repo_id: str, listed: list[str], quantization: str) -> list[str]:
    if quantization == _ADAPTER:
        if missing := [name for name in ADAPTER_FILES if name not in listed]:
            raise ModelLoadError(f"{repo_id} has no {missing[0]}; choose a PEFT adapter that is in safetensors")
        return list(ADAPTER_FILES)
    missing = [name for name in _REQUIRED_FILES if name not in listed]
    has_safetensors = any(name.endswith(".safetensors") for name in listed)
    if quantization or (not has_safetensors and any(name.lower().endswith(".gguf") for name in listed)):
        return parts_of(choose_gguf(repo_id, listed, quantization))
    if missing:
        raise ModelLoadError(f"{repo_id} has no {missing[0]}; choose a model in the Hugging Face format or GGUF")
    templates = [name for name in listed if _NAMED_TEMPLATE.fullmatch(name)]
    return [name for name in _REQUIRED_FILES + _OPTIONAL_FILES if name in listed] + templates


def _last_files(snapshot: Path, listed: list[str], first_files: list[str]) -> list[str]:
    """Safetensors shards can only be named once their index is there."""
    return weight_files(snapshot, listed) if first_files[0] == _REQUIRED_FILES[0] else []


def _has_all(snapshot: Path, names: list[str]) -> bool:
    return all((snapshot / name).exists() for name in names)


def _model_path(snapshot: Path, names: list[str]) -> Path:
    return snapshot if names[0] == _REQUIRED_FILES[0] else snapshot / names[0]


def _left_by_others(repo: Path, quantization: str, revision: str) -> Path | None:
    """Another program may have put the whole model in the cache."""
    try:
        branch = repo / "refs" / revision
        snapshot = repo / "snapshots" / (branch.read_text().strip() if branch.exists() else revision)
        listed = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")]
        names = _first_files(repo.name, listed, quantization)
        names += _last_files(snapshot, listed, names)
    except (OSError, ModelLoadError):
        return None
    if not _has_all(snapshot, names):
        return None
    _verify(snapshot / name for name in names)
    return _model_path(snapshot, names)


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
