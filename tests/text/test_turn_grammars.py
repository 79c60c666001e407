"""What a turn's grammar lets through is what the scanner reads as sound calls."""

import json
import random

import jsonschema
import numpy as np
import pytest

from tests.support.checkpoints import VOCAB_SIZE
from tests.support.scanning import TOOL_PARSERS, expect, parsed
from tokenmill.errors import InvalidInputError
from tokenmill.text.grammars.compiler import GrammarCompiler
from tokenmill.text.grammars.guide import Guide
from tokenmill.text.grammars.lark import Source
from tokenmill.text.grammars.schemas import json_expression
from tokenmill.text.grammars.turns import turn_grammar
from tokenmill.text.output.writing import write_calls
from tokenmill.text.tools import check_tool_use

END = 2
PLACE = {"type": "object", "properties": {"x": {"type": "integer", "maximum": 9, "minimum": 0}}, "required": ["x"]}
PROPERTIES = {
    "mood": {"enum": ["calm", "wild"]},
    "on": {"type": "boolean"},
    "note": {"type": "string", "maxLength": 12},
    "code": {"type": "string", "pattern": "^[0-9]{3}$"},
    "places": {"type": "array", "items": {"$ref": "#/$defs/place"}},
}
SCHEMAS = {
    "lamp": {
        "type": "object",
        "properties": PROPERTIES,
        "required": ["on", "note"],
        "$defs": {"place": PLACE | {"additionalProperties": False}},
    },
    "lamp_bell": {"type": "object", "properties": {}},
}
SOUND = [("lamp", {"on": True, "note": 'é"<', "code": "007", "places": [{"x": 1}]}), ("lamp_bell", {})]
UNSOUND = [("lamp", {"on": 3})]


@pytest.fixture(scope="module")
def make(tokenizer):
    compiler = GrammarCompiler(tokenizer, VOCAB_SIZE, frozenset({END}))

    def make(expected, choice, *, strict=False, parallel=True, answer=None, guides_all=False, schemas=SCHEMAS):
        tools = [
            {"function": {"name": name, "parameters": schema, "strict": strict and name == "lamp"}}
            for name, schema in schemas.items()
        ]
        source = turn_grammar(expected, check_tool_use(tools, choice, parallel), answer, guides_all=guides_all)
        return source and compiler.compile("tools", source, frozenset())

    return make


@pytest.fixture
def accepts(tokenizer):
    def accepts(grammar, text):
        ids = [*tokenizer.encode(text), END]
        return grammar.matcher.deep_copy().validate_tokens(ids) == len(ids)

    return accepts


def walk(tokenizer, grammar, rng):
    """Takes random single bytes where it may, and so reaches odd corners and still ends."""
    guide, ids = Guide(tokenizer, grammar, None), []
    while not guide.is_complete:
        allowed = np.flatnonzero(np.unpackbits(np.frombuffer(guide.mask, np.uint8), bitorder="little"))
        short = allowed[allowed < 200].tolist()
        if (token := rng.choice(short or allowed.tolist())) == END:
            break
        ids += [token, *guide.advance(token)]
    return b"".join(map(tokenizer.token_bytes, ids)).decode()


def header_of(expected):
    return expected.reasoning.channels.answer if expected.reasoning and expected.reasoning.channels else ""


@pytest.mark.parametrize("parser", TOOL_PARSERS)
def test_a_required_call_is_always_sound(make, accepts, tokenizer, parser):
    expected = expect(parser, schemas=SCHEMAS, thought="closed")
    grammar, most = make(expected, "required"), 1 if expected.calls.between is None else 2
    assert accepts(grammar, write_calls(expected.calls, SOUND[:most]))
    assert not accepts(grammar, write_calls(expected.calls, UNSOUND))
    assert not accepts(grammar, header_of(expected) + "No.")
    for seed in range(6):
        _, text, calls = parsed(expected, output := walk(tokenizer, grammar, random.Random(seed)))
        assert (text, bool(calls)) == ("", True), output
        for name, arguments in calls:
            jsonschema.validate(arguments, SCHEMAS[name])

    named = make(expected, {"type": "function", "function": {"name": "lamp_bell"}})
    assert parsed(expected, walk(tokenizer, named, random.Random(0)))[2] == [("lamp_bell", {})]
    assert not accepts(make(expected, "required", parallel=False), write_calls(expected.calls, SOUND))


