"""Defines what a model's files say of how its hidden states become an embedding or a score."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.tensors import Tensors

MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
MODE_OF_TYPE = {"CLS": "cls", "MEAN": "mean", "LAST": "lasttoken"}  # as vLLM, OVMS and llama.cpp name them


class HeadModule(NamedTuple):
    """Holds one of sentence-transformers' modules that follow the pooling."""

    kind: str  # Dense or LayerNorm
    config: Config
    tensors: Tensors


@dataclass(frozen=True, kw_only=True)
class PoolingConfig:
    """Holds a model's pooling settings. The defaults are for files that say nothing."""

    task: str | None = None  # None leaves it to the architecture
    modes: tuple[str, ...] = ()  # their results are concatenated
    includes_prompt: bool = True  # if false, a prompt's tokens are attended to but not pooled
    modules: tuple[HeadModule, ...] = ()
    normalizes: bool = True  # this applies to an embedding
    applies_sigmoid: bool = True  # this applies to a score
    label_tokens: tuple[int, ...] = ()  # for a decoder that judges: its token for yes, and any for no
    max_length: int | None = None
    lowercases: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    uses_template: bool = False  # every input is rendered by the chat template
    template_variables: Mapping[str, Any] = field(default_factory=dict)
