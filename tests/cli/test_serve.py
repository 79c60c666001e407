import os
import re
import resource
import signal
import socket
import ssl
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import httpx2
import pytest

from tests.support.commands import tokenmill
from tests.support.scripted import wait_until
from tests.support.serving import TIMED_LINE, Client, answer, pieces, refusal, serve_command

SECRET = "my private question"


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


def wakeups(process):
    """How often any of its threads has been given a processor."""
    tasks = Path(f"/proc/{process.pid}/task").glob("*/status")
    return sum(int(line.split()[1]) for task in tasks for line in task.read_text().splitlines() if "ctxt_sw" in line)


def test_it_serves_logs_no_prompt_sleeps_and_drains(tiny, log):
    def is_asleep():
        before = wakeups(process)
        time.sleep(0.5)
        return wakeups(process) == before

    with serve_command(log, tiny) as (process, url):
        client = Client(url)
        assert url.startswith("http://127.0.0.1:")
        assert [model.id for model in client.sdk.models.list()] == [tiny.name, str(tiny)]
        assert answer(client.http.get("/version"))["version"] in tokenmill("--version").stdout
        assert answer(client.chat(SECRET, model=str(tiny), max_tokens=2))["model"] == str(tiny)
        wait_until(is_asleep)
        body = {"prompt": SECRET, "max_tokens": 400, "ignore_eos": True, "stream": True}
        with client.http.stream("POST", "/v1/completions", json=body) as response:
            process.send_signal(signal.SIGTERM)
            response.read()
        assert len(pieces(response)) == 400
        assert process.wait(60) == 0
    assert "POST /v1/chat/completions 200" in log.read_text()
    assert SECRET not in log.read_text()
    assert all(re.match(TIMED_LINE, line) for line in log.read_text().splitlines())


def test_a_vllm_server_command_line_with_a_key_and_a_template(tiny, log, tmp_path):
    (tmp_path / "key").write_text("\ufeffsesame \r\nnot this\r\n")
    (tmp_path / "template").write_text("\ufeff{{ enable_thinking }}\r\n{{ messages[0].content }}\r\n")
    flags = f"--model {tiny} --served-model-name chat --served-model-name other --num-blocks 8 --block-size 16"
    flags += " --max-num-seqs 4 --kv-cache-dtype fp8 --disable-radix-attention --no-enable-thinking --trust-remote-code"
    flags += " --enable-log-requests --enable-log-outputs --max-log-len 12 --tool-call-parser none --max-tokens-limit 3"
    flags += f" --api-key-file {tmp_path / 'key'} --chat-template {tmp_path / 'template'} --disable-metrics"
    with serve_command(log, *flags.split(), "--allowed-origins", '["http://localhost:3000/"]') as (_, url):
        client = Client(url, "sesame")
        refusal(Client(url).chat("Hi"), 401)
        info = answer(client.http.get("/server_info"))["chat"]
        assert (info["max_model_len"], info["kv_cache_dtype"], info["enable_prefix_caching"]) == (128, "u8", False)
        for asked in (None, 32000):
            capped = answer(client.chat(SECRET, model="other", ignore_eos=True, max_tokens=asked))
            assert capped["usage"]["completion_tokens"] == 3
        missing = client.http.get("/metrics", headers={"origin": "http://localhost:3000"})
        assert (missing.status_code, missing.headers["access-control-allow-origin"]) == (404, "http://localhost:3000")
        wait_until(lambda: "prompt='False\\nmy pri' output=" in log.read_text())
        refusal(client.http.get("/a%0D%0Atokenmill:%1B[2J"), 404)
        wait_until(lambda: " INFO GET /a  tokenmill: [2J 404 error: " in log.read_text())
    assert "--trust-remote-code has no effect" in log.read_text()
    assert "sesame" not in log.read_text()


def test_tls_with_a_client_certificate_and_a_key_from_the_environment(tiny, log, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    make += f" -addext subjectAltName=IP:127.0.0.1 -keyout {key} -out {certificate}"
    subprocess.run(make.split(), check=True, capture_output=True)
    flags = ["--ssl-certfile", certificate, "--ssl-keyfile", key, "--ssl-ca-certs", certificate]
    with serve_command(log, tiny, *flags, env=os.environ | {"TOKENMILL_API_KEY": "sesame"}) as (_, url):
        context = ssl.create_default_context(cafile=certificate)
        with pytest.raises(httpx2.TransportError):
            httpx2.get(f"{url}/health", verify=context, trust_env=False)
        context.load_cert_chain(certificate, key)
        with httpx2.Client(base_url=url, verify=context, trust_env=False) as http:
            refusal(http.get("/v1/models"), 401)
            assert answer(http.get("/v1/models", headers={"authorization": "Bearer sesame"}))["data"]


@pytest.mark.parametrize(
    ("flags", "code", "named"),
    [
        (["--no-such-flag"], 2, "unknown argument '--no-such-flag'"),
        (["--port", "70000"], 1, "--port"),
        (["--api-key", ""], 1, "--api-key"),
        (["--api-key-file", "absent"], 1, "--api-key-file"),
        (["--ssl-certfile", "absent"], 1, "--ssl-certfile"),
        (["--ssl-keyfile", "absent"], 1, "--ssl-certfile"),
        (["--allowed-methods", "GET"], 1, "--allowed-methods"),
        (["--kv-transfer-config", "{}"], 1, "--kv-transfer-config"),
        (["--chat-template", "{% if %}"], 1, "--chat-template"),
        (["--chat-template", "absent.jinja"], 1, "absent.jinja is missing"),
        (["--revision", "v2"], 1, "--revision"),
    ],
)
def test_a_bad_flag_stops_the_start(tiny, flags, code, named):
    done = tokenmill("serve", tiny, "--port", "0", *flags)
    assert done.returncode == code
    assert named in done.stderr


def test_a_low_limit_on_open_files_does_not_cap_connections(tiny, log):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
        try:
            _, url = stack.enter_context(serve_command(log, tiny))
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for _ in range(300):
            stack.enter_context(socket.create_connection(("127.0.0.1", httpx2.URL(url).port)))
        assert httpx2.get(f"{url}/health", trust_env=False, timeout=30).status_code == 200


def test_a_port_in_use_is_reported_before_the_model_loads(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = tokenmill("serve", tiny, "--port", taken.getsockname()[1])
    assert done.returncode == 1
    assert "already in use" in done.stderr
    assert "loading" not in done.stderr
