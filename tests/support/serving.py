"""The real server on a loopback socket: on a thread of this process, or as the command."""

import asyncio
import json
import re
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress

import httpx2
import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.support.commands import COMMAND
from tests.support.scripted import wait_until
from tokenmill.server.listener import Listener
from tokenmill.server.model_manager import ModelManager
from tokenmill.server.served_model import ServedModel
from tokenmill.server.service import Service
from tokenmill.server.settings import Settings

NAME = "model"
TIMED_LINE = r"tokenmill: \d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3} (DEBUG|INFO|WARNING|ERROR) "


class Client:
    """`sdk` is OpenAI's client, and `http` a plain one. Both send the key."""

    def __init__(self, url, key=None, prefix="/v1"):
        self.url = url
        self._headers = {"authorization": f"Bearer {key}"} if key else {}
        self.http = httpx2.Client(base_url=url, headers=self._headers, timeout=120, trust_env=False)
        self.sdk = openai.OpenAI(base_url=url + prefix, api_key=key or "none", max_retries=0, timeout=120)

    def complete(self, prompt, **fields):
        return self.http.post("/v1/completions", json={"prompt": prompt, "temperature": 0} | fields)

    def chat(self, messages, **fields):
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self.http.post("/v1/chat/completions", json={"messages": messages, "temperature": 0} | fields)

    def send_only(self, path, body):
        """A connection that has sent a request, and reads nothing until it is told to."""
        content = json.dumps(body).encode()
        headers = {"host": "localhost", "content-length": len(content)} | self._headers
        head = f"POST {path} HTTP/1.1\r\n" + "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        connection = socket.create_connection((self.http.base_url.host, self.http.base_url.port))
        connection.sendall(f"{head}\r\n".encode() + content)
        return connection

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def close(self):
        self.http.close()
        self.sdk.close()


class ThreadedServer(Client):
    """Serves an `LLM` or a `ModelManager`. `settings` are the fields of `Settings`, and `model` of `ServedModel`."""

    def __init__(self, llm, model=None, **settings):
        self.llm = llm
        # On busy cores any first token may be late, and a test should get keep-alive events only if it asks for them.
        settings = Settings(**{"port": 0, "opening_delay": 60, "ping_interval": 60} | settings)
        if not isinstance(models := llm, ModelManager):
            models = ModelManager.of(ServedModel(llm._model, **{"names": [NAME]} | (model or {})))
        self.service = Service(models, settings)
        self._listener = Listener(settings)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=[self._serve()])
        self._thread.start()
        super().__init__(self._listener.url, *settings.api_keys[:1])
        wait_until(self._accepts)

    def stop(self):
        self._loop.call_soon_threadsafe(self._listener.stop)

    def close(self):
        super().close()
        self.stop()
        self.stop()
        self._thread.join()
        self._loop.close()

    async def _serve(self):
        if not self.service.models.is_ready:
            await self.service.models.start()
        await self._listener.serve(self.service)
        for task in (others := asyncio.all_tasks() - {asyncio.current_task()}):
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    def _accepts(self):
        with suppress(OSError), socket.create_connection((self.http.base_url.host, self.http.base_url.port)):
            return True
        assert self._thread.is_alive()
        return False


def serve_command(log, *arguments, env=None):
    return server_process(log, "serve", "--port", "0", *arguments, env=env)


@contextmanager
def server_process(log, *arguments, env=None, command=COMMAND):
    """Yields the process and its URL. Its stderr goes to the file `log`."""
    with log.open("w") as stderr:
        process = subprocess.Popen([*command, *map(str, arguments)], stderr=stderr, env=env)
    try:
        wait_until(lambda: " at http" in log.read_text() or process.poll() is not None)
        found = re.search(r" at (http\S+)", log.read_text())
        assert found, log.read_text()
        yield process, found[1]
    finally:
        process.kill()
        process.wait()
    assert "Traceback" not in (text := log.read_text()), text


def events(response):
    """The chunks of a whole stream."""
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    *data, done = [line.removeprefix("data: ") for line in response.text.split("\n\n") if line.startswith("data: ")]
    assert done == "[DONE]"
    return [json.loads(line) for line in data]


def pieces(response, index=0):
    """The text of each of a choice's chunks, on either route."""
    choices = [choice for chunk in events(response) for choice in chunk["choices"] if choice["index"] == index]
    return [choice["text"] if "text" in choice else choice["delta"].get("content", "") for choice in choices]


def answer(response):
    assert response.status_code == 200, response.text
    return response.json()


def text_of(response):
    [choice] = answer(response)["choices"]
    return choice["text"] if "text" in choice else choice["message"]["content"]


def refusal(response, status=400):
    assert response.status_code == status, response.text
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    return response.json()["error"]
