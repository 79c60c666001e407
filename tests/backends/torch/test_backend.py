"""Choosing the device, sizing its memory, and graphs."""

import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import triton

from tests.support.adapters import save_adapter
from tests.support.gpu import ON_GPU, save_offline
from tokenmill import LLM, ModelLoadError, SamplingParams
from tokenmill.backends.backend import Chunk
from tokenmill.backends.torch import availability
from tokenmill.backends.torch.pools import Pools
from tokenmill.backends.torch.step import Bounds, build_step
from tokenmill.options import AdapterSource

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


@pytest.mark.parametrize(
    ("fault", "fix"), [("compiler", "name it in CC"), ("header", "python3-dev"), ("build", "check the C compiler")]
)
def test_auto_leaves_a_gpu_for_which_triton_cannot_compile(model, monkeypatch, tmp_path, caplog, fault, fix):
    monkeypatch.setattr(availability, "count_gpus", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(triton.runtime, "driver", type(triton.runtime.driver)())
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CC", "no-such-compiler" if fault == "compiler" else "false")
    if fault == "header":
        monkeypatch.setattr(availability.sysconfig, "get_path", lambda *_: tmp_path)
    with LLM(model) as llm:
        assert "device cpu" in llm._model.engine.backend.describe()
    assert fix in caplog.text


def test_auto_takes_the_gpu(model, on_cuda):
    with on_cuda(model, device="auto") as llm:
        assert "device cuda" in llm._model.engine.backend.describe()


def test_the_pool_takes_what_the_share_leaves(model, on_cuda, device):
    allowed = 2**29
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
    ("allowed", "options", "message"),
    [
        (1, {}, r"weights need .* `weight_format`.*`gpu_memory_utilization`"),
        (2**24, {}, r"CUDA graphs need .* `max_num_seqs`"),
        (2**29, {"max_num_batched_tokens": 2**24}, "lower `max_num_batched_tokens`"),
        (2**29, {"kv_cache_memory_bytes": 2**42}, r"`kv_cache_memory_bytes` is 4096.0 GiB.*lower it"),
    ],
)
def test_what_cannot_fit_names_the_options(model, on_cuda, device, allowed, options, message):
    share = {"kv_cache_memory_bytes": None, "gpu_memory_utilization": allowed / device.memory()[1]}
    with pytest.raises(ModelLoadError, match=message):
        on_cuda(model, **share | options)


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


def load_adapter(llm, folder):
    llm._model.adapters[folder.name] = llm._model.load_adapter(AdapterSource(folder))


def test_adapters_share_one_set_of_graphs_that_no_step_has_to_capture(model, on_cuda, device, monkeypatch, tmp_path):
    captures, capture = weakref.WeakKeyDictionary(), type(device).capture

    def counting(self, *arguments, **keywords):
        replay = partial(capture(self, *arguments, **keywords))
        captures[replay] = threading.current_thread()
        return replay

    monkeypatch.setattr(type(device), "capture", counting)
    targets = {"a": ["q_proj"], "b": ["down_proj"], "c": ["q_proj", "down_proj"]}
    for name, modules in targets.items():
        save_adapter(model, tmp_path / name, target_modules=modules)
    request = {"prompt_token_ids": [5]}, SamplingParams(seed=1, max_tokens=1, logprobs=1)
    with on_cuda(model, enable_prefix_caching=False) as llm:
        num_sizes, backend = len(captures), llm._model.engine.backend
        assert backend.footprint.weight_bytes - backend._weights.nbytes > 2 * num_sizes * 2**23
        load_adapter(llm, tmp_path / "a")
        [before] = llm.generate(*request, lora="a")
        load_adapter(llm, tmp_path / "b")
        ready = set(captures)
        load_adapter(llm, tmp_path / "c")
        assert llm.generate([request[0]] * 3, request[1], lora=["a", "b", "c"])[0].outputs == before.outputs
        assert set(captures) == ready
        assert list(captures.values()) == [threading.current_thread()] * 2 * num_sizes


@needs_gpu
def test_loading_an_adapter_disturbs_no_answer(model, on_cuda, tmp_path):
    save_adapter(model, tmp_path)
    request = [{"prompt_token_ids": [5]}] * 40, SamplingParams(seed=1, max_tokens=200, ignore_eos=True, logprobs=1)
    with on_cuda(model) as llm, ThreadPoolExecutor() as pool:
        [expected] = llm.generate(request[0][0], request[1])
        results = pool.submit(llm.generate, *request)
        load_adapter(llm, tmp_path)
        assert all(result.outputs == expected.outputs for result in results.result())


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
