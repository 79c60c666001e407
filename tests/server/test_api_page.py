"""The API reference: /openapi.json against real answers, and /docs in Chromium."""

import json
import os
import re
import shutil
import subprocess
import sys

import jsonschema
import pytest
from playwright.sync_api import expect

from tests.server.test_tools import OPTIONS, SWITCH, call, tool
from tests.support.browser import chromium, watched_page
from tests.support.pooling import save_family
from tests.support.serving import NAME, answer
from tokenmill import LLM
from tokenmill.errors import GenerationError
from tokenmill.server.app import create_app

FLAGS = {"enable_tokenizer_info_endpoint": True, "enable_server_dev_mode": True, "enable_runtime_lora": True}
JSON = "application/json"
# Their examples need an adapter, a download or a model to delete, or the route always refuses.
NOT_RUN = {"/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/api/pull", "/api/delete", "/api/create"}


def closed(schema):
    """The document allows further keys, so that clients survive new ones. Here each must be described."""
    if isinstance(schema, list):
        return list(map(closed, schema))
    if not isinstance(schema, dict):
        return schema
    extra = {"additionalProperties": False} if "properties" in schema else {}
    return extra | {key: closed(value) for key, value in schema.items()}


class Reference:
    def __init__(self, server):
        self.http = server.http
        self.api = answer(server.http.get("/openapi.json"))
        self.components = closed(self.api["components"])
        self.operations = {
            (verb, path): operation for path, item in self.api["paths"].items() for verb, operation in item.items()
        }

    def examples(self, verb, path):
        body = self.operations[verb, path].get("requestBody")
        return [example["value"] for example in body["content"][JSON]["examples"].values()] if body else [None]

    def check(self, verb, path, body=None, **parameters):
        """Sends a request, validates the answer or each of its events, and returns those."""
        body = body and body | ({"model": NAME} if "model" in body else {})
        response = self.http.request(verb, path.format(model=NAME, **parameters), json=body)
        assert response.status_code == 200, (path, response.text)
        media = response.headers["content-type"].partition(";")[0]
        schema = closed(self.operations[verb, path]["responses"]["200"]["content"][media]["schema"])
        lines = re.findall(r"^(?:data: )?([{[](?!DONE).*)", response.text, re.MULTILINE)
        values = [response.text] if media == "text/plain" else list(map(json.loads, lines))
        assert values
        assert (media not in (JSON, "text/plain")) == bool(body and body.get("stream"))
        validator = jsonschema.Draft202012Validator(schema | {"components": self.components})
        for value in values:
            validator.validate(value)
        return values


def test_every_example_gets_an_answer_of_the_described_shape(scripted_server, serve, tmp_path):
    save_family(tmp_path, "bert")
    with LLM(tmp_path, threads=1) as llm:  # before the scripted back end takes the real one's place
        embedder, generator = Reference(serve(llm)), Reference(scripted_server("Yes", **FLAGS))
        [stored] = generator.check("post", "/v1/responses", {"input": "Hi"})
        for (verb, path), operation in generator.operations.items():
            reference = embedder if "embed" in operation.get("x-model-tasks", ()) else generator
            for body in [] if path in NOT_RUN else reference.examples(verb, path):
                reference.check(verb, path, body, id=stored["id"])
        embedder.check("post", "/v1/rerank", {"query": "a", "texts": ["b"], "return_text": True})
        embedder.check("post", "/v1/embeddings", {"input": "a", "encoding_format": "base64"})


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_calls_and_logprobs_have_the_described_shapes(scripted_server, stream):
    script = "<think>Hm</think>Yes" + call("lamp", '{"on": true}')
    reference = Reference(scripted_server(script, options=OPTIONS, verbose_response=True))
    scored = {"return_token_ids": True, "return_progress": True, "stream_options": {"include_usage": True}}
    lamp = tool("lamp", SWITCH)
    for path, fields, expected in [
        ("/v1/chat/completions", scored | {"tools": [lamp], "logprobs": True, "top_logprobs": 1}, '"tool_calls": ['),
        ("/v1/chat/completions", {"functions": [lamp["function"]]}, '"function_call": {'),
        ("/v1/completions", scored | {"logprobs": 1, "stop": "Yes"}, '"text_offset"'),
        ("/v1/responses", {"tools": [{"type": "function", **lamp["function"]}]}, '"call_id"'),
        ("/v1/responses", {"tools": [{"type": "custom", "name": "lamp"}]}, '"custom_tool_call"'),
        ("/v1/messages", {"tools": [{"name": "lamp", "input_schema": SWITCH}]}, '"tool_use"'),
        ("/api/chat", {"tools": [lamp], "logprobs": True}, '"tool_calls"'),
    ]:
        body = reference.examples("post", path)[0] | fields | {"stream": stream}
        assert expected in json.dumps(reference.check("post", path, body))


def test_a_stream_that_fails_has_the_described_shape(scripted_server):
    def fail(number):
        raise GenerationError("the step failed")

    server = scripted_server("Yes")
    reference, steps = Reference(server), []
    server.backend.before_step = lambda number: fail(number) if steps else steps.append(number)
    for path in ("/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat"):
        steps.clear()
        assert "the step failed" in json.dumps(reference.check("post", path, reference.examples("post", path)[1]))


def test_the_reference_is_not_built_at_the_start():
    code = "import sys, tokenmill.server.app; sys.exit('tokenmill.server.reference' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.fixture(scope="module")
