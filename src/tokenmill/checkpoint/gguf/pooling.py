"""Reads what a GGUF file says of pooling, classifying and reranking."""

import json
import re
from collections.abc import Mapping

import numpy as np

from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.gguf.model import GgufModel
from tokenmill.checkpoint.pooling import HeadModule, PoolingConfig
from tokenmill.checkpoint.tensors import StoredTensor, Tensors

_MODES = {1: ("mean",), 2: ("cls",), 3: ("lasttoken",)}
_RANK = 4
_CLASSIFIER = "cls.output.weight"
_PLACEHOLDERS = {
    f"{{{role}}}": f"{{{{ (messages | selectattr('role', 'eq', '{role}') | first).content }}}}"
    for role in ("query", "document")
}


def take_pooling(model: GgufModel) -> PoolingConfig:
    """Returns the pooling settings, and takes any dense layers out of the model's tensors."""
    pooling_type = model.keys.size("pooling_type", 0, low=0, high=_RANK)
    labels = model.keys.names("classifier.output_labels")
    for name in (_CLASSIFIER, "token_types.weight"):  # a matrix of one row may be stored as a vector
        if (tensor := model.tensors.get(name)) and len(tensor.shape) == 1:
            model.tensors[name] = tensor.computed("row", np.asarray, 1, *tensor.shape)
    if classifier := model.tensors.get(_CLASSIFIER):
        if labels == ["yes", "no"] and classifier.shape == (2, model.width):
            model.tensors[_CLASSIFIER] = classifier.computed("yes-no", lambda rows: rows[0] - rows[1], 1, model.width)
        return PoolingConfig(task="score")
    if pooling_type == _RANK:
        model.keys.fail(f"pooling_type is rank, and the tensor {_CLASSIFIER} is missing; convert the model again")
    dense = tuple(_take_dense(model, name) for name in ("dense_2", "dense_3") if f"{name}.weight" in model.tensors)
    return PoolingConfig(task="embed" if pooling_type else None, modes=_MODES.get(pooling_type, ()), modules=dense)


def rerank_template(templates: Mapping[str, object]) -> str | None:
    """Returns a reranker's prompt as a chat template. GGUF has it as plain text with two placeholders."""
    if not isinstance(text := templates.get("rerank"), str):
        return None
    pieces = re.split(f"({'|'.join(map(re.escape, _PLACEHOLDERS))})", text)
    return "".join(_PLACEHOLDERS.get(piece) or f"{{{{ {json.dumps(piece, ensure_ascii=False)} }}}}" for piece in pieces)


def _take_dense(model: GgufModel, name: str) -> HeadModule:
    if len(model.tensors[f"{name}.weight"].shape) != 2:
        model.misshapen(f"{name}.weight")
    weight: StoredTensor = model.tensors.pop(f"{name}.weight")
    sizes = {"out_features": weight.shape[0], "in_features": weight.shape[1]}
    config = Config(f"{model.keys.source}: {name}", sizes | {"bias": False, "activation_function": "Identity"})
    return HeadModule("Dense", config, Tensors(config.source, {"linear.weight": weight}))
