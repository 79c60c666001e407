"""Handles vLLM's POST /score."""

import time

from pydantic import Field, SkipValidation

from tokenmill.api.pooling import PoolingBatch, name_each, pair_up
from tokenmill.server.json_encoding import Json
from tokenmill.server.pooling.common import require_count, run_batch
from tokenmill.server.pooling.rerank import ScoringFields
from tokenmill.server.served_model import ServedModel
from tokenmill.server.service import Call


class ScoreFields(ScoringFields):
    aliases = dict.fromkeys(("text_1", "data_1"), "queries") | dict.fromkeys(("text_2", "data_2", "items"), "documents")

    queries: SkipValidation[str | list[str]] = Field(examples=["What is a panda?"], description="One, or one for each.")
    documents: SkipValidation[str | list[str]] = Field(examples=["Pandas are bears."], description="A text or a list.")


async def score(call: Call, fields: ScoreFields) -> Json:
    """Scores each document against its query: by a reranker, or as the cosine of their embeddings."""

    def prepare(model: ServedModel) -> PoolingBatch[float]:
        for field, texts in (("queries", fields.queries), ("documents", fields.documents)):
            require_count(field, len(texts) if isinstance(texts, list) else 1, model.max_chunks)
        pairs = pair_up(name_each("queries", fields.queries), name_each("documents", fields.documents), "queries")
        return fields.score(model, pairs)

    scores, (name, usage) = await run_batch(call, fields, "score", prepare)
    data = [{"index": index, "object": "score", "score": value} for index, value in enumerate(scores)]
    return {
        "id": f"score-{call.id}",
        "object": "list",
        "created": int(time.time()),
        "model": name,
        "data": data,
        "usage": usage,
    }
