"""Defines the results of `embed` and `score`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tokenmill.engine.events import ChoiceUpdate

if TYPE_CHECKING:
    from tokenmill.api.pooling import PoolingBatch
    from tokenmill.checkpoint.tensors import Floats


@dataclass
class EmbeddingOutput:
    embedding: list[float]


@dataclass
class EmbeddingRequestOutput:
    """Holds the embedding of one input."""

    request_id: str
    prompt_token_ids: list[int]
    outputs: EmbeddingOutput


@dataclass
class ScoringOutput:
    score: float


@dataclass
class ScoringRequestOutput:
    """Holds the score of one document. Its tokens include the query's, if the model is a reranker."""

    request_id: str
    prompt_token_ids: list[int]
    outputs: ScoringOutput


def gather_embeddings(batch: "PoolingBatch[Floats]", updates: Iterable[ChoiceUpdate]) -> list[EmbeddingRequestOutput]:
    return [
        EmbeddingRequestOutput(entry.request.id, entry.request.prompt_token_ids, EmbeddingOutput(vector.tolist()))
        for [entry], vector in zip(batch.parts, batch.results(updates), strict=True)
    ]


def gather_scores(batch: "PoolingBatch[float]", updates: Iterable[ChoiceUpdate]) -> list[ScoringRequestOutput]:
    return [
        ScoringRequestOutput(entry.request.id, entry.request.prompt_token_ids, ScoringOutput(score))
        for [*_, entry], score in zip(batch.parts, batch.results(updates), strict=True)
    ]
