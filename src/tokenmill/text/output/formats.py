"""How each model family writes tool calls and reasoning. The scanner, the grammars and the prompts all follow these."""

import re
from dataclasses import dataclass, replace


def words(text: str) -> tuple[str, ...]:
    """The markers of a piece of framing. In a model's output, white space between them does not count."""
    return tuple(word for part in re.split(r"(?<=[>\]\n])", text) if (word := part.strip()))


@dataclass(frozen=True)
class Tags:
    """Each argument is `key_open` KEY `value_open` VALUE `value_close`. Strings are bare, so the schema types them."""

    key_open: str
    value_open: str
    value_close: str
    guesses_types: bool = True  # of arguments that the schema does not know


@dataclass(frozen=True)
class Literals:
    """The arguments are `open` KEY `assign` VALUE, separated by commas, and then `close`."""

    open: str
    assign: str
    comma: str
    close: str
    raw_quote: str | None = None  # quotes a string that has no escapes; keys are then bare at every depth


@dataclass(frozen=True)
class Channels:
    """The output is a series of messages, each a header, `body` and text."""

    start: str
    body: str
    ends: tuple[str, ...]
    reasoning: str  # patterns for a header
    recipient: str | None
    answer: str  # the header of an answer


@dataclass(frozen=True)
class ReasoningFormat:
    open: str
    close: str
    # Without an opening marker in the prompt or the output, text is an answer, is reasoning, or is so if it is closed.
    unopened: str = "answer"
    channels: Channels | None = None


@dataclass(frozen=True)
class ToolFormat:
    """Calls are `opening` CALL `between` CALL `closing`, and a call is `head` NAME `neck` ARGUMENTS `tail`."""

    opening: str = ""
    head: str = ""
    neck: str = ""
    tail: str = ""
    between: str | None = ""  # None where there is only one call
    closing: str = ""
    arguments: Tags | Literals | None = None  # None for JSON
    other_triggers: tuple[str, ...] = ()
    leading: tuple[str, ...] = ()  # these start a call only at the start of an answer, and only to a known tool
    numbers_calls: bool = False  # the name is followed by a colon and a count, and is the call's id
    id_marker: str | None = None  # it may follow the name, and is followed by the call's id
    address: str = ""  # the header of a message with calls
    reasoning: ReasoningFormat | None = None  # that it cannot do without

    @property
    def is_envelope(self) -> bool:
        """A call is one JSON object, with the name in it."""
        return self.head.startswith("{")

    @property
    def triggers(self) -> tuple[str, ...]:
        first = words(self.opening or ("" if self.is_envelope else self.head))[:1]
        return tuple(word for word in (*first, *self.other_triggers) if word not in self.leading)


def _envelope(opening: str, between: str, closing: str, key: str = "arguments") -> ToolFormat:
    return ToolFormat(opening, '{"name": "', f'", "{key}": ', "}", between, closing)


def _repeated(opening: str, closing: str, inner: ToolFormat, gap: str = "\n") -> ToolFormat:
    return replace(inner, opening=opening, between=closing + gap + opening, closing=closing)


THINK = ReasoningFormat("<think>", "</think>")
_HARMONY = ReasoningFormat(
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    channels=Channels(
        "<|start|>",
        "<|message|>",
        ("<|end|>", "<|call|>", "<|return|>"),
        reasoning=r"<\|channel\|>\s*analysis",
        recipient=r"to=(?:functions\.)?([^\s<]+)",
        answer="<|channel|>final<|message|>",
    ),
)
_ONYX = ReasoningFormat(
    " to=self<|message|>",
    "<|eom|><|start|>assistant",
    channels=Channels("<|start|>", "<|message|>", ("<|eom|>", "<|eot|>"), r"to=self\b", None, " to=user<|message|>"),
)
REASONING_FORMATS = {
    **dict.fromkeys(("qwen3", "lfm2", "minicpm5", "glm45"), THINK),
    "deepseek_r1": replace(THINK, unopened="reasoning"),
    "think_auto": replace(THINK, unopened="reasoning if closed"),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "gemma4": ReasoningFormat("<|channel>thought\n", "<channel|>"),
    **dict.fromkeys(("gptoss", "openai_gptoss"), _HARMONY),
    "onyx": _ONYX,
}

