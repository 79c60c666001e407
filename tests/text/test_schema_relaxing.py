"""A tool that is not strict loses only the keywords that cannot be enforced."""

import json
import time
from copy import deepcopy

import hypothesis
import jsonschema
import pydantic
import pytest
from hypothesis import strategies as st

from tests.support.checkpoints import VOCAB_SIZE
from tests.support.languages import Language
from tests.support.scanning import expect
from tests.text.test_answer_grammars import ANY_JSON, INTEGER, KEYWORDS, PAIR, TEXT, array, nested, record
from tokenmill.errors import InvalidInputError
from tokenmill.text.grammars.compiler import GrammarCompiler
from tokenmill.text.grammars.schema_relaxing import enforceable_schema
from tokenmill.text.grammars.schemas import checked_schema
from tokenmill.text.grammars.turns import turn_grammar
from tokenmill.text.tools import check_tool_use

LOOKAHEAD = {"pattern": "^(?!x)"}
CLOSED = {"additionalProperties": False}


@pytest.fixture(scope="module")
def compiler(tokenizer):
    return GrammarCompiler(tokenizer, VOCAB_SIZE, frozenset([2]))


# A schema, the keyword that the log names, values that must still be allowed, and values that must still not be.
CASES = [
    (TEXT | LOOKAHEAD | {"maxLength": 2}, "pattern", ["ab"], ["abc", 1]),
    (TEXT | {"pattern": r"\p{Nonsense}", "format": "date"}, "pattern", ["2024-02-29"], ["a"]),
    (array(TEXT, uniqueItems=True, minItems=1), "uniqueItems", [["a", "b"]], [[], [1]]),
    (INTEGER | {"not": {"const": 3}}, "not", [2], ["a"]),
    (array(INTEGER, contains={"const": 3}, maxContains=1), "contains", [[3, 1]], [["a"]]),
    ({"type": "array", "contains": TEXT, "unevaluatedItems": False}, "contains", [["a"]], [1]),
    ({"$ref": "#/$defs/absent", **PAIR}, "$ref", [{"a": 1, "c": 1}], [{"a": ""}]),
    ({"$ref": "other.json", "type": "string"}, "$ref", ["a"], [1]),
    ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf", [0.5], ["a"]),
    ({"oneOf": [TEXT | LOOKAHEAD, TEXT | {"pattern": "^x"}]}, "oneOf", ["a", "x"], [1]),
    (PAIR | {"if": record(a=INTEGER), "then": record(c=TEXT)}, "if", [{"a": 1, "c": ""}], [{"a": ""}, {"d": 1}]),
    (PAIR | {"allOf": [{"if": record(a=INTEGER), "else": {"required": ["c"]}}]}, "if", [{"c": 1}], [{"d": 1}]),
    (PAIR | CLOSED | {"patternProperties": {"^(?!x)": INTEGER}}, "patternProperties", [{"c": 1}], [{"a": ""}]),
    (PAIR | {"propertyNames": {"maxLength": 3}}, "propertyNames", [{"c": 1}], [{"a": ""}]),
    (PAIR | {"minProperties": 2}, "minProperties", [{"a": 1, "b": 1}], [{"c": 1}]),
    (PAIR | {"minProperties": 3}, "minProperties", [{"a": 1, "b": 1, "c": 1}], [{"a": ""}]),
    ({"allOf": [PAIR], "unevaluatedProperties": False}, "unevaluatedProperties", [{"a": 1}], [{"c": 1}]),
    ({"allOf": [PAIR], "unevaluatedProperties": TEXT}, "unevaluatedProperties", [{"c": ""}], [{"a": ""}]),
    ({"type": "int", "enum": [1, 2]}, "type", [1], [3]),
    (TEXT | {"enum": []}, "enum", ["a"], [1]),
    (INTEGER | {"minimum": 3, "maximum": 2}, "minimum", [2], [3]),
    (record(a="string", b=INTEGER), "a", [{"a": "", "b": 1}], [{"a": "", "b": ""}]),
]


