"""Whom a server answers, and what its log says of those that it refuses. Foreign names are only header values."""

import logging
import socket

import pytest

from tests.support.scripted import wait_until
from tests.support.serving import NAME, answer, refusal
from tokenmill.errors import InvalidInputError
from tokenmill.server import access
from tokenmill.server.app import create_app
from tokenmill.server.settings import Settings


@pytest.fixture(autouse=True)
def _named_machine(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "Mill")
    monkeypatch.setattr(access, "_full_hostname", lambda: "mill.lan")


def admitted(server, name, values, **headers):
    statuses = {value: server.http.get("/v1/models", headers={name: value} | headers).status_code for value in values}
    assert set(statuses.values()) <= {200, 403}
    return [value for value, status in statuses.items() if status == 200]


def test_only_addresses_and_local_names_are_answered(scripted_server):
    known = ["localhost", "LocalHost.:80", "127.0.0.1:1", "192.0.2.1", "[::1]", "[2001:DB8::1]:8000", "[fe80::1%25e0]"]
    known += ["app.localhost", "host.docker.internal:8000", "mill", "MILL.local.", "mill.lan:8000"]
    foreign = ["a.example", "a.example:8000", "localhost.a.example", "alocalhost", "internal", "a.internal.example"]
    foreign += ["127.0.0.1.a.example", "mill.a.example", "a.example@localhost", "a.example/.localhost", "localhost:x"]
    foreign += ["a.example#.internal", "[::1", "[a.example]", "localhost..", "localhost:" + "1" * 5000, ":80"]
    assert admitted(scripted_server("Yes"), "host", known + foreign) == known


def test_a_request_without_a_host_is_no_browsers(scripted_server):
    url = scripted_server("Yes").http.base_url
    with socket.create_connection((url.host, url.port)) as connection:
        connection.sendall(b"GET /health HTTP/1.0\r\n\r\n")
        assert connection.recv(12).endswith(b" 200")


def test_more_hosts_can_be_allowed(scripted_server):
    entries = ["LLM.example.", "https://b.example:8443", "*.c.example", ".d.example", "mühle.example"]
    known = ["llm.example:8000", "b.example", "a.c.example", "a.b.d.example", "xn--mhle-0ra.example", "localhost"]
    foreign = ["a.llm.example", "llmxexample", "ac.example"]
    assert admitted(scripted_server("Yes", allowed_hosts=entries), "host", known + foreign) == known
    assert admitted(scripted_server("Yes", allowed_hosts=["*"]), "host", foreign) == foreign
    for entry in ("a.example b.example", "", "a*", "[a"):
        with pytest.raises(InvalidInputError, match="allowed_hosts must be names"):
            Settings(allowed_hosts=[entry])


def test_only_the_servers_own_origin_is_answered(scripted_server):
    server = scripted_server("Yes")
    same = ["http://localhost:8000", "https://LOCALHOST:8000"]
    foreign = ["null", "", "http://a.example", "http://localhost", "http://localhost:3000", "http://192.0.2.1:8000"]
    foreign += ["http://localhost:8000.a.example", "file://", "chrome-extension://localhost:8000"]
    assert admitted(server, "origin", same + foreign, host="localhost:8000") == same
    assert admitted(server, "origin", ["http://[::1]", "http://[::1]:81"], host="[::1]:80") == ["http://[::1]"]


@pytest.mark.parametrize("host", ["llm.example", "127.0.0.1:8000"])
def test_the_chat_page_works_behind_a_proxy(scripted_server, host):
    server = scripted_server("Yes", allowed_hosts=["llm.example"])
    origins = ["https://llm.example", "https://llm.example:8443", "https://a.example", "null"]
    assert admitted(server, "origin", origins, host=host) == origins[:1]
    assert admitted(server, "origin", origins, host=host, **{"sec-fetch-site": "same-origin"}) == origins[:2]
    assert not admitted(server, "origin", origins[1:], host=host, **{"sec-fetch-site": "same-site"})
    assert not admitted(scripted_server("Yes", allowed_hosts=["*"]), "origin", origins[1:], host=host)


