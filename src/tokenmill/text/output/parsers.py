"""Lists each family's formats for reasoning and tool calls, under the parser names that vLLM and OVMS use."""

from dataclasses import replace

from tokenmill import validation
from tokenmill.text.output.formats import (
    ID,
    KEYED_BY_NAME,
    NAME,
    TYPE,
    Channels,
    Literals,
    ReasoningFormat,
    Tags,
    ToolFormat,
)


def _envelope(opening: str, between: str, closing: str, key: str = "arguments") -> ToolFormat:
    """Describes calls that are JSON objects with a name, and with their arguments under `key`."""
    return ToolFormat(opening, '{"name": "', f'", "{key}": ', "}", between, closing)


def _repeated(opening: str, closing: str, inner: ToolFormat, gap: str = "\n") -> ToolFormat:
    """Describes calls that each stand between their own `opening` and `closing`."""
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
        recipient=r"to=(?P<namespace>functions\.)?(?P<name>[^\s<]+)",
        answer="<|channel|>final<|message|>",
        other_starts=("<|channel|>",),
    ),
)
_ONYX = ReasoningFormat(
    " to=self<|message|>",
    "<|eom|><|start|>assistant",
    channels=Channels("<|start|>", "<|message|>", ("<|eom|>", "<|eot|>"), r"to=self\b", None, " to=user<|message|>"),
)
_SOLAR = ReasoningFormat(
    "<|think|>",
    "<|end|><|begin|>assistant",
    channels=Channels(
        "<|begin|>", "<|content|>", ("<|end|>", "<|calls|>"), r"<\|think\|>", None, "<|content|>", ("<|think|>",)
    ),
)


def _inkling(start: str, end: str) -> ReasoningFormat:
    """Describes Inkling's channels. The prompt writes the first marker in one version, and the model in the next."""
    channels = Channels(
        "<|message_model|>",
        "<|content_text|>",
        ("<|end_message|>", "<|content_model_end_sampling|>"),
        reasoning=r"<\|content_thinking\|>",
        recipient=None,
        answer=start + "<|content_text|>",
        other_bodies=("<|content_thinking|>",),
    )
    return ReasoningFormat(start + "<|content_thinking|>", "<|end_message|>" + end, channels=channels)


def _tagged(tag: str) -> ReasoningFormat:
    return ReasoningFormat(f"<{tag}>", f"</{tag}>")


def _cohere(answer: str) -> ReasoningFormat:
    return ReasoningFormat(
        "<|START_THINKING|>", "<|END_THINKING|>", answer_open=f"<|START_{answer}|>", answer_close=f"<|END_{answer}|>"
    )


_INKLING, _INKLING_2 = _inkling("", "<|message_model|>"), _inkling("<|message_model|>", "")
_THINK_NAMES = "qwen3 lfm2 minicpm5 glm45 glm47 deepseek_v3 deepseek_v4 kimi_k2 ling3 mimo nemotron_v3 poolside_v1"
_UNOPENED_THINK_NAMES = ("deepseek_r1", "holo2", "minimax_m2", "minimax_m2_append_think", "olmo3", "step3", "step3p5")
REASONING_FORMATS = {
    **dict.fromkeys(_THINK_NAMES.split(), THINK),
    **dict.fromkeys(_UNOPENED_THINK_NAMES, replace(THINK, unopened="reasoning")),
    "think_auto": replace(THINK, unopened="reasoning if closed"),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "gemma4": ReasoningFormat("<|channel>thought\n", "<channel|>"),
    **dict.fromkeys(("gptoss", "openai_gptoss"), _HARMONY),
    **dict.fromkeys(("onyx", "muse_glimmer"), _ONYX),
    "seed_oss": _tagged("seed:think"),
    "minimax_m3": _tagged("mm:think"),
    "hy_v3": replace(_tagged("think:opensource"), variants=(THINK,)),
    "k2_horizon": replace(_tagged("ifm|think"), variants=(_tagged("ifm|think_fast"), _tagged("ifm|think_faster"))),
    "hunyuan_a13b": replace(THINK, answer_open="<answer>\n", answer_close="\n</answer>"),
    "ernie45": replace(THINK, answer_open="<response>\n", answer_close="\n</response>"),
    "granite": ReasoningFormat("Here is my thought process:", "Here is my response:"),
    "apriel": ReasoningFormat(
        "Here are my reasoning steps:\n", "[BEGIN FINAL RESPONSE]", answer_close="\n[END FINAL RESPONSE]"
    ),
    "apertus": ReasoningFormat("<|inner_prefix|>", "<|inner_suffix|>"),
    "cohere_command3": _cohere("RESPONSE"),
    "cohere_command4": _cohere("TEXT"),
    "kimi_k3": ReasoningFormat(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        answer_open="<|open|>response<|sep|>",
        answer_close="<|close|>response<|sep|><|close|>message<|sep|>",
    ),
    "solar_open": _SOLAR,
    "inkling": _INKLING,
    "inkling2": _INKLING_2,
}


