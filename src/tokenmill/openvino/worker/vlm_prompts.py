"""Gives a vision pipeline its prompt as text and pixels, which is all that it takes."""

from typing import Any

import numpy as np
import openvino

from tokenmill.openvino.messages import Notice, Start, VlmPrompt

# With a template genai adds no special tokens, and without one it does. Ours has been applied already.
VERBATIM_TEMPLATE = "{{ messages[0]['content'] }}"


def pixels(vlm_prompt: VlmPrompt) -> list[Any]:
    arrays = (
        np.zeros((image[1], image[0], 3), np.uint8) if isinstance(image, tuple) else np.array(image.open())
        for image in vlm_prompt.images
    )
    return [openvino.Tensor(array[np.newaxis]) for array in arrays]


def length_mismatch(start: Start, tokens: int) -> Notice | None:
    if tokens == len(start.prompt):
        return None
    return Notice(f"OpenVINO made {tokens} tokens of a prompt that the usage counts as {len(start.prompt)}")
