"""Ranks on the CUDA backend. Interpreted ones meet over gloo, and those on GPUs over NCCL."""

import pytest

from tests.support.gpu import ON_GPU, save_offline
from tests.support.ranks import PROMPTS, SCORED, STAGES, TENSORS, differences, rows_of
from tokenmill import LLM, ModelLoadError
from tokenmill.backends.torch import availability
from tokenmill.engine.parallel import multiproc_executor as processes


@pytest.mark.parametrize(("family", "sizes"), [("gpt2", TENSORS), ("qwen3", STAGES)])
def test_ranks_match_the_cpu(tmp_path, monkeypatch, on_cuda, family, sizes):
    if not ON_GPU:
        monkeypatch.setattr(availability, "count_gpus", lambda: 2)
        monkeypatch.setattr(processes, "_RANK_MODULE", "tests.support.interpreted_rank")
    elif availability.count_gpus() < 2:
        pytest.skip("it needs two GPUs")
    with LLM(save_offline(tmp_path, family), device="cpu", kv_cache_dtype="f32") as llm:
        expected = rows_of(llm.generate(PROMPTS[1:], SCORED))
    with on_cuda(tmp_path, kv_cache_dtype="f32", **sizes) as llm:
        assert "device cuda" in llm._model.engine.backend.describe()
        together = llm.generate(PROMPTS[1:], SCORED)
        assert max(differences(rows_of(together), expected)) < 2e-3
        if ON_GPU:
            assert llm.generate(PROMPTS[-1], SCORED)[0].outputs == together[-1].outputs


def test_each_rank_needs_a_gpu(tmp_path, monkeypatch, on_cuda):
    monkeypatch.setattr(availability, "count_gpus", lambda: 1)
    with pytest.raises(ModelLoadError, match="2 ranks need a GPU each"):
        on_cuda(save_offline(tmp_path, "llama"), **TENSORS)
