"""Writes a request's structured output as an expression in llguidance's Lark syntax."""

import re
from collections.abc import Sequence
from functools import lru_cache

from tokenmill.errors import InvalidInputError
from tokenmill.sampling_params import StructuredOutputsParams
from tokenmill.text.grammars.checking import expression_error
from tokenmill.text.grammars.gbnf import is_gbnf
from tokenmill.text.grammars.gbnf_to_lark import gbnf_to_lark
from tokenmill.text.grammars.lark import Source, regex
from tokenmill.text.grammars.patterns import escaped, whole_regex
from tokenmill.text.grammars.schemas import json_expression
from tokenmill.text.grammars.user_lark import check_depth, checked_lark

MAX_CHARACTERS = 2**18  # of a grammar, or of all choices
CHOICE_FIELD = "structured_outputs.choice"


def answer_expression(structured: StructuredOutputsParams) -> Source:
    if structured.choice is not None:
        return Source(_choice_expression(CHOICE_FIELD, structured.choice), choices=tuple(structured.choice))
    if structured.regex is not None:
        field = "structured_outputs.regex"
        return Source(_checked(field, regex(whole_regex(field, structured.regex, is_searched=False))))
    if structured.grammar is not None:
        return Source(_grammar_expression("structured_outputs.grammar", structured.grammar))
    schema = {"type": "object"} if structured.json_object else structured.json
    return Source(json_expression("structured_outputs.json", schema), limits_digits=True)


def _choice_expression(field: str, choices: Sequence[str]) -> str:
    """Returns the choices as one lexeme, since the parser can weigh only a few thousand at a time."""
    _check_text(field, "|".join(choices))
    return _checked(field, regex("|".join(map(escaped, choices))))


@lru_cache(maxsize=32)
def _grammar_expression(field: str, text: str) -> str:
    text = text.removeprefix("\ufeff")
    _check_text(field, text)
    try:
        if is_gbnf(text):
            lark = gbnf_to_lark(field, text)
            check_depth(field, lark)
        else:
            lark = checked_lark(field, text)
    except RecursionError:
        raise InvalidInputError(field, "is nested too deeply") from None
    return _checked(field, f"%lark {{\n{lark}\n}}")


def _check_text(field: str, text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise InvalidInputError(field, f"is longer than {MAX_CHARACTERS} characters")
    if re.search("[\ud800-\udfff]", text):
        raise InvalidInputError(field, "has half of a surrogate pair, which is not text")


def _checked(field: str, expression: str) -> str:
    if problem := expression_error(expression):
        raise InvalidInputError(field, f"cannot be enforced: {problem}")
    return expression
