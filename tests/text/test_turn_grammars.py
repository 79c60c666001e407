"""What a turn's grammar lets through is what the scanner reads as sound calls."""

import json
import random

import jsonschema
import numpy as np
import pytest

from tests.support.checkpoints import VOCAB_SIZE
from tests.support.scanning import TOOL_PARSERS, expect, parsed
from tokenmill.text.grammars.answers import json_expression
from tokenmill.text.grammars.compiler import GrammarCompiler
from tokenmill.text.grammars.lark import Source
from tokenmill.text.grammars.turns import turn_grammar
from tokenmill.text.guide import Guide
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

    def make(expected, choice, *, strict=False, parallel=True, answer=None, guides_all=False):
        tools = [
            {"function": {"name": name, "parameters": own, "strict": strict and name == "lamp"}}
            for name, own in SCHEMAS.items()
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
