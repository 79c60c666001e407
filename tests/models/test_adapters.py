"""LoRA adapters against peft, alone and in a batch."""

import random
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.adapters import save_adapter
from tests.support.checkpoints import (
    SMOL,
    copy,
    edit_json,
    median_difference,
    reference_model,
    save_random_llama,
    worst_error,
)
from tests.support.drafts import always_draft
from tests.support.families import save_family
from tests.support.gguf_files import write_gguf
from tests.support.native import TIERS
from tests.support.schedules import check_schedules
from tokenmill import LLM, InvalidInputError, ModelLoadError, SamplingParams
from tokenmill.checkpoint import adapter as reader

PROMPT = {"prompt_token_ids": random.Random(0).choices(range(3, 1000), k=60)}
SCORED = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True, logprobs=3, prompt_logprobs=3)
WEIGHTS = "adapter_model.safetensors"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def scored(model, adapter, prompt=PROMPT, **options):
    with LLM(model, lora_modules={"own": adapter}, **{"kv_cache_dtype": "f32"} | options) as llm:
        return llm.generate(prompt, SCORED, lora="own")[0]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("model"), "llama")


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    save_adapter(model, folder := tmp_path_factory.mktemp("adapter"))
    return folder


@pytest.fixture
def adapter(saved, tmp_path):
    return copy(saved, tmp_path / "adapter")


def edit_tensors(folder, edit):
    save_file(edit(load_file(folder / WEIGHTS)), folder / WEIGHTS)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        *((family, {}) for family in ("qwen2", "gemma3", "gemma4", "phi3", "glm4", "gpt2", "opt_350m", "qwen3_5")),
        ("qwen3_next", {"target_modules": [*ATTENTION, "in_proj_qkvz", "in_proj_ba", "out_proj"]}),
        ("deepseek_v3", {"target_modules": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]}),
        ("qwen4", {"target_modules": [*ATTENTION, "index_qk_proj", "input_mix_weight_down", "block_inject_weight"]}),
        ("lfm2", {"target_modules": ["in_proj", "out_proj", "w1", "q_proj"]}),
        ("nemotron_h", {"target_modules": ["in_proj", "up_proj", "o_proj"]}),
        ("gpt_oss", {"target_modules": ATTENTION}),
        ("llama", {"use_rslora": True, "r": 40, "lora_alpha": 3}),
        ("llama", {"rank_pattern": {"k_proj": 1, "layers.1.mlp.up_proj": 9}, "alpha_pattern": {r"^.*2\.mlp\..*": 20}}),
        ("llama", {"target_modules": ["v_proj", "lm_head"]}),
        ("olmo2", {"target_modules": ["down_proj", "lm_head"], "exclude_modules": ["model.layers.0.mlp.down_proj"]}),
        ("llama", {"target_modules": ATTENTION, "layers_to_transform": [2], "lora_dropout": 0.5}),
    ],
)
def test_logprobs_match_peft(tmp_path, family, config):
    model = save_family(tmp_path / "model", family)
    reference = save_adapter(model, tmp_path / "adapter", **config)
    result = scored(model, tmp_path / "adapter", max_num_batched_tokens=37)
    assert worst_error(result, reference) < 2e-3
    assert worst_error(result, reference_model(model)) > 0.1


def test_on_real_weights(tmp_path):
    reference = save_adapter(SMOL, tmp_path, spread=0.02, r=16, lora_alpha=32)
    assert worst_error(scored(SMOL, tmp_path, "The lighthouse keeper climbed the stairs"), reference) < 2e-3


@pytest.mark.parametrize("tier", TIERS)
def test_over_quantized_weights(model, saved, monkeypatch, tier):
    monkeypatch.setenv("TOKENMILL_ISA", tier)
    exact = scored(model, saved)
    with LLM(model, kv_cache_dtype="f32") as llm, LLM(model, weight_format="int8") as narrow:
        base, narrow_base = llm.generate(PROMPT, SCORED)[0], narrow.generate(PROMPT, SCORED)[0]
    error = median_difference(scored(model, saved, weight_format="int8"), exact)
    assert error < 2 * median_difference(narrow_base, base) < median_difference(exact, base) / 5


def test_over_a_gguf_file(tiny, tmp_path):
    reference = save_adapter(tiny, tmp_path / "adapter")
    write_gguf(tiny, tmp_path / "model.gguf")
    assert worst_error(scored(tmp_path / "model.gguf", tmp_path / "adapter"), reference) < 2e-3


