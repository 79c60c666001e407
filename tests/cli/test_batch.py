import json
import subprocess

import pytest

from tests.support.checkpoints import copy
from tests.support.commands import COMMAND
from tests.support.pooling import embed, save_family
from tests.support.scripted import wait_until
from tokenmill import LLM, SamplingParams
from tokenmill.cli.main import main


def row(name, url="/v1/completions", **body):
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": {"model": "gpt"} | body})


@pytest.fixture
def batch(tmp_path, capsys):
    def run(model, lines=None, code=0):
        if lines is not None:
            (tmp_path / "in.jsonl").write_text("\ufeff" + "\r\n".join(lines))
        assert main(["batch", str(model), "-i", str(tmp_path / "in.jsonl"), "-o", str(tmp_path / "out.jsonl")]) == code
        return (
            capsys.readouterr().err if code else [*map(json.loads, (tmp_path / "out.jsonl").read_bytes().splitlines())]
        )

    return run


def test_each_request_gets_an_answer_or_an_error_row(batch, tiny):
    hello, greedy = [{"role": "user", "content": "Hello"}], {"temperature": 0, "max_tokens": 5}
    good = [row("chat", "/v1/chat/completions", messages=hello, **greedy), "", row("text", prompt="Once", **greedy)]
    bad = [row("long", prompt="a " * 600), row("url", "/v1/images"), row("stream", prompt="a", stream=True)]
    rows = batch(tiny, [*good, *bad, row("kind", "/v1/embeddings", input="a"), "{not json", "[]"])
    bodies = {row["custom_id"]: row["response"]["body"] for row in rows if not row["error"]}
    with LLM(tiny) as llm:
        [chat], [text] = llm.chat(hello, SamplingParams(**greedy)), llm.generate("Once", SamplingParams(**greedy))
    assert bodies["chat"]["choices"][0]["message"]["content"] == chat.outputs[0].text
    assert bodies["text"]["choices"][0]["text"] == text.outputs[0].text
    errors = sorted(row["error"]["message"] for row in rows if row["error"] and row["response"]["status_code"] == 400)
    starts = [
        "4: prompt came to",
        "5: request.url must",
        "6: stream is not",
        "7: model generates",
        "8: the line is not",
        "9: request must",
    ]
    assert [message[: len(start) + 5] for message, start in zip(errors, starts, strict=True)] == [
        f"line {start}" for start in starts
    ]


def test_embeddings(batch, tmp_path):
    [answer] = batch(save_family(tmp_path / "model", "bert"), [row("a", "/v1/embeddings", input=["a b", "c"])])
    with LLM(tmp_path / "model") as llm:
        assert [item["embedding"] for item in answer["response"]["body"]["data"]] == embed(llm, ["a b", "c"]).tolist()


def test_a_killed_run_goes_on_with_no_row_lost_or_doubled(batch, tiny, tmp_path):
    requests, output = (
        [row(index, prompt=[index], max_tokens=1 + index % 5) for index in range(900)],
        tmp_path / "out.jsonl",
    )
    (tmp_path / "in.jsonl").write_text("\n".join(requests))
    with subprocess.Popen(
        [*COMMAND, "batch", tiny, "-i", tmp_path / "in.jsonl", "-o", output, "--max-num-seqs", "1"]
    ) as process:
        wait_until(lambda: output.exists() and output.stat().st_size > 5000)
        assert "another run is writing" in batch(tiny, code=1)
        process.kill()
    output.write_bytes(kept := output.read_bytes()[:-40])  # as if in the middle of a write
    assert kept.count(b"\n") < 900
    assert sorted(row["custom_id"] for row in batch(tiny)) == list(range(900))
    assert output.read_bytes().startswith(kept.rpartition(b"\n")[0])
    assert len(batch(tiny)) == 900
    assert "with this model" in batch(copy(tiny, tmp_path / "other"), code=1)


@pytest.mark.parametrize("content", ["my notes", "my notes\n", '{"id":"batch_req_1_00000000"}\n'])
def test_an_output_file_of_something_else_is_left_alone(batch, tiny, tmp_path, content):
    (tmp_path / "out.jsonl").write_text(content)
    assert "lines that do not answer" in batch(tiny, [row("a", prompt="a")], code=1)
    assert (tmp_path / "out.jsonl").read_text() == content
