import json
import re
import time

import anthropic
import hypothesis
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from tests.support.dialects import (
    LAMP,
    NUMBER,
    OPTIONS,
    anthropic_client,
    assistant,
    call,
    fail_at,
    mutations,
    named_events,
    record_requests,
    rescript,
    text,
    user,
)
from tests.support.scripted import assert_settles
from tests.support.serving import NAME, answer
from tokenmill.server.anthropic.fields import MessageFields

EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
ADD = {"name": "add", "input_schema": NUMBER}
NOW = {"name": "now", "input_schema": {"type": "object", "properties": {}}}
FORMAT = {"format": {"type": "json_schema", "schema": NUMBER}}


REQUEST = {"model": NAME, "max_tokens": 200, "messages": [user("Hi")]}


def post(server, **fields):
    return server.http.post("/v1/messages", json=REQUEST | fields)


def refusal(response, status=400, kind="invalid_request_error"):
    assert response.status_code == status, response.text
    assert (response.json()["type"], response.json()["error"]["type"]) == ("error", kind)
    return response.json()["error"]["message"]


def prompt_tokens(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


@pytest.fixture(params=["whole", "streamed"])
def ask(request):
    def ask(server, extra=None, **fields):
        fields = REQUEST | fields | {"extra_body": {"temperature": 0} | (extra or {})}
        with anthropic_client(server) as sdk:
            if request.param == "whole":
                return Message.model_validate(sdk.messages.create(**fields).to_dict())
            with sdk.messages.stream(**fields) as stream:
                return stream.get_final_message()

    return ask


def test_the_events_of_thinking_text_and_calls(scripted_server):
    server = scripted_server("<think>Let me see.</think>On it." + call("add", n=1) + call("now"), options=OPTIONS)
    events = named_events(server.http.post("/v3/messages", json=REQUEST | {"stream": True, "tools": [ADD, NOW]}))
    for event in events:
        EVENT.validate_python(event)
    kinds = [event.get("delta", {}).get("type", event["type"]).removeprefix("content_block_") for event in events]
    assert [kind for kind, before in zip(kinds, ["", *kinds], strict=False) if kind != before] == [
        "message_start",
        *("start", "thinking_delta", "signature_delta", "stop"),
        *("start", "text_delta", "stop"),
        *("start", "input_json_delta", "stop") * 2,
        *("message_delta", "message_stop"),
    ]
    assert [event["index"] for event in events if event["type"] == "content_block_start"] == [0, 1, 2, 3]


def test_an_answer_can_be_sent_back(scripted_server, ask, monkeypatch):
    server = scripted_server("<think>hé</think>On it." + call("add", n=1) + call("now"), options=OPTIONS)
    requests = record_requests(server, monkeypatch)
    for display, shown in [("summarized", "hé"), ("omitted", "")]:
        message = ask(server, tools=[ADD, NOW], thinking={"type": "adaptive", "display": display})
        thought, said, add, now = message.content
        assert (thought.thinking, said.text, add.input, now.input) == (shown, "On it.", {"n": 1}, {})
        assert thought.signature
        assert message.usage.output_tokens_details.thinking_tokens > 0
        results = [
            text("Next."),
            {"type": "tool_result", "tool_use_id": add.id, "content": [text("2")]},
            {"type": "tool_result", "tool_use_id": now.id, "content": "No clock", "is_error": True},
        ]
        sent = [{"type": "redacted_thinking", "data": "x"}, *message.content]
        ask(server, messages=[user("Hi"), assistant(sent), user(results)])
        assert requests[-1].text == (
            '[user]Hi\n[assistant]<think>hé</think>On it.(add {"n": 1})(now {})\n'
            "[tool]2\n[tool]Error: No clock\n[user]Next.\n[assistant]"
        )


def test_stop_reasons(scripted_server, tokenizer, ask):
    script = call("add", n=1) + call("add", n=23456789)
    server = scripted_server(script, options=OPTIONS)
    assert ask(server, tools=[ADD]).stop_reason == "tool_use"
    assert len(ask(server, tools=[ADD], tool_choice={"type": "auto", "disable_parallel_tool_use": True}).content) == 1
    assert ask(server, tools=[ADD], tool_choice={"type": "none"}).stop_reason == "end_turn"
    cut = ask(server, tools=[ADD], max_tokens=len(tokenizer.encode(script.partition("567")[0])))
    assert (cut.stop_reason, cut.content[0].input) == ("max_tokens", {"n": 1})
    assert ask(server, tools=[ADD], stop_sequences=["567"]).stop_reason == "stop_sequence"

    server = scripted_server("red green blue " * 20, options=OPTIONS | {"max_model_len": 32})
    stopped = ask(server, stop_sequences=["pink", "green blue"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "red ",
        "stop_sequence",
        "green blue",
    )
    assert ask(server).stop_reason == "model_context_window_exceeded"


@pytest.mark.parametrize("arguments", ['{"n": 1e999}', '{"n": oops}'])
def test_broken_arguments_do_not_pass_for_a_call(scripted_server, arguments):
    server = scripted_server(f'<tool_call>{{"name": "add", "arguments": {arguments}}}</tool_call>', options=OPTIONS)
    assert answer(post(server, tools=[ADD]))["content"][0]["input"] == {"arguments": arguments}


def test_a_prefill_and_documents(scripted_server, ask, monkeypatch):
    server = scripted_server(" is blue.", options=OPTIONS)
    requests = record_requests(server, monkeypatch)
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Blue."}}
    message = ask(server, messages=[user([document]), user("The sky?"), assistant("The sky")])
    assert (requests[0].text, message.content[0].text) == (
        "[user]Notes\nBlue.\nThe sky?\n[assistant]The sky",
        " is blue.",
    )


def test_thinking_settings(scripted_server, monkeypatch):
    server = scripted_server("Yes", options=OPTIONS)
    requests = record_requests(server, monkeypatch)
    for fields, thinks, budget in [
        ({"thinking": {"type": "enabled", "budget_tokens": 77}}, True, 77),
        ({"thinking": {"type": "adaptive"}}, True, None),
        ({"thinking": {"type": "enabled"}}, True, None),
        ({"thinking": {"type": "adaptive", "display": "updates"}}, True, None),
        ({"thinking": {"type": "between_tools"}}, False, None),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, True, 1024),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, False, None),
    ]:
        answer(post(server, chat_template_kwargs={"opens": True, "enable_thinking": not thinks}, **fields))
        limit = requests[-1].request.thinking_budget
        assert (requests[-1].text.endswith("<think>"), limit and limit.tokens) == (thinks, budget)


