"""Schemas, regexes, choices and grammars allow what they say, or are refused by name."""

import json
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import hypothesis
import jsonschema
import numpy as np
import pytest
from hypothesis import strategies as st

from tests.support.languages import EOS, VOCABULARY, Language
from tests.support.serving import ThreadedServer, refusal
from tokenmill import SamplingParams, StructuredOutputsParams
from tokenmill.errors import GenerationError, InvalidInputError
from tokenmill.text.grammars.answers import answer_expression
from tokenmill.text.grammars.compiler import GrammarCompiler
from tokenmill.text.grammars.guide import Guide
from tokenmill.text.grammars.lark import regex
from tokenmill.text.grammars.schemas import json_expression

TEXT, INTEGER = {"type": "string"}, {"type": "integer"}


def record(**members):
    return {"type": "object", "properties": members, "required": list(members)}


def array(items, **keywords):
    return {"type": "array", "items": items, **keywords}


def tagged_pair(tag, value):
    return array(False, prefixItems=[{"const": tag}, value], minItems=2)


@pytest.fixture(scope="module")
def language(tokenizer):
    compiler = GrammarCompiler(tokenizer, VOCABULARY, frozenset([EOS]))
    return lambda **structured: Language(compiler, tokenizer, **structured)


@pytest.fixture(scope="module")
def closers(tokenizer):
    return np.array([tokenizer.encode(mark)[0] for mark in '"]},1b'])


ORDINARY = [
    {"type": "object", "properties": {}},
    record(text={"type": "string", "maxLength": 100000}),
    record(color={"$ref": "#/$defs/color"}) | {"$defs": {"color": {"enum": ["red", "green"]}}},
    record(p={"anyOf": [{"type": "boolean"}, {"type": "null"}]}, q={"$ref": "#/properties/p/anyOf/0"}),
    array({"type": "string", "pattern": r"^\d{3}$"}, minItems=1, maxItems=3),
    record(zebra={"type": "boolean"}, apple={"type": "boolean"}),
]
CAT, DOG = record(kind={"const": "cat"}, lives=INTEGER), record(kind={"enum": ["dog", "pup"]})
PAIR = {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}}
TREE = {"type": "object", "properties": {"children": array({"$ref": "#"})}}
TAGGED = [{"properties": {"kind": {"const": name}, name: INTEGER}} for name in "ab"]
NODE = {"type": "object", "properties": {"kind": {"const": "node"}, "next": {"$ref": "#"}}}
OLD = {"$schema": "http://json-schema.org/draft-04/schema#"}

