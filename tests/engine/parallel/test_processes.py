"""Ranks as processes: what each holds, where it runs, and how it ends."""

import os
import signal
import threading
import time

import openai
import pytest

from tests.support.checkpoints import SMOL
from tests.support.ranks import (
    PROMPTS,
    SCORED,
    STAGES,
    TENSORS,
    children_of,
    differences,
    is_gone,
    listening_hosts,
    rows_of,
    scored,
)
from tests.support.scripted import wait_until
from tests.support.serving import Client, refusal, serve_command
from tokenmill import LLM, GenerationError, ModelLoadError, SamplingParams
from tokenmill.engine.parallel import multiproc_executor as processes


def pids_of(llm):
    return [child.process.pid for child in llm._model.engine.backend.workers._executor.children]


@pytest.mark.parametrize(("sizes", "most"), [(STAGES, 0.72), ({"tensor_parallel_size": 3}, 0.34)])
def test_a_real_model_splits(smol, sizes, most):
    """The first and the last stage both hold this model's embedding, which is a fifth of it."""
    with LLM(SMOL, kv_cache_dtype="f32", **sizes) as llm:
        rows, pids = rows_of(llm.generate(PROMPTS, SCORED)), pids_of(llm)
        shares = [footprint.weight_bytes for footprint in llm._model.engine.backend.footprints.values()]
        cores = [os.sched_getaffinity(pid) for pid in pids]
        assert listening_hosts(pids) == {"127.0.0.1"}
    assert all(map(is_gone, pids))
    assert max(shares) < most * smol._model.engine.backend.footprint.weight_bytes
    assert cores[0].isdisjoint(cores[-1]) or len(os.sched_getaffinity(0)) == 1
    assert rows == scored(SMOL) if sizes == STAGES else max(differences(rows, scored(SMOL))) < 2e-3


def test_a_rank_that_dies_fails_the_requests_and_the_health_check(tiny, tmp_path):
    with serve_command(tmp_path / "log", tiny, "-tp", 2) as (process, url):
        client, ranks = Client(url), children_of(process.pid)
        body = {"max_tokens": 500, "n": 16, "extra_body": {"ignore_eos": True}}
        stream = client.sdk.completions.create(model=str(tiny), prompt="Hello", stream=True, **body)
        next(stream)
        os.kill(ranks[1], signal.SIGKILL)
        with pytest.raises(openai.APIError, match="rank"):
            list(stream)
        assert client.http.get("/health").status_code == 503
        assert "rank" in refusal(client.complete("Hello"), 500)["message"]
        wait_until(lambda: all(map(is_gone, ranks)))
        process.terminate()
        assert process.wait(10) == 0


def test_a_rank_that_dies_while_idle_is_noticed(tiny):
    with LLM(tiny, **STAGES) as llm:
        os.kill(pids_of(llm)[0], signal.SIGKILL)
        wait_until(lambda: llm._model.engine.stats().last_step_failed)
        with pytest.raises(GenerationError, match="rank 0 ended with signal 9"):
            llm.generate("Hello", SamplingParams(max_tokens=1))


def test_ranks_end_with_a_server_that_is_killed_even_within_a_collective(tiny, tmp_path):
    with serve_command(tmp_path / "log", tiny, "-tp", 2) as (process, url):
        waiting, stopped = children_of(process.pid)
        os.kill(stopped, signal.SIGSTOP)
        with Client(url).send_only("/v1/completions", {"prompt": "Hello"}):
            time.sleep(0.3)
            process.kill()
            wait_until(lambda: is_gone(waiting))
        os.kill(stopped, signal.SIGCONT)
        wait_until(lambda: is_gone(stopped))


def test_a_rank_that_dies_during_the_load_ends_it(tiny, monkeypatch):
    start, started = processes.start_child, []

    def start_doomed(module):
        started.append(child := start(module))
        if len(started) == 2:
            threading.Timer(0.1, child[0].kill).start()
        return child

    monkeypatch.setattr(processes, "start_child", start_doomed)
    with pytest.raises(ModelLoadError, match="rank 1 ended with signal 9"):
        LLM(tiny, **TENSORS)
    assert all(is_gone(process.pid) for process, _ in started)


def test_a_ranks_unexpected_failure_is_logged_with_its_own_traceback(tiny, caplog):
    with LLM(tiny, **STAGES) as llm, pytest.raises(GenerationError):
        llm._model.engine.backend.workers.ask(0, "open_drafter", None)  # it has no drafter
    assert ", in open_drafter" in caplog.text
