"""Finds all the disk that a local model takes, and frees it."""

import os
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from tokenmill.backends.cpu.weight_cache import WeightCache
from tokenmill.checkpoint.local.catalog import Catalog
from tokenmill.checkpoint.local.hub_cache import delete_from_hub_cache, fills_repository
from tokenmill.checkpoint.local.model import LocalModel, location
from tokenmill.engine.cache.disk.store import Store
from tokenmill.errors import ModelLoadError


class DiskUse(NamedTuple):
    """Holds sizes in bytes."""

    files: int
    packed_weights: int
    prefixes: int


class CacheContents(NamedTuple):
    """Holds one reading of the two caches, against which any number of models can be measured."""

    weight_notes: dict[Path, dict[Path, Path]]
    prefix_names: dict[str, str]
    prefix_sizes: Counter[str]

    @classmethod
    def read(cls) -> Self:
        store = Store()
        return cls(WeightCache().uses(), store.model_names(), store.sizes())


class ModelOnDisk:
    """Stands for one model's files and for its parts of the two caches."""

    def __init__(self, model: LocalModel) -> None:
        self._model = model
        # A repository's other revisions are this model too, unless it holds several models.
        repository = model.container if model.source == "hub" else None
        self._repository = location(repository) if repository and fills_repository(model, repository) else None
        self._places = {location(path) for path in (model.path, *model.files)}

    def measure(self, caches: CacheContents) -> DiskUse:
        files = self._repository.rglob("*") if self._repository else self._model.files
        entries = (entry for entry, notes in caches.weight_notes.items() if any(map(self._owns, notes.values())))
        prefixes = sum(caches.prefix_sizes[model_id] for model_id in self._prefix_ids(caches.prefix_names))
        return DiskUse(_size_of(files), _size_of(entries), prefixes)

    def delete(self, catalog: Catalog) -> None:
        """Deletes the model and what is cached for it. Files that are Ollama's, or that another model needs, stay."""
        model, store = self._model, Store()
        shared = {path for other in catalog.values() if other.name != model.name for path in other.files}
        try:
            self._delete_packed_weights()
            if ids := self._prefix_ids(store.model_names()):
                store.clear(tuple(ids))
            if model.source == "hub" and model.container:
                delete_from_hub_cache(model, model.container, shared, is_whole=self._repository is not None)
            elif model.source == "folder":
                self._delete_files(shared)
        except OSError as error:
            raise ModelLoadError(f"{error.filename} cannot be deleted ({error.strerror}); check its owner") from None

    def _owns(self, path: Path) -> bool:
        return path in self._places or self._repository in path.parents

    def _prefix_ids(self, names: dict[str, str]) -> list[str]:
        return [model_id for model_id, name in names.items() if self._owns(Path(name))]

    def _delete_packed_weights(self) -> None:
        """Entries are keyed by the files' contents, so one stays for as long as a copy of the model uses it."""
        cache = WeightCache()
        for entry, notes in cache.uses().items():
            owned = [note for note, source in notes.items() if self._owns(source)]
            if owned and not any(source.exists() for note, source in notes.items() if note not in owned):
                cache.remove(entry)
            for note in owned:
                note.unlink(missing_ok=True)

    def _delete_files(self, shared: set[Path]) -> None:
        """Deletes only what the model needs, and never through a link."""
        model = self._model
        root = model.path.parents[model.name.count("/")]
        if link := next((path for path in (model.path, *model.path.parents) if _is_link_in(root, path)), None):
            if link != model.path:
                raise ModelLoadError(f"{model.name} is reached through the link {link}; delete it where it lies")
            link.unlink()
            return
        for path in set(model.files) - shared:
            if not any(_is_link_in(root, folder) for folder in path.parents):
                path.unlink(missing_ok=True)
        for folder in sorted({path.parent for path in model.files} - {root}, reverse=True):
            with suppress(OSError):  # other files are in it
                folder.rmdir()


def _is_link_in(root: Path, path: Path) -> bool:
    return root in path.parents and path.is_symlink()


def _size_of(paths: Iterable[Path]) -> int:
    return sum(map(os.path.getsize, filter(os.path.isfile, set(map(os.path.realpath, paths)))))
