"""Text, limits, usage and scores, as a client sees them."""

import json

import pytest

from tests.support import checkpoints
from tests.support.serving import answer, events, pieces, refusal, text_of
from tokenmill import LLM

OTTER = [187, 249, 116, 116]
USAGE = {"stream": True, "stream_options": {"include_usage": True}}


def test_a_character_split_across_tokens_arrives_whole(scripted_server):
    server = scripted_server([*OTTER, 2])
    assert [piece for piece in pieces(server.chat("Hi", stream=True)) if piece] == ["\U0001f9a6"]
    cut = text_of(server.chat("Hi", max_tokens=2))
    assert cut == "".join(pieces(server.chat("Hi", max_tokens=2, stream=True))) == "\ufffd"
    logprobs = answer(server.complete("Hi", logprobs=0))["choices"][0]["logprobs"]
    assert logprobs["tokens"][:2] == ["bytes:\\xf0", "bytes:\\x9f"]
    assert logprobs["text_offset"] == [0, 0, 0, 0, 1]


def test_bytes_that_never_make_a_character(smol_server):
    asked = {"logit_bias": {"187": 100}, "max_tokens": 3}
    whole = text_of(smol_server.chat("Hi", **asked))
    assert whole == "".join(pieces(smol_server.chat("Hi", stream=True, **asked))) == "\ufffd" * 3


def test_a_stop_string_across_tokens(scripted_server, tokenizer):
    server = scripted_server(
        [token for text in ("red gr", "een bl", "ue pink") for token in tokenizer.encode(text)] + [2]
    )
    response = server.chat("Hi", stop=["green blue"], stream=True)
    assert "".join(pieces(response)) == "red "
    assert events(response)[-1]["choices"][0]["finish_reason"] == "stop"
    assert "".join(pieces(server.chat("Hi", stop="pink fox", stream=True))) == "red green blue pink"


def test_usage_after_a_cache_hit(smol_server):
    def ask():
        *chunks, last = events(smol_server.complete(list(range(3000, 3200)), max_tokens=5, ignore_eos=True, **USAGE))
        assert last["choices"] == []
        assert all(chunk["usage"] is None for chunk in chunks)
        usage = last["usage"]
        assert (usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]) == (200, 5, 205)
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [ask(), ask()] == [0, 192]
    assert answer(smol_server.http.post("/reset_prefix_cache")) == {"success": True}
    assert ask() == 0


def test_usage_on_every_chunk_or_by_force(scripted_server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = events(scripted_server([5]).complete("Hi", max_tokens=3, stream=True, stream_options=options, stop=None))
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3, 3]
    assert all("usage" not in chunk for chunk in events(scripted_server("Yes").chat("Hi", stream=True)))
    assert events(scripted_server("Yes", enable_force_include_usage=True).chat("Hi", stream=True))[-1]["usage"]


@pytest.mark.parametrize(
    ("limits", "count"),
    [
        ({"max_tokens": 1}, 1),
        ({"max_tokens": 2}, 2),
        ({"max_completion_tokens": 3}, 3),
        ({"max_tokens": 3, "max_completion_tokens": 3}, 3),
        ({"max_tokens": None, "max_completion_tokens": 3}, 3),
        ({"max_tokens": 2, "max_completion_tokens": 3}, 2),
    ],
)
def test_tiny_token_limits(smol_server, limits, count):
    body = answer(smol_server.chat("List twenty fruits.", ignore_eos=True, **limits))
    assert (body["usage"]["completion_tokens"], body["choices"][0]["finish_reason"]) == (count, "length")


def test_default_lengths_and_the_servers_limit(scripted_server):
    def length(response):
        return answer(response)["usage"]["completion_tokens"]

    free, limited = scripted_server([5]), scripted_server([5], model={"max_tokens_limit": 10})
    assert length(free.complete("Hi", max_tokens=None)) == 16
    assert length(free.complete("Hi", min_tokens=20)) == 20
    assert answer(free.chat("Hi", max_tokens=None))["usage"]["total_tokens"] == 512
    assert (
        length(limited.chat("Hi")) == length(limited.complete("Hi")) == length(limited.chat("Hi", max_tokens=10)) == 10
    )
    assert refusal(limited.chat("Hi", max_completion_tokens=11))["param"] == "max_completion_tokens"


def test_a_prompt_beyond_the_context(serve):
    with LLM(checkpoints.SMOL, max_model_len=128) as llm:
        server = serve(llm)
        for stream in (False, True):
            error = refusal(server.complete([7] * 129, stream=stream))
            assert (error["code"], error["param"]) == ("context_length_exceeded", "prompt")
            assert "129" in error["message"]
            assert "128" in error["message"]
        body = answer(server.complete([7] * 120, max_tokens=30000, ignore_eos=True))
        assert (body["usage"]["completion_tokens"], body["choices"][0]["finish_reason"]) == (8, "length")


