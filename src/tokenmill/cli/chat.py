"""Talk to a model in the terminal, or ask it one question about what is piped in."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing

from tokenmill.cli import flags
from tokenmill.cli.adapter_flags import add_adapter_choice, chosen_adapter
from tokenmill.cli.chat_session import HELP, ChatSession
from tokenmill.cli.reporting import report, report_failure
from tokenmill.options import DEFAULT_PREFIX_CACHE_DISK

_COMMAND = re.compile(r"/([^\s/]*)(?:\s+(.*))?", re.DOTALL)  # so a path such as /etc/hosts is none


def main(arguments: Sequence[str]) -> None:
    parser = flags.Parser("chat", 'MODEL ["question"] [flags]', __doc__)
    parser.add_argument("--system", metavar="TEXT", help="the system prompt (default: the template's)")
    add_adapter_choice(parser)
    flags.add_sampling_flags(parser)
    parser.set_defaults(prefix_cache_disk=DEFAULT_PREFIX_CACHE_DISK)
    args = parser.parse(arguments, max_words=sys.maxsize)
    args.lora = chosen_adapter(parser, args)

    with report_failure("chat"), closing(ChatSession(args)) as session:
        if args.words:
            piped = "" if sys.stdin.isatty() else sys.stdin.read().strip("\r\n")
            session.ask_once("\n\n".join(filter(str.strip, [" ".join(args.words), piped])))
            return
        for line in _typed_lines() if sys.stdin.isatty() else sys.stdin:
            text = line.strip()
            if command := _COMMAND.fullmatch(text):
                if not session.obey(command[1].lower(), command[2] or ""):
                    return
            elif text:
                session.ask(text[1:] if text.startswith("//") and _COMMAND.fullmatch(text[1:]) else text)


def _typed_lines() -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings

    from tokenmill.cli.input_history import open_history

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.newline())
    session: PromptSession[str] = PromptSession([("bold", "> ")], key_bindings=keys, history=open_history())
    report(HELP)
    while True:
        try:
            yield session.prompt()
        except EOFError:
            return
        except KeyboardInterrupt:
            if not session.default_buffer.text:
                raise
