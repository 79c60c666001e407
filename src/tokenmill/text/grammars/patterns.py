"""Rewrites a regex, as people write it for JavaScript or Python, in the stricter syntax that llguidance reads."""

import re
from dataclasses import dataclass
from typing import NoReturn

from tokenmill.errors import InvalidInputError

MAX_PATTERN_CHARACTERS = 2**16
MAX_REPEATS = 10**6
_MAX_DEPTH = 50

# Each class has a narrow set that it matches, and a wide one that its complement excludes.
# Validators disagree on the characters in between.
_CLASSES = {
    "d": ("0-9", r"\p{Nd}"),
    "w": ("0-9A-Za-z_", r"\p{L}\p{N}_"),
    "s": (r"\x20\x09-\x0d", r"\p{White_Space}\x1c-\x1f\x{feff}"),
}
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "a": "\a", "0": "\0"}
_QUANTIFIER = re.compile(r"([*+?]|\{(?=,?[0-9])([0-9]*)(,?)([0-9]*)\})\??")
_GROUP = re.compile(r"\((?:\?P?<\w+>|\?([is]*):|(?!\?))")
_FLAGS = re.compile(r"\(\?([isu]+)\)")
_CODE = re.compile(r"\\(?:[xu]\{([0-9a-fA-F]{1,6})\}|x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8}))")
_SURROGATES = re.compile(r"\\u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})", re.IGNORECASE)
_PROPERTY = re.compile(r"\\[pP](\{[A-Za-z_=]+\}|[A-Z])|\[:[a-z]+:\]")
_START, _END = re.compile(r"\^|\\A"), re.compile(r"\$|\\[zZ]")


def whole_regex(field: str, pattern: str, *, is_searched: bool) -> str:
    """Returns a regex without anchors for the texts that match, or with `is_searched` that contain a match."""
    if len(pattern) > MAX_PATTERN_CHARACTERS:
        raise InvalidInputError(field, f"is longer than {MAX_PATTERN_CHARACTERS} characters")
    rest = "(?s:.*)" if is_searched else ""
    reader = _Reader(field, pattern)
    return reader.write(reader.read(), rest, rest)


def escaped(text: str) -> str:
    return re.sub(r"[^0-9A-Za-z]", lambda match: f"\\x{{{ord(match[0]):x}}}", text)


@dataclass
class _Group:
    """Holds a group's alternatives. One with anchors stays a tree until it is known what surrounds it."""

    branches: list[list["str | _Group"]]
    flags: str
    has_anchors: bool


