"""The threads that do requests' work."""

import asyncio
import os
import subprocess
import sys
import threading

import pytest

from tests.support.scripted import wait_until
from tokenmill import workers
from tokenmill.request_memory import REQUEST_MEMORY, check_cancelled
from tokenmill.workers import POOL_SIZE, call_native, run_in_worker


def compute(release):
    while not release.is_set():
        check_cancelled()


def call_library(release):
    call_native(release.wait)


def decode_large_image(release):
    with REQUEST_MEMORY.borrow("image", REQUEST_MEMORY.max_bytes):
        release.wait()


@pytest.mark.parametrize("long_work", [compute, call_library, decode_large_image])
def test_small_work_passes_any_amount_of_long_work(long_work):
    def small():
        with REQUEST_MEMORY.borrow("prompt", 10_000):
            return call_native(lambda: "done")

    async def main():
        long_jobs = asyncio.gather(*(run_in_worker(long_work, release) for _ in range(3 * POOL_SIZE)))
        await asyncio.sleep(0)
        try:
            assert await asyncio.wait_for(run_in_worker(small), 60) == "done"
        finally:
            release.set()
        await long_jobs

    release = threading.Event()
    asyncio.run(main())


def test_long_jobs_run_one_at_a_time_and_each_gets_turns(monkeypatch):
    def work(name):
        workers.step_aside()
        while len(set(turns)) < 3:
            check_cancelled()
            assert alone.acquire(blocking=False)
            turns.append(name)
            os.sched_yield()
            alone.release()

    async def main():
        await asyncio.wait_for(asyncio.gather(*(run_in_worker(work, name) for name in "abc")), 60)

    monkeypatch.setattr(workers, "_MAX_TURN_SECONDS", 600)
    turns, alone = [], threading.Lock()
    asyncio.run(main())


def test_cancelled_work_stops_or_never_starts():
    def work(name):
        started.append(name)
        try:
            release.wait()
            check_cancelled()
        except workers.RequestCancelled:
            stopped.append(name)

    async def main():
        tasks = [asyncio.create_task(run_in_worker(work, name)) for name in range(2 * POOL_SIZE)]
        await asyncio.to_thread(wait_until, lambda: len(started) == POOL_SIZE)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        release.set()
        await run_in_worker(wait_until, lambda: len(stopped) == POOL_SIZE)

    started, stopped, release = [], [], threading.Event()
    asyncio.run(main())
    assert sorted(started) == sorted(stopped) == list(range(POOL_SIZE))


def test_a_long_native_call_loses_priority_and_the_workers_do_not():
    def niceness():
        return os.getpriority(os.PRIO_PROCESS, threading.get_native_id())

    asyncio.run(run_in_worker(call_native, lambda: wait_until(lambda: niceness() >= 10)))
    assert asyncio.run(run_in_worker(niceness)) == niceness()


def test_stuck_work_does_not_keep_the_process_alive():
    program = """
import asyncio, threading
from tokenmill.workers import run_in_worker
asyncio.run(asyncio.wait_for(run_in_worker(threading.Event().wait), 0.1))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60, check=False)
    assert "TimeoutError" in result.stderr
