"""Implements `continue_final_message`, which ends the prompt inside the last message for the model to go on with."""

import uuid
from collections.abc import Callable, Sequence

from tokenmill.errors import InvalidInputError
from tokenmill.text.messages import REASONING_KEYS, Message

_FIELD = "continue_final_message"


def render_open_ended(render: Callable[[Sequence[Message]], str], messages: Sequence[Message], key: str) -> str:
    """Renders with a unique mark after the last message's `key`, and cuts the prompt at that mark."""
    mark = uuid.uuid4().hex.upper()
    marked: object
    # The space after the mark shows whether the template trims.
    match messages[-1].get(key):
        case str(text):
            marked = f"{text}{mark} "
        case [*others, {"text": str(text)} as part] if key == "content":
            marked = [*others, {**part, "text": f"{text}{mark} "}]
        case _:
            raise InvalidInputError(_FIELD, "needs text to continue, and the last message has none in that field")
    keys = REASONING_KEYS if key in REASONING_KEYS else (key,)
    prompt = render([*messages[:-1], {**messages[-1], **dict.fromkeys(keys, marked)}])
    before, found, after = prompt.rpartition(mark)
    if not found or text.strip() not in before:
        raise InvalidInputError(_FIELD, "cannot be honoured: the chat template drops or rewrites the text to continue")
    # A template may write the message twice.
    return (before if after.startswith(" ") else before.rstrip()).replace(f"{mark} ", "").replace(mark, "")
