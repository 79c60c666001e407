"""Output that strays from its format: thoughts left open, stray and cut markers, missing tags, and nearly JSON."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.scanning import TOOL_PARSERS, expect, parsed, scan
from tokenmill.text.output.formats import Tags
from tokenmill.text.output.parsers import REASONING_FORMATS, TOOL_FORMATS
from tokenmill.text.output.writing import write_calls

KINDS = {"text": "string", "deep": "boolean", "limit": "integer", "ratio": "number", "options": "object"}
PROPERTIES = {key: {"type": kind} for key, kind in KINDS.items()}
PROPERTIES |= {"tags": {"type": "array", "items": {"type": "string"}}, "ids": {"items": {"type": "integer"}}}
SCHEMAS = {"find": {"type": "object", "properties": PROPERTIES}}
HELLO = ("find", {"text": "hello"})
CALL = '<tool_call>\n{"name": "find", "arguments": {"text": "hello"}}\n</tool_call>'

ANNOUNCED = [name for name in TOOL_PARSERS if TOOL_FORMATS[name].triggers and not TOOL_FORMATS[name].reasoning]
IN_THOUGHT = [
    name for name in ANNOUNCED if write_calls(TOOL_FORMATS[name], [HELLO]).startswith(TOOL_FORMATS[name].triggers)
]
TAGGED = [name for name in TOOL_PARSERS if isinstance(TOOL_FORMATS[name].arguments, Tags)]
THOUGHTS = list({form: name for name, form in REASONING_FORMATS.items() if not form.channels}.values())


@pytest.mark.parametrize("parser", IN_THOUGHT)
def test_calls_that_end_a_thought_are_delivered_and_those_that_it_discusses_are_not(parser):
    expected = expect(parser, "qwen3", SCHEMAS, thought="open")
    call, draft = (write_calls(expected.calls, [("find", {"text": text})]) for text in ("hello", "maybe"))
    for ending in ("", "\n", "\n</think>", "</think>\n"):
        assert parsed(expected, f"I need it.\n{call}{ending}") == ("I need it.", "", [HELLO])
    thought = f"I could write {draft}\nBut no."
    assert parsed(expected, thought) == (thought, "", [])
    assert parsed(expected, f"{thought}\n{call}") == (thought, "", [HELLO])
    assert parsed(expected, f"Say {draft}</think>No.") == (f"Say {draft}", "No.", [])
    assert parsed(expected, f"Say {draft}</think>{call}") == (f"Say {draft}", "", [HELLO])


@pytest.mark.parametrize("call", [CALL.replace("find", "other"), CALL[:-18]])
def test_a_thought_keeps_a_call_that_is_unfinished_or_to_an_unknown_tool(call):
    assert parsed(expect("hermes", "qwen3", SCHEMAS), f"<think>Hm. {call}") == (f"Hm. {call}", "", [])


def test_a_thought_that_the_limit_cuts_keeps_its_call():
    assert scan(expect("hermes", "qwen3", SCHEMAS), f"<think>{CALL}", is_cut=True) == (CALL, "", [])


@pytest.mark.parametrize("parser", THOUGHTS)
@pytest.mark.parametrize("thought", ["before", "closed"])
def test_an_empty_thought_leaves_no_markers(parser, thought):
    form = REASONING_FORMATS[parser]
    for output in (form.open + form.close, f"\n{form.open}\n\n{form.close}\n\n", form.close):
        assert parsed(expect(None, parser, thought=thought), output + "Sunny.") == ("", "Sunny.", [])


@pytest.mark.parametrize(
    ("parser", "reasoning", "output", "text", "num_calls"),
    [
        ("hermes", "qwen3", "<think>Hm.</think>Sunny.</think>", "Sunny.", 0),
        ("hermes", "qwen3", "<think></think><think></think>Sunny.", "Sunny.", 0),
        ("hermes", None, f"{CALL}\n</tool_call>", "", 1),
        ("hermes", None, "Sunny.\n<tool_call>", "Sunny.\n", 0),
        ("hermes", None, "<tool_call>\n</tool_call>Sunny.", "Sunny.", 0),
        ("hermes", "qwen3", "Sunny.\n<think>\n\n</think>\nWarm.", "Sunny.\nWarm.", 0),
        ("hermes", None, f"```\nleft open\n{CALL}", "```\nleft open", 1),
        ("hermes", None, f"I will look: {CALL}", "I will look:", 1),
        ("hermes", None, '<tool_call>{"name": "find", "text": "hello"}</tool_call>', "", 1),
        ("llama3", None, '{"name": "find", "parameters": {"text": "hello"}}{"name": "Ada"}', '{"name": "Ada"}', 1),
        ("llama3", None, '<|python_tag|>print("hi")', 'print("hi")', 0),
        ("devstral", None, "[TOOL_CALLS]I cannot.", "I cannot.", 0),
        ("minimax_m2", None, '<invoke name="find"><parameter name="text">hello</parameter></invoke>', "", 1),
        ("deepseek_v31", None, '<｜tool▁call▁begin｜>find<｜tool▁sep｜>{"text": "hello"}<｜tool▁call▁end｜>', "", 1),
        ("kimi_k2", None, "Sunny.<|tool_call_end|>", "Sunny.", 0),
        ("qwen3coder", None, "Sunny.</function></tool_call>", "Sunny.", 0),
        ("gemma4", "gemma4", "<|channel>\n<channel|>Sunny.", "Sunny.", 0),
        ("gptoss", None, "<|channel|>commentary to=functions.assistant<|message|>Sunny.", "Sunny.", 0),
        ("gptoss", None, "<|channel|>commentary to=functions.find<|message|>Sunny.", "Sunny.", 0),
        ("gemma4", "gemma4", "Sunny.<|channel>thought\n<channel|> Warm.", "Sunny. Warm.", 0),
        ("gptoss", None, "<|channel|>final<|message|>Sunny.<|channel|>final<|message|> Warm.", "Sunny. Warm.", 0),
        ("gptoss", None, "<|channel|>commentary to=assistant<|message|>Sunny.", "Sunny.", 0),
        ("gptoss", None, ' to=assistant<|channel|>final<|message|>{"sky": 1}', '{"sky": 1}', 0),
    ],
)
def test_stray_framing_stays_out_of_the_answer(parser, reasoning, output, text, num_calls):
    assert parsed(expect(parser, reasoning, SCHEMAS), output)[1:] == (text, [HELLO] * num_calls)


@pytest.mark.parametrize(
    ("parser", "output"),
    [
        ("hermes", f"Write `{CALL}` to search."),
        ("hermes", "A call stands between <tool_call> and </tool_call> tags."),
        ("hermes", "Reasoning ends with </think> in this model."),
        ("hermes", '{"tag": "\\"</think>"}'),
        ("hermes", f"Like this:\n```xml\n{CALL}\n```\nThat is all."),
        ("hermes", 'Write <tool_call>{"name": "tool", "arguments": {}}</tool_call> to call one.'),
        ("hermes", "An empty <think></think> turns it off."),
        ("glm45", "Use <tool_call>name</tool_call> to call."),
        ("qwen3coder", "The <function=find> tag names the tool."),
        ("devstral", "[TOOL_CALLS] is a token."),
        ("llama3", '{"name": "find", "description": "Finds."}'),
        ("pythonic", "[find(it)] if you can"),
        ("pythonic", "[find](https://example.com) is a link"),
        ("command_r", "Action: take an umbrella."),
        ("xlam", '[{"name": "Ada"}, {"name": "Grace"}]'),
    ],
)
def test_prose_about_markers_and_calls_stays_text(parser, output):
    assert parsed(expect(parser, "qwen3", SCHEMAS), output) == ("", output, [])


@pytest.mark.parametrize("parser", [name for name in TOOL_PARSERS if not TOOL_FORMATS[name].leading])
def test_the_limit_leaves_no_part_of_a_marker(parser):
    expected = expect(parser, "qwen3", SCHEMAS)
    output = expected.reasoning.open + "Hm." + expected.reasoning.close + write_calls(expected.calls, [HELLO])
    for end in range(len(output)):
        reasoning, text, _ = scan(expected, output[:end], is_cut=True)
        assert "Hm.".startswith(reasoning), output[:end]
        assert not set(text) & set("<[{|>"), output[:end]


def test_nor_does_a_stop_string():
    assert scan(expect("hermes", schemas=SCHEMAS), f"Wait.{CALL}", stops=["_call"]) == ("", "Wait.", [])
    assert scan(expect("hermes", "qwen3", SCHEMAS), "<p>Hi.</p>", stops=["/p"]) == ("", "<p>Hi.<", [])


def test_a_stop_string_does_not_reach_reasoning_that_follows_text():
    output = "<|channel|>commentary<|message|>Wait.<|end|><|channel|>analysis<|message|>Hm, stop.<|end|>"
    assert scan(expect("gptoss"), output, stops=["stop"]) == ("Hm, stop.", "Wait.", [])


@pytest.mark.parametrize("parser", TAGGED)
def test_a_call_short_of_one_closing_tag_keeps_its_arguments(parser):
    expected = expect(parser, schemas=SCHEMAS)
    form, calls = expected.calls, [("find", {"text": "hello", "deep": True, "limit": 3}), HELLO]
    output = write_calls(form, calls)
    for tag in (form.arguments.value_close.strip(), form.tail):
        parts = output.split(tag)
        for index in range(1, len(parts)):
            before, after = tag.join(parts[:index]), tag.join(parts[index:])
            short = before + after.removeprefix("\n")
            assert parsed(expected, short) == ("", "", calls), short


NEARLY = [
    ("tags", "['red', 'blue']", ["red", "blue"]),
    ("tags", '["red", "blue",]', ["red", "blue"]),
    ("tags", "('red',)", ["red"]),
    ("tags", "[1, 2]", ["1", "2"]),
    ("tags", json.dumps('["red"]'), ["red"]),
    ("ids", '["1", 2.0]', [1, 2]),
    ("options", "{'deep': True, 'skip': None}", {"deep": True, "skip": None}),
    ("options", '{deep: "it\\\'s"}', {"deep": "it's"}),
    ("options", '{"line": "a\nb\tc", "path": "C:\\dir"}', {"line": "a\nb\tc", "path": "C:\\dir"}),
    ("options", '{"say": "a "b" c"}', {"say": 'a "b" c'}),
    ("deep", "False", False),
    ("deep", '"true"', True),
    ("limit", '"3"', 3),
    ("limit", "3.0", 3),
    ("ratio", ".5", 0.5),
    ("text", "42", "42"),
]


@pytest.mark.parametrize(
    ("parser", "frame"),
    [
        ("hermes", '<tool_call>{"name": "find", "arguments": {"KEY": VALUE}}</tool_call>'),
        ("hermes", "<tool_call>{'arguments': {'KEY': VALUE}, 'name': 'find'}</tool_call>"),
        ("gptoss", '<|channel|>commentary to=functions.find<|message|>{"KEY": VALUE}'),
        ("qwen3coder", "<function=find>\n<parameter=KEY>\nVALUE\n</parameter>\n</function>"),
        ("pythonic", "[find(KEY=VALUE)]"),
    ],
)
def test_nearly_json_arrives_as_json_of_the_schemas_types(parser, frame):
    for key, spelling, value in NEARLY:
        output = frame.replace("KEY", key).replace("VALUE", spelling)
        _, text, calls = parsed(expect(parser, schemas=SCHEMAS), output)
        assert (text, repr(calls)) == ("", repr([("find", {key: value})])), output


@pytest.mark.parametrize("ending", ["}\n</tool_call>", "</tool_call>", "}}}</tool_call>", ",}}", "}"])
def test_a_finished_call_with_a_bracket_too_few_or_too_many(ending):
    output = '<tool_call>{"name": "find", "arguments": {"text": "hello"' + ending
    assert parsed(expect("hermes", schemas=SCHEMAS), output) == ("", "", [HELLO])


@pytest.mark.parametrize(
    "arguments",
    [
        '{"text": "a // b", // what, exactly\n"limit": 3 // or 4, "at most"\n}',
        '{ // first\n// second\n"limit": 3,\n"text": "a // b" // last\n}',
    ],
)
def test_comments_in_json_are_dropped(arguments):
    output = f'<tool_call>{{"name": "find", "arguments": {arguments}}}</tool_call>'
    assert parsed(expect("hermes", schemas=SCHEMAS), output) == ("", "", [("find", {"text": "a // b", "limit": 3})])


def test_a_document_given_for_a_string_is_escaped_once_whatever_the_schema():
    schema = {"properties": {"text": {"type": "string", "items": {"$ref": "#/properties/text"}}}}
    document = "[" * 12 + '"a"' + "]" * 12
    calls = parsed(expect("devstral", schemas={"f": schema}), f'[TOOL_CALLS]f[ARGS]{{"text": {document}}}')[2]
    assert calls == [("f", {"text": document})]


JSON_VALUES = st.recursive(
    st.text(max_size=6) | st.integers() | st.booleans() | st.none() | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=100)
@given(arguments=st.dictionaries(st.text(max_size=3), JSON_VALUES, max_size=3), indent=st.sampled_from([None, 1]))
def test_json_passes_unchanged_and_pythons_spelling_means_the_same(arguments, indent):
    expected, spelled = expect("devstral"), json.dumps(arguments, indent=indent)
    assert scan(expected, f"[TOOL_CALLS]f[ARGS]{spelled}")[2] == [["f", spelled]]
    assert parsed(expected, f"[TOOL_CALLS]f[ARGS]{arguments!r}")[2] == [("f", arguments)]
