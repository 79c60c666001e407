"""Handles the rerank routes of Cohere, Jina, vLLM, llama.cpp and OVMS."""

from dataclasses import replace
from typing import Any

from pydantic import Field, SkipValidation
from starlette.responses import Response

from tokenmill import validation
from tokenmill.api.pooling import Pair, PoolingBatch
from tokenmill.server.json_encoding import Json, encode_json, json_response
from tokenmill.server.pooling.common import PoolingFields, require_count, run_batch
from tokenmill.server.served_model import ServedModel
from tokenmill.server.service import Call
from tokenmill.text.pooling.truncation import Truncation
from tokenmill.workers import run_in_worker


class ScoringFields(PoolingFields):
    instruction: str | None = Field(None, description="Takes the place of the model's prompt for a query.")

    def score(self, model: ServedModel, pairs: list[Pair]) -> PoolingBatch[float]:
        return model.loaded.pooling.scores(
            pairs,
            self.truncation(model),
            instruction=self.instruction,
            applies_sigmoid=self.use_activation,
            priority=self.priority,
            max_chunks=model.max_chunks,
        )


class RerankFields(ScoringFields):
    aliases = {"texts": "documents", "return_text": "return_documents"}
    unsupported = {"rank_fields": ([], ["text"]), "raw_scores": (False,)}

    query: str = Field(examples=["What is a panda?"])
    documents: SkipValidation[list[str | dict[str, Any]]] = Field(
        examples=[["Pandas are bears."]], description="Texts, or objects with a text."
    )
    top_n: int = Field(0, ge=0, description="Return only the best. 0 returns all.")
    return_documents: bool | None = Field(None, description="Repeat each result's text. On, except under /v3.")
    max_tokens_per_doc: int | None = Field(None, ge=1, description="Cut each document to this, and to what fits.")
    max_chunks_per_doc: int | None = Field(None, ge=1, description="Split a long document, and score its best chunk.")

    def truncation(self, model: ServedModel) -> Truncation:
        rule = super().truncation(model)
        if not (self.max_tokens_per_doc or self.max_chunks_per_doc):
            return rule
        return replace(
            rule, is_on=True, max_text_tokens=self.max_tokens_per_doc, max_chunks=self.max_chunks_per_doc or 1
        )


async def rerank(call: Call, fields: RerankFields) -> Response:
    """Orders documents by their relevance to a query, the best first."""
    is_bare = fields.sent_names.get("documents") == "texts"  # as Text Embeddings Inference answers
    echoes = not is_bare if fields.return_documents is None else fields.return_documents
    results, rest = await _rank(call, fields, echoes=echoes)
    if not is_bare:
        return await run_in_worker(json_response, rest | {"results": results})
    bare = [
        {"index": result["index"], "score": result["relevance_score"], **result.get("document", {})}
        for result in results
    ]
    return Response(await run_in_worker(encode_json, bare), media_type="application/json")


async def rerank_as_ovms(call: Call, fields: RerankFields) -> Response:
    """Orders documents as OVMS does: a long one is split, and a score is from 0 to 1."""
    # One chunk more than the limit allows, so that a document which needs more is refused and not cut.
    model = await call.use_model(fields.model)
    defaults = {"use_activation": True, "max_chunks_per_doc": model.max_chunks + 1}
    fields = fields.model_copy(
        update={name: value for name, value in defaults.items() if getattr(fields, name) is None}
    )
    results, _ = await _rank(call, fields, echoes=bool(fields.return_documents))
    return await run_in_worker(json_response, {"results": results})


async def _rank(call: Call, fields: RerankFields, *, echoes: bool) -> tuple[list[Json], Json]:
    """Returns the results, and the other parts of the answer."""
    texts: list[Any] = []

    def prepare(model: ServedModel) -> PoolingBatch[float]:
        documents = validation.list_of("documents", fields.documents, object, "a list of texts")
        require_count("documents", len(documents), model.max_chunks)
        texts.extend(item.get("text") if isinstance(item, dict) else item for item in documents)
        pairs = [Pair("query", fields.query, f"documents[{index}]", text) for index, text in enumerate(texts)]
        return fields.score(model, pairs)

    scores, (name, usage) = await run_batch(call, fields, "score", prepare)
    best = sorted(range(len(scores)), key=lambda index: -scores[index])[: fields.top_n or None]
    results = [
        {"index": index, "relevance_score": scores[index]} | ({"document": {"text": texts[index]}} if echoes else {})
        for index in best
    ]
    meta = {"tokens": {"input_tokens": usage["total_tokens"]}}
    return results, {"id": f"rerank-{call.id}", "model": name, "usage": usage, "meta": meta}
