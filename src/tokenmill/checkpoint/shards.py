"""Which files of a model hold its weights."""

from collections.abc import Collection
from pathlib import Path

from tokenmill.checkpoint.config import Config
from tokenmill.errors import ModelLoadError

INDEX_FILE = "model.safetensors.index.json"
_SINGLE_FILE = "model.safetensors"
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
        return sorted(found)
    if any(name.endswith(_PICKLE_SUFFIXES) for name in names):
        raise ModelLoadError(
            f"{folder} has only pickled weights, which can run code when read; convert them to safetensors"
        )
    raise ModelLoadError(f"{folder} has no {_SINGLE_FILE} or {INDEX_FILE}; download the model's weights")
