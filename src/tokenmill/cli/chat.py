"""Talk to a model in the terminal. Ctrl-C stops an answer, and Ctrl-D leaves."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from tokenmill.api.llm import LLM
from tokenmill.api.outputs import Delta
from tokenmill.checkpoint.files import user_path
from tokenmill.cli import flags
from tokenmill.cli.adapter_flags import add_adapter_choice, chosen_adapter
from tokenmill.cli.images import image_error_labels, user_message
from tokenmill.cli.reporting import report, report_failure
from tokenmill.errors import ContextLengthError, InvalidInputError, renaming
from tokenmill.options import DEFAULT_PREFIX_CACHE_DISK
from tokenmill.sampling_params import SamplingParams
from tokenmill.spelling import FLAGS
from tokenmill.text.messages import Message

_HELP = "/image PATH adds an image, /clear starts over, /exit leaves, Alt-Enter adds a line, Ctrl-C stops an answer"
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def main(arguments: Sequence[str]) -> None:
    parser = flags.Parser("chat", "MODEL [flags]", __doc__)
    parser.add_argument("--system", metavar="TEXT", help="the system prompt (default: the template's)")
    flags.add_sampling_flags(parser)
    add_adapter_choice(parser)
    parser.set_defaults(prefix_cache_disk=DEFAULT_PREFIX_CACHE_DISK)
    args = parser.parse(arguments)
    lora = chosen_adapter(parser, args)
    system: list[Message] = [] if args.system is None else [{"role": "system", "content": args.system}]

    with report_failure("chat"):
        params = flags.sampling_params(args)
        with flags.load_model(args) as llm:
            # Only prepared, never run: a model that cannot chat says so before anything is typed.
            llm.stream([*system, {"role": "user", "content": ""}], params).close()
            history = system
            images: list[Path] = []
            for line in _typed_lines() if sys.stdin.isatty() else sys.stdin:
                match line.strip():
                    case "":
                        pass
                    case "/exit" | "/quit":
                        return
                    case "/clear":
                        history, images = system, []
                    case "/help":
                        report(_HELP)
                    case text if text.split()[0] == "/image":
                        images += _image(llm, text.removeprefix("/image").strip(), params)
                    case text:
                        history, images = _answer(llm, history, user_message(text, images), params, lora), []


def _image(llm: LLM, typed: str, params: SamplingParams) -> list[Path]:
    """Returns the image in a list, or reports why it cannot be used before the user types a question."""
    # A terminal puts quotes around a file that is dropped on it.
    path = user_path(typed.strip("'\""))
    messages = [user_message("", [path])]
    try:
        with renaming(image_error_labels(messages)):
            llm.stream(messages, params).close()
    except InvalidInputError as error:
        report(FLAGS.options_in(str(error)) if typed else "/image needs a path")
        return []
    report(f"{path.name} goes with your next message")
    return [path]


def _answer(
    llm: LLM, history: list[Message], message: Message, params: SamplingParams, lora: str | None
) -> list[Message]:
    """Prints the answer, and returns the history with this turn in it."""
    messages = [*history, message]
    try:
        with renaming(image_error_labels(messages)):
            deltas = llm.stream(messages, params, lora=lora)
    except InvalidInputError as error:
        # An image may have been moved since it was added.
        if not isinstance(error, ContextLengthError) and not error.field.startswith("image"):
            raise
        report(f"{FLAGS.options_in(str(error))}; /clear starts over")
        return history
    pieces, num_tokens, finish_reason, is_thinking = [], 0, None, False
    try:
        with closing(deltas):
            for delta in deltas:
                pieces.append(delta.text)
                num_tokens += len(delta.token_ids)
                finish_reason = delta.finish_reason
                is_thinking = _show(delta, is_thinking)
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
    finally:
        print("\n", flush=True)
    if finish_reason == "length":
        limit = params.max_tokens or llm._model.sampling_defaults.get("max_tokens")
        cause = "raise --max-tokens" if num_tokens == limit else "the context is full, and /clear starts over"
        report(f"the answer was cut after {num_tokens} tokens; {cause}")
    return [*messages, {"role": "assistant", "content": "".join(pieces)}]


def _show(delta: Delta, was_thinking: bool) -> bool:
    """Prints text to stdout and dimmed reasoning to stderr. Returns whether the model is still reasoning."""
    # A model's text must not steer the terminal.
    reasoning, answer = (_CONTROL_CHARACTERS.sub("", text) for text in (delta.reasoning, delta.text))
    if reasoning:
        print(f"\x1b[2m{reasoning}\x1b[0m" if sys.stderr.isatty() else reasoning, end="", file=sys.stderr, flush=True)
    if answer and was_thinking:
        print("\n", file=sys.stderr, flush=True)
    print(answer, end="", flush=True)
    return (was_thinking or bool(reasoning)) and not answer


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