# A schema, values that it must allow, and values that it must not.
FEATURES = [
    (True, [1, {"a": [None]}], []),
    ('\ufeff{"type": "null"}', [None], [0]),
    (TEXT | {"format": "shoe-size", "x-order": 1, "deprecated": True, "examples": [{"not": 1}]}, ["é\n"], [1]),
    (TEXT | {"format": "date"}, ["2024-02-29"], ["today"]),
    (TEXT | {"format": "email"}, ["a" * 64 + "@b.example"], ["a" * 65 + "@b.example", "a@" + "b" * 254, "a"]),
    (TEXT | {"format": "hostname"}, ["a." * 126 + "a"], ["a." * 127 + "a"]),
    (TEXT | {"format": "uri"}, ["a" * 128 + ":b", "https://a.example/" + "b:" * 500], ["a" * 129 + ":b", "a: b"]),
    (TEXT | {"format": "time"}, ["10:00:00Z", "10:00:00.123456789+01:00"], ["10:00:00." + "0" * 13 + "Z"]),
    (TEXT | {"pattern": r"\d\w"}, ["a 1b c"], ["ab", "٣a", "1é"]),
    (TEXT | {"pattern": r"^a|b$|(^c$)"}, ["ax", "xb", "c"], ["xa", "bx", "cc"]),
    (TEXT | {"pattern": r"^[^\s\d]\S\W[\s\S]$"}, ["aé-\n"], ["1a- ", "a - "]),
    ({"enum": ["a\x01", "\x7f", '"', 1.5, None, [1], {"a": 1}]}, ["a\x01", '"', 1.5, None, [1], {"a": 1}], ["a", 1]),
    (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, [-5, 2**40], [0.5]),
    ({"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308}, [0.25, 1000], [-1]),
    (OLD | INTEGER | {"minimum": 1, "exclusiveMinimum": True, "maximum": 3, "exclusiveMaximum": False}, [2, 3], [1]),
    (OLD | array([INTEGER, TEXT], additionalItems=False), [[1, "a"]], [["a"], [1, "a", 2]]),
    (OLD | {"definitions": {"a/b c": INTEGER}, "$ref": "#/definitions/a~1b%20c"}, [1], ["a"]),
    ({"$id": "urn:a", "$defs": {"n": INTEGER | {"$anchor": "n"}}, **array({"$ref": "#n"})}, [[1]], [["a"]]),
    ({"$defs": {"n": INTEGER | {"$id": "urn:n"}}, "$ref": "urn:n"}, [1], ["a"]),
    (TREE, [{"children": [{}, {"children": []}]}], [{"children": [1]}]),
    (array(INTEGER, maxItems=10**9, uniqueItems=False), [[1, 1]], [["a"]]),
    (array(TEXT, maxItems=1, uniqueItems=True), [["a"]], [["a", "b"]]),
    (array({"enum": ["a", "b", "c"]}, uniqueItems=True, minItems=1), [["c", "a"]], [[], ["a", "b", "a"]]),
    (array({"enum": list(range(9))}, uniqueItems=True), [[1, 4, 8]], [[1, 1]]),
    ({"oneOf": [{"$ref": "#/$defs/cat"}, DOG, TEXT], "$defs": {"cat": CAT}}, [{"kind": "pup"}, ""], [{"kind": "cat"}]),
    ({"oneOf": [INTEGER | {"maximum": 3}, {"type": "number", "exclusiveMinimum": 3}]}, [3, 3.5], [2.5]),
    (PAIR | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"a": 1}, {"b": 1}], [{}, {"a": 1, "b": 1}]),
    ({"oneOf": [record(a=TEXT), record(b=TEXT)]}, [{"a": ""}, {"b": ""}], [{"a": "", "b": ""}]),
    ({**record(kind=TEXT), "oneOf": TAGGED}, [{"kind": "a", "a": 1}, {"kind": "b"}], [{}, {"kind": "a", "a": ""}]),
    ({"allOf": [{"required": ["kind"]}, {"oneOf": TAGGED}]}, [{"kind": "b", "b": 1}], [{"kind": "c"}, 1]),
    ({"oneOf": [{"const": -1}, INTEGER | {"minimum": 0}]}, [-1, 0], [-2]),
    ({"oneOf": [{"enum": ["", "no"]}, TEXT | {"minLength": 3}]}, ["no", "yes"], ["a"]),
    ({"oneOf": [tagged_pair("a", INTEGER), tagged_pair("b", TEXT)]}, [["a", 1], ["b", ""]], [["a", ""], []]),
    ({"oneOf": [*TAGGED, NODE]}, [{"kind": "node", "next": {"kind": "a"}}], [{}, {"kind": "node", "next": {}}]),
    ({"allOf": [record(z=INTEGER)], **record(a=TEXT)}, [{"z": 1, "a": ""}], [{"z": 1}, {"z": 1, "a": "", "b": 1}]),
    (PAIR | {"dependentRequired": {"a": ["b"]}}, [{}, {"b": 1}, {"a": 1, "b": 1}], [{"a": 1}]),
    (PAIR | {"minProperties": 1, "maxProperties": 2}, [{"b": 1}], [{}]),
    (PAIR | {"required": ["c"]}, [{"a": 1, "c": []}], [{"a": 1}, {"c": 1, "d": 1}]),
    (PAIR | {"additionalProperties": TEXT}, [{"a": 1, "c": ""}], [{"c": 1}]),
    ({"type": "object", "propertyNames": {"enum": ["a"]}, "additionalProperties": TEXT}, [{"a": ""}], [{"b": ""}]),
    ({"type": "object", "propertyNames": {"pattern": "^x"}}, [{"xy": 1}], [{"y": 1}]),
    ({"anyOf": [{"not": {}}, INTEGER]}, [1], ["a"]),
    (record(**{"not": INTEGER, "$ref": INTEGER}), [{"not": 1, "$ref": 2}], [{}]),
]


