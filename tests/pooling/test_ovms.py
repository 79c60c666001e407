"""OVMS's tasks embeddings and rerank: their flags, graphs and routes, with safetensors and with IR."""

import json
import os

import numpy as np
import pytest

from tests.support.checkpoints import copy
from tests.support.ir import save_encoder_ir
from tests.support.mock_hub import REPO, MockHub
from tests.support.pooling import CLASSIFIER, CONTEXT, embed, letters, save_family, score
from tests.support.serving import answer, refusal
from tokenmill import LLM, InvalidInputError, ModelLoadError
from tokenmill.cli.main import main

TEXTS, LONG = [letters(count) for count in (1, 30, 100)], letters(300)
FLOAT32 = {"plugin_config": {"INFERENCE_PRECISION_HINT": "f32"}}
GRAPH = """
input_stream: "REQUEST_PAYLOAD:input"
output_stream: "RESPONSE_PAYLOAD:output"
node {
  name: "%(kind)sExecutor"
  input_side_packet: "%(packet)s"
  calculator: "%(kind)sCalculatorOV"
  input_stream: "REQUEST_PAYLOAD:input"
  output_stream: "RESPONSE_PAYLOAD:output"
  node_options: {
    [type.googleapis.com / mediapipe.%(kind)sCalculatorOVOptions]: {
      models_path: "./",
      target_device: "CPU",
      plugin_config: '{"NUM_STREAMS": "2", "INFERENCE_PRECISION_HINT": "f32"}',
      %(options)s
    }
  }
}
"""


def write_graph(folder, kind, options):
    packet = f"{kind.upper()}_NODE_RESOURCES:{kind.lower()}_servable"
    (folder / "graph.pbtxt").write_text(GRAPH % {"kind": kind, "packet": packet, "options": options})


@pytest.fixture(scope="module")
def repository(bert, cross_encoder, tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    write_graph(save_encoder_ir(bert, root / "embedder"), "Embeddings", "truncate: true, pooling: LAST")
    write_graph(save_encoder_ir(cross_encoder, root / "reranker", CLASSIFIER), "Rerank", "max_allowed_chunks: 5")
    entries = [{"config": {"name": name, "base_path": name}} for name in ("embedder", "reranker")]
    (root / "config.json").write_text(json.dumps({"model_config_list": entries}))
    return root


def test_a_repository_of_ir_serves_both_tasks(ovms, repository, bert, cross_encoder):
    server = ovms("--config_path", repository / "config.json")
    reply = server.sdk.embeddings.create(model="embedder", input=[*TEXTS, LONG])
    with LLM(bert, pooler_config={"pooling_type": "LAST"}, kv_cache_dtype="f32") as llm:
        expected = embed(llm, [*TEXTS, LONG], truncate=True)
    assert np.array([item.embedding for item in reply.data]) == pytest.approx(expected, abs=1e-4)
    assert reply.model is None

    def rerank(documents, **fields):
        return server.http.post("/v3/rerank", json={"model": "reranker", "query": "a", "documents": documents} | fields)

    chunks = [" ".join(LONG.replace(" ", "")[start : start + CONTEXT - 4]) for start in range(0, 300, CONTEXT - 4)]
    with LLM(cross_encoder, kv_cache_dtype="f32") as llm:
        expected = [score(llm, "a", TEXTS[1])[0], score(llm, "a", chunks).max()]
    assert answer(rerank([TEXTS[1], " ".join(chunks)])) == {
        "results": [
            {"index": index, "relevance_score": pytest.approx(expected[index], abs=1e-4)}
            for index in np.argsort(expected)[::-1]
        ]
    }
    assert answer(rerank(["b"], return_documents=True))["results"][0]["document"] == {"text": "b"}
    assert "over 5 chunks" in refusal(rerank([LONG, LONG]))["message"]
    assert (
        "is a reranker"
        in refusal(server.http.post("/v3/embeddings", json={"model": "reranker", "input": "a"}))["message"]
    )


def test_ir_gives_the_same_answer_in_any_batch(repository, tmp_path):
    roberta = save_family(tmp_path / "roberta", "xlm_roberta")
    with LLM(save_encoder_ir(roberta, tmp_path / "ir"), **FLOAT32) as llm:
        vectors = embed(llm, [*TEXTS, LONG], truncate=True)
        assert (embed(llm, TEXTS[1]) == vectors[1]).all()
        with pytest.raises(InvalidInputError, match="makes embeddings"):
            llm.generate("a")
    with LLM(roberta, pooler_config={"pooling_type": "CLS"}, kv_cache_dtype="f32") as llm:
        assert vectors == pytest.approx(embed(llm, [*TEXTS, LONG], truncate=True), abs=1e-4)


def test_ir_of_another_task_is_refused(repository, cross_encoder, tmp_path):
    folder = copy(repository / "embedder", tmp_path / "model")
    (folder / "config.json").write_bytes((cross_encoder / "config.json").read_bytes())
    with pytest.raises(ModelLoadError, match="export it with --task text-classification"):
        LLM(folder)


def test_a_pulled_model_has_the_graph_that_the_flags_said(ovms, bert, tmp_path):
    hub = MockHub(bert)
    flags = ["--source_model", REPO, "--model_repository_path", tmp_path / "models", "--weight-format", "fp32"]
    flags += ["--task", "embeddings", "--pooling", "mean", "--normalize", "false", "--num_streams", "2"]
    try:
        server = ovms(
            *flags, env=os.environ | {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_TOKEN": ""}
        )
    finally:
        hub.stop()
    written = (tmp_path / "models" / REPO / "graph.pbtxt").read_text()
    assert 'input_side_packet: "EMBEDDINGS_NODE_RESOURCES:embeddings_servable"' in written
    with LLM(bert, pooler_config={"use_activation": False}) as llm:
        assert server.sdk.embeddings.create(model=REPO, input="a").data[0].embedding == embed(llm, "a")[0].tolist()
    assert refusal(server.http.post("/v3/embeddings", json={"model": REPO, "input": LONG}))["param"] == "input"


def test_the_task_is_inferred_and_its_flags_are_checked(bert, cross_encoder, tmp_path, capsys):
    for source, task in ((bert, "embeddings"), (cross_encoder, "rerank")):
        command = ["ovms", "--configure", "--model_path", str(copy(source, tmp_path / task))]
        assert main(command) == 0
        assert f"{task.title()}CalculatorOV" in (tmp_path / task / "graph.pbtxt").read_text()
    assert main([*command, "--pooling", "CLS"]) != 0
    assert "--pooling does not apply to the task rerank" in capsys.readouterr().err
