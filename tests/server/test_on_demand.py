"""One server for every local model: loading on first use, making room, and managing models by name."""

import json
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import anthropic
import ollama
import openai
import pytest

from tests.support.adapters import save_adapter
from tests.support.checkpoints import copy, save_random_llama
from tests.support.commands import tokenmill
from tests.support.disk import use_own_disk
from tests.support.gguf_files import write_gguf
from tests.support.mock_hub import REPO, MockHub
from tests.support.ollama_store import add_to_store, contents
from tests.support.pooling import embed, save_family
from tests.support.scripted import wait_until
from tests.support.serving import Client, ThreadedServer, answer, refusal, serve_command, text_of
from tokenmill import LLM, ModelLoadError, SamplingParams
from tokenmill.engine.cache.memory_budget import MEMORY_BUDGET
from tokenmill.options import Options
from tokenmill.server.model_manager import ModelManager
from tokenmill.server.model_plans import LocalPlans, ModelPlan
from tokenmill.server.on_demand import OnDemandManager
from tokenmill.server.served_model import ServedModel

HI = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    copy(tiny, root / "org/Alpha")
    save_random_llama(root / "org/beta", num_hidden_layers=1)
    save_random_llama(root / "gamma", num_hidden_layers=3)
    save_family(root / "embedder", "bert")
    return root


@pytest.fixture
def start(models, tmp_path, caplog):
    """Starts a server on this process's memory. Its `loads` lists the models that it has loaded, in order."""
    servers = []

    def start(on_demand=None, options=None, before_load=lambda: None, **settings):
        shared = {"models_dir": [models], "download_dir": tmp_path / "hub", "threads": 1} | (options or {})
        loads, plans = [], LocalPlans(shared, ServedModel)

        def watched(plan):
            return replace(plan, load=lambda: (loads.append(plan.name), before_load(), plan.load())[-1])

        manager = OnDemandManager(lambda: [*map(watched, plans.for_catalog())], Options(**shared), **on_demand or {})
        server = ThreadedServer(manager, **settings)
        server.loads, server.ollama = loads, ollama.Client(server.url, trust_env=False)
        server.loaded = lambda: {model.name.removesuffix(":latest") for model in server.ollama.ps().models}
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.close()
        server.service.models.close()


def ask(server, model, prompt="Once", **fields):
    return text_of(server.complete(prompt, model=model, max_tokens=6, **fields))


def test_models_are_listed_unloaded_and_load_once_on_first_use(start, models):
    server = start()
    listed = {
        entry["id"]: (entry["task"], entry["status"], entry["max_model_len"])
        for entry in answer(server.http.get("/v1/models"))["data"]
    }
    assert listed == {"embedder": ("embed", "unloaded", 128)} | dict.fromkeys(
        ["gamma", "org/Alpha", "org/beta"], ("generate", "unloaded", 512)
    )
    assert (server.ollama.show("alpha").capabilities, server.http.get("/health").status_code) == (
        ["completion", "tools"],
        200,
    )
    assert server.loads == []
    with ThreadPoolExecutor(8) as callers:
        assert (
            len(
                set(
                    callers.map(lambda name: ask(server, name), ["org/Alpha", "ALPHA", "alpha:latest", "org/alpha"] * 2)
                )
            )
            == 1
        )
    assert server.loads == ["org/Alpha"]
    with LLM(models / "gamma", weight_format="int4") as llm:
        assert (
            ask(server, "Gamma:INT4")
            == llm.generate("Once", SamplingParams(temperature=0, max_tokens=6))[0].outputs[0].text
        )
    assert server.loaded() == {"org/Alpha", "gamma:int4"}


def test_a_name_is_never_a_path_nor_a_download(start, models, tiny, monkeypatch, tmp_path):
    hub = MockHub(tiny)
    hub.use_in_process(monkeypatch, tmp_path / "hub")
    server = start()
    for name in (str(tiny), str(models / "gamma"), "../" + models.name + "/gamma", REPO, f"hf.co/{REPO}", "", "\0"):
        assert refusal(server.complete("a", model=name), 404)["code"] == "model_not_found"
    assert "did you mean gamma?" in refusal(server.complete("a", model="gamna"), 404)["message"]
    assert "text" in answer(start(options={"draft_source_model": REPO}).complete("a", model="gamma"))["choices"][0]
    hub.stop()
    assert (server.loads, hub.paths) == ([], [])


