"""Builds messages from the images that the user names on the command line or in a chat."""

from collections.abc import Sequence
from pathlib import Path

from tokenmill.api.inputs import Conversation
from tokenmill.text.messages import Message, text_part


def question(text: str, images: Sequence[Path]) -> Message:
    parts = [{"type": "image", "image": path} for path in images]
    return {"role": "user", "content": [*parts, text_part(text)] if images else text}


def image_names(messages: str | Conversation) -> dict[str, str]:
    """Maps each image's field to its file, which says more in an error than its place among the messages."""
    return {
        f"messages[{index}].content[{part_index}].image": f"image {part['image']}"
        for index, message in enumerate(() if isinstance(messages, str) else messages)
        if isinstance(message["content"], list)
        for part_index, part in enumerate(message["content"])
        if "image" in part
    }
