"""OpenAI's own client against a real model."""

import asyncio

import openai
import pytest

from tests.support.serving import NAME
from tokenmill import SamplingParams

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": NAME, "temperature": 0, "max_tokens": 12}


@pytest.fixture
def sdk(smol_server):
    return smol_server.sdk


def test_chat_equals_the_python_api_streamed_and_not(sdk, smol):
    [expected] = smol.chat(QUESTION, SamplingParams(temperature=0, max_tokens=12))
    whole = sdk.chat.completions.create(messages=QUESTION, **GREEDY)
    with sdk.chat.completions.stream(messages=QUESTION, stream_options={"include_usage": True}, **GREEDY) as stream:
        streamed = stream.get_final_completion()
    for completion in (whole, streamed):
        [choice] = completion.choices
        assert (choice.message.role, choice.message.content) == ("assistant", expected.outputs[0].text)
        assert choice.finish_reason == "stop"
        assert completion.usage.prompt_tokens == len(expected.prompt_token_ids)
        assert completion.usage.completion_tokens == len(expected.outputs[0].token_ids)
    assert "Paris" in whole.choices[0].message.content
    assert openai.types.chat.ChatCompletion.model_validate(whole.to_dict()).id.startswith("chatcmpl-")


def test_a_returned_message_can_be_sent_back(sdk):
    message = sdk.chat.completions.create(messages=QUESTION, **GREEDY).choices[0].message
    follow_up = {"role": "user", "content": "And of Italy?"}
    for spelling in (message, message.model_dump()):
        again = sdk.chat.completions.create(messages=[*QUESTION, spelling, follow_up], **GREEDY)
        assert "Rome" in again.choices[0].message.content


def test_completions_take_text_ids_and_batches_of_either(sdk, smol, tokenizer):
    texts = ["Once upon a time", "1, 2, 3,"]
    ids = [tokenizer.encode(text) for text in texts]
    expected = [result.outputs[0].text for result in smol.generate(texts, SamplingParams(temperature=0, max_tokens=12))]
    for prompt, wanted in [(texts[0], expected[:1]), (ids[0], expected[:1]), (texts, expected), (ids, expected)]:
        completion = sdk.completions.create(prompt=prompt, **GREEDY)
        assert [(choice.index, choice.text) for choice in completion.choices] == list(enumerate(wanted))
        assert openai.types.Completion.model_validate(completion.to_dict()).object == "text_completion"
    streamed = ["", "", "", ""]
    for chunk in sdk.completions.create(prompt=texts, n=2, stream=True, **GREEDY):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == [expected[0], expected[0], expected[1], expected[1]]


def test_chat_logprobs_spell_the_answer_streamed_and_not(sdk):
    asked = {"messages": QUESTION, "logprobs": True, "top_logprobs": 3} | GREEDY
    [choice] = sdk.chat.completions.create(**asked).choices
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries[:-1]).decode() == choice.message.content
    for entry in entries:
        values = [other.logprob for other in entry.top_logprobs]
        assert values == sorted(values, reverse=True)
        assert (len(values), values[0]) == (3, entry.logprob)
    chunks = [chunk.choices[0].logprobs for chunk in sdk.chat.completions.create(stream=True, **asked)]
    assert [entry for logprobs in chunks if logprobs for entry in logprobs.content] == entries


def test_every_sampling_field_reaches_the_engine(sdk, smol):
    standard = {"n": 2, "max_tokens": 20, "temperature": 1.3, "top_p": 0.95, "seed": 5, "stop": [" and"]}
    standard |= {"presence_penalty": 0.4, "frequency_penalty": 0.3, "logit_bias": {"260": 2.5, "1": 12}, "logprobs": 1}
    extra = {"min_tokens": 4, "top_k": 30, "min_p": 0.01, "repetition_penalty": 1.2, "stop_token_ids": [30]}
    extra |= {
        "repeat_last_n": 3,
        "ignore_eos": True,
        "include_stop_str_in_output": True,
        "skip_special_tokens": False,
        "prompt_logprobs": 2,
    }
    extra |= {"typical_p": 0.9, "top_n_sigma": 3, "xtc_probability": 0.5, "xtc_threshold": 0.05, "bad_words": ["the"]}
    extra |= {"dry_multiplier": 0.8, "dry_base": 2, "dry_allowed_length": 0, "dry_penalty_last_n": 9}
    extra["dry_sequence_breakers"] = ["."]
    tested_apart = {"structured_outputs", "best_of", "length_penalty"}
    tested_apart |= {"num_assistant_tokens", "assistant_confidence_threshold", "max_ngram_size"}
    assert standard.keys() | extra.keys() == SamplingParams.__dataclass_fields__.keys() - tested_apart
    [expected] = smol.generate("The sea", SamplingParams(**standard, **extra))
    completion = sdk.completions.create(model=NAME, prompt="The sea", extra_body=extra, **standard)
    assert [(c.text, c.finish_reason, c.stop_reason) for c in completion.choices] == [
        (output.text, output.finish_reason, output.stop_reason) for output in expected.outputs
    ]
    scores = {int(token): entry["logprob"] for token, entry in completion.choices[0].prompt_logprobs[1].items()}
    assert scores == {token: entry.logprob for token, entry in expected.prompt_logprobs[1].items()}


def test_models_and_errors_have_the_types_that_the_sdk_expects(sdk):
    assert [model.id for model in sdk.models.list()] == [NAME]
    assert sdk.models.retrieve(NAME).max_model_len == 8192
    with pytest.raises(openai.NotFoundError) as unknown:
        sdk.chat.completions.create(model="other", messages=QUESTION)
    assert (unknown.value.code, unknown.value.param) == ("model_not_found", "model")
    with pytest.raises(openai.BadRequestError) as bad:
        sdk.chat.completions.create(model=NAME, messages=QUESTION, top_p=7, stream=True)
    assert (bad.value.type, bad.value.param) == ("invalid_request_error", "top_p")


def test_the_async_client_under_v3(smol_server):
    async def ask_together():
        async with openai.AsyncOpenAI(base_url=f"{smol_server.url}/v3", api_key="none") as sdk:
            asked = [sdk.chat.completions.create(messages=QUESTION, **GREEDY) for _ in range(4)]
            return {completion.choices[0].message.content for completion in await asyncio.gather(*asked)}

    [text] = asyncio.run(ask_together())
    assert "Paris" in text
