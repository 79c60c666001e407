"""Cancelling, failing and closing."""

import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.scripted import BLOCK_BYTES, assert_settles, scheduler_of, wait_until
from tokenmill import LLM, ContextLengthError, GenerationError, SamplingParams
from tokenmill.engine import progress
from tokenmill.engine.cache import capacity

LONG = {"prompt_token_ids": list(range(100, 200))}
THREE = SamplingParams(max_tokens=3)


def pause_at(backend, step):
    """Holds the engine inside that step until the returned event is set."""
    resume = threading.Event()
    backend.before_step = lambda number: number == step and resume.wait(60)
    return resume


def test_closing_a_stream_ends_its_work_within_a_step(scripted):
    llm, backend = scripted([100], max_num_seqs=2)
    resume = pause_at(backend, 2)
    stream = llm.stream(LONG, SamplingParams(n=3))
    next(stream)
    stream.close()
    resume.set()
    assert_settles(llm)
    assert len(backend.steps) <= 2


def test_a_long_prompt_shows_its_progress(scripted, monkeypatch, caplog):
    monkeypatch.setattr(progress, "_INTERVAL_SECONDS", 0)
    llm, _ = scripted([100], max_num_batched_tokens=30)
    with caplog.at_level("INFO", "tokenmill"):
        llm.generate(LONG, THREE)
    assert "reading a prompt: 60 of 100 tokens" in caplog.text


def test_a_failed_step_fails_its_requests_and_is_never_reused(scripted, caplog):
    llm, backend = scripted([100])

    def fail(number):
        if number == 1:
            raise RuntimeError("the device fell over")

    backend.before_step = fail
    with pytest.raises(GenerationError, match="fell over"):
        llm.generate(LONG, THREE)
    assert "in fail\n" in caplog.text  # a frame of the traceback
    [result] = llm.generate(LONG, THREE)
    assert (result.num_cached_tokens, result.outputs[0].token_ids) == (0, [100] * 3)
    assert_settles(llm)


def test_bad_logits_fail_only_their_own_request(scripted):
    llm, backend = scripted([100], [100, -1])
    resume = pause_at(backend, 2)
    healthy = llm.stream("Hi", SamplingParams(max_tokens=50))
    next(healthy)
    with ThreadPoolExecutor() as threads:
        doomed = threads.submit(llm.generate, "Hi", SamplingParams(n=2))
        wait_until(
            lambda: not llm._model.engine._thread._commands.empty() or len(scheduler_of(llm).admission.running) > 1
        )
        resume.set()
        with pytest.raises(GenerationError, match="not finite"):
            doomed.result()
    assert len(list(healthy)) == 49
    assert [1, 1, 1] in backend.steps
    assert_settles(llm)


def test_close_interrupts_a_step_and_fails_what_was_running(scripted):
    llm, backend = scripted([100])
    backend.before_step = lambda number: backend.interrupted.wait(60)
    with ThreadPoolExecutor() as threads:
        running = threads.submit(llm.generate, "Hi")
        wait_until(lambda: backend.steps)
        llm.close()
        with pytest.raises(GenerationError, match="closed"):
            running.result()
    with pytest.raises(GenerationError, match="closed"):
        llm.generate("Hi")
    llm.close()


def test_a_forgotten_engine_stops(tiny):
    llm = LLM(tiny)
    llm.generate("Hi", THREE)
    thread = llm._model.engine._thread._thread
    del llm
    gc.collect()
    assert not thread.is_alive()


def test_a_growing_pool_gives_memory_back_and_a_fixed_one_keeps_it(scripted, monkeypatch):
    monkeypatch.setattr(capacity, "_IDLE_BYTES", 2 * BLOCK_BYTES)
    monkeypatch.setattr(capacity, "_SPARE_BYTES", BLOCK_BYTES)
    llm, backend = scripted([100])
    llm.generate(LONG, THREE)
    wait_until(lambda: len(backend.released) == 7 - 2 - 1)
    assert llm.generate(LONG, THREE)[0].num_cached_tokens == 32

    llm, backend = scripted([100], kv_cache_memory_bytes=40 * BLOCK_BYTES)
    llm.generate(LONG, THREE)
    assert llm.generate(LONG, THREE)[0].num_cached_tokens == 96
    assert not backend.released


def test_without_chunked_prefill_a_prompt_must_fit_a_step(scripted):
    llm, backend = scripted([100], enable_chunked_prefill=False, max_num_batched_tokens=120)
    llm.generate([LONG, {"prompt_token_ids": [5] * 30}], SamplingParams(max_tokens=1))
    assert backend.steps == [[100], [30]]
    with pytest.raises(ContextLengthError, match=r"121 tokens.* 120"):
        llm.generate({"prompt_token_ids": [5] * 121})


def test_a_forked_child_is_told_to_load_its_own(scripted, monkeypatch):
    llm, _ = scripted([100])
    with monkeypatch.context() as child:
        child.setattr(os, "getpid", lambda: -1)
        with pytest.raises(GenerationError, match="fork"):
            llm.generate("Hi")


def test_a_fault_outside_any_step_closes_the_engine_and_leaves_nobody_waiting(scripted):
    llm, backend = scripted([5, 2])
    backend.before_step = lambda _: setattr(backend, "release", None)
    llm.generate("Hi")
    llm._model.engine._thread._thread.join(60)
    with pytest.raises(GenerationError, match="closed"):
        llm.generate("Hi")
    assert llm._model.engine.stats().last_step_failed
