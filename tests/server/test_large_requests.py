"""Requests that are large, or small and costly, on their way to the engine."""

import json
import threading

import llguidance
import pytest

from tests.support.scripted import Gate, wait_until
from tests.support.serving import refusal, text_of
from tokenmill.api.chat import MAX_CHARACTERS
from tokenmill.bounded_json import MAX_CONTAINERS, MAX_VALUES
from tokenmill.request_memory import REQUEST_MEMORY
from tokenmill.text.grammars import checking
from tokenmill.text.messages import normalize
from tokenmill.workers import POOL_SIZE

CHAT_ROUTES = ["/v1/chat/completions", "/v1/messages", "/v1/messages/count_tokens", "/v1/responses", "/tokenize"]


def chat_body(path, text):
    messages = [{"role": "user", "content": text}]
    return {"input": messages} if path == "/v1/responses" else {"messages": messages, "max_tokens": 1}


def test_every_route_refuses_a_list_of_too_many_ids(scripted_server):
    server, body = scripted_server("Yes"), b'{"prompt": [' + b"1," * MAX_VALUES + b"1]}"
    for path in [*CHAT_ROUTES, "/v1/completions", "/detokenize"]:
        response = server.http.post(path, content=body)
        assert response.status_code == 400
        assert f"over {MAX_VALUES} values" in response.text
    wait_until(lambda: not REQUEST_MEMORY.held_bytes)


def test_every_route_refuses_too_much_text_before_rendering(scripted_server):
    server = scripted_server("Yes")
    for path in CHAT_ROUTES:
        response = server.http.post(path, json=chat_body(path, "a" * (MAX_CHARACTERS + 1)))
        assert response.status_code == 400
        assert f"the limit is {MAX_CHARACTERS}" in response.text


def test_the_parsed_body_is_counted_and_the_raw_one_is_freed(scripted_server):
    server = scripted_server("Yes")
    gate = Gate(server.backend, 1)
    with server.send_only("/v1/completions", {"prompt": "Hi", "user": "\0" * 10**6}):  # 6 MB of escapes
        assert gate.reached.wait(60)
        assert REQUEST_MEMORY.held_bytes == pytest.approx(10**6, rel=0.05)
        gate.opened.set()
    wait_until(lambda: not REQUEST_MEMORY.held_bytes)


def test_the_tokens_of_many_prompts_are_counted(scripted_server, monkeypatch):
    monkeypatch.setattr(REQUEST_MEMORY, "limit", REQUEST_MEMORY.limit)  # put back afterwards
    server = scripted_server("Yes", max_request_memory=2**22)
    error = refusal(server.complete(["1" * 100] * 1000))
    assert (error["param"], "of memory" in error["message"]) == ("prompt", True)


def test_a_call_s_arguments_over_the_limits_stay_text():
    arguments = json.dumps({"rows": [[]] * MAX_CONTAINERS})
    [message] = normalize([{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}])
    assert message["tool_calls"][0]["function"]["arguments"] == arguments


def test_rendering_stops_when_the_client_leaves(scripted_server):
    endless = "{% for _ in range(10**5 if spin else 0) %}{% for _ in range(10**5) %}{% set x = messages[0] %}"
    template = endless + "{% endfor %}{% endfor %}{% for m in messages %}{{ m.content }}{% endfor %}"
    server = scripted_server("Yes", options={"chat_template": template})
    body = {"messages": [{"role": "user", "content": "Hi"}], "chat_template_kwargs": {"spin": True}}
    assert text_of(server.chat("Hi")) == "Yes"
    with server.send_only("/v1/chat/completions", body):
        wait_until(lambda: REQUEST_MEMORY._borrowed_bytes)
        assert text_of(server.chat("Hi")) == "Yes"
    wait_until(lambda: not REQUEST_MEMORY.held_bytes)


def test_costly_grammars_hold_up_no_other_grammar(scripted_server, monkeypatch):
    def validate(lark, limits):
        if "costly" in lark:
            compiling.append(lark)
            release.wait()
        return original(lark, limits=limits)

    server, compiling, release = scripted_server("Yes"), [], threading.Event()
    original = llguidance.LLMatcher.validate_grammar_with_warnings
    monkeypatch.setattr(checking.llguidance.LLMatcher, "validate_grammar_with_warnings", validate)
    try:
        for count in range(1, 2 * POOL_SIZE + 1):
            with server.send_only("/v1/completions", {"prompt": "Hi", "regex": "costly"}):
                wait_until(lambda count=count: len(compiling) == count)
        assert text_of(server.complete("Hi", regex="Yes|No")) == "Yes"
    finally:
        release.set()


def test_a_short_regex_cannot_force_a_megabyte(scripted_server):
    error = refusal(scripted_server("Yes").complete("Hi", regex="(a{1000}){1000}"))
    assert "repeated text" in error["message"]
