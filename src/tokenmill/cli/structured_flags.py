"""Defines the flags that constrain an answer to a schema, a regex, a list of choices or a grammar."""

import argparse
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tokenmill.checkpoint.files import read_text
from tokenmill.cli.flags import Parser
from tokenmill.errors import InvalidInputError, ModelLoadError, renaming
from tokenmill.sampling_params import StructuredOutputsParams

_FLAGS = {
    "json": "--json-schema",
    "json_object": "--json-object",
    "regex": "--regex",
    "choice": "--choice",
    "grammar": "--grammar",
}
_MAX_FILE_BYTES = 2**23
# OpenAI's and Anthropic's APIs keep a format's or a tool's schema under these keys, outermost first.
_WRAPPER_KEYS = (
    *("response_format", "text", "output_config", "format"),
    *("json_schema", "function", "schema", "parameters", "input_schema"),
)
_WRAPPER_FIELDS = {*_WRAPPER_KEYS, "type", "name", "description", "strict", "model", "messages", "input"}
_WRAPPER_TYPES = (None, "json_schema", "json_object", "function")


def add_structured_flags(parser: Parser) -> None:
    group = parser.add_argument_group("structured output", "With one of these, --max-tokens is 0 by default.")
    add = group.add_mutually_exclusive_group().add_argument
    add("--json-schema", dest="json", metavar="FILE", help="a JSON schema's file, or the schema itself")
    add("--json-object", action="store_true", help="any JSON object")
    add("--regex", metavar="PATTERN", help="the whole answer matches this")
    add("--choice", action="append", metavar="TEXT", help="one of the possible answers; may be repeated")
    add("--grammar", metavar="FILE", help="a GBNF or Lark grammar's file, or the grammar itself")


def structured_outputs(parser: Parser, args: argparse.Namespace) -> StructuredOutputsParams | None:
    """Returns the structured output that the flags ask for.

    It is compiled here, so a mistake shows before the model loads.
    """
    name = _chosen_field(args)
    if name is None:
        return None
    from tokenmill.text.grammars.answers import answer_expression

    value = getattr(args, name)
    if name in ("json", "grammar"):
        value = _file_or_text(parser, _FLAGS[name], value)
    if name == "json":
        value = _unwrap_schema(value)
    structured = StructuredOutputsParams(**{name: value})
    with blaming_the_flag(parser, args):
        answer_expression(structured)
    return structured


@contextmanager
def blaming_the_flag(parser: Parser, args: argparse.Namespace) -> Iterator[None]:
    """Reports a structured output that cannot be enforced as a usage error."""
    name = _chosen_field(args)
    field, flag = f"structured_outputs.{name}", _FLAGS.get(name or "", "")
    try:
        with renaming({f"{field}.": f"{flag}: ", field: flag, "structured_outputs": flag} if name else {}):
            yield
    except InvalidInputError as error:
        if name and error.field.startswith(flag):
            parser.error(str(error))
        raise


def _chosen_field(args: argparse.Namespace) -> str | None:
    return next((name for name in _FLAGS if getattr(args, name) not in (None, False)), None)


def _unwrap_schema(text: str) -> str:
    """Takes a schema out of an API's wrapper, which as a schema itself would allow any JSON."""
    try:
        value = json.loads(text.removeprefix("\ufeff"))
    except (ValueError, RecursionError):
        return text  # the schema's own check names the mistake
    schema = value
    for key in _WRAPPER_KEYS:
        is_wrapper = isinstance(schema, dict) and isinstance(schema.get(key), dict)
        if is_wrapper and schema.keys() <= _WRAPPER_FIELDS and schema.get("type") in _WRAPPER_TYPES:
            schema = schema[key]
    return text if schema is value else json.dumps(schema)


def _file_or_text(parser: Parser, flag: str, value: str) -> str:
    looks_inline = value.lstrip("\ufeff \t\r\n").startswith("{") or ":" in value or value in ("true", "false", "")
    if looks_inline and not os.path.lexists(value):
        return value
    try:
        return read_text(Path(value), _MAX_FILE_BYTES)
    except ModelLoadError as error:
        parser.error(f"{flag} cannot read '{value}': {error}")
