"""Stop strings and logprobs belong to the answer, and a model that must not call cannot."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.histories import FIND, ROUND, USER
from tokenmill import SamplingParams
from tokenmill.text.bad_words import BadWords

EOS = 2
THOUGHT = "<think>\nOne.\n\nTwo.\n</think>\n\n"
CHANNELS = "<|channel|>analysis<|message|>One.\n\nTwo.<|end|><|start|>assistant<|channel|>final<|message|>"


def join(deltas):
    lists = ("token_ids", "logprobs", "answer_logprobs")
    fields = {name: [item for delta in deltas for item in getattr(delta, name) or ()] for name in lists}
    fields |= {name: "".join(getattr(delta, name) for delta in deltas) for name in ("reasoning", "text")}
    return replace(deltas[-1], **fields)


@pytest.fixture
def answer_to(scripted, tokenizer):
    """Returns the joined stream of a chat whose model writes `output`, once it is seen to equal the whole answer."""

    def answer(output, parser="qwen3", **fields):
        llm, _ = scripted([*tokenizer.encode(output), EOS], reasoning_parser=parser)
        params = SamplingParams(**fields)
        streamed, [whole] = join(list(llm.stream([USER], params))), llm.chat([USER], params)[0].outputs
        assert (streamed.reasoning, streamed.text, streamed.token_ids) == (whole.reasoning, whole.text, whole.token_ids)
        return streamed

    return answer


@pytest.mark.parametrize(("parser", "thought"), [("qwen3", THOUGHT), ("gptoss", CHANNELS), ("think_auto", THOUGHT[8:])])
@pytest.mark.parametrize("stop", ["\n\n", ["Two", "\n"]])
def test_a_stop_string_ends_the_answer_and_not_the_reasoning(answer_to, parser, thought, stop):
    answer = answer_to(thought + "It is 4.\n\nMore.", parser, stop=stop)
    assert (answer.reasoning, answer.text, answer.finish_reason) == ("One.\n\nTwo.", "It is 4.", "stop")


def test_a_stop_string_holds_from_the_start_of_an_answer_without_reasoning(answer_to):
    assert answer_to("<b>Bold</b>", stop="<b").text == ""
    assert answer_to("One\nTwo", "think_auto", stop="\n").text == "One"


@pytest.mark.parametrize("parser", ["none", "qwen3"])
def test_a_stop_string_may_be_spelt_with_special_tokens(answer_to, parser):
    output = "Yes<|im_start|>, no\n<|im_start|>user\nMore"
    answer = answer_to(output, parser, stop="\n<|im_start|>user")
    assert (answer.text, answer.stop_reason) == ("Yes, no", "\n<|im_start|>user")
    assert answer_to(output, parser, stop="<|im_start|>", include_stop_str_in_output=True).text == "Yes<|im_start|>"
    assert answer_to(output, parser, stop="im_").text == "Yes, no\nuser\nMore"


@pytest.mark.parametrize(("parser", "thought"), [("qwen3", THOUGHT), ("gptoss", CHANNELS), ("qwen3", ""), ("none", "")])
def test_the_answers_logprobs_are_those_of_its_own_tokens(answer_to, parser, thought):
    answer = answer_to(thought + "It is < 4.", parser, logprobs=0)
    assert len(answer.logprobs) == len(answer.token_ids)
    assert "".join(next(iter(row.values())).decoded_token for row in answer.answer_logprobs) == "It is < 4.<|im_end|>"


def test_each_beam_has_its_own_parser(smol, monkeypatch):
    from tokenmill.text.output.parsers import THINK

    params = SamplingParams(best_of=3, n=3, max_tokens=12, stop=".")
    plain = smol.chat([USER], params)[0].outputs
    chat_format = smol._model.chat_format
    monkeypatch.setattr(chat_format, "_formats", type(chat_format._formats)(None, THINK))
    assert smol.chat([USER], params)[0].outputs == plain


def test_after_earlier_calls_a_model_that_must_not_call_cannot_start_one(smol, tokenizer):
    start = {"role": "assistant", "content": "I will repeat the call.\n"}
    bias = dict.fromkeys(tokenizer.encode("<tool_call>")[:1], 12)

    def written(**options):
        params = SamplingParams(temperature=0, logit_bias=bias, frequency_penalty=2, max_tokens=8)
        variables = {"continue_final_message": True}
        [result] = smol.chat([USER, *ROUND * 3, start], params, tools=[FIND], chat_template_kwargs=variables, **options)
        return tokenizer.decode(result.outputs[0].token_ids)

    assert "<tool_call" in written()
    assert "<tool_call" not in written(tool_choice="none")


def test_a_call_that_is_written_all_the_same_is_no_content(scripted, tokenizer):
    llm, _ = scripted([*tokenizer.encode('Well.<tool_call>[{"name": "find"}]</tool_call>'), EOS])
    [output] = llm.chat([USER, *ROUND], tools=[FIND], tool_choice="none")[0].outputs
    assert (output.text, output.tool_calls, output.finish_reason) == ("Well.", [], "stop")


class Vocabulary:
    TOKENS = (b"a", b"b", b"ab", b"ba", b"aab", b"c", b"bc")
    token_bytes = staticmethod(TOKENS.__getitem__)


@given(st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=2), st.lists(st.integers(0, 6)))
def test_a_token_is_banned_exactly_when_it_would_complete_a_bad_word(words, wanted):
    bad_words, generated, text = BadWords(Vocabulary, 7, words), [], b""
    for token in wanted:
        longer = text + Vocabulary.TOKENS[token]
        is_bad = any(word.encode() in longer for word in words)
        assert (token in bad_words.banned_after(generated, Vocabulary)) == is_bad
        if not is_bad:
            generated, text = [*generated, token], longer
