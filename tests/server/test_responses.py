import json
import time

import hypothesis
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.dialects import (
    LAMP,
    NUMBER,
    OPTIONS,
    call,
    fail_at,
    mutations,
    named_events,
    record_requests,
    rescript,
)
from tests.support.scripted import assert_settles
from tests.support.serving import NAME, answer, refusal
from tokenmill.server.responses.fields import ResponseFields
from tokenmill.server.responses.store import ResponseStore

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
ADD = {"type": "function", "name": "add", "parameters": NUMBER}
NOW = {"type": "function", "name": "now"}
FILES = {"type": "namespace", "name": "files", "description": "On disk.", "tools": [ADD | {"name": "read"}]}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "x+"}}
FORMAT = {"format": {"type": "json_schema", "name": "number", "schema": NUMBER}}


def post(server, **fields):
    return server.http.post("/v1/responses", json={"input": "Hi"} | fields)


@pytest.fixture(params=["whole", "streamed"])
def respond(request):
    """Through the SDK, with everything checked against its types."""

    def respond(server, **fields):
        fields = {"model": NAME, "input": "Hi", "temperature": 0} | fields
        if request.param == "whole":
            return Response.model_validate(server.sdk.responses.create(**fields).to_dict())
        with server.sdk.responses.stream(**fields) as stream:
            events = list(stream)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        response = events[-1].response
        assert events[-1].type == f"response.{response.status}"
        for step in ("added", "done"):
            ids = [event.item.id for event in events if event.type == f"response.output_item.{step}"]
            assert ids == [item.id for item in response.output]
        return response

    return respond


def test_the_events_of_reasoning_text_and_calls(scripted_server):
    script = "<think>Let me see.</think>On it." + call("add", n=1) + call("now") + call("patch", input="x\né")
    server = scripted_server(script, options=OPTIONS)
    events = named_events(post(server, stream=True, tools=[ADD, NOW, PATCH]))
    for event in events:
        EVENT.validate_python(event)
    kinds = [event["type"].removeprefix("response.") for event in events]

    def item(stem, *, has_part=False):
        inner = [f"{stem}.delta", f"{stem}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if has_part else inner
        return ["output_item.added", *inner, "output_item.done"]

    assert [kind for kind, before in zip(kinds, ["", *kinds], strict=False) if kind != before] == [
        *("created", "in_progress"),
        *item("reasoning_text", has_part=True),
        *item("output_text", has_part=True),
        *item("function_call_arguments") * 2,
        *item("custom_tool_call_input"),
        "completed",
    ]
    streamed = ["".join(e.get("delta", "") for e in events if e.get("output_index") == index) for index in range(5)]
    assert streamed == ["Let me see.", "On it.", '{"n": 1}', "{}", "x\né"]
    response = events[-1]["response"]
    assert response["output"] == [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert len({item["call_id"] for item in response["output"][2:]}) == 3
    assert 4 <= response["usage"]["output_tokens_details"]["reasoning_tokens"] <= 10
    assert answer(server.http.get(f"/v3/responses/{response['id']}")) == response


def test_a_response_has_the_fields_that_open_responses_requires(scripted_server):
    server = scripted_server("Yes", options=OPTIONS)
    defaults = {"presence_penalty": 0, "frequency_penalty": 0, "top_logprobs": 0, "service_tier": "default"}
    defaults |= dict.fromkeys(("max_tool_calls", "safety_identifier", "prompt_cache_key"))
    given = {"presence_penalty": 0.5, "max_tool_calls": 2, "safety_identifier": "s", "prompt_cache_key": "k"}
    assert defaults.items() <= answer(post(server)).items()
    events = named_events(post(server, stream=True, tools=[NOW, ADD | {"strict": True}], **given))
    for response in (events[0]["response"], events[-1]["response"]):
        assert (defaults | given).items() <= response.items()
        assert [tool["strict"] for tool in response["tools"]] == [False, True]


def test_a_cut_call_is_incomplete(scripted_server, tokenizer, respond):
    script = call("add", n=1) + call("add", n=23456789)
    server = scripted_server(script, options=OPTIONS)
    whole = respond(server, tools=[ADD])
    assert (whole.status, [item.status for item in whole.output]) == ("completed", ["completed"] * 2)
    cut = respond(server, tools=[ADD], max_output_tokens=len(tokenizer.encode(script.partition("567")[0])))
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [(item.status, item.arguments) for item in cut.output] == [
        ("completed", '{"n": 1}'),
        ("incomplete", '{"n": 234'),
    ]
    early = respond(server, tools=[ADD], max_output_tokens=len(tokenizer.encode(script.partition("arguments")[0])))
    assert [(item.status, item.arguments) for item in early.output] == [("incomplete", "")]


def test_an_empty_answer_is_still_an_item(scripted_server, respond):
    [message] = respond(scripted_server("")).output
    assert (message.type, message.status, message.content[0].text) == ("message", "completed", "")


def test_a_coding_agent(scripted_server, respond, monkeypatch, caplog):
    server = scripted_server(call("files__read", n=1), options=OPTIONS)
    requests = record_requests(server, monkeypatch)
    hosted = {"type": f"web_search_{time.monotonic_ns()}"}  # each type is reported once
    history = [
        {"role": "developer", "content": [{"type": "input_text", "text": "Be exact."}]},
        {"type": "message", "role": "user", "content": "Go."},
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "gAAAA"},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
        {"type": "message", "role": "assistant", "content": []},
        {"type": "function_call", "call_id": "a", "namespace": "files", "name": "read", "arguments": '{"n":7}'},
        {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "xx"},
        {"type": "function_call_output", "call_id": "a", "output": "seven"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "done"}]},
    ]
    [item] = respond(
        server,
        instructions="Code.",
        input=history,
        tools=[ADD, hosted, FILES],
        store=False,
        include=["reasoning.encrypted_content"],
        reasoning={"summary": "auto"},
        prompt_cache_key="k",
    ).output
    assert (item.namespace, item.name, item.arguments) == ("files", "read", '{"n": 1}')
    tools, _, turns = requests[0].text.removeprefix("[tools]").partition("\n")
    assert [tool["function"] for tool in json.loads(tools)] == [
        {"name": "add", "parameters": NUMBER},
        {"name": "files__read", "description": "On disk.", "parameters": NUMBER},
    ]
    assert turns.replace("[developer]", "[system]") == (
        "[system]Code.\n[system]Be exact.\n[user]Go.\n"
        '[assistant]Looking.(files__read {"n": 7})(patch {"input": "xx"})\n[tool]seven\n[tool]done\n[assistant]'
    )
    assert hosted["type"] in caplog.text


