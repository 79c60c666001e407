"""Slow image URLs hold no thread, and a download ends with its request."""

import asyncio
import socket
import threading
from contextlib import ExitStack

import pytest

from tests.support.scripted import wait_until
from tests.support.serving import NAME, ThreadedServer, answer
from tests.support.vision import asking, data_url, noise, saved
from tokenmill import LLM, AsyncLLM, SamplingParams
from tokenmill.request_memory import REQUEST_MEMORY
from tokenmill.vision import downloads

GREEDY = SamplingParams(temperature=0, max_tokens=4)
IMAGE = saved(noise(200, 100))
HEAD = f"HTTP/1.1 200 OK\r\ncontent-length: {len(IMAGE)}\r\n\r\n".encode()


class Host:
    """Answers only when the test tells it to."""

    def __init__(self, stack):
        self._stack, self._listener = stack, stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self._listener.settimeout(60)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}/a.png"

    def accept(self):
        connection = self._stack.enter_context(self._listener.accept()[0])
        connection.settimeout(60)
        assert connection.recv(4096).startswith(b"GET /a.png")
        return connection

    def serve_one(self):
        self.accept().sendall(HEAD + IMAGE)


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setattr(downloads, "FETCH_SECONDS", 600)
    with ExitStack() as stack:
        yield Host(stack)


@pytest.fixture(scope="module")
def server(vision_model):
    with LLM(vision_model("qwen3_vl"), allowed_media_domains=["127.0.0.1"]) as llm:
        server = ThreadedServer(llm)
        yield server
        server.close()


def body_for(path, url):
    if path == "/v1/responses":
        parts = [{"type": "input_image", "image_url": url}]
        return {"input": [{"role": "user", "content": parts}], "max_output_tokens": 1}
    if path.startswith("/v1/messages"):
        parts = [{"type": "image", "source": {"type": "url", "url": url}}]
        return {"model": NAME, "messages": [{"role": "user", "content": parts}], "max_tokens": 1}
    return {"messages": asking("Hi", url)} | ({} if path == "/tokenize" else {"max_tokens": 1})


@pytest.mark.parametrize(
    "path", ["/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens", "/tokenize"]
)
def test_slow_urls_stall_nobody_and_end_with_their_clients(server, host, monkeypatch, path):
    monkeypatch.setattr(downloads, "download_blocking", None)
    num_threads, clients, fetches = threading.active_count(), [], []
    for _ in range(40):
        clients.append(server.send_only(path, body_for(path, host.url)))
        fetches.append(host.accept())
    assert threading.active_count() < num_threads + 20
    answer(server.http.post(path, json=body_for(path, data_url(IMAGE))))

    fetches.pop().sendall(HEAD + IMAGE)
    with clients.pop() as client:
        assert client.recv(4096).startswith(b"HTTP/1.1 200")
    for client, fetch in zip(clients, fetches, strict=True):
        client.close()
        assert fetch.recv(1) == b""


def test_downloaded_bytes_are_counted_as_they_arrive(server, host):
    wait_until(lambda: not REQUEST_MEMORY.held_bytes)
    with server.send_only("/tokenize", body_for("/tokenize", host.url)):
        fetch, before = host.accept(), REQUEST_MEMORY.held_bytes
        fetch.sendall(HEAD + IMAGE[:50_000])
        wait_until(lambda: REQUEST_MEMORY.held_bytes == before + 50_000)
    wait_until(lambda: not REQUEST_MEMORY.held_bytes)


def test_both_python_apis_download_beside_an_event_loop(server, vision_model, host, monkeypatch):
    expected = server.llm.chat(asking("Hi", IMAGE), GREEDY)[0].outputs

    async def main():
        threading.Thread(target=host.serve_one).start()
        assert server.llm.chat(asking("Hi", host.url, host.url), GREEDY)[0].outputs  # one download serves both
        monkeypatch.setattr(downloads, "download_blocking", None)
        async with AsyncLLM(vision_model("qwen3_vl"), allowed_media_domains=["127.0.0.1"]) as llm:
            chat = asyncio.create_task(llm.chat([asking("Hi", host.url)], GREEDY))
            await asyncio.to_thread(host.serve_one)
            assert (await chat)[0].outputs == expected

            stream = asyncio.ensure_future(anext(llm.stream(asking("Hi", host.url), GREEDY)))
            fetch = await asyncio.to_thread(host.accept)
            stream.cancel()
            assert await asyncio.to_thread(fetch.recv, 1) == b""

    asyncio.run(main())
