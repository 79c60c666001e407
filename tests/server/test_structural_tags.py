"""Each of XGrammar's structural tags accepts what it describes, and nothing else."""

import pytest

from tests.support.checkpoints import VOCAB_SIZE
from tokenmill.errors import InvalidInputError
from tokenmill.server.response_format import read_response_format
from tokenmill.text.grammars.answers import answer_expression
from tokenmill.text.grammars.compiler import GrammarCompiler
from tokenmill.text.grammars.turns import turn_grammar
from tokenmill.text.output.formats import Expectation
from tokenmill.text.tools import ToolUse

END = 2
ANY = {"type": "any_text"}
DIGITS = {"type": "regex", "pattern": "[0-9]+"}
FLAG = {"type": "json_schema", "json_schema": {"type": "boolean"}}


def const(value):
    return {"type": "const_string", "value": value}


def sequence(*elements):
    return {"type": "sequence", "elements": list(elements)}


def tag(begin, content, end):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


TAGS = [tag("<f=a>", FLAG, "</f>"), tag("<f=b>", DIGITS, "</f>")]
TRIGGERED = {"type": "triggered_tags", "triggers": ["<f="], "tags": TAGS}
SEPARATED = {"type": "tags_with_separator", "tags": TAGS, "separator": ","}
A, B = "<f=a>true</f>", "<f=b>12</f>"
OLDER = {"triggers": ["<f="], "structures": [{"begin": "<f=a>", "schema": {"type": "boolean"}, "end": "</f>"}]}


@pytest.fixture(scope="module")
def compiler(tokenizer):
    return GrammarCompiler(tokenizer, VOCAB_SIZE, frozenset({END}))


@pytest.mark.parametrize(
    ("form", "accepted", "refused"),
    [
        (sequence(const("n/"), DIGITS, const("0")), ["n/10", "n/00"], ["n/0", "n/11", "10"]),
        (sequence(const("a"), const(""), ANY), ["a", "a b"], ["b"]),
        (sequence(const("is "), FLAG), ["is true"], ["is 1", "true"]),
        ({"type": "or", "elements": [FLAG, DIGITS]}, ["false", "12"], ["no", ""]),
        (sequence({"type": "grammar", "grammar": 'root ::= "(" root ")" | "x"'}, const("!")), ["((x))!"], ["(x!"]),
        (sequence(tag("<t>", ANY, "</t>"), FLAG), ["<t>a < b</t>true"], ["<t>a</t>b</t>true", "<t>true"]),
        (tag("[", DIGITS, ["]", ")"]), ["[1]", "[1)"], ["[1", "[]"]),
        (TRIGGERED, ["", "a < b", f"So {A} and {B}."], ["<f=c>", "<f=a>1</f>", "<f=a>true"]),
        (TRIGGERED | {"at_least_one": True}, [A, f"{A} and {B}"], ["", "text"]),
        (TRIGGERED | {"stop_after_first": True}, ["text", f"So {A}"], [f"{A}.", A + B]),
        (SEPARATED, ["", A, f"{A},{B},{A}"], [A + B, f"{A},", "text"]),
        (SEPARATED | {"at_least_one": True, "stop_after_first": True}, [B], ["", f"{A},{B}"]),
        ({"type": "structural_tag", "format": TRIGGERED}, [f"So {A}"], ["<f=c>"]),
        ({"type": "structural_tag", **OLDER}, [f"So {A}"], [B]),
    ],
)
def test_a_tag_accepts_what_it_describes(compiler, tokenizer, form, accepted, refused):
    expression = answer_expression(read_response_format("response_format", form))
    source = turn_grammar(Expectation(), ToolUse([], []), expression, guides_all=False)
    matcher = compiler.compile("response_format", source, frozenset()).matcher

    def accepts(text):
        ids = [*tokenizer.encode(text), END]
        return matcher.deep_copy().validate_tokens(ids) == len(ids)

    assert list(filter(accepts, accepted + refused)) == accepted


@pytest.mark.parametrize(
    ("form", "field"),
    [
        ({"type": "or", "elements": []}, "elements"),
        ({"type": "const_string"}, "value"),
        (sequence(ANY, FLAG), "elements[0]"),
        (ANY | {"excludes": ["x"]}, "excludes"),
        (TRIGGERED | {"triggers": ["<g"]}, "tags[0].begin"),
    ],
)
def test_a_tag_that_cannot_be_enforced_is_refused_by_name(form, field):
    with pytest.raises(InvalidInputError) as caught:
        read_response_format("response_format", form)
    assert caught.value.field == f"response_format.{field}"
