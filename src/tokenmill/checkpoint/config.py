"""Gives typed access to a model's settings, with errors that name the file and the key."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from tokenmill import validation
from tokenmill.checkpoint.files import read_json
from tokenmill.errors import InvalidInputError, ModelLoadError

_MAX_SIZE = 2**24

T = TypeVar("T")


@dataclass(frozen=True)
class Config:
    """Holds the settings from one file. A null counts as absent, and a getter without a default requires its key."""

    source: str
    values: Mapping[str, Any]
    asked: set[str] = field(default_factory=set, compare=False, repr=False)  # the keys that have been looked for

    @staticmethod
    def read(path: Path, *, required: bool = True) -> "Config":
        return Config(str(path), read_json(path) if required or path.exists() else {})

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        """Returns a copy with defaults for the keys that are left out. A key that is null stays null."""
        return replace(self, values={**defaults, **self.values})

    def with_values(self, values: Mapping[str, Any]) -> "Config":
        return replace(self, values={**self.values, **values})

    def with_aliases(self, aliases: Mapping[str, str]) -> "Config":
        """Returns a copy in which each missing key has the value of its alias, if that is given."""
        missing = {key: alias for key, alias in aliases.items() if alias in self and key not in self}
        return self.with_values({key: self.get(alias) for key, alias in missing.items()})

    def __contains__(self, key: str) -> bool:
        self.asked.add(key)
        return self.values.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        return self.values[key] if key in self else default

    def checked(self, check: Callable[..., T], key: str, default: object, *arguments: Any, **keywords: Any) -> T:
        """Returns a key's value after one of the checks in `validation`, which also gets the further arguments."""
        value = self.get(key, default)
        if value is None:
            self.fail(f"{key} is missing; add it")
        with self.blamed():
            return check(key, validation.plain_number(value), *arguments, **keywords)

    def size(self, key: str, default: int | None = None, *, low: int = 1, high: int = _MAX_SIZE) -> int:
        return self.checked(validation.integer, key, default, low, high)

    def count(self, key: str, default: int) -> int:
        return self.size(key, default, low=0)

    def positive(self, key: str, default: float | None = None) -> float:
        return self.checked(validation.number, key, default, 0, 1e30, above=True)

    def positives(self, key: str, count: int) -> list[float]:
        return self.numbers(key, count, 0)

    def numbers(self, key: str, count: int, above: float = -1e30) -> list[float]:
        values = self.checked(validation.list_of, key, None, object, f"a list of {count} numbers", count)
        with self.blamed():
            return [validation.number(key, value, above, 1e30, above=True) for value in values]

    def flag(self, key: str, default: bool) -> bool:
        return self.checked(validation.boolean, key, default)

    def choice(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        return self.checked(validation.one_of, key, default, choices)

    def choices(self, key: str, choices: tuple[T, ...], count: int) -> list[T]:
        values = self.checked(validation.list_of, key, None, object, f"a list of {count}", count)
        with self.blamed():
            for value in values:
                if value not in choices:
                    validation.refuse(key, f"a list of {' and '.join(map(str, choices))}", value)
        return values

    def names(self, key: str) -> list[str]:
        return self.checked(validation.list_of, key, [], str, "a list of names")

    def token_ids(self, key: str) -> list[int]:
        """Returns a key's token ids, which may be one id, a list or absent. A negative id also means none."""
        value = self.get(key, [])
        ids = value if isinstance(value, list) else [value]
        with self.blamed():
            return validation.token_ids(key, [i for i in ids if not (isinstance(i, int) and i < 0)])

    def section(self, key: str) -> "Config":
        values: dict[str, Any] = self.checked(validation.instance, key, {}, dict, "an object")
        return Config(f"{self.source}: {key}", values)

    def refuse_if_set(self, keys: Iterable[str], fix: str) -> None:
        for key in keys:
            if self.get(key):
                self.fail(f"{key} is not supported; {fix}")

    def fail(self, problem: str) -> NoReturn:
        raise ModelLoadError(f"{self.source}: {problem}") from None

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Reports an invalid value as an error in this file."""
        try:
            yield
        except InvalidInputError as error:
            self.fail(str(error))
