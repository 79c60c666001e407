"""Faults, clients that leave or stall, and more work than there is room for."""

import gc
import json
import socket
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import openai
import pytest

from tests.support import checkpoints
from tests.support.scripted import Gate, assert_settles, wait_until
from tests.support.serving import NAME, answer, events, pieces, refusal, text_of
from tokenmill import LLM
from tokenmill.request_memory import REQUEST_MEMORY
from tokenmill.server import listener, pacing, served_model
from tokenmill.server.reply import Dialect

HI = [{"role": "user", "content": "Hi"}]
ENDLESS = {"max_tokens": 4000, "ignore_eos": True}


def failing(when):
    def before_step(number):
        if when(number):
            raise RuntimeError("the device is on fire")

    return before_step


def test_a_passing_fault_ends_one_stream(scripted_server):
    server = scripted_server("one two three four")
    server.backend.before_step = failing(lambda number: number == 3)
    stream = server.sdk.chat.completions.create(model=NAME, messages=HI, stream=True)
    with pytest.raises(openai.APIError, match="on fire"):
        list(stream)
    assert answer(server.http.get("/health")) == {"status": "ok"}
    assert text_of(server.chat("Hi")) == "one two three four"


def test_a_lasting_fault_fails_health_until_it_is_gone(scripted_server):
    server = scripted_server("Yes")
    server.backend.before_step = failing(lambda number: True)
    for stream in (False, True):
        assert refusal(server.chat("Hi", stream=stream), 500)["type"] == "server_error"
        assert refusal(server.http.get("/health"), 503)["code"] == "unhealthy"
    server.backend.before_step = failing(lambda number: False)
    assert server.http.get("/health").status_code == 200


def test_health_holds_when_its_token_waits_behind_sound_steps(scripted_server, monkeypatch):
    def before_step(number):
        if number == 1:
            wait_until(lambda: not engine._thread._commands.empty())
            raise RuntimeError("the device is on fire")
        if number == 2:  # the first request's abort is a command too, so it waits for the probe itself
            wait_until(lambda: probes and not engine._thread._commands.empty())
        if number == 3:
            assert answered.wait(60)

    monkeypatch.setattr(served_model, "_PROBE_SECONDS", 1)
    server, answered = scripted_server([5], options={"max_num_seqs": 1}), threading.Event()
    engine, server.backend.before_step = server.llm._model.engine, before_step
    probes, prepare_probe = [], server.llm._model.prepare_probe
    server.llm._model.prepare_probe = lambda: probes.append(prepare_probe()) or probes[-1]
    with server.send_only("/v1/completions", {"prompt": "Hi"}):
        wait_until(lambda: server.backend.steps)
        with server.send_only("/v1/completions", {"prompt": "Hi"}):
            wait_until(lambda: len(server.backend.steps) == 2)
            health = server.http.get("/health")
            answered.set()
    assert answer(health) == {"status": "ok"}


def test_health_fails_while_the_engine_makes_no_progress(scripted_server):
    server = scripted_server("Yes", stall_timeout=0.05)
    gate = Gate(server.backend, 1)
    with server.send_only("/v1/completions", {"prompt": "Hi"}):
        wait_until(lambda: server.http.get("/health").status_code == 503)
        gate.opened.set()
        assert_settles(server.llm)
    time.sleep(0.1)  # being idle is not a stall
    assert server.http.get("/health").status_code == 200


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("phase", "step"), [("queued", 1), ("prefill", 2), ("decode", 20)])
def test_a_client_that_leaves_frees_its_work(scripted_server, stream, phase, step):
    server = scripted_server([5], api_keys=["key"], options={"max_num_batched_tokens": 16})
    gate = Gate(server.backend, step)
    if phase == "queued":
        ahead = server.send_only("/v1/completions", {"prompt": [9], "max_tokens": 1})
        assert gate.reached.wait(60)
    with server.send_only("/v1/completions", {"prompt": [7] * 100, "n": 2, "stream": stream} | ENDLESS):
        assert gate.reached.wait(60)
        wait_until(lambda: server.service.pending_seqs == 2 + (phase == "queued"))
    wait_until(lambda: server.service.pending_seqs == (phase == "queued"))
    gate.opened.set()
    assert_settles(server.llm)
    assert len(server.backend.steps) == step
    assert server.metric("tokenmill:kv_cache_tokens", state="held") == 0
    assert server.metric("tokenmill:http_responses_total", status="499") == 1
    if phase == "queued":
        ahead.close()