@pytest.mark.parametrize(("schema", "allowed", "forbidden"), FEATURES)
def test_a_schema_allows_what_it_says(language, schema, allowed, forbidden):
    texts = language(json=schema)
    assert [value for value in allowed + forbidden if json.dumps(value, ensure_ascii=False) in texts] == allowed


def test_patterns_may_use_javascripts_loose_syntax(language):
    assert '"a-.[&/{x}é🦦"' in language(json=TEXT | {"pattern": r"^[\w-.[&&]+\/{x}\u00e9\ud83e\udda6$"})


def test_nullable_allows_null(language):
    assert "null" in language(json=TEXT | {"nullable": True})


def test_random_walks_through_the_masks_are_valid(language, closers):
    rng = random.Random(0)
    for schema in ORDINARY + [schema for schema, *_ in FEATURES if not isinstance(schema, str)]:
        texts, validator = language(json=schema), jsonschema.validators.validator_for(schema)(schema)
        ended = [text for _ in range(4) if (text := texts.walk(rng, closers)) is not None]
        assert ended, schema
        for text in ended:
            validator.validate(json.loads(text))


def test_ordinary_schemas_compile_promptly_and_hold_the_model(smol):
    params = [SamplingParams(temperature=0, max_tokens=40, structured_outputs={"json": schema}) for schema in ORDINARY]
    start = time.process_time()
    for schema in ORDINARY:
        json_expression("promptly", schema)
    assert time.process_time() - start < 1
    results = smol.chat([[{"role": "user", "content": "Say hi in JSON."}]] * len(ORDINARY), params)
    outputs = [result.outputs[0] for result in results]
    for schema, output in zip(ORDINARY, outputs, strict=True):
        if output.finish_reason == "stop":
            jsonschema.validate(json.loads(output.text), schema)
    assert list(json.loads(outputs[-1].text)) == ["zebra", "apple"]


def test_white_space_is_natural_and_bounded(language):
    loosened = {"x-guidance": {"whitespace_pattern": ".*", "lenient": True}}
    texts, value = language(json=record(a=array(record(b=INTEGER))) | loosened), {"a": [{"b": 1}, {"b": 2}]}
    for style in ({}, {"separators": (",", ":")}, {"indent": 2}, {"indent": 4}, {"indent": "\t"}):
        assert json.dumps(value, **style) in texts
    for text in ('{\n\n"a":[]}', '{  "a":[]}', '{"a":[\n' + " " * 41 + "]}", '{\n \t"a":[]}', '{x"a":[]}'):
        assert text not in texts


@pytest.mark.parametrize(
    ("structured", "start", "following"),
    [
        ({"json": INTEGER}, "1" * 39, "01"),
        ({"json": INTEGER}, "1" * 40, ""),
        ({"json_object": True}, '{"a": -1.' + "0" * 40, ""),
        ({"json": array({"type": "number"})}, "[" + "1" * 39 + "," + "1" * 39 + "." + "1" * 39, "01"),
        ({"json": array({"type": "number", "exclusiveMinimum": 0})}, "[0." + "0" * 40, "1"),
        ({"json": TEXT | {"minLength": 99}}, '"a ' + "1" * 50, "01"),
        ({"json": TEXT | {"pattern": r"^\d+-$"}}, '"' + "1" * 50, "01"),
        ({"regex": r"\d+"}, "1" * 50, "01"),
    ],
)
def test_only_a_json_numbers_digits_are_bounded(language, tokenizer, structured, start, following):
    guide, written = Guide(tokenizer, language(**structured).grammar, None), ""
    while len(written) < len(start):
        [token] = tokenizer.encode(start[len(written)])
        written += tokenizer.decode([token, *guide.advance(token)])
    assert written == start
    allowed = np.unpackbits(np.frombuffer(guide.mask, np.uint8), bitorder="little")
    assert allowed.any()
    assert "".join(digit for digit in "01" if allowed[tokenizer.encode(digit)[0]]) == following


