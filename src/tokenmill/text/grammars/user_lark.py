"""Makes a request's Lark grammar safe to compile within another."""

import json
import re

from tokenmill.errors import InvalidInputError
from tokenmill.text.grammars.checking import grammar_error
from tokenmill.text.grammars.schemas import json_expression

MAX_DEPTH = 400  # of rules and brackets within each other; llguidance follows them on a native stack
_DEPTH_CHANGES = {"open": 1, "close": -1}
_TOKEN = re.compile(
    r"""  "(?:[^"\\\n]|\\.)*+"? | (?:\#|//)[^\n]* | /(?:[^/\\]|\\.)++/? | <[^<>\s]+> | (?P<json>%json\s*)
    | ^[ \t]*[?!]*(?P<head>[A-Za-z_][\w-]*+)(?=[^\n:"/]*:) | (?P<name>[A-Za-z_][\w-]*)
    | (?P<open>[(\[{]) | (?P<close>[)\]}]) | (?P<nots>~[~\s]*)""",
    re.VERBOSE | re.MULTILINE,
)


def checked_lark(field: str, text: str) -> str:
    """Returns a Lark grammar that compiles, with each `%json` in it rewritten like any other schema."""
    pieces, copied, place = [], 0, 0
    while token := _TOKEN.search(text, place):
        place = token.end()
        if token["json"]:
            try:
                end = json.JSONDecoder().raw_decode(text, place)[1]
            except ValueError as error:
                raise InvalidInputError(field, f"has a %json that is not JSON: {error}") from None
            pieces += [text[copied : token.start()], json_expression(field, text[place:end])]
            copied = place = end
    lark = "".join(pieces) + text[copied:]
    check_depth(field, lark)
    # What compiles alone has no stray brace, with which it could close the block that it goes in.
    if problem := grammar_error(lark):
        raise InvalidInputError(field, f"is not GBNF (root ::= ...), and fails as Lark (start: ...): {problem}")
    return lark


def check_depth(field: str, lark: str) -> None:
    """Raises if rules and groups nest so deeply that llguidance could overflow its stack."""
    uses: dict[str, list[tuple[str, int]]] = {"": []}
    current, depth = uses[""], 0
    for token in _TOKEN.finditer(lark):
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
