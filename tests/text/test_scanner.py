import itertools
import json
import re
from dataclasses import astuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.scanning import TOOL_PARSERS, expect, parsed, scan
from tokenmill.text.output.formats import Literals, Tags, words
from tokenmill.text.output.parsers import REASONING_FORMATS, TOOL_FORMATS
from tokenmill.text.output.scanner import Scanner
from tokenmill.text.output.writing import write_calls

ARGS = '{"city":"Oslo"}'
CALL = f'{{"name":"get_weather","arguments":{ARGS}}}'
OSLO = ("get_weather", {"city": "Oslo"})
SCHEMAS = {"get_weather": {"properties": {"city": {"type": "string"}}}}
XML = "<function=get_weather>\n<parameter=city>\nOslo\n</parameter>\n</function>"
DEEPSEEK = "<｜tool▁calls▁begin｜>{}<｜tool▁calls▁end｜>"
ATEM = '<atem:function_calls>\n<atem:invoke name="get_weather">\n<atem:parameter name="city">Oslo</atem:parameter>\n'
HARMONY = "<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>" + ARGS
COHERE = f'"tool_name": "get_weather", "parameters": {ARGS}}}'
INVOKE = '<{0}invoke name="get_weather"><{0}parameter name="city"{1}>Oslo</{0}parameter></{0}invoke>'
DSML = INVOKE.format("｜DSML｜", ' string="true"')
SOLAR = f"<|tool_call:begin|>a1<|tool_call:name|>get_weather<|tool_call:args|>{ARGS}<|tool_call:end|>"
PAIR = "<arg_key>city</arg_key><arg_value>Oslo</arg_value>"
HY = f"<tool_calls><tool_call>get_weather<tool_sep>{PAIR}</tool_call></tool_calls>"

