"""What the model is given for a request."""

import json

import pytest
import tokenizers

from tests.support import checkpoints
from tests.support.serving import answer, pieces, refusal, text_of

HELLO = {"role": "user", "content": "Hello"}
CALL = {"id": "1", "type": "function", "function": {"name": "now", "arguments": "{}"}}


def prompt_ids(response):
    return answer(response)["choices"][0]["prompt_token_ids"]


def prompt_of(server, messages, **fields):
    ids = prompt_ids(server.chat(messages, return_token_ids=True, **fields))
    assert answer(server.http.post("/tokenize", json={"messages": messages} | fields))["tokens"] == ids
    return answer(server.http.post("/detokenize", json={"tokens": ids}))["prompt"]


@pytest.mark.parametrize(
    "turn",
    [
        {"content": None, "tool_calls": [CALL]},
        {"tool_calls": [CALL]},
        {"content": "Hi", "tool_calls": []},
        {"content": [{"type": "text", "text": "Hi"}], "tool_calls": None},
    ],
)
def test_null_or_missing_content(scripted_server, turn):
    assert "None" not in prompt_of(scripted_server("Yes"), [HELLO, {"role": "assistant"} | turn, HELLO])


def test_the_developer_role(scripted_server):
    dutch, brief = ({"role": "developer", "content": text} for text in ("Answer in Dutch.", "Be brief."))
    prompt = prompt_of(scripted_server("Ja"), [dutch, HELLO])
    assert prompt.startswith("<|im_start|>system\nAnswer in Dutch.")
    assert "SmolLM" not in prompt
    template = (
        "{% for m in messages %}{% if m.role == 'system' and not loop.first %}{{ raise_exception('not first') }}"
        "{% endif %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    )
    strict = scripted_server("Ja", options={"chat_template": template})
    prompt = prompt_of(strict, [dutch, HELLO, {"role": "assistant", "content": "Hallo"}, brief, HELLO])
    assert prompt.startswith("[system]Answer in Dutch.[user]Hello[assistant]Hallo")
    assert prompt.index("Hallo") < prompt.index("Be brief.")


def test_template_variables_and_an_open_last_message(scripted_server):
    options = {"chat_template": "{{ mood }} {{ size }}:{% for m in messages %}<{{ m.content }}>{% endfor %}"}
    server = scripted_server("x", options=options, model={"template_variables": {"mood": "calm", "size": 1}})
    assert prompt_of(server, [HELLO], chat_template_kwargs={"size": 2}) == "calm 2:<Hello>"
    opened = [HELLO, {"role": "assistant", "content": "Well"}]
    assert prompt_of(server, opened, continue_final_message=True) == "calm 1:<Hello><Well"
    assert prompt_of(scripted_server("x"), [HELLO], add_generation_prompt=False).endswith("Hello<|im_end|>\n")


def test_a_model_without_a_template_still_completes(scripted_server, folder):
    checkpoints.edit_json(folder / "tokenizer_config.json", remove=["chat_template"])
    server = scripted_server("Yes", options={"model": folder})
    assert text_of(server.complete("Hi")) == "Yes"
    assert "chat template" in refusal(server.chat("Hi"))["message"]


def test_there_is_one_bos_on_every_path(scripted_server, folder):
    saved = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    saved.post_processor = tokenizers.processors.TemplateProcessing("<|im_start|> $A", None, [("<|im_start|>", 1)])
    saved.save(str(folder / "tokenizer.json"))
    server = scripted_server("Yes", options={"model": folder})
    for response in (
        server.chat("Hi", return_token_ids=True),
        server.chat("Hi", return_token_ids=True, add_special_tokens=True),
        server.complete("Hi", return_token_ids=True),
        server.complete("<|im_start|>Hi", return_token_ids=True),
    ):
        first, second, *_ = prompt_ids(response)
        assert first == 1 != second
    assert 1 not in prompt_ids(server.complete("Hi", return_token_ids=True, add_special_tokens=False))
    assert prompt_ids(server.complete([5, 6], return_token_ids=True)) == [5, 6]


def test_half_a_surrogate_pair(scripted_server):
    server = scripted_server("Yes")

    def post(path, **body):
        return server.http.post(path, content=json.dumps(body))

    messages = [{"role": "user", "content": "cut here \ud83e"}]
    assert text_of(post("/v1/chat/completions", messages=messages, stop="\ud83e")) == "Yes"
    assert "".join(pieces(post("/v1/chat/completions", messages=messages, stream=True))) == "Yes"
    assert text_of(post("/v1/completions", prompt="cut \ud83e", echo=True)) == "cut \ufffdYes"


def test_tokenize_and_detokenize(scripted_server, tokenizer):
    http = scripted_server("x", enable_tokenizer_info_endpoint=True).http
    text = "Grüße 🦦<|im_end|>"
    body = answer(http.post("/tokenize", json={"prompt": text, "return_token_strs": True}))
    assert (body["tokens"], body["count"], body["max_model_len"]) == (tokenizer.encode(text), len(body["tokens"]), 512)
    assert body["token_strs"][-1] == "<|im_end|>"
    assert answer(http.post("/detokenize", json={"tokens": body["tokens"]})) == {"prompt": text}
    assert answer(http.post("/tokenize", json={"prompt": "a " * 1000}))["count"] > 512
    assert refusal(http.post("/tokenize", json={}))["param"] == "prompt"
    assert refusal(http.post("/detokenize", json={"tokens": [49152]}))["param"] == "tokens"
    assert "im_start" in answer(http.get("/tokenizer_info"))["chat_template"]