def test_a_reader_that_stalls_loses_its_stream_and_holds_no_work(scripted_server):
    server = scripted_server([5], max_backlog=2000)
    asked = {"prompt": ["Hi"] * 20, "n": 100, "stream": True, "logprobs": 0} | ENDLESS
    with server.send_only("/v1/completions", asked) as connection:
        wait_until(lambda: server.backend.steps)
        assert_settles(server.llm)
        assert sum(map(len, server.backend.steps)) < 2000 * 500 / 2
        assert answer(server.complete("Hi", max_tokens=1))["choices"]
        with connection.makefile("rb") as lines:
            assert b"tokens behind" in next(line for line in lines if line.startswith(b'data: {"error"'))


def test_a_backlog_is_not_written_to_a_client_that_has_left(scripted_server, monkeypatch, caplog):
    server, frame, framed = scripted_server([5]), Dialect.frame, []

    def frame_slowly(dialect, event):
        framed.append(event)
        if len(framed) == 1:
            assert_settles(server.llm)  # the rest pile up
        elif len(framed) == 3:
            connection.close()
        return frame(dialect, event)

    monkeypatch.setattr(Dialect, "frame", frame_slowly)
    monkeypatch.setattr(pacing, "_SLICE_SECONDS", 0)
    connection = server.send_only("/v1/completions", {"prompt": "Hi", "stream": True, "max_tokens": 400})
    wait_until(lambda: framed and not server.service.pending_seqs)
    assert 3 <= len(framed) < 40  # a few turns of the event loop, and not all 400
    assert all(record.name != "asyncio" for record in caplog.records)  # it warns of every lost write


def test_a_reader_that_stalls_gives_up_its_places_in_the_queue(scripted_server):
    server = scripted_server([5], max_pending_seqs=128, max_backlog=10**6, ping_interval=0.05, reader_timeout=0.05)
    asked = {"prompt": [7] * 100, "n": 128, "stream": True, "logprobs": 0} | ENDLESS
    with server.send_only("/v1/completions", asked) as connection:
        wait_until(lambda: server.backend.steps)
        wait_until(lambda: not server.service.pending_seqs)
        assert answer(server.complete("Hi", max_tokens=1))["choices"]
        with connection.makefile("rb") as lines:
            assert b'"timeout"' in next(line for line in lines if line.startswith(b'data: {"error"'))


@pytest.mark.parametrize(
    ("fields", "status"),
    [({"prompt": "word " * 400_000}, 400), ({"prompt": [[7] * 500] * 500, "max_tokens": 0}, 200)],
    ids=["refused", "answered"],
)
def test_a_request_leaves_nothing_large_for_the_cycle_collector(scripted_server, fields, status):
    server, content = scripted_server([5]), json.dumps(fields).encode()
    answer(server.complete("Hi"))
    gc.disable()
    tracemalloc.start()
    try:
        assert server.http.post("/v1/completions", content=content).status_code == status
        wait_until(lambda: tracemalloc.get_traced_memory()[0] < 1_000_000)
    finally:
        tracemalloc.stop()
        gc.enable()


def test_a_full_queue_gives_429(scripted_server):
    server = scripted_server("Yes", max_pending_seqs=4)
    assert refusal(server.complete(["a", "b"], n=3))["param"] == "n"
    gate = Gate(server.backend, 1)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(server.complete, "Hi", n=3)
        assert gate.reached.wait(60)
        full = server.complete("Hi", n=3)
        assert (refusal(full, 429)["type"], full.headers["retry-after"]) == ("rate_limit_error", "1")
        assert server.http.get("/health").status_code == 200
        gate.opened.set()
        assert len(answer(first.result())["choices"]) == 3
    assert len(answer(server.complete("Hi", n=4))["choices"]) == 4