def _invocations(block: str, prefix: str = "", type_names: tuple[str, str] | None = None) -> ToolFormat:
    """Describes a block of `<invoke name="f">` elements, in which each argument is a `<parameter name="k">`."""
    value_open = f'" string="{TYPE}">' if type_names else '">'
    tags = Tags(f'<{prefix}parameter name="', value_open, f"</{prefix}parameter>\n", type_names=type_names)
    head, tail = f'<{prefix}invoke name="', f"</{prefix}invoke>"
    return ToolFormat(f"<{block}>\n", head, '">\n', tail, "\n", f"\n</{block}>", tags, other_triggers=(head,))


def _glm_calls(gap: str) -> ToolFormat:
    """Describes GLM's calls. Its versions differ in the `gap` between the tags."""
    tags = Tags("<arg_key>", f"</arg_key>{gap}<arg_value>", f"</arg_value>{gap}", guesses_types=False)
    return ToolFormat(head="<tool_call>", neck=gap, tail="</tool_call>", between=gap, arguments=tags)


def _keys_and_values(spelling: str, neck: str) -> ToolFormat:
    """Describes GLM's tags inside a block. `spelling` gives a tag's name from GLM's."""
    block, call, key, value = map(spelling.format, ("tool_calls", "tool_call", "arg_key", "arg_value"))
    tags = Tags(f"<{key}>", f"</{key}>\n<{value}>", f"</{value}>\n", guesses_types=False)
    return ToolFormat(f"<{block}>\n", f"<{call}>", neck, f"</{call}>", "\n", f"\n</{block}>", tags)


def _inkling_calls(reasoning: ReasoningFormat, start: str) -> ToolFormat:
    opening, closing = "<|content_invoke_tool_json|>", "<|end_message|>"
    between = f"{closing}<|message_model|>{NAME}{opening}"
    return ToolFormat(
        opening, '{"name":"', '","args":', "}", between, closing, address=start + NAME, reasoning=reasoning
    )


def _gemma_calls(opening: str, closing: str, quote: str) -> ToolFormat:
    return _repeated(opening, closing, ToolFormat(head="call:", arguments=Literals("{", ":", ",", "}", quote)), "")


