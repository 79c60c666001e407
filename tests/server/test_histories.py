"""A block that the model cannot read never fails a later turn."""

import pytest

from tests.support.dialects import NUMBER, OPTIONS, assistant, call, record_requests, text, user
from tests.support.serving import answer, refusal

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
INPUT_IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
IMAGE_NOTE = "[image omitted: this model cannot read it]"
USE = {"type": "tool_use", "id": "a", "name": "add", "input": {}}
CALL = {"type": "function_call", "call_id": "a", "name": "add", "arguments": "{}"}


def create_message(server, **fields):
    return server.http.post("/v1/messages", json={"max_tokens": 99} | fields)


def create_response(server, **fields):
    return server.http.post("/v1/responses", json=fields)


@pytest.fixture
def server(scripted_server, monkeypatch):
    server = scripted_server(call("add", n=1), options=OPTIONS)
    server.requests = record_requests(server, monkeypatch)
    return server


def test_old_blocks_of_messages_reach_the_model_or_leave_a_note(server):
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "owls"}}
    page = {"type": "web_search_result", "title": "Owls hoot", "encrypted_content": "SEALED"}
    found = {"type": "web_search_tool_result", "tool_use_id": "s", "content": [page]}
    pdf = {"type": "document", "source": {"type": "base64", "data": "SEALED"}}
    for middle, expected in [
        ([user([IMAGE]), assistant("Seen.")], [IMAGE_NOTE]),
        ([user([IMAGE])], [IMAGE_NOTE]),  # it was refused, and the client kept it
        ([assistant([USE]), user([{"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}])], [IMAGE_NOTE]),
        ([user([pdf])], ["[A document was here, which you cannot read.]"]),
        ([assistant([search, found, text("They hoot.")])], ['(web_search {"query": "owls"})', "Owls hoot", "They"]),
        ([assistant([{"type": "compaction", "content": "We met."}])], ["We met."]),
        ([assistant([{"type": "novelty", "text": "SEALED"}])], ["[A block of type novelty was here"]),
        ([user([{"type": "novelty", "fact": "Owls fly."}])], ["Owls fly."]),
    ]:
        answer(create_message(server, messages=[user("Hi"), assistant("Yes?"), user("Look."), *middle, user("So?")]))
        prompt = server.requests[-1].text
        assert all(words in prompt for words in expected), prompt
        assert "SEALED" not in prompt


def test_an_image_in_the_newest_result_is_a_note_too(server):
    result = {"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}
    answer(create_message(server, messages=[user("Hi"), assistant([USE]), user([result])]))
    assert server.requests[-1].text.endswith(f"[tool]{IMAGE_NOTE}\n[assistant]")


def test_a_history_of_messages_adds_and_withdraws_tools(server):
    definition = {"name": "add", "input_schema": NUMBER}
    addition = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": definition}}
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "now"}}
    history = [user("Hi"), {"role": "system", "content": [addition, removal]}]
    [made] = answer(create_message(server, messages=history, tools=[definition | {"name": "now"}]))["content"]
    assert (made["name"], server.requests[-1].request.expected.schemas) == ("add", {"add": NUMBER})


def test_old_items_of_responses_reach_the_model_or_leave_a_note(server):
    search = {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"query": "owls"}}
    for middle, expected in [
        ([user([INPUT_IMAGE]), assistant("Seen.")], [IMAGE_NOTE]),
        ([user([INPUT_IMAGE])], [IMAGE_NOTE]),
        ([user([{"type": "input_file", "file_data": "SEALED"}])], ["[A file was here, which you cannot read.]"]),
        ([search, assistant("They hoot.")], ['(web_search {"action": {"query": "owls"}})', "They hoot."]),
        ([CALL, {"type": "function_call_output", "output": "seven"}], ["(add {})\n[tool]seven"]),
        ([{"type": "function_call_output", "name": "add", "output": "seven"}], ["[The output of add:]\nseven"]),
        ([CALL, {"type": "function_call_output", "call_id": "a", "output": {"n": 7}}], ['[tool]{"n": 7}']),
        ([{"type": "compaction", "encrypted_content": "SEALED"}], ["[A block of type compaction was here"]),
    ]:
        answer(create_response(server, input=[user("Hi"), assistant("Yes?"), user("Look."), *middle, user("So?")]))
        prompt = server.requests[-1].text
        assert all(words in prompt for words in expected), prompt
        assert "SEALED" not in prompt
    error = refusal(create_response(server, input=[user("Hi"), user([INPUT_IMAGE])]))
    assert error["param"] == "input[1].content[0].image_url"


def test_a_history_of_responses_adds_tools(server):
    added = {
        "type": "additional_tools",
        "role": "developer",
        "tools": [{"type": "function", "name": "add", "parameters": NUMBER}],
    }
    [made] = answer(create_response(server, input=[added, user("Hi")]))["output"]
    assert (made["name"], server.requests[-1].request.expected.schemas) == ("add", {"add": NUMBER})
