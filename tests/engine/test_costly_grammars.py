"""A grammar's work is done off the engine's thread, and only its own request waits for it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.scripted import assert_settles
from tokenmill import LLM, GenerationError, SamplingParams, StructuredOutputsParams
from tokenmill.engine import grammar_workers
from tokenmill.text.grammars import guide
from tokenmill.text.grammars.guide import Guide

PLAIN = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}


def guided(regex="([ab]{3}, said the keeper; ){4}", **fields):
    structured = StructuredOutputsParams(regex=regex)
    return SamplingParams(**{"seed": 1, "max_tokens": 60, "structured_outputs": structured} | fields)


def test_others_go_on_while_a_mask_takes_for_ever(tiny, monkeypatch):
    advance, reached, released = Guide.advance, threading.Event(), threading.Event()

    def stuck(self, token, **keywords):
        reached.set()
        assert released.wait(60)
        return advance(self, token, **keywords)

    with LLM(tiny) as llm, ThreadPoolExecutor() as threads:
        expected = [llm.generate("Hi", params)[0].outputs for params in (PLAIN, guided(n=8))]
        monkeypatch.setattr(Guide, "advance", stuck)
        costly = threads.submit(llm.generate, "Hi", guided(n=8))
        assert reached.wait(60)
        assert llm.generate("Hi", PLAIN)[0].outputs == expected[0]
        released.set()
        assert costly.result()[0].outputs == expected[1]
        assert_settles(llm)


@pytest.mark.parametrize("options", [{}, {"speculative_config": NGRAM}, {"kv_cache_tokens": 96}])
def test_the_answer_is_the_same_when_every_mask_comes_late(tiny, monkeypatch, options):
    params = [guided(n=3), guided(logprobs=1), guided(max_tokens=7), guided("[ab]{7}", max_tokens=7), PLAIN]
    with LLM(tiny) as llm:
        expected = [result.outputs for result in llm.generate(["Hi"] * len(params), params)]
    monkeypatch.setattr(grammar_workers, "_STEP_SHARE", 0)
    monkeypatch.setattr(grammar_workers, "_MIN_PATIENCE_SECONDS", 0)
    with LLM(tiny, **options) as llm:
        assert [result.outputs for result in llm.generate(["Hi"] * len(params), params)] == expected
        assert_settles(llm)


def test_long_forced_text_is_taken_in_pieces(tiny, monkeypatch):
    with LLM(tiny) as llm:
        [whole] = llm.generate("Hi", guided())[0].outputs
        monkeypatch.setattr(guide, "_MAX_FORCED_TOKENS", 2)
        assert llm.generate("Hi", guided())[0].outputs == [whole]


def test_a_fault_in_a_worker_fails_its_request_alone_with_a_traceback(tiny, monkeypatch, caplog):
    def broken(*_, **__):
        raise ZeroDivisionError("no mask")

    monkeypatch.setattr(Guide, "advance", broken)
    with LLM(tiny) as llm:
        with pytest.raises(GenerationError, match="no mask"):
            llm.generate("Hi", guided())
        assert len(llm.generate("Hi", PLAIN)[0].outputs[0].token_ids) == 20
    assert "Traceback" in caplog.text
    assert "in broken" in caplog.text
