"""Published models, against sentence-transformers."""

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.support.pooling import HARBOUR, MARCO, MINILM, MIXED_TEXTS, embed, least_cosine, score
from tokenmill import LLM
from tokenmill.checkpoint.hub.cache import fetch

QUERY = "Why did the ferry wait?"


@pytest.mark.parametrize(
    "name", [MINILM, "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "intfloat/e5-small-v2"]
)
def test_embeddings(name):
    expected = SentenceTransformer(str(fetch(name)), device="cpu").encode(MIXED_TEXTS, batch_size=1)
    for weight_format, least in (("stored", 0.9999), ("int8", 0.999)):
        with LLM(name, weight_format=weight_format) as llm:
            vectors = embed(llm, MIXED_TEXTS, truncate=True)
        assert least_cosine(vectors, expected) >= least
        assert np.linalg.norm(vectors, axis=1) == pytest.approx(np.linalg.norm(expected, axis=1), rel=0.02)


def test_scores_have_the_activation_that_the_files_name(marco):
    reference = CrossEncoder(str(fetch(MARCO)), device="cpu")
    for query, documents in ((QUERY, MIXED_TEXTS), (HARBOUR * 30, [QUERY, HARBOUR * 20, HARBOUR * 30, HARBOUR * 40])):
        expected = reference.predict([(query, document) for document in documents], batch_size=1)
        assert np.abs(expected).max() > 1  # so they are logits
        assert score(marco, query, documents, truncate=True) == pytest.approx(expected, abs=0.01)


def test_an_embedding_model_scores_by_cosine(minilm):
    vectors = embed(minilm, [QUERY, *MIXED_TEXTS[:5]])
    assert score(minilm, QUERY, MIXED_TEXTS[:5]) == pytest.approx(vectors[1:] @ vectors[0], abs=1e-6)