# Parsers' names, an output, and how many times it calls for Oslo's weather.
OUTPUTS = [
    ("hermes3 hermes qwen3 granite4 smollm2", f"<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{CALL}", 2),
    ("hermes smollm2", f"<tool_call>[{CALL}, {CALL}]</tool_call>", 2),
    ("hermes smollm2", "<tool_call>[]</tool_call>", 0),
    ("hermes", f'<tool_call>{{"arguments": {ARGS}, "id": [1], "name": "get_weather"}}</tool_call>\n', 1),
    ("hermes", f'<tool_call>{{"name": "get_weather", "arguments": {json.dumps(ARGS)}}}</tool_call>', 1),
    ("llama3 llama3_json llama4_json", f'<|python_tag|>{{"name":"get_weather","parameters":{ARGS}}}; {CALL};', 2),
    ("llama3", f' {{"type": "function", "name":"get_weather","parameters":{ARGS}}}', 1),
    ("phi4 phi4_mini_json", f"functools[{CALL}, {CALL}]", 2),
    ("mistral", f"[TOOL_CALLS] [{CALL},{CALL}]", 2),
    ("mistral granite", f"[{CALL}]", 1),
    ("devstral", f"[TOOL_CALLS]get_weather[ARGS]{ARGS}[TOOL_CALLS]get_weather{ARGS}", 2),
    ("devstral", f"[TOOL_CALLS]get_weather[CALL_ID]a1b2c3d4e[ARGS]{ARGS}", 1),
    ("qwen3coder qwen3_coder qwen3_xml mimo step3p5", f"<tool_call>\n{XML}\n</tool_call>\n{XML}\n</tool_call>", 2),
    ("gptoss openai", HARMONY, 1),
    (
        "gptoss",
        f" to=functions.get_weather<|channel|>analysis json<|message|>{ARGS}<|call|><|start|>assistant{HARMONY}",
        2,
    ),
    ("lfm2", "<|tool_call_start|>[get_weather(city=\"Oslo\"), get_weather(city='Oslo')]<|tool_call_end|>" * 2, 4),
    (
        "gemma4",
        '<|tool_call>call:get_weather{city:<|"|>Oslo<|"|>}call:get_weather{city: <|"|>Oslo<|"|>}<tool_call|>',
        2,
    ),
    ("minicpm5", '<function name="get_weather"><param name="city">Oslo</param></function>' * 2, 2),
    ("minicpm5", '<function name="get_weather"><param name="city"><![CDATA[Oslo]]></param></function>', 1),
    ("onyx", f" to=get_weather<|message|>{ATEM}</atem:invoke>\n</atem:function_calls><|eom|><|start|>assistant" * 2, 2),
    ("pythonic llama4_pythonic", '[get_weather(city="Oslo"), get_weather( city = "Os\\x6co", )]', 2),
    ("llama4_pythonic", '<|python_start|>[get_weather(city="Oslo")]<|python_end|>', 1),
    (
        "deepseek_v3",
        DEEPSEEK.format(
            f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>get_weather\n```json\n{ARGS}\n```<｜tool▁call▁end｜>" * 2
        ),
        2,
    ),
    (
        "deepseek_v31",
        DEEPSEEK.format(f"<｜tool▁call▁begin｜>get_weather<｜tool▁sep｜>{ARGS}<｜tool▁call▁end｜>" * 2),
        2,
    ),
    ("glm45 glm47", "<tool_call>get_weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n</tool_call>", 1),
    ("glm45 glm47", "<tool_call> get_weather<arg_key> city </arg_key><arg_value>Oslo</arg_value></tool_call>" * 2, 2),
    (
        "kimi_k2",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.get_weather:0<|tool_call_argument_begin|>"
        f"{ARGS}<|tool_call_end|><|tool_calls_section_end|>",
        1,
    ),
    ("granite", f"<|tool_call|>[{CALL}]", 1),
    ("granite", f"<tool_call>[{CALL}, {CALL}]", 2),
    ("granite-20b-fc", f"<function_call> {CALL}\n<function_call> {CALL}", 2),
    ("xlam", f"[{CALL}, {CALL}]", 2),
    ("xlam", f"[TOOL_CALLS][{CALL}]", 1),
    ("hunyuan_a13b minimax", f"<tool_calls>[{CALL}, {CALL}]</tool_calls>", 2),
    ("hunyuan_a13b minimax", f"<tool_calls>\n{CALL}\n{CALL}\n</tool_calls>", 2),
    ("nemotron_json", f"<TOOLCALL>[{CALL}]</TOOLCALL>", 1),
    ("longcat", f"<longcat_tool_call>\n{CALL}\n</longcat_tool_call>" * 2, 2),
    ("internlm", f'<|action_start|><|plugin|>\n{{"name": "get_weather", "parameters": {ARGS}}}<|action_end|>', 1),
    ("gigachat3", f"<|function_call|>{CALL}", 1),
    ("gigachat3.0", f"<|message_sep|>\n\nfunction call<|role_sep|>\n{CALL}", 1),
    ("apertus", f'<|tools_prefix|>[{{"get_weather": {ARGS}}}, {{"get_weather": {ARGS}}}]<|tools_suffix|>', 2),
    ("cohere_command3", f'<|START_ACTION|>[{{"tool_call_id": "0", {COHERE}]<|END_ACTION|>', 1),
    ("command_r", f"Action: ```json\n[{{{COHERE}, {{{COHERE}]\n```", 2),
    ("functionary", f"<function=get_weather>{ARGS}</function>" * 2, 2),
    ("functiongemma", "<start_function_call>call:get_weather{city:<escape>Oslo<escape>}<end_function_call>", 1),
    ("olmo3", '<function_calls>get_weather(city="Oslo")\nget_weather(city="Oslo")</function_calls>', 2),
    ("seed_oss", "<seed:tool_call><function=get_weather><parameter=city>Oslo</parameter></function>", 1),
    ("minimax_m2", f"<minimax:tool_call>{INVOKE.format('', '') * 2}</minimax:tool_call>", 2),
    ("deepseek_v32", f"<｜DSML｜function_calls>{DSML}</｜DSML｜function_calls>", 1),
    ("deepseek_v4", f"\n\n<｜DSML｜tool_calls>\n{DSML}\n{DSML}\n</｜DSML｜tool_calls>", 2),
    (
        "step3",
        f"<｜tool_calls_begin｜><｜tool_call_begin｜>function<｜tool_sep｜>{INVOKE.format('steptml:', '')}"
        "<｜tool_call_end｜><｜tool_calls_end｜>",
        1,
    ),
    ("hy_v3", HY.replace(">", ":opensource>"), 1),
    ("hy_v3_preview", HY, 1),
    ("k2_horizon", re.sub("(</?)", r"\1ifm|", HY.replace("<tool_sep>", "\n")), 1),
    (
        "kimi_k3",
        '<|open|>tools<|sep|><|open|>call tool="get_weather" index="1"<|sep|><|open|>argument key="city" '
        'type="string"<|sep|>Oslo<|close|>argument<|sep|><|close|>call<|sep|><|close|>tools<|sep|>',
        1,
    ),
    ("solar_open", f"<|tool_calls|>{SOLAR * 2}", 2),
    ("inkling", f"get_weather<|content_invoke_tool_json|>{CALL}<|end_message|>", 1),
    ("inkling2", f"<|message_model|>get_weather<|content_invoke_tool_json|>{CALL}<|end_message|>" * 2, 2),
]


