"""GGUF models with their mmproj files, as llama.cpp's converter writes them. tests/support/mmproj.py records some."""

import json
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

from tests.support import converter, mmproj
from tests.support.disk import flush, use_own_disk
from tests.support.gguf_files import rewrite
from tests.support.llama_cpp import needs_llama_cpp
from tests.support.mmproj import KINDS, MESSAGES, RECORDED, ask, copy_recorded, error_of
from tests.support.vision import asking, noise
from tokenmill import LLM, InvalidInputError, ModelLoadError, SamplingParams
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.gguf import mmproj as joining
from tokenmill.checkpoint.gguf.loader import read_model
from tokenmill.checkpoint.gguf.projectors import PROJECTORS, projector_type
from tokenmill.checkpoint.gguf.reader import GgufFile, read_gguf
from tokenmill.models.building import build_tower

EXPECTED = json.loads((RECORDED / "logprobs.json").read_text())
GREEDY = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=1)


def edited(folder, kind, edit):
    """The recorded model, beside an edited copy of its mmproj."""
    rewrite(RECORDED / f"mmproj-{kind}.gguf", folder / "mmproj-m.gguf", edit)
    return copy_recorded(folder, kind, mmproj=None)


def test_every_projector_has_a_file():
    assert {projector_type(read_gguf(path).metadata) for path in RECORDED.glob("mmproj-*")} == set(PROJECTORS)


@pytest.mark.parametrize("kind", KINDS)
def test_a_recorded_model_matches_transformers(kind, caplog):
    assert error_of(ask(RECORDED / f"{kind}.gguf", kind), EXPECTED[kind]) < 2e-3
    assert not [record for record in caplog.records if record.name.startswith("tokenmill")]


@needs_llama_cpp
def test_the_families_without_a_recorded_file(tmp_path):
    kinds = [kind for kind in mmproj.CONVERTED if kind not in KINDS]
    folders = {kind: mmproj.save_case(tmp_path / "sources" / kind, kind) for kind in kinds}
    jobs = [job for kind, folder in folders.items() for job in mmproj.conversions(folder, kind, tmp_path)]
    converter.convert(jobs)
    for kind, folder in folders.items():
        assert error_of(ask(tmp_path / f"{kind}.gguf", kind), mmproj.expected_of(folder, kind)) < 2e-3, kind


@pytest.mark.parametrize(
    ("kind", "first", "second"),
    [
        ("gemma3", "v.blk.1.ln1.weight", "v.blk.1.ln2.weight"),
        ("qwen3_vl", "v.patch_embd.bias", "v.post_ln.bias"),
        ("qwen3_vl", "v.deepstack.1.fc2.weight", "v.deepstack.2.fc2.weight"),
        ("gemma4", "v.blk.0.attn_q.input_max", "v.blk.0.attn_k.input_max"),
        ("gemma4_unified", "v.patch_norm.2.weight", "v.patch_norm.3.weight"),
    ],
)
def test_the_comparison_notices_two_tensors_in_each_other_s_places(tmp_path, kind, first, second):
    def exchange(_, tensors):
        tensors[first], tensors[second] = tensors[second], tensors[first]

    assert error_of(ask(edited(tmp_path, kind, exchange), kind), EXPECTED[kind]) > 1e-2


def test_an_older_file_with_its_mlp_s_names_exchanged_and_an_audio_encoder(tmp_path):
    def edit(keys, tensors):
        keys["clip.vision.feed_forward_length"] = 3072
        for name in [name for name in tensors if "ffn_up" in name]:
            other = name.replace("ffn_up", "ffn_down")
            tensors[name], tensors[other] = tensors[other], tensors[name]
        tensors |= dict.fromkeys(("a.blk.0.ln1.weight", "mm.a.fc.bias"), np.ones(3, np.float32))

    assert error_of(ask(edited(tmp_path, "idefics3", edit), "idefics3"), EXPECTED["idefics3"]) < 2e-3


def test_gemma3_without_its_placeholder_in_the_vocabulary(tmp_path):
    def edit(keys, _):
        keys["tokenizer.ggml.tokens"] = [token.replace("soft", "other") for token in keys["tokenizer.ggml.tokens"]]

    copy_recorded(tmp_path, "gemma3", model=None)
    result = ask(rewrite(RECORDED / "gemma3.gguf", tmp_path / "m.gguf", edit), "gemma3")
    expected = ask(RECORDED / "gemma3.gguf", "gemma3")
    assert result.prompt_token_ids.count(0) == 72
    assert result.prompt_logprobs[-9:] == expected.prompt_logprobs[-9:]


