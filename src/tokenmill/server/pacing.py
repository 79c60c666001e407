"""Keeps a request with much to write from holding the event loop."""

import asyncio
import time

_SLICE_SECONDS = 0.005


class Pacer:
    """Gives one request a slice of each turn of the event loop.

    The requests that use theirs up go on one at a time, so a turn stays short however many of them there are.
    """

    def __init__(self, busy_requests: asyncio.Lock) -> None:
        self._busy_requests = busy_requests
        self._deadline: float | None = None

    async def pace(self) -> None:
        """Waits for a later turn if the request has used up its slice of this one."""
        if self._deadline is None:
            self._deadline = time.monotonic() + _SLICE_SECONDS
            asyncio.get_running_loop().call_soon(self._end_turn)
        elif time.monotonic() >= self._deadline:
            async with self._busy_requests:
                await asyncio.sleep(0)

    def _end_turn(self) -> None:
        self._deadline = None
