import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.checkpoints import edit_json
from tests.support.gguf_files import write_gguf
from tokenmill import LLM, ModelLoadError, SamplingParams
from tokenmill.checkpoint.opening import open_checkpoint
from tokenmill.checkpoint.safetensors import read_safetensors
from tokenmill.options import Options

WEIGHTS = "model.safetensors"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
PARAMS = SamplingParams(temperature=0, max_tokens=3, logprobs=1)


def cut(path, length):
    path.write_bytes(path.read_bytes()[:length])


def config(**keys):
    return lambda folder: edit_json(folder / "config.json", **keys)


def index(shard):
    def change(folder):
        (folder / WEIGHTS).rename(folder / "part-1.safetensors")
        edit_json(folder / f"{WEIGHTS}.index.json", weight_map={"a": "part-1.safetensors", "b": shard})

    return change


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "config.json").unlink(), "config.json is missing"),
        (lambda f: (f / "tokenizer.json").unlink(), "tokenizer.json is missing"),
        (lambda f: (f / WEIGHTS).unlink(), "has no model.safetensors"),
        (lambda f: (f / WEIGHTS).rename(f / "pytorch_model.bin"), "pickled"),
        (lambda f: cut(f / WEIGHTS, -1), "is truncated"),
        (lambda f: cut(f / WEIGHTS, 100), "is truncated"),
        (lambda f: cut(f / WEIGHTS, 0), "is empty"),
        (lambda f: cut(f / "config.json", 50), "config.json is not valid JSON"),
        (lambda f: cut(f / "tokenizer.json", 5000), "tokenizer.json cannot be read"),
        (lambda f: (f / WEIGHTS).write_text(POINTER), "git lfs pull"),
        (lambda f: (f / "tokenizer.json").write_text(POINTER), "git lfs pull"),
        (lambda f: (f / WEIGHTS).write_text("<html>Not found</html>"), "not a safetensors file"),
        (lambda f: (f / "config.json").write_text("{}", encoding="utf-16"), "not UTF-8"),
        (lambda f: (f / "config.json").write_text("[" * 100_000), "not valid JSON"),
        (index("part-2.safetensors"), "part-2.safetensors is missing"),
        (index("../elsewhere.safetensors"), "same folder"),
        (config(num_hidden_layers=10**7), "lacks the tensor model.layers.2"),
        (config(tie_word_embeddings=False), "lacks the tensor lm_head.weight"),
        (config(intermediate_size=101), r"gate_proj.weight has the shape \[100, 72\].*\[101, 72\]"),
        (config(architectures=["OwnLlamaForCausalLM"], auto_map={"AutoModel": "own.Model"}), "'OwnLlama.*not supp"),
        (config(architectures=["MambaForCausalLM"]), "'MambaForCausalLM' is not supported.*LlamaForCausalLM"),
        (config(hidden_size=None), "hidden_size is missing"),
        (config(hidden_size="72"), "hidden_size must be an integer"),
        (config(hidden_act="xielu"), "hidden_act"),
        (config(num_key_value_heads=4), "multiple of num_key_value_heads"),
        (config(quantization_config={"quant_method": "awq"}), "quantization_config"),
    ],
)
def test_a_damaged_folder_gives_one_line_that_names_the_cause(folder, damage, message):
    damage(folder)
    with pytest.raises(ModelLoadError, match=message) as caught:
        LLM(folder)
    assert "\n" not in str(caught.value)


def test_a_path_that_is_no_folder(folder):
    with pytest.raises(ModelLoadError, match="does not exist"):
        LLM(str(folder / "absent"))
    with pytest.raises(ModelLoadError, match="or the folder that holds"):
        LLM(folder / WEIGHTS)


def test_files_saved_on_windows_read_the_same(tiny, folder):
    for path in folder.glob("*.json"):
        path.write_text(f"\n{path.read_text()}\n\n", encoding="utf-8-sig", newline="\r\n")
    with LLM(tiny) as clean, LLM(folder) as resaved:
        assert resaved.generate("Hi", PARAMS)[0].outputs == clean.generate("Hi", PARAMS)[0].outputs


def test_tensors_that_the_config_leaves_out_are_reported(folder, caplog):
    edit_json(folder / "config.json", num_hidden_layers=1)
    LLM(folder).close()
    assert "no use to 9 of the tensors" in caplog.text


def resaved(rename):
    def change(folder):
        tensors = safetensors.torch.load_file(folder / WEIGHTS)
        safetensors.torch.save_file({rename(name): tensor.clone() for name, tensor in tensors.items()}, folder / "new")
        (folder / "new").replace(folder / WEIGHTS)

    return change


def moved(name, weight_map=None, copies=()):
    def change(folder):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / WEIGHTS).rename(folder / name)
        for copy in copies:
            shutil.copy(folder / name, folder / copy)
        if weight_map:
            edit_json(folder / f"{WEIGHTS}.index.json", weight_map=weight_map)

    return change