def _set(key, value):
    return lambda keys, _: keys.update({key: value})


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (_set("clip.projector_type", "pixtral"), "projector type pixtral is not among"),
        (_set("clip.projector_type", "gemma3"), "it is for gemma3, and the model is llama"),
        (_set("clip.has_vision_encoder", False), "it has no vision encoder"),
        (_set("clip.vision.projection_dim", 17), "a model of width 17"),
        (_set("clip.vision.image_std", [0.0] * 3), "image_std must be"),
        (_set("clip.vision.projector.scale_factor", 5), "scale_factor does not divide"),
        (lambda _, tensors: tensors.pop("v.blk.1.attn_k.weight"), "lacks the tensor .*k_proj"),
        (lambda _, tensors: tensors.update({"v.class_embd": np.ones(3, "f4")}), "'v.class_embd' is not supported"),
        (None, "is truncated"),
    ],
)
def test_a_model_runs_as_text_beside_an_mmproj_that_cannot_be_used(tmp_path, caplog, edit, words):
    model, path = edited(tmp_path, "idefics3", edit or (lambda *_: None)), tmp_path / "mmproj-m.gguf"
    if not edit:
        path.write_bytes(path.read_bytes()[:-100])
    with LLM(model, language_model_only=True) as llm:
        expected = llm.generate("Hello", GREEDY)[0].outputs
    assert not caplog.text
    with LLM(model) as llm:
        assert llm.generate("Hello", GREEDY)[0].outputs == expected
        assert not llm._model.card.reads_images
        with pytest.raises(InvalidInputError, match=f"reads only text: its mmproj file cannot be used .*{words}"):
            llm.chat(MESSAGES)
    assert "only the text model is loaded, since its mmproj file cannot be used" in caplog.text
    with pytest.raises(InvalidInputError, match=f"mmproj cannot be used: .*{words}"):
        LLM(model, mmproj=path)


@pytest.mark.parametrize("kind", ["idefics3", "gemma3", "qwen3_vl", "gemma4", "gemma4_unified"])
def test_an_odd_value_or_shape_is_refused_or_builds(kind, monkeypatch):
    path = RECORDED / f"{kind}.gguf"
    checkpoint, model = read_model(kind, path), Config(kind, read_gguf(path).metadata)
    file = read_gguf(RECORDED / f"mmproj-{kind}.gguf")
    values = (None, 0, 1, -1, 2**40, 0.5, float("nan"), "text", [], [[1], [2, 3]], ["a", "b"])
    odd = [(file.metadata | {key: value}, file.tensors) for key in file.metadata if "clip" in key for value in values]
    for tensor in file.tensors:
        others = [other for other in file.tensors if other is not tensor]
        shapes = ((np.prod(tensor.shape).item(),), (1, *tensor.shape), (*tensor.shape, 1))
        odd += [(file.metadata, [*others, replace(tensor, shape=shape)]) for shape in shapes] + [
            (file.metadata, others)
        ]
    for metadata, tensors in odd:
        monkeypatch.setattr(joining, "read_gguf", {path: GgufFile(file.file, metadata, tensors)}.get)
        with suppress(ModelLoadError):
            build_tower(joining.with_mmproj(checkpoint, {}, model, path))


def test_the_caches_on_disk_know_one_mmproj_from_another(tmp_path, monkeypatch):
    def chat(factor):
        def edit(_, tensors):
            tensors["mm.model.fc.weight"] *= factor

        rewrite(RECORDED / "mmproj-idefics3.gguf", tmp_path / "mmproj-m.gguf", edit)
        with LLM(model, prefix_cache_disk=2**30) as llm:
            [result] = llm.chat(asking("word " * 55, noise(40, 20)), GREEDY)
            flush(llm)
        return result

    use_own_disk(monkeypatch, tmp_path / "cache")
    model = copy_recorded(tmp_path, "idefics3", mmproj=None)
    cold, other, warm = chat(1), chat(2), chat(1)
    assert (other.num_cached_tokens, warm.outputs) == (0, cold.outputs)
    assert other.outputs != cold.outputs
    assert warm.num_cached_tokens
    assert len(list((tmp_path / "cache").rglob("*.bin"))) == 3  # the model's packed weights, and each encoder's
