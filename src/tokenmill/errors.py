"""Defines the errors that tokenmill raises. Each message is one line that names the cause and the fix.

A message names an option by its keyword in backticks, such as `max_model_len`, and never by a flag. Each front end
then spells it in its own way, through `tokenmill.spelling`.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


class TokenmillError(Exception):
    """Is the base of every error that tokenmill raises."""


class InvalidInputError(TokenmillError, ValueError):
    """Says that an option, a prompt or a sampling field cannot be used. `field` says which."""

    def __init__(self, field: str, cause: str, fix: str = "") -> None:
        super().__init__(field, cause, fix)
        self.field = field
        self.cause = cause
        self.fix = fix
        self.index: int | None = None  # of the prompt or the conversation, if it was one of a list

    @property
    def problem(self) -> str:
        """Returns the message without the field's name."""
        return f"{self.cause}; {self.fix}" if self.fix else self.cause

    def __str__(self) -> str:
        return ("" if self.index is None else f"item {self.index} of the list: ") + f"{self.field} {self.problem}"


class ContextLengthError(InvalidInputError):
    """Says that a prompt does not fit in the context. It has at least `num_tokens` tokens, and may have `limit`."""

    def __init__(self, field: str, cause: str, fix: str = "", *, num_tokens: int = 0, limit: int = 0) -> None:
        super().__init__(field, cause, fix)
        self.num_tokens = num_tokens
        self.limit = limit


class ModelLoadError(TokenmillError):
    """Says that the model's files, or this machine, do not allow it to be loaded."""


class GenerationError(TokenmillError, RuntimeError):
    """Says that a request was accepted and then could not be finished."""


class OverloadedError(TokenmillError):
    """Says that other requests have taken what this one needs, so that it may succeed if it is sent again."""


@contextmanager
def renaming(names: Mapping[str, str]) -> Iterator[None]:
    """Gives an error's field the name under which the user sent it. The first key that starts the field is replaced."""
    try:
        yield
    except InvalidInputError as error:
        known = next((name for name in names if error.field.startswith(name)), None)
        if known is None:
            raise
        renamed = copy.copy(error)
        renamed.field = error.field.replace(known, names[known], 1)
        raise renamed from None


def how_to_install(extra: str) -> str:
    return f'in a clone, run pip install ".[{extra}]", or add [{extra}] to the name of the wheel'
