"""Pictures that the user names on the command line or in the terminal."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tokenmill.api.calls import Conversation
from tokenmill.errors import InvalidInputError
from tokenmill.text.messages import Message, text_part


def question(text: str, pictures: Sequence[Path]) -> Message:
    parts = [{"type": "image", "image": path} for path in pictures]
    return {"role": "user", "content": [*parts, text_part(text)] if pictures else text}


@contextmanager
def naming_pictures(messages: str | Conversation) -> Iterator[None]:
    """An error in one names its file, and not its place among the messages."""
    try:
        yield
    except InvalidInputError as error:
        place = re.fullmatch(r"messages\[(\d+)\]\.content\[(\d+)\]\.image", error.field)
        if not place or isinstance(messages, str):
            raise
        path = messages[int(place[1])]["content"][int(place[2])]["image"]
        raise type(error)("image", f"{path} {error.problem}") from None
