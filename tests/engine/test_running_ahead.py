"""Planning a step before the last one's tokens are known changes no answer. The CPU stands in for a GPU."""

import random

import pytest

from tests.support.families import save_family
from tests.support.schedules import check_schedules
from tests.support.scripted import ScriptedBackend, assert_settles
from tokenmill import LLM, GenerationError, SamplingParams
from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.engine import loading


class AheadBackend(CpuBackend):
    runs_ahead = True
    filled_in = 0

    def forward(self, chunks):
        self.filled_in += sum(chunk.tokens[-1] < 0 for chunk in chunks)
        filled = [[self._drawn[~token][0] if token < 0 else token for token in chunk.tokens] for chunk in chunks]
        super().forward([chunk._replace(tokens=tokens) for chunk, tokens in zip(chunks, filled, strict=True)])

    def sample(self, draws):
        self._drawn = super().sample(draws)
        return self._drawn


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_5"])
def test_whatever_the_schedule(tmp_path, monkeypatch, family):
    def open_backend(model, options):
        is_reference = options.max_num_seqs == 1
        return (CpuBackend if is_reference else AheadBackend)(model, options)

    monkeypatch.setattr(loading, "open_backend", open_backend)
    check_schedules(save_family(tmp_path, family), random.Random(family))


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
