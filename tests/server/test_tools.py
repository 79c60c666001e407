"""Tool calls, reasoning and structured output in the chat API."""

import json

import jsonschema
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.support.commands import tokenmill
from tests.support.serving import NAME, ThreadedServer, answer, refusal, text_of
from tokenmill import LLM

HI = [{"role": "user", "content": "Good morning"}]
TEMPLATE = (
    "{% if tools %}<tools>{{ tools | tojson }}</tools> Use <tool_call></tool_call>.{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
    "{% if opens %}<think>\n{% endif %}{% if enable_thinking is false %}<think></think>{% endif %}"
)
OPTIONS = {"chat_template": TEMPLATE}
SWITCH = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}},
    "required": ["on"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "switch", "schema": SWITCH}}


def tool(name, parameters=None, **rest):
    return {"type": "function", "function": {"name": name, "parameters": parameters or {"properties": {}}} | rest}


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>\n'


TOOLS = [tool("lamp", SWITCH), tool("bell")]


def both_ways(server, **fields):
    """The choices of a whole answer, once they are seen to equal what the SDK builds from a stream."""

    def essence(choice):
        message = choice.message
        calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
        assert len({call.id for call in message.tool_calls or ()}) == len(calls)
        return getattr(message, "reasoning_content", ""), message.content or "", calls, choice.finish_reason

    fields = {"model": NAME, "messages": HI, "temperature": 0} | fields
    state = ChatCompletionStreamState()
    for chunk in server.sdk.chat.completions.create(stream=True, **fields):
        state.handle_chunk(chunk)
    whole = list(map(essence, server.sdk.chat.completions.create(**fields).choices))
    assert whole == list(map(essence, state.current_completion_snapshot.choices))
    return whole


def prompt_of(server, **fields):
    tokens = answer(server.http.post("/tokenize", json={"messages": HI} | fields))["tokens"]
    return answer(server.http.post("/detokenize", json={"tokens": tokens}))["prompt"]


def test_parallel_calls_keep_apart(scripted_server):
    output = call("add", '{"n":1}') + call("add", '{"n":2}') + '<tool_call>{"name": "now"}</tool_call>'
    server = scripted_server("<think>Hm.</think>Sure.\n" + output, options=OPTIONS)
    calls = [("add", '{"n":1}'), ("add", '{"n":2}'), ("now", "{}")]
    assert both_ways(server, tools=TOOLS) == [("Hm.", "Sure.", calls, "tool_calls")]
    assert both_ways(server, tools=TOOLS, parallel_tool_calls=False)[0][2] == calls[:1]
    assert (
        both_ways(server)
        == both_ways(server, tools=TOOLS, tool_choice="none")
        == [("Hm.", "Sure.\n" + output, [], "stop")]
    )
    message = answer(server.chat(HI, tools=TOOLS))["choices"][0]["message"]
    assert message["reasoning"] == message["reasoning_content"]


def test_interleaved_choices_each_keep_their_own_call(scripted_server):
    server = scripted_server("No", call("lamp", '{"on": true}'), call("bell", '{"times": "🦦🦦"}'), options=OPTIONS)
    calls = [calls for _, _, calls, _ in both_ways(server, tools=TOOLS, n=3)]
    assert calls == [[], [("lamp", '{"on": true}')], [("bell", '{"times": "🦦🦦"}')]]


def test_a_call_that_is_cut_off_ends_in_length(scripted_server, tokenizer):
    whole = call("bell", "{}")
    server = scripted_server(whole + call("lamp", '{"on": true}'), options=OPTIONS)
    limit = len(tokenizer.encode(whole + '<tool_call>\n{"name": "lamp", "arguments": {"on'))
    assert both_ways(server, tools=TOOLS, max_tokens=limit) == [("", "", [("bell", "{}"), ("lamp", '{"on')], "length")]


def test_special_markers_reach_the_parser_and_other_special_tokens_do_not(scripted_server, folder):
    saved = (folder / "tokenizer.json").read_text()
    (folder / "tokenizer.json").write_text(saved.replace('"<gh_stars>"', '"[TOOL_CALLS]"'))
    server = scripted_server(
        '<reponame>Yes<gh_stars>[{"name": "bell"}]', options={"model": folder, "tool_parser": "mistral"}
    )
    assert both_ways(server, tools=TOOLS, messages=HI) == [("", "Yes", [("bell", "{}")], "tool_calls")]


def test_tools_reach_the_template_as_they_were_sent(scripted_server):
    schema = {"z": {"anyOf": [{"const": 1}, True]}, "a": {"type": ["integer", "null"], "b": {"c": {"d": {}}}}}
    tools = [tool("é", {"type": "object", "properties": schema})]
    assert f"<tools>{json.dumps(tools, ensure_ascii=False)}</tools>" in prompt_of(
        scripted_server("x", options=OPTIONS), tools=tools
    )


def test_a_template_that_knows_no_tools_is_given_them_in_words(scripted_server):
    calls = [
        {"id": "1", "type": "function", "function": {"name": "lamp", "arguments": text}}
        for text in ('{"on":true}', '{"on":')
    ]
    results = [{"role": "tool", "tool_call_id": "1", "content": text} for text in ("Lit.", "Broken.")]
    messages = [{"role": "system", "content": "Be brief."}, *HI, {"role": "assistant", "tool_calls": calls}, *results]
    prompt = prompt_of(scripted_server("x"), messages=messages, tools=TOOLS)
    assert prompt.startswith("<|im_start|>system\nBe brief.\n\n")
    assert json.dumps(TOOLS) in prompt
    assert 'assistant\n<tool_call>[{"name": "lamp", "arguments": {"on": true}}, {"name": "lamp"' in prompt
    results = "user\nThe function returned:\nLit.\nThe function returned:\nBroken."
    assert f"{results}\n\nIf you need no other function" in prompt  # without which small models repeat the call
    assert f"{results}\nHm?<|im_end|>" in prompt_of(
        scripted_server("x"), messages=[*messages, {"role": "user", "content": "Hm?"}], tools=TOOLS
    )


