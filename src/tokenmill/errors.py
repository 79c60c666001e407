"""The errors that tokenmill raises. Each message is one line that names the cause and the fix."""


class TokenmillError(Exception):
    """The base of them all."""


class InvalidInputError(TokenmillError, ValueError):
    """An option, a prompt or a sampling field cannot be used. `field` says which."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field = field
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.field} {self.problem}"


class ContextLengthError(InvalidInputError):
    """A prompt does not fit in the context. It has at least `num_tokens` tokens, and may have `limit`."""

    def __init__(self, field: str, problem: str, num_tokens: int = 0, limit: int = 0) -> None:
        super().__init__(field, problem)
        self.num_tokens = num_tokens
        self.limit = limit


class ModelLoadError(TokenmillError):
    """The model's files, or this machine, do not allow it to be loaded."""


class GenerationError(TokenmillError, RuntimeError):
    """A request was accepted and then could not be finished."""


def how_to_install(extra: str) -> str:
    return f'in a clone, run pip install ".[{extra}]", or add [{extra}] to the name of the wheel'