def repeated_in_another_shard(folder):
    tensors = safetensors.torch.load_file(folder / WEIGHTS)
    stale = {"model.norm.weight": tensors["model.norm.weight"] * 0, "rotary.inv_freq": tensors["model.norm.weight"] * 1}
    safetensors.torch.save_file(stale, folder / "b.safetensors")
    moved("a.safetensors", dict.fromkeys(tensors, "a.safetensors") | {"rotary.inv_freq": "b.safetensors"})(folder)


ONLY_SHARD = "model-00001-of-00001.safetensors"
PUBLISHED = {
    "compiled": resaved(lambda name: f"_orig_mod.{name}"),
    "DDP": resaved(lambda name: "module." + name.replace(".mlp.", "._checkpoint_wrapped_module.mlp.")),
    "only the head of a tied pair": resaved(lambda name: name.replace("model.embed_tokens", "lm_head")),
    "FSDP's class": config(architectures=["FSDPLlamaForCausalLM"]),
    "a trainer's subclass": config(architectures=["PatchedLlamaForCausalLM"]),
    "the body's class": config(architectures=["LlamaModel"]),
    "a stale index": moved(ONLY_SHARD, {"a": "model-00001-of-00009.safetensors"}),
    "shards in a subfolder": moved("weights/a.safetensors", {"a": "./weights/a.safetensors"}),
    "a second copy": moved(ONLY_SHARD, copies=["consolidated.safetensors"]),
    "other files": moved("mine.safetensors", copies=["._mine.safetensors", "optimizer.safetensors", "a.gguf"]),
    "a repeated tensor": repeated_in_another_shard,
}


@pytest.mark.parametrize("change", PUBLISHED.values(), ids=PUBLISHED)
def test_a_folder_as_publishers_save_it_gives_the_same_answer(tiny, folder, caplog, change):
    change(folder)
    with LLM(tiny) as clean, LLM(folder) as published:
        assert published.generate("Hi", PARAMS)[0].outputs == clean.generate("Hi", PARAMS)[0].outputs
    assert not caplog.messages


@pytest.mark.parametrize("subfolder", ["", "Q8_0"])
@pytest.mark.parametrize("kept", [["config.json"], ["config.json", "tokenizer.json"]])
def test_a_folder_of_gguf_files_beside_a_config(tiny, tmp_path, kept, subfolder):
    (tmp_path / subfolder).mkdir(exist_ok=True)
    write_gguf(tiny, tmp_path / subfolder / "m-Q8_0.gguf", "F16")
    for name in kept:
        shutil.copy(tiny / name, tmp_path)
    for name in ("m-F16.gguf", "mtp-m-Q4_K_M.gguf", "._m-Q4_K_M.gguf"):
        (tmp_path / subfolder / name).write_text("never read")
    assert open_checkpoint(tmp_path).config.source == str(tmp_path / subfolder / "m-Q8_0.gguf")


TEMPLATE = '{% for m in messages %}"{{ m.content }}"\n{% endfor %}'
NAMED = [{"name": "default", "template": TEMPLATE}]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("chat_template.jinja", TEMPLATE, TEMPLATE),
        ("chat_template.json", json.dumps({"chat_template": TEMPLATE}), TEMPLATE),
        ("TOKENIZER_CONFIG.JSON", json.dumps({"eos_token": "x", "chat_template": NAMED}, indent=2), NAMED),
        ("template.txt", json.dumps(TEMPLATE), TEMPLATE),
    ],
)
def test_a_chat_template_may_be_given_in_json(tiny, tmp_path, name, text, expected):
    (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    for source in (tmp_path / name, text):
        assert open_checkpoint(tiny, Options(chat_template=source)).tokenizer_config.get("chat_template") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [("{}", "is JSON without a chat_template"), (json.dumps({"chat_template": TEMPLATE})[:-1], "is not valid JSON")],
)
def test_json_that_holds_no_template_is_refused(tiny, tmp_path, text, message):
    (tmp_path / "given.json").write_text(text)
    with pytest.raises(ModelLoadError, match=f"given.json {message}"):
        open_checkpoint(tiny, Options(chat_template=tmp_path / "given.json"))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-3, 30) | st.just(2**70) | st.sampled_from(["F32", "F16", "I8", ""]),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=4,
)


@settings(max_examples=300)
@given(key=st.sampled_from(["dtype", "shape", "data_offsets"]), value=JSON)
def test_a_header_is_refused_or_stays_inside_its_file(tmp_path_factory, key, value):
    folder = tmp_path_factory.mktemp("header")
    data = safetensors.numpy.save({"t": np.arange(6, dtype=np.float32).reshape(2, 3)})[-24:]
    entry = {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24], key: value}
    header = json.dumps({"t": entry}).encode()
    (folder / WEIGHTS).write_bytes(len(header).to_bytes(8, "little") + header + data)
    try:
        tensor = read_safetensors(folder).take("t", 2, 3)
    except ModelLoadError:
        return
    assert tensor.to_float32().tolist() == [[0, 1, 2], [3, 4, 5]]
