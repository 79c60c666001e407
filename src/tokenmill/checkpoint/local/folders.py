"""Finds the models in a folder of the user's."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from tokenmill.checkpoint.gguf.pairing import mmproj_of
from tokenmill.checkpoint.hub.selection import means_gguf, model_files, needed_files
from tokenmill.checkpoint.local.model import LocalModel
from tokenmill.checkpoint.shards import gguf_models, parts_of
from tokenmill.errors import ModelLoadError

_MAX_DEPTH = 4
_GGUF_ENDING = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)


def folder_models(root: Path, parts: tuple[str, ...] = ()) -> Iterator[LocalModel]:
    """Yields the model folders and GGUF files under `root`, each named by its path from there."""
    folder = root.joinpath(*parts)
    try:
        names = sorted(name for name in os.listdir(folder) if name[0] != "." and name.isprintable())  # noqa: PTH208
    except OSError:
        return
    for first in gguf_models(names):
        files = tuple(folder / part for part in parts_of(first))
        if all(map(os.path.isfile, files)):
            files += mmproj_of(files[0])
            yield LocalModel("/".join([*parts, _GGUF_ENDING.sub("", first)]), files[0], files=files)
    if "config.json" in names and not means_gguf(names):
        with suppress(ModelLoadError, OSError):
            listed = names + [path.relative_to(folder).as_posix() for path in folder.glob("*/*")]
            files = tuple(folder / name for name in needed_files(folder, listed, partial(model_files, "", "")))
            yield LocalModel("/".join(parts) or root.name, folder, files=files)
            return
    for name in names if len(parts) < _MAX_DEPTH else ():
        yield from folder_models(root, (*parts, name))
