"""Compiles a model for its device."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import openvino_genai as genai

from tokenmill.checkpoint.folder import read_processor_config
from tokenmill.openvino.messages import CompileConfig, Setup
from tokenmill.openvino.worker.batching import BatchingWorker
from tokenmill.openvino.worker.inputs import VERBATIM_TEMPLATE
from tokenmill.openvino.worker.runtime import UNMAPPED, require_device
from tokenmill.openvino.worker.stateful import StatefulWorker

VERSION = genai.__version__.partition("-")[0]
_IMAGE_SETTINGS = "preprocessor_config.json"


def open_pipeline(setup: Setup, connection: Connection) -> BatchingWorker | StatefulWorker:
    model, properties = setup.model, UNMAPPED | setup.model.properties
    require_device(model.device)
    if model.has_vision:
        return _open_with_vision(model, properties, connection)
    if draft := setup.draft:
        require_device(draft.device)
        scheduling = {"scheduler_config": _scheduler_config(draft)} if draft.scheduler else {}
        properties["draft_model"] = genai.draft_model(
            draft.folder, draft.device, **UNMAPPED | draft.properties, **scheduling
        )
    if model.scheduler:
        scheduler = _scheduler_config(model)
        batching = genai.ContinuousBatchingPipeline(model.folder, scheduler, model.device, properties, UNMAPPED)
        return BatchingWorker(batching, connection)
    if setup.prototype_adapter:
        properties["adapters"] = genai.AdapterConfig(genai.Adapter(setup.prototype_adapter))
    stateful = genai.LLMPipeline(model.folder, model.device, **properties)
    return StatefulWorker(stateful, connection, is_adaptable=setup.prototype_adapter is not None)


def _open_with_vision(
    model: CompileConfig, properties: dict[str, Any], connection: Connection
) -> BatchingWorker | StatefulWorker:
    with _with_image_settings(Path(model.folder)) as folder:
        if model.scheduler:
            scheduler = _scheduler_config(model)
            pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, model.device, properties, UNMAPPED, UNMAPPED)
        else:
            pipeline = genai.VLMPipeline(folder, model.device, **properties)
    pipeline.get_tokenizer().set_chat_template(VERBATIM_TEMPLATE)
    if model.scheduler:
        return BatchingWorker(pipeline, connection)
    return StatefulWorker(pipeline, connection, is_adaptable=False)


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


def _scheduler_config(model: CompileConfig) -> Any:
    config = genai.SchedulerConfig()
    for name, value in (model.scheduler or {}).items():
        setattr(config, name, value)
    return config
