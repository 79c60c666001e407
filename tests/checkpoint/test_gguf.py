import shutil

import gguf
import numpy as np
import pytest
import safetensors.torch
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.checkpoints import SMOL, VOCAB_SIZE, copy, edit_json, reference_model, save_random_llama, worst_error
from tests.support.gguf_files import Type, finish, random_blocks, write_gguf
from tokenmill import LLM, ModelLoadError, SamplingParams
from tokenmill.backends.cpu import weights
from tokenmill.checkpoint.gguf.reader import read_gguf
from tokenmill.checkpoint.opening import open_checkpoint
from tokenmill.text.tokenizer import Tokenizer

PARAMS = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=2, prompt_logprobs=2)
CHAT = [{"role": "user", "content": "Count from 10 to 1234,  please. 🦦"}]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    sizes = {"hidden_size": 96, "intermediate_size": 160, "head_dim": 16, "rms_norm_eps": 2.0**-20}
    return save_random_llama(tmp_path_factory.mktemp("source"), attention_bias=True, **sizes)


@pytest.fixture(scope="module")
def plain(source, tmp_path_factory):
    return write_gguf(source, tmp_path_factory.mktemp("plain") / "plain.gguf")


def chat(model, **options):
    with LLM(model, kv_cache_dtype="f32", **options) as llm:
        return llm.chat(CHAT, PARAMS)[0]


def essence(result):
    return result.prompt, result.prompt_token_ids, result.prompt_logprobs, result.outputs


@pytest.mark.parametrize("weight_format", ["stored", "int8", "int4"])
def test_a_file_answers_exactly_as_its_source(source, tmp_path, weight_format):
    path = write_gguf(source, tmp_path / "m.gguf", "BF16")
    assert essence(chat(path, weight_format=weight_format)) == essence(chat(source, weight_format=weight_format))


def test_a_split_file_opens_from_any_part_or_its_folder(source, plain, tmp_path):
    write_gguf(source, tmp_path / "m.gguf", split_max_tensors=12)
    parts = sorted(tmp_path.glob("*.gguf"))
    assert len(parts) == 3
    assert essence(chat(parts[0])) == essence(chat(parts[2])) == essence(chat(tmp_path)) == essence(chat(plain))
    with pytest.raises(ModelLoadError, match="one of 3 parts"):
        LLM(shutil.copy(parts[0], tmp_path / "renamed.gguf"))
    parts[1].unlink()
    with pytest.raises(ModelLoadError, match=r"00002-of-00003.gguf is missing"):
        LLM(parts[0])


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q5_1", "MXFP4"])
def test_a_quantized_file_is_the_model_that_its_values_spell(source, tmp_path, caplog, kind):
    import torch

    folder = copy(source, tmp_path / "rounded")
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if tensor.ndim == 2:
            blocks = gguf.quantize(tensor.float().numpy(), Type[kind])
            tensors[name] = torch.from_numpy(gguf.dequantize(blocks, Type[kind]))
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    result = chat(write_gguf(source, tmp_path / "m.gguf", kind))
    # Activations are rounded to 8 bits. Rows in the wrong order would be off by whole nats.
    assert worst_error(result, reference_model(folder)) < 0.35
    assert "widened to int8" not in caplog.text


def test_a_type_without_a_kernel_is_widened(source, tmp_path, caplog, monkeypatch):
    monkeypatch.delitem(weights._FORMAT_BITS, "iq4_nl")  # the types that really have none need wider rows

    def add_head(writer):
        blocks = random_blocks(np.random.default_rng(0), "IQ4_NL", VOCAB_SIZE, 96)
        writer.add_tensor("output.weight", blocks, raw_dtype=Type.IQ4_NL)

    chat(write_gguf(source, tmp_path / "m.gguf", "Q8_0", add_head))
    assert "no kernel reads IQ4_NL, so those tensors are widened to int8" in caplog.text


