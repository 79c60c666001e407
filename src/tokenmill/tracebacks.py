"""Formats the tracebacks of unexpected failures for the log, and carries them between processes."""

import re
import traceback
from collections.abc import Iterator

from tokenmill.errors import GenerationError

_FROM_FIRST_QUOTE = re.compile(r"""(?<!\w)b?['"].*""", re.DOTALL)
# What these errors quote is a name in the code or a path. Any other may quote a user's text.
_QUOTES_NAMES = (AttributeError, ImportError, NameError, OSError, TypeError)


class RemoteError(GenerationError):
    """Stands for an unexpected failure in another process. Its note holds the traceback from there."""


def as_remote_error(error: BaseException) -> RemoteError:
    """Returns an error that can be pickled and logged with the original's traceback, which pickling would drop."""
    remote = RemoteError(str(error) or repr(error))
    remote.add_note(format_traceback(error))
    return remote


def format_traceback(error: BaseException) -> str:
    """Returns the traceback as Python prints it, but with each message cut where it starts to quote a value."""
    if isinstance(error, RemoteError):
        return "\n".join(error.__notes__)
    text = "".join(traceback.format_exception(error))
    messages = {str(link) for link in _chain(error, set()) if not isinstance(link, _QUOTES_NAMES)}
    for message in sorted(messages, key=len, reverse=True):  # one message may hold another
        text = text.replace(f": {message}", f": {_FROM_FIRST_QUOTE.sub('[left out]', message)}")
    return text.rstrip()


def _chain(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    """Yields an error, and every error that led to it or that it groups."""
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    yield error
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for link in (error.__cause__, error.__context__, *members):
        yield from _chain(link, seen)