@pytest.mark.parametrize(
    ("parser", "output", "count"),
    [(name, *row) for names, *row in OUTPUTS for name in names.split()],
    ids=lambda x: str(x)[:16],
)
def test_calls_as_models_write_them(parser, output, count):
    assert parsed(expect(parser, schemas=SCHEMAS), output) == ("", "", [OSLO] * count)


def test_every_format_has_such_a_case():
    assert {TOOL_FORMATS[name] for names, *_ in OUTPUTS for name in names.split()} == set(TOOL_FORMATS.values())


@pytest.mark.parametrize(
    ("parser", "thought", "output", "reasoning", "text"),
    [
        *(
            (name, "before", "<think>\nHm.\n</think>\n\nCold.", "Hm.", "Cold.")
            for name in ("qwen3", "lfm2", "minicpm5")
        ),
        ("qwen3", "open", "Hm.</think>Cold.", "Hm.", "Cold."),
        ("qwen3", "open", "Hm. <", "Hm. <", ""),
        ("qwen3", "before", " Use <think> tags.\n", "", " Use <think> tags.\n"),
        ("qwen3", "before", "<thi", "", "<thi"),
        ("qwen3", "closed", "<think>Hm.</think>Cold.", "Hm.", "Cold."),
        ("deepseek_r1", "before", "Hm.</think>Cold.", "Hm.", "Cold."),
        ("deepseek_r1", "before", "Hm.", "Hm.", ""),
        ("seed_oss", "before", "<seed:think>Hm.</seed:think>Cold.", "Hm.", "Cold."),
        ("hunyuan_a13b", "before", "<think>\nHm.\n</think>\n<answer>\nCold.\n</answer>", "Hm.", "Cold."),
        ("ernie45", "open", "Hm.\n</think>\n<response>\nCold.\n</response>\n", "Hm.", "Cold."),
        ("granite", "before", "Here is my thought process:\nHm.\nHere is my response:\nCold.", "Hm.", "Cold."),
        ("apriel", "open", "Hm.\n[BEGIN FINAL RESPONSE]\nCold.\n[END FINAL RESPONSE]", "Hm.", "Cold."),
        ("apertus", "before", "<|inner_prefix|>Hm.<|inner_suffix|>Cold.", "Hm.", "Cold."),
        ("cohere_command3", "closed", "<|START_RESPONSE|>Cold.<|END_RESPONSE|>", "", "Cold."),
        ("think_auto", "before", "Hm.</think>Cold.", "Hm.", "Cold."),
        ("think_auto", "before", " Cold.", "", " Cold."),
        ("mistral", "before", "[THINK]Hm.[/THINK]Cold.", "Hm.", "Cold."),
        ("gemma4", "before", "<|channel>thought\nHm.<channel|>Cold.", "Hm.", "Cold."),
        (
            "openai_gptoss",
            "before",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Cold.",
            "Hm.",
            "Cold.",
        ),
        ("gptoss", "before", "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|chan", "", "Wait."),
        ("gptoss", "before", "No channels.", "", "No channels."),
        (
            "onyx",
            "before",
            " to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>Cold.<|eot|>",
            "Hm.",
            "Cold.",
        ),
    ],
)
def test_reasoning(parser, thought, output, reasoning, text):
    assert parsed(expect(None, parser, thought=thought), output) == (reasoning, text, [])


