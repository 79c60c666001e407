"""Tiny random checkpoints of each family, against transformers and sentence-transformers."""

import json

import numpy as np
import pytest
import safetensors.numpy
import torch
from sentence_transformers import CrossEncoder
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import LayerNorm, Pooling
from transformers import AutoTokenizer

from tests.support.checkpoints import copy, edit_json, reference_model
from tests.support.pooling import (
    CLASSIFIER,
    CONTEXT,
    POOLING_FAMILIES,
    TOKENS,
    embed,
    hidden_states,
    letters,
    save_family,
    save_modules,
    score,
    unit,
)
from tokenmill import LLM
from tokenmill.checkpoint.pooling import MODES

TEXTS = [letters(count) for count in (1, 14, 15, 61, CONTEXT - 10)]
QUERY, DOCUMENTS = letters(9), [letters(count) for count in (1, 40, 80)]
EXACT = {"kv_cache_dtype": "f32", "threads": 1}
YES, NO = TOKENS.index("yes"), TOKENS.index("no")
JUDGING = (
    "[CLS] task: {{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | first or 'rank' }}"
    "{% for message in messages if message.role in ('query', 'document') %}"
    " {{ message.role }}: {{ message.content }}{% endfor %} [SEP] answer:"
)


def embeddings(folder, texts=TEXTS, **keywords):
    with LLM(folder, **EXACT) as llm:
        return embed(llm, texts, **keywords)


def scores(folder, **options):
    with LLM(folder, **EXACT | options) as llm:
        return score(llm, QUERY, DOCUMENTS)


@pytest.mark.parametrize("family", POOLING_FAMILIES)
def test_a_bare_model_pools_its_hidden_states(tmp_path, caplog, family):
    save_family(tmp_path, family)
    with LLM(tmp_path, task="embed", max_num_batched_tokens=37, **EXACT) as llm:
        results = llm.embed(TEXTS)
    reference, tokenizer = reference_model(tmp_path, "AutoModel"), AutoTokenizer.from_pretrained(tmp_path)
    for text, result in zip(TEXTS, results, strict=True):
        assert result.prompt_token_ids == tokenizer(text).input_ids
        rows = hidden_states(reference, result.prompt_token_ids)
        assert result.outputs.embedding == pytest.approx(unit(rows[-1] if "qwen" in family else rows.mean(0)), abs=2e-5)
    assert not [record for record in caplog.records if record.name.startswith("tokenmill")]


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("bert", {}),
        ("bert", {"num_labels": 2}),
        ("xlm_roberta", {}),
        ("nomic_bert", {}),
        ("modernbert", {}),
        ("modernbert", {"classifier_pooling": "mean", "classifier_bias": True, "norm_bias": True, "mlp_bias": True}),
        ("qwen3", {}),
    ],
)
def test_a_cross_encoder(tmp_path, family, changes):
    save_family(tmp_path, family, CLASSIFIER, **changes)
    reference, tokenizer = reference_model(tmp_path, CLASSIFIER), AutoTokenizer.from_pretrained(tmp_path)
    with torch.no_grad():
        logits = [reference(**tokenizer(QUERY, text, return_tensors="pt")).logits[0, -1] for text in DOCUMENTS]
    assert scores(tmp_path, pooler_config={"use_activation": False}) == pytest.approx(np.array(logits), abs=2e-4)
    assert scores(tmp_path) == pytest.approx(torch.tensor(logits).sigmoid().numpy(), abs=1e-4)


@pytest.mark.parametrize("no", [NO, None])
def test_a_decoder_that_judges_a_pair_in_a_prompt(tmp_path, no):
    source = save_family(tmp_path / "source", "qwen3", "AutoModelForCausalLM", tie_word_embeddings=False)
    edit_json(source / "tokenizer_config.json", chat_template=JUDGING)
    modules = [Transformer(str(source), transformer_task="text-generation"), LogitScore(YES, no)]
    reference = CrossEncoder(modules=modules, device="cpu", prompts={"query": "find"}, default_prompt_name="query")
    reference.save_pretrained(str(tmp_path / "saved"), create_model_card=False)
    expected = reference.predict([(QUERY, text) for text in DOCUMENTS], batch_size=1)
    assert scores(tmp_path / "saved") == pytest.approx(expected, abs=1e-4)


