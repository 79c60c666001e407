import json
import re

import pytest

from tests.support.checkpoints import SMOL
from tokenmill.cli import run

SCHEMA = {"type": "array", "items": {"enum": ["é"]}, "minItems": 20, "maxItems": 20}


@pytest.fixture
def answer(capsys):
    def complete(*flags):
        run.main([str(SMOL), "--threads", "1", "--prompt", "Hi", *map(str, flags)])
        return capsys.readouterr().out.removesuffix("\n")

    return complete


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_schema_from_a_file_runs_past_sixteen_tokens(answer, tmp_path, encoding):
    (path := tmp_path / "schema.json").write_text(json.dumps(SCHEMA, ensure_ascii=False), encoding)
    assert json.loads(answer("--json-schema", path)) == ["é"] * 20


@pytest.mark.parametrize(
    ("flags", "pattern"),
    [
        (["--json-schema", json.dumps({"description": "long " * 100, "const": 7})], r"\s*7"),
        (["--json-object", "--max-tokens", "2"], r"(?s)\s*\{.*"),
        (["--regex", r"-\d{30}", "--stream"], r"-\d{30}"),
        (["--regex", r"\d{30}", "--max-tokens", "3"], r"\d{3}"),
        (["--choice", "yes", "--choice", "--no"], "yes|--no"),
        (["--grammar", 'root ::= [a-c]{2} "s"'], "[a-c]{2}s"),
        (["--grammar", 'start: "x" /[0-9]/'], r"x\d"),
    ],
)
def test_each_flag_holds_the_answer(answer, flags, pattern):
    assert re.fullmatch(pattern, answer(*flags))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--json-schema", '{"properties": {"a_b": {"enum": []}}}'], "--json-schema: properties.a_b.enum must be"),
        (["--json-schema", ""], "--json-schema must be a JSON schema"),
        (["--json-schema", "absent.json"], "--json-schema cannot read 'absent.json'"),
        (["--grammar", "absent.gbnf"], "--grammar cannot read 'absent.gbnf'"),
        (["--grammar", "root ::= other"], "--grammar has other, which no rule defines"),
        (["--regex", "([a-"], "--regex has a [ that is never closed"),
        (["--regex", "a", "--json-object"], "argument --json-object: not allowed with argument --regex"),
    ],
)
def test_a_mistake_names_its_flag_before_the_model_loads(capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        run.main(["no-model", "--prompt", "Hi", *flags])
    assert capsys.readouterr().err.startswith(f"tokenmill: {message}")


SEVEN = {"const": 7}


@pytest.mark.parametrize(
    "wrapped",
    [
        {"name": "x", "strict": True, "schema": SEVEN},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SEVEN}}},
        {"format": {"type": "json_schema", "name": "x", "schema": SEVEN}},
        {"type": "function", "function": {"name": "x", "description": "y", "parameters": SEVEN}},
        {"text": {"format": {"type": "json_schema", "name": "x", "schema": SEVEN}}},
        {"model": "x", "messages": [], "output_config": {"format": {"type": "json_schema", "schema": SEVEN}}},
        {"name": "x", "input_schema": SEVEN},
        SEVEN | {"schema": {"const": 8}},
    ],
)
def test_a_schema_is_taken_out_of_an_apis_wrapper(tiny, capsys, wrapped):
    run.main([str(tiny), "--threads", "1", "--prompt", "Hi", "--json-schema", json.dumps(wrapped)])
    assert json.loads(capsys.readouterr().out) == 7