def test_a_small_kv_cache_delays_answers_and_changes_none(serve):
    prompts = [list(range(start, start + 60)) for start in range(1000, 7000, 1000)]
    with LLM(checkpoints.SMOL, kv_cache_tokens=256, weight_format="int8") as llm, ThreadPoolExecutor(6) as pool:
        server = serve(llm)
        asked = {"max_tokens": 100, "ignore_eos": True}
        together = list(pool.map(lambda prompt: pieces(server.complete(prompt, stream=True, **asked)), prompts))
        assert server.metric("vllm:num_preemptions_total") > 0
        for prompt, streamed in zip(prompts, together, strict=True):
            assert (len(streamed), "".join(streamed)) == (100, text_of(server.complete(prompt, **asked)))
        assert refusal(server.complete([7] * 300))["code"] == "context_length_exceeded"
        assert text_of(server.complete("Hi", max_tokens=2))
        assert_settles(llm)


def test_a_long_prefill_is_pinged_and_freezes_nothing(scripted_server):
    server = scripted_server([5], ping_interval=0.02, options={"max_num_batched_tokens": 8})
    gate = Gate(server.backend, 2)
    body = {"prompt": list(range(400)), "max_tokens": 1, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body) as long, ThreadPoolExecutor() as pool:
        lines = long.iter_lines()
        for line in islice(filter(None, lines), 2):
            assert json.loads(line.removeprefix("data: "))["choices"][0]["text"] == ""
        assert server.http.get("/health").status_code == 200
        assert gate.reached.wait(60)
        short = pool.submit(server.complete, [9, 9], max_tokens=10, stream=True, return_token_ids=True)
        wait_until(lambda: not server.llm._model.engine._thread._commands.empty())
        gate.opened.set()
        assert sum(len(chunk["choices"][0].get("token_ids", ())) for chunk in events(short.result())) == 10
        assert "data: [DONE]" in list(lines)
    assert server.backend.steps[2:12] == [[2, 6]] + [[1, 7]] * 9


def test_a_lower_priority_number_starts_first(scripted_server):
    server = scripted_server("Yes", enable_priority=True, options={"max_num_seqs": 1})
    gate = Gate(server.backend, 1)
    with ThreadPoolExecutor() as pool:
        pool.submit(server.complete, [7], max_tokens=1)
        assert gate.reached.wait(60)
        for count, (length, priority) in enumerate([(2, 5), (3, 0), (4, -1), (5, 0)], 1):
            pool.submit(server.complete, [7] * length, max_tokens=1, priority=priority)
            wait_until(lambda count=count: server.llm._model.engine._thread._commands.qsize() == count)
        gate.opened.set()
    assert server.backend.steps == [[1], [4], [3], [5], [2]]


@pytest.mark.parametrize("is_patient", [True, False])
def test_stopping_lets_requests_finish_until_the_timeout(scripted_server, is_patient):
    server = scripted_server("one two three", shutdown_timeout=60 if is_patient else 0)
    gate = Gate(server.backend, 2)
    with server.http.stream("POST", "/v1/completions", json={"prompt": "Hi", "stream": True}) as response:
        server.stop()
        wait_until(lambda: not server._accepts() if server._thread.is_alive() else True)
        if is_patient:
            gate.opened.set()
        response.read()
    gate.opened.set()
    if is_patient:
        assert "".join(pieces(response)) == "one two three"
    else:
        assert events(response)[-1]["error"]["code"] == "shutting_down"


