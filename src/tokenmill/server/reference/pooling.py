"""Describes the routes that embed, rerank and score."""

from tokenmill.server.reference.entry import MODEL, Entry
from tokenmill.server.reference.shapes import AnyOf

_SCORERS = ["score", "embed"]
_TEXTS = ["Paris lies on the Seine.", "Pandas eat bamboo."]
_QUERY = "What do pandas eat?"
_EMBED = {"model": MODEL, "input": _TEXTS}
_RERANK = {"model": MODEL, "query": _QUERY, "documents": _TEXTS}

_USAGE = {"prompt_tokens": int, "total_tokens": int}
_VECTOR = (AnyOf([float], str), "Numbers, or text if `encoding_format` is `base64`.")
_EMBEDDINGS = {"object": "list", "data": [{"object": "embedding", "index": int, "embedding": _VECTOR}], "usage": _USAGE}
_INDEX = (int, "The document's place in the request.")
_RESULTS = {"results": ([{"index": _INDEX, "relevance_score": float, "document?": {"text": str}}], "The best first.")}
_RANKING = AnyOf(
    ({**_RESULTS, "id": str, "model": str, "usage": _USAGE, "meta": {"tokens": {"input_tokens": int}}}, "By default."),
    ([{"index": _INDEX, "score": float, "text?": str}], "If the request has `texts` in place of `documents`."),
)
_SCORES = {
    "id": str,
    "object": "list",
    "created": (int, "Unix time."),
    "model": str,
    "data": [{"index": _INDEX, "object": "score", "score": float}],
    "usage": _USAGE,
}

ENTRIES = (
    Entry("POST /v1/embeddings", {**_EMBEDDINGS, "model": str}, _EMBED, tasks=["embed"]),
    Entry("POST /v1/rerank", _RANKING, _RERANK, tasks=_SCORERS),
    Entry("POST /v1/score", _SCORES, {"model": MODEL, "queries": _QUERY, "documents": _TEXTS}, tasks=_SCORERS),
)
OVMS_ENTRIES = (
    Entry("POST /v3/embeddings", _EMBEDDINGS, _EMBED, tasks=["embed"]),
    Entry("POST /v3/rerank", _RESULTS, _RERANK, tasks=_SCORERS),
)
