"""Copies what users give into JSON's types, so that a template never holds an object with methods of its own."""

import dataclasses
import json
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from tokenmill.errors import InvalidInputError
from tokenmill.request_memory import check_cancelled

# Templates recurse over values, at several Python frames a level.
MAX_DEPTH = 100


def well_formed(text: str) -> str:
    """Returns the text with each unpaired surrogate replaced by U+FFFD."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def plain_data(field: str, value: object) -> Any:
    """Returns a deep copy of a value in JSON's types, or raises if it cannot have one."""
    check_cancelled()
    try:
        text = json.dumps(value, ensure_ascii=False, default=_as_dict)
        copy = json.loads(well_formed(text))
        if not _is_too_deep(copy):
            return copy
    except (TypeError, ValueError) as error:
        raise InvalidInputError(field, f"must hold only JSON values ({error})") from None
    except RecursionError:
        pass
    raise InvalidInputError(field, f"must not be nested more than {MAX_DEPTH} deep")


class Size(NamedTuple):
    num_characters: int
    num_bytes: int


def size_of(value: object) -> Size:
    """Measures the text in some JSON data, and the memory that a copy of it takes."""
    num_characters = num_bytes = 0
    waiting, seen = [value], set()
    while waiting:
        item = waiting.pop()
        num_bytes += sys.getsizeof(item)
        if isinstance(item, str):
            num_characters += len(item)
        elif isinstance(item, int):
            num_characters += item.bit_length() // 3  # its digits, near enough
        elif isinstance(item, dict | list | tuple) and id(item) not in seen:
            check_cancelled()
            seen.add(id(item))
            waiting += [*item, *item.values()] if isinstance(item, dict) else item
    return Size(num_characters, num_bytes)


def _as_dict(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if hasattr(value, "model_dump"):  # the openai SDK returns pydantic models
        return value.model_dump()
    raise TypeError(f"found a value of type {type(value).__name__}")


def _is_too_deep(value: object) -> bool:
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item.values() if isinstance(item, dict) else item for item in level if type(item) in (dict, list)]
        if not containers:
            return False
        level = [child for container in containers for child in container]
    return True
