"""Lists the models on this machine: in the Hub's cache, in the user's folders, and in Ollama's store."""

import reprlib
from dataclasses import replace

from tokenmill.checkpoint.files import user_path
from tokenmill.checkpoint.hub.cache import hub_cache
from tokenmill.checkpoint.local.folders import folder_models
from tokenmill.checkpoint.local.hub_cache import hub_models
from tokenmill.checkpoint.local.model import LocalModel
from tokenmill.checkpoint.local.names import UnknownModelError, did_you_mean, match_name, split_weight_format
from tokenmill.checkpoint.local.ollama import ollama_models
from tokenmill.errors import InvalidInputError
from tokenmill.options import Options

Catalog = dict[str, LocalModel]  # by name


def read_catalog(options: Options) -> Catalog:
    """Lists models without opening them, so some may not run. Of two with one name, the first counts."""
    folders = [user_path(folder).absolute() for folder in options.models_dir or ()]
    for folder in folders:
        if not folder.is_dir():
            raise InvalidInputError("models_dir", f"is {folder}, which is no folder", "check the path")
    catalog: Catalog = {}
    for models in (*map(folder_models, folders), hub_models(hub_cache(options.download_dir)), ollama_models()):
        for model in models:
            if model.name.removesuffix(":latest") not in catalog:
                catalog.setdefault(model.name, model)
    return catalog


def match_model(name: str, catalog: Catalog) -> LocalModel | None:
    """Returns the model that a name stands for, with any weight format that the name ends in."""
    if found := match_name(name, catalog):
        return catalog[found]
    base, weight_format = split_weight_format(name)
    found = match_name(base, catalog) if weight_format else None
    return replace(catalog[found], weight_format=weight_format) if found else None


def require_model(name: str, catalog: Catalog) -> LocalModel:
    """Returns the model to delete, about which there must be no doubt."""
    match_name(name, catalog, must_be_unique=True)
    if model := match_model(name, catalog):
        return model
    fix = did_you_mean(name, catalog) or "`tokenmill list` shows them"
    raise UnknownModelError(f"{reprlib.repr(name) if len(name) > 200 else name} is not a local model; {fix}")
