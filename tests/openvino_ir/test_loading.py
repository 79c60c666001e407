"""What each option becomes, and what is refused at load."""

import os
import sys
from pathlib import Path

import pytest

from tests.support import checkpoints
from tests.support.commands import tokenmill
from tokenmill import LLM, ContextLengthError, GenerationError, InvalidInputError, ModelLoadError, SamplingParams
from tokenmill.checkpoint.config import Config
from tokenmill.engine.request import Request
from tokenmill.openvino import dispatcher, process
from tokenmill.openvino.plan import make_plan
from tokenmill.openvino.request import check_request
from tokenmill.options import Options

NGRAM = {"method": "ngram", "num_speculative_tokens": 3}


def plan(**options):
    config = Config("config.json", {"vocab_size": 100, "max_position_embeddings": 4096})
    return make_plan(Path("model"), config, options.get("draft_source_model"), Options(**options))


def test_options_reach_the_scheduler_and_the_plugin():
    made = plan(
        max_num_seqs=7,
        max_num_batched_tokens=99,
        enable_chunked_prefill=False,
        enable_prefix_caching=False,
        kv_cache_memory_bytes=2**31,
        kv_cache_dtype="u8",
        threads=3,
        plugin_config={"CACHE_DIR": "cache"},
    )
    assert made.model.device == "CPU"
    assert made.model.properties == {"CACHE_DIR": "cache", "KV_CACHE_PRECISION": "u8", "INFERENCE_NUM_THREADS": 3}
    assert made.model.scheduler == {
        "max_num_seqs": 7,
        "max_num_batched_tokens": 99,
        "dynamic_split_fuse": False,
        "enable_prefix_caching": False,
        "cache_size": 2,
    }
    assert made.limits.max_prompt_tokens == 99


def test_prefixes_are_cached_only_with_chunked_prefill():
    assert plan().model.scheduler["enable_prefix_caching"]
    assert not plan(enable_chunked_prefill=False).model.scheduler["enable_prefix_caching"]


def test_a_draft_inherits_what_its_options_leave_out():
    made = plan(draft_source_model="draft", max_num_seqs=7, draft_options={"target_device": "GPU", "max_num_seqs": 5})
    assert (made.draft.device, made.draft.properties) == ("GPU", {})
    assert made.draft.scheduler == made.model.scheduler | {"max_num_seqs": 5}


def test_an_npu_is_stateful_with_fixed_shapes():
    made = plan(target_device="NPU", max_prompt_len=512, max_model_len=2048)
    assert (made.model.scheduler, made.max_num_seqs, made.limits.max_model_len) == (None, 1, 2048)
    assert made.model.properties == {
        "MAX_PROMPT_LEN": 512,
        "MIN_RESPONSE_LEN": 1536,
        "NPUW_LLM_ENABLE_PREFIX_CACHING": True,
    }
    with pytest.raises(ContextLengthError, match="the NPU takes 1024"):
        check_request(Request("", [0] * 1025, SamplingParams(), frozenset(), False), plan(target_device="NPU"))


@pytest.mark.parametrize(
    ("field", "options"),
    [
        ("device", {"device": "cuda"}),
        ("device", {"device": "cpu", "target_device": "GPU"}),
        ("weight_format", {"weight_format": "int8"}),
        ("gpu_memory_utilization", {"gpu_memory_utilization": 0.5}),
        ("max_model_len", {"max_model_len": 4097}),
        ("kv_cache_memory_bytes", {"kv_cache_memory_bytes": 2**20}),
        ("kv_cache_dtype", {"kv_cache_dtype": "u8", "plugin_config": {"KV_CACHE_PRECISION": "f16"}}),
        ("speculative_config", {"speculative_config": {"method": "mtp"}}),
        ("draft_options", {"draft_options": {"max_num_seqs": 2}}),
        ("pipeline_type", {"pipeline_type": "LM_CB", "target_device": "NPU"}),
        ("lora_modules", {"lora_modules": {"a": "a"}, "pipeline_type": "LM_CB"}),
        ("lora_modules", {"lora_modules": {"a": "a"}, "speculative_config": NGRAM}),
    ],
)
def test_options_that_openvino_cannot_follow(field, options):
    with pytest.raises(InvalidInputError) as caught:
        plan(**options)
    assert caught.value.field == field


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_device": "GPU"}, "target_device is GPU.*optimum-cli export openvino"),
        ({"plugin_config": {"NUM_STREAMS": 1}}, "plugin_config is for OpenVINO IR"),
        ({"draft_options": {"max_num_seqs": 2}}, "draft_options is for OpenVINO IR"),
    ],
)
def test_other_models_refuse_openvinos_options(source, options, message):
    with pytest.raises(InvalidInputError, match=message):
        LLM(source, **options)


