"""Runs the command with a fault in one function: `stuck_server.py FUNCTION FAULT COMMAND...`."""

import asyncio
import ctypes
import os
import pkgutil
import signal
import sys
import threading

from tokenmill.cli.main import main


def block(*_):
    print("stuck", file=sys.stderr, flush=True)
    threading.Event().wait()


def hold_gil(*_, **__):
    """Locks a mutex twice without releasing the GIL, a wait that no signal interrupts."""
    libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(128)
    libc.pthread_mutex_lock(mutex)
    libc.write(2, b"stuck\n", 6)
    libc.pthread_mutex_lock(mutex)


def signal_with_full_wakeup_socket(*_):
    for _ in range(10_000):
        asyncio.get_running_loop().call_soon_threadsafe(int)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    function, fault, *arguments = sys.argv[1:]
    owner, _, name = function.rpartition(".")
    setattr(pkgutil.resolve_name(owner), name, globals()[fault])
    sys.exit(main(arguments))
