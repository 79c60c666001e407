"""Which files of a model hold its weights."""

import re
from collections.abc import Collection
from pathlib import Path

from tokenmill.checkpoint.config import Config
from tokenmill.errors import ModelLoadError

INDEX_FILE = "model.safetensors.index.json"
_SINGLE_FILE = "model.safetensors"
_PART = re.compile(r"-(\d{5})-of-(\d{5})(\.\w+)$")
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")


def weight_files(folder: Path, names: Collection[str] | None = None) -> list[str]:
    """Choose among `names`, by default the folder's own. Only the index needs to be in the folder."""
    if names is None:
        names = [path.name for path in folder.iterdir()]
    if _SINGLE_FILE in names:
        return [_SINGLE_FILE]
    if INDEX_FILE in names:
        index = Config.read(folder / INDEX_FILE).section("weight_map")
        for shard in index.values.values():
            if not isinstance(shard, str) or Path(shard).name != shard or "\0" in shard:
                index.fail(f"{shard!r} is not the name of a file in the same folder")
        return sorted(set(index.values.values()))
    if found := [name for name in names if name.endswith(".safetensors") and "/" not in name]:
        return sorted({part for name in found for part in parts_of(name)})
    if any(name.endswith(_PICKLE_SUFFIXES) for name in names):
        raise ModelLoadError(
            f"{folder} has only pickled weights, which can run code when read; convert them to safetensors"
        )
    raise ModelLoadError(f"{folder} has no {_SINGLE_FILE} or {INDEX_FILE}; download the model's weights")


def parts_of(name: str) -> list[str]:
    """All the files of a numbered set, from the name of any one."""
    match = _PART.search(name)
    if not match or not 0 < int(match[1]) <= int(match[2]):
        return [name]
    return [f"{name[: match.start()]}-{i + 1:05}-of-{match[2]}{match[3]}" for i in range(int(match[2]))]


def choose_gguf(place: str, names: Collection[str], quantization: str = "") -> str:
    """The first file of the one model with that quantization in its name, or with that whole name."""
    ggufs = [name for name in names if name.lower().endswith(".gguf") and "mmproj" not in name.lower()]
    models = sorted({parts_of(name)[0] for name in ggufs})
    # Q4_K must not match Q4_K_M, nor F16 BF16.
    word = re.compile(rf"(?<![a-z0-9]){re.escape(quantization)}(?!\w)", re.IGNORECASE)
    matches = [name for name in models if not quantization or word.search(name)]
    if len(matches) > 1 and quantization in matches:
        return quantization
    if len(matches) == 1:
        return matches[0]
    if not models:
        raise ModelLoadError(f"{place} has no GGUF file; leave out :{quantization}, or choose a GGUF repository")
    problem = "has several GGUF models" if matches else f"has no GGUF file named {quantization}"
    raise ModelLoadError(f"{place} {problem}; name one of {', '.join(matches or models)}")
