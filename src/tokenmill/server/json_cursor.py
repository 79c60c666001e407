"""Walks loosely typed JSON, so that each error names its path in the request."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from tokenmill import validation
from tokenmill.errors import InvalidInputError
from tokenmill.request_memory import check_cancelled

T = TypeVar("T")


@dataclass(frozen=True)
class JsonCursor:
    """Holds a JSON value and its path. A null counts as absent, and a value without a `default` is required."""

    field: str
    value: Any

    def __getitem__(self, key: str) -> "JsonCursor":
        return JsonCursor(f"{self.field}.{key}", self.object().get(key))

    def unwrap(self, key: str) -> "JsonCursor":
        """Returns the object under `key`, or this one if the request left that level out."""
        return self if self[key].value is None else self[key]

    def object(self) -> dict[str, Any]:
        return self._instance(dict, "an object")

    def entries(self, expected: str = "a list") -> Iterator["JsonCursor"]:
        items = self._instance(list, expected)
        return (self._entry(index, item) for index, item in enumerate(items))

    def parts(self, text_type: str) -> Iterator["JsonCursor"]:
        """Returns the parts of a content field. Plain text stands for one part of type `text_type`."""
        if isinstance(self.value, str):
            return iter([JsonCursor(self.field, {"type": text_type, "text": self.value})])
        return iter(()) if self.value is None else self.entries("text or a list")

    def text(self, default: str | None = None) -> str:
        return default if self.value is None and default is not None else self._instance(str, "a string")

    def flag(self) -> bool:
        return self.value is not None and validation.boolean(self.field, self.value)

    def one_of(self, choices: Collection[str], default: str | None = None) -> str:
        return validation.one_of(self.field, default if self.value is None else self.value, choices)

    def refuse(self, expected: str) -> NoReturn:
        if self.value is None:
            raise InvalidInputError(self.field, "is required")
        validation.refuse(self.field, expected, self.value)

    def _entry(self, index: int, item: Any) -> "JsonCursor":
        check_cancelled()
        return JsonCursor(f"{self.field}[{index}]", item)

    def _instance(self, value_type: type[T], expected: str) -> T:
        return self.value if isinstance(self.value, value_type) else self.refuse(expected)
