import pytest

from tests.support.checkpoints import SMOL, edit_json
from tokenmill import LLM, InvalidInputError, SamplingParams

ONE = SamplingParams(max_tokens=1)
MESSAGES = [
    {"role": "system", "content": "Be <brief> & kind."},
    {"role": "user", "content": "Café?"},
    {"role": "assistant", "content": "Oui."},
    {"role": "user", "content": "{{ 1 + 1 }}"},
]
TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if loop.index > limit %}{% break %}{% endif %}
    {% generation %}{{ message | tojson(indent=1) }}{% endgeneration %}
{% endfor %}
{% if tools is none and add_generation_prompt %}{{ strftime_now("%%") }}{{ eos_token }}{% endif %}
"""


def render(model, messages=MESSAGES, variables=None, **options):
    with LLM(model, **options) as llm:
        return llm.chat(messages, ONE, chat_template_kwargs=variables)[0].prompt


def test_prompts_equal_those_of_transformers(smol, folder):
    from transformers import AutoTokenizer

    expected = AutoTokenizer.from_pretrained(SMOL).apply_chat_template(MESSAGES, add_generation_prompt=True)
    assert smol.chat(MESSAGES, ONE)[0].prompt_token_ids == expected["input_ids"]

    (folder / "chat_template.jinja").write_text(TEMPLATE)
    theirs = AutoTokenizer.from_pretrained(folder)
    expected = theirs.apply_chat_template(MESSAGES, add_generation_prompt=True, tokenize=False, limit=4)
    assert render(folder, variables={"limit": 4}) == expected


def test_a_tokenizer_config_option_replaces_the_template(folder, tmp_path):
    (folder / "chat_template.jinja").write_text("own")
    templates = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": "{{ eos_token }}!"}]
    edit_json(tmp_path / "other.json", chat_template=templates)
    assert render(folder, tokenizer_config=tmp_path / "other.json") == "<|im_end|>!"


def test_content_may_be_parts_or_null(smol):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": None}]
    assert "user\na\nb<|im_end|>\n<|im_start|>assistant\n<|im_end|>" in smol.chat(messages, ONE)[0].prompt


def test_a_developer_turn_replaces_the_default_system_prompt(smol):
    messages = [{"role": "developer", "content": "Answer in Dutch."}, {"role": "user", "content": "Hello"}]
    assert smol.chat(messages, ONE)[0].prompt.startswith("<|im_start|>system\nAnswer in Dutch.<|im_end|>")


@pytest.mark.parametrize(
    ("messages", "field"),
    [
        ([], "messages"),
        ("Hi", "messages"),
        (["Hi"], "messages[0]"),
        ([{"content": "Hi"}], "messages[0].role"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "messages[0].content[0].image_url"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], "messages[0].content[0].type"),
    ],
)
def test_bad_messages_are_refused(smol, messages, field):
    with pytest.raises(InvalidInputError) as caught:
        smol.chat(messages)
    assert caught.value.field == field


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has none"),
        ("{% break %}", "does not compile"),
        ("{% if %}", "does not compile"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
    ],
)
def test_a_bad_template_fails_only_chat(folder, template, message):
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    with LLM(folder) as llm:
        with pytest.raises(InvalidInputError, match=message):
            llm.chat(MESSAGES)
        assert llm.generate("Hi", ONE)[0].outputs[0].token_ids
