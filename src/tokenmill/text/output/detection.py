"""Chooses a model's formats. Its tool format is the one that reads back a call which its chat template wrote."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import takewhile
from os.path import commonprefix
from typing import Any

from tokenmill.errors import InvalidInputError
from tokenmill.text.messages import Message, normalize
from tokenmill.text.output.formats import Expectation, ReasoningFormat, ToolFormat, words
from tokenmill.text.output.parsers import REASONING_FORMATS, TOOL_FORMATS
from tokenmill.text.output.pieces import calls_in
from tokenmill.text.output.scanner import Scanner
from tokenmill.text.output.writing import write_calls

Render = Callable[[Sequence[Message], Mapping[str, Any]], str]

# A model whose format is unknown gets tokenmill's tool prompt, which asks for this one.
_FALLBACK = TOOL_FORMATS["smollm2"]
# To vLLM, each of these names is whichever of two formats the model has.
_SIBLINGS = {"mistral": "devstral", "hy_v3": "hy_v3_preview", "gigachat3": "gigachat3.0", "inkling": "inkling2"}

# Words that no template writes by itself.
_QUESTION, _ANSWER, _NAME, _PLACE = "zqaskqz", "zqsayqz", "zqlookqz", "zqskyqz"

# The first row whose markers are all in the template wins. Those for tools serve only a template that writes no call.
_TOOL_MARKERS = (
    (("<|channel|>",), "gptoss"),
    (("<|start|>", "<|message|>", "<|eom|>", "<|eot|>"), "onyx"),
    (("<|tool_call>call:",), "gemma4"),
    (("<function=", "<parameter=", "</parameter>"), "qwen3coder"),
    (('<param name="',), "minicpm5"),
    (("<|tool_call_start|>",), "lfm2"),
    (("<|tool_list_start|>",), "lfm2"),
    (("<|assistant_tool_call|>",), "lfm2"),
    (("keep_past_thinking",), "lfm2"),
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
    (("<function_calls>",), "olmo3"),
    (("<|tool_call|>",), "granite"),
    (("<tool_call>",), "hermes3"),
    (("<tool_calls>",), "hunyuan_a13b"),
    (("<TOOLCALL>",), "nemotron_json"),
)
_REASONING_MARKERS = (
    (("<|channel>",), "gemma4"),
    (("[THINK]",), "mistral"),
    (("seed:think>",), "seed_oss"),
    (("mm:think>",), "minimax_m3"),
    (("ifm|think",), "k2_horizon"),
    (("think:opensource>",), "hy_v3"),
    (("<|START_THINKING|>", "<|START_TEXT|>"), "cohere_command4"),
    (("<|START_RESPONSE|>",), "cohere_command3"),
    (("<|inner_prefix|>",), "apertus"),
    (("<|open|>", "<|sep|>", "think"), "kimi_k3"),
    (("[BEGIN FINAL RESPONSE]",), "apriel"),
    (("Here is my thought process:",), "granite"),
    (("</think>", "<answer>"), "hunyuan_a13b"),
    (("</think>", f"<response>\n{_ANSWER}"), "ernie45"),
    (("<think></think>", "<response></response>"), "ernie45"),
    (("<think>",), "qwen3"),
    (("</think>",), "qwen3"),
)

_ARGUMENTS = {"place": _PLACE, "count": 7}
_PROPERTIES = {
    "place": {"type": "string", "description": "Where."},
    "count": {"type": "integer", "description": "How often."},
}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": ["place", "count"]}
_TOOL = {"type": "function", "function": {"name": _NAME, "description": "Looks.", "parameters": _SCHEMA}}
_CALL = {"id": "000000000", "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}


@dataclass(frozen=True)
class Formats:
    """Holds the formats of a model's tool calls and reasoning. Each is None if its parser is off."""

    tools: ToolFormat | None
    reasoning: ReasoningFormat | None
    uses_template_tools: bool = True  # false if the template would ask for a format that no parser reads


