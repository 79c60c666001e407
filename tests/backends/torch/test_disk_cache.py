"""The GPU's blocks and recurrent states go to disk and back."""

import pytest

from tests.support.disk import CAP, PROMPT, use_own_disk
from tests.support.gpu import save_offline
from tokenmill import SamplingParams
from tokenmill.engine.cache.disk import tier


@pytest.mark.parametrize(("family", "layers"), [("gemma2", 3), ("qwen3_5", 4)])
def test_a_prefix_from_disk_gives_the_answer_that_it_gives_from_memory(on_cuda, tmp_path, monkeypatch, family, layers):
    use_own_disk(monkeypatch, tmp_path / "cache")
    monkeypatch.setattr(tier, "MIN_TOKENS", 32)  # the interpreter is slow
    model = save_offline(tmp_path / "model", family, num_hidden_layers=layers)
    request = {"prompt_token_ids": PROMPT[:40]}, SamplingParams(temperature=0, max_tokens=2, logprobs=3)
    with on_cuda(model, prefix_cache_disk=CAP) as llm:
        llm.generate(*request)
        [from_memory] = llm.generate(*request)
    with on_cuda(model, prefix_cache_disk=CAP) as llm:
        [from_disk] = llm.generate(*request)
    assert (from_disk.num_cached_tokens, from_disk.outputs) == (32, from_memory.outputs)