def test_keep_alive_unloads_an_idle_model_and_a_request_can_change_it(start):
    server = start({"keep_alive": 0.05})
    server.ollama.generate("gamma", keep_alive="1h")
    ask(server, "beta")
    wait_until(lambda: server.loaded() == {"gamma"})
    assert server.ollama.generate("gamma", keep_alive=0).done_reason == "unload"
    assert server.loaded() == set()
    assert server.ollama.chat("gamma", HI, keep_alive=0, options={"num_predict": 1}).done
    wait_until(lambda: not server.loaded())


def test_the_least_recently_used_idle_model_goes_and_a_busy_one_is_waited_for(start):
    server = start({"max_loaded": 2})
    for name in ("alpha", "beta", "alpha", "gamma"):
        ask(server, name)
    assert server.loaded() == {"org/Alpha", "gamma"}

    go_on, held = threading.Event(), []
    for resident in server.service.models.residents.values():
        backend = resident.model.loaded.engine.backend
        backend.forward = lambda *chunks, run=backend.forward: (held.append(1), go_on.wait(60), run(*chunks))
    with ThreadPoolExecutor(4) as callers:
        busy = [callers.submit(ask, server, name) for name in ("alpha", "gamma")]
        wait_until(lambda: len(held) == 2)
        waiting = callers.submit(ask, server, "beta")
        wait_until(lambda: any(resident.is_making_way for resident in server.service.models.residents.values()))
        assert (server.loaded(), waiting.done()) == ({"org/Alpha", "gamma"}, False)
        assert server.sdk.models.retrieve("beta").status == "loading"
        go_on.set()
        assert all(future.result() for future in [*busy, waiting])


def test_a_load_that_nobody_waits_for_displaces_no_busy_model(start):
    server, go_on = start({"max_loaded": 1}), threading.Event()
    ask(server, "alpha")
    [resident] = server.service.models.residents.values()
    backend = resident.model.loaded.engine.backend
    backend.forward = lambda *chunks, run=backend.forward: (go_on.wait(60), run(*chunks))
    with ThreadPoolExecutor(1) as callers:
        busy = callers.submit(ask, server, "alpha")
        wait_until(lambda: resident.num_requests)
        with server.send_only("/v1/completions", {"model": "beta", "prompt": "a"}):
            wait_until(lambda: resident.is_making_way)
        wait_until(lambda: not resident.is_making_way)
        go_on.set()
        assert busy.result()
    assert (server.loaded(), server.loads) == ({"org/Alpha"}, ["org/Alpha"])


def test_a_model_that_has_failed_is_not_answered_for_by_one_with_a_like_name(tiny_server):
    def fail():
        raise ModelLoadError("it is broken")

    sound = ModelPlan("org/qwen", 1, lambda: ServedModel(tiny_server.llm._model, ["org/qwen"]))
    server = ThreadedServer(ModelManager(lambda: [sound, ModelPlan("qwen", 1, fail)]))
    assert [server.complete("a", model=name).status_code for name in ("qwen", "Qwen:latest", "ORG/qwen")] == [
        503,
        503,
        200,
    ]
    server.close()


def test_three_models_in_the_memory_of_two_answer_as_they_do_alone(start, models, monkeypatch):
    rng = random.Random(0)
    requests = [
        (rng.choice(["org/Alpha", "org/beta", "gamma"]), f"Story {rng.randrange(9)}", rng.randrange(3))
        for _ in range(200)
    ]
    expected, others = {}, len(MEMORY_BUDGET._claims)
    for name in ("org/Alpha", "org/beta", "gamma"):
        with LLM(models / name, threads=1) as llm:
            fixed_bytes = MEMORY_BUDGET._claims[-1].fixed_bytes
            for asked, prompt, seed in set(requests):
                if asked == name:
                    expected[asked, prompt, seed] = (
                        llm.generate(prompt, SamplingParams(seed=seed, max_tokens=6))[0].outputs[0].text
                    )
    available = int(2.6 * fixed_bytes) + sum(
        claim.fixed_bytes - claim.usage.resident - claim.touched_bytes for claim in MEMORY_BUDGET._claims
    )
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=available))
    counts = []
    server = start(before_load=lambda: counts.append(len(MEMORY_BUDGET._claims) - others))
    with ThreadPoolExecutor(24) as callers:
        texts = list(
            callers.map(lambda request: ask(server, request[0], request[1], seed=request[2], temperature=1), requests)
        )
    assert texts == [expected[request] for request in requests]
    assert max(counts) == len(MEMORY_BUDGET._claims) - others == 2
    assert len(server.loads) > 3


