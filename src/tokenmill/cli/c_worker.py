"""Runs the worker process that libvllm starts. Users never run this command themselves."""

import asyncio
import logging
import os
import socket
from collections.abc import Sequence
from typing import NoReturn

from tokenmill.cli.reporting import CommandError, route_logs
from tokenmill.compat.vllm.worker import serve
from tokenmill.resources import close_files_above

_CHANNEL = 3


def main(arguments: Sequence[str]) -> NoReturn:
    close_files_above(_CHANNEL)  # the host's pipes and ports would otherwise stay open
    try:
        channel = socket.socket(fileno=_CHANNEL)
    except OSError:
        raise CommandError("c-worker is for libvllm to start; `tokenmill c-config` tells how to link it") from None
    route_logs(logging.WARNING)
    asyncio.new_event_loop().run_until_complete(serve(channel))
    os._exit(0)  # without waiting for a load or a step