def choose_formats(source: str, render: Render, tool_parser: str, reasoning_parser: str) -> Formats:
    """Returns the formats that the parsers' names stand for. Those of "auto" come from the chat template."""
    answering = _render_turn(render, {"content": _ANSWER})
    reasoning = REASONING_FORMATS.get(_first_match(_REASONING_MARKERS, source + answering))
    detected = _detect_tool_format(source, render, reasoning, answering)
    if tool_parser == "auto" or (tool_parser in _SIBLINGS and detected == TOOL_FORMATS[_SIBLINGS[tool_parser]]):
        tools: ToolFormat | None = detected or _FALLBACK
    else:
        tools = TOOL_FORMATS.get(tool_parser)

    if tools and tools.reasoning:
        reasoning = tools.reasoning
    elif reasoning_parser != "auto":
        reasoning = REASONING_FORMATS.get(reasoning_parser)
    elif detected and detected.reasoning:
        reasoning = detected.reasoning
    return Formats(tools, reasoning, uses_template_tools=tool_parser != "auto" or detected is not None)


def _first_match(table: Sequence[tuple[tuple[str, ...], str]], source: str) -> str:
    return next((name for markers, name in table if all(marker in source for marker in markers)), "none")


def _detect_tool_format(
    source: str, render: Render, reasoning: ReasoningFormat | None, answering: str
) -> ToolFormat | None:
    """Returns the template's format, or None if it is unknown. `answering` is how it writes a turn without calls."""
    calling = _render_turn(render, {"tool_calls": [_CALL]})
    if _NAME not in calling or _PLACE not in calling:
        return TOOL_FORMATS.get(_first_match(_TOOL_MARKERS, source))
    # The model's output starts where the turns part from the prompt, but not within a marker.
    shared = commonprefix([calling, answering, _render_turn(render, None)])  # noqa: RUF071
    if shared.rfind("<") > shared.rfind(">"):
        shared = shared[: shared.rfind("<")]
    output = calling[len(shared) :]

    def likeness(tool_format: ToolFormat) -> tuple[bool, float]:
        """Ranks formats that all read the call, by whether the template names them and by how they would write it."""
        written = write_calls(tool_format, [(_NAME, _ARGUMENTS)])
        blocks = SequenceMatcher(None, written, output, autojunk=False).get_matching_blocks()
        num_shared = sum(block.size for block in blocks)
        return any(trigger in source for trigger in tool_format.triggers[:1]), 2 * num_shared - len(written)

    candidates = dict.fromkeys(TOOL_FORMATS.values())
    readers = [candidate for candidate in candidates if _reads_back(candidate, reasoning, output, answering)]
    return max(readers, key=likeness, default=None)


def _render_turn(render: Render, fields: Message | None) -> str:
    """Returns what follows a question: a turn with these fields, or else the generation prompt. A refusal is empty."""
    messages = [{"role": "user", "content": _QUESTION}]
    if fields:
        messages.append({"role": "assistant", "reasoning_content": "", **fields})  # some templates demand that key
    try:
        prompt = render(normalize(messages), {"tools": [_TOOL], "add_generation_prompt": not fields})
    except InvalidInputError:
        return ""
    return prompt.rpartition(_QUESTION)[2]


def _reads_back(tool_format: ToolFormat, reasoning: ReasoningFormat | None, output: str, answering: str) -> bool:
    """Says whether a format finds the call, with nothing before it that a turn without calls lacks."""
    expected = Expectation(tool_format.reasoning or reasoning, tool_format, {_NAME: _SCHEMA})
    pieces = Scanner(expected).feed(output, is_last=True)
    before = "".join(piece.text for piece in takewhile(lambda piece: piece.kind != "call", pieces))
    try:
        calls = [(name, json.loads(arguments)) for name, arguments in calls_in(pieces)]
    except ValueError:
        return False
    return calls[:1] == [(_NAME, _ARGUMENTS)] and all(word in answering for word in words(before))
