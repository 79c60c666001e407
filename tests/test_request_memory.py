"""The one budget for what requests make the process hold."""

import contextvars
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from tests.support.scripted import wait_until
from tokenmill import request_memory
from tokenmill.errors import InvalidInputError, OverloadedError
from tokenmill.request_memory import RequestMemory
from tokenmill.workers import RequestCancelled

MIB = 2**20


@pytest.fixture
def memory():
    memory = RequestMemory()
    memory.limit = 1024 * MIB
    yield memory
    assert memory.held_bytes == 0


def borrow(memory, num_bytes, order):
    with memory.borrow("prompt", num_bytes):
        order.append(num_bytes)


@pytest.mark.parametrize(("available", "limit"), [(2**40, 2**30), (1500 * MIB, 500 * MIB), (0, 256 * MIB)])
def test_the_default_limit_follows_the_available_memory(monkeypatch, available, limit):
    monkeypatch.setattr(request_memory, "available_memory", lambda: available)
    assert RequestMemory().limit == limit


@pytest.mark.parametrize("size", [MIB // 4, MIB, 30 * MIB, 448 * MIB])
def test_requests_of_one_size_leave_room_for_smaller_ones(memory, size):
    with ExitStack() as stack:
        with suppress(OverloadedError):
            for _ in range(4096):
                memory.hold(stack.enter_context(memory.account()), "body", size)
        assert 400 * MIB < memory.held_bytes < 512 * MIB
        for _ in range(100):
            memory.hold(stack.enter_context(memory.account()), "body", 10_000)
        borrow(memory, memory.max_bytes, [])  # what lasts never makes a peak wait


def test_what_could_never_fit_is_refused_by_name(memory):
    with pytest.raises(InvalidInputError, match=r"prompt needs 449\.0 MiB of memory, and one request may have 448"):
        borrow(memory, 449 * MIB, [])
    with memory.account() as account:
        memory.hold(account, "body", 300 * MIB)
        with pytest.raises(InvalidInputError, match="logprobs needs 600"):
            memory.hold(account, "logprobs", 300 * MIB)


def test_large_peaks_wait_in_order_and_small_ones_pass(memory):
    order = []
    with ThreadPoolExecutor() as pool, memory.borrow("prompt", 400 * MIB):
        for count, size in enumerate((448 * MIB, 20 * MIB), 1):
            pool.submit(borrow, memory, size, order)
            wait_until(lambda count=count: len(memory._large_borrowers) == count)
        pool.submit(borrow, memory, MIB, order).result(60)
        borrow(memory, 300 * MIB, order)  # nested
    assert order == [MIB, 300 * MIB, 448 * MIB, 20 * MIB]


def test_a_wait_ends_when_its_request_does(memory):
    with ThreadPoolExecutor() as pool, ExitStack() as stack:
        with memory.account() as account:
            context = contextvars.copy_context()
            stack.enter_context(memory.borrow("prompt", 400 * MIB))
            waiting = pool.submit(context.run, borrow, memory, 400 * MIB, [])
            wait_until(lambda: memory._large_borrowers)
        assert isinstance(waiting.exception(60), RequestCancelled)
        with pytest.raises(RequestCancelled):
            memory.hold(account, "body", 1)