def test_a_schema_beside_thinking_or_tools(scripted_server, ask, monkeypatch):
    opens = {"chat_template_kwargs": {"opens": True}}
    server = scripted_server('Free words.</think>{"n": 7}', options=OPTIONS)
    requests = record_requests(server, monkeypatch)
    thought, said = ask(server, opens, output_config=FORMAT).content
    assert (thought.thinking, said.text) == ("Free words.", '{"n": 7}')
    rescript(server, '{"n": 7}')
    [said] = ask(server, opens, output_config=FORMAT, thinking={"type": "disabled"}).content
    assert said.text == '{"n": 7}'
    [made] = ask(rescript(server, call("add", n=1)), output_config=FORMAT, tools=[ADD]).content
    assert made.input == {"n": 1}
    assert all(prepared.request.grammar for prepared in requests)


def test_built_in_tools_are_skipped_and_strict_ones_guided(scripted_server, monkeypatch, caplog):
    server = scripted_server("Yes", options=OPTIONS)
    requests = record_requests(server, monkeypatch)
    hosted = {"type": f"web_search_{time.monotonic_ns()}", "name": "web_search"}  # each type is reported once
    for is_strict in (False, True):
        answer(post(server, tools=[hosted, ADD | {"strict": is_strict}]))
        assert list(requests[-1].request.expected.schemas) == ["add"]
        assert (requests[-1].request.grammar is not None) == is_strict
    assert hosted["type"] in caplog.text


def test_a_tool_loop_with_a_real_model(smol_server, ask):
    tools, messages = [{"name": "lamp", "input_schema": LAMP}, NOW], [user("Good morning")]
    first = ask(smol_server, messages=messages, tools=tools, tool_choice={"type": "tool", "name": "lamp"})
    [made] = first.content
    assert (first.stop_reason, made.name, made.input.keys()) == ("tool_use", "lamp", {"on"})
    messages += [first.to_param(), user([{"type": "tool_result", "tool_use_id": made.id, "content": "It is on."}])]
    second = ask(smol_server, messages=messages, tools=tools, max_tokens=8)
    assert second.usage.cache_read_input_tokens > prompt_tokens(first.usage) - 16
    choice = {"type": "any", "disable_parallel_tool_use": True}
    assert ask(smol_server, messages=messages, tools=tools, tool_choice=choice).stop_reason == "tool_use"


def test_usage_after_a_cache_hit(smol_server, ask):
    messages = [user("tick " * 170)]
    expected = answer(smol_server.chat(messages, max_tokens=1))["usage"]["prompt_tokens"]
    usage = ask(smol_server, {"ignore_eos": True}, messages=messages, max_tokens=5).usage
    assert (prompt_tokens(usage), usage.output_tokens) == (expected, 5)
    assert usage.cache_read_input_tokens > 0


def test_a_coding_agent_keeps_its_cache(smol_server):
    marked = {"cache_control": {"type": "ephemeral"}}

    def request(number, messages):
        system = [text(f"x-anthropic-billing-header: cch={number};"), text("Mind the gap. " * 75, **marked)]
        edits = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
        return {"model": NAME, "system": system, "messages": messages, "tools": [NOW], "context_management": edits}

    reminder = {"role": "system", "content": "Be brief."}
    with anthropic_client(smol_server) as sdk:
        first = sdk.beta.messages.create(max_tokens=4, **request(11111, [user([text("Hi", **marked)]), reminder]))
        later = request(22222, [user("Hi"), reminder, assistant(first.content), user([text("More", **marked)])])
        second = sdk.beta.messages.create(max_tokens=4, metadata={"user_id": "u"}, **later)
        assert sdk.beta.messages.count_tokens(**later).input_tokens == prompt_tokens(second.usage)
    assert second.usage.cache_read_input_tokens > prompt_tokens(first.usage) - 16 > 300


