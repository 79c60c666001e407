"""Every ordinary history and tool, through the published chat templates that llama.cpp's source has."""

import pytest

from tests.support.histories import CASES, CHATS, FIND, USER, chat_format, lost_words, turn_of
from tests.support.llama_cpp import needs_llama_cpp
from tests.support.published import PATHS, transformers_prompt
from tokenmill import InvalidInputError
from tokenmill.api.inputs import Chat

pytestmark = needs_llama_cpp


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

    for effort in ("none", "low", "medium", "max"):
        chat = Chat([USER], reasoning_effort=effort)
        assert not lost_words(form.turn(chat, add_special_tokens=False, max_tokens=2**20).prompt, [USER])

    for messages in (CHATS["plain"], CHATS["a system prompt"]):
        if (expected := transformers_prompt(source, messages)) and not lost_words(expected, messages):
            assert turn_of(form, messages).prompt == expected
