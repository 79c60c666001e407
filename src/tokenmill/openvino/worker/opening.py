"""Compiles a model for its device."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import openvino
import openvino_genai as genai

from tokenmill.checkpoint.folder import read_processor_config
from tokenmill.errors import ModelLoadError
from tokenmill.openvino.messages import CompileConfig, Setup
from tokenmill.openvino.worker.batching import Batching
from tokenmill.openvino.worker.inputs import VERBATIM_TEMPLATE
from tokenmill.openvino.worker.stateful import Stateful

VERSION = genai.__version__.partition("-")[0]
_VIRTUAL_DEVICES = ("AUTO", "HETERO", "MULTI", "BATCH")
# OpenVINO would otherwise run on a mapping of the files, and die or answer wrongly once they were overwritten.
_UNMAPPED = {"ENABLE_MMAP": False}
_IMAGE_SETTINGS = "preprocessor_config.json"


def open_pipeline(setup: Setup, connection: Connection) -> Batching | Stateful:
    model, properties = setup.model, _UNMAPPED | setup.model.properties
    _require_device(model.device)
    if model.has_vision:
        return _open_with_vision(model, properties, connection)
    if draft := setup.draft:
        _require_device(draft.device)
        scheduling = {"scheduler_config": _scheduler_config(draft)} if draft.scheduler else {}
        properties["draft_model"] = genai.draft_model(
            draft.folder, draft.device, **_UNMAPPED | draft.properties, **scheduling
        )
    if model.scheduler:
        scheduler = _scheduler_config(model)
        batching = genai.ContinuousBatchingPipeline(model.folder, scheduler, model.device, properties, _UNMAPPED)
        return Batching(batching, connection)
    if setup.prototype_adapter:
        properties["adapters"] = genai.AdapterConfig(genai.Adapter(setup.prototype_adapter))
    stateful = genai.LLMPipeline(model.folder, model.device, **properties)
    return Stateful(stateful, connection, is_adaptable=setup.prototype_adapter is not None)


def _open_with_vision(model: CompileConfig, properties: dict[str, Any], connection: Connection) -> Batching | Stateful:
    with _with_image_settings(Path(model.folder)) as folder:
        if model.scheduler:
            scheduler = _scheduler_config(model)
            pipeline = genai.ContinuousBatchingPipeline(
                folder, scheduler, model.device, properties, _UNMAPPED, _UNMAPPED
            )
        else:
            pipeline = genai.VLMPipeline(folder, model.device, **properties)
    pipeline.get_tokenizer().set_chat_template(VERBATIM_TEMPLATE)
    return Batching(pipeline, connection) if model.scheduler else Stateful(pipeline, connection, is_adaptable=False)


@contextmanager
def _with_image_settings(folder: Path) -> Iterator[str]:
    """Yields a folder with preprocessor_config.json.

    Newer exports nest those settings in processor_config.json, which genai may ignore.
    """
    if (folder / _IMAGE_SETTINGS).exists():
        yield str(folder)
        return
    with tempfile.TemporaryDirectory(prefix="tokenmill-") as view:
        Path(view, _IMAGE_SETTINGS).write_text(json.dumps(dict(read_processor_config(folder).values)))
        for path in folder.iterdir():
            Path(view, path.name).symlink_to(path)
        yield view


def _require_device(name: str) -> None:
    """Raises if a named device is absent. OpenVINO itself would skip one that is listed, as in AUTO:GPU,CPU."""
    first, _, listed = name.partition(":")
    present = openvino.Core().available_devices
    for device in filter(None, listed.split(",")) if first in _VIRTUAL_DEVICES else [name]:
        device = device.partition("(")[0].removesuffix(".0")
        if not device.startswith("-") and device not in (known.removesuffix(".0") for known in present):
            raise ModelLoadError(f"the device {device} is absent; set `target_device` to {' or '.join(present)}")


def _scheduler_config(placement: CompileConfig) -> Any:
    config = genai.SchedulerConfig()
    for name, value in (placement.scheduler or {}).items():
        setattr(config, name, value)
    return config