def test_the_origins_of_editors_and_desktop_apps_can_be_allowed(scripted_server):
    server = scripted_server("Yes", allowed_origins=["vscode-webview://*", "file:", "http://LOCALHOST:*"])
    known = ["vscode-webview://1a2b", "file://", "http://localhost:3000"]
    assert admitted(server, "origin", [*known, "null", "http://localhost.a.example"]) == known
    for origin in known:
        preflight = server.http.options(
            "/v1/models", headers={"origin": origin, "access-control-request-method": "GET"}
        )
        assert preflight.headers["access-control-allow-origin"] == origin


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"host": "a.example", "origin": "http://a.example", "sec-fetch-site": "same-origin"}, "host_not_allowed"),
        (
            {"host": "a.example", "origin": "http://b.example", "access-control-request-method": "GET"},
            "host_not_allowed",
        ),
        ({"origin": "http://a.example"}, "origin_not_allowed"),
    ],
)
def test_every_route_refuses_in_its_own_dialect(scripted_server, headers, code):
    server = scripted_server("Yes", allowed_origins=["http://b.example"], enable_server_dev_mode=True)
    routes = [(min(route.methods), route.path) for route in create_app(server.service).routes]
    for method, path in [*routes, ("GET", "/nothing"), ("PUT", "/v1/messages"), ("OPTIONS", "/"), ("GET", "/docs/")]:
        response = server.http.request(method, path, headers=headers)
        assert "access-control-allow-origin" not in response.headers
        if "/messages" in path:
            assert (response.status_code, response.json()["error"]["type"]) == (403, "permission_error")
        elif path.startswith("/api/") and path != "/api/hello":
            assert (response.status_code, "--allowed-" in response.json()["error"]) == (403, True)
        else:
            assert refusal(response, 403)["code"] == code


def test_a_key_admits_any_host_and_origin_but_no_preflight(scripted_server):
    server = scripted_server("Yes", api_keys=["secret"])
    headers = {"host": "a.example", "origin": "app://editor"}
    assert answer(server.http.get("/v1/models", headers=headers))
    refusal(server.http.get("/v1/models", headers=headers | {"authorization": ""}), 401)
    refusal(server.http.options("/v1/models", headers=headers | {"access-control-request-method": "GET"}), 403)


def test_each_refusals_reason_is_one_line_of_the_log(scripted_server, caplog):
    server = scripted_server("Yes", api_keys=["sk-hidden"], allowed_origins=["app://a"], allowed_methods=["GET"])
    http, preflight = server.http, {"origin": "app://a", "access-control-request-method": "PUT"}
    cases = {
        "temperature must be a valid number, not 'hot'": lambda: server.chat("hidden", temperature="hot"),
        "messages must be a list": lambda: http.post("/v1/chat/completions", json={"messages": "hidden"}),
        "prompt must be": lambda: server.complete({"text": "hidden"}),
        "max_tokens": lambda: http.post("/v1/messages", json={"messages": [], "max_tokens": "x"}),
        "not valid JSON": lambda: http.post("/v1/responses", content=b'{"input": "hidden'),
        "API key is missing or wrong": lambda: http.get("/v1/models", headers={"authorization": "Bearer hidden"}),
        "'other' is not served": lambda: http.get("/v1/models/other"),
        "/a%s is not a route": lambda: http.get("/a%25s?key=hidden"),
        "DELETE /health is not a route": lambda: http.delete("/health"),
        "'app://b' is not admitted": lambda: http.options("/", headers=preflight | {"origin": "app://b"}),
        "--allowed-methods": lambda: http.options("/", headers=preflight),
    }
    caplog.set_level(logging.INFO, "tokenmill")
    for reason, send in cases.items():
        caplog.clear()
        status = send().status_code
        wait_until(lambda: caplog.messages)
        [line] = caplog.messages
        assert status in range(400, 500)
        assert f" {status} " in line
        assert reason in line
        assert "hidden" not in line


def test_claude_codes_probe_is_answered_without_a_key(scripted_server):
    server = scripted_server("Yes", api_keys=["secret"])
    assert server.http.head("/api/hello", headers={"authorization": ""}).status_code == 200


def test_a_model_has_kserves_metadata_and_versions(scripted_server):
    http = scripted_server("Yes", model={"names": [NAME, "org/name"]}, api_keys=["secret"]).http
    for name in (NAME, "org/name"):
        for path in (name, f"{name}/", f"{name}/versions/1"):
            metadata = answer(http.get(f"/v2/models/{path}"))
            assert (metadata["name"], metadata["versions"]) == (name, ["1"])
            assert metadata["inputs"] == [{"name": "input", "datatype": "INVALID", "shape": []}]
        assert answer(http.get(f"/v2/models/{name}/versions/1/ready", headers={"authorization": ""}))["name"] == name
    for path in ("other", "other/versions/1", "other/versions/1/ready", ""):
        refusal(http.get(f"/v2/models/{path}"), 404)
    refusal(http.get(f"/v2/models/{NAME}", headers={"authorization": ""}), 401)
