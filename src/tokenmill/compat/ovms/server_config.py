"""Reads and edits OVMS's config.json, which lists the models that one server holds."""

import json
import logging
import os
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from tokenmill import validation
from tokenmill.api.model_card import ModelCard, read_card
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.files import parse_json, read_text
from tokenmill.checkpoint.hub.names import is_hub_name
from tokenmill.compat.ovms.files import MAX_BYTES, write_atomically
from tokenmill.compat.ovms.graph import Graph, find_graph, parse_graph
from tokenmill.compat.ovms.servable import ServerOptions, load_servable, translate
from tokenmill.errors import ModelLoadError
from tokenmill.server.model_plans import ModelPlan
from tokenmill.server.served_model import ServedModel

logger = logging.getLogger(__name__)

_MODELS, _GRAPHS = "model_config_list", "mediapipe_config_list"
_OTHER_LISTS = ("pipeline_config_list", "custom_node_library_config_list", "custom_loader_config_list")
_ENTRY_KEYS = ("name", "base_path", "graph_path")
# OVMS takes these in any entry of model_config_list, and ignores them where the folder has a graph.
_DEVICE_KEYS = ("target_device", "plugin_config")
_CLASSIC_MODEL_KEYS = ("nireq", "batch_size", "shape", "layout", "model_version_policy", "allow_cache")
_MODEL_KEYS = (*_ENTRY_KEYS, *_DEVICE_KEYS, *_CLASSIC_MODEL_KEYS)


@dataclass(frozen=True)
class Entry:
    name: str
    folder: Path
    graph_path: Path | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # its keys beside the name and the paths
    base_path: str = ""  # as it is written, since it may be a model's name

    def plan(self, server: ServerOptions) -> ModelPlan:
        """Returns the plan for loading this model.

        An error in its graph is raised by the load, so other models still start.
        """
        try:
            path = self.graph_path or find_graph(self.folder)
            text = read_text(path, MAX_BYTES) if path else None
        except (ModelLoadError, OSError, ValueError) as error:
            return ModelPlan(self.name, str(error), partial(_fail, str(error)))
        version = (self, path, text, os.path.lexists(self.folder))

        def read_entry_card() -> ModelCard:
            return read_card(*translate(self._graph(path, text, server), server)[:2])

        return ModelPlan(self.name, version, partial(self._load, path, text, server), read_entry_card)

    def _load(self, path: Path | None, text: str | None, server: ServerOptions) -> ServedModel:
        graph = self._graph(path, text, server)
        if unused := [key for key in self.settings if path or key not in _DEVICE_KEYS]:
            logger.warning("%s: its graph decides, so these have no effect: %s", self.name, ", ".join(unused))
        return load_servable(self.name, graph, server)

    def _graph(self, path: Path | None, text: str | None, server: ServerOptions) -> Graph:
        if path and text:
            return parse_graph(path, text)
        options = {"models_path": str(self.folder), "enable_prefix_caching": True}
        if device := self.settings.get("target_device"):
            options["device"] = device
        if plugin_config := self.settings.get("plugin_config"):
            options["plugin_config"] = json.dumps(plugin_config)
        is_named = server.finds_names and is_hub_name(self.base_path) and not os.path.lexists(self.folder)
        return Graph(self.name, Path(), options, model_name=self.base_path if is_named else None)


def _fail(problem: str) -> ServedModel:
    raise ModelLoadError(problem)


@dataclass(frozen=True)
class ServerConfig:
    entries: list[Entry]
    enable_metrics: bool | None
    metrics_list: list[str]


def read_config(path: Path) -> ServerConfig:
    return _check(path, _read_values(path))


def read_plans(path: Path, server: ServerOptions) -> list[ModelPlan]:
    return [entry.plan(server) for entry in read_config(path).entries]


