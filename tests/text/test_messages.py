from dataclasses import make_dataclass
from types import SimpleNamespace

import pytest

from tokenmill import InvalidInputError
from tokenmill.text.messages import normalize, take_images

FUNCTION = {"name": "f", "arguments": '{"k": 1}'}
PARSED = {"name": "f", "arguments": {"k": 1}}
REASONING = {"reasoning": "Hm", "reasoning_content": "Hm", "thinking": "Hm"}


def assistant(**fields):
    return {"role": "assistant", **fields}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"content": ""}),
        ({"content": [], "tool_calls": []}, {"content": ""}),
        (
            {"content": "a", "annotations": [], **dict.fromkeys(["refusal", "audio", "function_call", "tool_calls"])},
            {"content": "a", "annotations": []},
        ),
        ({"content": None, "refusal": "No"}, {"content": "No", "refusal": "No"}),
        ({"content": [{"type": "refusal", "refusal": "No"}]}, {"content": [{"type": "text", "text": "No"}]}),
        ({"reasoning": "Hm", "reasoning_content": None}, {"content": "", **REASONING}),
        ({"reasoning_content": "Hm", "name": "Al"}, {"content": "", "name": "Al", **REASONING}),
        ({"content": [{"type": "output_text", "text": "a"}]}, {"content": [{"type": "text", "text": "a"}]}),
        ({"content": [{"type": "thinking", "thinking": "Hm"}]}, {"content": "", **REASONING}),
        ({"content": [{"type": "thinking", "thinking": [{"text": "Hm"}]}]}, {"content": "", **REASONING}),
        ({"audio": {"id": "1", "transcript": "Hello"}}, {"content": "Hello"}),
        ({"tool_calls": [{"function": FUNCTION}]}, {"tool_calls": [{"type": "function", "function": PARSED}]}),
        (
            {"tool_calls": [{"id": "1", "type": "custom", "custom": {"name": "f", "input": "ls"}}]},
            {"tool_calls": [{"id": "1", "type": "function", "function": {"name": "f", "arguments": {"input": "ls"}}}]},
        ),
    ],
)
def test_every_spelling_is_reduced_to_one(given, expected):
    assert normalize([assistant(**given)]) == [assistant(**expected)]


def test_legacy_functions_become_linked_tool_calls():
    call, result = normalize([assistant(function_call=FUNCTION), {"role": "function", "name": "f", "content": None}])
    link = result["tool_call_id"]
    assert call == assistant(tool_calls=[{"id": link, "type": "function", "function": PARSED}])
    assert result == {"role": "tool", "name": "f", "content": "", "tool_call_id": link}


def test_a_legacy_copy_of_a_tool_call_counts_once():
    modern = assistant(tool_calls=[{"id": "1", "function": FUNCTION}])
    call, result = normalize([modern | {"function_call": FUNCTION}, {"role": "function", "content": "2"}])
    assert [call] == normalize([modern])
    assert result["tool_call_id"] == "1"


def test_message_objects_are_accepted():
    model = SimpleNamespace(model_dump=lambda: assistant(content="a", audio=None))
    record = make_dataclass("Turn", ["role", "content"])("assistant", "a")
    assert normalize([model, record]) == [assistant(content="a")] * 2


@pytest.mark.parametrize(
    ("fields", "field", "words"),
    [
        ({"role": 1}, ".role", "a string"),
        ({"name": 1}, ".name", "a string"),
        ({"name": b"x"}, "", "bytes"),
        ({"reasoning": {}}, ".reasoning", "a string"),
        ({"tool_call_id": 1}, ".tool_call_id", "a string"),
        ({"content": 0}, ".content", "text"),
        ({"content": ["a"]}, ".content[0]", "a dict"),
        ({"content": [{"type": "text"}]}, ".content[0].text", "a string"),
        *(({"role": "user", "content": [{"type": t}]}, ".content[0].type", t) for t in ("input_audio", "file", "odd")),
        ({"tool_calls": {}}, ".tool_calls", "a list"),
        ({"tool_calls": [None]}, ".tool_calls[0]", "a dict"),
        ({"tool_calls": [{"id": 1}]}, ".tool_calls[0].id", "a string"),
        ({"tool_calls": [{"type": "odd"}]}, ".tool_calls[0].type", "odd"),
        ({"tool_calls": [{"function": FUNCTION}, {"function": {}}]}, ".tool_calls[1].function.name", "a string"),
        ({"tool_calls": [{"type": "custom", "custom": {"name": "f"}}]}, ".tool_calls[0].custom.input", "a string"),
        ({"function_call": "auto"}, ".function_call", "a dict"),
    ],
)
def test_errors_name_the_field(fields, field, words):
    with pytest.raises(InvalidInputError, match=words) as caught:
        normalize([assistant(), assistant(**fields)])
    assert caught.value.field == f"messages[1]{field}"


@pytest.mark.parametrize("kind", ["image_url", "input_audio", "file", "hologram"])
@pytest.mark.parametrize("role", ["user", "tool"])
def test_an_earlier_part_that_cannot_be_read_becomes_a_note(kind, role):
    messages = [{"role": role, "content": [{"type": kind, kind: {"url": "x"}}]}, {"role": "user", "content": "And?"}]
    without_images, sources = take_images(messages, reads_images=False)
    [note] = normalize(without_images)[0]["content"]
    assert (sources, note["text"]) == ({}, f"[{kind.removesuffix('_url')} omitted: this model cannot read it]")
