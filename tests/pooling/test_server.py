"""The routes, through the real clients where there are any."""

import subprocess
import sys
from pathlib import Path

import cohere
import numpy as np
import openai
import pytest
from langchain_openai import OpenAIEmbeddings

from tests.support.checkpoints import SMOL
from tests.support.pooling import MARCO, MINILM, embed, score, unit
from tests.support.serving import NAME, ThreadedServer, answer, refusal, serve_command
from tokenmill import LLM
from tokenmill.checkpoint.hub.cache import fetch

QUERY = "What do pandas eat?"
DOCUMENTS = ["Paris lies on the Seine.", "Pandas eat bamboo.", "A panda is a bear.", "Ünïcödé 熊猫"]
LONG = "The ferry waited at the pier. " * 100


def served(llm):
    server = ThreadedServer(llm)
    server.post = lambda path, **body: server.http.post(path, json=body)
    yield server
    server.close()


@pytest.fixture(scope="module")
def embedder(minilm):
    yield from served(minilm)


@pytest.fixture(scope="module")
def reranker(marco):
    yield from served(marco)


@pytest.mark.parametrize("encoding", [openai.omit, "float"])
def test_the_openai_sdk_gets_the_same_bits(embedder, encoding):
    reply = embedder.sdk.embeddings.create(model=NAME, input=DOCUMENTS, encoding_format=encoding, user="someone")
    assert [item.embedding for item in reply.data] == embed(embedder.llm, DOCUMENTS).tolist()
    assert [item.index for item in reply.data] == [0, 1, 2, 3]
    count = sum(len(result.prompt_token_ids) for result in embedder.llm.embed(DOCUMENTS))
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == (NAME, count, count)


def test_token_ids_and_dimensions(embedder):
    ids, expected = embedder.llm.embed(QUERY)[0].prompt_token_ids, unit(embed(embedder.llm, QUERY)[0, :32])
    for value, extra in ((QUERY, {}), (ids, {}), ([ids], {}), ([ids[1:-1]], {"add_special_tokens": True})):
        [item] = embedder.sdk.embeddings.create(model=NAME, input=value, dimensions=32, extra_body=extra).data
        assert item.embedding == pytest.approx(expected, abs=1e-6)


def test_truncation_from_either_side(embedder):
    words = "one two three four five six"
    for side, kept in (("right", "one two"), ("left", "five six")):
        cut = answer(embedder.post("/v1/embeddings", input=words, truncate_prompt_tokens=4, truncation_side=side))
        assert cut["data"][0]["embedding"] == embed(embedder.llm, kept)[0].tolist()
    for asked in ({"truncate_prompt_tokens": -1}, {"truncate": True}):
        assert answer(embedder.post("/v1/embeddings", input=LONG, **asked))["usage"]["total_tokens"] == 256


def test_a_prompt_survives_truncation_from_the_left(embedder):
    asked = {"text_1": "a b c two", "text_2": "one two", "truncate_prompt_tokens": 4, "truncation_side": "left"}
    reply = answer(embedder.post("/score", **asked, instruction="one "))
    assert reply["data"][0]["score"] == pytest.approx(1, abs=1e-6)


def test_langchain(embedder, monkeypatch):
    settings = {"model": NAME, "base_url": f"{embedder.url}/v1", "api_key": "none"}
    client = OpenAIEmbeddings(**settings, check_embedding_ctx_length=False)
    assert client.embed_documents(DOCUMENTS) == embed(embedder.llm, DOCUMENTS).tolist()
    assert client.embed_query(QUERY) == embed(embedder.llm, QUERY)[0].tolist()

    class OtherVocabulary:  # tiktoken would download OpenAI's
        def encode_ordinary(self, text):
            return list(text.encode())

    monkeypatch.setattr("tiktoken.encoding_for_model", lambda _: OtherVocabulary())
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        OpenAIEmbeddings(**settings).embed_query(QUERY)


def test_both_cohere_clients(reranker):
    expected = score(reranker.llm, QUERY, DOCUMENTS)
    settings, asked = {"api_key": "none", "base_url": reranker.url}, {"model": NAME, "query": QUERY, "top_n": 2}
    second = cohere.ClientV2(**settings).rerank(documents=DOCUMENTS, max_tokens_per_doc=4096, **asked)
    documents = [{"text": text} for text in DOCUMENTS]
    first = cohere.Client(**settings).rerank(documents=documents, return_documents=True, **asked)
    for reply in (first, second):
        assert [(ranked.index, ranked.relevance_score) for ranked in reply.results] == [
            (1, expected[1]),
            (2, expected[2]),
        ]
    assert first.results[0].document.text == DOCUMENTS[1]


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_reranking_as_vllm_and_jina_do(reranker, path):
    reply = answer(reranker.post(path, query=QUERY, documents=DOCUMENTS, use_activation=True))
    assert reply.keys() == {"id", "model", "usage", "meta", "results"}
    expected = 1 / (1 + np.exp(-score(reranker.llm, QUERY, DOCUMENTS)))
    assert reply["results"] == [
        {"index": index, "relevance_score": pytest.approx(expected[index]), "document": {"text": DOCUMENTS[index]}}
        for index in np.argsort(-expected)
    ]


