"""Picks the command, and turns its failures into a line and an exit code."""

import importlib
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence

from tokenmill.cli.reporting import CommandError, report, route_logs
from tokenmill.errors import TokenmillError
from tokenmill.spelling import FLAGS

_COMMANDS = {
    "chat": "talk to a model in the terminal",
    "serve": "serve models over HTTP, with the APIs of OpenAI, Anthropic and Ollama, and a chat page",
    "pull": "download a model from the Hub",
    "list": "list the models on this machine, with the disk that each takes",
    "rm": "delete a model",
    "ps": "list the models that a server has loaded",
    "run": "complete a prompt as it stands",
    "batch": "answer a file of requests",
    "bench": "measure speed and memory on this machine",
    "cache": "show or clear the caches of packed weights and prefixes",
    "ovms": "take OpenVINO Model Server's flags, repositories and clients",
    "c-config": "print the flags that compile a program against vllm.h",
}
_INTERNAL_COMMANDS = ("c-worker",)
_USAGE = "\n".join(
    [
        "usage: tokenmill COMMAND [MODEL] [flags]\n",
        *(f"  {name:10}{summary}" for name, summary in _COMMANDS.items()),
        "\n`tokenmill COMMAND --help` lists a command's flags, and `tokenmill --version` gives the version.",
    ]
)


def main(argv: Sequence[str] | None = None) -> int:
    name, *arguments = (sys.argv[1:] if argv is None else argv) or [""]
    if name in ("-h", "--help"):
        print(_USAGE)
        return 0
    if name == "--version":
        from importlib.metadata import version

        print(f"tokenmill {version('tokenmill')}")
        return 0
    if name not in (*_COMMANDS, *_INTERNAL_COMMANDS):
        report(f"unknown command {name!r}" if name else "a command is required")
        print(_USAGE, file=sys.stderr)
        return 2

    _prepare_streams()
    try:
        importlib.import_module(f"tokenmill.cli.{name.replace('-', '_')}").main(arguments)
        sys.stdout.flush()
    except (CommandError, TokenmillError) as error:
        report(FLAGS.explain(error))
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # the flush at exit would otherwise complain
        if isinstance(error, BrokenPipeError):
            return 128 + signal.SIGPIPE
        report(str(error))
        return 1
    return 0


def _prepare_streams() -> None:
    route_logs(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="replace")