_OBJECT = _envelope("", "", "")
_PYTHON = ToolFormat("[", between=", ", closing="]", arguments=Literals("(", "=", ", ", ")"))
_QWEN_XML = ToolFormat(
    head="<function=",
    neck=">\n",
    tail="</function>",
    arguments=Tags("<parameter=", ">\n", "\n</parameter>\n"),
    other_triggers=("<function=",),
)
_GLM = ToolFormat(head="<tool_call>", tail="</tool_call>")
_DEEPSEEK = ToolFormat(
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁sep｜>",
    "<｜tool▁call▁end｜>",
    "",
    "<｜tool▁calls▁end｜>",
)
TOOL_FORMATS = {
    **dict.fromkeys(("hermes3", "hermes", "qwen3", "granite4"), _repeated("<tool_call>\n", "\n</tool_call>", _OBJECT)),
    "smollm2": _envelope("<tool_call>[", ", ", "]</tool_call>"),
    **dict.fromkeys(
        ("llama3", "llama3_json", "llama4_json"),
        replace(_envelope("", "; ", "", "parameters"), other_triggers=("<|python_tag|>",), leading=("{",)),
    ),
    **dict.fromkeys(("phi4", "phi4_mini_json"), _envelope("functools[", ", ", "]")),
    "mistral": replace(_envelope("[TOOL_CALLS][", ", ", "]"), leading=("[",)),
    "devstral": ToolFormat(head="[TOOL_CALLS]", neck="[ARGS]", id_marker="[CALL_ID]"),
    **dict.fromkeys(
        ("qwen3coder", "qwen3_coder", "qwen3_xml", "mimo", "step3p5"),
        _repeated("<tool_call>\n", "\n</tool_call>", _QWEN_XML),
    ),
    **dict.fromkeys(
        ("gptoss", "openai"),
        ToolFormat(
            head="<|channel|>commentary to=functions.",
            neck=" <|constrain|>json<|message|>",
            between=None,
            reasoning=_HARMONY,
        ),
    ),
    "lfm2": replace(_PYTHON, opening="<|tool_call_start|>[", closing="]<|tool_call_end|>"),
    "gemma4": _repeated(
        "<|tool_call>", "<tool_call|>", ToolFormat(head="call:", arguments=Literals("{", ":", ",", "}", '<|"|>')), ""
    ),
    "minicpm5": ToolFormat(
        "", '<function name="', '">', "</function>", "\n", "", Tags('<param name="', '">', "</param>")
    ),
    "onyx": ToolFormat(
        "<atem:function_calls>\n",
        '<atem:invoke name="',
        '">\n',
        "</atem:invoke>",
        "\n",
        "\n</atem:function_calls>",
        Tags('<atem:parameter name="', '">', "</atem:parameter>\n"),
        address=" to={name}<|message|>",
        reasoning=_ONYX,
    ),
    "pythonic": replace(_PYTHON, leading=("[",)),
    "llama4_pythonic": replace(_PYTHON, opening="<|python_start|>[", closing="]<|python_end|>", leading=("[",)),
    "deepseek_v3": replace(
        _DEEPSEEK,
        head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
        neck="\n```json\n",
        tail="\n```<｜tool▁call▁end｜>",
        between="\n",
    ),
    "deepseek_v31": _DEEPSEEK,
    "glm45": replace(
        _GLM, neck="\n", between="\n", arguments=Tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n", False)
    ),
    "glm47": replace(_GLM, arguments=Tags("<arg_key>", "</arg_key><arg_value>", "</arg_value>", False)),
    "kimi_k2": ToolFormat(
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>functions.",
        "<|tool_call_argument_begin|>",
        "<|tool_call_end|>",
        closing="<|tool_calls_section_end|>",
        numbers_calls=True,
    ),
    "granite": replace(_envelope("<|tool_call|>[", ", ", "]"), other_triggers=("<tool_call>",), leading=("[",)),
    "granite-20b-fc": _repeated("<function_call> ", "", _OBJECT),
}
