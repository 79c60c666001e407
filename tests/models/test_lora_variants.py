"""DoRA, trained biases, PiSSA, OLoRA and changed embeddings, against what peft loads from the same files."""

import random
import warnings

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.adapters import save_adapter
from tests.support.checkpoints import median_difference, reference_model, save_random_llama, worst_error
from tests.support.drafts import always_draft
from tests.support.families import save_family
from tests.support.gguf_files import write_gguf
from tests.support.native import TIERS
from tests.support.schedules import check_schedules
from tokenmill import LLM, ModelLoadError, SamplingParams
from tokenmill.backends.cpu import _native
from tokenmill.checkpoint.adapter import open_adapter
from tokenmill.checkpoint.config import Config
from tokenmill.options import AdapterSource
from tokenmill.resources import reserve_pages

PROMPT = {"prompt_token_ids": random.Random(0).choices(range(3, 1000), k=60)}
SCORED = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True, logprobs=3, prompt_logprobs=3)
DORA, WHOLE = {"use_dora": True}, {"modules_to_save": ["embed_tokens", "lm_head"]}
EMBEDDING = {"target_modules": ["embed_tokens", "q_proj"]}
EVERYTHING = {"target_modules": ["embed_tokens", "k_proj", "down_proj"], "bias": "all", "modules_to_save": ["lm_head"]}
EVERYTHING |= DORA


def scored(model, adapter, **options):
    with LLM(model, lora_modules={"own": adapter}, kv_cache_dtype="f32", **options) as llm:
        return llm.generate(PROMPT, SCORED, lora="own")[0]


def loaded_by_peft(model, adapter):
    with warnings.catch_warnings(action="ignore"):  # of tied heads, and of the layout of GPT-2's matrices
        return peft.PeftModel.from_pretrained(reference_model(model), adapter).eval()


def edit_tensor(adapter, ending, edit):
    tensors = load_file(path := adapter / "adapter_model.safetensors")
    name = next(name for name in tensors if name.endswith(ending))
    save_file(tensors | {name: edit(tensors[name])}, path)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        *((family, DORA) for family in ("llama", "qwen2", "phi3", "glm4", "gpt2", "qwen3_5")),
        ("llama", DORA | {"use_rslora": True, "target_modules": ["v_proj", "lm_head"]}),
        ("qwen2", {"lora_bias": True}),
        ("phi3", {"lora_bias": True}),
        ("qwen2", {"bias": "all", "target_modules": ["q_proj"]}),
        ("mistral", {"bias": "all"}),
        ("gpt2", {"bias": "lora_only", "lora_bias": True}),
        ("glm4", DORA | {"bias": "lora_only"}),
        *((family, {"init_lora_weights": start}) for family in ("phi3", "gpt2") for start in ("pissa", "olora")),
        ("glm4", DORA | {"init_lora_weights": "pissa", "rank_pattern": {"k_proj": 2}}),
        ("llama", EMBEDDING | {"init_lora_weights": "olora", "use_rslora": True}),
        *((family, EMBEDDING) for family in ("llama", "olmo2", "gemma3", "gemma4", "granite", "opt_350m")),
        ("gpt2", {"target_modules": ["wte"]}),
        ("gemma3", EMBEDDING | {"ensure_weight_tying": True}),
        ("llama", EMBEDDING | DORA),
        *((family, WHOLE) for family in ("llama", "olmo2", "gemma3")),
        *(("gemma3", {"modules_to_save": [name]}) for name in ("embed_tokens", "lm_head")),
        *(("gemma3", {"modules_to_save": [name], "ensure_weight_tying": True}) for name in ("embed_tokens", "lm_head")),
        ("qwen2", EVERYTHING),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_logprobs_match_peft(tmp_path, family, config):
    model = save_family(tmp_path / "model", family)
    save_adapter(model, tmp_path / "adapter", **config)
    result = scored(model, tmp_path / "adapter", max_num_batched_tokens=37)
    assert worst_error(result, loaded_by_peft(model, tmp_path / "adapter")) < 2e-3
    assert worst_error(result, reference_model(model)) > 0.1


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("model"), "qwen2")


@pytest.fixture
def adapter(model, tmp_path):
    save_adapter(model, tmp_path, **EVERYTHING)
    return tmp_path


