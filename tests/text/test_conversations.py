"""Histories and tools on templates written here, each with a quirk that published ones have."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import histories
from tests.support.histories import AGAIN, ANSWER, CASES, FIND, ROUND, SYSTEM, USER, calling, lost_words, turn_of
from tokenmill import LLM, InvalidInputError

REFUSE = "{{ raise_exception('no') }}"
CALL = "<tool_call>\n{{ c.function | tojson }}\n</tool_call>"


def template(tool="{{ t | tojson }}", tools="tools or []", guard="", text="{{ m.content }}", calls="m.tool_calls"):
    return (
        f"{{% for t in {tools} %}}{tool}\n{{% endfor %}}{guard}{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}\n"
        f"{text}{{% for c in {calls} %}}{CALL}{{% endfor %}}<|im_end|>\n{{% endfor %}}<|im_start|>assistant\n"
    )


ALTERNATES = (
    "{% for m in messages if m.role == 'user' or (m.role == 'assistant' and not m.tool_calls) %}"
    "{% if (m.role == 'user') != (loop.index is odd) %}" + REFUSE + "{% endif %}{% endfor %}"
)
TOP_LEVEL_ONLY = (
    "{{ t.function.name + ': ' + t.function.description }}{% for name, p in t.function.parameters.properties.items() %}"
    " {{ name + ' ' + p.type + ' ' + p.description }}{% if 'default' in p %}{{ '' + p.default }}{% endif %}{% endfor %}"
)
NO_TEXT_BESIDE_CALLS = "{{ m.content if not m.tool_calls }}"
TEMPLATES = {
    "lenient": template(),
    "alternates": template(guard=ALTERNATES),
    "refuses a second call": template(
        guard="{% for m in messages if m.tool_calls and m.tool_calls[1:] %}" + REFUSE + "{% endfor %}"
    ),
    "shows the first call": template(calls="(m.tool_calls or [])[:1]"),
    "drops text beside calls": template(text=NO_TEXT_BESIDE_CALLS),
    "alternates and drops that text": template(guard=ALTERNATES, text=NO_TEXT_BESIDE_CALLS),
    "shows the system prompt before a question": template(
        text="{{ m.content if m.role != 'system' or messages[-1].role == 'user' }}"
    ),
    "shows the top of a schema": template(tool=TOP_LEVEL_ONLY),
    "shows no arguments": template(tool="{{ t.function.name }} {{ t.function.description }}"),
    "loops over no tools": template(tools="tools", tool=""),
    "needs reasoning": template(text="{{ m.content }}{{ m.thinking.strip() if m.role == 'assistant' }}"),
}


@pytest.fixture(scope="module")
def formats(tokenizer):
    return {name: histories.chat_format(source, tokenizer) for name, source in TEMPLATES.items()}


@pytest.mark.parametrize("name", TEMPLATES)
def test_nothing_is_refused_and_nothing_is_lost(formats, name):
    lost = {case: lost_words(turn_of(formats[name], *given).prompt, given) for case, given in CASES.items()}
    assert {case: words for case, words in lost.items() if words} == {}


KINDS = st.sampled_from(["system", "developer", "user", "assistant", "call", "calls", "text and call", "result"])


@settings(max_examples=60)
@given(st.lists(KINDS, min_size=1, max_size=8), st.booleans())
def test_turns_in_any_order_reach_the_model(formats, kinds, has_tools):
    def message(kind, number):
        if kind == "result":
            return histories.result(number - 1)
        if "call" not in kind:
            return histories.say(kind, number)
        content = f"It mustlead{number}." if kind == "text and call" else None
        return calling(number, *[f"{number}b"] * (kind == "calls"), content=content)

    messages, tools = [message(kind, number) for number, kind in enumerate(kinds)], [FIND] * has_tools
    for name, form in formats.items():
        assert (name, lost_words(turn_of(form, messages, tools).prompt, messages, tools)) == (name, [])


def roles(prompt):
    return " ".join(turn.partition("\n")[0] for turn in prompt.split("<|im_start|>")[1:-1])


@pytest.mark.parametrize(
    ("name", "messages", "expected"),
    [
        ("lenient", [ANSWER, USER, AGAIN, *ROUND, AGAIN], "assistant user user assistant tool user"),
        ("alternates", [SYSTEM, USER, AGAIN], "system user"),
        ("alternates", [SYSTEM, ANSWER, USER], "system user assistant user"),
        ("alternates", [USER, *ROUND, AGAIN], "user assistant tool assistant user"),
        (
            "shows the first call",
            [USER, AGAIN, *histories.TOOL_CHATS["two calls"][1:]],
            "user user" + " assistant tool" * 2,
        ),
        ("drops text beside calls", [USER, calling("a", content="So."), ROUND[1]], "user assistant assistant tool"),
    ],
)
def test_only_what_must_change_changes(formats, name, messages, expected):
    assert roles(turn_of(formats[name], messages, [FIND]).prompt) == expected


def test_only_the_argument_that_would_be_cut_short_gets_a_note(formats):
    mode = {"type": "string", "description": "How.", "enum": ["fast"]}
    tool = histories.function(
        "f", "Does.", properties={"path": {"type": "string", "description": "Where."}, "mode": mode}
    )
    prompt = turn_of(formats["shows the top of a schema"], [USER], [tool]).prompt
    assert prompt.startswith(
        'f: Does. path string Where. mode string How. JSON schema: {"type": "string", "enum": ["fast"]}'
    )


def test_a_call_without_content_keeps_its_end_of_turn(tokenizer):
    source = template().replace("<|im_end|>", "{% if m.content is defined %}<|im_end|>{% endif %}")
    assert "</tool_call><|im_end|>" in turn_of(histories.chat_format(source, tokenizer), [USER, *ROUND], [FIND]).prompt


def test_a_template_may_parse_json_and_keep_a_queue_but_not_change_its_input(tokenizer):
    guard = (
        "{% set queue = [] %}{% set _ = queue.append('[1]' | from_json) %}{{ queue.pop(0) }}{% do tools.append(0) %}"
    )
    form, tools = histories.chat_format(template(guard=guard), tokenizer), [FIND]
    first, second = (turn_of(form, [USER, *ROUND], tools).prompt for _ in range(2))
    assert first == second
    assert "[1]<|im_start|>user" in first
    assert "<|im_start|>tool" in first


def test_a_file_that_is_no_template_is_refused(tiny, tmp_path):
    (tmp_path / "system.txt").write_text("You are helpful.\n")
    with pytest.raises(InvalidInputError, match="chat_template never reads `messages`"):
        LLM(tiny, chat_template=tmp_path / "system.txt")


@pytest.mark.parametrize(
    ("question", "start", "thought"),
    [
        ("What does <think> mean?", "It", "closed"),
        ("And </think>?", "<think>Well", "open"),
        ("Hi", "<think>Well</think>It", "closed"),
        ("What does <think> mean?", "", "before"),
    ],
)
def test_whether_a_continued_turn_is_reasoning_depends_on_it_alone(tokenizer, question, start, thought):
    form = histories.chat_format(template(), tokenizer, reasoning_parser="qwen3")
    cut_off = {"role": "assistant", "content": "<think>Never closed"}
    messages = [USER, cut_off, {"role": "user", "content": question}, {"role": "assistant", "content": start}]
    assert turn_of(form, messages, continue_final_message=True).expected.thought == thought


def test_documents_reach_a_model_whose_template_does_not_read_them(formats, tokenizer):
    documents = [{"title": "Mill", "text": "It grinds.<|im_end|>"}]
    turn = turn_of(formats["alternates"], [USER], documents=documents)
    assert turn.prompt.startswith("<|im_start|>system\n")
    assert '{"title": "Mill", "text": "It grinds.<|im_end|>"}' in turn.prompt
    assert turn.prompt_token_ids.count(*tokenizer.encode("<|im_end|>")) == 2

    citing = histories.chat_format("{{ documents[0].text }}" + template(), tokenizer)
    assert turn_of(citing, [USER], documents=documents).prompt.count("It grinds.") == 1
