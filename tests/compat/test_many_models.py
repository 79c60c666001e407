"""One server for the models of a config.json, which is edited while it runs."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.checkpoints import copy, save_random_llama
from tests.support.scripted import wait_until
from tests.support.serving import Client, answer, refusal, serve_command, text_of
from tokenmill import LLM, ModelLoadError
from tokenmill.cli.main import main
from tokenmill.compat.ovms import server_config
from tokenmill.compat.ovms.files import write_atomically
from tokenmill.compat.ovms.servable import ServerOptions, translate
from tokenmill.compat.ovms.server_config import add_model, read_config, read_plans, remove_model


def write_config(path, **folders):
    entries = [{"config": {"name": name, "base_path": str(folder)}} for name, folder in folders.items()]
    write_atomically(path, json.dumps({"model_config_list": entries}))
    return path


def states(server):
    return {
        name: entry["model_version_status"][0]["state"] for name, entry in answer(server.http.get("/v1/config")).items()
    }


def configure(folder, *flags):
    assert main(["ovms", "--configure", "--model_path", str(folder), *flags]) == 0


def test_no_request_is_lost_while_the_config_is_edited(ovms, tiny, tmp_path):
    configure(copy(tiny, tmp_path / "a"))
    configure(save_random_llama(tmp_path / "b", num_hidden_layers=1))
    config = write_config(tmp_path / "config.json", a="a", b="b")
    server, stop = ovms("--config_path", config), threading.Event()

    def ask(name, **fields):
        body = {"prompt": "Hi", "temperature": 0, "max_tokens": 60, "extra_body": {"ignore_eos": True}} | fields
        return server.sdk.completions.create(model=name, **body)

    def keep_asking():
        texts = []
        while not stop.is_set():
            texts.append(ask("a").choices[0].text)
        return texts

    expected = {name: ask(name).choices[0].text for name in "ab"}
    assert expected["a"] != expected["b"]
    with ThreadPoolExecutor(4) as threads:
        askers = [threads.submit(keep_asking) for _ in range(4)]
        try:
            stream = ask("b", stream=True, max_tokens=500, n=64)
            next(stream)
            write_config(config, a="a", c="b", broken="absent")
            assert "broken" in refusal(server.http.post("/v1/config/reload"), 412)["message"]
            refusal(server.complete("Hi", model="b"), 404)
            refusal(server.complete("Hi", model="broken"), 503)
            assert sum(chunk.choices[0].finish_reason == "length" for chunk in stream) == 64
            wait_until(lambda: states(server) == {"a": "AVAILABLE", "b": "END", "c": "AVAILABLE", "broken": "LOADING"})
            assert ask("c").choices[0].text == expected["b"]

            configure(tmp_path / "a", "--max_prompt_len", "3")
            wait_until(lambda: server.complete([5] * 4, model="a", max_tokens=1).status_code == 400)
            (tmp_path / "a/graph.pbtxt").write_text("damaged")
            wait_until(lambda: "line 1" in json.dumps(answer(server.http.get("/v1/config"))["a"]))
            config.write_text("{")
            wait_until(lambda: "the models stay as they are" in server.log.read_text())
        finally:
            stop.set()
        assert {text for asker in askers for text in asker.result()} == {expected["a"]}

    write_config(config, c="b")
    wait_until(lambda: states(server)["a"] == "END")
    assert server.http.post("/v1/config/reload").status_code == 200


def test_serve_takes_a_config_and_its_own_flags(tiny, tmp_path):
    config = write_config(tmp_path / "config.json", a=tiny)
    flags = ["--config", config, "--max-prompt-len", "3", "--max-tokens-limit", "20"]
    with serve_command(tmp_path / "log", *flags) as (_, url):
        server = Client(url)
        wait_until(lambda: server.http.get("/health").status_code == 200)
        assert answer(server.complete("Hi", ignore_eos=True))["usage"]["completion_tokens"] == 16
        assert answer(server.complete("Hi", ignore_eos=True, max_tokens=99))["usage"]["completion_tokens"] == 20
        refusal(server.complete([5] * 4))
        write_config(config, a=tiny, b=tiny)
        wait_until(lambda: states(server).get("b") == "AVAILABLE")
        assert text_of(server.complete("Hi", model="b")) == text_of(server.complete("Hi", model="a"))
        server.close()


def test_without_polling_a_reload_applies_edits(ovms, tiny, tmp_path):
    config = write_config(tmp_path / "config.json")
    server = ovms("--config_path", config, "--file_system_poll_wait_seconds", "0")
    write_config(config, a=tiny)
    assert [server.http.post("/v1/config/reload").status_code for _ in range(2)] == [201, 200]
    [status] = answer(server.http.get("/v1/config"))["a"]["model_version_status"]
    assert status == {"version": "1", "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": "OK"}}

    def tokens(**fields):
        return answer(server.http.post("/v3/tokenize", json={"model": "a"} | fields))["tokens"]

    [a], [b, c] = tokens(text="one"), tokens(text=["two three"])
    assert tokens(text=["one", "two three"], max_length=1) == [[a], [b]]
    assert tokens(text=["one", "two three"], pad_to_max_length=True) == [[a, 2], [b, c]]
    assert tokens(text="one", pad_to_max_length=True, max_length=3, padding_side="left") == [2, 2, a]
    for fields in ({"text": [1]}, {"text": "a", "max_length": 2**40, "pad_to_max_length": True}):
        assert refusal(server.http.post("/v3/tokenize", json=fields))["param"] == "text"


def test_models_share_one_set_of_threads(tiny):
    def count():
        return len(list(Path("/proc/self/task").iterdir()))

    with LLM(tiny, threads=7):
        before = count()
        with LLM(tiny, threads=7):
            assert count() <= before + 1  # its engine's own


def test_both_lists_and_their_paths(tmp_path):
    graphs = [
        {"name": "b"},
        {"name": "c", "graph_path": "x/own.pbtxt"},
        {"name": "d", "base_path": "y", "graph_path": "g"},
    ]
    values = {"model_config_list": [{"config": {"name": "a", "base_path": "/a"}}], "mediapipe_config_list": graphs}
    values["monitoring"] = {"metrics": {"enable": True, "metrics_list": ["ovms_responses"]}}
    (tmp_path / "config.json").write_text("\ufeff" + json.dumps(values))
    config = read_config(tmp_path / "config.json")
    assert [entry.graph_path or entry.folder for entry in config.entries] == [
        tmp_path / path for path in ("/a", "b", "x/own.pbtxt", "y/g")
    ]
    assert (config.enable_metrics, config.metrics_list) == (True, ["ovms_responses"])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({}, "model_config_list is missing"),
        ({"model_config_list": [], "models": []}, "'models' is not a key"),
        (
            {"model_config_list": [{"config": {"name": "a", "device": "CPU"}}]},
            r"model_config_list\[0\].*'device' is not a key",
        ),
        ({"model_config_list": [{"name": "a"}]}, "'name' is not a key here; use config"),
        ({"model_config_list": [{"config": {"name": 1}}]}, "name must be text"),
        ({"model_config_list": [{"config": {"name": "a", "target_device": 0}}]}, "target_device must be text"),
        ({"model_config_list": {"config": {}}}, "must be a list"),
        ({"mediapipe_config_list": [{"name": "a"}, {"name": "a"}]}, "two models are named a"),
        ({"model_config_list": [], "pipeline_config_list": [{}]}, "pipeline_config_list is not supported"),
        ({"model_config_list": [], "monitoring": {"metrics": {"enable": "yes"}}}, "enable must be"),
    ],
)
def test_a_wrong_config_names_the_key(tmp_path, values, message):
    (tmp_path / "config.json").write_text(json.dumps(values))
    with pytest.raises(ModelLoadError, match=rf"config\.json: .*{message}"):
        read_config(tmp_path / "config.json")


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ('{"model_config_list": [{"config": {"name": "a"}, "config": {"name": "b"}}]}', "config"),
        ('{"model_config_list": [{"config": {"name": "a", "name": "b"}}]}', "name"),
        ('{"model_config_list": [], "model_config_list": [{"config": {"name": "b"}}]}', "model_config_list"),
    ],
)
def test_a_repeated_key_is_refused_and_no_edit_erases_it(tmp_path, text, key):
    (path := tmp_path / "config.json").write_text(text)
    for use in (lambda: read_config(path), lambda: add_model(path, "c", tmp_path), lambda: remove_model(path, "b")):
        with pytest.raises(ModelLoadError, match=f"repeats the key '{key}'"):
            use()
    assert path.read_text() == text


def test_an_entrys_device_counts_unless_the_model_has_a_graph(folder, tmp_path, monkeypatch, caplog):
    settings = {"target_device": "CPU", "plugin_config": {"KV_CACHE_PRECISION": "u8"}, "nireq": 4}
    entry = {"config": {"name": "a", "base_path": str(folder), **settings}}
    (path := tmp_path / "served.json").write_text(json.dumps({"model_config_list": [entry]}))
    monkeypatch.setattr(server_config, "load_servable", lambda _, graph, serving: translate(graph, serving)[1])
    options = read_plans(path, ServerOptions())[0].load()
    assert (options.device, options.kv_cache_dtype) == ("cpu", "u8")
    assert caplog.messages[-1].endswith("no effect: nireq")

    configure(folder)
    options = read_plans(path, ServerOptions())[0].load()
    assert (options.device, options.kv_cache_dtype) == ("auto", "auto")
    assert caplog.messages[-1].endswith("no effect: target_device, plugin_config, nireq")