def test_reasoning_comes_back_in_each_of_its_forms(scripted_server, monkeypatch):
    server = scripted_server("<think>hé</think>Yes", options=OPTIONS)
    requests = record_requests(server, monkeypatch)
    thought, message = answer(post(server, include=["reasoning.encrypted_content"]))["output"]
    for sent in (thought, thought | {"content": None}, {"type": "item_reference", "id": thought["id"]}):
        answer(post(server, input=[sent, {"id": message["id"]}, {"role": "user", "content": "So?"}]))
        assert requests[-1].text == "[assistant]<think>hé</think>Yes\n[user]So?\n[assistant]"


def test_a_schema_beside_reasoning_or_tools(scripted_server, respond):
    opens = {"extra_body": {"chat_template_kwargs": {"opens": True}}}
    server = scripted_server('Free words.</think>{"n": 7}', options=OPTIONS)
    response = respond(server, text=FORMAT, **opens)
    assert (response.output[0].content[0].text, response.output_text) == ("Free words.", '{"n": 7}')
    rescript(server, '{"n": 7}')
    response = respond(server, text=FORMAT, reasoning={"effort": "none"}, **opens)
    assert ([item.type for item in response.output], response.output_text) == (["message"], '{"n": 7}')
    [item] = respond(rescript(server, call("add", n=1)), text=FORMAT, tools=[ADD]).output
    assert (item.name, item.arguments) == ("add", '{"n": 1}')


def test_the_sdk_parses_an_answer_of_a_real_model(smol_server):
    class Lamp(pydantic.BaseModel):
        on: bool

    response = smol_server.sdk.responses.parse(model=NAME, input="Good morning", text_format=Lamp, temperature=0)
    assert isinstance(response.output_parsed, Lamp)


def test_a_tool_loop_with_a_real_model(smol_server, respond):
    tools = [{"type": "function", "name": "lamp", "parameters": LAMP}, NOW]
    first = respond(smol_server, input="Good morning", tools=tools, tool_choice={"type": "function", "name": "lamp"})
    [made] = first.output
    assert (made.name, json.loads(made.arguments).keys()) == ("lamp", {"on"})
    result = {"type": "function_call_output", "call_id": made.call_id, "output": "The lamp is on."}
    second = respond(smol_server, previous_response_id=first.id, input=[result], tools=tools, max_output_tokens=8)
    assert second.output
    assert second.usage.input_tokens > first.usage.total_tokens
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 16
    assert second.usage.total_tokens == second.usage.input_tokens + second.usage.output_tokens


def test_tool_choice(scripted_server, monkeypatch):
    server = scripted_server("Yes", options=OPTIONS)
    requests = record_requests(server, monkeypatch)
    for choice, allowed in [
        ("none", []),
        ("required", ["add", "files__read", "patch"]),
        ({"type": "function", "name": "read"}, ["files__read"]),
        ({"type": "custom", "name": "patch"}, ["patch"]),
        ({"type": "allowed_tools", "mode": "required", "tools": [FILES, ADD, {"type": "mcp"}]}, ["add", "files__read"]),
    ]:
        answer(post(server, tools=[ADD, FILES, PATCH], tool_choice=choice, max_output_tokens=0))
        assert list(requests[-1].request.expected.schemas) == allowed
        assert (requests[-1].request.grammar is not None) == bool(allowed)