_OBJECT = _envelope("", "", "")
_PYTHON = ToolFormat("[", between=", ", closing="]", arguments=Literals("(", "=", ", ", ")"))
_QWEN_XML = ToolFormat(
    head="<function=",
    neck=">\n",
    tail="</function>",
    arguments=Tags("<parameter=", ">\n", "\n</parameter>\n"),
    other_triggers=("<function=",),
)
_HERMES = _repeated("<tool_call>\n", "\n</tool_call>", _OBJECT)
_QWEN_CODER = _repeated("<tool_call>\n", "\n</tool_call>", _QWEN_XML)
_LLAMA = replace(_envelope("", "; ", "", "parameters"), other_triggers=("<|python_tag|>",), leading=("{",))
_ONYX_CALLS = replace(_invocations("atem:function_calls", "atem:"), address=f" to={NAME}<|message|>", reasoning=_ONYX)
_DEEPSEEK = ToolFormat(
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁sep｜>",
    "<｜tool▁call▁end｜>",
    "",
    "<｜tool▁calls▁end｜>",
    other_triggers=("<｜tool▁call▁begin｜>",),
)
TOOL_FORMATS = {
    **dict.fromkeys(("hermes3", "hermes", "qwen3", "qwen3_json", "granite4", "ernie45"), _HERMES),
    "smollm2": _envelope("<tool_call>[", ", ", "]</tool_call>"),
    **dict.fromkeys(("llama3", "llama3_json", "llama4_json"), _LLAMA),
    **dict.fromkeys(("phi4", "phi4_mini_json"), replace(_envelope("functools[", ", ", "]"), leading=("{",))),
    "mistral": replace(_envelope("[TOOL_CALLS][", ", ", "]"), leading=("[",)),
    "devstral": ToolFormat(head="[TOOL_CALLS]", neck="[ARGS]", id_marker="[CALL_ID]"),
    **dict.fromkeys(("qwen3coder", "qwen3_coder", "qwen3_xml", "mimo", "step3p5"), _QWEN_CODER),
    **dict.fromkeys(
        ("gptoss", "openai"),
        ToolFormat(
            head="<|channel|>commentary to=functions.",
            neck=" <|constrain|>json<|message|>",
            between=None,
            trigger="to=functions.",
            reasoning=_HARMONY,
        ),
    ),
    "lfm2": replace(_PYTHON, opening="<|tool_call_start|>[", closing="]<|tool_call_end|>"),
    "gemma4": _gemma_calls("<|tool_call>", "<tool_call|>", '<|"|>'),
    "functiongemma": _gemma_calls("<start_function_call>", "<end_function_call>", "<escape>"),
    "minicpm5": ToolFormat(
        "", '<function name="', '">', "</function>", "\n", "", Tags('<param name="', '">', "</param>")
    ),
    **dict.fromkeys(("onyx", "muse_glimmer"), _ONYX_CALLS),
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
    **dict.fromkeys(("glm45", "ling3"), _glm_calls("\n")),
    **dict.fromkeys(("glm47", "poolside_v1"), _glm_calls("")),
    "kimi_k2": ToolFormat(
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>functions.",
        "<|tool_call_argument_begin|>",
        "<|tool_call_end|>",
        closing="<|tool_calls_section_end|>",
        other_triggers=("<|tool_call_begin|>",),
        numbers_calls=True,
    ),
    "granite": replace(_envelope("<|tool_call|>[", ", ", "]"), other_triggers=("<tool_call>",), leading=("[",)),
    "granite-20b-fc": _repeated("<function_call> ", "", _OBJECT),
    "xlam": replace(_envelope("[", ", ", "]"), other_triggers=("[TOOL_CALLS]", "<tool_call>"), leading=("[",)),
    **dict.fromkeys(("hunyuan_a13b", "jamba", "apriel"), _envelope("<tool_calls>[", ", ", "]</tool_calls>")),
    "minimax": _envelope("<tool_calls>\n", "\n", "\n</tool_calls>"),
    "nemotron_json": _envelope("<TOOLCALL>[", ", ", "]</TOOLCALL>"),
    "longcat": _repeated("<longcat_tool_call>\n", "\n</longcat_tool_call>", _OBJECT),
    "internlm": _repeated("<|action_start|><|plugin|>\n", "<|action_end|>", _OBJECT, ""),
    "gigachat3": replace(_OBJECT, opening="<|function_call|>", between=None),
    "gigachat3.0": replace(_OBJECT, address="<|message_sep|>\n\n", opening="function call<|role_sep|>\n", between=None),
    "apertus": ToolFormat("<|tools_prefix|>[", KEYED_BY_NAME, '": ', "}", ", ", "]<|tools_suffix|>"),
    **dict.fromkeys(
        ("cohere_command3", "cohere_command4"),
        ToolFormat(
            "<|START_ACTION|>[\n    ",
            f'{{"tool_call_id": "{ID}", "tool_name": "',
            '", "parameters": ',
            "}",
            ",\n    ",
            "\n]<|END_ACTION|>",
        ),
    ),
    "command_r": ToolFormat(
        "Action:\n```json\n[\n    ",
        '{\n        "tool_name": "',
        '",\n        "parameters": ',
        "\n    }",
        ",\n    ",
        "\n]```",
    ),
    "functionary": ToolFormat(head="<function=", neck=">", tail="</function>"),
    "olmo3": replace(_PYTHON, opening="<function_calls>", between="\n", closing="</function_calls>"),
    "seed_oss": _repeated(
        "<seed:tool_call>\n",
        "\n</seed:tool_call>",
        replace(_QWEN_XML, arguments=Tags("<parameter=", ">", "</parameter>\n")),
    ),
    "minimax_m2": _invocations("minimax:tool_call"),
    "deepseek_v32": _invocations("｜DSML｜function_calls", "｜DSML｜", ("true", "false")),
    "deepseek_v4": _invocations("｜DSML｜tool_calls", "｜DSML｜", ("true", "false")),
    "step3": ToolFormat(
        "<｜tool_calls_begin｜>",
        '<｜tool_call_begin｜>function<｜tool_sep｜><steptml:invoke name="',
        '">\n',
        "</steptml:invoke><｜tool_call_end｜>",
        closing="<｜tool_calls_end｜>",
        arguments=Tags('<steptml:parameter name="', '">', "</steptml:parameter>\n"),
    ),
    "hy_v3": _keys_and_values("{}:opensource", "<tool_sep:opensource>\n"),
    "hy_v3_preview": _keys_and_values("{}", "<tool_sep>\n"),
    "k2_horizon": _keys_and_values("ifm|{}", "\n"),
    "kimi_k3": ToolFormat(
        "<|open|>tools<|sep|>",
        '<|open|>call tool="',
        f'" index="{ID}"<|sep|>',
        "<|close|>call<|sep|>",
        closing="<|close|>tools<|sep|><|close|>message<|sep|>",
        arguments=Tags('<|open|>argument key="', f'" type="{TYPE}"<|sep|>', "<|close|>argument<|sep|>"),
    ),
    "solar_open": ToolFormat(
        "<|tool_calls|>",
        f"<|tool_call:begin|>{ID}<|tool_call:name|>",
        "<|tool_call:args|>",
        "<|tool_call:end|>",
        other_triggers=("<|tool_call:begin|>",),
        reasoning=_SOLAR,
    ),
    "inkling": _inkling_calls(_INKLING, ""),
    "inkling2": _inkling_calls(_INKLING_2, "<|message_model|>"),
}


def check_names(tool_parser: str, reasoning_parser: str) -> None:
    validation.one_of("tool_parser", tool_parser, ("auto", "none", *TOOL_FORMATS))
    validation.one_of("reasoning_parser", reasoning_parser, ("auto", "none", *REASONING_FORMATS))