def test_a_character_without_a_token_is_named(language, tokenizer, capfd):
    for structured, said in (
        ({"choice": ["b", "a\x04"]}, r"structured_outputs.choice\[1\] needs the character U\+0004"),
        ({"regex": "a\U00040000"}, r"grammar needs the character U\+40000"),
        ({"regex": "[\x04\x06]"}, "no token for"),
    ):
        with pytest.raises(InvalidInputError, match=said):
            language(**structured)
    with pytest.raises(GenerationError, match="no token for"):
        Guide(tokenizer, language(regex="b|a\x04").grammar, None).advance(tokenizer.encode("a")[0])
    assert capfd.readouterr().err == ""


def test_a_key_cannot_escape_its_schema_by_another_spelling(language):
    assert r'{"a":1,"\u0061":""}' not in language(json=PAIR | {"additionalProperties": TEXT})


def nested(depth):
    return record(a=nested(depth - 1)) if depth else INTEGER


def chained(length):
    links = {f"n{place}": array({"$ref": f"#/$defs/n{place + 1}"}) for place in range(length)}
    return {"$ref": "#/$defs/n0", "$defs": links | {f"n{length}": INTEGER}}


BAD = [
    (record(code=TEXT | {"pattern": "([a-"}), ".properties.code.pattern"),
    (record(item={"$ref": "#/$defs/absent"}), ".properties.item.$ref"),
    (array({"enum": []}), ".items.enum"),
    ("", ""),
]


@pytest.mark.parametrize(
    ("schema", "path"),
    [
        *BAD,
        *((schema, "") for schema in (False, 7, [], "{", '{"const": NaN}', {"const": "\ud800"}, {"enum": {1}})),
        ({"$ref": "other.json#/a"}, ".$ref"),
        ({"$ref": "#"}, ""),
        (record(a={"$ref": "#"}), ""),
        ({"anyOf": [TEXT, {"type": "text"}]}, ".anyOf[1].type"),
        (record(**{"a b": {"minLength": -1}}), '.properties["a b"].minLength'),
        (record(a=INTEGER | {"minimum": 3, "maximum": 2}), ".properties.a.minimum"),
        (record(a={"allOf": [TEXT, INTEGER]}), ".properties.a.allOf"),
        (record(a=TEXT | {"pattern": r"\p{Nonsense}"}), ".properties.a.pattern"),
        (TEXT | {"pattern": "^(?!a)"}, ".pattern"),
        (array(TEXT, uniqueItems=True), ".uniqueItems"),
        (array(TEXT, minItems=10**9), ".minItems"),
        ({"const": 2**53 + 1}, ".const"),
        ({"oneOf": [INTEGER, {"type": "number"}], "x-guidance": {"coerce_one_of": True}}, ".oneOf"),
        ({"not": TEXT, "x-guidance": {"lenient": True}}, ".not"),
        ({"if": TEXT, "then": {"minLength": 1}}, ".if"),
        ({"contains": TEXT}, ".contains"),
        ({"minProperties": 2}, ".minProperties"),
        ({"minProperties": 1, "properties": dict.fromkeys(map(str, range(1000)), TEXT)}, ".minProperties"),
        ({"oneOf": [{"const": place % 999} for place in range(1000)]}, ".oneOf"),
        ({"oneOf": [record(kind={"const": "a"}), *TAGGED]}, ".oneOf"),
        ({"oneOf": [{"const": "c"}, *TAGGED]}, ".oneOf"),
        ({"oneOf": [{"enum": [-1, 0]}, INTEGER | {"minimum": 0}]}, ".oneOf"),
        (PAIR | {"additionalProperties": True, "maxProperties": 1}, ".maxProperties"),
        ({"propertyNames": {"maxLength": 3}}, ".propertyNames"),
        (nested(33), ".properties.a" * 33),
        (chained(3000), ".$defs.n49.items"),
        ({"description": "a" * 2**20}, ""),
    ],
    ids=lambda value: str(value)[:40].encode(errors="replace").decode(),
)
def test_a_bad_schema_is_refused_with_its_path(schema, path):
    with pytest.raises(InvalidInputError) as caught:
        json_expression("schema", schema)
    assert caught.value.field == "schema" + path
    assert "\n" not in str(caught.value)


