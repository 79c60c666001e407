"""The calls and the reasoning that published chat templates write, read back by the parsers chosen for them."""

import re

from tests.support.histories import NAMED_TOKENS, chat_format, function, turn_of
from tests.support.llama_cpp import needs_llama_cpp
from tests.support.published import PATHS
from tests.support.scanning import parsed
from tokenmill import InvalidInputError
from tokenmill.checkpoint.config import Config
from tokenmill.text.messages import normalize
from tokenmill.text.output.formats import words
from tokenmill.text.output.parsers import TOOL_FORMATS
from tokenmill.text.templates.chat_template import ChatTemplate

pytestmark = needs_llama_cpp

ARGUMENTS = {"city": 'Old "Tromsø"', "days": 3, "exact": True, "code": "007", "hours": [6, 18], "units": {"wind": "kn"}}
KINDS = {"city": "string", "days": "integer", "exact": "boolean", "code": "string", "hours": "array", "units": "object"}
PROPERTIES = {key: {"type": kind, "description": "Some."} for key, kind in KINDS.items()}
PROPERTIES["hours"]["items"] = {"type": "integer"}
PROPERTIES["units"]["additionalProperties"] = {"type": "string"}
TOOL = function("get_weather", "Tells the weather.", properties=PROPERTIES, required=["city"])
QUESTION = {"role": "user", "content": "Is it cold?"}
UNREAD = {"MiniMax-M3", "meetkai-functionary-medium-v3.2"}  # these get our prompt in place of their own
# The tokens that end a turn, which the engine does not pass on to a parser.
TURN_END = re.compile(
    r"<\|(im_end|END_OF_TURN_TOKEN|ifm\|im_end|end_of_msg|end_of_text|role_end|eo[mt]_id)\|>|<\|tool_response>|\[e~\["
    r"|<(/s|/assistant|seed:eos|end_of_sentence|sep|SPECIAL_12|turn\||｜end▁of▁sentence｜|｜hy_eos:opensource｜)>"
    r"|<\|START_OF_TURN_TOKEN\|>|<\|message_sep\|>\n\n$|\n<\|end\|>\n"
)


def written_turn(source, **fields):
    """Returns the assistant's turn that a template writes, without the markers that its generation prompt has."""
    template = ChatTemplate(Config("test", {"chat_template": source}), NAMED_TOKENS)
    messages = normalize([QUESTION, {"role": "assistant", "reasoning_content": ""} | fields])
    variables = {"tools": [TOOL], "reasoning_effort": "high"}
    try:
        prompt = template.render(messages[:1], variables)
        written = template.render(messages, variables | {"add_generation_prompt": False})
    except InvalidInputError:
        return ""
    prompt, written = (text.rpartition(QUESTION["content"])[2] for text in (prompt, written))
    for word in words(prompt):
        if written.lstrip().startswith(word):
            written = written.lstrip().removeprefix(word)
    return TURN_END.split(written)[0]


def written_call(path):
    call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "get_weather", "arguments": ARGUMENTS}}
    written = written_turn(path.read_text(), tool_calls=[call])
    return written if "Troms" in written else None


def test_the_call_that_a_template_writes_is_read_back(tokenizer):
    results, unread = {}, set()
    for path in PATHS:
        if output := written_call(path):
            turn = turn_of(chat_format(path.read_text(), tokenizer), [QUESTION], [TOOL])
            if "You can call these functions" in turn.prompt and turn.expected.calls == TOOL_FORMATS["smollm2"]:
                unread.add(path.stem)
            else:
                results[path.stem] = parsed(turn.expected, output)
    right = ("", "", [("get_weather", ARGUMENTS)])
    assert {name: result for name, result in results.items() if result != right} == {}
    assert unread == UNREAD
    assert len(results) >= 56


def test_the_reasoning_that_a_template_writes_is_told_from_its_answer(tokenizer):
    results = {}
    for path in PATHS:
        output = written_turn(source := path.read_text(), reasoning_content="Hmm.", content="Cold.")
        if "Hmm." in output:
            expected = turn_of(chat_format(source, tokenizer), [QUESTION], [TOOL], reasoning_effort="high").expected
            results[path.stem] = tuple(text.strip() for text in parsed(expected, output)[:2])
    assert {name: result for name, result in results.items() if result != ("Hmm.", "Cold.")} == {}
    assert len(results) >= 25
