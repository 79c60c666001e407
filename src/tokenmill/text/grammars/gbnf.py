"""Reads GBNF, the grammar format of llama.cpp."""

import re
from dataclasses import dataclass
from typing import NoReturn

from tokenmill.errors import InvalidInputError
from tokenmill.request_memory import check_cancelled
from tokenmill.text.grammars.patterns import MAX_REPEATS

MAX_NESTING = 30
_LAST_CODE = 0x10FFFF
_TOKEN = re.compile(
    r"""(?P<space>\s+|\#[^\n]*) | (?P<head>[\w-]+)\s*::= | (?P<name>[\w-]+)
    | "(?P<text>(?:[^"\\]|\\.)*+)" | \[(?P<set>(?:[^\]\\]|\\.)*+)\]
    | (?P<count>[*+?]|\{\s*(?=,?\s*\d)\d{0,9}\s*(?:,\s*\d{0,9}\s*)?\}) | (?P<mark>[()|.])""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\?.", re.DOTALL)
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}


@dataclass(frozen=True, eq=False)
class Characters:
    """Matches one character from any of the ranges."""

    ranges: tuple[tuple[int, int], ...]  # in order, with both ends


@dataclass(frozen=True, eq=False)
class Name:
    """Refers to a rule."""

    name: str


@dataclass(frozen=True, eq=False)
class Concatenation:
    parts: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Alternation:
    parts: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Repeat:
    part: "Node"
    min_count: int
    max_count: int | None


Node = Characters | Name | Concatenation | Alternation | Repeat


def is_gbnf(text: str) -> bool:
    """Says whether a grammar is GBNF. Its first rule has `::=`, where Lark's has a single colon."""
    return re.match(r"(?:\s|#[^\n]*+)*+[\w-]+\s*::=", text) is not None


def read_gbnf(field: str, text: str) -> dict[str, Node]:
    """Parses a grammar into a tree for each rule, by the rule's name."""
    return _Reader(field, text).rules()


class _Reader:
    """Parses one grammar by recursive descent, with one token of lookahead."""

    def __init__(self, field: str, text: str) -> None:
        self._field = field
        self._text = text
        self._used: dict[str, int] = {}
        self._start = self._end = 0
        self._token_type = self._value = ""
        self._advance()

    def rules(self) -> dict[str, Node]:
        rules: dict[str, Node] = {}
        while self._token_type == "head":
            if (name := self._value) in rules:
                self._fail(f"a second rule named {name}")
            self._advance()
            rules[name] = self._alternation(0)
        if self._token_type != "end":
            self._fail(f"an unexpected {self._value[:20]!r}")
        if "root" not in rules:
            raise InvalidInputError(self._field, "needs a rule named root")
        for name, place in self._used.items():
            if name not in rules:
                self._start = place
                self._fail(f"{name[:100]}, which no rule defines")
        return rules

    def _alternation(self, depth: int) -> Alternation:
        if depth > MAX_NESTING:
            self._fail(f"groups nested over {MAX_NESTING} deep")
        options: list[list[Node]] = [[]]
        while self._token_type not in ("head", "end", ")"):
            if self._token_type == "|":
                options.append([])
            elif self._token_type != "count":
                options[-1].append(self._atom(depth))
            elif options[-1]:
                options[-1][-1] = self._repeat(options[-1][-1])
            else:
                self._fail(f"a {self._value} with nothing to repeat")
            self._advance()
        return Alternation(tuple(Concatenation(tuple(option)) for option in options))

    def _atom(self, depth: int) -> Node:
        match self._token_type:
            case "name":
                self._used.setdefault(self._value, self._start)
                return Name(self._value)
            case "text":
                codes = map(self._code, _CHARACTER.findall(self._value))
                return Concatenation(tuple(Characters(((code, code),)) for code in codes))
            case "set":
                return self._set()
            case ".":
                return _characters([], is_negated=True)
        self._advance()
        group = self._alternation(depth + 1)
        if self._token_type != ")":
            self._fail("a ( that is never closed")
        return group

    def _repeat(self, part: Node) -> Repeat:
        counts = {"*": "0,", "+": "1,", "?": "0,1"}.get(self._value, self._value[1:-1])
        low, comma, high = (piece.strip() for piece in counts.partition(","))
        min_count = int(low or 0)
        max_count = int(high or min_count) if high or not comma else None
        if not min_count <= (min_count if max_count is None else max_count) <= MAX_REPEATS:
            self._fail(f"counts that are in the wrong order or above {MAX_REPEATS}")
        return Repeat(part, min_count, max_count)

    def _set(self) -> Characters:
        members = _CHARACTER.findall(self._value.removeprefix("^"))[::-1]
        ranges = []
        while members:
            low = high = self._code(members.pop())
            if len(members) > 1 and members[-1] == "-":
                members.pop()
                high = self._code(members.pop())
            if high < low:
                self._fail("a range in the wrong order")
            ranges.append((low, high))
        characters = _characters(ranges, is_negated=self._value.startswith("^"))
        if not characters.ranges:
            self._fail("a set without characters")
        return characters

    def _code(self, written: str) -> int:
        if len(written) == 2 and written[1].isalnum() and written[1] not in _CONTROLS:
            self._fail(f"the unknown escape {written}")
        if len(written) <= 2:
            return ord(_CONTROLS.get(written[1:], written[-1]))
        if (code := int(written[2:], 16)) > _LAST_CODE or 0xD800 <= code <= 0xDFFF:
            self._fail(f"{written}, which is no character")
        return code

    def _advance(self) -> None:
        check_cancelled()
        self._token_type = "space"
        while self._token_type == "space":
            self._start = self._end
            if self._start == len(self._text):
                self._token_type, self._value = "end", ""
            elif (token := _TOKEN.match(self._text, self._start)) and (token_type := token.lastgroup):
                self._value, self._end = token[token_type], token.end()
                self._token_type = self._value if token_type == "mark" else token_type
            else:
                self._fail(f"an unexpected {self._text[self._start : self._start + 20]!r}")

    def _fail(self, found: str) -> NoReturn:
        line = self._text.count("\n", 0, self._start) + 1
        raise InvalidInputError(self._field, f"has {found}, on line {line}")


def _characters(ranges: list[tuple[int, int]], *, is_negated: bool) -> Characters:
    if not is_negated:
        return Characters(tuple(sorted(ranges)))
    gaps, start = [], 0
    for low, high in [*sorted([*ranges, (0xD800, 0xDFFF)]), (_LAST_CODE + 1, _LAST_CODE + 1)]:
        if start < low:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return Characters(tuple(gaps))