def context():
    with chromium() as browser:
        yield browser.new_context(permissions=["clipboard-read", "clipboard-write"])


@pytest.fixture
def page(context):
    with watched_page(context) as page:
        yield page


def test_every_route_is_on_the_page_with_its_key_and_its_flag(page, scripted_server):
    server = scripted_server("Yes", api_keys=["secret"], **FLAGS)
    page.goto(f"{server.url}/docs")
    expect(page.locator("#with-keys")).to_be_visible()
    shown = {}
    for title, facts in page.locator(".route").evaluate_all(
        "routes => routes.map(route => ['h3', '.facts'].map(part => route.querySelector(part).textContent))"
    ):
        aliases = re.findall(r"(?:([A-Z]+) )?(/\S+)[,.]", facts)
        for name in (title, *(f"{method or title.split()[0]} {path}" for method, path in aliases)):
            shown[name] = "Needs the API key." in facts
    served = {}
    for route in create_app(server.service).routes:
        if route.path not in ("/", "/docs") and not route.path.startswith("/page/"):
            response = server.http.request(min(route.methods), url_of(route), headers={"authorization": ""})
            served[f"{min(route.methods)} {route.path_format}"] = response.status_code == 401
    assert shown == served
    expect(page.locator(".route:not(:has(figure))")).to_have_count(0)
    expect(page.locator("#post-abort_requests .note")).to_contain_text("--enable-server-dev-mode. It is on")
    expect(page.locator("#post-api-pull .note")).to_contain_text("--allow-model-management. It is off")
    anchors = page.locator("a[href^='#']").evaluate_all("links => links.map(link => link.hash.slice(1))")
    ids = page.locator("[id]").evaluate_all("parts => parts.map(part => part.id)")
    assert set(anchors) <= set(ids)
    assert len(ids) == len(set(ids))


def url_of(route):
    return route.path_format.format(model=NAME, version=1, id="none")


@pytest.mark.skipif(not shutil.which("curl"), reason="the examples need `curl` on the PATH")
def test_copied_examples_run_in_a_shell(page, scripted_server):
    def run(anchor):
        page.locator(anchor).get_by_role("button", name="Copy").click()
        expect(page.locator(anchor).get_by_role("button")).to_have_text("Copied")
        command = page.evaluate("navigator.clipboard.readText()")
        env = {"PATH": os.environ["PATH"], "TOKENMILL_API_KEY": "secret"}
        return subprocess.run(["sh", "-c", command], env=env, capture_output=True, text=True, check=True).stdout

    name = "org/it's $HOME"
    page.goto(scripted_server("Yes", api_keys=["secret"], model={"names": [name]}).url + "/docs")
    expect(page.locator("#post-v1-completions pre")).to_contain_text('"model": "MODEL"')
    for key, status in (("wrong", "refused"), ("secret", "now name")):
        page.locator("#key").fill(key)
        page.keyboard.press("Enter")
        expect(page.locator("#key-status")).to_contain_text(status)
    for anchor in ("#post-v1-chat-completions", "#post-v1-responses", "#post-v1-messages", "#post-api-chat"):
        output = run(anchor)
        assert json.loads(output)["model"] == name
        assert '"Yes"' in output
    assert json.loads(run("#get-v1-models-model-"))["id"] == name
    assert json.loads(run("#post-reset_prefix_cache")) == {"success": True}
    page.get_by_label("Stream the example of POST /v1/completions").check()
    assert run("#post-v1-completions").endswith("data: [DONE]\n\n")
    expect(page.locator("#post-v1-embeddings figure")).to_contain_text("no model whose task is embed")
    expect(page.locator("#delete-api-delete pre")).not_to_contain_text("$HOME")


def test_on_a_phone_by_keyboard_behind_a_path_prefix(page, scripted_server):
    def proxy(route):
        url = route.request.url
        return route.continue_(url=url.replace("/prefix/", "/")) if "/prefix/" in url else route.abort()

    server = scripted_server("Yes")
    page.route("**/*", proxy)
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(f"{server.url}/prefix/docs")
    chat = page.locator("#post-v1-chat-completions")
    expect(chat.locator("pre")).to_contain_text(f'"model": "{NAME}"')
    expect(chat.locator("pre")).to_contain_text(f"curl {server.url}/prefix/v1/chat/completions")
    expect(chat.locator("pre")).not_to_contain_text("Authorization")
    expect(page.locator("#addresses")).to_contain_text(f"{server.url}/prefix/v1")
    expect(page.locator("#post-abort_requests .note")).to_contain_text("It is off")

    page.locator("#menu summary").press("Enter")
    page.locator("nav a[href='#post-v1-chat-completions']").press("Enter")
    expect(page.locator("#contents")).to_be_hidden()
    expect(chat.locator("h3")).to_be_in_viewport()
    names = chat.locator("dt code:visible").all_text_contents()
    assert names[:5] == ["messages", "model", "max_tokens", "temperature", "stream"]
    assert "choices" in names
    assert "dry_base" not in names
    chat.get_by_text("more fields").press("Enter")
    fields = server.http.get("/openapi.json").json()["components"]["schemas"]["ChatFields"]["properties"]
    assert set(fields) <= set(chat.locator("dt code:visible").all_text_contents())
    page.evaluate("document.querySelectorAll('main details').forEach(part => part.open = true)")
    expect(chat.locator("dt").get_by_text("prompt_progress")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
