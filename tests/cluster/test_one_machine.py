"""Replicas on a cluster that the command starts for itself, and the router's choices."""

import signal
from functools import partial

import psutil
import pytest

from tests.support.commands import tokenmill
from tests.support.ranks import is_gone, listening_hosts
from tests.support.scripted import wait_until
from tests.support.serving import Client, answer, events, refusal, serve_command
from tests.support.vision import asking, data_url, noise, save_vision_model, saved
from tokenmill import SamplingParams
from tokenmill.cluster.router import PrefixAffinity
from tokenmill.engine.request import Adapter, Request


def test_it_keeps_to_loopback_finishes_its_requests_and_leaves_nothing(ray_environment, tmp_path):
    model, flags = save_vision_model(tmp_path / "model", "gemma3"), ["--replicas", 1, "--max-num-seqs", 2]
    flags += ["--allowed-hosts", "llm.example"]
    as_if_busy = ray_environment | {"RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "0.01"}
    with serve_command(tmp_path / "log", model, *flags, env=as_if_busy) as (process, url):
        family = psutil.Process(process.pid).children(recursive=True)
        assert listening_hosts([process.pid, *(child.pid for child in family)]) == {"127.0.0.1"}
        assert {child.environ()["RAY_USAGE_STATS_ENABLED"] for child in family if child.name() == "gcs_server"} == {"0"}
        client, image = Client(url), asking("What is it?", data_url(saved(noise(1300, 1300))))
        assert answer(client.chat(image, max_tokens=1, dry_multiplier=1))["usage"]["completion_tokens"] == 1
        for headers in ({"host": "a.example"}, {"origin": "http://a.example"}):
            assert refusal(client.http.get("/v1/models", headers=headers), 403)["code"].endswith("_not_allowed")
        assert answer(client.http.get("/v1/models", headers={"host": "llm.example", "origin": "http://llm.example"}))
        wait_until(lambda: "the Host 'a.example' is not" in (tmp_path / "log").read_text())

        body = {"prompt": "Hello", "max_tokens": 400, "ignore_eos": True, "stream": True}
        stream = partial(client.http.stream, "POST", "/v1/completions")
        with stream(json=body) as short, stream(json=body | {"prompt": ["Hello"] * 30, "n": 128}) as long:
            process.terminate()
            wait_until(lambda: client.http.get("/health").status_code == 503)
            assert refusal(client.complete("Hello"), 503)["code"] == "shutting_down"
            short.read()
            process.terminate()
            long.read()
        assert events(short)[-1]["choices"][0]["finish_reason"] == "length"
        assert events(long)[-1]["error"]["code"] == "shutting_down"
        assert process.wait(60) == 0
        wait_until(lambda: all(is_gone(child.pid) for child in family))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--replicas", 0], "--replicas must be"),
        (["--replicas", 2, "--ray-address", "ray://127.0.0.1:1"], "--ray-address must be"),
        (["-pp", 2, "--ray-address", "127.0.0.1"], "--ray-address is 127.0.0.1, where no cluster answers"),
        (["--replicas", 1, "--max-model-len", 9999], "--max-model-len is 9999, but this model's limit is 512"),
    ],
)
def test_a_failure_to_start_is_one_line(tiny, ray_environment, flags, message):
    done = tokenmill("serve", tiny, "--port", 0, *flags, env=ray_environment)
    assert done.returncode == 1
    assert message in done.stderr.splitlines()[-1]


def request(*runs, adapter=None):
    return Request(
        "id", [token for token in runs for _ in range(16)], SamplingParams(), frozenset(), True, adapter=adapter
    )


def test_the_longest_prefix_wins_until_its_replica_is_overloaded():
    affinity = PrefixAffinity()
    assert affinity.choose(request(1, 2), {"a": 0, "b": 1}) == "a"
    assert affinity.choose(request(7), {"a": 1, "b": 0}) == "b"
    assert affinity.choose(request(1, 2, adapter=Adapter(None, b"salt")), {"a": 1, "b": 0}) == "b"
    assert affinity.choose(request(1, 3), {"a": 5, "b": 0}) == "a"
    assert affinity.choose(request(1, 4), {"a": 6, "b": 0}) == "b"
    assert affinity.choose(request(1, 4, 5), {"a": 100, "b": 124}) == "b"
    assert affinity.choose(request(1, 9), {"a": 3, "b": 2}) == "b"
    assert affinity.choose(request(1, 2, 8), {"b": 2, "c": 0}) == "b"


def test_an_exit_at_the_deadline_leaves_no_replica(tiny, ray_environment, tmp_path):
    with serve_command(tmp_path / "log", tiny, "--replicas", 1, env=ray_environment) as (process, url):
        # Ray's two agents spend a minute trying to report that their cluster has gone, and then exit.
        family = [
            child for child in psutil.Process(process.pid).children(recursive=True) if "Agent" not in child.cmdline()[0]
        ]
        body = {"prompt": ["Hello"] * 30, "n": 128, "max_tokens": 400, "ignore_eos": True, "stream": True}
        with Client(url).http.stream("POST", "/v1/completions", json=body):
            process.terminate()
            wait_until(lambda: "stopping" in (tmp_path / "log").read_text())
            process.send_signal(signal.SIGALRM)  # as the deadline does
            assert process.wait(60) == 0
        wait_until(lambda: all(is_gone(child.pid) for child in family))
