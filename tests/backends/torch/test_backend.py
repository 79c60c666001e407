"""Choosing the device, sizing its memory, and graphs."""

import subprocess
import sys

import pytest
import torch

from tests.support.gpu import ON_GPU, save_offline
from tokenmill import LLM, ModelLoadError, SamplingParams
from tokenmill.backends.backend import Chunk
from tokenmill.backends.torch import availability
from tokenmill.backends.torch.pools import Pools
from tokenmill.backends.torch.step import Bounds, build_step

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_offline(tmp_path_factory.mktemp("model"), "qwen3", num_hidden_layers=1)


def test_the_cpu_never_imports_torch(model):
    device = "cpu" if ON_GPU else "auto"
    program = (
        f"import sys, tokenmill; tokenmill.LLM(sys.argv[1], device={device!r}).generate('Hi'); print(*sys.modules)"
    )
    modules = subprocess.run([sys.executable, "-c", program, model], capture_output=True, text=True).stdout.split()
    assert "tokenmill.backends.cpu" in modules
    assert not {"torch", "triton"} & set(modules)


def test_a_gpu_without_the_extra(model, monkeypatch, caplog):
    monkeypatch.setattr(availability, "count_gpus", lambda: 1)
    monkeypatch.setattr(availability, "find_spec", lambda _: None)
    with pytest.raises(ModelLoadError, match=r'device cuda is not available.*pip install ".\[cuda\]"'):
        LLM(model, device="cuda")
    with LLM(model) as llm:
        assert "device cpu" in llm._model.engine.backend.describe()
    assert "running on the CPU, though there is a GPU" in caplog.text


def test_auto_takes_the_gpu(model, on_cuda):
    with on_cuda(model, device="auto") as llm:
        assert "device cuda" in llm._model.engine.backend.describe()


def test_the_pool_takes_what_the_share_leaves(model, on_cuda, device):
    allowed = 2**28
    with on_cuda(model, gpu_memory_utilization=allowed / device.memory()[1], kv_cache_memory_bytes=None) as llm:
        engine = llm._model.engine
        footprint = engine.backend.footprint
        pool = engine.stats().kv_tokens // 16 * footprint.block_bytes
    step = 2048 * footprint.bytes_per_token + 256 * footprint.bytes_per_output
    assert 0 <= allowed - footprint.weight_bytes - step - pool <= footprint.block_bytes + 1


def test_a_given_size_overrides_the_share(model, on_cuda, caplog):
    with on_cuda(model, gpu_memory_utilization=1e-9, kv_cache_memory_bytes=None, kv_cache_tokens=640) as llm:
        assert llm._model.engine.stats().kv_tokens == 640
    assert "`gpu_memory_utilization` has no effect" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu_memory_utilization": 1e-9}, r"weights need .* `weight_format`.*`gpu_memory_utilization`"),
        ({"gpu_memory_utilization": 0.01, "max_num_batched_tokens": 2**24}, "lower `max_num_batched_tokens`"),
        ({"kv_cache_memory_bytes": 2**42}, r"`kv_cache_memory_bytes` is 4096.0 GiB.*lower it"),
    ],
)
def test_what_cannot_fit_names_the_options(model, on_cuda, options, message):
    with pytest.raises(ModelLoadError, match=message):
        on_cuda(model, **{"kv_cache_memory_bytes": None} | options)


def test_memory_that_runs_out_all_the_same(model, on_cuda, monkeypatch):
    def take_too_much(*_):
        if ON_GPU:
            torch.empty(2**42, device="cuda")
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Pools, "allocate", take_too_much)
    with pytest.raises(ModelLoadError, match=r"ran out of memory.*`gpu_memory_utilization`.*`max_num_seqs`"):
        on_cuda(model)


@needs_gpu
def test_closing_gives_the_memory_back(model, on_cuda):
    with on_cuda(model, kv_cache_memory_bytes=2**30) as llm:
        llm.generate("Hi", SamplingParams(max_tokens=3))
        assert torch.cuda.memory_reserved() > 2**30
    assert torch.cuda.memory_reserved() < 2**29


def test_a_padded_graph_gives_what_each_sequence_gets_alone(tmp_path, on_cuda):
    save_offline(tmp_path, "qwen3_5", num_hidden_layers=4, linear_num_value_heads=2, linear_value_head_dim=8)
    prompts = [{"prompt_token_ids": ids} for ids in ([5], [6, 7], [8])]
    params = SamplingParams(seed=1, max_tokens=2, ignore_eos=True, logprobs=1)
    with on_cuda(tmp_path) as llm:
        together = [result.outputs for result in llm.generate(prompts, params)]
        llm._model.engine.backend._graphs = None
        assert [llm.generate(prompt, params)[0].outputs for prompt in prompts] == together


@pytest.mark.parametrize(
    "wrong",
    [
        {"tokens": [100]},
        {"tokens": [-5]},
        {"first_position": 32},
        {"first_position": 16},
        {"num_outputs": 2},
        {"tables": [[3]]},
        {"tables": [[0], [1]]},
        {"states": [(1, 2)]},
    ],
)
def test_an_index_out_of_range_never_reaches_the_device(wrong):
    sound, bounds = Chunk([99], 0, 1, [[2]], [(1, 1)]), Bounds(100, 32, samples=4, blocks=3, slots=2, num_tables=1)
    assert build_step([sound], bounds, torch.tensor).tokens.tolist() == [99]
    with pytest.raises(ValueError, match=r"out of range|do not cover"):
        build_step([sound._replace(**wrong)], bounds, torch.tensor)
