"""A silent stream gets real events, which leave the answer as it is. Clients drop comments, and then time out."""

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.support.dialects import anthropic_client, user
from tests.support.scripted import Gate
from tests.support.serving import NAME, events

HI = [user("Hi")]
TEXT = "One two three"


@pytest.fixture
def server(scripted_server):
    return scripted_server(TEXT, ping_interval=0.01)


def read_past(gate, stream, count):
    """Returns all of a stream's events. The engine is held until `count` of them have come since it stopped."""
    events = []
    for event in stream:
        events.append(event)
        count -= gate.reached.is_set()
        if count <= 0:
            gate.opened.set()
    return events


@pytest.mark.parametrize("step", [1, 3], ids=["prompt", "answer"])
def test_chat_sends_empty_deltas(server, step):
    gate, state = Gate(server.backend, step), ChatCompletionStreamState()
    chunks = read_past(gate, server.sdk.chat.completions.create(model=NAME, messages=HI, stream=True), 8)
    for chunk in chunks:
        state.handle_chunk(chunk)
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant"] + [None] * (len(chunks) - 1)
    assert state.get_final_completion().choices[0].message.content == TEXT


@pytest.mark.parametrize("step", [1, 3], ids=["prompt", "answer"])
def test_responses_send_progress_and_then_empty_deltas(server, step):
    gate = Gate(server.backend, step)
    with server.sdk.responses.stream(model=NAME, input="Hi") as stream:
        events = read_past(gate, stream, 12)
        assert stream.get_final_response().output_text == TEXT
    assert [event.type for event in events[:2]] == ["response.created", "response.in_progress"]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.snapshot for event in events if event.type == "response.output_text.delta"][-1] == TEXT


def test_messages_start_before_the_first_token_and_correct_their_usage_at_the_end(server):
    asked = {"model": NAME, "max_tokens": 9, "messages": [user("tick " * 40)]}
    with anthropic_client(server) as sdk:
        total = sdk.messages.create(**asked).usage.input_tokens
        gate = Gate(server.backend, 1)
        with sdk.messages.stream(**asked) as stream:
            assert next(iter(stream)).type == "message_start"
            gate.opened.set()
            message = stream.get_final_message()
    assert message.content[0].text == TEXT
    assert message.usage.input_tokens < message.usage.input_tokens + message.usage.cache_read_input_tokens == total


def test_messages_then_send_pings(server):
    gate = Gate(server.backend, 1)
    with server.http.stream("POST", "/v1/messages", json={"max_tokens": 9, "messages": HI, "stream": True}) as stream:
        lines = read_past(gate, stream.iter_lines(), 9)
    assert [line for line in lines if line.startswith("event: ")][:3] == ["event: message_start"] + ["event: ping"] * 2


def test_a_stream_opens_long_before_its_first_ping(scripted_server):
    server = scripted_server(TEXT, opening_delay=0, ping_interval=3600)
    gate = Gate(server.backend, 1)
    stream = server.sdk.responses.create(model=NAME, input="Hi", stream=True)
    assert next(stream).type == "response.created"
    gate.opened.set()
    assert list(stream)[-1].type == "response.completed"


@pytest.mark.parametrize("route", ["chat", "complete"])
def test_return_progress_reports_each_step_of_a_prompt(scripted_server, route):
    server = scripted_server("One two", options={"max_num_batched_tokens": 100})
    ask = getattr(server, route)
    chunks = events(ask("word " * 250, stream=True, return_progress=True, n=2, stream_options={"include_usage": True}))
    reports, usage = [chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk], chunks[-1]["usage"]
    assert [report["processed"] for report in reports] == [100, 200]
    assert {(report["total"], report["cache"]) for report in reports} == {(usage["prompt_tokens"], 0)}
    assert usage["completion_tokens"] == 6
    assert "prompt_progress" not in ask("other " * 250, stream=True).text


def test_flush_interval_sends_the_same_chunks_in_fewer_writes(scripted_server):
    server = scripted_server("word " * 100)
    body = {"messages": HI, "stream": True, "stream_options": {"flush_interval": 1}}
    with server.http.stream("POST", "/v1/chat/completions", json=body) as response:
        writes = list(response.iter_raw())
    assert len(writes) < 20
    assert b"".join(writes).count(b"data: ") == server.chat("Hi", stream=True).text.count("data: ")