def add_model(path: Path, name: str, folder: Path) -> None:
    """Adds a model to the config.

    A relative folder is rewritten relative to the file, unless it already leads from there.
    """
    if not folder.is_absolute() and folder.exists() and not (path.parent / folder).exists():
        folder = Path(os.path.relpath(folder.resolve(), path.parent.resolve()))
    with _editing(path, may_create=True) as values:
        if name in (entry.name for entry in _check(path, values).entries):
            raise ModelLoadError(f"{path} already has a model named {name}; remove it first, or choose another name")
        values[_MODELS] = [*(values.get(_MODELS) or ()), {"config": {"name": name, "base_path": str(folder)}}]


def remove_model(path: Path, name: str) -> None:
    with _editing(path, may_create=False) as values:
        if name not in (entry.name for entry in _check(path, values).entries):
            raise ModelLoadError(f"{path} has no model named {name}; check the name")
        for key in values.keys() & {_MODELS, _GRAPHS}:
            values[key] = [item for item in values[key] or () if item.get("config", item)["name"] != name]


def _read_values(path: Path) -> dict[str, Any]:
    """Reads the file. A repeated key is refused, since it would hide a model, and an edit would then erase that."""
    return parse_json(read_text(path, MAX_BYTES), str(path), unique_keys=True)


@contextmanager
def _editing(path: Path, *, may_create: bool) -> Iterator[dict[str, Any]]:
    """Yields the file's values under a lock, and then writes them back. The lock file is removed afterwards."""
    if not may_create:
        _read_values(path)  # fails before the lock creates any folder
    target = path.resolve()
    lock = target.with_name(f".{target.name}.lock")
    with FileLock(lock):
        try:
            values = _read_values(path) if path.exists() else {_MODELS: []}
            yield values
            write_atomically(path, json.dumps(values, indent=4) + "\n")
        finally:
            lock.unlink()


def _check(path: Path, values: dict[str, Any]) -> ServerConfig:
    config = _only(Config(str(path), values), (_MODELS, _GRAPHS, "monitoring", *_OTHER_LISTS))
    config.refuse_if_set(_OTHER_LISTS, "remove it, as only text generation is served")
    if _MODELS not in config and _GRAPHS not in config:
        config.fail(f"{_MODELS} is missing; add it, even if it is empty")
    models = [_only(_only(item, ("config",)).section("config"), _MODEL_KEYS) for item in _items(config, _MODELS)]
    graphs = [_only(item, _ENTRY_KEYS) for item in _items(config, _GRAPHS)]
    entries = [_entry(path.parent, item) for item in models + graphs]
    for name, count in Counter(entry.name for entry in entries).items():
        if count > 1:
            config.fail(f"two models are named {name}; rename one")
    metrics = _only(_only(config.section("monitoring"), ("metrics",)).section("metrics"), ("enable", "metrics_list"))
    enable_metrics = metrics.flag("enable", False) if "enable" in metrics else None
    return ServerConfig(entries, enable_metrics, metrics.names("metrics_list"))


def _items(config: Config, key: str) -> list[Config]:
    items = config.checked(validation.list_of, key, [], dict, "a list of objects")
    return [Config(f"{config.source}: {key}[{index}]", values) for index, values in enumerate(items)]


def _entry(config_folder: Path, entry: Config) -> Entry:
    text = partial(entry.checked, validation.printable)
    name = text("name", None)
    base_path = text("base_path", "." if "graph_path" in entry else name)
    folder = config_folder / base_path
    graph_path = folder / text("graph_path", None) if "graph_path" in entry else None
    text("target_device", "AUTO")
    entry.section("plugin_config")
    settings = {key: value for key, value in entry.values.items() if key not in _ENTRY_KEYS}
    return Entry(name, folder, graph_path, settings, base_path)


def _only(config: Config, keys: Collection[str]) -> Config:
    """Returns the config, after refusing any key that is not among `keys`."""
    fix = f"use {', '.join(keys)}, and set a model's options in its graph"
    for key in config.values:
        if key not in keys:
            config.fail(f"{key[:80]!r} is not a key here; {fix}")
    return config
