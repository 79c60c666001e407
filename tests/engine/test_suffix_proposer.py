"""Drafting from text alone, which is on by default."""

import random
from dataclasses import replace

import pytest

from tests.support.drafts import record_drafts, speculator_of, steady_clock
from tests.support.families import save_family
from tests.support.scripted import scheduler_of
from tokenmill import LLM, SamplingParams
from tokenmill.backends.cpu._native import NgramIndex
from tokenmill.engine.speculation import history
from tokenmill.engine.speculation.match_odds import MatchOdds

ANSWER = [*range(100, 140), 2]
PARAMS = SamplingParams(max_tokens=50)


def indexed(*pieces):
    index = NgramIndex()
    for piece in pieces:
        index.extend(piece)
    return index


def match_length(text, position, suffix):
    lengths = range(min(position, len(suffix), 32) + 1)
    return max(length for length in lengths if text[position - length : position] == suffix[len(suffix) - length :])


@pytest.mark.parametrize("seed", range(200))
def test_a_continuation_is_a_true_match_however_the_text_arrived(seed):
    rng = random.Random(seed)
    alphabet = range(rng.choice([2, 5, 40]))
    text, answers = rng.choices(alphabet, k=rng.randint(0, 22)), rng.choices([-1, *alphabet], k=rng.randint(0, 22))
    draft, cut = rng.choices(alphabet, k=rng.randint(0, 3)), rng.randint(0, len(text))
    earlier = indexed([7, 7, 7], answers)
    earlier.drop_first(3)
    found = indexed(text[:cut], *([token] for token in text[cut:])).continuation(draft, earlier)

    lengths = {}
    for source in (text, answers):
        for position, token in enumerate(source):
            if token >= 0 and (length := match_length(source, position, text + draft)):
                lengths[token] = max(lengths.get(token, 0), length)
    assert bool(found) == bool(lengths)
    if found:
        token, length, position, count, share = found
        assert length == lengths[token]
        assert position < 0 or (text[position], match_length(text, position, text + draft)) == (token, length)
        assert count > 0
        assert 1 / len(lengths) - 1e-6 <= share <= 1


def test_a_long_match_far_back_beats_many_short_ones_near_the_end():
    rng, passage = random.Random(0), list(range(1000, 1020))
    clutter = [token for _ in range(20_000) for token in (*passage[-4:], rng.randrange(1000))]
    assert indexed(passage, [5000], clutter, passage).continuation([], NgramIndex())[:2] == (5000, 20)


def test_a_kind_of_match_that_keeps_failing_loses_its_chance():
    odds, kind = MatchOdds(), (4, 4, 0, 1)
    assert odds.chance(kind, 0) > 0.5
    for _ in range(200):
        odds.learn(kind, -odds.chance(kind, 0))
    assert odds.chance(kind, 0) < 0.1


def test_histories_stay_within_their_caps_and_a_long_one_pays_for_itself(monkeypatch):
    monkeypatch.setattr(history, "MAX_TOKENS", 1000)
    rng, histories = random.Random(0), history.Histories()
    histories.add(b"modest", [1, 2, 3])
    for _ in range(200):
        histories.add(b"greedy", [9] * rng.randint(0, 2000))
        assert histories.num_tokens <= 1000
    assert len(histories.of(b"modest").answers) == 4
    for number in range(2 * history.MAX_OWNERS):
        histories.add(b"%d" % number, [1])
    kept = histories._by_salt.values()
    assert len(kept) == history.MAX_OWNERS
    assert histories.num_tokens == sum(len(history.answers) for history in kept) <= 1000


def steps_taken(llm, backend, prompt, salt=b"", params=PARAMS):
    engine, before = llm._model.engine, len(backend.steps)
    submit = engine.submit
    engine.submit = lambda requests, deliver: submit(
        [replace(request, cache_salt=salt) for request in requests], deliver
    )
    [result] = llm.generate({"prompt_token_ids": prompt}, params)
    del engine.submit
    assert result.outputs[0].token_ids == ANSWER
    return len(backend.steps) - before


