"""Spells the fields and options in a message as one front end's users know them."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields

from tokenmill.errors import InvalidInputError
from tokenmill.options import Options

_OPTIONS = [option.name for option in fields(Options)] + ["overwrite"]
_OPTION_IN_TEXT = re.compile(f"`({'|'.join(_OPTIONS)})`")
_FIRST_NAME = re.compile(r"^\w+")


@dataclass(frozen=True)
class Spelling:
    """Holds a front end's names for fields and options."""

    names: Mapping[str, str] = field(default_factory=dict)
    default: Callable[[str], str] | None = None  # spells the other names; without it, they stay as they are

    def explain(self, error: Exception) -> str:
        if not isinstance(error, InvalidInputError):
            return self.options_in(str(error))
        name = _FIRST_NAME.sub(lambda match: self._spell(match[0]) or match[0], error.field)
        return f"{name} {self.options_in(error.problem)}"

    def options_in(self, message: str) -> str:
        return _OPTION_IN_TEXT.sub(lambda match: self._spell(match[1]) or match[0], message)

    def _spell(self, name: str) -> str | None:
        return self.names.get(name) or (self.default(name) if self.default else None)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


FLAGS = Spelling({"kv_cache_memory_bytes": "--kv-cache-memory", "messages": "messages"}, default=flag_of)
