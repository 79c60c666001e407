"""Pooling in the engine: the same answer whatever the schedule, no padding, no lasting state, and fair turns."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy

from tests.support.checkpoints import copy
from tests.support.pooling import CLASSIFIER, CONTEXT, MINILM, embed, least_cosine, letters, save_family, score
from tests.support.scripted import wait_until
from tokenmill import LLM, GenerationError

LENGTHS = [1, 2, 14, 15, 30, 31, 47, 62, 63, 100, CONTEXT - 12]
TEXTS = [letters(count) for count in LENGTHS]
QUERY = letters(8)


def watch_steps(llm, before_step=lambda: None):
    """Returns a list that gains each step's chunks."""
    backend, steps = llm._model.engine.backend, []
    forward = backend.forward

    def watched(chunks, *rest):
        steps.append(chunks)
        before_step()
        forward(chunks, *rest)

    backend.forward = watched
    return steps


def count_tokens(steps):
    return sum(len(chunk.tokens) for chunks in steps for chunk in chunks)


@pytest.mark.parametrize(
    ("family", "kind", "options"),
    [
        ("bert", "AutoModel", {}),
        ("bert", CLASSIFIER, {"weight_format": "int8"}),
        ("nomic_bert", "AutoModel", {"weight_format": "int4", "kv_cache_dtype": "u8"}),
        ("modernbert", "AutoModel", {"kv_cache_dtype": "f16", "pooler_config": {"pooling_type": "CLS"}}),
        ("embedding_gemma", "AutoModel", {"weight_format": "int8"}),
        ("qwen3", "AutoModel", {"task": "embed", "pooler_config": {"pooling_type": "MEAN"}}),
        ("qwen3", CLASSIFIER, {}),
        ("qwen3_5", "AutoModel", {"task": "embed"}),
    ],
)
def test_the_same_answer_whatever_the_schedule(tmp_path, family, kind, options):
    save_family(tmp_path, family, kind)
    rng = random.Random(family + kind)

    def run(llm, indexes):
        texts = [TEXTS[index] for index in indexes]
        return score(llm, QUERY, texts) if kind == CLASSIFIER else embed(llm, texts)

    with LLM(tmp_path, threads=1, **options) as llm:
        alone = np.concatenate([run(llm, [index]) for index in range(len(TEXTS))])
    tight = {"kv_cache_tokens": CONTEXT + 32, "max_num_batched_tokens": 23}
    for schedule in ({"threads": 3}, {"threads": 2, "max_num_seqs": 3, "max_num_batched_tokens": 50}, tight):
        batches = [rng.choices(range(len(TEXTS)), k=rng.randint(1, 25)) for _ in range(6)]
        with LLM(tmp_path, **options | schedule) as llm, ThreadPoolExecutor(3) as callers:
            for indexes, results in zip(batches, callers.map(run, [llm] * 6, batches), strict=True):
                assert (results == alone[indexes]).all()


@pytest.mark.parametrize("weight_format", ["stored", "int8"])
def test_the_same_answer_from_a_published_model(weight_format):
    texts = [" ".join(random.Random(count).choices(TEXTS[:5], k=count)) for count in (1, 3, 9, 14)]
    with LLM(MINILM, weight_format=weight_format, threads=1) as llm:
        alone = np.concatenate([embed(llm, text) for text in texts])
    with LLM(MINILM, weight_format=weight_format, threads=3) as llm:
        assert (embed(llm, texts * 3) == np.tile(alone, (3, 1))).all()


def test_the_portable_tier_agrees(minilm, monkeypatch):
    monkeypatch.setenv("TOKENMILL_ISA", "portable")
    with LLM(MINILM) as llm:
        assert "portable" in llm._model.engine.backend.describe()
        assert least_cosine(embed(llm, TEXTS[:5]), embed(minilm, TEXTS[:5])) > 0.99999


def test_inputs_are_packed_without_padding_and_nothing_stays(bert):
    with LLM(bert) as llm:
        steps = watch_steps(llm)
        embed(llm, TEXTS)
        assert count_tokens(steps) == sum(LENGTHS) + 2 * len(LENGTHS)
        assert len(steps) <= 3
        embed(llm, TEXTS)
        assert count_tokens(steps) == 2 * (sum(LENGTHS) + 2 * len(LENGTHS))
        wait_until(lambda: not (stats := llm._model.engine.stats()).kv_tokens_held + stats.kv_tokens_cached)


def test_a_decoder_reads_a_query_once_for_all_its_documents(tmp_path):
    save_family(tmp_path, "qwen3", CLASSIFIER)
    query, documents = letters(94), [letters(5, seed) for seed in range(20)]
    with LLM(tmp_path, enable_prefix_caching=False) as llm:
        expected = score(llm, query, documents)
    with LLM(tmp_path) as llm:
        steps = watch_steps(llm)
        assert (score(llm, query, documents) == expected).all()
    assert count_tokens(steps) < 20 * 94 / 3


def test_a_large_batch_does_not_hold_up_a_query(bert):
    has_query = threading.Event()
    with LLM(bert) as llm, ThreadPoolExecutor(2) as callers:
        engine, steps = llm._model.engine, watch_steps(llm, lambda: has_query.wait(60))
        batch = callers.submit(embed, llm, [letters(100, seed) for seed in range(300)])
        wait_until(lambda: steps)
        submit = engine.submit
        engine.submit = lambda *arguments: (submit(*arguments), has_query.set())[0]
        callers.submit(embed, llm, QUERY).result()
        batch.result()
    [place] = [index for index, chunks in enumerate(steps) if any(len(chunk.tokens) == 10 for chunk in chunks)]
    assert place <= 2
    assert len(steps) > 20


def test_short_inputs_do_not_starve_a_long_one(bert):
    has_both = threading.Event()
    with LLM(bert, max_num_batched_tokens=32) as llm, ThreadPoolExecutor(2) as callers:
        engine, steps = llm._model.engine, watch_steps(llm, lambda: has_both.wait(60))
        long = callers.submit(embed, llm, [letters(120, seed) for seed in range(4)])
        wait_until(lambda: steps)
        submit = engine.submit
        engine.submit = lambda *arguments: (submit(*arguments), has_both.set())[0]
        callers.submit(embed, llm, [letters(9, seed) for seed in range(40)]).result()
        long.result()
    assert max(index for index, chunks in enumerate(steps) if any(len(chunk.tokens) > 100 for chunk in chunks)) <= 8


def test_an_input_that_overflows_fails_alone(bert, tmp_path):
    path = copy(bert, tmp_path / "model") / "model.safetensors"
    tensors = safetensors.numpy.load_file(path)
    tensors["embeddings.word_embeddings.weight"][30] = np.inf  # the letter z
    safetensors.numpy.save_file(tensors, path)
    with LLM(bert) as sound, LLM(path.parent) as llm:
        with pytest.raises(GenerationError, match="not finite"):
            llm.embed(["a z", *TEXTS])
        assert (embed(llm, TEXTS) == embed(sound, TEXTS)).all()
