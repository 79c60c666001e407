"""The command on a Ray cluster of two nodes."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.support.adapters import save_adapter
from tests.support.checkpoints import save_random_llama
from tests.support.pooling import embed, letters, save_family
from tests.support.ranks import is_gone, listening_hosts
from tests.support.scripted import wait_until
from tests.support.serving import Client, ThreadedServer, answer, refusal, serve_command, text_of
from tokenmill import LLM

KEY = "secret"


def actors(environment, name):
    """Those of this cluster."""
    found = []
    for process in psutil.process_iter(["cmdline", "environ"]):
        command, variables = process.info["cmdline"] or [""], process.info["environ"] or {}
        if command[0].startswith(f"ray::{name}") and variables.get("RAY_TMPDIR") == environment["RAY_TMPDIR"]:
            found.append(process)
    return found


@pytest.fixture(scope="module")
def alone(tiny, tmp_path_factory):
    save_adapter(tiny, adapter := tmp_path_factory.mktemp("adapter"))
    with LLM(tiny, lora_modules={"tuned": adapter}) as llm:
        server = ThreadedServer(llm)
        server.adapter = adapter
        yield server
        server.close()


def test_a_model_splits_across_the_nodes(tiny, alone, cluster, ray_environment, tmp_path):
    with serve_command(tmp_path / "log", tiny, "-pp", 2, "--ray-address", cluster, env=ray_environment) as (
        process,
        url,
    ):
        client, ranks = Client(url), actors(ray_environment, "_RankActor")
        assert len({rank.ppid() for rank in ranks}) == 2
        assert listening_hosts([process.pid, *(rank.pid for rank in ranks)]) == {"127.0.0.1"}
        asked = {"prompt": ["Once upon a time", "One, two"], "logprobs": 2}
        assert answer(client.complete(**asked))["choices"] == answer(alone.complete(**asked))["choices"]

        ranks[0].kill()
        wait_until(lambda: client.http.get("/health").status_code == 503)
        assert "was lost" in refusal(client.complete("Hello"), 500)["message"]
        wait_until(lambda: is_gone(ranks[1].pid))


def test_replicas_embed_as_one_server_does(cluster, ray_environment, tmp_path):
    model, texts = save_family(tmp_path / "bert", "bert"), [letters(count) for count in range(1, 100)]
    flags = ["--replicas", 2, "--ray-address", cluster]
    with LLM(model) as llm, serve_command(tmp_path / "log", model, *flags, env=ray_environment) as (process, url):
        reply = Client(url).sdk.embeddings.create(model=str(model), input=texts)
        assert [item.embedding for item in reply.data] == embed(llm, texts).tolist()
        process.terminate()
        assert process.wait(60) == 0


class TestReplicas:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tiny, alone, cluster, ray_environment, tmp_path_factory):
        log = tmp_path_factory.mktemp("replicas") / "log"
        flags = ["--replicas", 2, "--ray-address", cluster, "--api-key", KEY, "--served-model-name", "model"]
        flags += ["--lora-modules", f"tuned={alone.adapter}", "--enable-runtime-lora"]
        with serve_command(log, tiny, *flags, env=ray_environment) as (process, url):
            client = Client(url, KEY)
            client.replicas = lambda: [int(pid) for pid in re.findall(r"replica \d: process (\d+)", log.read_text())]
            yield client
            process.kill()  # even so, nothing is left on the cluster
            wait_until(lambda: not any(actors(ray_environment, name) for name in ("Serve", "Proxy", "Heir")))

    def test_they_answer_as_one_server_does(self, server, alone, ray_environment):
        assert len({psutil.Process(pid).ppid() for pid in server.replicas()}) == 2
        assert listening_hosts([actor.pid for actor in actors(ray_environment, "")]) == {"127.0.0.1"}
        messages, greedy = [{"role": "user", "content": "Hello"}], {"temperature": 0, "max_tokens": 12}
        stream = server.sdk.chat.completions.create(model="model", messages=messages, stream=True, **greedy)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == text_of(
            alone.chat("Hello", **greedy)
        )
        shaped = {"structured_outputs": {"regex": "[a-f]{3} is it"}}
        for fields in ({"logprobs": 2}, {"model": "tuned"}, {"n": 3, "seed": 5, "temperature": 1}, shaped):
            ours, theirs = (answer(side.complete(["One", "Two", "Three"], **fields)) for side in (server, alone))
            assert ours["choices"] == theirs["choices"]
        assert answer(server.complete([5] * 512, max_tokens=0, echo=True))["usage"]["prompt_tokens"] == 512
        assert Client(server.url).complete("Hello").status_code == 401
        assert refusal(server.complete("word " * 600))["code"] == "context_length_exceeded"

    def test_an_adapter_is_checked_as_it_is_loaded(self, server, alone, tmp_path):
        save_adapter(save_random_llama(tmp_path / "wider", hidden_size=96), tmp_path / "unfit")
        loading = server.http.post("/v1/load_lora_adapter", json={"lora_name": "b", "lora_path": f"{tmp_path}/unfit"})
        assert "has the shape" in refusal(loading)["message"]

    def test_a_client_that_leaves_cancels_its_request(self, server):
        for stream in (True, False):
            body = {"prompt": ["Hello"] * 8, "n": 128, "max_tokens": 500, "ignore_eos": True, "stream": stream}
            with server.send_only("/v1/completions", body):
                wait_until(lambda: server.metric("vllm:num_requests_running"))
            wait_until(lambda: not server.metric("vllm:num_requests_running"))
            assert not server.metric("vllm:num_requests_waiting")

    def test_conversations_keep_their_cache(self, server, alone):
        def converse(client, number):
            messages, hits = [{"role": "system", "content": "Answer as briefly as you can. " * 4}], 0
            for turn in range(4):
                messages.append({"role": "user", "content": f"This is person {number}, in turn {turn}. " * 5})
                reply = answer(client.chat(messages, max_tokens=8))
                messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
                hits += reply["usage"]["prompt_tokens_details"]["cached_tokens"]
            return hits

        with ThreadPoolExecutor(12) as pool:
            ours, theirs = (sum(pool.map(converse, [side] * 12, range(12))) for side in (server, alone))
        assert ours >= 0.9 * theirs > 0
        assert server.http.post("/reset_prefix_cache").status_code == 200
        wait_until(lambda: not server.metric("tokenmill:kv_cache_tokens", state="cached"))

    def test_a_replica_that_dies_loses_only_its_own_requests_and_is_replaced(self, server, alone):
        def start(number):
            asked = {"prompt": f"Story {number}", "max_tokens": 300, "n": 4, "extra_body": {"ignore_eos": True}}
            next(stream := server.sdk.completions.create(model="model", stream=True, **asked))
            return stream

        def finish(stream):
            try:
                return sum(chunk.choices[0].finish_reason == "length" for chunk in stream)
            except openai.APIError as error:
                return str(error)

        with ThreadPoolExecutor(4) as pool:
            streams = list(pool.map(start, range(4)))
            os.kill(server.replicas()[0], signal.SIGKILL)
            meanwhile = [text_of(server.complete(f"Other {number}")) for number in range(4)]
            outcomes = list(pool.map(finish, streams))
        assert meanwhile == [text_of(alone.complete(f"Other {number}")) for number in range(4)]
        assert 4 in outcomes
        assert "replica was lost" in json.dumps(outcomes)
        assert server.http.get("/health").status_code == 200

        wait_until(lambda: len(server.replicas()) == 3)
        os.kill(server.replicas()[1], signal.SIGKILL)  # so that the new one must answer, and fetch the adapter
        wait_until(lambda: server.complete("Hello", model="tuned").status_code == 200)
        assert text_of(server.complete("Hello", model="tuned")) == text_of(alone.complete("Hello", model="tuned"))