def test_the_largest_inputs_fit_a_worker_threads_stack(language):
    chain = "".join(f'n{place} ::= "a" n{place + 1} | "(" root ")"\n' for place in range(100))
    largest = [
        {"json": nested(32)},
        {"json": chained(48)},
        {"json": {"properties": {f"key{place}": INTEGER for place in range(1000)}}},
        {"grammar": "start: n0\n" + "".join(f"n{place}: n{place + 1}\n" for place in range(395)) + 'n395: "a"'},
        {"choice": [f"city {place}" for place in range(10_000)]},
        {"grammar": f'root ::= n0\n{chain}n100 ::= "b"'},
    ]
    with ThreadPoolExecutor(1) as pool:
        list(pool.map(lambda structured: language(**structured), largest))


def words(count):
    rng = random.Random(0)
    return ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=10)) for _ in range(count)]


def tags_and_consts(names):
    return {"oneOf": [*(record(k={"const": name}) for name in names), *({"const": name} for name in names)]}


def any_key_of(names):
    return {"properties": dict.fromkeys(names, INTEGER), "anyOf": [{"required": [name]} for name in names]}


# For each, the number of words, a structured output made of them, and an answer with the last.
WIDE = {
    "optional properties": (1000, lambda names: {"json": {"properties": dict.fromkeys(names, INTEGER)}}, '{"%s":1}'),
    "enum": (50_000, lambda names: {"json": array(TEXT | {"enum": names})}, '["%s"]'),
    "enum of arrays": (2500, lambda names: {"json": {"enum": [[name] for name in names]}}, '["%s"]'),
    "consts": (2000, lambda names: {"json": {"oneOf": [{"const": name} for name in names]}}, '"%s"'),
    "tags": (2100, lambda names: {"json": {"oneOf": [record(k={"const": name}) for name in names]}}, '{"k":"%s"}'),
    "tags and consts": (800, lambda names: {"json": tags_and_consts(names)}, '"%s"'),
    "one key needed": (100, lambda names: {"json": any_key_of(names)}, '{"%s":1}'),
    "gbnf": (2100, lambda names: {"grammar": 'root ::= "." | "-" ("' + '" root | "'.join(names) + '" root)'}, "-%s."),
}


@pytest.mark.parametrize(("count", "structure", "text"), WIDE.values(), ids=WIDE)
def test_a_wide_grammar_is_followed_to_its_end(language, tokenizer, count, structure, text):
    matcher = language(**structure(names := words(count))).matcher.deep_copy()
    for character in text % names[-1]:
        matcher.compute_bitmask()
        assert matcher.consume_tokens(tokenizer.encode(character)), matcher.get_error()
    assert matcher.is_accepting()


def test_what_a_one_of_allows_fits_exactly_one_of_its_branches(language):
    values = [-1, 0, 0.5, 3, "", "a", "abc", None, [], [0], ["a"], {}, {"kind": "a"}, {"kind": "b"}]
    branches = [{"const": value} for value in values] + [
        {"enum": pair} for pair in zip(values, values[3:], strict=False)
    ]
    branches += [
        INTEGER | {"minimum": 0},
        {"type": "number", "exclusiveMaximum": 0.5},
        TEXT | {"minLength": 1},
        *TAGGED,
    ]
    branches += [array(True, prefixItems=[first], minItems=least) for first in (TEXT, INTEGER) for least in (0, 1)]
    branches += [record(kind={"const": name}) for name in "ab"]
    rng, num_served = random.Random(0), 0
    for _ in range(200):
        schema = json.loads(json.dumps({"oneOf": rng.sample(branches, 3)}))
        try:
            texts = language(json=schema)
        except InvalidInputError:
            continue
        num_served += 1
        for value in values:
            assert json.dumps(value) not in texts or jsonschema.Draft202012Validator(schema).is_valid(value), schema
    assert num_served > 50


def test_branches_that_are_too_many_to_compare_are_not_said_to_overlap():
    with pytest.raises(InvalidInputError, match="too many branches"):
        json_expression("schema", {"oneOf": [INTEGER | {"minimum": low, "maximum": low} for low in range(400)]})