@pytest.fixture
def drafting(scripted):
    def make(**options):
        llm, backend = scripted(ANSWER, enable_speculation=True, **options)
        steady_clock(llm)
        return llm, backend

    return make


def test_it_copies_from_the_prompt_unless_the_request_says_not_to(drafting):
    llm, backend = drafting()
    assert steps_taken(llm, backend, [*ANSWER, 5], params=replace(PARAMS, num_assistant_tokens=0)) == len(ANSWER)
    assert steps_taken(llm, backend, [*ANSWER, 5]) < 10
    assert steps_taken(llm, backend, [*ANSWER, 5], params=replace(PARAMS, num_assistant_tokens=1)) > 20


def test_earlier_answers_serve_only_their_own_salt_until_a_reset(drafting):
    llm, backend = drafting()
    assert [steps_taken(llm, backend, [5], salt) < 10 for salt in (b"a", b"b", b"", b"a")] == [False] * 3 + [True]
    llm._model.engine.reset_prefix_cache()
    assert steps_taken(llm, backend, [5], b"a") == len(ANSWER)


def test_no_answer_is_kept_without_a_prefix_cache(drafting):
    llm, backend = drafting(enable_prefix_caching=False)
    assert [steps_taken(llm, backend, [5]) for _ in range(2)] == [len(ANSWER)] * 2


def test_a_large_batch_is_not_even_looked_up(drafting):
    llm, backend = drafting(max_num_batched_tokens=4096)
    speculator_of(llm).proposers[0].chances = None
    llm.generate([{"prompt_token_ids": [*ANSWER, 5]}] * 33, PARAMS)
    assert backend.steps[1:] == [[1] * 33] * (len(ANSWER) - 1)


def test_drafts_take_no_rows_from_a_long_prompt(drafting):
    llm, backend = drafting(max_num_batched_tokens=64)
    steps_taken(llm, backend, [5])
    backend.steps.clear()
    llm.generate([{"prompt_token_ids": ids} for ids in ([5], [7] * 450)], PARAMS)
    assert backend.steps[1:7] == [[1, 63]] * 6


def test_nothing_is_drafted_where_rows_cost_as_much_as_steps(scripted):
    llm, _ = scripted(ANSWER, enable_speculation=True)
    drafts = record_drafts(llm, lambda llm: steady_clock(llm, row_cost=1000))
    for _ in range(6):
        drafts.clear()
        llm.generate({"prompt_token_ids": [token for token in ANSWER for token in (token, 7)]}, PARAMS)
        llm._model.engine.reset_prefix_cache()
    assert sum(len(draft) for _, draft in drafts) < len(ANSWER) / 5  # the trials


def test_it_can_be_turned_off(scripted):
    assert speculator_of(scripted(ANSWER, enable_speculation=False)[0]) is None


@pytest.mark.parametrize("options", [{}, {"max_num_seqs": 1, "enable_prefix_caching": False}])
def test_a_hybrid_model_keeps_its_concurrency_and_context_and_still_drafts(tmp_path, monkeypatch, options):
    monkeypatch.setattr("tokenmill.backends.cpu.backend.available_memory", lambda: 2**26)
    model, sizes = save_family(tmp_path, "qwen3_5"), []
    for is_on in (False, True):
        with LLM(model, enable_speculation=is_on, **options) as llm:
            scheduler = scheduler_of(llm)
            sizes.append((scheduler.max_num_seqs, llm._model.engine.limits, scheduler.cache.blocks.pool.capacity))
            if is_on:
                drafts = record_drafts(llm)
                llm.generate({"prompt_token_ids": [5] * 9}, SamplingParams(max_tokens=40, logit_bias={5: 100}))
                assert (
                    llm._model.engine.stats().acceptance.accepted_tokens
                    == sum(len(proposed) for _, proposed in drafts)
                    > 30
                )
    assert sizes[0] == sizes[1]
