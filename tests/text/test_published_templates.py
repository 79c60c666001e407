"""Every ordinary history and tool, through the published chat templates that llama.cpp's source has."""

import pytest

from tests.support.converter import LLAMA_CPP
from tests.support.histories import CASES, CHATS, FIND, NAMED_TOKENS, USER, chat_format, lost_words, turn_of
from tokenmill import InvalidInputError

FOLDER = LLAMA_CPP / "models/templates"
NOT_FOR_CHAT = ("-tts", "-ASR", "translate")
PATHS = [path for path in sorted(FOLDER.glob("*.jinja")) if not any(word in path.name for word in NOT_FOR_CHAT)]

pytestmark = pytest.mark.skipif(not PATHS, reason=f"{FOLDER} is missing; benchmarks/setup.sh puts it there")


def transformers_prompt(source, messages, **variables):
    """Returns None where transformers cannot render the chat."""
    from transformers.utils.chat_template_utils import render_jinja_template

    variables |= NAMED_TOKENS
    try:
        return render_jinja_template([messages], chat_template=source, add_generation_prompt=True, **variables)[0][0]
    except Exception:
        return None


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_nothing_is_refused_and_nothing_is_lost(path, tokenizer):
    source = path.read_text()
    if transformers_prompt(source, [USER]) is None and transformers_prompt(source, [USER], tools=[FIND]) is None:
        pytest.skip("the template needs variables of its own")
    form, faults = chat_format(source, tokenizer), {}
    for name, (messages, tools) in CASES.items():
        try:
            faults[name] = lost_words(turn_of(form, messages, tools).prompt, messages, tools)
        except InvalidInputError as error:
            faults[name] = str(error)
    assert {name: fault for name, fault in faults.items() if fault} == {}

    for messages in (CHATS["plain"], CHATS["a system prompt"]):
        if (expected := transformers_prompt(source, messages)) and not lost_words(expected, messages):
            assert turn_of(form, messages).prompt == expected
