"""Ollama's API, through its own Python client and LangChain's."""

import base64
import json
import logging
import math

import jsonschema
import ollama
import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_ollama import ChatOllama, OllamaEmbeddings

from tests.server.test_tools import OPTIONS, SWITCH
from tests.support.pooling import CONTEXT, embed, letters, save_family, unit
from tests.support.serving import NAME, answer
from tests.support.vision import asking, data_url, noise, save_vision_model, saved
from tokenmill import LLM, SamplingParams
from tokenmill.server.durations import parse_duration
from tokenmill.server.ollama.writer import _parse_arguments

HI = [{"role": "user", "content": "Describe a lighthouse."}]
GREEDY = {"temperature": 0, "num_predict": 8}
CALLS = '<tool_call>{"name": "add", "arguments": {"a": 1, "b": 2}}</tool_call><tool_call>{"name": "now"}</tool_call>'


def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


def now() -> str:
    """Tells the time."""
    return "noon"


def client_of(server):
    return ollama.Client(server.url, trust_env=False)


def prompt_of(server, path="/api/chat", **body):
    """The text of the last prompt that reached the engine, and the reply."""
    engine, seen = server.llm._model.engine, []
    submit = engine.submit
    engine.submit = lambda requests, deliver: (seen.extend(requests), submit(requests, deliver))
    try:
        reply = answer(server.http.post(path, json={"model": NAME, "stream": False, "options": GREEDY} | body))
    finally:
        del engine.submit
    return "".join(
        server.llm._model.tokenizer.token_bytes(token).decode() for token in seen[-1].prompt_token_ids
    ), reply


def test_a_chat_is_the_same_whole_and_streamed(smol_server):
    client, options = client_of(smol_server), {"seed": 3, "num_predict": 12, "repeat_penalty": 1.3, "num_gpu": 1}
    params = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.3, "repeat_last_n": 64}
    [result] = smol_server.llm.chat(HI, SamplingParams(seed=3, max_tokens=12, **params))
    whole = client.chat("MODEL:latest", HI, options=options, logprobs=True, top_logprobs=2)
    *pieces, last = client.chat(NAME, HI, options=options, stream=True)
    assert (
        whole.message.content == "".join(piece.message.content for piece in [*pieces, last]) == result.outputs[0].text
    )
    assert (whole.model, whole.done_reason, whole.eval_count) == ("MODEL:latest", "length", 12)
    assert (last.done, last.prompt_eval_count) == (True, len(result.prompt_token_ids))
    assert not any(piece.done for piece in pieces)
    assert 0 < last.eval_duration < last.total_duration
    assert [len(entry.top_logprobs) for entry in whole.logprobs] == [2] * 12


def test_generate_templates_its_prompt_unless_it_is_raw(smol_server):
    client, llm, params = client_of(smol_server), smol_server.llm, SamplingParams(temperature=0, max_tokens=8)
    first = client.generate(NAME, HI[0]["content"], system="Be brief.", options=GREEDY)
    [expected] = llm.chat([{"role": "system", "content": "Be brief."}, *HI], params)
    assert (first.response, first.context) == (
        expected.outputs[0].text,
        expected.prompt_token_ids + expected.outputs[0].token_ids,
    )
    *_, second = client.generate(NAME, "Go on.", context=first.context, options=GREEDY, stream=True)
    assert second.context[: len(first.context)] == first.context
    raw = client.generate(NAME, "Once upon", raw=True, options=GREEDY)
    assert (raw.response, raw.context) == (llm.generate("Once upon", params)[0].outputs[0].text, None)


def test_a_format_binds_the_answer(tiny_server):
    reply = client_of(tiny_server).chat(NAME, HI, format=SWITCH, options={"seed": 1})
    jsonschema.validate(json.loads(reply.message.content), SWITCH)
    assert client_of(tiny_server).generate(NAME, "a", format="json", options=GREEDY).response.lstrip()[0] == "{"


@pytest.mark.parametrize("stream", [False, True])
def test_thinking_and_calls_come_apart_and_calls_come_whole(scripted_server, stream):
    server = scripted_server(f"<think>Hm.</think>Sure.{CALLS}", options=OPTIONS)
    reply = client_of(server).chat(NAME, HI, tools=[add, now], think=True, stream=stream)
    lines = list(reply) if stream else [reply]
    texts = ["".join(getattr(line.message, key) or "" for line in lines) for key in ("thinking", "content")]
    calls = [(call.function.name, call.function.arguments) for line in lines for call in line.message.tool_calls or ()]
    assert (texts, calls) == (["Hm.", "Sure."], [("add", {"a": 1, "b": 2}), ("now", {})])
    assert lines[-1].done_reason == "stop"
    assert client_of(server).show(NAME).capabilities == ["completion", "tools", "thinking"]
    assert prompt_of(server, messages=HI, think=False)[0].endswith("<think></think>")


