"""One conversation with images gives one answer, through every dialect and command."""

import base64

import anthropic
import pytest

from tests.support.commands import tokenmill
from tests.support.serving import NAME, ThreadedServer
from tests.support.vision import asking, data_url, noise, saved
from tokenmill import LLM, ContextLengthError, InvalidInputError, SamplingParams

GREEDY = SamplingParams(temperature=0, max_tokens=12)
FIRST, SECOND = saved(noise(40, 20)), saved(noise(20, 30, 1), "WEBP")


@pytest.fixture(scope="module")
def server(vision_model):
    with LLM(vision_model("qwen3_vl"), limit_mm_per_prompt={"image": 3, "video": 0}) as llm:
        server = ThreadedServer(llm)
        yield server
        server.close()


@pytest.fixture(scope="module")
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
        yield client


def turns(image, text_type="text"):
    return [
        {"role": "user", "content": [image(FIRST), {"type": text_type, "text": "What is it?"}]},
        {"role": "assistant", "content": "Sand."},
        {"role": "user", "content": [{"type": text_type, "text": "And"}, image(SECOND), image(FIRST)]},
    ]


def for_chat(content):
    return {"type": "image_url", "image_url": {"url": data_url(content), "detail": "auto"}}


def for_responses(content):
    return {"type": "input_image", "image_url": data_url(content)}


def for_messages(content):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(content).decode()}
    return {"type": "image", "source": source}


def test_every_dialect_gives_the_same_answer(server, claude):
    [expected] = server.llm.chat(turns(lambda content: {"type": "image", "image": content}), GREEDY)
    text, length = expected.outputs[0].text, len(expected.prompt_token_ids)
    common = {"model": NAME, "extra_body": {"temperature": 0}}
    chat = server.sdk.chat.completions.create(messages=turns(for_chat), max_tokens=12, **common)
    assert (chat.choices[0].message.content, chat.usage.prompt_tokens) == (text, length)
    response = server.sdk.responses.create(input=turns(for_responses, "input_text"), max_output_tokens=12, **common)
    assert (response.output_text, response.usage.input_tokens) == (text, length)
    assert claude.messages.create(messages=turns(for_messages), max_tokens=12, **common).content[0].text == text
    assert claude.messages.count_tokens(model=NAME, messages=turns(for_messages)).input_tokens == length
    assert (
        server.http.post("/tokenize", json={"messages": turns(for_chat)}).json()["tokens"] == expected.prompt_token_ids
    )
    later = server.sdk.responses.create(input="More", previous_response_id=response.id, max_output_tokens=1, **common)
    assert later.usage.input_tokens_details.cached_tokens > length - 16


def test_a_tool_may_return_an_image(server, claude):
    def count(*result):
        call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
        answer = {"type": "tool_result", "tool_use_id": "a", "content": result}
        messages = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": [call]}]
        return claude.messages.count_tokens(model=NAME, messages=[*messages, {"role": "user", "content": [answer]}])

    assert count(for_messages(FIRST)).input_tokens - count().input_tokens == 5 * 2 + 2
    call = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
    items = [{"role": "user", "content": "Go"}, call, {"type": "function_call_output", "call_id": "a"}]
    items[-1]["output"] = [for_responses(FIRST)]
    response = server.sdk.responses.create(model=NAME, input=items, max_output_tokens=1)
    assert response.usage.input_tokens == count(for_messages(FIRST)).input_tokens


def test_text_that_spells_a_marker_stays_text(server):
    tool = {"type": "function", "function": {"name": "draw", "description": "<image>"}}
    [prepared] = server.llm._prepare_chats(asking("Is <image> in SVG?", FIRST), None, None, {"tools": [tool]})
    assert prepared.request.prompt_token_ids.count(server.llm._model.processor.token_id) == 5 * 2


@pytest.mark.parametrize(
    ("part", "words"),
    [
        (for_chat(FIRST[:900]), "is a damaged image"),
        ({"type": "image_url", "image_url": "http://127.0.0.1:9/a.png"}, "--allowed-media-domains"),
        ({"type": "image_url", "image_url": {"url": __file__}}, "--allowed-local-media-path"),
        ({"type": "image_url", "image_url": {"url": 7}}, "must be a URL"),
        ({"type": "image_url"}, "must be a URL"),
    ],
    ids=range(5),
)
def test_a_bad_image_is_a_400_that_names_it(server, part, words):
    response = server.chat([{"role": "user", "content": [{"type": "text", "text": "Hi"}, part]}])
    assert (response.status_code, response.json()["error"]["param"]) == (400, "messages[0].content[1].image_url")
    assert words in response.json()["error"]["message"]
    assert server.chat("Hi", max_tokens=1).status_code == 200


def test_other_dialects_name_their_own_fields(server, claude):
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\].content\[0\].source.data is no image"):
        claude.messages.create(model=NAME, max_tokens=1, messages=[{"role": "user", "content": [for_messages(b"a")]}])
    response = server.http.post("/v1/responses", json={"input": [{"role": "user", "content": [for_responses(b"a")]}]})
    assert response.json()["error"]["param"] == "input[0].content[0].image_url"


def test_limits_on_a_conversation(server, vision_model):
    with pytest.raises(InvalidInputError, match="have 4 images, and `limit_mm_per_prompt` allows 3"):
        server.llm.chat(asking("Hi", *[FIRST] * 4))
    with LLM(vision_model("qwen3_vl"), max_model_len=50, chat_template="{{ messages[0].role }}") as llm:
        with pytest.raises(ContextLengthError, match="brings the images to 64 tokens"):
            llm.chat(asking("Hi", noise(64, 64)))
        with pytest.raises(InvalidInputError, match="need 1 places for images, and the chat template wrote 0"):
            llm.chat(asking("Hi", FIRST))


def test_the_commands(server, vision_model, tmp_path):
    (first := tmp_path / "a b.png").write_bytes(FIRST)
    (second := tmp_path / "b.webp").write_bytes(SECOND)
    text = server.llm.chat(asking("Hi", first, second), GREEDY)[0].outputs[0].text
    model, flags = vision_model("qwen3_vl"), ["--max-tokens", 12, "--temperature", 0]
    done = tokenmill("run", model, "--prompt", "Hi", "--image", first, "--image", second, *flags)
    assert done.stdout.splitlines() == (text + "\n").splitlines()
    done = tokenmill("run", model, "--prompt", "Hi", "--image", __file__, "--stream")
    assert done.returncode == 1
    assert f"--image {__file__} is no image" in done.stderr
    done = tokenmill("chat", model, *flags, stdin=f"/image /no/file\n/image '{first}'\n/image {second}\nHi\n")
    assert [c for c in done.stdout if c.isprintable()] == [c for c in text if c.isprintable()]
    assert "image /no/file names no file" in done.stderr


def test_ovms_admits_a_folder(server, vision_model, ovms, tmp_path):
    (path := tmp_path / "a.png").write_bytes(FIRST)
    model = ["--model_name", NAME, "--model_path", vision_model("qwen3_vl"), "--pipeline_type", "VLM_CB"]
    answer = ovms(*model, "--allowed_local_media_path", tmp_path).chat(asking("Hi", str(path)), max_tokens=12).json()
    assert answer["choices"][0]["message"]["content"] == server.llm.chat(asking("Hi", FIRST), GREEDY)[0].outputs[0].text
