"""Writes a request's structured output as an expression in llguidance's Lark syntax."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache

from tokenmill.errors import InvalidInputError
from tokenmill.sampling_params import StructuredOutputsParams
from tokenmill.text.grammars.checking import expression_error, grammar_error
from tokenmill.text.grammars.gbnf import is_gbnf
from tokenmill.text.grammars.gbnf_to_lark import gbnf_to_lark
from tokenmill.text.grammars.lark import Source, regex
from tokenmill.text.grammars.patterns import escaped, whole_regex
from tokenmill.text.grammars.schemas import json_expression

MAX_CHARACTERS = 2**18  # a grammar, or all the choices together, may have this many
CHOICE_FIELD = "structured_outputs.choice"
MAX_DEPTH = 400  # llguidance follows nested rules and brackets on a native stack
_DEPTH_CHANGES = {"open": 1, "close": -1}
_LARK_TOKEN = re.compile(
    r"""  "(?:[^"\\\n]|\\.)*+"? | (?:\#|//)[^\n]* | /(?:[^/\\]|\\.)++/? | <[^<>\s]+> | (?P<json>%json\s*)
    | ^[ \t]*[?!]*(?P<head>[A-Za-z_][\w-]*+)(?=[^\n:"/]*:) | (?P<name>[A-Za-z_][\w-]*)
    | (?P<open>[(\[{]) | (?P<close>[)\]}]) | (?P<nots>~[~\s]*)""",
    re.VERBOSE | re.MULTILINE,
)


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
            _check_depth(field, lark)
        else:
            lark = _checked_lark(field, text)
    except RecursionError:
        raise InvalidInputError(field, "is nested too deeply") from None
    return _checked(field, f"%lark {{\n{lark}\n}}")


def _checked_lark(field: str, text: str) -> str:
    """Returns a Lark grammar that compiles, with each `%json` in it rewritten like any other schema."""
    pieces, copied, place = [], 0, 0
    while token := _LARK_TOKEN.search(text, place):
        place = token.end()
        if token["json"]:
            try:
                end = json.JSONDecoder().raw_decode(text, place)[1]
            except ValueError as error:
                raise InvalidInputError(field, f"has a %json that is not JSON: {error}") from None
            pieces += [text[copied : token.start()], json_expression(field, text[place:end])]
            copied = place = end
    lark = "".join(pieces) + text[copied:]
    _check_depth(field, lark)
    # What compiles alone has no stray brace, with which it could close the block that it goes in.
    if problem := grammar_error(lark):
        raise InvalidInputError(field, f"is not GBNF (root ::= ...), and fails as Lark (start: ...): {problem}")
    return lark


def _check_depth(field: str, lark: str) -> None:
    """Raises if rules and groups nest so deeply that llguidance could overflow its stack."""
    uses: dict[str, list[tuple[str, int]]] = {"": []}
    current, depth = uses[""], 0
    for token in _LARK_TOKEN.finditer(lark):
        if token["head"]:
            current = uses.setdefault(token["head"], [])
        elif token.lastgroup:
            depth = max(0, depth + _DEPTH_CHANGES.get(token.lastgroup, 0))
            current.append((token["name"] or "", depth + len(token["nots"] or "")))
    waiting = [(name, 0) for name in reversed(["start", *uses])]
    while waiting:
        name, depth = waiting.pop()
        if depth > MAX_DEPTH:
            raise InvalidInputError(field, f"has rules and groups nested over {MAX_DEPTH} deep")
        waiting += [(used, depth + 1 + within) for used, within in reversed(uses.pop(name, ()))]


def _check_text(field: str, text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise InvalidInputError(field, f"is longer than {MAX_CHARACTERS} characters")
    if re.search("[\ud800-\udfff]", text):
        raise InvalidInputError(field, "has half of a surrogate pair, which is not text")


def _checked(field: str, expression: str) -> str:
    if problem := expression_error(expression):
        raise InvalidInputError(field, f"cannot be enforced: {problem}")
    return expression
