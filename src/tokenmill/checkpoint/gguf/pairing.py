"""Finds which mmproj files go with a GGUF model, from their names and the keys at their starts."""

import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

from tokenmill.checkpoint.gguf.projectors import PROJECTORS, misfit, projector_type
from tokenmill.checkpoint.gguf.reader import read_leading_metadata
from tokenmill.checkpoint.shards import gguf_models, root_folder
from tokenmill.errors import ModelLoadError

# Models are trained in BF16, so F32 holds no more than that. `weight_format` can still narrow the wider ones.
_TYPES_BEST_FIRST = ("bf16", "f16", "fp16", "q8_0", "f32", "fp32")
_TYPE = re.compile(r"(?<![a-z0-9])(?:[it]?q\d\w*|b?fp?(?:16|32)|(?:mx|nv)fp4\w*)(?![a-z0-9])")
_NOT_A_NAME = re.compile(r"mmproj|(?<![a-z0-9])(?:gguf|ggml|model|ud|i1)(?![a-z0-9])|-\d{5}-of-\d{5}")
_SIZE = re.compile(r"(?<![a-z0-9])e?\d+(?:\.\d+)?[bm](?![a-z0-9])")


def is_mmproj(name: str) -> bool:
    name = PurePosixPath(name).name.lower()
    return "mmproj" in name and name.endswith(".gguf") and not name.startswith(".")


def mmproj_names(model: str, names: Collection[str]) -> dict[str, bool]:
    """Returns the files that may be a model's by their names, best first, each with whether the names settle that."""
    folders = {folder.as_posix() for folder in _folders_for(PurePosixPath(model))}
    files, stems = _survey(frozenset(name for name in names if (name.rpartition("/")[0] or ".") in folders))
    model_stem = _stem(model)
    others = stems - {model_stem}
    ranks = {}
    for name in files:
        stem = _stem(name)
        if _sizes_differ(PurePosixPath(model).name, PurePosixPath(name).name) or (stem and stem in others):
            continue
        if _are_alike(stem, model_stem):
            ranks[name] = (0 if stem == model_stem else 1, True)
        elif not any(_are_alike(stem, other) for other in others):
            ranks[name] = (3 if stem else 2, not others)
    return {name: ranks[name][1] for name in sorted(ranks, key=lambda name: (ranks[name], _type_rank(name)))}


def mmprojs_beside(model: Path) -> list[Path]:
    """Returns the files to try for a model, best first. One that does not fit is among them only if its name does."""
    folders = [Path(folder) for folder in _folders_for(model.absolute())]
    root = min(folders, key=lambda folder: len(folder.parts))
    names = []
    for folder in folders:
        prefix = "" if folder == root else f"{folder.name}/"
        with suppress(OSError):
            names += [prefix + name for name in os.listdir(folder)]  # noqa: PTH208
    candidates = mmproj_names(model.absolute().relative_to(root).as_posix(), names)
    return [root / name for name, is_sure in candidates.items() if is_sure or _keys_agree(model, root / name)]


def mmproj_of(model: Path) -> tuple[Path, ...]:
    """Returns the one file that counts as a part of the model, if there is any."""

    def fits(path: Path) -> bool:
        if projector_type(keys := _keys_of(path)) in PROJECTORS:
            return not misfit(_keys_of(model), keys)
        return not (stem := _stem(path.name)) or _are_alike(stem, _stem(model.name))  # only its name can tell

    return tuple(filter(fits, mmprojs_beside(model)))[:1]


def may_have_mmproj(model: Path) -> bool:
    """Tells whether any supported vision encoder goes with the model's architecture."""
    architecture = _keys_of(model).get("general.architecture")
    return not architecture or any(architecture in projector.wrappers for projector in PROJECTORS.values())


@lru_cache(maxsize=4)  # a listing asks again for each model of a folder
def _survey(names: frozenset[str]) -> tuple[list[str], set[str]]:
    """Returns the mmproj files among these, and the stems of the models."""
    return sorted(filter(is_mmproj, names)), set(map(_stem, gguf_models(names)))


def _folders_for(model: PurePath) -> set[PurePath]:
    root = root_folder(model)
    return {model.parent, root, root / "mmproj"}


def _keys_agree(model: Path, path: Path) -> bool:
    """Tells whether a file fits the model, and is not named for another one of the same shape."""
    keys = _keys_of(model), _keys_of(path)
    ours, theirs = (str(values.get("general.name", "")) for values in keys)
    is_anothers = _stem(ours) and _stem(theirs) and not _are_alike(_stem(ours), _stem(theirs))
    return projector_type(keys[1]) in PROJECTORS and not misfit(*keys) and not is_anothers


def _keys_of(path: Path) -> Mapping[str, Any]:
    with suppress(ModelLoadError):
        return read_leading_metadata(path, str(path), skips_vocabulary=True)
    return {}


def _stem(name: str) -> str:
    """Returns the letters and digits that name a model, without its type and whatever follows that."""
    parts = _TYPE.split(_NOT_A_NAME.sub("", PurePosixPath(name).name.lower()))
    return next(filter(None, (re.sub(r"[\W_]", "", part) for part in parts)), "")


def _are_alike(first: str, second: str) -> bool:
    return bool(first and second) and (first.startswith(second) or second.startswith(first))


def _sizes_differ(first: str, second: str) -> bool:
    """Tells whether both names give a number of parameters, such as 4B, and not the same one."""
    ours, theirs = (set(_SIZE.findall(name.lower())) for name in (first, second))
    return bool(ours and theirs) and ours.isdisjoint(theirs)


def _type_rank(name: str) -> int:
    types = _TYPE.findall(PurePosixPath(name).name.lower())
    return next((rank for rank, kind in enumerate(_TYPES_BEST_FIRST) if kind in types), len(_TYPES_BEST_FIRST))
