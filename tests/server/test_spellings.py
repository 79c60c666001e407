"""Fields as the clients of other servers spell them."""

import json

import pytest

from tests.support.dialects import LAMP, OPTIONS, call, record_requests, rescript, user
from tests.support.serving import NAME, answer, events, refusal, text_of
from tokenmill.compat.ovms.profile import ovms_profile

HI = [user("Hi")]
TOOLS = [{"type": "function", "function": {"name": name, "parameters": LAMP}} for name in ("lamp", "bell")]
# Each dialect's route, its smallest request, and its name for the longest answer.
DIALECTS = [
    ("/v1/chat/completions", {"messages": HI}, "max_tokens"),
    ("/v1/completions", {"prompt": "Hi"}, "max_tokens"),
    ("/v1/responses", {"input": "Hi"}, "max_output_tokens"),
    ("/v1/messages", {"messages": HI}, "max_tokens"),
]


def test_each_spelling_reaches_the_sampler(scripted_server, monkeypatch):
    server = scripted_server("Yes", options=OPTIONS)
    requests = record_requests(server, monkeypatch)
    for fields, name, value in [
        ({"repeat_penalty": 1.25}, "repetition_penalty", 1.25),
        ({"repeat_penalty": 1.25, "repetition_penalty": 1.25}, "repetition_penalty", 1.25),
        ({"n_predict": 7}, "max_tokens", 7),
        ({"n_predict": 7, "max_tokens": -1}, "max_tokens", 7),
        ({"num_predict": 7}, "max_tokens", 7),
        ({"max_tokens": 6.0}, "max_tokens", 6),
        ({"top_k": 40.0}, "top_k", 40),
        ({"n": 2.0}, "n", 2),
        ({"seed": -1}, "seed", None),
        ({"top_n_sigma": -1}, "top_n_sigma", 0),
        ({"dry_base": 0}, "dry_base", 1.75),
        ({"dry_penalty_last_n": 131072}, "dry_penalty_last_n", 32768),
        ({"random_seed": 3}, "seed", 3),
        ({"logit_bias": []}, "logit_bias", {}),
        ({"logit_bias": [[7, 1.5], [8, False]]}, "logit_bias", {7: 1.5, 8: -100}),
        ({"stop_sequences": ["x"]}, "stop", ["x"]),
        ({"stop": ""}, "stop", None),
        ({"stop": ["", "x"]}, "stop", ["x"]),
    ]:
        answer(server.chat("Hi", **fields))
        assert getattr(requests[-1].request.params, name) == value, fields
    for fields, name in [
        ({"repeat_penalty": 0}, "repeat_penalty"),
        ({"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "repeat_penalty"),
        ({"repeat_penalty": 1.1, "repeat_last_n": -2}, "repeat_last_n"),
        ({"max_tokens": 6.5}, "max_tokens"),
        ({"mirostat": 2}, "mirostat"),
        ({"system": "Be brief."}, "system"),
        ({"format": "json"}, "format"),
    ]:
        assert refusal(server.chat("Hi", **fields))["param"] == name


def test_every_dialect_takes_the_samplers_of_llama_cpp(scripted_server, monkeypatch):
    server = scripted_server("Yes", options=OPTIONS)
    requests = record_requests(server, monkeypatch)
    fields = {"typical_p": 0.9, "top_n_sigma": 2, "xtc_probability": 0.5, "xtc_threshold": 0.2, "repeat_last_n": 9}
    fields |= {"dry_multiplier": 0.8, "dry_base": 2, "dry_allowed_length": 3, "dry_penalty_last_n": 99}
    fields |= {"dry_sequence_breakers": ("!", "User:")}
    bodies = [(path, body | {limit: 5, "bad_words": ["No"]} | fields) for path, body, limit in DIALECTS]
    for path, body in [*bodies, ("/api/chat", {"messages": HI, "stream": False, "options": fields})]:
        answer(server.http.post(path, json={"model": NAME} | body))
        params = requests[-1].request.params
        assert {name: getattr(params, name) for name in fields} == fields, path
        assert params.bad_words == body.get("bad_words")


def test_minus_one_sets_no_limit_on_tokens(scripted_server):
    server = scripted_server([5], options={"max_model_len": 64})
    for name in ("max_tokens", "n_predict"):
        assert answer(server.complete("Hi", **{name: -1}))["usage"]["total_tokens"] == 64


def test_a_limit_on_tokens_caps_a_request_in_every_dialect(scripted_server):
    server = scripted_server([5], model={"max_tokens_limit": 4, "caps_max_tokens": True})
    for path, request, name in DIALECTS:
        for asked, expected in [(32000, 4), (-1, 4), (3, 3)]:
            body = answer(server.http.post(path, json=request | {name: asked}))
            assert body["usage"].get("completion_tokens", body["usage"].get("output_tokens")) == expected
    assert body["stop_reason"] == "max_tokens"
    assert refusal(server.chat("Hi", min_tokens=5))["param"] == "min_tokens"


def test_sampling_with_values_that_have_one_plain_meaning(tiny_server):
    def texts(**fields):
        response = tiny_server.complete("Once", **{"temperature": 1.5, "max_tokens": 8, "ignore_eos": True} | fields)
        return [choice["text"] for choice in answer(response)["choices"]]

    assert texts(seed=-1) != texts(seed=-1)
    assert texts(top_p=0) == texts(temperature=0)
    assert texts(n=2, best_of=2, seed=1) == texts(n=2, seed=1) != texts(n=2, best_of=2, seed=2)


def test_best_of_equal_to_n_searches_without_a_temperature_and_under_ovms(tiny_server, serve, monkeypatch):
    requests = record_requests(tiny_server, monkeypatch)
    ovms = serve(tiny_server.llm, profile=ovms_profile())
    for server, temperature, beams in [(tiny_server, 1, 1), (tiny_server, 0, 2), (tiny_server, None, 2), (ovms, 1, 2)]:
        answer(server.chat("Hi", n=2, best_of=2, temperature=temperature, max_tokens=2))
        assert requests[-1].request.params.best_of == beams


def test_each_spelling_of_a_constraint_is_enforced(tiny_server):
    def ask(**fields):
        return text_of(tiny_server.chat("Hi", max_tokens=60, **fields))

    for fields in [
        {"response_format": {"type": "json_object", "schema": LAMP}},
        {"response_format": {"type": "json_schema", "schema": LAMP}},
        {"response_format": {"type": "json_schema", "json_schema": LAMP}},
        {"response_format": {"type": "json_object"}, "json_schema": LAMP},
        {"json_schema": LAMP},
        {"guided_json": json.dumps(LAMP)},
    ]:
        assert json.loads(ask(**fields)).keys() == {"on"}, fields
    yes, no = ({"type": "const_string", "value": word} for word in ("yes", "no"))
    for fields in [
        {"grammar": 'root ::= "yes" | "no"'},
        {"ebnf": 'root ::= "yes" | "no"'},
        {"regex": "yes|no"},
        {"guided_regex": "yes|no"},
        {"guided_choice": ["yes", "no"]},
        {"response_format": {"type": "regex", "pattern": "yes|no"}},
        {"response_format": yes},
        {"response_format": {"type": "or", "elements": [yes, no]}},
        {"response_format": {"type": "or", "elements": [yes, {"type": "regex", "pattern": "no"}]}},
    ]:
        assert ask(**fields) in ("yes", "no"), fields
    assert ask(response_format={"type": "json_schema", "json_schema": {"name": "any"}}).lstrip().startswith("{")
    for fields, name in [
        ({"grammar": "root ::= absent"}, "grammar"),
        ({"json_schema": {"$ref": "#/absent"}}, "json_schema"),
        ({"response_format": {"type": "json_object", "schema": {"$ref": "#/absent"}}}, "response_format.schema"),
        ({"response_format": {"type": "json_object"}, "grammar": 'root ::= "a"'}, "response_format"),
    ]:
        assert refusal(tiny_server.chat("Hi", **fields))["param"].startswith(name)


def test_each_switch_of_reasoning_is_honoured(scripted_server, monkeypatch):
    server = scripted_server("Hm.</think>Yes", options=OPTIONS, model={"template_variables": {"opens": True}})
    requests = record_requests(server, monkeypatch)

    def settings(**fields):
        answer(server.chat("Hi", **fields))
        budget = requests[-1].request.thinking_budget
        return requests[-1].text.endswith("<think>"), budget and budget.tokens

    for off in [
        {"enable_thinking": False},
        {"thinking": False},
        {"thinking": {"type": "disabled"}},
        {"reasoning": {"effort": "none"}},
        {"reasoning": {"enabled": False}},
        {"think": False},
        {"think": True, "enable_thinking": False},
    ]:
        assert settings(**off) == (False, None), off
    for on, budget in [
        ({"enable_thinking": True}, None),
        ({"think": True}, None),
        ({"think": "low"}, 1024),
        ({"reasoning": {"effort": "Low"}}, 1024),
        ({"reasoning": {"max_tokens": 50}}, 50),
        ({"thinking": {"type": "enabled", "budget_tokens": 60}}, 60),
        ({"thinking_budget": 70}, 70),
    ]:
        assert settings(chat_template_kwargs={"enable_thinking": False}, **on) == (True, budget), on
    assert refusal(server.chat("Hi", think="heroic"))["param"] == "think"
    for hides in ({"include_reasoning": False}, {"reasoning": {"exclude": True}}):
        [choice] = answer(server.chat("Hi", **hides))["choices"]
        assert choice["message"] == {"role": "assistant", "content": "Yes"}


def test_verbosity_becomes_a_sentence_of_the_first_message(scripted_server, monkeypatch):
    server = scripted_server("Yes", options=OPTIONS)
    requests = record_requests(server, monkeypatch)
    answer(server.chat("Hi", verbosity="medium"))
    answer(server.chat("Hi", verbosity="low"))
    answer(server.http.post("/v1/responses", json={"input": "Hi", "text": {"verbosity": "low"}}))
    plain, brief = "[user]Hi\n[assistant]", "[user]Hi\n\nKeep your answers brief.\n[assistant]"
    assert [request.text for request in requests] == [plain, brief, brief]


def test_the_older_functions_get_a_function_call(scripted_server):
    server = scripted_server(call("lamp", on=True) + call("bell"), options=OPTIONS)
    asked = {"model": NAME, "messages": HI, "functions": [tool["function"] for tool in TOOLS]}
    [choice] = server.sdk.chat.completions.create(**asked).choices
    made = choice.message.function_call
    assert (made.name, made.arguments, choice.finish_reason) == ("lamp", '{"on": true}', "function_call")
    assert choice.message.tool_calls is None
    chunks = server.sdk.chat.completions.create(stream=True, **asked)
    streamed = [piece for chunk in chunks if (piece := chunk.choices[0].delta.function_call)]
    assert (streamed[0].name, "".join(piece.arguments for piece in streamed)) == (made.name, made.arguments)
    assert refusal(server.chat(**asked, function_call={"name": "door"}))["param"].startswith("function_call")


def test_a_custom_tool_in_chat_gets_its_text_and_can_be_sent_back(scripted_server, monkeypatch):
    server = scripted_server(call("patch", input="a\nb") + call("bell"), options=OPTIONS)
    requests = record_requests(server, monkeypatch)
    tools = [{"type": "custom", "custom": {"name": "patch"}}, TOOLS[1]]
    message = server.sdk.chat.completions.create(model=NAME, messages=HI, tools=tools).choices[0].message
    patch, bell = message.tool_calls
    assert (patch.type, patch.custom.name, patch.custom.input, bell.function.name) == (
        "custom",
        "patch",
        "a\nb",
        "bell",
    )
    chunks = events(server.chat(HI, tools=tools, stream=True))
    first = next(calls[0] for chunk in chunks if (calls := chunk["choices"][0]["delta"].get("tool_calls")))
    assert first["custom"] == {"name": "patch", "input": "a\nb"}
    results = [{"role": "tool", "tool_call_id": made.id, "content": "ok"} for made in message.tool_calls]
    answer(rescript(server, "Done").chat([*HI, message.to_dict(), *results], tools=tools))
    assert '(patch {"input": "a\\nb"})(bell {})\n[tool]ok\n[tool]ok' in requests[-1].text


@pytest.mark.parametrize(("opens", "script"), [(False, "<think>Let me see.</think>"), (True, "Let me see.</think>")])
def test_logprobs_are_those_of_the_answer_and_not_the_reasoning(scripted_server, opens, script):
    server = scripted_server(f"{script}It is red.", options=OPTIONS)
    asked = {"logprobs": True, "chat_template_kwargs": {"opens": opens}}
    [choice] = answer(server.chat("Hi", **asked))["choices"]
    entries = choice["logprobs"]["content"]
    assert (choice["message"]["reasoning"], choice["message"]["content"]) == ("Let me see.", "It is red.")
    assert [entry["token"] for entry in entries] == ["It", " is", " red", ".", "<|im_end|>"]
    streamed = [chunk["choices"][0]["logprobs"] for chunk in events(server.chat("Hi", stream=True, **asked))]
    assert [entry for logprobs in streamed if logprobs for entry in logprobs["content"]] == entries