@pytest.mark.parametrize(("family", "weight_format"), [("llama", "stored"), ("gemma4", "int4"), ("qwen3_5", "int8")])
def test_adapters_share_a_batch_whatever_the_schedule(tmp_path, family, weight_format):
    model = save_family(tmp_path / "model", family)
    save_adapter(model, tmp_path / "a")
    save_adapter(model, tmp_path / "b", seed=1, r=18, target_modules=["k_proj", "v_proj", "down_proj", "lm_head"])
    options = {"lora_modules": {name: tmp_path / name for name in "ab"}, "weight_format": weight_format}
    speculation = {"method": "draft_model", "model": model, "num_speculative_tokens": 2}
    check_schedules(model, random.Random(family), speculation, always_draft, **options)


def test_alpha_multiplies_the_adapters_own_scale(model, adapter):
    result = scored(model, {"path": adapter, "alpha": 0.5})
    edit_json(adapter / "adapter_config.json", lora_alpha=3.5)
    assert result.outputs == scored(model, adapter).outputs


def test_a_bare_file(model, adapter, tmp_path):
    expected, tensors = scored(model, adapter).outputs, load_file(adapter / WEIGHTS)
    assert scored(model, adapter / WEIGHTS).outputs == expected
    bare = shutil.copy(adapter / WEIGHTS, tmp_path / "bare.safetensors")
    assert scored(model, {"path": bare, "alpha": 7 / 5}).outputs == expected
    alphas = {name.partition(".lora")[0] + ".alpha": torch.tensor(7.0) for name in tensors}
    spelled = {
        name.replace("lora_A", "lora_down").replace("lora_B", "lora_up"): values for name, values in tensors.items()
    }
    save_file({name.removeprefix("base_model.model."): values for name, values in (spelled | alphas).items()}, bare)
    assert scored(model, bare).outputs == expected


def test_updates_to_a_vision_tower_leave_text_alone(model, adapter):
    expected = scored(model, adapter).outputs
    tower = {f"base_model.model.vision_tower.fc.lora_{half}.weight": torch.ones(5, 5) for half in "AB"}
    edit_tensors(adapter, lambda tensors: tensors | tower)
    assert scored(model, adapter).outputs == expected


