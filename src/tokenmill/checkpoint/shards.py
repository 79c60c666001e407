"""Finds which of a model's files hold its weights."""

import re
from collections.abc import Collection
from itertools import takewhile
from operator import eq
from pathlib import Path, PurePath, PurePosixPath
from typing import TypeVar

from tokenmill.checkpoint.config import Config
from tokenmill.errors import ModelLoadError

INDEX_FILE = "model.safetensors.index.json"
_PART = re.compile(r"-(\d{5})-of-(\d{5})(\.\w+)$")
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
_SINGLE_FILE = "model.safetensors"
# These lie beside a model's weights: macOS's notes on files, an adapter, and a trainer's state.
_NOT_WEIGHTS = (".", "adapter_model", "optimizer")

_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
# Vision encoders, draft heads and importance matrices are published beside models.
_SIDE_WORD = r"mtp-|eagle3-|dflash-|dspark-|imatrix"
_SIDE_FILE = re.compile(rf"mmproj|^(?:{_SIDE_WORD})|^\.", re.IGNORECASE)
_VARIANT_PREFIX = re.compile(r"(?<![a-z0-9])(?:ud|i1)[-._]$", re.IGNORECASE)  # as in UD-Q4_K_M

AnyPath = TypeVar("AnyPath", bound=PurePath)


def has_safetensors(names: Collection[str]) -> bool:
    return INDEX_FILE in names or bool(_loose_files(names))


def require_safetensors(source: str, names: Collection[str]) -> None:
    """Raises an error that says what `source` holds instead, unless it has a model's safetensors."""
    if has_safetensors(names):
        return
    if any(name.endswith(PICKLE_SUFFIXES) and name != "training_args.bin" for name in names):
        raise ModelLoadError(
            f"{source} has only pickled weights, which can run code when read; convert them to safetensors"
        )
    raise ModelLoadError(f"{source} has no {_SINGLE_FILE} or {INDEX_FILE}; choose a copy that has the model's weights")


def weight_files(folder: Path, names: Collection[str] | None = None) -> list[str]:
    """Chooses among `names`, by default the folder's own. Only the index needs to be in the folder."""
    if names is None:
        names = [path.name for path in folder.iterdir()]
    require_safetensors(str(folder), names)
    if _SINGLE_FILE in names:
        return [_SINGLE_FILE]
    loose = _loose_files(names)
    if INDEX_FILE in names:
        shards = sorted(set(read_index(folder).values()))
        # Whoever saves a model again in other shards may leave its old index behind.
        is_stale = not any(shard in names or "/" in shard for shard in shards) and any(map(_has_standard_name, loose))
        if not is_stale:
            return shards
    standard = [name for name in loose if _has_standard_name(name)]
    return sorted({part for name in standard or loose for part in parts_of(name)})


def read_index(folder: Path) -> dict[str, str]:
    """Returns the name of each tensor's shard."""
    index = Config.read(folder / INDEX_FILE).section("weight_map")
    if not index.values:
        index.fail("it names no tensor; mend or remove the file")
    for shard in index.values.values():
        if not isinstance(shard, str) or not shard.isprintable() or shard.startswith("/") or ".." in shard.split("/"):
            index.fail(f"{shard!r} is not the name of a file in the same folder or below it")
    return {tensor: PurePosixPath(shard).as_posix() for tensor, shard in index.values.items()}


def parts_of(name: str) -> list[str]:
    """Returns all the files of a numbered set, from the name of any one."""
    match = _PART.search(name)
    if not match or not 0 < int(match[1]) <= int(match[2]):
        return [name]
    return [f"{name[: match.start()]}-{i + 1:05}-of-{match[2]}{match[3]}" for i in range(int(match[2]))]


def gguf_models(names: Collection[str]) -> list[str]:
    """Returns the first file of each model, in the order of their names."""
    files = sorted({parts_of(name)[0] for name in names if name.lower().endswith(".gguf")})
    files = [name for name in files if not _SIDE_FILE.search(PurePosixPath(name).name)]
    # Some publishers put such a word in the middle of every model's name.
    return [name for name in files if not re.search(_SIDE_WORD, PurePosixPath(name).name)] or files


def choose_gguf(source: str, names: Collection[str], tag: str = "") -> str:
    """Returns the first file of the model that `tag` names: by default Q4_K_M, Q8_0 or the first, as in llama.cpp."""
    for name in sorted(names, key=lambda name: name != tag):
        if name.lower().endswith(".gguf") and tag.lower() in (name.lower(), PurePosixPath(name).name.lower()):
            return parts_of(name)[0]
    models = gguf_models(names)
    if not models:
        fix = f"leave out :{tag}, or choose" if tag else "choose"
        raise ModelLoadError(f"{source} has no GGUF model; {fix} a GGUF repository")
    for wanted in (tag,) if tag else _DEFAULT_TAGS:
        if chosen := _best_match(models, wanted):
            return chosen
    if tag:
        raise ModelLoadError(f"{source} has no GGUF file named {tag}; name one of {', '.join(models)}")
    return models[0]


def root_folder(model: AnyPath) -> AnyPath:
    """Returns a GGUF model's top folder. A large model's parts may lie in a subfolder named after their type."""
    is_in_subfolder = bool(model.parent.name) and f"{model.parent.name}-0000" in model.name
    return model.parent.parent if is_in_subfolder else model.parent


def choose_mtp_file(model: str, names: Collection[str]) -> str | None:
    """Returns the side file with an MTP head whose name is most like the model's file, and of those the best type."""
    model = PurePosixPath(model).name.lower()
    stems = {name: PurePosixPath(name).name.lower() for name in sorted(names)}
    heads = {name: stem[4:] for name, stem in stems.items() if stem.startswith("mtp-") and stem.endswith(".gguf")}

    def rank(name: str) -> tuple[int, list[bool]]:
        shared_words = takewhile(bool, map(eq, re.split(r"[-.]", heads[name]), re.split(r"[-.]", model)))
        return sum(shared_words), [tag.lower() in heads[name] for tag in (*_DEFAULT_TAGS, "Q")]

    return max(heads, key=rank, default=None)


def _best_match(models: list[str], tag: str) -> str | None:
    # Q4_K must not match Q4_K_M, nor F16 BF16.
    word = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?!\w)", re.IGNORECASE)

    def rank(name: str) -> tuple[bool, ...]:
        stem = _PART.sub(r"\3", name).lower().removesuffix(".gguf")
        is_exact = stem.endswith(tag.lower()) and not _VARIANT_PREFIX.search(stem[: -len(tag)])
        return not is_exact, bool(re.search(_SIDE_WORD, stem)), len(parts_of(name)) > 1

    return min(filter(word.search, models), key=rank, default=None)


def _loose_files(names: Collection[str]) -> list[str]:
    return [
        name
        for name in names
        if name.endswith(".safetensors") and "/" not in name and not name.startswith(_NOT_WEIGHTS)
    ]


def _has_standard_name(name: str) -> bool:
    """Tells whether transformers gives a shard this name. Mistral's consolidated.safetensors is a second copy."""
    return _PART.sub(r"\3", name) == _SINGLE_FILE