def test_texts_get_a_bare_list(reranker):
    best = {"index": 1, "score": score(reranker.llm, QUERY, DOCUMENTS[1])[0]}
    assert answer(reranker.post("/rerank", query=QUERY, texts=DOCUMENTS, top_n=1)) == [best]
    assert answer(reranker.post("/rerank", query=QUERY, documents=[]))["results"] == []


def test_a_long_document_takes_its_best_chunk(reranker):
    def relevance(**fields):
        reply = answer(reranker.post("/v1/rerank", query=QUERY, documents=[LONG + DOCUMENTS[1]], **fields))
        return reply["results"][0]["relevance_score"]

    room = 512 - len(reranker.llm.score(QUERY, "")[0].prompt_token_ids)
    rest = " ".join(LONG.replace(".", " .").split()[room:])  # each of its words is a token
    assert relevance(max_chunks_per_doc=10) == score(reranker.llm, QUERY, rest + DOCUMENTS[1])[0]
    assert relevance(max_chunks_per_doc=1) == score(reranker.llm, QUERY, LONG, truncate=True)[0]
    assert relevance(max_tokens_per_doc=7) == score(reranker.llm, QUERY, LONG[:29])[0]


@pytest.mark.parametrize("names", [("text_1", "text_2"), ("queries", "items"), ("data_1", "data_2")])
def test_scores_come_in_order(embedder, reranker, names):
    for server, path in ((embedder, "/score"), (reranker, "/v1/score")):
        reply = answer(server.post(path, **dict(zip(names, (QUERY, DOCUMENTS), strict=True))))
        scores = enumerate(score(server.llm, QUERY, DOCUMENTS))
        assert reply["data"] == [{"index": index, "object": "score", "score": value} for index, value in scores]


@pytest.mark.parametrize(
    ("path", "body", "param", "words"),
    [
        ("/v1/embeddings", {"input": ["a", LONG]}, "input[1]", "came to 702 tokens, and the limit is 256"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "input", "has 2049 items, and the limit is 2048"),
        ("/v1/embeddings", {"input": ["a", ""]}, "input[1]", "must not be empty"),
        ("/v1/embeddings", {"input": []}, "input", "must not be empty"),
        ("/v1/embeddings", {"input": [[1], {"a": 1}]}, "input[1]", "must be text or"),
        ("/v1/embeddings", {"input": [1, "a"]}, "input", "must be"),
        ("/v1/embeddings", {"input": [10**6]}, "input", "30521"),
        ("/v1/embeddings", {}, "input", "is required"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, "dimensions", "384"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format", "base64"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 257}, "truncate_prompt_tokens", "256"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "input", "no room"),
        ("/v1/embeddings", {"input": "a", "priority": 1}, "priority", "--scheduling-policy"),
        ("/rerank", {"query": "a", "documents": ["a", LONG]}, "documents[1]", "the limit is 256"),
        ("/rerank", {"query": "a", "documents": ["a"] * 10001}, "documents", "the limit is 10000"),
        ("/rerank", {"query": "a", "documents": [{"title": "a"}]}, "documents[0]", "must be text"),
        ("/rerank", {"query": "a", "documents": "a"}, "documents", "a list of texts"),
        ("/rerank", {"query": "a", "documents": ["a"], "rank_fields": ["title"]}, "rank_fields", "not supported"),
        ("/score", {"text_1": ["a", "b"], "text_2": ["c"]}, "text_1", "has 2 texts for 1 documents"),
        ("/v1/completions", {"prompt": "a"}, "model", "makes embeddings"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "model", "makes embeddings"),
        ("/v1/responses", {"input": "a"}, "model", "makes embeddings"),
    ],
)
def test_a_bad_request_names_its_field(embedder, path, body, param, words):
    error = refusal(embedder.post(path, **body))
    assert (error["param"], words in error["message"]) == (param, True), error


def test_a_model_of_another_kind_says_what_it_does(reranker, tiny):
    assert "is a reranker" in refusal(reranker.post("/v1/embeddings", input="a"))["message"]
    assert answer(reranker.http.get("/v1/models"))["data"][0]["task"] == "score"
    message = {"model": NAME, "max_tokens": 1, "messages": [{"role": "user", "content": "a"}]}
    for path in ("/v1/messages", "/v1/messages/count_tokens"):
        assert "is a reranker" in reranker.post(path, **message).json()["error"]["message"]
    with LLM(tiny) as llm:
        for server in served(llm):
            assert "generates text" in refusal(server.post("/rerank", query="a", documents=["b"]))["message"]


def test_the_example_answers_from_a_folder(tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/ferry.md").write_text(f"# Ferry\n\n{LONG}\n\nThe ferry's captain is called Ingrid.")
    for index, text in enumerate(DOCUMENTS):
        (tmp_path / f"notes/{index}.txt").write_text(text)
    models = ", ".join(
        f'{{"config": {{"name": "{name}", "base_path": "{fetch(name)}"}}}}' for name in (MINILM, MARCO, SMOL)
    )
    (tmp_path / "config.json").write_text(f'{{"model_config_list": [{models}]}}')
    with serve_command(tmp_path / "log", "--config", tmp_path / "config.json") as (_, url):
        script, question = Path(__file__).parents[2] / "examples/documents/ask.py", "Who is the captain of the ferry?"
        command = [sys.executable, script, tmp_path / "notes", question, "--url", f"{url}/v1", "--chat-model", SMOL]
        printed = subprocess.check_output(command, text=True, timeout=300)
    assert "Ingrid" in printed
    assert "Sources: ferry.md" in printed
