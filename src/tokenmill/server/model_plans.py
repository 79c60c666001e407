"""Defines the models that a server should hold, and how to load each."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from tokenmill.api.client import load
from tokenmill.api.loaded_model import LoadedModel
from tokenmill.api.model_card import ModelCard, read_card
from tokenmill.checkpoint.hub.names import NAMED_FORMATS
from tokenmill.checkpoint.local.catalog import read_catalog
from tokenmill.checkpoint.local.model import LocalModel
from tokenmill.checkpoint.opening import require_intact
from tokenmill.errors import InvalidInputError, ModelLoadError
from tokenmill.options import Options
from tokenmill.server.served_model import ServedModel
from tokenmill.spelling import FLAGS, flag_of

logger = logging.getLogger(__name__)

# These suit only some models. For those of the second list, a misfit shows in the files and not in the option.
_FOR_SOME_MODELS = (
    *("max_model_len", "task", "pooler_config", "mm_processor_kwargs", "pipeline_type", "revision", "lora_modules"),
    *("target_device", "plugin_config", "tensor_parallel_size", "pipeline_parallel_size", "ray_address"),
    *("speculative_config", "draft_source_model", "mmproj"),
)
_MATCHED_TO_FILES = ("lora_modules", "draft_source_model", "speculative_config")
_FOR_CHATS = ("chat_template", "tokenizer_config")


@dataclass(frozen=True)
class ModelPlan:
    """Names a model that should be served, and says how to load it."""

    name: str
    version: object  # when it changes, the model is loaded again
    load: Callable[[], ServedModel]
    read_card: Callable[[], ModelCard] | None = None  # for listing it while it is not loaded
    aliases: Sequence[str] = ()


@dataclass(frozen=True)
class LocalPlans:
    """Makes plans for local models, which share the command line's options."""

    shared: Mapping[str, Any]
    present: Callable[..., ServedModel]  # takes the loaded model and its `names`
    has_one_model: bool = False  # every option must then suit that model

    @cached_property
    def _options(self) -> Options:
        return Options(**self.shared)

    @cached_property
    def _card_options(self) -> Options:
        return replace(self._options, task="auto", revision=None)

    def for_catalog(self) -> list[ModelPlan]:
        return [plan for model in read_catalog(self._options).values() for plan in self._with_formats(model)]

    def for_model(self, model: LocalModel, names: Sequence[str]) -> ModelPlan:
        def load_model() -> ServedModel:
            require_intact(model)
            if self.has_one_model:
                loaded = load(model, self._options)
            else:
                loaded = load_where_suited(model, lambda shared: Options(**shared), self.shared)
            try:
                return self.present(loaded, names=names)
            except InvalidInputError:
                loaded.engine.close()
                raise

        card = partial(read_card, model, self._card_options)
        return ModelPlan(names[0], (model.path, model.version), load_model, card, names[1:])

    def _with_formats(self, model: LocalModel) -> Iterator[ModelPlan]:
        yield self.for_model(model, [model.name])
        for weight_format in NAMED_FORMATS if model.path.is_dir() else ():
            plan = self.for_model(replace(model, weight_format=weight_format), [f"{model.name}:{weight_format}"])
            yield replace(plan, read_card=None)  # without a card, it is listed only while it is loaded


def load_where_suited(
    model: str | os.PathLike[str], options_with: Callable[[Mapping[str, Any]], Options], shared: Mapping[str, Any]
) -> LoadedModel:
    """Loads one of several models, leaving out the `shared` options that do not suit it."""
    options = options_with(shared)
    try:
        loaded = load(model, options)
    except InvalidInputError as error:
        misfit, reason = error.field, FLAGS.explain(error)
        if not (misfit in shared and misfit in _FOR_SOME_MODELS):
            raise
    except ModelLoadError as error:
        misfit, reason = next((name for name in _MATCHED_TO_FILES if name in shared), ""), FLAGS.explain(error)
        if not misfit:
            raise
    else:
        misfit, reason = next((name for name in _FOR_CHATS if name in shared), ""), "it does not chat"
        if loaded.task == "generate" or loaded.pooling.frames_pairs or not misfit:
            return loaded
        loaded.engine.close()
    loaded = load_where_suited(model, options_with, {name: shared[name] for name in shared.keys() - {misfit}})
    logger.warning("%s is not applied to %s: %s", flag_of(misfit), os.fspath(model), reason)
    return loaded