def test_a_bad_schema_is_a_400_before_any_stream(smol):
    server = ThreadedServer(smol)
    try:
        for (schema, path), stream in product(BAD, (False, True)):
            form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
            error = refusal(server.chat("Hi", response_format=form, stream=stream))
            assert error["param"] == "response_format.json_schema.schema" + path
            assert error["message"].startswith(error["param"])
        assert server.chat("Hi", max_tokens=1).status_code == 200
    finally:
        server.close()


JSON_GBNF = r"""
# Any JSON object.
root ::= table
item ::= table | list | text | amount | ("true" | "false" | "null") gap
table ::=
  "{" gap (text ":" gap item ("," gap text ":" gap item)*)? "}" gap
list ::= "[" gap (item ("," gap item)*)? "]" gap
text ::= "\"" letters "\"" gap
letters ::= | ([^"\\\x00-\x1F] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4})) letters
amount ::= "-"? ("0" | [1-9] [0-9]{0,15}) ("." [0-9]+)? gap
gap ::= ([ \t\n] gap)?
"""


@pytest.mark.parametrize(
    ("structured", "allowed", "forbidden"),
    [
        ({"json_object": True}, ['{"a": [1]}'], ["[]"]),
        ({"regex": r"^\d+/\d+$"}, ["1/2"], ["1/2 ", "٣/٣"]),
        ({"regex": 'a/ | "b"\n}'}, ["a/ ", ' "b"\n}'], ["a", "b"]),
        ({"regex": "(?i)yes|no"}, ["YES", "No"], ["yesno"]),
        ({"regex": ""}, [""], ["a"]),
        ({"regex": "[\x04a]."}, ["aé"], ["a\n"]),
        ({"choice": ["a", "ab", "", '"/\n}.\x7f']}, ["a", "ab", "", '"/\n}.\x7f'], ["b"]),
        ({"grammar": 'root ::= word "s"\nword ::= [a-z]+'}, ["cats", "ss"], ["cat", "s"]),
        ({"grammar": 'root ::= word "s" | "(" root ")"\nword ::= [a-z]+'}, ["cats", "((ss))"], ["(cat)"]),
        ({"grammar": 'root ::= start Start\nstart ::= "/}"\nStart ::= [^a-y]{2} .'}, ["/}zé\n"], ["/}aaa"]),
        ({"grammar": JSON_GBNF}, ['{"a b": [1.5, {"é\\n": null}],\n "c": ""} '], ["{", '{"a": 01}']),
        ({"grammar": '// a ::= b\nstart: "::=" N+ # }\nN: /[0-9]/'}, ["::=12"], ["::="]),
        ({"grammar": '?start: "=" %json {"type": "string", "format": "odd"}'}, ['="a"'], ["=1"]),
    ],
)
def test_other_structures_allow_what_they_say(language, closers, structured, allowed, forbidden):
    texts = language(**structured)
    assert [text for text in allowed + forbidden if text in texts] == allowed
    texts.walk(random.Random(0), closers)


def test_a_recursive_grammar_gives_json(language, closers):
    texts, rng = language(grammar=JSON_GBNF), random.Random(0)
    assert [json.loads(text) for _ in range(20) if (text := texts.walk(rng, closers))]


