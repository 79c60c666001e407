"""Bad requests get an error that names the field, and harm nothing."""

import json
import logging
import socket

import hypothesis
import jsonschema
import pytest
import schemathesis
from hypothesis import strategies as st

from tests.support.scripted import assert_settles
from tests.support.serving import answer, pieces, refusal, text_of
from tokenmill.bounded_json import MAX_CONTAINERS, MAX_DEPTH
from tokenmill.server import served_model
from tokenmill.server.openai.fields import ChatFields, CompletionFields

BAD_FIELDS = [
    *({name: [token]} for name in ("prompt", "stop_token_ids") for token in (49152, -1)),
    *({"logit_bias": {key: 1}} for key in ("49152", "-1", "word")),
    *({"prompt": prompt} for prompt in ([], "", [[]], [1, "a"], ["a", 1], 7, {"prompt": "a"}, None)),
    {"seed": 10**30},
    {"temperature": "hot"},
    {"temperature": -1},
    {"temperature": 10**400},
    {"max_tokens": -2},
    {"max_completion_tokens": 1.5},
    {"n": 129},
    {"n": True},
    {"stop": ["a"] * 65},
    {"stop": "a" * 1025},
    {"logprobs": 21},
    {"prompt_logprobs": -1},
    {"stream": "yes"},
    {"stream_options": []},
    {"priority": 1},
    {"temprature": 1},
    {"best_of": 21},
    {"truncate_prompt_tokens": 5},
    {"response_format": {"type": "xml"}},
]


def test_bad_fields_beside_a_running_stream(smol_server):
    asked = {"prompt": "Count: 1, 2,", "temperature": 0, "max_tokens": 48, "ignore_eos": True}
    with smol_server.http.stream("POST", "/v1/completions", json=asked | {"stream": True}) as running:
        for fields in BAD_FIELDS:
            [name] = fields
            error = refusal(smol_server.http.post("/v1/completions", json={"prompt": "Hi", "stream": True} | fields))
            assert error["param"] == name
            assert error["message"].startswith(name)
        running.read()
    assert "".join(pieces(running)) == text_of(smol_server.complete(**asked | {"temperature": 1e-9}))


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"content": "Hi"}]}, "messages[0].role"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"chat_template_kwargs": "{}"}, "chat_template_kwargs"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
    ],
)
def test_bad_chat_fields(scripted_server, fields, param):
    assert refusal(scripted_server("Yes").chat(**{"messages": "Hi"} | fields))["param"] == param


def test_fields_that_change_nothing_are_accepted(scripted_server, caplog):
    neutral = {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}, "user": "u", "best_of": 1}
    nulls = dict.fromkeys([*ChatFields.model_fields.keys() - {"messages"}, *ChatFields.unsupported])
    server = scripted_server("Yes")
    with caplog.at_level(logging.WARNING):
        assert text_of(server.chat("Hi", **neutral)) == text_of(server.chat("Hi", **nulls)) == "Yes"
        assert not caplog.messages
        assert text_of(server.chat("Hi", of_some_client=1)) == text_of(server.chat("Hi", of_some_client=2)) == "Yes"
    assert caplog.messages == ["requests have a field that is not known and has no effect: of_some_client"]


@pytest.mark.parametrize(
    "content",
    [b"{", b"[]", b"\xff\xfe\xfd", b'{"prompt": NaN}', b'{"seed": %s}' % (b"9" * 5000), b"[" * 100_000],
    ids=lambda content: repr(content[:16]),
)
def test_a_body_that_is_not_a_json_object(scripted_server, content):
    assert refusal(scripted_server("Yes").http.post("/v1/completions", content=content))["code"] == "invalid_json"


def test_a_bom_is_fine_and_nesting_has_a_limit(scripted_server):
    def post(depth):
        content = '\ufeff{"prompt": "Hi",\r\n"metadata": ' + "[" * depth + "]" * depth + "}"
        return server.http.post("/v1/completions", content=content.encode())

    server = scripted_server("Yes")
    assert text_of(post(MAX_DEPTH - 1)) == "Yes"
    assert str(MAX_DEPTH) in refusal(post(MAX_DEPTH))["message"]