@pytest.mark.parametrize(
    ("parser", "output"),
    [
        ("hermes", "x <"),
        ("hermes", "Write <tool_call> and then JSON.\n"),
        ("hermes", '<tool_call>{"nam'),
        ("hermes", '<tool_call>{"name": 5}'),
        ("glm45", "The <tool_call> tag opens a call."),
        ("llama3", '{"name": "Ada", "parameters": {}}'),
        ("llama3", f"Like this: {CALL}"),
        ("pythonic", "[1, 2] is a list"),
        ("pythonic", "[]"),
        ("pythonic", "[other(x=1)]"),
        ("mistral", "[get_weather] is a tool"),
        ("phi4", "import functools[0]"),
    ],
)
def test_what_is_not_a_call_stays_text(parser, output):
    assert parsed(expect(parser, schemas=SCHEMAS), output) == ("", output, [])


def test_the_result_is_the_same_at_every_pair_of_cuts():
    output = '<think>hm</think>ok<tool_call>{"name":"f","arguments":{"a":{"b":7}}}</tool_call> Done.'
    for cuts in itertools.combinations_with_replacement(range(len(output)), 2):
        assert scan(expect("hermes", "qwen3"), output, cuts) == ("hm", "ok Done.", [["f", '{"a":{"b":7}}']])


def test_bare_values_are_typed_by_the_schema():
    kinds = {"code": "string", "id": "string", "word": "string", "n": "integer", "none": "integer", "on": "boolean"}
    properties = {key: {"type": kind} for key, kind in kinds.items()} | {"either": {"$ref": "#/$defs/either"}}
    schema = {"properties": properties, "$defs": {"either": {"anyOf": [{"type": "string"}, {"type": "null"}]}}}
    texts = {
        "code": "\tx = 1\n",
        "id": "007",
        "word": "null",
        "n": "7",
        "none": "",
        "on": "True",
        "either": "12",
        "new": "[1]",
    }
    output = "<function=f>\n" + "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    expected = {"code": "\tx = 1\n", "id": "007", "word": "null", "n": 7, "on": True, "either": "12", "new": [1]}
    assert parsed(expect("qwen3coder", schemas={"f": schema}), output + "</function>")[2] == [("f", expected)]


def test_an_unsound_schema_still_types_what_it_can():
    properties = {
        "a": {"type": "string", "maxLength": "9"},
        "b": {"$ref": "#/absent"},
        "c": 5,
        "d": {"$ref": "#/properties/d"},
    }
    expected = expect("qwen3coder", schemas={"f": {"type": "dict", "properties": properties, "required": "a"}})
    output = write_calls(expected.calls, [("f", dict.fromkeys(properties, "7"))])
    assert parsed(expected, output)[2] == [("f", {"a": "7", "b": 7, "c": 7, "d": 7})]


@pytest.mark.parametrize("parser", TOOL_PARSERS)
def test_a_call_that_is_cut_short_never_looks_whole(parser):
    output = write_calls(TOOL_FORMATS[parser], [OSLO])
    [[name, arguments]] = scan(expect(parser, schemas=SCHEMAS), output[: output.index("slo")])[2]
    assert (name, arguments) == ("get_weather", '{"city": "O')


@pytest.mark.parametrize("parser", TOOL_PARSERS)
def test_nor_does_one_that_the_limit_cuts_before_or_between_its_arguments(parser):
    def arguments_of(*texts):
        scanner = Scanner(expect(parser, schemas=SCHEMAS))
        pieces = [piece for text in texts[:-1] for piece in scanner.feed(text)]
        pieces += scanner.feed(texts[-1], is_last=True, is_cut=True)
        return "".join(piece.text for piece in pieces if piece.kind == "arguments")

    for whole in ({"city": "Oslo", "unit": "C"}, {}):
        output = write_calls(TOOL_FORMATS[parser], [("get_weather", whole)])
        assert json.loads(arguments_of(output)) == whole
        for end in range(len(output)):
            arguments = arguments_of(output[:end])
            assert arguments == arguments_of(*output[:end], "")
            assert not arguments.endswith("}") or json.loads(arguments) == whole, output[:end]