@pytest.mark.parametrize("tier", TIERS)
def test_over_quantized_weights(model, adapter, monkeypatch, tier):
    monkeypatch.setenv("TOKENMILL_ISA", tier)
    with LLM(model, kv_cache_dtype="f32") as llm, LLM(model, weight_format="int8", kv_cache_dtype="f32") as narrow:
        base, narrow_base = llm.generate(PROMPT, SCORED)[0], narrow.generate(PROMPT, SCORED)[0]
    error = median_difference(scored(model, adapter, weight_format="int8"), scored(model, adapter))
    assert error < 2 * median_difference(narrow_base, base)


@pytest.mark.parametrize("weight_format", ["stored", "int8"])
def test_variants_share_a_batch_whatever_the_schedule(model, tmp_path, weight_format):
    save_adapter(model, tmp_path / "a", **EVERYTHING)
    save_adapter(model, tmp_path / "b", seed=1, modules_to_save=["embed_tokens"])
    options = {"lora_modules": {name: tmp_path / name for name in "ab"}, "weight_format": weight_format}
    speculation = {"method": "draft_model", "model": model, "num_speculative_tokens": 2}
    check_schedules(model, random.Random(weight_format), speculation, always_draft, **options)


def test_alpha_multiplies_the_whole_change(tmp_path):
    model = save_family(tmp_path / "model", "olmo2")
    save_adapter(model, tmp_path / "adapter", init_lora_weights="pissa", **DORA | WHOLE)
    halfway, merged = reference_model(model), loaded_by_peft(model, tmp_path / "adapter").merge_and_unload()
    for name, values in halfway.named_parameters():
        values.data = (values.data + merged.get_parameter(name).data) / 2
    assert worst_error(scored(model, {"path": tmp_path / "adapter", "alpha": 0.5}), halfway) < 2e-3


def test_an_adapter_in_memory_keeps_all_its_tensors(model, adapter):
    stored = open_adapter(AdapterSource(adapter), Config("", {}))
    with LLM(model, lora_modules={"own": adapter}) as llm:
        llm._model.adapters["held"] = llm._model.engine.load_adapter(stored.in_memory())
        from_file, held = llm.generate([PROMPT] * 2, SCORED, lora=["own", "held"])
    assert held.outputs == from_file.outputs


@pytest.mark.parametrize(
    ("ending", "edit", "message"),
    [
        ("k_proj.lora_magnitude_vector", lambda values: values[1:], "lora_magnitude_vector has the shape"),
        ("k_proj.lora_magnitude_vector", lambda values: values * torch.inf, "not all finite"),
        ("v_proj.bias", lambda values: values[1:], "v_proj.bias has the shape"),
        ("lm_head.weight", lambda values: values.repeat(2, 1), "lm_head.weight .*tokens were added"),
    ],
)
def test_a_mismatch_names_the_tensor(model, adapter, ending, edit, message):
    edit_tensor(adapter, ending, edit)
    with pytest.raises(ModelLoadError, match=message):
        scored(model, adapter)


def test_the_trained_biases_of_norms_are_refused(tmp_path):
    model = save_family(tmp_path / "model", "gpt2")
    save_adapter(model, tmp_path / "adapter", bias="all")
    with pytest.raises(ModelLoadError, match=r"ln_.\.bias .*such as a norm.*merge"):
        scored(model, tmp_path / "adapter")


def test_pissa_is_refused_over_a_quantized_file(tmp_path):
    model = save_random_llama(tmp_path / "model", hidden_size=96, intermediate_size=128, head_dim=16)
    save_adapter(model, tmp_path / "adapter", init_lora_weights="pissa")
    write_gguf(model, tmp_path / "model.gguf", "Q8_0")
    with pytest.raises(ModelLoadError, match="pissa, which needs the model's unquantized weights"):
        scored(tmp_path / "model.gguf", tmp_path / "adapter")


def test_the_program_checks_the_shapes_that_it_is_given(model, adapter):
    with LLM(model, lora_modules={"own": adapter}) as llm:
        backend, packed = llm._model.engine.backend, llm._model.adapters["own"].weights
        program, (embedding, site) = backend._program, next(iter(backend._sites.items()))
        width = embedding.weight.shape[0]
        with pytest.raises(ValueError, match="do not fit"):
            program.rescale(packed, site, np.ones(width + 1, np.float32), np.ones(width + 1, np.float32))
        f32, words = _native.Format.f32, np.zeros(2 * (width + -width % _native.GROUP), np.uint32)
        table = _native.Matrix(np.frombuffer(reserve_pages(_native.packed_bytes(f32, 8, 2)), np.uint8), f32, 8, 2)
        with pytest.raises(ValueError, match="does not fit"):
            _native.Adapter(program, [(site, table, words, False)])