@pytest.mark.parametrize(
    "change",
    [
        {"use_dora": True},
        {"modules_to_save": "lm_head"},
        {"lora_bias": True},
        {"init_lora_weights": "pissa_niter_4"},
        {"layer_replication": [[0, 2]]},
        {"alora_invocation_tokens": [5]},
        {"target_parameters": ["experts.down_proj"]},
        {"trainable_token_indices": [5]},
        {"peft_type": "IA3"},
        {"use_qalora": True},
        {"lora_alpha": "many"},
        {"alpha_pattern": {"(": 1}},
        {"rank_pattern": {"(.*)*x": 1}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_an_option_that_is_not_honoured_is_refused_by_name(model, adapter, change):
    edit_json(adapter / "adapter_config.json", **change)
    with pytest.raises(ModelLoadError, match=f"adapter_config.json: {next(iter(change))}"):
        scored(model, adapter)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({f"{QUERY}.lora_A.weight": torch.ones(5, 73)}, rf"{QUERY}.lora_A.weight has the shape \[5, 73\].*\[5, 72\]"),
        ({f"{QUERY}.lora_B.weight": torch.ones(7, 5)}, rf"{QUERY}.lora_B.weight has the shape \[7, 5\]"),
        ({f"{QUERY}.lora_A.weight": torch.ones(4, 72)}, f"{QUERY}.lora_A.weight has rank 4"),
        ({f"{QUERY}.lora_{half}.weight": torch.ones(4, 4) for half in "AB"}, f"gives rank 5 to {QUERY}.lora_A"),
        ({f"{QUERY}.lora_B.weight": None}, f"lacks the tensor .*{QUERY[17:]}.lora_B"),
        ({f"{QUERY}.lora_B.weight": torch.full((120, 5), torch.nan)}, f"{QUERY}.lora_B.weight is misshapen, or not"),
        ({f"{QUERY}.lora_B.weight": torch.ones(120, 5).int()}, f"{QUERY}.lora_B.weight is misshapen"),
        ({f"{QUERY}.base_layer.weight": torch.ones(120, 72)}, f"{QUERY}.base_layer.weight differs"),
        (
            {f"layers.9.mlp.up_proj.lora_{half}.weight": torch.ones(5, 5) for half in "AB"},
            "layers.9.mlp.up_proj.lora_A",
        ),
        ({"model.norm.weight": torch.ones(72)}, "model.norm.weight is not supported"),
        ({f"{QUERY}.lora_magnitude_vector": torch.ones(120)}, f"use_dora is not set.*{QUERY}.lora_magnitude_vector"),
        ({f"{QUERY}.base_layer.bias": torch.ones(120)}, f"{QUERY}.base_layer.bias is for a layer that has no bias"),
        (
            {f"model.embed_tokens.lora_embedding_{half}": torch.ones(5, 5) for half in "AB"},
            r"embed_tokens.lora_embedding_A has the shape \[5, 5\]",
        ),
    ],
)
def test_a_mismatch_names_the_tensor(model, adapter, change, message):
    edit_tensors(
        adapter, lambda tensors: {name: values for name, values in (tensors | change).items() if values is not None}
    )
    with pytest.raises(ModelLoadError, match=message):
        scored(model, adapter)


def test_files_that_cannot_be_read(model, adapter):
    (adapter / WEIGHTS).write_bytes((adapter / WEIGHTS).read_bytes()[:-9])
    with pytest.raises(ModelLoadError, match="truncated"):
        scored(model, adapter)
    (adapter / WEIGHTS).rename(adapter / "adapter_model.bin")
    with pytest.raises(ModelLoadError, match="pickled"):
        scored(model, adapter)
    for path, message in ((model, "adapter_config.json is missing"), (adapter / "absent", "does not exist")):
        with pytest.raises(ModelLoadError, match=message):
            scored(model, path)


def test_an_unknown_name(model, saved):
    with LLM(model, lora_modules={"own": saved}) as llm, pytest.raises(InvalidInputError, match=r"'other'.*one of own"):
        llm.generate(PROMPT, lora="other")


def test_keys_that_peft_ignores_or_only_trains_by(model, adapter, caplog):
    expected = scored(model, adapter).outputs
    training = {"loftq_config": {"loftq_bits": 4}, "corda_config": {"corda_method": "ipm"}, "merge_weights": True}
    edit_json(adapter / "adapter_config.json", init_lora_weights="nora", a_trainers_note=1, **training)
    assert scored(model, adapter).outputs == expected
    assert caplog.messages[-1].endswith("ignored as in PEFT: a_trainers_note")


@pytest.mark.parametrize("family", ["llama", "olmo2", "gpt2"])
def test_an_embedding_that_peft_saved_too_must_be_the_models(tmp_path, family):
    model, adapter = save_family(tmp_path / "model", family), tmp_path / "adapter"
    reference = save_adapter(model, adapter)
    reference.save_pretrained(adapter, save_embedding_layers=True)
    [name] = [name for name in load_file(adapter / WEIGHTS) if name.endswith(("embed_tokens.weight", "wte.weight"))]
    assert worst_error(scored(model, adapter), reference) < 2e-3
    trained = load_file(adapter / WEIGHTS)[name]
    trained[7] *= 1.02
    for changed, message in ((trained, "differs from the model's"), (trained.repeat(2, 1), "tokens were added")):
        edit_tensors(adapter, lambda tensors, changed=changed: tensors | {name: changed})
        with pytest.raises(ModelLoadError, match=f"{name} .*{message}"):
            scored(model, adapter)


def test_every_key_of_peft_is_read_harmless_or_refused():
    known = {*reader._KNOWN_KEYS, *reader._UNSUPPORTED_KEYS}
    assert peft.LoraConfig().to_dict().keys() - known == set()


def test_an_adapter_that_lies_beside_a_models_weights_is_named(model, adapter, caplog):
    shutil.copytree(model, adapter, dirs_exist_ok=True)
    with LLM(adapter):
        assert "adapter_model.safetensors is not applied" in caplog.text


def test_an_update_to_the_head_of_a_quantized_file(tmp_path):
    model = save_random_llama(tmp_path / "model", hidden_size=96, intermediate_size=128, head_dim=16)
    reference = save_adapter(model, tmp_path / "adapter", target_modules=["lm_head"])
    write_gguf(model, tmp_path / "model.gguf", "Q8_0")
    error = worst_error(scored(tmp_path / "model.gguf", tmp_path / "adapter"), reference)
    assert error < worst_error(scored(model, tmp_path / "adapter"), reference_model(model)) / 3


def test_an_adapter_with_a_name_of_its_own_from_a_compiled_model(model, adapter, tmp_path):
    expected = scored(model, adapter).outputs
    edit_tensors(adapter, lambda tensors: {f"_orig_mod.{name}": tensor for name, tensor in tensors.items()})
    assert scored(model, tmp_path).outputs == scored(model, adapter / "adapter_config.json").outputs == expected


def test_what_is_no_peft_adapter_or_no_model_is_called_what_it_is(model, adapter):
    for name, message in (("lora.gguf", "not a GGUF"), ("lora.bin", "pickled")):
        (adapter / name).write_bytes(b"0" * 100)
        with pytest.raises(ModelLoadError, match=message):
            scored(model, adapter / name)
        (adapter / name).unlink()
    with pytest.raises(ModelLoadError, match=r"is a PEFT adapter; give its base model.*`lora_modules`"):
        LLM(adapter)
