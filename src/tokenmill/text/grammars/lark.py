"""Writes grammars in llguidance's Lark syntax."""

import json
import re
from dataclasses import dataclass

ANY_TEXT = "/(?s:.*)/"


@dataclass(frozen=True)
class Source:
    """Holds a Lark expression or grammar, with the constraints on it that Lark cannot express."""

    lark: str
    limits_digits: bool = False  # its numbers are JSON's, and not those of a regex or grammar in the request
    choices: tuple[str, ...] = ()  # the model must be able to write each


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex(pattern: str) -> str:
    """Writes a pattern as a Lark regex. It escapes slashes and line ends, and avoids `//`, which starts a comment."""
    escapes = {"/": r"\/", "\n": r"\n", "\r": r"\r", "": r"\\"}
    inner = re.sub(r"\\?([/\n\r])|\\.|\\()\Z", lambda match: escapes.get(match[1] or match[2], match[0]), pattern)
    return f"/{inner or '(?:)'}/"


class Rules:
    """Collects a grammar's rules and terminals, and gives each distinct expression one name."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}

    def rule(self, expression: str, attributes: str = "") -> str:
        return self._names.setdefault((attributes, expression), f"rule{len(self._names)}")

    def terminal(self, expression: str) -> str:
        return self._names.setdefault(("", f"({expression})"), f"TERMINAL{len(self._names)}")

    def through(self, marker: str) -> str:
        """Returns a rule for any text up to and including the first match of `marker`."""
        return self.rule(self.terminal(f"{ANY_TEXT} ({marker})"), "[lazy]")

    def grammar(self, start: str, *recursive_rules: str) -> str:
        named = (f"{name}{attributes}: {expression}" for (attributes, expression), name in self._names.items())
        return "\n".join([f"start: {start}", *recursive_rules, *named]) + "\n"
