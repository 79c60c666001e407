"""Describes a model from its files, whether or not it is loaded."""

import hashlib
import json
import math
import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tokenmill.api.tasks import task_of
from tokenmill.api.vision_support import why_no_vision
from tokenmill.checkpoint.checkpoint import Checkpoint
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.hub.download import MAY_DOWNLOAD
from tokenmill.checkpoint.local.ollama import Modelfile
from tokenmill.checkpoint.opening import open_checkpoint
from tokenmill.checkpoint.tokenizer.added_tokens import named_tokens
from tokenmill.errors import TokenmillError
from tokenmill.models.building import check_architecture
from tokenmill.models.traits import stated_context
from tokenmill.options import Options
from tokenmill.text.infill import can_infill
from tokenmill.workers import with_value


@dataclass(frozen=True, kw_only=True)
class ModelCard:
    """Holds what listings say of a model."""

    location: Path
    task: str
    format: str  # safetensors, gguf or openvino
    family: str
    weight_format: str  # the option
    main_type: str  # most of its weights have this type, such as BF16
    file_type: object  # GGUF's number for a mix of types, such as Q4_K_M
    num_parameters: int
    context: int
    width: int
    size: int  # its files take this many bytes
    modified: float
    reads_images: bool
    fills_in: bool
    tokenizer_config: Config
    modelfile: Modelfile
    parsers: tuple[str, str]  # the options for tool calls and for reasoning

    @property
    def quantization(self) -> str:
        return self.weight_format if self.weight_format != "stored" else _mix_name(self.file_type) or self.main_type

    @property
    def digest(self) -> str:
        """Returns an id in the form of a SHA-256, which changes with the files' place, size and time."""
        identity = (self.location, self.size, self.modified, self.weight_format)
        return hashlib.sha256(os.fsencode(repr(identity))).hexdigest()

    @cached_property
    def capabilities(self) -> list[str]:
        """Returns what the model can do, in Ollama's words. It renders the chat template to find out."""
        from tokenmill.text.output.detection import choose_formats
        from tokenmill.text.templates.chat_template import ChatTemplate

        if self.task != "generate":
            return ["embedding" if self.task == "embed" else "reranking"]
        can = {"completion": True, "insert": self.fills_in, "vision": self.reads_images}
        with suppress(TokenmillError):
            tokens = {name: token.content for name, token in named_tokens(self.tokenizer_config).items()}
            template = ChatTemplate(self.tokenizer_config, tokens)
            formats = choose_formats(template.all_sources, template.render, *self.parsers)
            can |= {"tools": bool(formats.tools), "thinking": bool(formats.reasoning)}
        return [name for name, is_able in can.items() if is_able]


def read_card(model: str | os.PathLike[str], options: Options) -> ModelCard:
    """Describes a model that is on this machine, and raises if its files show that it cannot run."""
    with with_value(MAY_DOWNLOAD, False):
        checkpoint = open_checkpoint(model, options)
    if not checkpoint.ir_folder:
        check_architecture(checkpoint.config)
    return card_of(
        checkpoint, options, lambda token: json.dumps(token, ensure_ascii=False) in checkpoint.tokenizer_json
    )


def card_of(checkpoint: Checkpoint, options: Options, has_token: Callable[[str], bool]) -> ModelCard:
    config, header = checkpoint.config, checkpoint.header
    task = task_of(checkpoint, options.task)
    counts: Counter[str] = Counter()
    for tensor in checkpoint.tensors:
        counts[tensor.dtype.upper()] += math.prod(tensor.shape)
    stats = []
    for path in {file.path for file in checkpoint.files}:
        with suppress(OSError):  # some are watched only in case they appear
            stats.append(path.stat())
    context = stated_context(config)
    if task != "generate":
        context = min(context, checkpoint.pooling.max_length or context)
    text = config.section("text_config") if "text_config" in config else config
    width = text.values.get("hidden_size", text.values.get("n_embd"))
    return ModelCard(
        location=checkpoint.location,
        task=task,
        format="openvino" if checkpoint.ir_folder else "gguf" if header else "safetensors",
        family=str(header.get("general.architecture") or config.values.get("model_type") or "unknown"),
        weight_format=checkpoint.weight_format or options.weight_format,
        main_type=max(counts, key=counts.__getitem__, default=""),
        file_type=header.get("general.file_type"),
        num_parameters=counts.total(),
        context=min(context, options.max_model_len or context),
        width=width if isinstance(width, int) else 0,
        size=sum(stat.st_size for stat in stats),
        modified=max((stat.st_mtime for stat in stats), default=0),
        reads_images=task == "generate" and not why_no_vision(checkpoint, options),
        fills_in=can_infill(has_token),
        tokenizer_config=checkpoint.tokenizer_config,
        modelfile=checkpoint.modelfile,
        parsers=(options.tool_parser, options.reasoning_parser),
    )


def _mix_name(number: object) -> str:
    """Returns the name of a GGUF file's mix of types, or nothing if it has no known one."""
    if not isinstance(number, int):
        return ""
    from gguf import LlamaFileType

    return next((known.name.partition("_")[2] for known in LlamaFileType if known == number), "")
