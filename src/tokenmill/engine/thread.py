"""Runs an engine's loop on the one thread that owns its state."""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Protocol

from tokenmill.errors import GenerationError

logger = logging.getLogger(__name__)

ENGINE_CLOSED = "the engine is closed"

Command = Callable[[], None]


class EngineLoop(Protocol):
    """Holds the state that an `EngineThread` owns. Only that thread calls its methods."""

    @property
    def has_work(self) -> bool:
        """Returns whether the thread should go on stepping, and not wait for a command."""

    def step(self) -> None:
        """Does one piece of work. It runs after each batch of commands, even if there is none to do."""

    def release_idle_memory(self) -> None:
        """Gives back what only work in progress needs. It runs before the thread waits for a command."""

    def close(self) -> None:
        """Frees everything, and fails the requests that are left."""


class EngineThread:
    """Alternates between the commands that other threads queue and the loop's steps, and sleeps when there are none."""

    def __init__(self, loop: EngineLoop) -> None:
        self.is_closed = False
        self.has_crashed = False
        self._loop = loop
        self._commands: SimpleQueue[Command] = SimpleQueue()
        self._busy_since: float | None = None
        self._process_id = os.getpid()
        self._closing = threading.RLock()  # nothing is submitted after the last command is read
        self._thread = threading.Thread(target=self._run, name="tokenmill-engine", daemon=True)
        self._thread.start()

    @property
    def busy_seconds(self) -> float:
        """Returns how long the step in progress has taken, or 0 when the thread is idle."""
        busy_since = self._busy_since
        return 0 if busy_since is None else time.monotonic() - busy_since

    def submit(self, command: Command) -> None:
        """Queues a command that someone will wait for. It raises unless the command is sure to run."""
        with self._closing:
            self.check_open()
            self._commands.put(command)

    def post(self, command: Command) -> None:
        """Queues a command that need not run if the engine has closed."""
        if not self.is_closed:
            self._commands.put(command)

    def check_open(self) -> None:
        if os.getpid() != self._process_id:
            raise GenerationError("an engine does not survive a fork; load the model in the child process")
        if self.is_closed:
            raise GenerationError(ENGINE_CLOSED)

    def close(self, interrupt: Callable[[], None]) -> None:
        """Stops the thread and waits for it. `interrupt` must cut short the step in progress."""
        if os.getpid() != self._process_id:  # the thread, and any worker processes, are the parent's
            return
        with self._closing:
            if not self.is_closed:
                self.is_closed = True
                interrupt()
                self._commands.put(lambda: None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        try:
            while not self.is_closed:
                self._run_commands()
                if not self.is_closed:
                    self._loop.step()
        except Exception:  # the state can no longer be trusted, and nobody must be left waiting
            logger.exception("the engine stopped")
            self.has_crashed = True
        with self._closing:
            self.is_closed = True
        while not self._commands.empty():
            with suppress(Exception):
                self._commands.get()()
        self._loop.close()

    def _run_commands(self) -> None:
        """Runs the commands that are queued. If there is no work either, it waits for one."""
        if self._commands.empty() and not self._loop.has_work:
            self._loop.release_idle_memory()
            self._busy_since = None
            command = self._commands.get()
            self._busy_since = time.monotonic()
            command()
        self._busy_since = time.monotonic()
        for _ in range(self._commands.qsize()):
            self._commands.get()()
