"""Talk to a model in the terminal. Ctrl-C stops an answer, and Ctrl-D leaves."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing

from tokenmill.api.llm import LLM
from tokenmill.cli import flags
from tokenmill.cli.adapter_flags import add_adapter_choice, chosen_adapter
from tokenmill.cli.reporting import doing, report
from tokenmill.errors import ContextLengthError
from tokenmill.sampling_params import SamplingParams

_HELP = "/clear starts over, /exit leaves, Alt-Enter adds a line, and Ctrl-C stops an answer"
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def main(arguments: Sequence[str]) -> None:
    parser = flags.Parser("chat", "MODEL [flags]", __doc__)
    parser.add_argument("--system", metavar="TEXT", help="the system prompt (default: the template's)")
    flags.add_sampling_flags(parser)
    add_adapter_choice(parser)
    args = parser.parse(arguments)
    lora = chosen_adapter(parser, args)
    opening = [] if args.system is None else [{"role": "system", "content": args.system}]

    with doing("chat"):
        params = flags.sampling_params(args)
        with flags.load_model(args) as llm:
            # Only prepared, never run: a model that cannot chat says so before anything is typed.
            llm.stream([*opening, {"role": "user", "content": ""}], params).close()
            history = opening
            for line in _typed_lines() if sys.stdin.isatty() else sys.stdin:
                match line.strip():
                    case "":
                        pass
                    case "/exit" | "/quit":
                        return
                    case "/clear":
                        history = opening
                    case "/help":
                        report(_HELP)
                    case text:
                        history = _answer(llm, history, text, params, lora)


def _answer(
    llm: LLM, history: list[dict[str, str]], text: str, params: SamplingParams, lora: str | None
) -> list[dict[str, str]]:
    """Print the answer, and return the history with this turn in it."""
    messages = [*history, {"role": "user", "content": text}]
    try:
        deltas = llm.stream(messages, params, lora=lora)
    except ContextLengthError as error:
        report(f"{error}; /clear starts over")
        return history
    pieces, finish_reason, is_thinking = [], None, False
    try:
        with closing(deltas):
            for delta in deltas:
                pieces.append(delta.text)
                finish_reason = delta.finish_reason
                thought, said = (
                    _CONTROL_CHARACTERS.sub("", text) for text in (delta.reasoning, delta.text)
                )  # not commands
                if thought:
                    print(
                        f"\x1b[2m{thought}\x1b[0m" if sys.stderr.isatty() else thought,
                        end="",
                        file=sys.stderr,
                        flush=True,
                    )
                if said and is_thinking:
                    print("\n", file=sys.stderr, flush=True)
                is_thinking = (is_thinking or bool(thought)) and not said
                print(said, end="", flush=True)
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
    finally:
        print("\n", flush=True)
    if finish_reason == "length":
        report("the answer was cut at --max-tokens or at the end of the context")
    return [*messages, {"role": "assistant", "content": "".join(pieces)}]


def _typed_lines() -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.newline())
    session: PromptSession[str] = PromptSession([("bold", "> ")], key_bindings=keys)
    report(_HELP)
    while True:
        try:
            yield session.prompt()
        except EOFError:
            return
        except KeyboardInterrupt:
            if not session.default_buffer.text:
                raise