def test_a_call_that_is_cut_short_comes_as_text(scripted_server):
    reply = client_of(scripted_server(CALLS, options=OPTIONS)).chat(NAME, HI, tools=[add], options={"num_predict": 17})
    assert (reply.done_reason, reply.message.tool_calls) == ("length", None)
    assert "add" in reply.message.content


def test_results_find_their_calls_by_name_or_by_order(scripted_server):
    template = OPTIONS["chat_template"].replace("{{ m.content }}", "{{ m.name }}={{ m.content }}")
    server = scripted_server("Done.", options={"chat_template": template})
    calls = {"role": "Assistant", "tool_calls": [{"function": {"name": name, "arguments": {}}} for name in "abc"]}
    results = [
        {"role": "tool", "content": "1", "tool_name": "b"},
        *({"role": "tool", "content": text} for text in "23"),
    ]
    prompt, _ = prompt_of(server, messages=[*HI, calls, *results])
    assert all(line in prompt for line in ("b=1", "a=2", "c=3"))


def test_langchain(scripted_server, tiny_server, serve, tmp_path):
    chat = ChatOllama(
        model=NAME, base_url=scripted_server(f"Sure.{CALLS}", options=OPTIONS).url, validate_model_on_init=True
    )
    with_tools = chat.bind_tools([add, now])
    first, *rest = with_tools.stream("Add them.")
    for message in (with_tools.invoke("Add them."), sum(rest, first)):
        assert [(call["name"], call["args"]) for call in message.tool_calls] == [("add", {"a": 1, "b": 2}), ("now", {})]
    structured = ChatOllama(model=NAME, base_url=tiny_server.url, seed=1).with_structured_output(
        SWITCH | {"title": "S"}
    )
    jsonschema.validate(structured.invoke("On?"), SWITCH)
    with LLM(save_family(tmp_path, "bert")) as llm:
        vectors = OllamaEmbeddings(model=NAME, base_url=serve(llm).url).embed_documents(["a b", "c"])
        assert vectors == embed(llm, ["a b", "c"]).tolist()


def test_embeddings_have_unit_length_and_are_truncated(serve, tmp_path):
    with LLM(save_family(tmp_path, "bert"), pooler_config={"use_activation": False}) as llm:
        client, texts = client_of(serve(llm)), ["a b", letters(300)]
        raw, reply = embed(llm, texts, truncate=True), client.embed(NAME, texts, dimensions=5)
        assert reply.embeddings == [pytest.approx(row, abs=1e-6) for row in unit(raw[:, :5])]
        assert reply.prompt_eval_count == 4 + CONTEXT
        assert client.embeddings(NAME, "a b").embedding == raw[0].tolist()
        assert client.embed(NAME, []).embeddings == []
        with pytest.raises(ollama.ResponseError, match=r"input\[1\] came to 302 tokens"):
            client.embed(NAME, texts, truncate=False)
        with pytest.raises(ollama.ResponseError, match="makes embeddings"):
            client.chat(NAME, HI)


def test_images_are_bare_base64(serve, tmp_path):
    image = saved(noise(60, 40), "JPEG")
    with LLM(save_vision_model(tmp_path, "idefics3")) as llm:
        server = serve(llm)
        content = [*asking("", data_url(image))[0]["content"]]
        content = [part for part in content if part["type"] != "text"] + [{"type": "text", "text": "What?"}]
        [expected] = llm.chat([{"role": "user", "content": content}], SamplingParams(temperature=0, max_tokens=8))
        chat = client_of(server).chat(NAME, [{"role": "user", "content": "What?", "images": [image]}], options=GREEDY)
        generated = client_of(server).generate(NAME, "What?", images=[base64.b64encode(image).decode()], options=GREEDY)
        assert chat.message.content == generated.response == expected.outputs[0].text
        assert "vision" in client_of(server).show(NAME).capabilities


def test_a_long_chat_loses_its_oldest_messages_but_not_its_system_prompt(tiny_server, caplog):
    turns = [{"role": ("user", "assistant")[index % 2], "content": f"turn {index} ."} for index in range(201)]
    messages = [{"role": "system", "content": "Be brief."}, *turns]
    for options, limit in (({"num_ctx": 100}, 100), ({}, 512 - 8)):
        with caplog.at_level(logging.WARNING):
            prompt, reply = prompt_of(tiny_server, messages=messages, options=GREEDY | options)
        assert limit - 14 < reply["prompt_eval_count"] <= limit
        assert ("Be brief." in prompt, "turn 200 " in prompt, "turn 0 " in prompt) == (True, True, False)
        assert f"its oldest {201 - prompt.count('turn')} messages are left out" in caplog.text
    _, reply = prompt_of(
        tiny_server, messages=[*turns, {"role": "user", "content": "a " * 200}], options=GREEDY | {"num_ctx": 100}
    )
    assert reply["prompt_eval_count"] > 200  # the last message is never cut
    refused = tiny_server.http.post("/api/chat", json={"model": NAME, "messages": messages, "truncate": False})
    assert refused.status_code == 400


