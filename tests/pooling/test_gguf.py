"""GGUF files that llama.cpp's converter wrote: recorded tiny ones, and published models where it is installed."""

import json

import numpy as np
import pytest

from tests.support import converter
from tests.support.gguf_files import rewrite
from tests.support.llama_cpp import needs_llama_cpp
from tests.support.native import HAS_WIDE_ACTIVATIONS
from tests.support.pooling import MINILM, MIXED_TEXTS, embed, least_cosine, score
from tests.support.record_pooling import QUERY, RECORDED, TEXTS
from tokenmill import LLM, ModelLoadError
from tokenmill.checkpoint.hub.cache import fetch

EXPECTED = json.loads((RECORDED / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED)
def test_a_converted_checkpoint_matches_its_source(caplog, name):
    embeds = not name.endswith("reranker")
    with LLM(RECORDED / f"{name}.gguf", kv_cache_dtype="f32", pooler_config={"use_activation": embeds}) as llm:
        results = embed(llm, TEXTS) if embeds else score(llm, QUERY, TEXTS)
    assert results == pytest.approx(np.array(EXPECTED[name]), abs=1e-5)
    assert not [record for record in caplog.records if record.name.startswith("tokenmill")]


@pytest.mark.parametrize(
    ("name", "keys", "dropped", "message"),
    [
        ("bert", {"bert.attention.causal": True}, None, "bert.attention.causal is not supported"),
        ("bert", {"bert.pooling_type": 4}, None, "cls.output.weight is missing"),
        ("bert", {"bert.pooling_type": 9}, None, "pooling_type must be"),
        ("roberta_reranker", {}, "cls.weight", "left out this reranker's pooler"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, name, keys, dropped, message):
    def edit(metadata, tensors):
        metadata |= keys
        tensors.pop(dropped, None)

    with pytest.raises(ModelLoadError, match=message):
        LLM(rewrite(RECORDED / f"{name}.gguf", tmp_path / "m.gguf", edit))


@needs_llama_cpp
def test_published_models(tmp_path, minilm):
    converter.convert([(fetch(MINILM), tmp_path / f"{kind}.gguf", kind) for kind in ("f32", "q8_0")])
    expected = minilm.embed(MIXED_TEXTS, truncate=True)
    rewrite(tmp_path / "q8_0.gguf", tmp_path / "widened.gguf")  # the same values, with no rounding of activations
    for kind, least in (("f32", 0.99999), ("widened", 0.9995), ("q8_0", 0.999 if HAS_WIDE_ACTIVATIONS else 0.998)):
        with LLM(tmp_path / f"{kind}.gguf", max_model_len=256) as llm:
            results = llm.embed(MIXED_TEXTS, truncate=True)
        assert [result.prompt_token_ids for result in results] == [result.prompt_token_ids for result in expected]
        vectors = (np.array([result.outputs.embedding for result in side]) for side in (results, expected))
        assert least_cosine(*vectors) > least
