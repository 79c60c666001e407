"""Decides whether a model generates, embeds or scores, and checks the options and requests that depend on that."""

import logging
from dataclasses import replace

from tokenmill.checkpoint.checkpoint import Checkpoint
from tokenmill.checkpoint.pooling import MODE_OF_TYPE
from tokenmill.errors import InvalidInputError
from tokenmill.models.traits import detect_task
from tokenmill.options import Options
from tokenmill.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_KINDS = {"generate": "generates text", "embed": "makes embeddings", "score": "is a reranker"}
_ACTIONS = {"generate": "generate text", "embed": "make embeddings", "score": "score or rerank"}
_NEEDED = {"generate": "a chat model", "embed": "an embedding model", "score": "a reranker or an embedding model"}
_REFUSED_FOR_POOLING = ("lora_modules", "tensor_parallel_size", "pipeline_parallel_size")
_ONLY_FOR_GENERATING = (
    *("speculative_config", "draft_source_model", "tool_parser", "reasoning_parser", "enable_tool_guided_generation"),
    *("best_of_limit", "pipeline_type", "mmproj", "mm_processor_kwargs", "max_prompt_len", "draft_options"),
)


class WrongTaskError(InvalidInputError):
    """Says that a request is of a kind that its model does not serve."""


def require_task(task: str, wanted: str) -> None:
    """Raises unless a model with this task serves the `wanted` one. Embeddings also give scores, as cosines."""
    if task != wanted and (task, wanted) != ("embed", "score"):
        raise WrongTaskError("model", f"{_KINDS[task]}, and cannot {_ACTIONS[wanted]}", f"use {_NEEDED[wanted]}")


def task_of(checkpoint: Checkpoint, asked: str = "auto") -> str:
    """Returns the model's task. A model that generates can be asked to embed or to score instead."""
    if asked == "generate":
        return asked
    native = checkpoint.pooling.task or detect_task(checkpoint)
    if (native, asked) == ("score", "embed"):
        raise InvalidInputError("task", "is embed, but the model is a reranker", "leave it out")
    return asked if native == "generate" and asked != "auto" else native


def with_task(checkpoint: Checkpoint, tokenizer: Tokenizer, options: Options) -> Checkpoint:
    """Returns the checkpoint with its task settled, and with the options applied to its pooling."""
    task, (pooling_type, use_activation) = task_of(checkpoint, options.task), options.pooler
    pooling = replace(checkpoint.pooling, task=task)
    if task == "generate":
        if options.pooler_config:
            logger.warning("`pooler_config` has no effect on a model that generates; `task` can make it embed")
        return replace(checkpoint, pooling=pooling)
    _check_pooling_options(options)
    if task == "score" and task_of(checkpoint) == "generate":
        pooling = replace(pooling, label_tokens=_yes_and_no(tokenizer))
    if pooling_type and task == "score":
        raise InvalidInputError("pooler_config", "has a pooling_type, which a reranker's head decides", "leave it out")
    if pooling_type:
        pooling = replace(pooling, modes=(MODE_OF_TYPE[pooling_type],))
    if use_activation is not None:
        pooling = replace(pooling, normalizes=use_activation, applies_sigmoid=use_activation)
    return replace(checkpoint, pooling=pooling)


def _check_pooling_options(options: Options) -> None:
    def given(names: tuple[str, ...]) -> list[str]:
        return [name for name in names if (getattr(options, name) or None) != (getattr(Options, name) or None)]

    for name in given(_REFUSED_FOR_POOLING):
        fix = "merge the adapter into it" if name == "lora_modules" else "leave it out, and serve replicas if needed"
        raise InvalidInputError(name, "is not supported for a model that embeds or scores", fix)
    if unused := given(_ONLY_FOR_GENERATING):
        logger.info(
            "these have no effect on a model that embeds or scores: %s", ", ".join(f"`{name}`" for name in unused)
        )


def _yes_and_no(tokenizer: Tokenizer) -> tuple[int, ...]:
    yes, no = map(tokenizer.backend.token_to_id, ("yes", "no"))
    if yes is None or no is None:
        raise InvalidInputError("task", "is score, but the model has no tokens for yes and no", "choose a reranker")
    return yes, no