def test_a_swap_finds_long_prompts_on_disk_until_they_are_reset(start, monkeypatch, tmp_path):
    use_own_disk(monkeypatch, tmp_path / "cache")
    server = start({"max_loaded": 1}, {"prefix_cache_disk": 2**30})

    def cached_tokens():
        usage = answer(server.complete(list(range(100, 500)), model="alpha", max_tokens=1))["usage"]
        ask(server, "beta")
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert (cached_tokens(), cached_tokens()) == (0, 384)
    server.http.post("/reset_prefix_cache")
    assert cached_tokens() == 0


@pytest.mark.parametrize("dialect", ["chat", "completions", "responses", "messages", "ollama"])
def test_a_stream_is_kept_alive_while_its_model_loads(start, dialect):
    may_load = threading.Event()
    server = start(before_load=lambda: may_load.wait(60), ping_interval=0.01)
    claude = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)

    def open_stream(count):
        asked = {"model": "beta", "stream": True}
        return {
            "chat": lambda: server.sdk.chat.completions.create(messages=HI, max_tokens=count, **asked),
            "completions": lambda: server.sdk.completions.create(prompt="a", max_tokens=count, **asked),
            "responses": lambda: server.sdk.responses.create(input="a", max_output_tokens=count, **asked),
            "messages": lambda: claude.messages.create(messages=HI, max_tokens=count, **asked),
            "ollama": lambda: [
                next(lines := server.ollama.chat(messages=HI, options={"num_predict": count}, **asked)),
                lines,
            ][1],
        }[dialect]()

    stream = open_stream(16)  # it returns once the stream has opened
    assert not server.loaded()
    may_load.set()
    assert len(list(stream)) > 2


def test_a_model_that_fails_says_why_and_harms_no_other(start, tiny, tmp_path):
    weights = copy(tiny, tmp_path / "own/broken") / "model.safetensors"
    copy(tiny, tmp_path / "own/sound")
    server, whole = start(options={"models_dir": [tmp_path / "own"]}, ping_interval=0.01), weights.read_bytes()
    weights.write_bytes(whole[:100_000])
    assert "is truncated" in refusal(server.complete("a", model="broken"), 500)["message"]
    with pytest.raises(openai.APIError, match="is truncated"):
        list(server.sdk.responses.create(model="broken", input="a", stream=True))
    assert [model.id for model in server.sdk.models.list()] == ["sound"]
    assert server.http.get("/health").status_code == 200
    weights.write_bytes(whole)
    assert ask(server, "broken") == ask(server, "sound")


def test_a_flag_applies_to_the_models_that_it_suits(start, models, caplog):
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    server = start(options={"max_model_len": 256, "chat_template": template})
    assert answer(server.chat("Hello", model="beta", max_tokens=1))["usage"]["prompt_tokens"] == 1
    with LLM(models / "embedder") as llm:
        assert server.ollama.embed("embedder", "a b").embeddings == embed(llm, "a b").tolist()
    assert {model.name: model.context_length for model in server.ollama.ps().models} == {
        "org/beta:latest": 256,
        "embedder:latest": 128,
    }
    assert "--max-model-len is not applied to" in caplog.text