@pytest.mark.parametrize("parser", TOOL_PARSERS)
def test_under_auto_text_is_free_and_a_call_once_begun_is_sound(make, accepts, parser):
    expected = expect(parser, "qwen3", SCHEMAS)
    form, reasoning = expected.calls, expected.reasoning
    assert make(expected, "auto") is None
    thought = (
        reasoning.open + "I could write " + write_calls(form, UNSOUND).replace(reasoning.close, "") + reasoning.close
    )
    preamble = (
        "Let me see.\n"
        if form.triggers and not reasoning.channels and form.triggers[0] in form.opening + form.head
        else ""
    )
    stray = write_calls(form, [("lamp_bell", {"loud": "very"})])
    for grammar, is_strict in (
        (make(expected, "auto", guides_all=True), False),
        (make(expected, "auto", strict=True), True),
    ):
        for before in ("", thought):
            for text in ("Plain text, é 🦦 <b>\n", "[1] or {", "<thinking"):
                assert accepts(grammar, before + header_of(expected) + text)
            for lead in {"", preamble}:
                assert accepts(grammar, before + lead + write_calls(form, SOUND[:1]))
                assert not accepts(grammar, before + lead + write_calls(form, UNSOUND))
        assert accepts(grammar, stray) == is_strict


@pytest.mark.parametrize("parser", ["hermes", "qwen3coder", "lfm2", "gemma4"])
def test_a_tool_that_is_shown_but_not_allowed_cannot_be_called(make, accepts, parser):
    expected = expect(parser, schemas=SCHEMAS)
    grammar = make(expected, {"allowed_tools": {"mode": "auto", "tools": [{"function": {"name": "lamp_bell"}}]}})
    assert accepts(grammar, "No need.")
    assert accepts(grammar, write_calls(expected.calls, [("lamp_bell", {"-v": "any", "höhe": "keys"})]))
    assert not accepts(grammar, write_calls(expected.calls, SOUND[:1]))


@pytest.mark.parametrize("parser", TOOL_PARSERS)
def test_a_schema_beside_reasoning_and_tools(make, accepts, parser):
    expected = expect(parser, "qwen3", SCHEMAS, thought="open")
    grammar, thought = (
        make(expected, "auto", answer=Source(json_expression("schema", PLACE))),
        "Any {text}" + expected.reasoning.close,
    )
    assert accepts(grammar, thought + header_of(expected) + json.dumps({"x": 1}))
    marker = "<|python_tag|>" if parser == "llama3" else ""
    assert accepts(grammar, thought + marker + write_calls(expected.calls, SOUND[:1]))
    assert not accepts(grammar, thought + header_of(expected) + "Plain text")
    assert not accepts(grammar, json.dumps({"x": 1}))


@pytest.mark.parametrize("parser", ["cohere_command4", "kimi_k3", "hunyuan_a13b", "apriel"])
def test_a_guided_answer_may_have_the_markers_that_its_model_puts_around_one(make, accepts, parser):
    expected = expect(parser, parser, SCHEMAS, thought="open")
    form, call = expected.reasoning, write_calls(expected.calls, SOUND[:1])
    grammar = make(expected, "auto", answer=Source(json_expression("schema", PLACE)))
    for answer in ('{"x": 1}', form.answer_open + '{"x": 1}' + form.answer_close):
        assert accepts(grammar, output := "Hm." + form.close + answer)
        assert parsed(expected, output) == ("Hm.", '{"x": 1}', [])
    assert accepts(make(expected, "required"), output := "Hm." + form.close + form.answer_open + call)
    assert parsed(expected, output) == ("Hm.", "", SOUND[:1])


def test_a_schema_for_the_answer_asks_nothing_of_a_tool_that_is_not_strict(make, accepts):
    schemas = {"lamp": {"properties": {"tags": {"type": "array", "uniqueItems": True}}}}
    expected, answer = expect("hermes", schemas=schemas), Source(json_expression("schema", PLACE))
    grammar = make(expected, "auto", answer=answer, schemas=schemas)
    assert accepts(grammar, write_calls(expected.calls, [("lamp", {"tags": ["a", "b"]})]))
    with pytest.raises(InvalidInputError, match="uniqueItems"):
        make(expected, "auto", answer=answer, schemas=schemas, strict=True)


def record(**members):
    return {"type": "object", "properties": members, "required": list(members)}