def test_a_chain_keeps_turns_and_not_instructions(scripted_server, monkeypatch):
    server = scripted_server("Yes", options=OPTIONS)
    requests, responses = record_requests(server, monkeypatch), server.sdk.responses
    first = responses.create(model=NAME, input="One", instructions="Old.")
    second = responses.create(model=NAME, input="Two", instructions="New.", previous_response_id=first.id)
    assert requests[-1].text == "[system]New.\n[user]One\n[assistant]Yes\n[user]Two\n[assistant]"
    assert responses.retrieve(second.id).to_dict() == second.to_dict()
    responses.delete(first.id)
    for gone in (first.id, answer(post(server, store=False))["id"]):
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(gone)
    error = refusal(post(server, previous_response_id=second.id))
    assert (error["param"], error["code"]) == ("previous_response_id", "previous_response_not_found")
    assert first.id in error["message"]
    assert refusal(post(server, input=[{"id": first.output[0].id}]))["param"] == "input[0].id"


def test_the_store_is_bounded_and_grows_linearly(scripted_server):
    server = scripted_server("Yes", options=OPTIONS, max_request_bytes=4096)
    store = server.service.responses = ResponseStore(max_count=8, max_bytes=50_000)
    bystander, last, sizes = answer(post(server)), None, []
    for _ in range(8):
        last = answer(post(server, previous_response_id=last))["id"]
        sizes.append(store.size)
    assert sizes[6] - sizes[5] == sizes[2] - sizes[1]
    refusal(server.http.get(f"/v1/responses/{bystander['id']}"), 404)
    [item] = answer(post(server, previous_response_id=last))["output"]
    assert "--max-request-bytes" in refusal(post(server, input=[{"id": item["id"]}] * 50))["message"]

    store = server.service.responses = ResponseStore(max_bytes=10_000)
    ids = [answer(post(server))["id"] for _ in range(6)]
    assert 0 < store.size <= 10_000
    assert [server.http.get(f"/v1/responses/{response_id}").status_code for response_id in (ids[0], ids[-1])] == [
        404,
        200,
    ]


def test_a_fault_before_and_within_a_stream(scripted_server):
    server = scripted_server("One two three four five", options=OPTIONS)
    fail_at(server, 1)
    refusal(post(server, stream=True), 500)
    fail_at(server, 3)
    *_, error, failed = events = named_events(post(server, stream=True))
    assert [EVENT.validate_python(event).sequence_number for event in events] == list(range(len(events)))
    assert (error["type"], failed["type"], failed["response"]["status"]) == ("error", "response.failed", "failed")
    assert failed["response"]["output"][0]["status"] == "incomplete"
    fail_at(server, 3)
    with pytest.raises(openai.APIError):
        list(server.sdk.responses.create(model=NAME, input="Hi", stream=True))
    assert answer(post(server))["status"] == "completed"


def test_refusals_name_the_field(scripted_server):
    server = scripted_server("Yes", options=OPTIONS | {"max_model_len": 256})
    hosted, broken = {"type": "web_search"}, {"type": "object", "properties": {"n": {"$ref": "#/absent"}}}
    for fields, name in [
        ({"background": True}, "background"),
        ({"conversation": "c"}, "conversation"),
        ({"prompt": {"id": "p"}}, "prompt"),
        ({"truncation": "auto"}, "truncation"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"include": ["message.output_text.logprobs"]}, "include.0"),
        ({"max_tokens": 5}, "max_tokens"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"reasoning": {"effort": "vast"}}, "reasoning.effort"),
        ({"text": {"format": {"type": "json_schema", "schema": broken}}}, "text.format"),
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": "word " * 300}, "input"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].image_url"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0].type"),
        ({"input": [{"type": "compaction_trigger"}]}, "input[0].type"),
        ({"input": [{"type": "function_call", "name": "add"}]}, "input[0].call_id"),
        ({"tools": [hosted, ADD, ADD]}, "tools[2].name"),
        ({"tools": [FILES | {"tools": [NOW, NOW | {"name": "a b"}]}]}, "tools[0].tools[1].name"),
        ({"tools": [ADD], "tool_choice": NOW}, "tool_choice.name"),
        ({"tools": [hosted], "tool_choice": hosted}, "tool_choice.type"),
        ({"tools": [hosted], "tool_choice": "required"}, "tool_choice"),
    ]:
        assert refusal(post(server, stream=True, **fields))["param"].startswith(name)
    answer(post(server, background=False, truncation="disabled", top_logprobs=0, text={"verbosity": "medium"}))


def test_any_json_gets_an_answer_or_a_refusal(scripted_server):
    server = scripted_server(call("add", n=1), options=OPTIONS)
    request = dict.fromkeys(ResponseFields.model_fields) | {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "reasoning", "summary": [], "encrypted_content": "tokenmill:aGk="},
            {"type": "function_call", "call_id": "a", "name": "read", "namespace": "files", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "1"},
        ],
        "tools": [ADD, FILES, PATCH],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "add"}]},
        "reasoning": {"effort": "low"},
        "text": {"format": {"type": "text"}},
        "max_output_tokens": 4,
    }

    @hypothesis.settings(max_examples=150)
    @hypothesis.given(mutations(request))
    def check(body):
        response = server.http.post("/v1/responses", content=body)
        assert response.status_code in (200, 400, 404), response.text
        assert "server_error" not in response.text

    check()
    assert_settles(server.llm)