def test_an_operator_can_abort_a_request_that_fills_the_queue(scripted_server):
    server = scripted_server([5], enable_server_dev_mode=True, max_pending_seqs=1)
    gate = Gate(server.backend, 2)
    stream = server.sdk.completions.create(model=NAME, prompt="Hi", stream=True)
    assert answer(server.http.post("/abort_requests", json={"request_ids": ["cmpl-other"]})) == {"aborted": 0}
    assert answer(server.http.post("/abort_requests", json={"request_ids": [next(stream).id]})) == {"aborted": 1}
    with pytest.raises(openai.APIError, match="aborted"):
        list(stream)
    gate.opened.set()
    assert_settles(server.llm)


def test_one_key_cannot_abort_or_count_the_requests_of_another(scripted_server):
    server = scripted_server([5], api_keys=["first", "second"], enable_server_dev_mode=True)
    gate = Gate(server.backend, 2)
    stream = server.sdk.completions.create(model=NAME, prompt="Hi", stream=True)
    other = {"authorization": "Bearer second"}
    for body in ({}, {"request_ids": [next(stream).id]}):
        assert answer(server.http.post("/abort_requests", json=body, headers=other)) == {"aborted": 0}
    assert answer(server.http.post("/abort_requests", json={})) == {"aborted": 1}
    with pytest.raises(openai.APIError, match="aborted"):
        list(stream)
    gate.opened.set()


def test_metrics_follow_the_work(scripted_server):
    server = scripted_server([5], options={"max_num_seqs": 1, "kv_cache_tokens": 640})
    answer(server.complete(list(range(40)), max_tokens=4))
    gate = Gate(server.backend, 2)
    with ThreadPoolExecutor() as pool:
        pool.submit(server.complete, list(range(40)), max_tokens=3, n=2)
        assert gate.reached.wait(60)
        assert server.metric("vllm:num_requests_running") == server.metric("vllm:num_requests_waiting") == 1
        assert server.metric("vllm:kv_cache_usage_perc", model_name=NAME) == 48 / 640
        gate.opened.set()
    expected = {
        "vllm:prompt_tokens_total": 80,
        "vllm:prefix_cache_queries_total": 80,
        "vllm:prefix_cache_hits_total": 32,
        "vllm:generation_tokens_total": 10,
        "vllm:request_success_total": 3,
        "vllm:time_to_first_token_seconds_count": 3,
        "vllm:inter_token_latency_seconds_count": 7,
        "vllm:kv_cache_usage_perc": 0,
        "tokenmill:kv_cache_tokens": 640,
    }
    assert {name: server.metric(name) for name in expected} == expected


@pytest.mark.parametrize("sent", [b"", b"GET /health HTTP/1.1\r\nhost: a\r\n\r\nGET /hea"])
def test_a_connection_that_never_ends_its_headers_is_closed(scripted_server, monkeypatch, sent):
    monkeypatch.setattr(listener, "IDLE_CONNECTION_SECONDS", 0.2)
    server = scripted_server("Hi")
    with socket.create_connection((server.http.base_url.host, server.http.base_url.port), timeout=30) as connection:
        connection.sendall(sent)
        assert (b"\r\ndate: " in connection.makefile("rb").read()) == bool(sent)
    server.backend.before_step = lambda number: time.sleep(0.3)  # an answer may take longer
    assert text_of(server.complete("Hello")) == "Hi"


def test_the_bodies_in_progress_have_a_limit_together(scripted_server, monkeypatch):
    monkeypatch.setattr(REQUEST_MEMORY, "limit", REQUEST_MEMORY.limit)  # put back afterwards
    server = scripted_server("Hi", max_request_memory=2**24)
    body = {"prompt": "Hello", "user": "x" * 900_000}
    with REQUEST_MEMORY.account() as others:
        REQUEST_MEMORY.hold(others, "body", REQUEST_MEMORY.max_bytes)
        assert refusal(server.complete(**body), 429)["code"] == "queue_full"
        assert text_of(server.complete("Hello")) == "Hi"
    wait_until(lambda: not REQUEST_MEMORY.held_bytes)
    assert text_of(server.complete(**body)) == "Hi"