@pytest.mark.parametrize(("schema", "keyword", "allowed", "forbidden"), CASES)
def test_the_rest_of_a_schema_is_enforced(compiler, tokenizer, caplog, request, schema, keyword, allowed, forbidden):
    field, given = request.node.name, record(value=schema)
    with pytest.raises(InvalidInputError):
        checked_schema(field, given)
    unchanged = deepcopy(given)
    for _ in range(2):
        texts = Language(compiler, tokenizer, json=enforceable_schema(field, given))
    assert [value for value in allowed + forbidden if json.dumps({"value": value}) in texts] == allowed
    assert given == unchanged
    [notice] = caplog.messages
    assert f".{keyword}" in notice


def test_a_schema_that_can_be_enforced_is_kept_without_a_notice(caplog):
    for schema in (PAIR, {"type": "object", "properties": {}}, record(a=TEXT | {"format": "shoe-size"})):
        assert enforceable_schema("parameters", schema) == schema
    assert not caplog.messages


def test_pydantics_schemas_are_relaxed():
    class Order(pydantic.BaseModel):
        tags: set[str]
        counts: dict[pydantic.constr(min_length=2), int]
        parts: list["Order"]

    relaxed = enforceable_schema("parameters", Order.model_json_schema())
    checked_schema("parameters", relaxed)
    order = {"tags": ["a"], "counts": {"ab": 1}, "parts": []}
    jsonschema.validate(order | {"parts": [order]}, relaxed)
    assert not jsonschema.Draft202012Validator(relaxed).is_valid(order | {"counts": {"ab": "1"}})


def test_many_keywords_are_dropped_promptly_and_each_is_named_once(caplog):
    schema = record(**{f"key\n{place}": TEXT | LOOKAHEAD for place in range(1000)})
    start = time.process_time()
    assert enforceable_schema("parameters", schema) == record(**dict.fromkeys(schema["properties"], TEXT))
    assert time.process_time() - start < 2
    [notice] = caplog.messages
    assert notice.count("pattern") == 1
    assert notice.isprintable()


def test_a_schema_beyond_the_limits_keeps_what_it_can():
    deep = enforceable_schema("parameters", nested(40))
    assert json.dumps(deep).count("required") > 30
    long = enforceable_schema("parameters", record(a=INTEGER | {"description": "a" * 2**20}))
    assert long["required"] == ["a"]
    for schema in (deep, long, enforceable_schema("parameters", record(a={"$ref": "#"}))):
        checked_schema("parameters", schema)


@pytest.mark.parametrize("parser", ["qwen3coder", "pythonic"])
@pytest.mark.parametrize(
    "keywords",
    [
        {"patternProperties": {"^x": TEXT}},
        {"allOf": [{"minProperties": 1}]},
        {"enum": [{"a": 1}]},
        {"properties": {}, "propertyNames": {"pattern": "^x"}},
    ],
)
def test_a_format_that_is_not_json_loses_what_only_json_can_be_held_to(parser, keywords):
    schema = PAIR | keywords
    assert enforceable_schema("parameters", schema) == schema
    relaxed = enforceable_schema("parameters", schema, is_json=False)
    assert relaxed["properties"] == schema["properties"]
    use = check_tool_use([{"function": {"name": "f", "parameters": relaxed, "strict": True}}], "required", True)
    assert turn_grammar(expect(parser, schemas={"f": relaxed}), use, None, guides_all=False)


@hypothesis.settings(max_examples=150)
@hypothesis.given(schema=st.dictionaries(st.sampled_from(KEYWORDS), ANY_JSON, max_size=3), is_json=st.booleans())
def test_anything_can_be_enforced_once_it_is_relaxed(schema, is_json):
    for given in (schema, record(a=schema)):
        checked_schema("parameters", enforceable_schema("parameters", given, is_json=is_json))