def test_a_weight_format_narrows_a_file_but_never_widens_it(source, tmp_path, caplog):
    def weight_bytes(kind, weight_format):
        with LLM(write_gguf(source, tmp_path / f"{kind}.gguf", kind), weight_format=weight_format) as llm:
            return llm._model.engine.backend.footprint.weight_bytes

    assert weight_bytes("Q8_0", "int4") < weight_bytes("Q8_0", "stored")
    assert "stay as they are" not in caplog.text
    assert weight_bytes("Q4_0", "int8") == weight_bytes("Q4_0", "stored")
    assert "Q4_0 are already as narrow as int8" in caplog.text


def test_rope_scaling_arrives_as_keys_or_as_a_tensor(source, tmp_path):
    def linear(writer):
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(4.0)

    def divisors(writer):
        writer.add_tensor("rope_freqs.weight", np.full(8, 4, np.float32))

    folder = copy(source, tmp_path / "scaled")
    edit_json(folder / "config.json", rope_parameters={"rope_type": "linear", "factor": 4, "rope_theta": 10000})
    for edit in (linear, divisors):
        assert essence(chat(write_gguf(source, tmp_path / "m.gguf", "BF16", edit))) == essence(chat(folder))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda w: w.add_string("general.architecture", "mamba"), "general.architecture.*'mamba'"),
        (lambda w: w.add_max_alibi_bias(8.0), "llama.attention.max_alibi_bias is not supported"),
        (lambda w: w.add_rope_dimension_count(8), "llama.rope.dimension_count is not supported"),
        (lambda w: w.add_tokenizer_pre("novel"), "tokenizer.ggml.pre.*'novel'"),
        (lambda w: w.add_token_types([1]), "tokenizer.ggml.token_type"),
        (lambda w: w.add_token_merges(["no such"]), "tokenizer"),
        (lambda w: w.add_block_count(3), "lacks the tensor"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(source, tmp_path, edit, message):
    with pytest.raises(ModelLoadError, match=message):
        LLM(write_gguf(source, tmp_path / "m.gguf", "Q4_0", edit))


@pytest.mark.parametrize("length", [3, 20, 100_000, -64])
def test_a_truncated_file_is_refused(plain, tmp_path, length):
    (tmp_path / "m.gguf").write_bytes(plain.read_bytes()[:length])
    with pytest.raises(ModelLoadError, match=r"truncated|not a GGUF"):
        LLM(tmp_path / "m.gguf")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    path = tmp_path_factory.mktemp("small") / "m.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_array("words", ["é", "b"])
    writer.add_array("nested", [[1, 2], [3]])
    writer.add_float64("number", 0.1)
    writer.add_tensor("t", np.arange(6, dtype=np.float32).reshape(2, 3))
    finish(writer)
    return path


def test_the_reader_reads_what_the_gguf_package_writes(small):
    file = read_gguf(small)
    assert file.metadata == {
        "general.architecture": "llama",
        "words": ["é", "b"],
        "nested": [[1, 2], [3]],
        "number": 0.1,
    }
    assert file.tensors[0].to_float32().tolist() == [[0, 1, 2], [3, 4, 5]]


@settings(max_examples=500)
@given(changes=st.dictionaries(st.integers(0, 255), st.integers(0, 255), min_size=1, max_size=3))
def test_a_damaged_header_is_refused_or_stays_inside_its_file(small, changes):
    data = bytearray(small.read_bytes())
    for offset, byte in changes.items():
        data[offset] = byte
    small.with_name("damaged.gguf").unlink(missing_ok=True)
    small.with_name("damaged.gguf").write_bytes(data)
    try:
        tensors = read_gguf(small.with_name("damaged.gguf")).tensors
    except ModelLoadError:
        return
    assert all(tensor.read(slice(None)).size <= len(data) for tensor in tensors if tensor.num_rows)


@pytest.fixture(scope="module")
def rebuilt(plain):
    return Tokenizer(open_checkpoint(plain))


@pytest.fixture(scope="module")
def original():
    """llama.cpp follows tokenizer.json, where transformers' class for this model has its own way with digits."""
    return tokenizers.Tokenizer.from_str(open_checkpoint(SMOL).tokenizer_json)


@given(st.lists(st.text(max_size=8) | st.sampled_from(["<|im_end|>", "  ", "\n", "'s", "1234", " the"])).map("".join))
def test_the_rebuilt_tokenizer_equals_the_original(rebuilt, original, text):
    assert rebuilt.encode(text) == original.encode(text).ids
