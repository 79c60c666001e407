"""Builds messages from the images that the user names on the command line or in a chat."""

from collections.abc import Sequence
from pathlib import Path

from tokenmill.api.inputs import Conversation
from tokenmill.text.messages import Message, text_part


def user_message(text: str, images: Sequence[Path]) -> Message:
    """Returns a user's message with the images before the text."""
    parts = [{"type": "image", "image": path} for path in images]
    return {"role": "user", "content": [*parts, text_part(text)] if images else text}


def image_error_labels(messages: str | Conversation) -> dict[str, str]:
    """Maps each image's path within the messages to a label with its file name, for use with `renaming`."""
    return {
        f"messages[{index}].content[{part_index}].image": f"image {part['image']}"
        for index, message in enumerate(() if isinstance(messages, str) else messages)
        if isinstance(message["content"], list)
        for part_index, part in enumerate(message["content"])
        if "image" in part
    }
