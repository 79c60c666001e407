"""Defines the checkpoint, which holds all that a model's files say, in whichever format they came."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.files import WatchedFile
from tokenmill.checkpoint.local.ollama import Modelfile
from tokenmill.checkpoint.pooling import PoolingConfig
from tokenmill.checkpoint.tensors import Tensors
from tokenmill.checkpoint.tokenizer.settings import TokenizerSettings


@dataclass(frozen=True)
class Checkpoint:
    name: str
    config: Config
    generation_config: Config
    tokenizer_json: str
    tokenizer_config: Config  # special tokens and the chat template
    tensors: Tensors
    files: Sequence[WatchedFile]  # the checkpoint is read from these
    tokenizer_settings: TokenizerSettings = field(default_factory=TokenizerSettings)
    ir_folder: Path | None = None  # if it is set, OpenVINO reads the weights there, and there are no tensors
    processor_config: Config = field(default_factory=lambda: Config("", {}))  # how images are sized, if it has any
    pooling: PoolingConfig = field(default_factory=PoolingConfig)
    location: Path = Path()  # this is its folder, or its first GGUF file
    header: Mapping[str, Any] = field(default_factory=dict)  # GGUF's general keys
    mmproj: Path | None = None  # the file that a GGUF model's vision encoder comes from
    mmproj_problem: str | None = None  # why the one that came with it cannot be used
    modelfile: Modelfile = field(default_factory=Modelfile)
    weight_format: str | None = None  # a format that its name asks for outranks the option
