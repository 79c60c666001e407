"""Turns a job into what a pipeline takes: its GenerationConfig and, for a vision model, text and pixels."""

import tempfile
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import openvino
import openvino.opset13 as ops
import openvino_genai as genai

from tokenmill.openvino.messages import Count, Notice, Start, VlmPrompt

# With a template genai adds no special tokens, and without one it does. Ours has been applied already.
VERBATIM_TEMPLATE = "{{ messages[0]['content'] }}"


class GenerationConfigs:
    """Makes each command's GenerationConfig.

    A grammar is tried on an empty model first, since a pipeline compiles it in a step, where a bad one fails every job.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._checked = lru_cache(maxsize=64)(self._check)

    def of(self, command: Start | Count) -> Any:
        if isinstance(command, Count):
            return genai.GenerationConfig(max_new_tokens=1, apply_chat_template=True)
        config = genai.GenerationConfig(**command.config)
        if command.vlm_prompt:
            config.apply_chat_template = not command.vlm_prompt.adds_special_tokens
        if command.tags:
            config.structured_output_config = self._checked(command.tags)
        return config

    def _check(self, tags: str) -> Any:
        config = genai.GenerationConfig(max_new_tokens=1)
        config.structured_output_config = checked = genai.StructuredOutputConfig(structural_tags_config=tags)
        self._empty_model.generate(openvino.Tensor(np.zeros((1, 1), np.int64)), config)
        return checked

    @cached_property
    def _empty_model(self) -> Any:
        inputs = [ops.parameter([-1, -1], np.int64, name=name) for name in ("input_ids", "attention_mask")]
        vocabulary = np.array([len(self._tokenizer.get_vocab())])
        logits = ops.broadcast(np.float32(0), ops.concat([ops.shape_of(inputs[0]), vocabulary], 0))
        logits.output(0).set_names({"logits"})
        model = openvino.Model([logits], [*inputs, ops.parameter([-1], np.int32, name="beam_idx")])
        with tempfile.TemporaryDirectory() as folder:
            openvino.save_model(model, Path(folder, "openvino_model.xml"))
            return genai.LLMPipeline(folder, self._tokenizer, "CPU", ATTENTION_BACKEND="SDPA")


def pixels(vlm_prompt: VlmPrompt) -> list[Any]:
    arrays = (
        np.zeros((image[1], image[0], 3), np.uint8) if isinstance(image, tuple) else np.array(image.open())
        for image in vlm_prompt.images
    )
    return [openvino.Tensor(array[np.newaxis]) for array in arrays]


def length_mismatch(start: Start, tokens: int) -> Notice | None:
    """Returns a warning if OpenVINO's length of a vision prompt is not the one that the engine counted."""
    if tokens == len(start.prompt):
        return None
    return Notice(f"OpenVINO made {tokens} tokens of a prompt that the usage counts as {len(start.prompt)}")