def test_keys_and_faults(scripted_server):
    server = scripted_server("One two three four", options=OPTIONS, api_keys=["secret"])
    with anthropic_client(server, "wrong") as sdk, pytest.raises(anthropic.AuthenticationError) as caught:
        sdk.messages.create(**REQUEST)
    assert caught.value.body["error"]["type"] == "authentication_error"
    fail_at(server, 1)
    refusal(post(server), 500, "api_error")
    with anthropic_client(server, "secret") as sdk:
        fail_at(server, 3)
        with pytest.raises(anthropic.APIStatusError, match="api_error"):
            list(sdk.messages.create(**REQUEST, stream=True))


def test_refusals_name_the_field(scripted_server):
    server = scripted_server("Yes", options=OPTIONS | {"max_model_len": 256})
    pdf = {"type": "document", "source": {"type": "base64", "data": ""}}
    image = {"type": "image", "source": {"type": "base64", "data": ""}}
    unanswered = assistant([{"type": "tool_use", "id": "a", "name": "add", "input": {}}])
    broken = {"format": {"type": "json_schema", "schema": {"$ref": "#/absent"}}}
    for fields, name in [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": [], "system": "Hi"}, "messages"),
        ({"messages": [user("word " * 300)]}, "prompt is too long: "),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [user([{"type": "image"}])]}, "messages[0].content[0].source is required"),
        ({"messages": [user([image])]}, "messages[0].content[0].source.data cannot be used, since this model reads"),
        ({"messages": [user([pdf])]}, "messages[0].content[0].source.type"),
        ({"messages": [user("Hi"), unanswered]}, "messages"),
        ({"messages": [user("Hi"), assistant("{")], "output_config": FORMAT}, "output_config.format"),
        ({"output_config": broken}, "output_config.format"),
        ({"system": [7]}, "system[0]"),
        ({"stop_sequences": [""]}, "stop_sequences "),
        ({"stop": ["x"]}, "stop "),
        ({"thinking": {"type": "sometimes"}}, "thinking.type"),
        ({"tools": [{"name": "add"}]}, "tools[0].input_schema"),
        ({"tools": [{"type": "bash_20250124"}, ADD, ADD]}, "tools[2].name"),
        ({"tools": [ADD], "tool_choice": {"type": "tool", "name": "door"}}, "tool_choice"),
        ({"mcp_servers": [{"type": "url"}]}, "mcp_servers"),
        ({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "context_management"),
    ]:
        assert refusal(post(server, stream=True, **fields)).startswith(name)
    refusal(post(server, model="other"), 404, "not_found_error")
    counted = server.http.post("/v1/messages/count_tokens", json={"messages": [user("word " * 300)]})
    assert answer(counted)["input_tokens"] > 300


def test_a_prompt_that_is_too_long_has_the_numbers_that_agents_read(scripted_server):
    server = scripted_server("Yes", options=OPTIONS | {"max_model_len": 256})
    messages = [user("word " * 300)]
    count = answer(server.http.post("/v1/messages/count_tokens", json={"messages": messages}))["input_tokens"]
    assert refusal(post(server, messages=messages)).startswith(f"prompt is too long: {count} tokens > 255 maximum")
    far_beyond = refusal(post(server, messages=[user("word " * 600_000)]))
    assert re.match(r"prompt is too long: \d+ tokens > 25[56] maximum", far_beyond)


def test_any_json_gets_an_answer_or_a_refusal(scripted_server):
    server = scripted_server(call("add", n=1), options=OPTIONS)
    document = {"type": "document", "citations": {"enabled": False}, "source": {"type": "content", "content": "x"}}
    made = {"type": "tool_use", "id": "a", "name": "add", "input": {"n": 1}}
    request = dict.fromkeys(MessageFields.model_fields) | {
        "system": [text("Be brief.")],
        "messages": [
            user([document]),
            assistant([{"type": "thinking", "thinking": "", "signature": "tokenmill:aGk="}, made]),
            user([{"type": "tool_result", "tool_use_id": "a", "is_error": True, "content": [text("2")]}]),
        ],
        "tools": [ADD | {"description": "Adds.", "input_examples": [{"n": 1}], "strict": False}],
        "tool_choice": {"type": "auto", "name": "add"},
        "thinking": {"type": "enabled", "budget_tokens": 9},
        "output_config": {"effort": "low"},
        "max_tokens": 4,
    }
    answer(server.http.post("/v1/messages", content=json.dumps(request)))

    @hypothesis.settings(max_examples=100)
    @hypothesis.given(mutations(request))
    def check(body):
        for path in ("/v1/messages", "/v1/messages/count_tokens"):
            response = server.http.post(path, content=body)
            assert response.status_code in (200, 400, 404), response.text
            assert "api_error" not in response.text

    check()
    assert_settles(server.llm)
