"""What `embed` and `score` take, cut and refuse."""

import asyncio

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tests.support.checkpoints import copy, edit_json
from tests.support.pooling import CONTEXT, embed, letters, save_family, score, unit
from tokenmill import LLM, AsyncLLM, InvalidInputError
from tokenmill.errors import ContextLengthError
from tokenmill.text.pooling.truncation import Framed, Truncation

LONG = letters(500)


@pytest.fixture(scope="module")
def embedder(bert):
    with LLM(bert) as llm:
        yield llm


@pytest.fixture(scope="module")
def reranker(cross_encoder):
    with LLM(cross_encoder) as llm:
        yield llm


def test_token_ids_are_taken_as_they_are(embedder):
    [result] = embedder.embed("ab c")
    assert embedder.embed({"prompt_token_ids": result.prompt_token_ids})[0].outputs == result.outputs
    assert embedder.embed({"prompt_token_ids": [9]})[0].prompt_token_ids == [9]
    assert embedder.embed([]) == embedder.score("a", []) == []


def test_fewer_dimensions_still_have_unit_length(embedder):
    assert embed(embedder, "ab c", dimensions=5) == pytest.approx(unit(embed(embedder, "ab c")[:, :5]), abs=1e-6)


def test_too_long_a_text_is_named_with_both_counts(embedder, reranker):
    with pytest.raises(InvalidInputError, match=rf"inputs\[1\] came to 502 tokens, and the limit is {CONTEXT}"):
        embedder.embed(["a", LONG])
    with pytest.raises(InvalidInputError, match=rf"documents\[1\] came to 129 tokens, and the limit is {CONTEXT}"):
        reranker.score(letters(63), ["a", letters(63)])


def test_truncation_keeps_the_special_tokens(bert, embedder):
    whole = AutoTokenizer.from_pretrained(bert)(LONG).input_ids
    for value in (LONG, LONG + " a" * 10**6, {"prompt_token_ids": whole}):
        assert embedder.embed(value, truncate=True)[0].prompt_token_ids == [*whole[: CONTEXT - 1], whole[-1]]


def test_queries_pair_with_documents_in_order(reranker):
    queries, documents = ["a b", "c"], ["d e f", "g"]
    alone = [score(reranker, query, document)[0] for query, document in zip(queries, documents, strict=True)]
    assert score(reranker, queries, documents).tolist() == alone


def test_the_async_calls_give_the_same(bert, embedder):
    async def ask():
        async with AsyncLLM(bert) as llm:
            return await llm.embed("a b"), await llm.score("a", "b")

    [embedding], [scored] = asyncio.run(ask())
    assert (embedding.outputs, scored.outputs) == (
        embedder.embed("a b")[0].outputs,
        embedder.score("a", "b")[0].outputs,
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.embed(["a", None]), r"inputs\[1\] must be text or"),
        (lambda llm: llm.embed(b"a"), "inputs must be text or"),
        (lambda llm: llm.embed({"prompt_token_ids": [10**6]}), "inputs "),
        (lambda llm: llm.embed({"prompt_token_ids": []}), "inputs must not be empty"),
        (lambda llm: llm.embed("a", dimensions=73), "dimensions must be"),
        (lambda llm: llm.embed("a", prompt_name="title"), "prompt_name must be"),
        (lambda llm: llm.embed("a", truncate="yes"), "truncate must be"),
        (lambda llm: llm.score(["a", "b"], ["c", "d", "e"]), "query has 2 texts for 3 documents"),
        (lambda llm: llm.score("a", [1]), r"documents\[0\] must be text"),
        (lambda llm: llm.generate("a"), "model makes embeddings, and cannot generate text"),
        (lambda llm: llm.chat([{"role": "user", "content": "a"}]), "model makes embeddings"),
    ],
)
def test_a_bad_call_names_its_field(embedder, call, message):
    with pytest.raises(InvalidInputError, match=message):
        call(embedder)


def test_a_model_of_another_kind_says_what_it_does(reranker, tiny):
    with pytest.raises(InvalidInputError, match="model is a reranker, and cannot make embeddings"):
        reranker.embed("a")
    with LLM(tiny) as llm, pytest.raises(InvalidInputError, match="model generates text, and cannot score"):
        llm.score("a", "b")


def test_control_tokens_in_a_document_stay_text(tmp_path):
    template = "{% for message in messages %}{{ message.content }} [SEP] {% endfor %}{# 'document' #}"
    with LLM(save_family(tmp_path, "qwen3", "AutoModelForCausalLM"), task="score", chat_template=template) as llm:
        [result], [cut] = llm.score("a", "b [SEP] c"), llm.score(LONG, LONG, truncate=True)
        assert score(llm, letters(100), "a", truncate=True) == score(llm, letters(100), "a")  # it fits as it is
    assert result.prompt_token_ids.count(3) == cut.prompt_token_ids.count(3) == 2
    assert (len(cut.prompt_token_ids), cut.prompt_token_ids[-1]) == (CONTEXT, 3)


def test_the_files_length_and_lower_case_apply(bert, tmp_path):
    folder = copy(bert, tmp_path / "model")
    edit_json(folder / "tokenizer.json", normalizer=None)
    edit_json(folder / "sentence_bert_config.json", max_seq_length=20, do_lower_case=True)
    with LLM(folder) as llm:
        assert np.array_equal(embed(llm, "AB"), embed(llm, "ab"))
        assert len(llm.embed(LONG, truncate=True)[0].prompt_token_ids) == 20
    with LLM(folder, max_model_len=100) as llm:
        assert len(llm.embed(LONG, truncate=True)[0].prompt_token_ids) == 100


@given(st.lists(st.integers(0, 30), min_size=3, max_size=3), st.integers(1, 40), st.integers(1, 4), st.booleans())
def test_chunks_fit_and_hold_the_text_in_order(lengths, limit, max_chunks, keeps_end):
    before, text, after = [-1] * lengths[0], list(range(lengths[1] * 3)), [-2] * lengths[2]
    truncation = Truncation(max_tokens=limit, is_on=True, keeps_end=keeps_end, max_chunks=max_chunks)
    room = limit - len(before) - len(after)
    if room < min(len(text), 1):
        with pytest.raises(ContextLengthError):
            next(truncation.split("input", Framed(before, text, after)))
        return
    chunks = list(truncation.split("input", Framed(before, text, after)))
    pieces = [chunk[len(before) : len(chunk) - len(after)] for chunk in chunks]
    assert chunks == [before + piece + after for piece in pieces]
    assert 1 <= len(chunks) <= max_chunks
    assert max(map(len, chunks)) <= limit
    kept = min(len(text), room * max_chunks)
    assert [token for piece in pieces for token in piece] == (text[len(text) - kept :] if keeps_end else text[:kept])