def markers_of(form):
    parts = [*astuple(form), *(astuple(form.arguments) if getattr(form, "arguments", None) else ())]
    return sorted({word for part in parts if isinstance(part, str) for word in words(part)})


def is_ambiguous(form, text):
    """A bare string that holds both its own end and what would follow that can be read in two ways."""
    match form.arguments:
        case Tags(key_open=key_open, value_close=close):
            followers = (key_open, words(form.head)[0], words(form.tail)[0], *words(form.closing)[:1])
            return any(part.lstrip().startswith(followers) for part in text.split(close.strip())[1:])
        case Literals(raw_quote=str(quote)):
            return any(part.lstrip().startswith(tuple(",:]}")) for part in text.split(quote)[1:])
    return False


@pytest.mark.parametrize("parser", TOOL_PARSERS)
@settings(max_examples=12)
@given(data=st.data())
def test_any_arguments_survive_any_cuts(parser, data):
    form = TOOL_FORMATS[parser]
    fragments = st.sampled_from([*markers_of(form), *"\"'\\\n {}[],;<é🦦"]) | st.text(max_size=4)
    texts = st.lists(fragments, max_size=5).map("".join).filter(lambda text: not is_ambiguous(form, text))
    keys = st.from_regex(r"[a-z_]{1,5}", fullmatch=True)
    scalars = texts | st.integers() | st.booleans() | st.none() | st.floats(allow_nan=False, allow_infinity=False)
    values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=4)
    arguments = data.draw(
        st.lists(st.dictionaries(keys, values, max_size=3), min_size=1, max_size=1 if form.between is None else 3)
    )
    calls = [(f"tool.{index}", values) for index, values in enumerate(arguments)]
    schemas = {
        name: {
            "properties": {
                key: {"type": "string" if isinstance(value, str) else "object"} for key, value in values.items()
            }
        }
        for name, values in calls
    }
    output, expected = write_calls(form, calls), expect(parser, schemas=schemas)
    assert parsed(expected, output) == ("", "", calls)
    assert scan(expected, output, data.draw(st.lists(st.integers(0, len(output))))) == scan(expected, output)


@pytest.mark.parametrize("parser", TOOL_PARSERS)
@settings(max_examples=30)
@given(data=st.data(), reasoning=st.sampled_from([None, *REASONING_FORMATS]))
def test_any_output_gives_one_result_whatever_the_cuts(parser, data, reasoning):
    expected = expect(parser, reasoning, SCHEMAS, thought=data.draw(st.sampled_from(["before", "open", "closed"])))
    sample = write_calls(expected.calls, [("get_weather", {"city": "Oslo", "n": [1]})])
    parts = [
        *markers_of(expected.calls),
        *(markers_of(expected.reasoning) if expected.reasoning else ()),
        *' \n"\\{[,x`',
    ]
    spans = st.tuples(*[st.integers(0, len(sample))] * 2).map(lambda ends: sample[min(ends) : max(ends)])
    output = "".join(data.draw(st.lists(st.sampled_from(parts) | spans | st.just(sample), max_size=8)))
    ending = {"is_cut": data.draw(st.booleans()), "stops": data.draw(st.sampled_from([(), ("x",), ("lo",)]))}
    assert scan(expected, output, range(len(output)), **ending) == scan(expected, output, **ending)


@pytest.mark.parametrize("parser", ["hermes", "llama3", "devstral", "gptoss", "qwen3coder", "pythonic", "gemma4"])
def test_a_megabyte_streams_through_without_being_held_or_read_again(parser):
    text = ("Plain words for most of a line, as in source code. " * 20 + '"<\\}\n') * 1000
    output = write_calls(TOOL_FORMATS[parser], [("get_weather", {"city": text})])
    scanner, arguments = Scanner(expect(parser, schemas=SCHEMAS)), []
    for start in range(0, len(output), 500):
        arguments += [piece.text for piece in scanner.feed(output[start : start + 500]) if piece.kind == "arguments"]
        assert len(scanner._reader._text) < 550
        assert not start or not scanner._reader._recording or start > len(output) - 1000
    arguments += [piece.text for piece in scanner.feed("", is_last=True)]
    assert json.loads("".join(arguments)) == {"city": text}
    assert max(map(len, arguments)) < 1000