def test_what_clients_ask_before_they_chat(smol_server):
    client, http = client_of(smol_server), smol_server.http
    assert (http.get("/").text, http.head("/").status_code) == ("Ollama is running", 200)
    assert tuple(map(int, answer(http.get("/api/version"))["version"].split("."))) > (0, 6, 4)
    [listed], [loaded], shown = client.list().models, client.ps().models, client.show(f"{NAME}:latest")
    assert listed.model == loaded.name == f"{NAME}:latest"
    assert (listed.details.parameter_size, listed.details.quantization_level) == ("135M", "BF16")
    assert (loaded.context_length, loaded.size_vram, loaded.expires_at.year > 3000) == (8192, 0, True)
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 8192
    assert (client.chat(NAME).done_reason, client.generate(NAME).done_reason) == ("load", "load")
    assert smol_server.sdk.completions.create(model=listed.model, prompt="a", max_tokens=1).model == listed.model


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("chat", {"model": "modle"}, 404, "model 'modle' not found; did you mean model?"),
        ("chat", {"model": None}, 400, "model is required"),
        ("chat", {"think": True}, 400, "does not support thinking"),
        ("chat", {"options": {"temperature": "hot"}}, 400, "options.temperature must be"),
        ("chat", {"options": {"repeat_penalty": -1}}, 400, "options.repeat_penalty must be"),
        ("chat", {"options": {"mirostat": 2}}, 400, "mirostat is not supported"),
        ("chat", {"keep_alive": "soon"}, 400, "keep_alive must be seconds"),
        ("chat", {"format": "yaml"}, 400, "format must be"),
        ("chat", {"format": {"type": "nothing"}}, 400, "format"),
        ("chat", {"shift": True}, 400, "shift is not supported"),
        ("chat", {"messages": [{"role": "user", "content": 1}]}, 400, "messages[0].content must be"),
        ("chat", {"messages": [{"role": "user", "images": ["aaaa"]}]}, 400, "messages[0].images[0] cannot be used"),
        ("chat", {"messages": [], "keep_alive": 0}, 400, "--keep-alive"),
        ("generate", {"prompt": "a", "raw": True, "system": "b"}, 400, "system cannot be used with raw"),
        ("generate", {"prompt": "a", "template": "{{ .Prompt }}"}, 400, "template is not supported"),
        ("generate", {"prompt": "a", "context": [10**6]}, 400, "context"),
        ("generate", {"prompt": "a", "suffix": "b"}, 400, "fill-in-the-middle"),
        ("generate", {"prompt": "a " * 600}, 400, "prompt came to"),
        ("pull", {"model": "org/name"}, 403, "--allow-model-management"),
        ("create", {}, 400, "/api/create is not supported"),
    ],
)
def test_a_refusal_names_its_cause(tiny_server, path, body, status, words):
    reply = tiny_server.http.post(
        f"/api/{path}", json={"model": NAME} | ({"messages": HI} if path == "chat" else {}) | body
    )
    assert (reply.status_code, reply.headers["content-type"]) == (status, "application/json")
    assert words in reply.json()["error"]


def test_a_failure_in_a_stream_is_a_line(scripted_server):
    server = scripted_server([5, 6, 7, -1])
    with pytest.raises(ollama.ResponseError, match="not finite"):
        list(client_of(server).generate(NAME, "a", stream=True))


@given(
    st.lists(
        st.tuples(st.integers(0, 999), st.sampled_from([("ms", 1e-3), ("s", 1), ("m", 60), ("h", 3600)])),
        min_size=1,
        max_size=4,
    )
)
def test_a_duration_is_the_sum_of_its_parts(parts):
    text, seconds = (
        "".join(f"{count}{unit}" for count, (unit, _) in parts),
        sum(count * size for count, (_, size) in parts),
    )
    assert parse_duration(text) == parse_duration(seconds) == pytest.approx(seconds)
    assert parse_duration(f"-{text}") == (math.inf if seconds else 0)


@pytest.mark.parametrize("value", ["[" * 200 + "]" * 200, "1e999", '"a\nb"'], ids=["deep", "infinite", "raw newline"])
def test_arguments_that_a_request_could_not_hold_make_no_call(value):
    assert _parse_arguments('{"a": 1}') == {"a": 1}
    assert _parse_arguments(f'{{"a": {value}}}') is None
