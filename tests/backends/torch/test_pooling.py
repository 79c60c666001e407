"""Models that embed and score on the CUDA backend, against the CPU's."""

import pytest

from tests.support.gpu import ON_GPU
from tests.support.pooling import CLASSIFIER, POOLING_FAMILIES, embed, letters, save_family, score
from tokenmill import LLM

TEXTS = [letters(count) for count in ((1, 30, 61, 120) if ON_GPU else (1, 30))]
DEPTH = {"num_hidden_layers": 2}


@pytest.mark.parametrize("family", POOLING_FAMILIES if ON_GPU else ["modernbert"])
def test_embeddings_match_the_cpu_s_and_repeat(tmp_path, on_cuda, family):
    save_family(tmp_path, family, **{} if ON_GPU else DEPTH)
    with on_cuda(tmp_path, task="embed", kv_cache_dtype="f32") as llm:
        vectors = embed(llm, TEXTS)
        assert (embed(llm, TEXTS[-1]) == vectors[-1]).all()
    with LLM(tmp_path, task="embed", kv_cache_dtype="f32", device="cpu") as llm:
        assert vectors == pytest.approx(embed(llm, TEXTS), abs=2e-4)


def test_a_pair_s_score_matches_the_cpu_s(tmp_path, on_cuda):
    save_family(tmp_path, "bert", CLASSIFIER, **DEPTH)
    with on_cuda(tmp_path, kv_cache_dtype="f32") as gpu, LLM(tmp_path, kv_cache_dtype="f32", device="cpu") as cpu:
        assert score(gpu, "a b", TEXTS) == pytest.approx(score(cpu, "a b", TEXTS), abs=2e-4)
