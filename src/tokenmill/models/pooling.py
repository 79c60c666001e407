"""Builds a model that embeds or scores: a trunk whose hidden states are pooled, and a head that takes the result."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tokenmill.backends.ops import Activation, Linear, PagedKv, StatefulLayer
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.pooling import HeadModule, PoolingConfig
from tokenmill.checkpoint.sentence_transformers import class_name
from tokenmill.checkpoint.tensors import Floats, StoredTensor
from tokenmill.models.blocks import AddEmbeddings, Block, Send, Stage, Sum, layers_of, walk
from tokenmill.models.decoder import Decoder
from tokenmill.models.family import ACTIVATIONS, TANH, Family
from tokenmill.models.scope import Scope

_TORCH_ACTIVATIONS = {"Identity": None, "Tanh": TANH, "Sigmoid": Activation("sigmoid")}
_TORCH_ACTIVATIONS |= {name: ACTIVATIONS[name.lower()] for name in ("GELU", "ReLU", "SiLU")}
_LAYER_NORM_EPSILON = 1e-5
_MAX_LABELS = 2


class Pooler(NamedTuple):
    """Says how one input's hidden states become a vector."""

    modes: tuple[str, ...]
    head: Stage | None
    dimensions: int  # of the result
    reads_every_token: bool  # if false, the trunk gives only the one row that the mode picks
    is_causal: bool = False  # if false, an input goes through the trunk whole
    has_token_types: bool = False

    def pool(self, rows: Floats, first: int) -> Floats:
        """Returns the head's input, from the hidden states of the tokens from position `first` on."""
        return np.concatenate([_pool(mode, rows, first) for mode in self.modes], dtype=np.float32)


def build_pooler(
    config: Config, pooling: PoolingConfig, width: int, modes: tuple[str, ...], blocks: Sequence[Block]
) -> Pooler:
    """Returns the pooler of a trunk of this width. Its head has `blocks`, and then the modules of `pooling`."""
    blocks, inputs = list(blocks), width * len(modes)
    outputs = layers_of(tuple(blocks))[-1].weight.shape[0] if blocks else inputs
    for module in pooling.modules:
        block, outputs = _build_module(module, outputs)
        blocks.append(block)
    if pooling.task == "score" and outputs > _MAX_LABELS:
        config.fail(f"the model gives {outputs} labels, and a reranker must give one or two; choose a cross-encoder")
    head = Stage(inputs, tuple(blocks)) if blocks else None
    return Pooler(modes, head, outputs, reads_every_token=modes not in (("cls",), ("lasttoken",)))


def build_trunk_and_pooler(family: Family, pooling: PoolingConfig) -> tuple[Decoder, Pooler]:
    """Builds a family's model for pooling. Its trunk sends the rows that are pooled, and computes no logits."""
    is_causal, model = family.check_causal(), family.build()
    if not (is_causal or family.is_encoder or family.config.get("use_bidirectional_attention") is True):
        _require_full_attention(family.config, model)
    cut = next((index for index, block in enumerate(model.blocks) if _is_lm_head(block)), len(model.blocks))
    trunk, lm_head = model.blocks[:cut], model.blocks[cut:]
    width = (layers_of(lm_head) or [model.embedding])[0].weight.shape[1]
    modes = pooling.modes or ("lasttoken" if is_causal else "mean",)
    blocks: Sequence[Block] = ()
    if pooling.label_tokens:
        modes, blocks = ("lasttoken",), _judge(family.config, lm_head, pooling.label_tokens)
    elif pooling.task == "score" and not pooling.modules:
        mode, blocks = family.classifier(width)
        modes = (mode,)
    pooler = build_pooler(family.config, pooling, width, modes, blocks)
    types = [block.table for block in trunk if isinstance(block, AddEmbeddings) and block.index == "token_type"]
    pooler = pooler._replace(is_causal=is_causal, has_token_types=any(table.weight.shape[0] > 1 for table in types))
    if is_causal and modes == ("cls",):  # a recurrent layer's chunk cannot be cut after the first token
        pooler = pooler._replace(reads_every_token=True)
    return replace(model, blocks=(*trunk, Send(pooler.reads_every_token)), embedding_layer=None), pooler


def _pool(mode: str, rows: Floats, first: int) -> np.ndarray:
    """Sums in a fixed order, and never through BLAS, whose order follows its threads."""
    if mode in ("cls", "lasttoken"):
        return np.asarray(rows[0 if mode == "cls" else -1])
    if mode == "max":
        return np.asarray(rows.max(axis=0))
    if mode == "weightedmean":
        weights = np.arange(first + 1, first + 1 + len(rows), dtype=np.float64)
        return np.asarray((rows * weights[:, None]).sum(axis=0) / weights.sum())
    return np.asarray(rows.sum(axis=0, dtype=np.float64) / (len(rows) if mode == "mean" else len(rows) ** 0.5))


def _require_full_attention(config: Config, model: Decoder) -> None:
    if any(
        isinstance(part, StatefulLayer) or (isinstance(part, PagedKv) and part.window) for part in walk(model.blocks)
    ):
        config.fail("is_causal is false, which is not supported beside sliding windows or linear attention")


def _is_lm_head(block: Block) -> bool:
    return isinstance(block, Linear) and block.origin is not None and block.origin.module == "lm_head"


def _judge(config: Config, lm_head: Sequence[Block], tokens: Sequence[int]) -> list[Block]:
    """Returns blocks that compute the first token's logit, less that of any second."""
    layers = layers_of(tuple(lm_head))
    if not layers or max(tokens) >= layers[0].weight.shape[0]:
        config.fail(f"the model has no logit for the token {max(tokens)}, by which it is said to score")

    def rows_of(tensor: StoredTensor) -> Floats:
        return np.vstack([tensor.select(slice(token, token + 1)).to_float32() for token in tokens])

    weight, bias = layers[0].weight, layers[0].bias
    # The packed weights' cache knows a tensor by its name and its files.
    chosen = replace(StoredTensor.holding(rows_of(weight), f"{weight.name}{list(tokens)}"), files=weight.files)
    shift = StoredTensor.holding(rows_of(bias)) if bias else None
    signs = StoredTensor.holding(np.array([[1, -1][: len(tokens)]], np.float32), "difference")
    return [Linear(chosen, shift, "exact"), *lm_head[1:], Linear(signs, precision="exact")]


def _build_module(module: HeadModule, width: int) -> tuple[Block, int]:
    """Returns one of sentence-transformers' modules as a block, with the width of its output."""
    config, scope = module.config, Scope(module.tensors)
    key = "dimension" if module.kind == "LayerNorm" else "in_features"
    if config.size(key) != width:
        config.fail(
            f"{key} is {config.size(key)}, but the module before it gives {width}; check that they belong together"
        )
    if module.kind == "LayerNorm":
        return scope.layer_norm("norm", width, _LAYER_NORM_EPSILON), width
    config.choice("module_input_name", ("sentence_embedding",), "sentence_embedding")
    if (name := class_name(config.get("activation_function", "Tanh"))) not in _TORCH_ACTIVATIONS:
        config.fail(f"activation_function must be one of torch's {', '.join(_TORCH_ACTIVATIONS)}, not {name[:80]!r}")
    outputs = config.size("out_features")
    bias = scope.tensor("linear.bias", outputs) if config.flag("bias", True) else None
    dense = (Linear(scope.tensor("linear.weight", outputs, width), bias, "exact"), _TORCH_ACTIVATIONS[name])
    if not config.flag("use_residual", False):
        return dense, outputs
    return Sum(dense, None if outputs == width else scope.linear("residual", outputs, width, "exact")), outputs