def test_gbnf_means_the_same_whatever_its_lexemes(language):
    """Against a regex with the recursion unrolled."""
    atoms = {'"a"': "a", '"ab"': "ab", '"bab"': "bab", "[ab]": "[ab]", '("b" | "aa")': "(?:b|aa)"}
    words = ["".join(letters) for size in range(6) for letters in product("ab", repeat=size)]
    rng = random.Random(0)
    for _ in range(40):
        drawn = [
            [(rng.choice(list(atoms)), rng.choice(marks)) for marks in ([""] * 2 + ["+"], ["?", "*", "{0,2}", ""])]
            for _ in range(3)
        ]
        left, right, core = (" ".join(atom + mark for atom, mark in items) for items in drawn)
        before, after, inner = ("".join(f"(?:{atoms[atom]}){mark}" for atom, mark in items) for items in drawn)
        pattern = re.compile("|".join(before * depth + inner + after * depth for depth in range(3)))
        grammar = f"root ::= left root {right} | {core}\nleft ::= {left}"
        texts = language(grammar=grammar)
        assert [word for word in words if word in texts] == list(filter(pattern.fullmatch, words)), grammar


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("regex", "([a-", "never closed"),
        ("regex", "a\\", "nothing to escape"),
        ("regex", r"(a)\1", r"\1"),
        ("regex", "a^b", "middle"),
        ("choice", ["\ud800"], "surrogate"),
        ("grammar", "", "start"),
        ("grammar", 'top ::= "a"', "root"),
        ("grammar", 'root ::= "a"\n  missing', "missing, which no rule defines, on line 2"),
        ("grammar", 'root ::= "a" root', "never end"),
        ("grammar", "root ::= " + "(" * 5000, "nested"),
        ("grammar", "start: " + "(" * 5000, "nested"),
        ("grammar", "start: n0\n" + "".join(f"n{place}: n{place + 1}\n" for place in range(9000)), "nested"),
        ("grammar", 'start: "a"\n} | /.*/ | %lark {\nstart: "b"', "Lark"),
        ("grammar", '{"grammars": [{"lark_grammar": "start: /a/"}]}', "Lark"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_other_structures_are_refused_by_name(name, value, said):
    with pytest.raises(InvalidInputError, match=re.escape(said)) as caught:
        answer_expression(StructuredOutputsParams(**{name: value}))
    assert caught.value.field == f"structured_outputs.{name}"


def test_a_pattern_stays_between_its_slashes():
    assert [regex(pattern) for pattern in ("", "a/\\/\n", "\\\\/", "a\\")] == [
        "/(?:)/",
        r"/a\/\/\n/",
        r"/\\\//",
        r"/a\\/",
    ]


KEYWORDS = """type enum const $ref $defs $id allOf anyOf oneOf not items prefixItems uniqueItems minItems maxItems
properties required additionalProperties patternProperties propertyNames minProperties dependencies dependentRequired
pattern format maxLength minimum exclusiveMaximum multipleOf nullable contains a""".split()  # noqa: SIM905
WORDS = st.sampled_from(["object", "array", "string", "integer", "a", "#", "#/$defs/a", "#/items", "date", "(", ""])
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=3),
    max_leaves=8,
)
MARKS = [*'ab"/\\[](){}|*+?^$.-,1#\n é', "::=", "root", "start", ":", "%json", "%lark", '"a"', r"\d", "(?"]
ANY_SYNTAX = st.lists(st.sampled_from(MARKS), max_size=8).map("".join)


@hypothesis.settings(max_examples=250)
@hypothesis.given(
    structured=st.fixed_dictionaries({"json": st.dictionaries(st.sampled_from(KEYWORDS), ANY_JSON, max_size=3)})
    | st.fixed_dictionaries({"regex": ANY_SYNTAX})
    | st.builds(lambda head, rest: {"grammar": head + rest}, st.sampled_from(["", "root ::= ", "start: "]), ANY_SYNTAX)
)
def test_anything_compiles_or_is_refused(language, structured):
    try:
        answer_expression(StructuredOutputsParams(**structured))
    except InvalidInputError as error:
        refused = error.field
    else:
        language(**structured)
        return
    assert refused.startswith(f"structured_outputs.{next(iter(structured))}")


@pytest.mark.parametrize(
    ("inner", "words"),
    [
        ({"type": "integer", "minimum": 3, "maximum": 1}, "allows no value"),
        ({"type": "string", "pattern": r"\p{Unknown}"}, "cannot be enforced"),
    ],
)
def test_a_schema_without_values_is_told_from_one_that_cannot_be_enforced(inner, words):
    for schema, place in ((record(a=inner), "properties"), (record(a={"$ref": "#/$defs/a"}), "$defs")):
        with pytest.raises(InvalidInputError, match=words) as caught:
            json_expression("schema", schema | {"$defs": {"a": inner}})
        assert caught.value.field.startswith(f"schema.{place}.a.")
