"""A request's structured output, as an expression of llguidance's Lark."""

import re
from collections.abc import Sequence
from functools import lru_cache

from tokenmill.errors import InvalidInputError
from tokenmill.sampling_params import StructuredOutputsParams
from tokenmill.text.grammars.checking import problem_with_expression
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
    """As one lexeme, since the parser can only weigh a few thousand at a time."""
    _check_text(field, "|".join(choices))
    return _checked(field, regex("|".join(map(escaped, choices))))


@lru_cache(maxsize=32)
def _grammar_expression(field: str, text: str) -> str:
    _check_text(field, text := text.removeprefix("\ufeff"))
    try:
        if is_gbnf(text):
            check_depth(field, lark := gbnf_to_lark(field, text))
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
    if problem := problem_with_expression(expression):
        raise InvalidInputError(field, f"cannot be enforced: {problem}")
    return expression
