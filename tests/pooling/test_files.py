"""sentence-transformers' files as they are saved and as they go wrong, and the options that override them."""

import codecs
import json
import shutil
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.checkpoints import copy, edit_json
from tests.support.mock_hub import REPO, MockHub
from tests.support.pooling import CLASSIFIER, embed, save_family, save_modules, score
from tokenmill import LLM, InvalidInputError, ModelLoadError
from tokenmill.checkpoint.opening import open_checkpoint
from tokenmill.models.building import build_pooling_model

SETTINGS = ("1_Pooling/config.json", "2_Dense/config.json", "sentence_bert_config.json")
SETTINGS += ("config_sentence_transformers.json",)


@pytest.fixture(scope="module")
def saved(bert, tmp_path_factory):
    from sentence_transformers.base.modules import Dense, Normalize
    from sentence_transformers.sentence_transformer.modules import Pooling

    folder = tmp_path_factory.mktemp("saved")
    save_modules(bert, folder, Pooling(72, ("cls", "mean")), Dense(144, 9), Normalize())
    return folder


@pytest.fixture
def edited(saved, tmp_path):
    return copy(saved, tmp_path / "model")


def embedding(model, **options):
    with LLM(model, **options) as llm:
        return embed(llm, "ab c")[0].tolist()


def module(kind, path=""):
    return {"type": f"sentence_transformers.models.{kind}", "path": path}


def test_older_and_hand_saved_files_mean_the_same(saved, edited):
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True, "pooling_mode_max_tokens": False}
    edit_json(edited / "1_Pooling/config.json", remove=["pooling_mode"], **flags)
    modules = [module("Transformer"), module("Pooling", "1_Pooling"), module("Dense", "2_Dense")]
    (edited / "modules.json").write_text(json.dumps([*modules, module("Normalize", "3_Normalize")], indent=1))
    shutil.rmtree(edited / "3_Normalize", ignore_errors=True)
    for name in ("modules.json", *SETTINGS):
        (edited / name).write_bytes(codecs.BOM_UTF8 + (edited / name).read_bytes().replace(b"\n", b"\r\n"))
    assert embedding(edited) == embedding(saved)


def test_the_hub_s_copy_has_every_module(saved, tmp_path, monkeypatch):
    hub = MockHub(saved)
    hub.use_in_process(monkeypatch, tmp_path)
    try:
        assert embedding(REPO) == embedding(saved)
    finally:
        hub.stop()


def test_the_pooler_config_overrides_the_files(bert, cross_encoder, edited):
    shutil.copytree(edited / "1_Pooling", copy(bert, edited / "bare") / "1_Pooling")
    raw = {"use_activation": False}
    parts = [embedding(bert, pooler_config=raw | {"pooling_type": kind}) for kind in ("CLS", "mean")]
    assert embedding(edited / "bare", pooler_config=raw) == parts[0] + parts[1]
    with LLM(cross_encoder) as plain, LLM(cross_encoder, pooler_config=raw) as logits:
        assert score(plain, "a", "b") == pytest.approx(1 / (1 + np.exp(-score(logits, "a", "b"))))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("modules.json", {}, "modules.json"),
        ("modules.json", [{"type": 1}], "each module must have a type and a path"),
        ("modules.json", [module("Transformer"), module("Pooling", "../x")], "not within the model's folder"),
        ("modules.json", [{"type": "custom_st.Transformer", "path": ""}], "own code, which is never run"),
        ("modules.json", [module("Transformer"), module("CNN", "1_CNN")], "are not supported; they must be"),
        ("modules.json", [module("Transformer"), module("Pooling", "9_Gone")], "9_Gone"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode must be"),
        ("1_Pooling/config.json", {"pooling_mode": "cls"}, "in_features is 144, but the module before it gives 72"),
        ("2_Dense/config.json", {"in_features": 144, "out_features": 8}, "linear.(weight|bias)"),
        ("2_Dense/config.json", {"in_features": 144, "activation_function": "os.system"}, "activation_function must"),
        ("sentence_bert_config.json", {"max_seq_length": -1}, "max_seq_length must be"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "default_prompt_name must be"),
        ("config_sentence_transformers.json", {"prompts": {"query": 1}}, "query must be"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "model_type must be"),
    ],
)
def test_a_bad_file_is_named(edited, name, content, message):
    (edited / name).write_text(json.dumps(content))
    with pytest.raises(ModelLoadError, match=message):
        LLM(edited)


def test_pickled_dense_weights_are_refused(edited):
    (edited / "2_Dense/model.safetensors").rename(edited / "2_Dense/pytorch_model.bin")
    with pytest.raises(ModelLoadError, match="2_Dense"):
        LLM(edited)


def test_any_value_in_any_file_is_refused_or_builds(edited):
    originals = {name: json.loads((edited / name).read_text()) for name in (*SETTINGS, "config.json")}
    places = [(name, key) for name, values in originals.items() for key in values]
    scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)

    @given(st.sampled_from(places), scalars | st.lists(scalars) | st.dictionaries(st.text(max_size=3), scalars))
    def check(place, value):
        name, key = place
        (edited / name).write_text(json.dumps(originals[name] | {key: value}))
        with suppress(ModelLoadError):
            checkpoint = open_checkpoint(edited)
            assert build_pooling_model(checkpoint, checkpoint.pooling)[1].dimensions == 9
        (edited / name).write_text(json.dumps(originals[name]))

    check()


def test_a_classifier_of_many_labels_is_no_reranker(tmp_path):
    with pytest.raises(ModelLoadError, match="gives 3 labels"):
        LLM(save_family(tmp_path, "bert", CLASSIFIER, num_labels=3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "generate"}, "is an encoder, which cannot generate"),
        ({"task": "embed"}, "task is embed, but the model is a reranker"),
        ({"task": "classify"}, "task must be"),
        ({"pooler_config": {"pooling_type": "MEAN"}}, "a reranker's head decides"),
        ({"pooler_config": {"softmax": True}}, "pooler_config"),
        ({"tensor_parallel_size": 2}, "tensor_parallel_size is not supported"),
        ({"lora_modules": {"a": "b"}}, "merge the adapter"),
        ({"max_model_len": 129}, "limit is 128"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(cross_encoder, options, message):
    with pytest.raises((InvalidInputError, ModelLoadError), match=message):
        LLM(cross_encoder, **options)
