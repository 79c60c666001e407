"""Planning a step before the last one's tokens are known changes no answer. The CPU stands in for a GPU."""

import random

import pytest

from tests.support.drafts import add_mtp_head, always_draft, draft_when
from tests.support.families import save_family
from tests.support.schedules import check_schedules
from tests.support.scripted import ScriptedBackend, assert_settles
from tokenmill import LLM, GenerationError, SamplingParams
from tokenmill.backends.backend import PendingToken
from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.engine import loading


class AheadBackend(CpuBackend):
    runs_ahead = True
    filled_in = 0

    def forward(self, chunks, received=None):
        self.filled_in += sum(isinstance(chunk.tokens[-1], PendingToken) for chunk in chunks)
        super().forward([chunk._replace(tokens=list(map(self._fill_in, chunk.tokens))) for chunk in chunks], received)

    def sample(self, requests):
        self._results = super().sample(requests)
        return self._results

    def _fill_in(self, token):
        return self._results[token.sample_index][0] if isinstance(token, PendingToken) else token


def run_ahead(monkeypatch):
    def open_backend(model, options):
        is_reference = options.max_num_seqs == 1
        return (CpuBackend if is_reference else AheadBackend)(model, options)

    monkeypatch.setattr(loading, "open_backend", open_backend)


@pytest.mark.parametrize("family", ["gemma2", "qwen3_5"])
def test_whatever_the_schedule(tmp_path, monkeypatch, family):
    run_ahead(monkeypatch)
    check_schedules(save_family(tmp_path, family), random.Random(family))


@pytest.mark.parametrize(("family", "method"), [("llama", "ngram"), ("qwen3_5", "draft_model"), ("qwen3_5", "mtp")])
def test_drafting_and_running_ahead_take_turns_whatever_the_schedule(tmp_path, monkeypatch, family, method):
    rng, backends = random.Random(method), []

    def draft_now_and_then(llm, *_):
        backends.append(llm._model.engine.backend)
        draft_when(llm, lambda: rng.random() < 0.5)

    run_ahead(monkeypatch)
    model = save_family(tmp_path, family)
    keys = {"ngram": {"prompt_lookup_min": 1}, "draft_model": {"model": model}, "mtp": {}}[method]
    if method == "mtp":
        add_mtp_head(model)
    config = {"method": method, "num_speculative_tokens": 3} | keys
    assert check_schedules(model, random.Random(family), config, draft_now_and_then).drafted_tokens > 20
    assert method == "mtp" or sum(backend.filled_in for backend in backends) > 100


def test_prompt_lookup_runs_ahead_until_it_finds_something_to_draft(scripted, monkeypatch):
    monkeypatch.setattr(ScriptedBackend, "runs_ahead", True)
    script = [*range(100, 120), *range(100, 120)]
    llm, backend = scripted(script, speculative_config={"method": "ngram", "num_speculative_tokens": 4})
    always_draft(llm)
    last_tokens, forward = [], backend.forward
    backend.forward = lambda chunks: last_tokens.append(chunks[0].tokens[-1]) or forward(chunks)
    [result] = llm.generate({"prompt_token_ids": [5, 6]}, SamplingParams(max_tokens=40))
    assert result.outputs[0].token_ids == script
    assert last_tokens[2:20] == [PendingToken(0)] * 18
    assert [5] in backend.steps


def test_with_grammars_stops_and_a_next_turn(tiny, monkeypatch):
    pattern = {"regex": "[ab]: The lighthouse keeper [0-9]{3} climbed the stairs [a-z]{1,9}"}

    def converse(llm):
        free = llm.generate("Hi", SamplingParams(seed=1, max_tokens=40, ignore_eos=True))[0]
        ids = free.outputs[0].token_ids
        every = [SamplingParams(seed=1, stop_token_ids=[ids[place]], ignore_eos=True) for place in (0, 14, 15, 30)]
        every += [SamplingParams(max_tokens=0, prompt_logprobs=1), SamplingParams(seed=2, max_tokens=9, min_tokens=9)]
        every += [
            SamplingParams(seed=3, n=2, structured_outputs=pattern, logprobs=logprobs, max_tokens=limit)
            for logprobs in (None, 1)
            for limit in (1, 3, 8, 50)
        ]
        results = llm.generate(["Hi"] * len(every), every)
        results += llm.generate({"prompt_token_ids": free.prompt_token_ids + ids}, every[-1])
        assert_settles(llm)
        return [(result.outputs, result.prompt_logprobs, result.num_cached_tokens) for result in results]

    with LLM(tiny) as llm:
        expected = converse(llm)
    monkeypatch.setattr(loading, "open_backend", AheadBackend)
    with LLM(tiny) as llm:
        assert converse(llm) == expected
    with LLM(tiny, enable_speculation=False) as llm:  # a step that is followed by a draft cannot be overtaken
        assert converse(llm) == expected
        assert llm._model.engine.backend.filled_in > 100


def test_no_step_is_spent_past_the_last_token(scripted, monkeypatch):
    monkeypatch.setattr(ScriptedBackend, "runs_ahead", True)
    llm, backend = scripted([100])
    llm.generate({"prompt_token_ids": [5, 6]}, SamplingParams(max_tokens=3))
    assert backend.steps == [[2], [1], [1]]


def test_a_fault_that_shows_only_when_the_tokens_are_read(scripted, monkeypatch):
    def fall_over():
        raise RuntimeError("the device fell over")
        yield

    monkeypatch.setattr(ScriptedBackend, "runs_ahead", True)
    llm, backend = scripted([100])
    with monkeypatch.context() as faulty:
        faulty.setattr(backend, "sample", lambda _: fall_over())
        for limit in (1, 5):
            with pytest.raises(GenerationError, match="fell over"):
                llm.generate({"prompt_token_ids": [5] * 40}, SamplingParams(max_tokens=limit))
    [result] = llm.generate({"prompt_token_ids": [5] * 40}, SamplingParams(max_tokens=2))
    assert (result.num_cached_tokens, result.outputs[0].token_ids) == (0, [100, 100])
    assert_settles(llm)