def test_so_is_one_whose_format_no_parser_reads(scripted_server):
    server = scripted_server("x", options={"chat_template": TEMPLATE.replace("tool_call>", "act>")})
    prompt = prompt_of(server, tools=TOOLS)
    assert ("<act>" in prompt, "<tool_call>[" in prompt) == (False, True)


def test_tool_choice_is_enforced_and_the_loop_goes_on(smol_server):
    [(_, text, calls, reason)] = both_ways(smol_server, tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    assert (text, len(calls), reason) == ("", 1, "tool_calls")
    asked = {"model": NAME, "tools": TOOLS, "temperature": 0, "max_tokens": 40}
    named = {"type": "function", "function": {"name": "lamp"}}
    message = smol_server.sdk.chat.completions.create(messages=HI, tool_choice=named, **asked).choices[0].message
    [made] = message.tool_calls
    assert (made.function.name, message.content) == ("lamp", None)
    jsonschema.validate(json.loads(made.function.arguments), SWITCH)
    messages = [*HI, message, {"role": "tool", "tool_call_id": made.id, "content": "The lamp is lit."}]
    [(_, text, calls, _)] = both_ways(smol_server, messages=messages, tool_choice="none", **asked)
    assert (bool(text), calls) == (True, [])


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "door"}}}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "sometimes"}, "tool_choice"),
        ({"tools": TOOLS * 2}, "tools[2].function.name"),
        ({"tools": [tool("two words")]}, "tools[0].function.name"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        (
            {"tools": [tool("f", {"properties": {"a": {"$ref": "#/absent"}}}, strict=True)]},
            "tools[0].function.parameters",
        ),
        ({"reasoning_effort": "heroic"}, "reasoning_effort"),
        ({"response_format": FORMAT, "structured_outputs": {"regex": "a"}}, "response_format"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
    ],
)
def test_what_cannot_be_honoured_is_refused(scripted_server, fields, param):
    assert refusal(scripted_server("x").chat(HI, stream=True, **fields))["param"].startswith(param)


def test_an_unknown_parser_fails_at_the_start_with_the_list(tiny):
    done = tokenmill("serve", tiny, "--port", "0", "--tool-call-parser", "hermit")
    assert done.returncode == 1
    assert "--tool-parser must be one of auto, none, hermes3" in done.stderr


@pytest.fixture(scope="module")
def thinker(tiny):
    """Random weights never end a thought or follow a schema of their own accord."""
    with LLM(tiny, chat_template=TEMPLATE) as llm:
        server = ThreadedServer(llm)
        yield server
        server.close()


def test_reasoning_runs_free_and_the_answer_is_constrained(thinker):
    opens = {"chat_template_kwargs": {"opens": True}}
    [(reasoning, text, _, reason)] = both_ways(
        thinker, response_format=FORMAT, reasoning_effort="minimal", extra_body=opens
    )
    assert (len(reasoning) > 100, reason) == (True, "stop")
    jsonschema.validate(json.loads(text), SWITCH)
    [(reasoning, text, calls, _)] = both_ways(
        thinker, tools=TOOLS[:1], tool_choice="required", reasoning_effort="minimal", extra_body=opens, max_tokens=170
    )
    assert (len(reasoning) > 100, text, calls[0][0]) == (True, "", "lamp")


def test_with_thinking_off_the_first_token_is_constrained(thinker):
    for off in ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}):
        jsonschema.validate(
            json.loads(text_of(thinker.chat(HI, response_format=FORMAT, logit_bias={"44": 50}, **off))), SWITCH
        )
    assert prompt_of(thinker, reasoning_effort="none").endswith("<think></think>")


def test_a_call_remains_possible_beside_a_schema(thinker):
    tools = [tool("bell", strict=True)]
    asked = {"tools": tools, "response_format": FORMAT, "reasoning_effort": "none", "parallel_tool_calls": False}
    assert both_ways(thinker, logit_bias={"44": 50}, **asked)[0][2] == [("bell", "{}")]  # the token is <
    jsonschema.validate(json.loads(both_ways(thinker, logit_bias={"44": -100}, **asked)[0][1]), SWITCH)


def test_effort_goes_to_a_template_that_knows_it(scripted_server):
    source = "{{ messages[0].content }} {{ reasoning_effort }} {{ enable_thinking }} <think>"
    server = scripted_server("x", options={"chat_template": source})
    assert prompt_of(server, reasoning_effort="xhigh") == "Good morning high True <think>"
    assert prompt_of(server, reasoning_effort="none") == "Good morning low False <think></think>"


@pytest.mark.parametrize(
    ("stop", "arguments", "reason"), [("true", '{"on": ', "stop"), ("</tool_call>", '{"on": true}', "tool_calls")]
)
def test_a_call_that_a_stop_string_cuts_is_not_reported_as_whole(scripted_server, stop, arguments, reason):
    server = scripted_server(call("lamp", '{"on": true}'), options=OPTIONS)
    assert both_ways(server, tools=TOOLS, stop=stop) == [("", "", [("lamp", arguments)], reason)]