class _Reader:
    """Parses one regex, and writes it again."""

    def __init__(self, field: str, pattern: str) -> None:
        self._field = field
        self._pattern = pattern
        self._at = 0

    def read(self) -> _Group:
        flags = self._take(_FLAGS)
        group = self._group(flags[1].replace("u", "") if flags else "", False, 0)
        if self._at < len(self._pattern):
            self._fail("a ) that closes nothing")
        return group

    def write(self, group: _Group, before: str | None, after: str | None) -> str:
        """Writes a group with `before` and `after` around each unanchored branch. None forbids an anchor there."""
        branches = []
        for branch in group.branches:
            items, lead, trail = list(branch), before, after
            while items and items[0] == "^" and lead is not None:
                items, lead = items[1:], ""
            while items and items[-1] == "$" and trail is not None:
                items, trail = items[:-1], ""
            if "^" in items or "$" in items:
                cause = "has a ^ or $ in its middle or in a repeat, which is not supported"
                raise InvalidInputError(self._field, cause)
            written, last = [], len(items) - 1
            for place, item in enumerate(items):
                left, right = lead if place == 0 else None, trail if place == last else None
                if isinstance(item, _Group):
                    written.append(self.write(item, left, right))
                else:
                    written.append(f"{left or ''}{item}{right or ''}")
            branches.append("".join(written) or lead or trail or "")
        return f"(?{'i' if 'i' in group.flags else ''}:{'|'.join(branches)})"

    def _group(self, flags: str, dot_is_all: bool, depth: int) -> _Group:
        if depth > _MAX_DEPTH:
            self._fail(f"groups nested over {_MAX_DEPTH} deep")
        group = _Group([[]], flags, False)
        while (character := self._peek()) not in ("", ")"):
            if character == "|":
                self._at += 1
                group.branches.append([])
            elif self._take(_START) or self._take(_END):
                group.branches[-1].append("^" if character == "^" or self._pattern[self._at - 1] == "A" else "$")
                group.has_anchors = True
            else:
                item = self._repeated(self._atom(dot_is_all or "s" in flags, depth))
                group.branches[-1].append(item)
                group.has_anchors |= isinstance(item, _Group)
        return group

    def _atom(self, dot_is_all: bool, depth: int) -> str | _Group:
        if opening := self._take(_GROUP):
            group = self._group(opening[1] or "", dot_is_all, depth + 1)
            if self._next() != ")":
                self._fail("a ( that is never closed")
            return group if group.has_anchors else self.write(group, None, None)
        if self._peek() == "(":
            self._fail("a lookaround, or another (? group that is not supported")
        if self._take(_QUANTIFIER):
            self._fail("a quantifier with nothing to repeat")
        if self._peek() not in (".", "["):
            return self._member(is_negated=False, is_in_class=False)[0]
        if self._next() == ".":
            return "(?s:.)" if dot_is_all else r"[^\x0a\x0d]"
        return self._class()

    def _repeated(self, atom: str | _Group) -> str | _Group:
        if not (match := self._take(_QUANTIFIER)):
            return atom
        quantifier, low, comma, high = match.groups()
        if low is not None:
            if any(len(count) > 9 or int(count or 0) > MAX_REPEATS for count in (low, high)):
                self._fail(f"a count above {MAX_REPEATS}")
            if high and int(low or 0) > int(high):
                self._fail("counts in the wrong order")
            quantifier = f"{{{low or 0}{comma}{high}}}"
        if isinstance(atom, _Group) and quantifier == "?":
            return _Group([[atom], []], "", True)
        return (self.write(atom, None, None) if isinstance(atom, _Group) else atom) + quantifier

    def _class(self) -> str:
        is_negated = self._peek() == "^"
        caret = self._next() if is_negated else ""
        if is_negated and self._peek() == "]" and "]" not in self._pattern[self._at + 1 :]:
            self._at += 1
            return "(?s:.)"  # in JavaScript
        members: list[str] = []
        while self._peek() != "]" or not members:
            member, low = self._member(is_negated=is_negated, is_in_class=True)
            if low and self._peek() == "-" and self._pattern[self._at + 1 : self._at + 2] != "]":
                self._at += 1
                last, high = self._member(is_negated=is_negated, is_in_class=True)
                if high and high < low:
                    self._fail("a range in the wrong order")
                member += ("-" if high else escaped("-")) + last
            members.append(member)
        self._at += 1
        if not is_negated and any({f"[{narrow}]", f"[^{wide}]"} <= {*members} for narrow, wide in _CLASSES.values()):
            return "(?s:.)"  # as in [\s\S]
        return f"[{caret}{''.join(members)}]"

    def _member(self, *, is_negated: bool, is_in_class: bool) -> tuple[str, str | None]:
        """Reads one character or named class. Returns its new spelling, and the character if it is a single one."""
        if known := self._take(_PROPERTY):
            return known[0], None
        if pair := self._take(_SURROGATES):
            character = bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be")
        elif code := self._take(_CODE):
            if (number := int(code[code.lastindex or 0], 16)) > 0x10FFFF:
                self._fail("a code that is no character")
            character = chr(number)
        elif (character := self._next()) == "\\":
            character = self._next()
            if character.lower() in _CLASSES and character.isascii():
                narrow, wide = _CLASSES[character.lower()]
                ranges = wide if character.isupper() != is_negated else narrow
                return f"[^{ranges}]" if character.isupper() else f"[{ranges}]", None
            if character == "b" and is_in_class:
                character = "\b"
            elif character in _CONTROLS and not (character == "0" and self._peek().isdigit()):
                character = _CONTROLS[character]
            elif character.isascii() and character.isalnum():
                self._fail(f"\\{character}, which is not supported")
        if not character:
            self._fail("a [ that is never closed" if is_in_class else "a \\ with nothing to escape")
        if "\ud800" <= character <= "\udfff":
            self._fail("half of a surrogate pair")
        return escaped(character), character

    def _peek(self) -> str:
        return self._pattern[self._at : self._at + 1]

    def _next(self) -> str:
        character = self._peek()
        self._at += len(character)
        return character

    def _take(self, syntax: re.Pattern[str]) -> re.Match[str] | None:
        if match := syntax.match(self._pattern, self._at):
            self._at = match.end()
        return match

    def _fail(self, found: str) -> NoReturn:
        raise InvalidInputError(self._field, f"has {found}, near character {self._at}")
