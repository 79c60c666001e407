"""A tool parser is chosen by the call that a template writes, and by the template's markers only if it writes none."""

import pytest

from tests.support.histories import FIND, USER, chat_format, turn_of
from tokenmill.text.output.parsers import REASONING_FORMATS, TOOL_FORMATS

NAME, ARGUMENTS = "{{ call.name }}", "{{ call.arguments | tojson }}"
ENVELOPE = '{"name": "' + NAME + '", "arguments": ' + ARGUMENTS + "}"
KEYWORDS = "{% for key in call.arguments %}{{ key }}={{ call.arguments[key] }}{{ ', ' if not loop.last }}{% endfor %}"
LLAMA_MARKERS = "<|start_header_id|>ipython <|python_tag|>"


def template(call="", mentions=""):
    """Returns a template that writes each call as `call`, and has `mentions` in its preamble."""
    return (
        mentions + " Its own tools: {{ tools | tojson }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
        "{% for call in m.tool_calls or [] %}{% set call = call.function %}" + call + "{% endfor %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )


@pytest.fixture
def turn(tokenizer):
    return lambda source, **options: turn_of(chat_format(source, tokenizer, **options), [USER], [FIND])


@pytest.mark.parametrize(
    ("call", "mentions", "parser"),
    [
        (f"[{NAME}({KEYWORDS})]", LLAMA_MARKERS, "pythonic"),
        (f"[{ENVELOPE}]", LLAMA_MARKERS, "xlam"),
        (f"<function={NAME}>{ARGUMENTS}</function>", LLAMA_MARKERS, "functionary"),
        (ENVELOPE.replace('"arguments"', '"parameters"'), "", "llama3"),
        (ENVELOPE, "Start with functools[", "phi4"),
        (f"<tool_calls>[{ENVELOPE}]</tool_calls>", "<tool_call>", "hunyuan_a13b"),
        (f"<tool_call>\n{ENVELOPE}\n</tool_call>", "<|channel|> [TOOL_CALLS]", "hermes"),
        (f"<tool_call>[{ENVELOPE}]</tool_call>", "", "smollm2"),
        (f"[TOOL_CALLS] [{ENVELOPE}]", "", "mistral"),
    ],
)
def test_the_call_that_a_template_writes_outweighs_its_markers(turn, call, mentions, parser):
    found = turn(template(call, mentions))
    assert found.expected.calls == TOOL_FORMATS[parser]
    assert "Its own tools: [" in found.prompt


@pytest.mark.parametrize(
    "call", [f"<tool_call>{NAME} with {ARGUMENTS}</tool_call>", f"<new:calls><tool_call>{ENVELOPE}</tool_call>"]
)
def test_a_template_whose_call_no_parser_reads_cleanly_gets_our_prompt(turn, call):
    found = turn(template(call))
    assert found.expected.calls == TOOL_FORMATS["smollm2"]
    assert "Its own tools: null" in found.prompt
    assert "You can call these functions" in found.prompt


@pytest.mark.parametrize(
    ("mentions", "tools", "reasoning"),
    [
        ("<|channel|> <tool_call>", "gptoss", "gptoss"),
        ("<|start|><|message|><|eom|><|eot|>", "onyx", "onyx"),
        ("<|tool_call>call: <|channel>thought", "gemma4", "gemma4"),
        ("<tool_call><function=<parameter=</parameter></think>", "qwen3coder", "qwen3"),
        ("[TOOL_CALLS][ARGS][THINK]", "devstral", "mistral"),
        ("[AVAILABLE_TOOLS][/AVAILABLE_TOOLS]", "mistral", None),
        ("<tool_call></tool_call><arg_key></arg_key>\n<arg_value><think>", "glm45", "qwen3"),
        ("<tool_call></tool_call>", "hermes", None),
        ("<think></think> A result is a <response>.", "smollm2", "qwen3"),
        ("", "smollm2", None),
    ],
)
def test_markers_decide_where_a_template_writes_no_call(turn, mentions, tools, reasoning):
    source = template(mentions=mentions)
    expected = turn(source).expected
    assert (expected.calls, expected.reasoning) == (TOOL_FORMATS[tools], REASONING_FORMATS.get(reasoning))
    expected = turn(source, tool_parser="none", reasoning_parser="none").expected
    assert (expected.calls, expected.reasoning) == (None, None)
    assert turn(source, tool_parser="pythonic").expected.calls == TOOL_FORMATS["pythonic"]


def test_a_name_for_two_formats_means_the_one_that_the_template_has(turn):
    newer, older = template(f"[TOOL_CALLS]{NAME}[ARGS]{ARGUMENTS}"), template(f"[TOOL_CALLS][{ENVELOPE}]")
    assert turn(newer, tool_parser="mistral").expected.calls == TOOL_FORMATS["devstral"]
    assert turn(older, tool_parser="mistral").expected.calls == TOOL_FORMATS["mistral"]


@pytest.mark.parametrize("tag", ["ifm|think", "ifm|think_fast"])
def test_reasoning_ends_with_the_tag_that_the_prompt_opened(turn, tag):
    expected = turn(template() + f"<{tag}>\n").expected
    assert (expected.thought, expected.reasoning.close) == ("open", f"</{tag}>")