def test_choices_differ_and_repeat(smol_server):
    def ask():
        response = smol_server.chat("Name a colour.", n=3, seed=9, temperature=1.2, max_tokens=12, **USAGE)
        *chunks, last = events(response)
        endings = [chunk["choices"][0]["index"] for chunk in chunks if chunk["choices"][0]["finish_reason"]]
        assert sorted(endings) == [0, 1, 2]
        assert last["usage"]["completion_tokens"] == len(chunks) - 3  # each choice also opens with its role
        return ["".join(pieces(response, index)) for index in range(3)], last["usage"]["prompt_tokens"]

    texts, _ = ask()
    assert len(set(texts)) == 3
    assert ask() == (texts, answer(smol_server.chat("Name a colour.", max_tokens=1))["usage"]["prompt_tokens"])


def test_interleaved_choices_stay_apart(scripted_server):
    scripts = ["a", 'add{"n": 1, "é": 2} and then more', 'now{"zone": "🦦"} done']
    response = scripted_server(*scripts).chat("Hi", n=3, stream=True)
    assert ["".join(pieces(response, index)) for index in range(3)] == scripts


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_scoring_a_prompt_cold_and_cached(smol_server, tokenizer, max_tokens):
    shared = tokenizer.encode("The keeper climbed the stairs, lit the lamp and looked out at the sea. " * 4)[:48]
    prompts = [shared + tokenizer.encode(ending) for ending in (" It was calm.", " A storm came in.")]
    reference = checkpoints.reference_model(checkpoints.SMOL)
    for ids in (*prompts, *reversed(prompts)):
        [choice] = answer(smol_server.complete(ids, echo=True, logprobs=1, max_tokens=max_tokens))["choices"]
        logprobs, expected = choice["logprobs"], checkpoints.reference_logprobs(reference, ids)
        assert {len(column) for column in logprobs.values()} == {len(ids) + max_tokens}
        assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
        wanted = [expected[place, token] for place, token in enumerate(ids[1:])]
        assert logprobs["token_logprobs"][1 : len(ids)] == pytest.approx(wanted, abs=0.02)  # the KV cache is f16
        best = [max(row.values()) for row in logprobs["top_logprobs"][1 : len(ids)]]
        assert best == pytest.approx(expected[:-1].max(axis=1).tolist(), abs=0.02)
        for token, offset in zip(logprobs["tokens"], logprobs["text_offset"], strict=True):
            assert choice["text"].startswith(token, offset)


def test_every_choice_echoes_the_scored_prompt(smol_server):
    prompt = "One two three four five six seven eight nine ten. " * 30
    asked = {"echo": True, "logprobs": 0, "n": 2, "max_tokens": 2}
    whole = answer(smol_server.complete(prompt, **asked))["choices"]
    chunks = [chunk["choices"][0] for chunk in events(smol_server.complete(prompt, stream=True, **asked))]
    for index in (0, 1):
        of_choice = [chunk for chunk in chunks if chunk["index"] == index]
        assert "".join(chunk["text"] for chunk in of_choice) == whole[0]["text"] == whole[index]["text"]
        for column, values in whole[0]["logprobs"].items():
            assert [value for chunk in of_choice for value in chunk["logprobs"][column]] == values
    assert whole[0]["text"].startswith(prompt)


def test_token_ids_on_request(scripted_server):
    asked = {"return_token_ids": True, "return_tokens_as_token_ids": True, "logprobs": 0}
    [choice] = answer(scripted_server([40, 2]).complete([5, 6], **asked))["choices"]
    assert (choice["prompt_token_ids"], choice["token_ids"]) == ([5, 6], [40, 2])
    assert choice["logprobs"]["tokens"] == ["token_id:40", "token_id:2"]


def test_a_suffix_needs_a_model_that_fills_in_the_middle(scripted_server, folder):
    assert refusal(scripted_server("x").complete("a", suffix="b"))["param"] == "suffix"
    saved = (folder / "tokenizer.json").read_text()
    for old, new in [("<gh_stars>", "<fim_prefix>"), ("<issue_start>", "<fim_suffix>"), ("<filename>", "<fim_middle>")]:
        saved = saved.replace(json.dumps(old), json.dumps(new))
    (folder / "tokenizer.json").write_text(saved)
    server = scripted_server("x", options={"model": folder})
    [choice] = answer(server.complete("f({", suffix="})", return_token_ids=True))["choices"]
    prompt = answer(server.http.post("/detokenize", json={"tokens": choice["prompt_token_ids"]}))["prompt"]
    assert (prompt, choice["text"]) == ("<fim_prefix>f({<fim_suffix>})<fim_middle>", "x")


@pytest.mark.parametrize("ending", ["<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"])
def test_padding_or_the_next_file_ends_an_answer_with_a_suffix(scripted_server, folder, tokenizer, ending):
    saved = (folder / "tokenizer.json").read_text()
    for old, new in [("<gh_stars>", ending), ("<filename>", "<|fim_middle|>")]:
        saved = saved.replace(json.dumps(old), json.dumps(new))
    (folder / "tokenizer.json").write_text(saved)
    server = scripted_server(tokenizer.encode("x<gh_stars>y<|im_end|>"), options={"model": folder})
    [choice] = answer(server.complete("a", suffix="b"))["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("x", "stop")
    assert "".join(pieces(server.complete("a", suffix="b", stream=True))) == "x"
    assert answer(server.complete("a"))["choices"][0]["text"] == "xy"
