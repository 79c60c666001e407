"""Parses how long a model stays loaded, as Ollama writes it."""

import math
import re

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"(?:[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
_PART = re.compile(rf"({_NUMBER})({'|'.join(_UNITS)})")
_DURATION = re.compile(rf"([-+]?)(?:({_NUMBER})|(?:{_PART.pattern}){{1,8}})")
_FOR_EVER = 10**9


def parse_duration(value: object) -> float:
    """Returns the seconds in a number, or in text such as 90, 5m or 1h30m. A negative duration is for ever."""
    if isinstance(value, str) and (match := _DURATION.fullmatch(text := value.strip().lower())):
        size = float(match[2] or sum(float(number) * _UNITS[unit] for number, unit in _PART.findall(text)))
        value = -size if match[1] == "-" else size
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError(value)
    return float(value) if 0 <= value < _FOR_EVER else math.inf