DIGITS, BIT = {"type": "string", "pattern": "^[0-9]{2}$"}, {"enum": [0, 1]}
# A schema, arguments that fit it, and arguments that do not.
COMPOSED = [
    (
        record(p={"anyOf": [BIT, {"type": "null"}]}, q={"$ref": "#/properties/p/anyOf/0"}),
        {"p": None, "q": 1},
        {"p": 1, "q": None},
    ),
    (
        record(
            p={"anyOf": [DIGITS, {"type": "null"}]}, q={"$ref": "#/properties/p/anyOf/0"}, r={"$ref": "#/properties/q"}
        ),
        {"p": None, "q": "12", "r": "34"},
        {"p": "1", "q": "12", "r": "34"},
    ),
    (
        {"properties": {"n": BIT, "next": {"$ref": "#"}}, "required": ["n"]},
        {"n": 0, "next": {"n": 1}},
        {"n": 0, "next": {"n": 2}},
    ),
    (
        record(a={"$ref": "#/$defs/a~1b%20c"}, b={"$ref": "#word", "maxLength": 1})
        | {"$defs": {"a/b c": DIGITS, "w": {"$anchor": "word", "enum": ["7", "77"]}}},
        {"a": "10", "b": "7"},
        {"a": "10", "b": "77"},
    ),
    (
        {"$ref": "#/$defs/all", "$defs": {"all": {"allOf": [record(a=DIGITS), record(b=BIT)]}}},
        {"a": "10", "b": 1},
        {"a": "10"},
    ),
    (
        {"properties": {"a": BIT, "b": DIGITS, "c": False}, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {"b": "10"},
        {"a": 1, "b": "10"},
    ),
    (record(a={"anyOf": [{"const": "x"}, BIT]}), {"a": 1}, {"a": 2}),
]


@pytest.mark.parametrize("parser", ["qwen3coder", "glm47", "deepseek_v4", "kimi_k3", "pythonic", "gemma4"])
def test_references_and_unions_hold_in_every_syntax(make, accepts, tokenizer, parser):
    for schema, sound, unsound in COMPOSED:
        expected = expect(parser, schemas={"f": schema})
        grammar = make(expected, "required", parallel=False, schemas={"f": schema})
        assert accepts(grammar, output := write_calls(expected.calls, [("f", sound)])), output
        assert parsed(expected, output)[2] == [("f", sound)]
        assert not accepts(grammar, write_calls(expected.calls, [("f", unsound)]))
        for seed in range(3):
            [(_, arguments)] = parsed(expected, walk(tokenizer, grammar, random.Random(seed)))[2]
            jsonschema.validate(arguments, schema)


@pytest.mark.parametrize("parser", ["qwen3coder", "glm47", "minicpm5", "onyx", "gemma4"])
def test_a_bare_string_with_a_long_limit_can_be_closed(make, tokenizer, parser):
    schemas = {
        "f": record(a={"type": "string", "minLength": 1, "maxLength": 2000}, b={"type": "string", "format": "email"})
    }
    expected = expect(parser, schemas=schemas, thought="closed")
    matcher = make(expected, "required", schemas=schemas).matcher.deep_copy()
    for token in tokenizer.encode(write_calls(expected.calls, [("f", {"a": "<</b> </par <|\n", "b": "a@b.example"})])):
        matcher.compute_bitmask()
        assert matcher.consume_token(token), matcher.get_error()
    assert matcher.is_accepting()


def test_an_object_without_listed_keys_is_written_in_the_formats_own_way(make, accepts, tokenizer):
    schemas = {"f": record(map={"type": "object", "additionalProperties": BIT})}
    expected = expect("gemma4", schemas=schemas)
    grammar = make(expected, "required", parallel=False, schemas=schemas)
    assert accepts(grammar, output := '<|tool_call>call:f{map:{Oslo:0,"New York":1}}<tool_call|>')
    assert parsed(expected, output)[2] == [("f", {"map": {"Oslo": 0, "New York": 1}})]
    assert not accepts(grammar, output.replace("1", "2"))
    for seed in range(3):
        [(_, arguments)] = parsed(expected, walk(tokenizer, grammar, random.Random(seed)))[2]
        jsonschema.validate(arguments, schemas["f"])


def test_what_only_json_can_be_held_to_is_refused_elsewhere(make):
    schemas = {"f": {"properties": {"a": BIT}, "minProperties": 1}}
    make(expect("hermes"), "required", schemas=schemas)
    with pytest.raises(InvalidInputError, match=r"tools\[0\].function.parameters has minProperties"):
        make(expect("qwen3coder"), "required", schemas=schemas)


@pytest.mark.parametrize("parser", ["hermes3", "qwen3coder", "gemma4"])
def test_a_tool_with_very_many_arguments_or_values_is_followed_to_its_end(make, tokenizer, parser):
    names = [f"name{place}" for place in range(20_000)]
    properties = {"kind": {"type": "string", "enum": names}, **{name: {"type": "integer"} for name in names[:999]}}
    schemas = {"wide": {"type": "object", "properties": properties}}
    expected = expect(parser, schemas=schemas, thought="closed")
    matcher = make(expected, "required", schemas=schemas).matcher.deep_copy()
    for token in tokenizer.encode(write_calls(expected.calls, [("wide", {"kind": names[-1], names[998]: 1})])):
        matcher.compute_bitmask()
        assert matcher.consume_token(token), matcher.get_error()
    assert matcher.is_accepting()