def test_a_chat_model_judges_by_yes_and_no_when_asked_to(tmp_path):
    save_family(tmp_path, "qwen3", "AutoModelForCausalLM")
    tokenizer, reference = AutoTokenizer.from_pretrained(tmp_path), reference_model(tmp_path)
    prompts = [f"[CLS] task: rank query: {QUERY} document: {text} [SEP] answer:" for text in DOCUMENTS]
    with torch.no_grad():
        logits = [
            reference(**tokenizer(text, add_special_tokens=False, return_tensors="pt")).logits for text in prompts
        ]
    expected = [scores[0, -1, [YES, NO]].softmax(0)[0].item() for scores in logits]
    assert scores(tmp_path, task="score", chat_template=JUDGING) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", ["bert", "qwen3"])
@pytest.mark.parametrize("includes_prompt", [True, False])
def test_every_pooling_mode(tmp_path, family, includes_prompt):
    source, prompts = save_family(tmp_path / "source", family), {"query": "ask: "}
    for index, mode in enumerate([MODES[::-1], "cls", "lasttoken"]):
        pooling = Pooling(72, mode, include_prompt=includes_prompt)
        reference = save_modules(source, tmp_path / str(index), pooling, prompts=prompts)
        for name in (None, "query"):
            expected = reference.encode(TEXTS, prompt_name=name, batch_size=1)
            assert embeddings(tmp_path / str(index), prompt_name=name) == pytest.approx(expected, rel=1e-4, abs=3e-4)


@pytest.mark.parametrize(
    ("family", "make_head"),
    [
        ("embedding_gemma", lambda: [Dense(72, 150, False, torch.nn.Identity()), Dense(150, 72, False), Normalize()]),
        ("bert", lambda: [Dense(72, 33, use_residual=True), LayerNorm(33), Dense(33, 33, True, torch.nn.GELU())]),
    ],
)
def test_the_modules_after_the_pooling(tmp_path, family, make_head):
    source = save_family(tmp_path / "source", family)
    prompts = {"prompts": {"query": "ask: ", "document": "text: "}, "default_prompt_name": "document"}
    reference = save_modules(source, tmp_path / "saved", Pooling(72), *make_head(), **prompts)
    assert embeddings(tmp_path / "saved") == pytest.approx(reference.encode(TEXTS), abs=1e-4)
    cosines = unit(reference.encode_document(DOCUMENTS)) @ unit(reference.encode_query(QUERY))
    assert scores(tmp_path / "saved") == pytest.approx(cosines, abs=1e-4)


def test_nomic_bert_under_both_sets_of_names(tmp_path):
    published = save_family(tmp_path / "published", "nomic_bert")
    assert "encoder.layers.0.attn.Wqkv.weight" in safetensors.numpy.load_file(published / "model.safetensors")
    reference = reference_model(published, "AutoModel")
    reference.save_pretrained(copy(published, tmp_path / "native"), save_original_format=False)
    config = {"architectures": ["NomicBertModel"], "model_type": "nomic_bert", "vocab_size": len(TOKENS)}
    config |= {"n_embd": 72, "n_inner": 100, "n_layer": 3, "n_head": 6, "n_positions": CONTEXT, "causal": False}
    config |= {"activation_function": "swiglu", "rotary_emb_base": 1000, "rotary_emb_fraction": 1.0, "prenorm": False}
    config |= {"layer_norm_epsilon": 1e-12, "rotary_scaling_factor": None, "auto_map": {"AutoModel": "own.Model"}}
    (published / "config.json").write_text(json.dumps(config))
    assert (embeddings(published) == embeddings(tmp_path / "native")).all()


@pytest.mark.parametrize("family", ["bert", "roberta", "modernbert"])
def test_a_masked_language_model_embeds_without_its_head(tmp_path, caplog, family):
    save_family(tmp_path, family, "AutoModelForMaskedLM")
    ids = AutoTokenizer.from_pretrained(tmp_path)(TEXTS[3]).input_ids
    expected = unit(hidden_states(reference_model(tmp_path, "AutoModelForMaskedLM").base_model, ids).mean(0))
    assert embeddings(tmp_path)[3] == pytest.approx(expected, abs=2e-5)
    assert not [record for record in caplog.records if record.name.startswith("tokenmill")]
