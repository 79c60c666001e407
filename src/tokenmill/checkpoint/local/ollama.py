"""Reads the store of an installed Ollama in place. Nothing here writes to it."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenmill import validation
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.files import read_json, read_json_list, read_text, user_path
from tokenmill.checkpoint.local.model import LocalModel
from tokenmill.errors import ModelLoadError

# A user's own, and then those of the service as the install script and the distributions set it up.
_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models", "/var/lib/ollama/.ollama/models", "/var/lib/ollama")
_DEFAULT_PREFIX = re.compile(r"^registry\.ollama\.ai/(library/)?")
_DIGEST = re.compile(r"sha256[:-]([0-9a-f]{64})")
_MAX_TEXT_BYTES = 2**24


@dataclass(frozen=True)
class Modelfile:
    """Holds what Ollama keeps beside a model's weights."""

    system: str = ""
    messages: Sequence[Mapping[str, Any]] = ()  # every conversation starts with these
    parameters: Mapping[str, Any] = field(default_factory=dict)  # under the names of Ollama's options
    license: str = ""


def ollama_models() -> Iterator[LocalModel]:
    """Yields each model whose manifest is sound and whose weights are there."""
    for store in map(user_path, [named] if (named := os.environ.get("OLLAMA_MODELS")) else _STORES):
        with suppress(OSError):
            for manifest in sorted(store.glob("manifests/*/*/*/*")):
                with suppress(ModelLoadError, OSError):
                    yield _read_model(manifest)


def read_modelfile(manifest: Path) -> Modelfile:
    layers = _read_layers(manifest)
    if "adapter" in layers:
        raise ModelLoadError(f"{manifest} adds an adapter; name the base model, and give that with `lora_modules`")
    texts = {kind: read_text(layers[kind], _MAX_TEXT_BYTES) for kind in ("system", "license") if kind in layers}
    messages = read_json_list(layers["messages"]) if "messages" in layers else []
    parameters = read_json(layers["params"]) if "params" in layers else {}
    return Modelfile(texts.get("system", ""), messages, parameters, texts.get("license", ""))


def projector_layer(manifest: Path) -> Path | None:
    return _read_layers(manifest).get("projector")


def _read_model(manifest: Path) -> LocalModel:
    layers = _read_layers(manifest)
    name = _DEFAULT_PREFIX.sub("", "/".join(manifest.parts[-4:-1])) + f":{manifest.name}"
    if not (name.isprintable() and "model" in layers and layers["model"].is_file()):
        raise ModelLoadError(f"{manifest} names no weights that are here")
    return LocalModel(name, layers["model"], "ollama", (manifest, *layers.values()), manifest)


def _read_layers(manifest: Path) -> dict[str, Path]:
    """Returns each layer's blob, by the last word of its media type."""
    config, layers = Config.read(manifest), {}
    for layer in config.checked(validation.list_of, "layers", [], dict, "a list of objects"):
        if not (digest := _DIGEST.fullmatch(str(layer.get("digest")))):
            config.fail("a layer's digest is not SHA-256; pull the model again")
        layers[str(layer.get("mediaType")).rpartition(".")[2]] = manifest.parents[4] / f"blobs/sha256-{digest[1]}"
    return layers
