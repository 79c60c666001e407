"""A config may leave out whatever has its default in transformers, as the text_config of LLaVA does."""

import dataclasses

import numpy as np
import pytest
import transformers

from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.tensors import StoredTensor, Tensors
from tokenmill.models import registry
from tokenmill.models.building import check_architecture
from tokenmill.models.families import deepseek, gpt_oss, mixtral, qwen
from tokenmill.models.rope import Rope
from tokenmill.models.scope import Scope

# transformers has no defaults for these, and cannot run without them.
REQUIRED = {"deepseek_v2": {"num_experts_per_tok": 6}}
REQUIRED["qwen4_exp_text"] = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256}
REQUIRED["qwen4_exp_text"] |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}


class AnyTensors(Tensors):
    """A checkpoint that has each tensor in the shape that is asked for, and none that is optional."""

    def take(self, name, *shape):
        return StoredTensor(name, "f32", shape, (), read=None)


@pytest.fixture(autouse=True)
def experts_as_their_sizes(monkeypatch):
    """Building hundreds of experts in each of dozens of layers would take seconds."""
    for family in (deepseek, gpt_oss, mixtral, qwen):
        monkeypatch.setattr(family, "read_experts", lambda _, *sizes: sizes)


def described(value):
    if isinstance(value, Rope):
        frequencies, magnitude = value.resolve(value.max_positions)
        return frequencies.tolist(), magnitude, value.growth, value.longest_context
    if isinstance(value, StoredTensor):
        return value.name, value.shape
    if dataclasses.is_dataclass(value):
        return [described(getattr(value, field.name)) for field in dataclasses.fields(value) if field.compare]
    if isinstance(value, list | tuple):
        return [described(item) for item in value]
    return None if callable(value) else np.asarray(value).tolist()


def built(values):
    check_architecture(Config("config.json", values))
    config = registry.text_config(Config("config.json", values))
    family = registry.find_family(config)(config, Scope(AnyTensors("", {})))
    return described(family.build())


@pytest.mark.parametrize("model_type", [model_type for model_type, _ in registry.FAMILIES.values()])
def test_a_family_has_the_defaults_of_transformers(model_type):
    given = REQUIRED.get(model_type, {})
    spelt_out = transformers.AutoConfig.for_model(model_type, **given).to_dict()
    assert built({"model_type": model_type} | given) == built(spelt_out)


@pytest.mark.parametrize("architecture", registry.WRAPPERS)
def test_a_text_config_has_the_defaults_of_transformers(architecture):
    kind, text = getattr(transformers, architecture).config_class, {"attention_dropout": 0.0}
    text |= REQUIRED.get(registry.WRAPPERS[architecture].text_type, {})
    spelt_out = kind(text_config=dict(text)).to_dict()
    spelt_out["text_config"].pop("tie_word_embeddings", None)  # it is the outer one that transformers goes by
    assert built({"model_type": kind.model_type, "text_config": text}) == built(spelt_out)
