"""Keeps finished responses in memory, within bounds."""

import reprlib
import threading
from collections import OrderedDict
from dataclasses import dataclass
from functools import cached_property

from tokenmill.server.errors import HttpError

_ENTRY_BYTES = 512  # what the objects around each piece of JSON take, at most
_WHY = "it was deleted or dropped for room, or made with another API key or cache_salt, store off or before a restart"


@dataclass(frozen=True)
class StoredResponse:
    """Holds one response as JSON, whose size is known. It has only its own turn, so that a chain grows linearly."""

    id: str
    owner: bytes
    previous_id: str | None
    body: bytes
    input: bytes
    output: dict[str, bytes]  # by the item's id

    @cached_property
    def size(self) -> int:
        return sum(len(piece) + _ENTRY_BYTES for piece in (self.body, self.input, *self.output.values()))


class ResponseStore:
    """Stores responses, and evicts the least recently used. It is safe to share between threads.

    A response exists only for its owner (see `Call.owner`). Anyone else gets the error for an unknown id.
    """

    def __init__(self, max_count: int = 10_000, max_bytes: int = 256 * 2**20) -> None:
        self.size = 0
        self._max_count = max_count
        self._max_bytes = max_bytes
        self._responses: OrderedDict[str, StoredResponse] = OrderedDict()
        self._by_item: dict[str, StoredResponse] = {}
        self._lock = threading.Lock()

    def add(self, stored: StoredResponse) -> None:
        if stored.size > self._max_bytes:  # it would push out all others, and then itself
            return
        with self._lock:
            self._responses[stored.id] = stored
            self._by_item |= dict.fromkeys(stored.output, stored)
            self.size += stored.size
            while len(self._responses) > self._max_count or self.size > self._max_bytes:
                self._remove(next(iter(self._responses.values())))

    def body(self, owner: bytes, response_id: str) -> bytes:
        with self._lock:
            return self._find(owner, response_id).body

    def delete(self, owner: bytes, response_id: str) -> None:
        with self._lock:
            self._remove(self._find(owner, response_id))

    def chain(self, owner: bytes, last_id: str) -> list[StoredResponse]:
        """Returns the responses up to this one, and marks them as used, so a live conversation keeps its start."""
        chain: list[StoredResponse] = []
        wanted: str | None = last_id
        with self._lock:
            while wanted is not None:
                if not _belongs_to(owner, self._responses.get(wanted)):
                    link = f"goes back to {wanted}, which " if chain else ""
                    problem = f"previous_response_id {_show(last_id)} {link}is not stored: {_WHY}"
                    fix = "send the whole conversation as input"
                    raise HttpError(400, f"{problem}; {fix}", "previous_response_not_found", "previous_response_id")
                chain.append(self._find(owner, wanted))
                wanted = chain[-1].previous_id
        return chain[::-1]

    def item(self, owner: bytes, param: str, item_id: str) -> bytes:
        with self._lock:
            if not _belongs_to(owner, self._by_item.get(item_id)):
                problem = f"{param} {_show(item_id)} is not an item of a stored response: {_WHY}; send the item itself"
                raise HttpError(400, problem, "item_not_found", param)
            return self._find(owner, self._by_item[item_id].id).output[item_id]

    def _find(self, owner: bytes, response_id: str) -> StoredResponse:
        if not _belongs_to(owner, self._responses.get(response_id)):
            raise HttpError(404, f"response {_show(response_id)} is not stored: {_WHY}", "response_not_found", "id")
        self._responses.move_to_end(response_id)
        return self._responses[response_id]

    def _remove(self, stored: StoredResponse) -> None:
        del self._responses[stored.id]
        for item_id in stored.output:
            del self._by_item[item_id]
        self.size -= stored.size


def _belongs_to(owner: bytes, stored: StoredResponse | None) -> bool:
    return stored is not None and stored.owner == owner


def _show(item_id: str) -> str:
    return repr(item_id) if len(item_id) < 80 else reprlib.repr(item_id)
