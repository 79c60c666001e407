"""Counts the memory that requests make the process hold outside the KV cache, against one limit.

Half of the limit is for what lasts as long as a request, such as its body, and a request that finds no room there is
refused. The other half is lent for passing peaks, such as tokenizing, which wait for room. A peak waits only for other
peaks to end, so waiting cannot deadlock.
"""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property

from tokenmill import workers
from tokenmill.errors import InvalidInputError, OverloadedError
from tokenmill.resources import available_memory, format_bytes, trim_heap
from tokenmill.workers import RequestCancelled

BYTES_PER_TOKEN_ID = 40  # an int, and its place in a list
_MIN_DEFAULT_LIMIT = 2**28
_MAX_DEFAULT_LIMIT = 2**30
# A request leaves room for this many others of its size, up to the reserve. So smaller ones always find some.
_LASTING_HEADROOM = 16
_BORROWED_HEADROOM = 4
_TRIMMED_BYTES = 2**22


class Account:
    """Holds the count of one request's lasting bytes, and says whether the request has ended."""

    def __init__(self) -> None:
        self.num_bytes = 0
        self.is_closed = False


_account: ContextVar[Account | None] = ContextVar("account", default=None)
_is_borrowing = ContextVar("is_borrowing", default=False)


def default_limit() -> int:
    return min(max(available_memory() // 3, _MIN_DEFAULT_LIMIT), _MAX_DEFAULT_LIMIT)


class RequestMemory:
    """Shares a budget of bytes between requests. Every method may be called from any thread."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._lasting_bytes = self._borrowed_bytes = 0
        self._large_borrowers: deque[object] = deque()  # those that wait, oldest first

    @cached_property
    def limit(self) -> int:
        """Returns the size of the budget, which a server assigns from its settings."""
        return default_limit()

    @property
    def held_bytes(self) -> int:
        return self._lasting_bytes + self._borrowed_bytes

    @property
    def max_bytes(self) -> int:
        """Returns the most that one request can hold, or borrow."""
        return self.limit // 2 - self._reserve

    @property
    def _reserve(self) -> int:
        return self.limit // 16

    @contextmanager
    def account(self) -> Iterator[Account]:
        """Opens a request's account for this context and its copies. Closing it frees its bytes and stops its work."""
        account = Account()
        token = _account.set(account)
        try:
            yield account
        finally:
            _account.reset(token)
            with self._changed:
                account.is_closed = True
                self._lasting_bytes -= account.num_bytes
                self._changed.notify_all()

    def hold(self, account: Account, field: str, num_bytes: int) -> None:
        """Counts more bytes until the account closes, or raises if there is no room. A negative count frees bytes."""
        with self._changed:
            if account.is_closed:
                raise RequestCancelled
            total = account.num_bytes + num_bytes
            if num_bytes > 0:
                self._refuse_too_large(field, total)
                if not self._has_room(self._lasting_bytes - account.num_bytes, total, _LASTING_HEADROOM):
                    raise OverloadedError("the requests in progress have taken the memory that is set aside for them")
            account.num_bytes = total
            self._lasting_bytes += num_bytes

    @contextmanager
    def borrow(self, field: str, num_bytes: int) -> Iterator[None]:
        """Counts a worker thread's passing peak, and waits until there is room for it."""
        self._refuse_too_large(field, num_bytes)
        is_large = num_bytes * _BORROWED_HEADROOM >= self._reserve
        if is_large:
            workers.step_aside()
        with self._changed:
            if not _is_borrowing.get():  # a nested one could wait for itself
                self._wait_for_room(num_bytes, is_large)
            self._borrowed_bytes += num_bytes
        token = _is_borrowing.set(True)
        try:
            check_cancelled()
            yield
        finally:
            _is_borrowing.reset(token)
            if num_bytes >= _TRIMMED_BYTES:  # or each thread's heap would keep its highest peak, uncounted
                trim_heap()
            with self._changed:
                self._borrowed_bytes -= num_bytes
                self._changed.notify_all()

    def _wait_for_room(self, num_bytes: int, is_large: bool) -> None:
        """Waits with the lock held. Large borrowers go in order, so that none starves, and small ones pass them."""
        ticket, queue = object(), self._large_borrowers
        if is_large:
            queue.append(ticket)
        try:
            while True:
                _require_open_account()
                is_next = not is_large or queue[0] is ticket
                if is_next and self._has_room(self._borrowed_bytes, num_bytes, _BORROWED_HEADROOM):
                    return
                workers.step_aside()
                self._changed.wait()
        finally:
            if is_large:
                queue.remove(ticket)
                self._changed.notify_all()

    def _has_room(self, taken_by_others: int, num_bytes: int, headroom: int) -> bool:
        return taken_by_others + num_bytes + min(num_bytes * headroom, self._reserve) <= self.limit // 2

    def _refuse_too_large(self, field: str, num_bytes: int) -> None:
        if num_bytes > self.max_bytes:
            cause = (
                f"needs {format_bytes(num_bytes)} of memory, and one request may have {format_bytes(self.max_bytes)}"
            )
            raise InvalidInputError(field, cause, "send less at a time")


REQUEST_MEMORY = RequestMemory()


def hold(field: str, num_bytes: int) -> None:
    """Counts bytes until the current request ends. Outside a server's request it does nothing."""
    if account := _account.get():
        REQUEST_MEMORY.hold(account, field, num_bytes)


def check_cancelled() -> None:
    """Raises if the current request has ended, and lets others run. Long work calls it between its pieces."""
    _require_open_account()
    workers.checkpoint()


def _require_open_account() -> None:
    if (account := _account.get()) and account.is_closed:
        raise RequestCancelled
