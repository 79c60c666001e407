"""Which formats a model uses, from the options or else from its chat template's text."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenmill import validation
from tokenmill.text.messages import Message
from tokenmill.text.output.formats import REASONING_FORMATS, TOOL_FORMATS, ReasoningFormat, ToolFormat

Render = Callable[[Sequence[Message], Mapping[str, Any]], str]

# The first row whose markers are all in the template wins.
_TOOL_SIGNS = (
    (("<|channel|>",), "gptoss"),
    (("<|start|>", "<|message|>", "<|eom|>", "<|eot|>"), "onyx"),
    (("<|tool_call>call:",), "gemma4"),
    (("<function=", "<parameter=", "</parameter>"), "qwen3coder"),
    (('<param name="',), "minicpm5"),
    *(((sign,), "lfm2") for sign in ("<|tool_call_start|>", "<|assistant_tool_call|>", "keep_past_thinking")),
    (("functools",), "phi4"),
    (("<|tool|>", "<|/tool|>"), "phi4"),
    (("[TOOL_CALLS]", "[ARGS]"), "devstral"),
    (("[TOOL_CALLS]",), "mistral"),
    (("[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"), "mistral"),
    (("<|python_start|>",), "llama4_pythonic"),
    (("<|python_tag|>",), "llama3"),
    (("<|start_header_id|>", "ipython"), "llama3"),
    (("<｜tool▁calls▁begin｜>", "```json"), "deepseek_v3"),
    (("<｜tool▁calls▁begin｜>",), "deepseek_v31"),
    (("<|tool_calls_section_begin|>",), "kimi_k2"),
    (("</arg_key><arg_value>",), "glm47"),
    (("<arg_key>",), "glm45"),
    (("<function_call>",), "granite-20b-fc"),
    (("<|tool_call|>",), "granite"),
    (("<tool_call>",), "hermes3"),
    ((), "smollm2"),  # any other model gets a prompt of ours, which asks for this
)
_REASONING_SIGNS = (("<|channel>", "gemma4"), ("[THINK]", "mistral"), ("<think>", "qwen3"), ("</think>", "qwen3"))


@dataclass(frozen=True)
class Formats:
    tools: ToolFormat | None
    reasoning: ReasoningFormat | None
    is_templates_own: bool = True  # if not, what the template says of tools would ask for a format that is not read


def check_names(tool_parser: str, reasoning_parser: str) -> None:
    validation.one_of("tool_parser", tool_parser, ("auto", "none", *TOOL_FORMATS))
    validation.one_of("reasoning_parser", reasoning_parser, ("auto", "none", *REASONING_FORMATS))


def choose_formats(template: str, render: Render, tool_parser: str, reasoning_parser: str) -> Formats:
    detected = next(name for signs, name in _TOOL_SIGNS if all(sign in template for sign in signs))
    # To vLLM, "mistral" is whichever of the two the model's tokenizer implies.
    is_detected = tool_parser == "auto" or (tool_parser, detected) == ("mistral", "devstral")
    tools = TOOL_FORMATS.get(detected if is_detected else tool_parser)
    if tools and tools.reasoning:
        return Formats(tools, tools.reasoning)
    is_own = not (is_detected and detected == "smollm2")
    if reasoning_parser != "auto":
        return Formats(tools, REASONING_FORMATS.get(reasoning_parser), is_own)
    name = next((name for sign, name in _REASONING_SIGNS if sign in template), "none")
    return Formats(tools, TOOL_FORMATS[detected].reasoning or REASONING_FORMATS.get(name), is_own)
