"""Adapters, beams and speculation over HTTP."""

import random
import shutil

import anthropic
import pytest

from tests.support.adapters import save_adapter
from tests.support.drafts import always_draft
from tests.support.serving import NAME
from tokenmill import LLM, SamplingParams

PROMPT = random.Random(0).choices(range(3, 1000), k=100)
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in "ab"}
    for seed, folder in enumerate(folders.values()):
        save_adapter(tiny, folder, seed, spread=0.3, target_modules=["k_proj", "v_proj"])
    return folders


@pytest.fixture
def server(tiny, adapters, serve):
    with LLM(tiny, lora_modules=adapters) as llm:
        yield serve(llm, enable_runtime_lora=True)


def logprobs(server, **fields):
    answer = server.complete(PROMPT, logprobs=1, max_tokens=4, **fields).json()
    return answer["choices"][0]["logprobs"], answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def load(server, name, path, **fields):
    return server.http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(path)} | fields)


def test_cached_blocks_never_pass_between_adapters(server, adapters):
    cold = {}
    for name in (NAME, "a", "b"):
        server.http.post("/reset_prefix_cache")
        cold[name], _ = logprobs(server, model=name)
    assert cold[NAME] != cold["a"] != cold["b"] != cold[NAME]
    server.http.post("/reset_prefix_cache")
    for cached in (0, 96):
        assert [logprobs(server, model=name) for name in cold] == [(values, cached) for values in cold.values()]
    assert load(server, "a", adapters["b"], load_inplace=True).status_code == 200
    assert logprobs(server, lora_adapter="a") == (cold["b"], 0)


def test_every_dialect_picks_an_adapter(server):
    params = SamplingParams(temperature=0, max_tokens=5)
    expected = server.llm.chat(HELLO, params, lora="a")[0].outputs[0].text
    assert expected != server.llm.chat(HELLO, params)[0].outputs[0].text
    for model, extra in (("a", {"temperature": 0}), (NAME, {"temperature": 0, "lora_adapter": "a"})):
        chat = server.sdk.chat.completions.create(model=model, messages=HELLO, max_tokens=5, extra_body=extra)
        assert (chat.model, chat.choices[0].message.content) == (model, expected)
        response = server.sdk.responses.create(model=model, input=HELLO, max_output_tokens=5, extra_body=extra)
        assert response.output_text == expected
        with anthropic.Anthropic(base_url=server.url, api_key="none") as client:
            message = client.messages.create(model=model, messages=HELLO, max_tokens=5, extra_body=extra)
        assert message.content[0].text == expected


def test_the_list_and_wrong_names(server):
    assert [(entry.id, entry.to_dict().get("parent")) for entry in server.sdk.models.list()] == [
        (NAME, None),
        ("a", NAME),
        ("b", NAME),
    ]
    assert server.complete("Hi", model="c").status_code == 404
    for fields in ({"lora_adapter": "c"}, {"model": "a", "lora_adapter": "b"}):
        refusal = server.complete("Hi", **fields)
        assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "lora_adapter")
    assert "lora_modules" not in server.http.get("/server_info").text


def test_unloading_lets_a_request_finish(server, adapters, tmp_path):
    assert load(server, "c", shutil.copytree(adapters["a"], tmp_path / "c")).status_code == 200
    shutil.rmtree(tmp_path / "c")
    fields = {"prompt": "Hi", "max_tokens": 400, "temperature": 0, "extra_body": {"ignore_eos": True}}
    stream = server.sdk.completions.create(model="c", stream=True, **fields)
    first = next(stream).choices[0].text
    statuses = [server.http.post("/v1/unload_lora_adapter", json={"lora_name": "c"}).status_code for _ in range(2)]
    assert statuses == [200, 404]
    text = first + "".join(chunk.choices[0].text for chunk in stream)
    assert text == server.sdk.completions.create(model="a", **fields).choices[0].text
    assert server.complete("Hi", model="c").status_code == 404


def test_loads_that_are_refused(server, adapters, tiny, serve):
    for name, path, field in (
        ("a", adapters["b"], "lora_name"),
        (NAME, adapters["b"], "lora_name"),
        ("", adapters["b"], "lora_name"),
        ("c", tiny / "model.safetensors", "lora_path"),
        ("c", "/no\0where", "lora_path"),
    ):
        refusal = load(server, name, path)
        assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, field)
    assert load(serve(server.llm), "c", adapters["a"]).json()["error"]["code"] == "unknown_route"


def test_beams(smol_server, smol):
    fields = {"best_of": 4, "n": 2, "max_tokens": 8, "length_penalty": 0.5}
    expected = [output.text for output in smol.generate("The sea is", SamplingParams(**fields))[0].outputs]
    assert [choice["text"] for choice in smol_server.complete("The sea is", **fields).json()["choices"]] == expected


def test_acceptance_is_in_the_metrics(scripted_server):
    config = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    server = scripted_server([7, 8, 9, 2], options={"speculative_config": config})
    always_draft(server.llm)
    assert server.complete([7, 8, 9, 10], num_assistant_tokens=3).json()["usage"]["completion_tokens"] == 4
    names = ("drafts", "draft_tokens", "accepted_tokens")
    assert [server.metric(f"vllm:spec_decode_num_{name}_total") for name in names] == [1, 3, 2]