def test_lm_runs_one_sequence_on_our_engine(source):
    with LLM(source, pipeline_type="LM", target_device="CPU") as llm:
        stream = llm.stream("One", SamplingParams(n=3, ignore_eos=True))
        assert {next(stream).index for _ in range(9)} == {0}
        stream.close()


def test_vision_pipelines_need_vision(source, ir):
    for model in (source, ir):
        with pytest.raises(InvalidInputError, match="is VLM_CB, but the model's files have no vision; use LM_CB"):
            LLM(model, pipeline_type="VLM_CB")


def test_a_draft_must_be_of_the_models_kind(source, ir, folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    for model, draft, fix in (
        (ir, source, "export the draft"),
        (source, ir, "as safetensors"),
        (ir, folder, "pickled"),
    ):
        with pytest.raises(ModelLoadError, match=fix):
            LLM(model, draft_source_model=draft)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", None, "has no tokenizer.json.*copy it"),
        ("openvino_model.bin", None, "openvino_model.bin is missing"),
        ("openvino_model.bin", "version https://git-lfs", "Git LFS pointer"),
        ("openvino_model.bin", "cut", "OpenVINO cannot load"),
    ],
)
def test_damaged_folders(ir, tmp_path, name, content, message):
    path = checkpoints.copy(ir, tmp_path / "model") / name
    path.write_text(content) if content else path.unlink()
    with pytest.raises(ModelLoadError, match=message):
        LLM(path.parent)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_device": "GPU.9"}, "the device GPU.9 is absent; set `target_device` to CPU"),
        ({"target_device": "AUTO:GPU.9,CPU"}, "the device GPU.9 is absent"),
        ({"plugin_config": {"NO_SUCH_KEY": 1}}, "NO_SUCH_KEY"),
    ],
)
def test_what_openvino_refuses_is_one_line(ir, options, message):
    with pytest.raises(ModelLoadError, match=message) as caught:
        LLM(ir, **options)
    assert "\n" not in str(caught.value)


def test_without_the_extra(ir, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino_genai", None)
    with pytest.raises(ModelLoadError, match=r'pip install "\.\[openvino\]"'):
        LLM(ir)


def test_the_commands(ir):
    done = tokenmill("run", ir, "--prompt", "One", "--max-tokens", 4)
    assert done.returncode == 0
    assert "continuous batching" in done.stderr
    assert "completion_tokens=4" in done.stderr
    done = tokenmill("bench", ir)
    assert done.returncode == 1
    assert "bench cannot time" in done.stderr


def test_the_cache_of_compiled_models_is_its_owners_alone(open_ir, tmp_path):
    cache = tmp_path / "compiled"
    with open_ir(plugin_config={"CACHE_DIR": str(cache)}, pipeline_type="LM"):
        assert any(cache.iterdir())
    assert cache.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(("pipeline_type", "drafts"), [("LM", False), ("LM_CB", False), ("LM_CB", True)])
def test_a_loaded_model_needs_none_of_its_files(ir, tmp_path, pipeline_type, drafts):
    folder, params = checkpoints.copy(ir, tmp_path / "model"), SamplingParams(temperature=0, max_tokens=4)
    with LLM(folder, pipeline_type=pipeline_type, draft_source_model=folder if drafts else None, threads=1) as llm:
        expected = llm.generate("Hi", params)[0].outputs
        for path in folder.iterdir():
            os.truncate(path, 0)
        assert llm.generate("Hi", params)[0].outputs == expected


@pytest.mark.parametrize("damage", [lambda path: os.truncate(path, 100), lambda path: os.utime(path, (0, 0))])
def test_no_worker_serves_files_that_changed_after_the_load_began(ir, tmp_path, monkeypatch, damage):
    def damage_then_start(module):
        damage(folder / "openvino_model.bin")
        return start(module)

    folder, start = checkpoints.copy(ir, tmp_path / "first"), process.start_child
    with LLM(folder, threads=1) as llm:
        monkeypatch.setattr(process, "start_child", damage_then_start)
        llm._model.engine.reset_prefix_cache()  # which takes a new worker
        with pytest.raises(GenerationError, match=r"openvino_model\.bin changed"):
            llm.generate("Hi")
    folder = checkpoints.copy(ir, tmp_path / "second")
    with pytest.raises(ModelLoadError, match=r"openvino_model\.bin changed"):
        LLM(folder)


def test_only_an_unexpected_failure_of_the_worker_has_its_traceback_in_the_log(ir, caplog, monkeypatch):
    with pytest.raises(ModelLoadError, match="absent"):
        LLM(ir, target_device="GPU.99")
    assert "Traceback" not in caplog.text
    monkeypatch.setattr(dispatcher, "generation_config", lambda *_: {"no_such_field": object})
    with LLM(ir, threads=1) as llm, pytest.raises(GenerationError, match="OpenVINO failed"):
        llm.generate("Hi")
    assert "worker/batching.py" in caplog.text
