"""Checks the plain values that users give in options, flags and files. Request bodies are left to pydantic.

Each check returns the value as a plain Python type, or raises an InvalidInputError that names the field.
"""

import json
import math
import reprlib
from collections.abc import Collection
from numbers import Integral, Real
from types import UnionType
from typing import Any, NoReturn, TypeVar

from tokenmill.errors import InvalidInputError
from tokenmill.workers import paced

INT32_MAX = 2**31 - 1

T = TypeVar("T")


def refuse(field: str, expected: str, value: object) -> NoReturn:
    raise InvalidInputError(field, f"must be {expected}, not {reprlib.repr(value)}")


def plain_number(value: object) -> object:
    """Returns a whole float, such as 6.0, as the integer that it is in JSON, and any other value unchanged."""
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        return int(value)
    return value


def integer(field: str, value: object, low: int, high: int = INT32_MAX) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        refuse(field, f"an integer from {low} to {high}", value)
    return int(value)


def number(field: str, value: object, low: float, high: float, *, above: bool = False) -> float:
    """Checks that a number is from `low` to `high`. With `above`, `low` itself is refused."""
    minimum = math.nextafter(low, high) if above else low
    if isinstance(value, bool) or not isinstance(value, Real) or not (value <= high and not value < minimum):
        bounds = f"above {low:g} and at most {high:g}" if above else f"from {low:g} to {high:g}"
        refuse(field, f"a number {bounds}", value)
    return float(value)


def instance(field: str, value: T, types: type | UnionType, expected: str) -> T:
    """Checks a value's type. `expected` says it in the user's words, such as "a path"."""
    if not isinstance(value, types):
        refuse(field, expected, value)
    return value


def boolean(field: str, value: object) -> bool:
    return bool(instance(field, value, bool, "true or false"))


def printable(field: str, value: object) -> str:
    if not (isinstance(value, str) and value and value.isprintable()):
        refuse(field, "text", value)
    return value


def list_of(field: str, value: Any, item_type: type, expected: str, length: int | None = None) -> list[Any]:
    """Checks that a list's items have one type, and that there are `length` of them if that is given."""
    is_list = isinstance(value, list | tuple) and length in (None, len(value))
    if not is_list or not all(isinstance(item, item_type) for item in value):
        refuse(field, expected, value)
    return list(value)


def one_of(field: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        refuse(field, f"one of {', '.join(choices)}", value)
    return value


def json_object(field: str, text: str) -> dict[str, Any] | None:
    """Parses a JSON object. Blank text and null give None."""
    try:
        value: dict[str, Any] | None = json.loads(text.strip() or "null")
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(field, f"is not valid JSON ({error})", "mend it") from None
    return instance(field, value, dict | None, "a JSON object")


def token_ids(field: str, value: object, vocab_size: int = INT32_MAX) -> list[int]:
    if isinstance(value, str | bytes | dict) or not isinstance(value, Collection):
        refuse(field, "a list of token ids", value)
    for token in paced(value):
        is_integer = type(token) is int or (isinstance(token, Integral) and not isinstance(token, bool))
        if not is_integer or not 0 <= token < vocab_size:
            refuse(field, f"token ids from 0 to {vocab_size - 1}", token)
    return [int(token) for token in paced(value)]
