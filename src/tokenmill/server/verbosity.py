"""Turns OpenAI's `verbosity` into a sentence of the prompt, since open models have no such setting."""

from typing import Literal

from tokenmill.text.messages import text_part

Verbosity = Literal["low", "medium", "high"]
_INSTRUCTIONS = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}


def with_verbosity(messages: object, verbosity: Verbosity) -> object:
    """Adds the sentence to the first message, where it stays in the prefix cache from turn to turn."""
    if verbosity not in _INSTRUCTIONS:
        return messages
    instruction = _INSTRUCTIONS[verbosity]
    match messages:
        case [dict(first), *others] if isinstance(first.get("content"), str):
            return [first | {"content": f"{first['content']}\n\n{instruction}"}, *others]
        case [dict(first), *others] if isinstance(first.get("content"), list):
            return [first | {"content": [*first["content"], text_part(instruction)]}, *others]
    return messages