def test_ollama_s_store_is_served_in_place_with_its_settings(start, tiny, tmp_path, monkeypatch):
    store, gguf = tmp_path / "store", write_gguf(tiny, tmp_path / "tiny.gguf")
    settings = {"system": "Be brief.", "params": {"temperature": 0, "num_predict": 5, "stop": ["<|im_end|>"]}}
    settings |= {
        "template": "{{ .Prompt }}",
        "license": "MIT",
        "messages": [*HI, {"role": "assistant", "content": "Hi"}],
    }
    add_to_store(store, "registry.ollama.ai/library/tiny/1b", model=gguf.read_bytes(), **settings)
    add_to_store(store, "hf.co/org/tiny-GGUF/F32", model=gguf.read_bytes())
    monkeypatch.setenv("OLLAMA_MODELS", str(store))
    server, before = start(allow_model_management=True), contents(store)
    assert {"tiny:1b", "hf.co/org/tiny-GGUF:F32"} < {model.model for model in server.ollama.list().models}
    with LLM(gguf) as llm:
        opening = [{"role": "system", "content": "Be brief."}, *settings["messages"]]
        [expected] = llm.chat([*opening, *HI], SamplingParams(temperature=0, max_tokens=5))[0].outputs
    assert server.ollama.chat("tiny:1b", HI).message.content == expected.text
    assert server.sdk.chat.completions.create(model="tiny", messages=HI).choices[0].message.content == expected.text
    shown = server.ollama.show("tiny:1b")
    assert (shown.license, shown.details.format, shown.modelinfo["llama.block_count"]) == ("MIT", "gguf", 2)
    with pytest.raises(ollama.ResponseError, match="ollama rm"):
        server.ollama.delete("tiny:1b")
    assert contents(store) == before


def test_pulling_and_deleting_when_they_are_allowed(start, tiny, monkeypatch, tmp_path):
    hub = MockHub(tiny)
    hub.use_in_process(monkeypatch, tmp_path / "hub")
    server = start(allow_model_management=True)
    lines = list(server.ollama.pull(f"hf.co/{REPO}", insecure=True, stream=True))
    assert (lines[0].status, lines[-1].status) == ("pulling manifest", "success")
    assert (size := (tiny / "model.safetensors").stat().st_size, size) in [
        (line.completed, line.total) for line in lines
    ]
    for name, words in (
        ("llama3.2", "no model on the Hub"),
        ("/etc/passwd", "no model on the Hub"),
        ("a/b", "check the name"),
    ):
        with pytest.raises(ollama.ResponseError, match=words):
            server.ollama.pull(name)
    hub.stop()
    assert ask(server, f"hf.co/{REPO}:latest") == ask(server, "alpha")
    with pytest.raises(ollama.ResponseError, match="--allow-model-management"):
        start().ollama.delete(REPO)
    assert server.ollama.delete(REPO).status == "success"
    assert (server.loaded(), list((tmp_path / "hub").glob("models--test*"))) == ({"org/Alpha"}, [])
    with pytest.raises(ollama.ResponseError, match="not found"):
        server.ollama.delete(REPO)


def test_the_command_serves_the_models_that_it_names(models, tiny, tmp_path):
    hub = MockHub(tiny)
    save_adapter(tiny, tmp_path / "adapter")
    env = os.environ | {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_TOKEN": ""}
    with serve_command(
        tmp_path / "log", REPO, models / "embedder", "--lora-modules", f"tuned={tmp_path / 'adapter'}", env=env
    ) as (_, url):
        client = Client(url)
        wait_until(lambda: client.http.get("/health").status_code == 200)
        assert [(entry.id, entry.status) for entry in client.sdk.models.list()] == [
            (name, "loaded") for name in (REPO, "tuned", "embedder")
        ]
        assert ask(client, "tuned") != ask(client, REPO)
        rows = [line.split() for line in tokenmill("ps", "--url", url).stdout.splitlines()[1:]]
        assert {(row[0], row[-1]) for row in rows} == {(REPO, "never"), ("embedder", "never")}
    (tmp_path / "config.json").write_text(
        json.dumps({"model_config_list": [{"config": {"name": "chat", "base_path": REPO}}]})
    )
    with serve_command(tmp_path / "log", "--config", tmp_path / "config.json", "--keep-alive", "1h", env=env) as (
        _,
        url,
    ):
        client = Client(url)
        assert [(entry.id, entry.status) for entry in client.sdk.models.list()] == [("chat", "unloaded")]
        assert ask(client, "chat")
    hub.stop()
    assert "no server answers" in tokenmill("ps", "--url", url).stderr
