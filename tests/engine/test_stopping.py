"""How a choice's text is cut, and why it ends."""

import pytest

from tests.support.checkpoints import edit_json
from tokenmill import SamplingParams

EOS = 2
OTTER = [187, 249, 116, 116]  # the four bytes of U+1F9A6


def both_ways(llm, **fields):
    """The streamed texts and the unstreamed output, which must agree."""
    params = SamplingParams(**fields)
    deltas = list(llm.stream("Go", params))
    [output] = llm.generate("Go", params)[0].outputs
    assert "".join(delta.text for delta in deltas) == output.text
    assert [token for delta in deltas for token in delta.token_ids] == output.token_ids
    assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + [output.finish_reason]
    return [delta.text for delta in deltas if delta.text], output


def test_a_character_arrives_whole(scripted):
    llm, _ = scripted([*OTTER, EOS])
    assert both_ways(llm)[0] == ["🦦"]
    assert both_ways(llm, max_tokens=2)[0] == ["\ufffd"]


def test_bytes_that_never_complete_are_replaced(smol):
    assert both_ways(smol, temperature=0, logit_bias={"187": 100}, max_tokens=3)[1].text == "\ufffd" * 3


def test_a_stop_string_across_tokens(scripted, tokenizer):
    script = [token for piece in ("red gr", "een bl", "ue pink") for token in tokenizer.encode(piece)]
    llm, _ = scripted([*script, EOS])

    _, output = both_ways(llm, stop=["green blue"])
    assert (output.text, output.finish_reason, output.stop_reason) == ("red ", "stop", "green blue")
    assert both_ways(llm, stop="green blue", include_stop_str_in_output=True)[1].text == "red green blue"
    texts, output = both_ways(llm, stop=["pink fox"])
    assert (output.text, texts[-1], output.stop_reason) == ("red green blue pink", "pink", None)


def test_a_stop_string_waits_for_min_tokens(scripted, tokenizer):
    llm, _ = scripted(tokenizer.encode(" a b a b a b"))
    assert both_ways(llm, stop="b", min_tokens=2)[1].text == " a b a "


def test_a_stop_id_ends_the_text_unseen(scripted, tokenizer):
    one, two, three = tokenizer.encode(" one two three")
    llm, _ = scripted([one, two, three])
    _, output = both_ways(llm, stop_token_ids=[two], ignore_eos=True)
    assert (output.text, output.token_ids, output.stop_reason) == (" one", [one, two], two)
    assert both_ways(llm, stop_token_ids=[two], include_stop_str_in_output=True)[1].text == " one two"


def test_an_end_on_the_last_allowed_token_is_a_stop(scripted):
    llm, _ = scripted([100, EOS])
    assert both_ways(llm, max_tokens=2)[1].finish_reason == "stop"


@pytest.mark.parametrize(
    ("file", "keys", "token"),
    [
        ("generation_config.json", {"eos_token_id": [2, 0]}, 0),
        ("generation_config.json", {"eos_token_id": 7}, 2),
        ("config.json", {"eos_token_id": [8, 60000]}, 8),
        ("config.json", {"text_config": {"eos_token_id": 9}}, 9),
        ("tokenizer_config.json", {"eos_token": {"content": "<repo_name>"}}, 3),
    ],
)
def test_every_file_may_name_an_end_of_sequence(scripted, folder, tokenizer, file, keys, token):
    edit_json(folder / file, **keys)
    llm, _ = scripted([*tokenizer.encode("Yes"), token], model=folder)
    _, output = both_ways(llm, max_tokens=5, skip_special_tokens=False)
    assert (output.text, output.finish_reason, len(output.token_ids)) == ("Yes", "stop", 2)
    _, output = both_ways(llm, max_tokens=5, ignore_eos=True)
    assert (output.finish_reason, len(output.token_ids)) == ("length", 5)


def test_special_tokens_are_shown_on_request(scripted):
    llm, _ = scripted([1, EOS])
    assert both_ways(llm)[1].text == ""
    assert both_ways(llm, skip_special_tokens=False)[1].text == "<|im_start|>"


@pytest.mark.parametrize("limit", [0, 1, 2, 3])
def test_tiny_token_limits(smol, limit):
    params = SamplingParams(temperature=0, max_tokens=limit, ignore_eos=True)
    [output] = smol.chat([{"role": "user", "content": "List twenty fruits."}], params)[0].outputs
    assert (len(output.token_ids), output.finish_reason) == (limit, "length")


def test_min_tokens_bans_every_ending(smol):
    _, output = both_ways(smol, temperature=0, logit_bias={EOS: 100, 7: 90}, stop_token_ids=[7], min_tokens=3)
    assert (len(output.token_ids), output.token_ids[-1]) == (4, EOS)