def test_lists_and_objects_have_a_limit_that_text_does_not_count_towards(scripted_server):
    server = scripted_server("Yes")
    text = ["\\", '"[{' * MAX_CONTAINERS, '\\"', "[" * MAX_CONTAINERS]
    assert text_of(server.complete("Hi", metadata=text + [{}] * (MAX_CONTAINERS - 2))) == "Yes"
    error = refusal(server.complete("Hi", metadata=text + [[]] * (MAX_CONTAINERS - 1)))
    assert str(MAX_CONTAINERS) in error["message"]


@pytest.mark.parametrize(
    "fields",
    [
        {"stop_token_ids": [7] * 10_000},
        {"logit_bias": dict.fromkeys(map(str, range(10_000)), 1)},
        {"prompt": [[7] * 500] * 4, "echo": True, "logprobs": 20},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_small_request_cannot_multiply_into_gigabytes(smol_server, fields):
    asked = {"prompt": "Hi", "max_tokens": 0} | fields
    assert refusal(smol_server.complete(**asked, n=128))["param"] == next(iter(fields))
    if "prompt" not in fields:
        assert answer(smol_server.complete(**asked))["choices"]


def test_tokenize_keeps_to_its_limit_on_dense_text(scripted_server, monkeypatch):
    monkeypatch.setattr(served_model, "_MAX_TOKENIZED", 1000)
    http = scripted_server("Yes").http
    assert answer(http.post("/tokenize", json={"prompt": "1" * 1000}))["count"] == 1000
    assert refusal(http.post("/tokenize", json={"prompt": "1" * 1001}))["param"] == "prompt"


def test_a_body_that_is_too_large_or_never_ends(scripted_server):
    server = scripted_server("Yes", max_request_bytes=1000, upload_timeout=0.05)
    content = json.dumps({"prompt": "a" * 1000}).encode()
    assert "1000" in refusal(server.http.post("/v1/completions", content=content), 413)["message"]
    refusal(server.http.post("/v1/completions", content=iter([content[:600], content[600:]])), 413)
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\n{")
        assert connection.recv(12) == b"HTTP/1.1 408"
    assert server.service.pending_seqs == 0


def test_a_huge_prompt_is_refused_from_its_start(scripted_server, monkeypatch):
    server = scripted_server("Yes")
    tokenizer, lengths = server.llm._model.tokenizer, []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, **rest: lengths.append(len(text)) or encode(text, **rest))
    for response in (server.complete("word " * 600_000), server.chat("word " * 600_000)):
        assert refusal(response)["code"] == "context_length_exceeded"
    assert max(lengths) < 100_000


def test_unknown_routes_and_methods(scripted_server):
    http = scripted_server("Yes", enable_metrics=False).http
    for path in ("/v2/nothing", "/metrics", "/tokenizer_info", "/page/%2e%2e%2fapp.py"):
        assert refusal(http.get(path), 404)["code"] == "unknown_route"
    wrong = http.get("/v1/completions")
    refusal(wrong, 405)
    assert wrong.headers["allow"] == "POST"


def test_the_key_guards_all_but_health_metrics_and_pages(scripted_server):
    server = scripted_server("Yes", api_keys=["first", "zwöite"])
    guarded = [("POST", "/v3/completions"), ("POST", "/tokenize"), ("POST", "/reset_prefix_cache")]
    guarded += [("GET", "/v1/models"), ("GET", "/version"), ("GET", "/server_info")]
    for header in ("", "Bearer", "Bearer firs", "Basic first", "first"):
        for method, path in guarded:
            response = server.http.request(method, path, headers={"authorization": header})
            assert refusal(response, 401)["code"] == "invalid_api_key"
    for path in ("/health", "/ping", "/metrics", "/", "/docs", "/openapi.json"):
        assert server.http.get(path, headers={"authorization": ""}).status_code == 200
    for headers in ({}, {"authorization": "bearer zwöite".encode()}, {"authorization": "", "x-api-key": "first"}):
        assert answer(server.http.get("/v1/models", headers=headers))["data"]


def test_other_origins_are_admitted_by_name(scripted_server):
    def preflight(server, origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        headers |= {"access-control-request-headers": "authorization", "authorization": ""}
        return server.http.options("/v1/completions", headers=headers).headers.get("access-control-allow-origin")

    page = "http://localhost:3000"
    server = scripted_server("Yes", allowed_origins=[page], api_keys=["key"])
    assert [preflight(server, page), preflight(server, "http://localhost:1")] == [page, None]
    assert preflight(scripted_server("Yes"), page) is None
    error = server.http.post("/v1/completions", headers={"origin": page}, json={})
    assert (error.status_code, error.headers["access-control-allow-origin"]) == (400, page)


def test_another_origin_cannot_get_round_the_preflight(scripted_server):
    def post(origin, site, path="/v1/completions"):
        headers = {"origin": origin, "sec-fetch-site": site, "content-type": "text/plain"}
        return server.http.post(path, content=b'{"prompt": "Hi"}', headers=headers)

    server = scripted_server("Yes", allowed_origins=["http://localhost:3000"])
    for path in ("/v1/completions", "/reset_prefix_cache"):
        for site in ("cross-site", "same-site"):
            assert refusal(post("http://localhost:1", site, path), 403)["code"] == "origin_not_allowed"
    assert text_of(post("http://localhost:3000", "cross-site")) == text_of(post(server.url, "same-origin")) == "Yes"
    assert server.http.get("/", headers={"sec-fetch-site": "cross-site"}).status_code == 200  # a link to the page


def test_allowed_methods_may_be_in_lower_case(scripted_server):
    server = scripted_server("Yes", allowed_origins=["*"], allowed_methods=["post"])
    headers = {"origin": "http://localhost:3000", "access-control-request-method": "POST"}
    assert server.http.options("/v1/completions", headers=headers).status_code == 200


def test_any_value_in_any_field_gets_200_or_400(scripted_server):
    server = scripted_server("Yes")
    scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
    values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=4)
    names = sorted({*ChatFields.model_fields, *CompletionFields.model_fields} - {"model"})

    @hypothesis.settings(max_examples=300)
    @hypothesis.given(st.dictionaries(st.sampled_from(names), values, min_size=1, max_size=2))
    def check(fields):
        for response in (server.chat(**{"messages": "Hi"} | fields), server.complete(**{"prompt": "Hi"} | fields)):
            assert response.status_code in (200, 400), response.text
            assert "server_error" not in response.text

    check()
    assert_settles(server.llm)


def test_each_route_is_described_with_the_errors_of_its_own_api(scripted_server):
    http = scripted_server("Yes").http
    api = http.get("/openapi.json").json()
    for path in ("/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"):
        name = api["paths"][path]["post"]["responses"]["default"]["content"]["application/json"]["schema"]["$ref"]
        schema = api["components"]["schemas"][name.rpartition("/")[2]]
        for body in (http.post(path, json={}).json(), http.put(path).json()):
            jsonschema.validate(body, schema)
            assert body.keys() == schema["properties"].keys()
            assert body["error"].keys() == schema["properties"]["error"]["properties"].keys()


def test_schemathesis_finds_no_server_error(scripted_server):
    server = scripted_server("Yes", enable_tokenizer_info_endpoint=True, enable_server_dev_mode=True)
    operations = [
        result.ok() for result in schemathesis.openapi.from_url(f"{server.url}/openapi.json").get_all_operations()
    ]
    assert len(operations) > 10
    for operation in operations:

        @hypothesis.settings(max_examples=15, suppress_health_check=list(hypothesis.HealthCheck))
        @hypothesis.given(operation.as_strategy())
        def check(case):
            assert case.call().status_code < 500

        check()
