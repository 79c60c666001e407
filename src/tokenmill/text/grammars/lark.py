"""Writes llguidance's Lark."""

import json
import re
from dataclasses import dataclass

ANY_TEXT = "/(?s:.*)/"


@dataclass(frozen=True)
class Source:
    """An expression or a whole grammar, with what Lark cannot say of it."""

    lark: str
    limits_digits: bool = False  # its numbers are JSON's, and not those of a regex or grammar in the request
    choices: tuple[str, ...] = ()  # the model must be able to write each


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex(pattern: str) -> str:
    """For a pattern in llguidance's syntax. Slashes and line ends would close it, and `//` starts a comment."""
    escapes = {"/": r"\/", "\n": r"\n", "\r": r"\r", "": r"\\"}
    inner = re.sub(r"\\?([/\n\r])|\\.|\\()\Z", lambda match: escapes.get(match[1] or match[2], match[0]), pattern)
    return f"/{inner or '(?:)'}/"


class Rules:
    """Gives each distinct expression a name."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}

    def rule(self, expression: str, attributes: str = "") -> str:
        return self._names.setdefault((attributes, expression), f"rule{len(self._names)}")

    def terminal(self, expression: str) -> str:
        return self._names.setdefault(("", f"({expression})"), f"TERMINAL{len(self._names)}")

    def through(self, marker: str) -> str:
        """Any text, up to and with the first match of the expression."""
        return self.rule(self.terminal(f"{ANY_TEXT} ({marker})"), "[lazy]")

    def grammar(self, start: str, *recursive_rules: str) -> str:
        named = (f"{name}{attributes}: {expression}" for (attributes, expression), name in self._names.items())
        return "\n".join([f"start: {start}", *recursive_rules, *named]) + "\n"
